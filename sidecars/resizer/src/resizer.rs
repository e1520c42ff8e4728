//! Starts the informers that expansion and modification share, and passes their changes on.

use std::sync::Arc;

use outrigger_common::{
    cluster::{
        Interner,
        queue::Queue,
        store::{Change, Informer, Store},
    },
    controller::{Driver, Term},
    storage::{PersistentVolume, PersistentVolumeClaim},
};

use crate::{
    context::Context,
    expand::Expander,
    modify::Modifier,
    options::{ANNOTATE_FS_RESIZE, Options, VOLUME_ATTRIBUTES_CLASS},
    profile::Profile,
    records::{ClaimRecord, VolumeRecord},
    unsupported::{Reporter, Support},
};

struct Resizer {
    context: Context,
    expander: Option<Arc<Expander>>,
    modifier: Option<Arc<Modifier>>,
    reporter: Reporter,
}

pub async fn start(term: &Term, driver: &Driver, options: &Options, profile: &Profile) {
    let gates = &options.common.gates;
    let new_queue = |operation| {
        let queue = Queue::new(&format!("{}-pvc", driver.name), operation, options.workers, options.common.backoff);
        let resynced = queue.clone();
        term.every(options.resync_period, move || resynced.retry_parked_now());
        queue
    };
    let expand_queue = profile.expansion.is_some().then(|| new_queue("expand"));
    let modify_queue = (profile.modifies && gates.is_on(VOLUME_ATTRIBUTES_CLASS)).then(|| new_queue("modify"));

    let volumes = Arc::new(volume_store(driver, profile));
    let claims = claim_store(&volumes, expand_queue.clone().filter(|_| gates.is_on(ANNOTATE_FS_RESIZE)));
    let context = Context { term: term.clone(), claims: claims.into(), volumes, node: profile.node.clone() };
    let support = Support {
        driver: driver.name.to_string(),
        driver_expands: profile.expansion.is_some(),
        driver_modifies: profile.modifies,
        modify_gate: gates.is_on(VOLUME_ATTRIBUTES_CLASS),
    };
    let this = Arc::new(Resizer {
        expander: expand_queue.map(|queue| Expander::new(&context, driver, queue, options, profile)),
        modifier: modify_queue.map(|queue| Modifier::new(&context, driver, queue, options)),
        reporter: Reporter::new(&context, support),
        context,
    });

    term.watch(&this.context.claims, &this, Resizer::claim_changed);
    term.watch(&this.context.volumes, &this, Resizer::volume_changed);
    // A claim is enqueued again when its PV arrives, so the work need not wait for the end of either list.
    if let Some(expander) = &this.expander {
        expander.start();
    }
    if let Some(modifier) = &this.modifier {
        modifier.start();
    }
    // The log says "Started" only once every claim and PV has been seen.
    this.context.claims.ready().await;
    this.context.volumes.ready().await;
}

fn volume_store(driver: &Driver, profile: &Profile) -> Store<VolumeRecord> {
    let (driver, node, interner) = (driver.clone(), profile.node.clone(), Interner::default());
    let reduce = move |volume: PersistentVolume| {
        let is_ours = driver.serves(&volume.spec) && node.as_ref().is_none_or(|node| node.can_access(&volume.spec));
        is_ours.then(|| VolumeRecord::from(volume, &interner))
    };
    Informer::all().starting_from_cache().subscribe(reduce).indexed(VolumeRecord::index_keys)
}

/// A settled claim is not cached, so the store reports no change of it. If its PV still has the annotation of
/// `AnnotateFsResize`, it is put on `annotated` instead, because the kubelet may just have finished with it.
fn claim_store(volumes: &Arc<Store<VolumeRecord>>, annotated: Option<Arc<Queue>>) -> Store<Arc<ClaimRecord>> {
    let volumes = volumes.clone();
    let reduce = move |claim: PersistentVolumeClaim| {
        let key = claim.metadata.key();
        let record = ClaimRecord::from(claim)?;
        if record.is_unsettled() {
            return Some(Arc::new(record));
        }
        if let Some(queue) = &annotated
            && volumes.has_any(&key)
        {
            queue.enqueue(&key);
        }
        None
    };
    Informer::all().starting_from_cache().subscribe(reduce).indexed(ClaimRecord::index_keys)
}

impl Resizer {
    fn claim_changed(&self, change: &Change<Arc<ClaimRecord>>) {
        if let Some(expander) = &self.expander {
            expander.claim_changed(change);
        }
        if let Some(modifier) = &self.modifier {
            modifier.claim_changed(change);
        }
        if let (Some(old), Some(new)) = (&change.old, &change.new)
            && old.retry_requested != new.retry_requested
        {
            self.expander.iter().for_each(|expander| expander.retry_now(&change.key));
            self.modifier.iter().for_each(|modifier| modifier.retry_now(&change.key));
        }
        self.reporter.check(&change.key);
    }

    fn volume_changed(&self, Change { key, old, new }: &Change<VolumeRecord>) {
        let Some(new) = new else { return };
        if let (Some(expander), Some(claim)) = (&self.expander, &new.pre_resize_claim) {
            expander.queue.enqueue(claim);
        }
        if old.as_ref().is_some_and(|old| differs_only_by_expansion(old, new)) {
            return;
        }
        for claim in self.context.claims.lookup(key) {
            if let Some(expander) = &self.expander {
                expander.queue.enqueue_now(&claim);
            }
            if let Some(modifier) = &self.modifier {
                modifier.queue.enqueue_now(&claim);
            }
            self.reporter.check(&claim);
        }
    }
}

/// Such a change is the resizer's own write, which must not end the claim's back-off.
fn differs_only_by_expansion(old: &VolumeRecord, new: &VolumeRecord) -> bool {
    let mut old = old.clone();
    old.capacity = new.capacity;
    old.has_pre_resize_capacity = new.has_pre_resize_capacity;
    old.pre_resize_claim.clone_from(&new.pre_resize_claim);
    old == *new
}
