//! What the provisioner keeps of claims and PVs. A bound claim is kept only as a clone's source that is being deleted.

use std::{num::NonZeroU64, sync::Arc};

use outrigger_common::{
    cluster::{Key, fingerprint},
    migration::{self, Plugin},
    storage::{PersistentVolume, PersistentVolumeClaim, Phase, ReclaimPolicy, annotation},
};

use crate::{intent::source::SourceKind, orphan::Orphan};

pub const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
const ALPHA_SELECTED_NODE: &str = "volume.alpha.kubernetes.io/selected-node";

#[derive(Clone, Debug, PartialEq)]
pub struct ClaimRecord {
    /// The claim, while it waits for a volume from this provisioner.
    pub waiting: Option<Arc<PersistentVolumeClaim>>,
    /// What it is still to be filled from, whoever provisions it.
    pub source: Option<(SourceKind, Key)>,
    /// It is being deleted, and has the finalizer of a clone's source.
    pub is_deleting_clone_source: bool,
}

impl ClaimRecord {
    pub fn index_keys(&self) -> Vec<Key> {
        let mut keys = Vec::new();
        if let Some(claim) = &self.waiting {
            keys.extend([index::class(class_name(claim)), index::node(selected_node(claim).unwrap_or_default())]);
        }
        keys.extend(self.source.iter().map(|(kind, object)| index::source(*kind, object)));
        keys
    }
}

/// The keys under which claims are indexed.
pub mod index {
    use super::{Key, SourceKind};

    pub fn class(name: &str) -> Key {
        Key::new("class", name)
    }

    /// The empty name stands for claims that have no selected node.
    pub fn node(name: &str) -> Key {
        Key::new("node", name)
    }

    pub fn source(kind: SourceKind, object: &Key) -> Key {
        Key::new(kind.object().plural, object.as_str())
    }
}

pub fn class_name(claim: &PersistentVolumeClaim) -> &str {
    claim
        .metadata
        .annotation(annotation::BETA_STORAGE_CLASS)
        .or(claim.spec.storage_class_name.as_deref())
        .unwrap_or_default()
}

/// The node whose topology counts. Here upstream honours the alpha annotation too.
pub fn selected_node(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim
        .metadata
        .annotation(SELECTED_NODE)
        .or(claim.metadata.annotation(ALPHA_SELECTED_NODE))
        .filter(|node| !node.is_empty())
}

/// It changes when a person asks for a retry.
pub fn retry_requested(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.metadata.annotation(annotation::RETRY_REQUESTED)
}

/// The node that the scheduler has chosen.
pub fn scheduled_node(claim: &PersistentVolumeClaim) -> Option<&str> {
    claim.metadata.annotation(SELECTED_NODE).filter(|node| !node.is_empty())
}

/// A hash that is equal for any two handles which may name one volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HandleHash(NonZeroU64);

impl HandleHash {
    pub fn of_handle(plugin: Option<&dyn Plugin>, handle: &str) -> Self {
        Self(NonZeroU64::MIN | migration::handle_identity(plugin, handle))
    }

    /// None for a PV that no CSI driver can be called for.
    pub fn of(plugin: Option<&dyn Plugin>, volume: PersistentVolume) -> Option<Self> {
        Some(Self::of_handle(plugin, &migration::resolve(volume).ok()?.csi.volume_handle))
    }

    /// It has a slash, so it is never a PV's name.
    pub fn index_key(self) -> Key {
        Key::new("volume", &format!("{:x}", self.0))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeRecord {
    /// The fingerprint of the UID in its `claimRef`.
    claim: u64,
    /// None for a volume that this provisioner's driver cannot reach, such as another node's.
    pub id: Option<HandleHash>,
    pub action: Option<Arc<PvAction>>,
}

// One is kept for every volume of the driver.
const _: () = assert!(size_of::<VolumeRecord>() <= 24);

impl VolumeRecord {
    pub fn new(claim_uid: Option<&str>, id: Option<HandleHash>, action: Option<PvAction>) -> Self {
        Self { claim: fingerprint(claim_uid), id, action: action.map(Arc::new) }
    }

    pub fn is_for(&self, claim_uid: &str) -> bool {
        self.claim == fingerprint(Some(claim_uid))
    }

    pub fn is_to_be_deleted(&self) -> bool {
        matches!(self.action.as_deref(), Some(PvAction::Delete(_)))
    }

    pub fn is_orphan(&self) -> bool {
        matches!(self.action.as_deref(), Some(PvAction::Orphan(_)))
    }

    /// Only the PVs whose fate depends on other PVs of the same volume are indexed, so a bound one costs nothing.
    pub fn index_keys(&self) -> Vec<Key> {
        self.id.filter(|_| self.is_to_be_deleted() || self.is_orphan()).map(HandleHash::index_key).into_iter().collect()
    }
}

/// Another PV that names the same volume.
#[derive(Clone, Debug, PartialEq)]
pub struct Alias {
    pub name: Key,
    /// It is released with the policy `Delete`, so it does not hold the volume.
    pub is_to_be_deleted: bool,
}

/// What a PV of this provisioner needs.
#[derive(Clone, Debug, PartialEq)]
pub enum PvAction {
    AddFinalizer { uid: String, finalizers: Vec<String> },
    RemoveFinalizer { uid: String },
    Delete(Box<PersistentVolume>),
    Orphan(Orphan),
}

impl PvAction {
    /// `is_on_this_node` is false for another node's volume.
    pub fn of(volume: &PersistentVolume, is_on_this_node: bool) -> Option<Self> {
        let meta = &volume.metadata;
        let is_protected = meta.has_finalizer(FINALIZER);
        match (volume.spec.persistent_volume_reclaim_policy, volume.status.phase) {
            (ReclaimPolicy::Delete, Phase::Bound) if !is_protected && !meta.is_deleting() => {
                Some(Self::AddFinalizer { uid: meta.uid.clone(), finalizers: meta.finalizers.clone() })
            }
            (ReclaimPolicy::Delete, Phase::Released) if is_on_this_node && (is_protected || !meta.is_deleting()) => {
                Some(Self::Delete(volume.clone().into()))
            }
            (ReclaimPolicy::Delete, _) => None,
            _ if is_protected => Some(Self::RemoveFinalizer { uid: meta.uid.clone() }),
            _ => Orphan::of(volume).filter(|_| is_on_this_node).map(Self::Orphan),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_pvs_action_follows_its_policy_phase_and_finalizer() {
        // Each letter is for the PV without the finalizer, with it, and both again while it is being deleted.
        for (policy, phase, is_on_this_node, expected) in [
            ("Delete", "Bound", true, "A---"),
            ("Delete", "Released", true, "DD-D"),
            ("Delete", "Released", false, "----"),
            ("Delete", "Failed", true, "----"),
            ("Delete", "Available", true, "----"),
            ("Retain", "Released", true, "-R-R"),
            ("Recycle", "Bound", false, "-R-R"),
        ] {
            let letter = |(deleted, finalizers): (Option<&str>, &[&str])| {
                let metadata = json!({"deletionTimestamp": deleted, "finalizers": finalizers});
                let spec = json!({"persistentVolumeReclaimPolicy": policy});
                let volume = from_value(json!({"metadata": metadata, "spec": spec, "status": {"phase": phase}}));
                match PvAction::of(&volume.unwrap(), is_on_this_node) {
                    Some(PvAction::AddFinalizer { .. }) => 'A',
                    Some(PvAction::RemoveFinalizer { .. }) => 'R',
                    Some(PvAction::Delete(_)) => 'D',
                    Some(PvAction::Orphan(_)) => 'K',
                    None => '-',
                }
            };
            let deleted = Some("2026-01-01T00:00:00Z");
            let cases = [(None, &[][..]), (None, &[FINALIZER]), (deleted, &[]), (deleted, &[FINALIZER])];
            assert_eq!(String::from_iter(cases.map(letter)), expected, "{policy} {phase}");
        }
    }
}
