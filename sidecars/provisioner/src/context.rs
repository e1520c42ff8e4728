//! What the provisioner's parts share within one term.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use anyhow::ensure;
use outrigger_common::{
    cluster::store::Store,
    controller::{Driver, Term},
    driver::{Capabilities, ControllerRpc, PluginService},
    storage::{SelectorTerm, StorageClass},
};

use crate::{
    capacity::Publisher,
    journal::Journal,
    nodes::Nodes,
    records::{ClaimRecord, VolumeRecord},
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
    /// With `--enable-capacity`.
    pub publisher: Option<Arc<Publisher>>,
    /// Without that permission a PV gets no finalizer, because it could not be removed again.
    pub may_patch_volumes: AtomicBool,
}

impl Context {
    pub fn require(&self, rpc: ControllerRpc) -> anyhow::Result<()> {
        ensure!(self.capabilities.serves(PluginService::ControllerService), "the CSI driver lacks CONTROLLER_SERVICE");
        ensure!(self.capabilities.can(rpc), "the CSI driver lacks the capability {}", rpc.as_str_name());
        Ok(())
    }

    pub fn may_patch_volumes(&self) -> bool {
        self.may_patch_volumes.load(Ordering::Relaxed)
    }

    /// Refreshes the CSIStorageCapacity objects of the segments in `affinity`, or if it is empty those of `class`.
    pub fn refresh_capacity(&self, class: &str, affinity: &[SelectorTerm]) {
        if let Some(publisher) = &self.publisher {
            publisher.refresh(class, affinity);
        }
    }
}
