//! The API server's objects with all their past, and what Kubernetes itself does to them.

use std::{collections::BTreeMap, rc::Rc, sync::Arc};

use outrigger_common::{
    cluster::Key,
    storage::{ClaimRef, PersistentVolume, PersistentVolumeClaim, Phase, ReclaimPolicy, StorageClass},
};

use super::fixtures;
use crate::{
    journal::testing::Leases,
    records::{ClaimRecord, VolumeRecord},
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
}

#[derive(Clone, Default)]
pub struct Objects {
    pub claims: BTreeMap<Key, Rc<Claim>>,
    pub volumes: BTreeMap<Key, Rc<Pv>>,
    pub class: Option<Arc<StorageClass>>,
}

impl Objects {
    /// The very claim, and not a later one of its name.
    pub fn claim(&self, reference: &ClaimRef) -> Option<&PersistentVolumeClaim> {
        self.claims.values().map(|claim| &claim.object).find(|claim| claim.metadata.uid == reference.uid)
    }
}

pub struct Cluster {
    /// Each change adds a state, and a cache is a position among them.
    log: Vec<Objects>,
    pub leases: Leases,
    scope: Scope,
    /// It numbers the objects, and is the time in seconds.
    pub clock: u32,
}

impl Cluster {
    pub fn new(scope: Scope) -> Self {
        Self { log: vec![Objects::default()], leases: Leases::default(), scope, clock: 0 }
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
    pub fn create_pv(&mut self, mut object: PersistentVolume) -> bool {
        if self.now().volumes.contains_key(object.metadata.name.as_str()) {
            return false;
        }
        let meta = fixtures::meta("", "", self.tick());
        (object.metadata.uid, object.metadata.creation_timestamp) = (meta.uid, meta.creation_timestamp);
        self.put_pv(Pv { object, record: None });
        true
    }

    fn edit_pv(&mut self, name: &Key, edit: impl FnOnce(&mut Pv)) {
        let Some(mut volume) = self.now().volumes.get(name).map(|volume| Pv::clone(volume)) else { return };
        edit(&mut volume);
        self.put_pv(volume);
    }

    fn put_pv(&mut self, mut volume: Pv) {
        let key = volume.object.metadata.key();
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
                Some(_) if volume.object.spec.persistent_volume_reclaim_policy != ReclaimPolicy::Delete => continue,
                Some(_) | None => Phase::Released,
            };
            if phase != volume.object.status.phase {
                self.edit_pv(&name, |volume| {
                    volume.object.status.phase = phase;
                });
            }
        }
    }
}
