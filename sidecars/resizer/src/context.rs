//! What expansion and modification share during one term.

use std::sync::Arc;

use outrigger_common::{
    cluster::{
        Key, Object,
        events::ObjectReference,
        store::{Store, Versioned},
    },
    controller::Term,
    storage::PersistentVolumeClaim,
};

use crate::{
    node::LocalNode,
    records::{ClaimRecord, VolumeRecord},
};

#[derive(Clone)]
pub struct Context {
    pub term: Term,
    /// The claims that ask for something, whatever their driver. A claim does not say which driver it has.
    pub claims: Arc<Store<Arc<ClaimRecord>>>,
    pub volumes: Arc<Store<VolumeRecord>>,
    /// Only with `--node-deployment`.
    pub node: Option<LocalNode>,
}

impl Context {
    /// The cached claim `key` and its PV, if that is cached too.
    pub fn claim_and_volume(&self, key: &Key) -> Option<(ObjectReference, Arc<ClaimRecord>, VolumeRecord)> {
        let Versioned { version, record: claim } = self.claims.versioned(key.as_str())?;
        let volume = self.volumes.get(claim.volume.as_str())?;
        let kind = PersistentVolumeClaim::KIND;
        Some((ObjectReference { kind, key: key.clone(), uid: claim.uid.clone(), version }, claim, volume))
    }

    /// Whether this instance works on a cached claim and PV, or leaves them to another node's.
    pub fn serves(&self, claim: &ClaimRecord, volume: &VolumeRecord) -> bool {
        self.node.as_ref().is_none_or(|node| node.serves(claim, volume))
    }
}
