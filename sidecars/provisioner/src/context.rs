//! What the provisioner's parts share within one term.

use std::{collections::HashSet, sync::Arc};

use anyhow::ensure;
use outrigger_common::{
    cluster::{Key, Object, api::Access, queue::Queue, store::Store},
    controller::{Driver, Term},
    driver::{Capabilities, ControllerRpc, PluginService},
    storage::{PersistentVolume, SelectorTerm, StorageClass},
};
use parking_lot::Mutex;

use crate::{
    capacity::Publisher,
    intent::work_key,
    journal::Journal,
    nodes::Nodes,
    records::{ClaimName, ClaimRecord, VolumeRecord, index},
    scope::Scope,
};

pub struct Context {
    pub term: Term,
    pub driver: Driver,
    pub scope: Scope,
    pub capabilities: Capabilities,
    pub claims: Arc<Store<ClaimRecord>>,
    pub volumes: Arc<Store<VolumeRecord>>,
    pub classes: Arc<Store<Arc<StorageClass>>>,
    pub nodes: Arc<Nodes>,
    pub journal: Arc<Journal>,
    pub claim_queue: Arc<Queue>,
    /// The released PVs that wait for a detach or for another PV. That can take long, so no new claim waits for them.
    pub held_volumes: Mutex<HashSet<Key>>,
    /// With `--enable-capacity`.
    pub publisher: Option<Arc<Publisher>>,
}

impl Context {
    pub fn require(&self, rpc: ControllerRpc) -> anyhow::Result<()> {
        ensure!(self.capabilities.serves(PluginService::ControllerService), "the CSI driver lacks CONTROLLER_SERVICE");
        ensure!(self.capabilities.can(rpc), "the CSI driver lacks the capability {}", rpc.as_str_name());
        Ok(())
    }

    /// The work keys of the waiting claims that are filed under `index_key`.
    pub fn waiting(&self, index_key: &Key) -> impl Iterator<Item = Key> {
        let work = |key: Key| Some(work_key(&key, &self.claims.get(key.as_str())?.waiting?.metadata.uid));
        self.claims.lookup(index_key).into_iter().filter_map(work)
    }

    /// Has the waiting claim of this name reconciled, after a change to a volume that it may have waited for.
    pub fn wake_claim(&self, name: ClaimName) {
        for key in self.waiting(&index::claim(name)) {
            self.claim_queue.enqueue(&key);
        }
    }

    /// Without that permission a PV gets no finalizer, because it could not be removed again.
    pub fn may_patch_volumes(&self) -> bool {
        self.term.api.is_granted(&patch_volumes().permission) != Some(false)
    }

    /// Refreshes the CSIStorageCapacity objects of the segments in `affinity`, or if it is empty those of `class`.
    pub fn refresh_capacity(&self, class: &str, affinity: &[SelectorTerm]) {
        if let Some(publisher) = &self.publisher {
            publisher.refresh(class, affinity);
        }
    }
}

pub fn patch_volumes() -> Access {
    Access::new("patch", PersistentVolume::KIND)
}
