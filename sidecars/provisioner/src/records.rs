//! What the provisioner keeps of claims and PVs. A bound claim is kept only as a clone's source that is being deleted.

use std::sync::Arc;

use jiff::Timestamp;
use outrigger_common::{
    cluster::{Key, fingerprint},
    migration::VolumeIdentity,
    storage::{PersistentVolume, PersistentVolumeClaim, Phase, ReclaimPolicy, annotation},
};

pub use outrigger_common::storage::annotation::SELECTED_NODE;

use crate::{intent::source::SourceKind, orphan::Orphan};

pub const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
const ALPHA_SELECTED_NODE: &str = "volume.alpha.kubernetes.io/selected-node";

#[derive(Clone, Debug, PartialEq)]
pub struct ClaimRecord {
    /// The claim, while it waits for a volume from this provisioner.
    pub waiting: Option<Arc<PersistentVolumeClaim>>,
    /// What it is still to be filled from, whoever provisions it.
    pub source: Option<(SourceKind, Key)>,
    pub created: Option<Timestamp>,
    /// It is being deleted, and has the finalizer of a clone's source.
    pub is_deleting_clone_source: bool,
}

impl ClaimRecord {
    pub fn index_keys(&self) -> Vec<Key> {
        let mut keys = Vec::new();
        if let Some(claim) = &self.waiting {
            keys.extend([index::class(class_name(claim)), index::claim(ClaimName::of(&claim.metadata.key()))]);
        }
        keys.extend(self.source.iter().map(|(kind, object)| index::source(*kind, object)));
        keys
    }
}

/// The keys under which claims and PVs are indexed. Each has a slash, so none is a PV's name.
pub mod index {
    use super::{ClaimName, Key, SourceKind, VolumeIdentity};

    pub fn class(name: &str) -> Key {
        Key::new("class", name)
    }

    pub fn claim(name: ClaimName) -> Key {
        Key::new("claim", &format!("{:x}", name.0))
    }

    /// Volumes of one name in different places share a key.
    pub fn volume(id: VolumeIdentity) -> Key {
        Key::new("volume", &format!("{:x}", id.name_hash()))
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

/// The fingerprint of a claim's namespace and name. Some drivers name a volume's folder after those, so the volumes of
/// two claims of one name may share their data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClaimName(u64);

impl ClaimName {
    pub fn of(claim: &Key) -> Self {
        Self(fingerprint(claim.as_str()))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeRecord {
    /// From its `claimRef`.
    pub claim_name: ClaimName,
    /// A short fingerprint of the UID in its `claimRef`.
    claim_uid: u32,
    /// This provisioner may delete the volume once that claim is gone, with no person's help.
    pub is_deletable: bool,
    /// It is released with the policy `Delete`. Its volume may be gone already, while another finalizer keeps the PV.
    pub is_released_for_deletion: bool,
    /// None for a volume that this provisioner's driver cannot reach, such as another node's.
    pub id: Option<VolumeIdentity>,
    pub action: Option<Arc<PvAction>>,
}

// One is kept for every volume of the driver.
const _: () = assert!(size_of::<VolumeRecord>() <= 40);

fn short_fingerprint(uid: &str) -> u32 {
    u32::try_from(fingerprint(uid) >> 32).unwrap_or_default()
}

impl VolumeRecord {
    /// `is_served` tells whether this provisioner is the one to delete the volume. The `id` is left to the caller.
    pub fn new(volume: &PersistentVolume, is_served: bool, action: Option<PvAction>) -> Self {
        let claim = volume.spec.claim_ref.clone().unwrap_or_default();
        let is_deletable = match (&action, volume.status.phase) {
            (Some(PvAction::Delete(_)), _) => true,
            (Some(PvAction::Orphan(orphan)), _) => orphan.deletable_since.is_some(),
            (_, Phase::Released | Phase::Failed) => false,
            _ => {
                is_served
                    && !claim.uid.is_empty()
                    && volume.spec.persistent_volume_reclaim_policy == ReclaimPolicy::Delete
            }
        };
        Self {
            claim_name: ClaimName::of(&claim.key()),
            claim_uid: short_fingerprint(&claim.uid),
            is_deletable,
            is_released_for_deletion: volume.status.phase == Phase::Released
                && volume.spec.persistent_volume_reclaim_policy == ReclaimPolicy::Delete,
            id: None,
            action: action.map(Arc::new),
        }
    }

    pub fn is_for(&self, claim_uid: &str) -> bool {
        self.claim_uid == short_fingerprint(claim_uid)
    }

    pub fn has_same_claim(&self, other: &Self) -> bool {
        self.claim_name == other.claim_name && self.claim_uid == other.claim_uid
    }

    /// Whether the PV may name the volume `id`.
    pub fn names(&self, id: VolumeIdentity) -> bool {
        self.id.is_some_and(|own| own.may_equal(id))
    }

    /// Whether the two PVs name one volume, or claims of one name.
    pub fn may_share_data(&self, other: &Self) -> bool {
        other.id.is_some_and(|id| self.names(id)) || self.claim_name == other.claim_name
    }

    pub fn is_to_be_deleted(&self) -> bool {
        matches!(self.action.as_deref(), Some(PvAction::Delete(_)))
    }

    pub fn is_orphan(&self) -> bool {
        matches!(self.action.as_deref(), Some(PvAction::Orphan(_)))
    }

    /// Only the PVs whose fate depends on other PVs or claims are indexed, so a bound one costs nothing.
    pub fn index_keys(&self) -> Vec<Key> {
        let mut keys = Vec::new();
        if self.is_to_be_deleted() || self.is_orphan() {
            keys.extend(self.id.map(index::volume));
        }
        if self.is_orphan() {
            keys.push(index::claim(self.claim_name));
        }
        keys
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
    AddFinalizer {
        uid: String,
        finalizers: Vec<String>,
    },
    RemoveFinalizer {
        uid: String,
    },
    Delete(Box<PersistentVolume>),
    /// It is being deleted and has our finalizer, but is neither bound nor released.
    Unreleased(Box<PersistentVolume>),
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
            (ReclaimPolicy::Delete, Phase::Failed | Phase::Other)
                if is_on_this_node && is_protected && meta.is_deleting() =>
            {
                Some(Self::Unreleased(volume.clone().into()))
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
            ("Delete", "Failed", true, "---U"),
            ("Delete", "Available", true, "---U"),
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
                    Some(PvAction::Unreleased(_)) => 'U',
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
