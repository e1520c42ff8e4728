//! The API server's objects with all their past, and what Kubernetes itself does to them.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
};

use outrigger_common::{
    cluster::Key,
    storage::{ClaimRef, PersistentVolume, PersistentVolumeClaim, Phase, ReclaimPolicy, StorageClass},
};

use super::fixtures;
use crate::{
    intent::Intent,
    journal::testing::Leases,
    records::{ClaimRecord, SELECTED_NODE, VolumeRecord},
    scope::Scope,
};

pub struct Claim {
    pub object: PersistentVolumeClaim,
    /// What the real reducer keeps of it.
    pub record: Option<ClaimRecord>,
}

#[derive(Clone)]
pub struct Pv {
    pub object: PersistentVolume,
    /// What the real reducer keeps of it.
    pub record: Option<VolumeRecord>,
    /// The policy `Delete`, if it has that, is a person's or upstream's choice, or upstream would have made it too.
    pub has_consent: bool,
    /// It is an orphan whose StorageClass said `Delete`, and that no claim has ever been bound to.
    pub may_expire: bool,
    /// A person has deleted it, and so has taken its volume out of our hands.
    pub is_removed_by_person: bool,
}

impl Pv {
    pub fn handle(&self) -> &str {
        self.object.spec.csi.as_ref().map_or("", |csi| &csi.volume_handle)
    }

    pub fn policy(&self) -> ReclaimPolicy {
        self.object.spec.persistent_volume_reclaim_policy
    }

    pub fn is_released_for_deletion(&self) -> bool {
        self.policy() == ReclaimPolicy::Delete && self.object.status.phase == Phase::Released
    }
}

#[derive(Clone, Default)]
pub struct Objects {
    pub claims: BTreeMap<Key, Rc<Claim>>,
    pub volumes: BTreeMap<Key, Rc<Pv>>,
    pub class: Option<Arc<StorageClass>>,
    /// The names of the PVs that have a VolumeAttachment.
    pub attachments: BTreeSet<Key>,
}

impl Objects {
    /// The very claim, and not a later one of its name.
    pub fn claim(&self, reference: &ClaimRef) -> Option<&PersistentVolumeClaim> {
        self.claims.values().map(|claim| &claim.object).find(|claim| claim.metadata.uid == reference.uid)
    }

    /// Whether the claim is unbound, and selects our node.
    pub fn waits(&self, reference: &ClaimRef) -> bool {
        self.claim(reference).is_some_and(|claim| {
            claim.spec.volume_name.is_empty() && claim.metadata.annotation(SELECTED_NODE) == Some(fixtures::NODE)
        })
    }

    pub fn volumes_of(&self, handle: &str) -> impl Iterator<Item = (&Key, &Rc<Pv>)> {
        self.volumes.iter().filter(move |(_, volume)| volume.handle() == handle)
    }
}

pub struct Cluster {
    /// Each change adds a state, and a cache is a position among them. A restore of etcd adds an old one again.
    log: Vec<Objects>,
    pub leases: Leases,
    /// The UID of the provisioner Secret, if it exists.
    pub secret: Option<String>,
    scope: Scope,
    /// It numbers the objects, and is the time in seconds.
    pub clock: u32,
}

impl Cluster {
    pub fn new(scope: Scope) -> Self {
        Self { log: vec![Objects::default()], leases: Leases::default(), secret: Some("0".into()), scope, clock: 0 }
    }

    pub fn tick(&mut self) -> u32 {
        self.clock += 1;
        self.clock
    }

    pub fn position(&self) -> usize {
        self.log.len() - 1
    }

    pub fn at(&self, position: usize) -> &Objects {
        &self.log[position]
    }

    pub fn now(&self) -> &Objects {
        self.at(self.position())
    }

    /// Whether `holds` was true at any moment from `position` until now.
    pub fn ever_since(&self, position: usize, holds: impl Fn(&Objects) -> bool) -> bool {
        self.log[position..].iter().any(holds)
    }

    pub fn has_entry(&self, intent: &Intent) -> bool {
        let shards = self.leases.0.keys().filter_map(|name| self.leases.shard(name));
        shards.flat_map(|shard| shard.entries).any(|entry| *entry.intent == *intent)
    }

    pub fn change(&mut self, change: impl FnOnce(&mut Objects)) {
        let mut objects = self.now().clone();
        change(&mut objects);
        self.log.push(objects);
    }

    pub fn put_claim(&mut self, object: PersistentVolumeClaim) {
        let (key, record) = (object.metadata.key(), self.scope.claim(object.clone()));
        self.change(|objects| drop(objects.claims.insert(key, Claim { object, record }.into())));
    }

    /// Changes an annotation of the claim, if that exists.
    pub fn annotate_claim(&mut self, key: &Key, annotation: &str, value: &str) {
        let Some(mut claim) = self.now().claims.get(key).map(|claim| claim.object.clone()) else { return };
        claim.metadata.annotations.insert(annotation.into(), value.into());
        self.put_claim(claim);
    }

    /// False if the name is taken.
    pub fn create_pv(&mut self, mut object: PersistentVolume, has_consent: bool, may_expire: bool) -> bool {
        if self.now().volumes.contains_key(object.metadata.name.as_str()) {
            return false;
        }
        let meta = fixtures::meta("", "", self.tick());
        (object.metadata.uid, object.metadata.creation_timestamp) = (meta.uid, meta.creation_timestamp);
        self.put_pv(Pv { object, record: None, has_consent, may_expire, is_removed_by_person: false });
        true
    }

    pub fn edit_pv(&mut self, name: &Key, edit: impl FnOnce(&mut Pv)) {
        let Some(mut volume) = self.now().volumes.get(name).map(|volume| Pv::clone(volume)) else { return };
        edit(&mut volume);
        self.put_pv(volume);
    }

    pub fn delete_pv(&mut self, name: &Key) {
        self.edit_pv(name, |volume| volume.object.metadata.deletion_timestamp = Some(jiff::Timestamp::UNIX_EPOCH));
    }

    /// A deleted PV stays while it has a finalizer, and Kubernetes keeps its own on one that is bound.
    fn put_pv(&mut self, mut volume: Pv) {
        let PersistentVolume { metadata: meta, status, .. } = &volume.object;
        let key = meta.key();
        if meta.is_deleting() && meta.finalizers.is_empty() && status.phase != Phase::Bound {
            return self.change(|objects| drop(objects.volumes.remove(&key)));
        }
        volume.record = self.scope.volume(volume.object.clone());
        self.change(|objects| drop(objects.volumes.insert(key, volume.into())));
    }

    /// One pass of Kubernetes' PV controller, which binds and releases.
    pub fn bind_and_release(&mut self) {
        for (name, volume) in self.now().volumes.clone() {
            let claim = volume.object.spec.claim_ref.as_ref().and_then(|reference| self.now().claim(reference));
            let phase = match claim {
                Some(claim) if claim.spec.volume_name.is_empty() && !volume.object.metadata.is_deleting() => {
                    let mut claim = claim.clone();
                    claim.spec.volume_name = name.to_string();
                    self.put_claim(claim);
                    Phase::Bound
                }
                Some(claim) if claim.spec.volume_name == name.as_str() => Phase::Bound,
                // The claim is bound to another PV, and Kubernetes gives this one up only if it is to be deleted.
                Some(_) if volume.policy() != ReclaimPolicy::Delete => continue,
                Some(_) | None => Phase::Released,
            };
            if phase != volume.object.status.phase {
                self.edit_pv(&name, |volume| {
                    volume.object.status.phase = phase;
                    volume.may_expire &= phase != Phase::Bound;
                });
            }
        }
    }
}
