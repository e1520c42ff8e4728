//! The watches that expansion and modification share, and what wakes each.

use std::{collections::HashMap, sync::Arc};

use outrigger_common::{
    cluster::{
        Interner, Key,
        api::{ApiError, Subresource},
        queue::Queue,
        store::{Change, Store},
    },
    controller::{Driver, Term},
    storage,
};
use parking_lot::Mutex;

use crate::{
    ANNOTATE, ATTRIBUTES, Options, Profile,
    expand::Expander,
    modify::Modifier,
    records::{ClaimRecord, PRE_RESIZE_CAPACITY, VolumeRecord},
    status::Status,
};

#[derive(Clone)]
pub struct Shared {
    pub term: Term,
    pub driver: Driver,
    pub claims: Arc<Store<Arc<ClaimRecord>>>,
    pub volumes: Arc<Store<VolumeRecord>>,
}

struct Resizer {
    shared: Shared,
    expander: Option<Arc<Expander>>,
    modifier: Option<Arc<Modifier>>,
}

pub async fn start(term: &Term, driver: &Driver, options: &Options, profile: &Profile) {
    let annotates = options.common.gates.is_on(ANNOTATE);
    let claims = Store::new(move |claim| {
        ClaimRecord::from(claim).filter(|claim| annotates || claim.wants_growth() || claim.wants_change()).map(Arc::new)
    });
    let (ours, traits) = (driver.clone(), Interner::default());
    let volumes = Store::new(move |volume: storage::PersistentVolume| {
        let is_ours = ours.serves(&volume.spec);
        (is_ours || volume.metadata.annotation(PRE_RESIZE_CAPACITY).is_some())
            .then(|| VolumeRecord::from(volume, is_ours, &traits))
    });
    let shared = Shared {
        term: term.clone(),
        driver: driver.clone(),
        claims: claims.indexed(ClaimRecord::terms).starting_from_cache().into(),
        volumes: volumes.starting_from_cache().into(),
    };
    let queue = |operation| {
        let queue = Queue::new(&format!("{}-pvc", driver.name), operation, options.workers, options.common.backoff);
        let resynced = queue.clone();
        term.every(options.resync, move || resynced.retry_parked_now());
        queue
    };
    let modifies = profile.modifies && options.common.gates.is_on(ATTRIBUTES);
    let this = Arc::new(Resizer {
        expander: profile.expansion.map(|_| Expander::new(&shared, queue("expand"), options, profile)),
        modifier: modifies.then(|| Modifier::new(&shared, queue("modify"), options)),
        shared,
    });

    term.watch(&this.shared.claims, &this, Resizer::claim_changed);
    term.watch(&this.shared.volumes, &this, Resizer::volume_changed);
    this.shared.claims.ready().await;
    this.shared.volumes.ready().await;
    this.expander.iter().for_each(Expander::start);
    this.modifier.iter().for_each(Modifier::start);
}

impl Resizer {
    fn claim_changed(&self, change: &Change<Arc<ClaimRecord>>) {
        if let Some(expander) = &self.expander {
            expander.claim_changed(change);
        }
        if let Some(modifier) = &self.modifier {
            modifier.claim_changed(change);
        }
    }

    /// A change of size alone is ours, and wakes nothing.
    fn volume_changed(&self, Change { key, old, new }: &Change<VolumeRecord>) {
        let Some(new) = new else { return };
        let same_but_for_size = |old: &VolumeRecord| {
            let mut old = old.clone();
            (old.capacity, old.has_pre_resize_capacity) = (new.capacity, new.has_pre_resize_capacity);
            old == *new
        };
        if !old.as_ref().is_some_and(same_but_for_size) {
            let queues =
                [self.expander.as_ref().map(|half| &half.queue), self.modifier.as_ref().map(|half| &half.queue)];
            for claim in self.shared.claims.lookup(key) {
                queues.into_iter().flatten().for_each(|queue| queue.enqueue_now(&claim));
            }
        }
    }
}

impl Shared {
    /// Applies `change` to the claim as it stands, and again after a conflict, so that the two halves and the kubelet
    /// never set each other back. False if the claim has gone, or `change` declines.
    pub async fn write_status(
        &self,
        key: &Key,
        uid: &str,
        change: impl Fn(&ClaimRecord) -> Option<Status>,
    ) -> Result<bool, ApiError> {
        let patch =
            |claim: &Arc<ClaimRecord>| (claim.uid == uid).then(|| Some(claim.status.patch_to(&change(claim)?)))?;
        self.claims.patch_with_retry(&self.term.api, key, Subresource::Status, patch).await
    }
}

/// What one half remembers of each claim between passes. A new claim of the same name starts afresh.
pub struct Memories<M>(Mutex<HashMap<Key, (String, M)>>);

impl<M: Default + PartialEq> Memories<M> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn take(&self, key: &Key, claim: Option<&ClaimRecord>) -> M {
        let kept = self.0.lock().remove(key).filter(|(uid, _)| claim.is_some_and(|claim| claim.uid == *uid));
        kept.map(|(_, state)| state).unwrap_or_default()
    }

    pub fn keep(&self, key: &Key, claim: &ClaimRecord, state: M) {
        if state != M::default() {
            self.0.lock().insert(key.clone(), (claim.uid.clone(), state));
        }
    }
}
