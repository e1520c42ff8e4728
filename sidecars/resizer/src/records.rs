//! What the resizer caches of claims and PVs.

use std::sync::Arc;

use outrigger_common::{
    cluster::{Interner, Key, fingerprint, secrets::SecretRef},
    driver::Origin,
    migration::{self, Resolved, SourceError},
    storage::{Bytes, CsiVolume, PersistentVolume, PersistentVolumeClaim, Phase, VolumeSettings, annotation},
};

use crate::status::{Status, storage_size};

const STORAGE_RESIZER: &str = "volume.kubernetes.io/storage-resizer";
pub const PRE_RESIZE_CAPACITY: &str = "volume.alpha.kubernetes.io/pre-resize-capacity";

/// A bound claim.
#[derive(Clone, Debug, PartialEq)]
pub struct ClaimRecord {
    pub uid: String,
    pub volume: Key,
    pub requested: Bytes,
    /// `spec.volumeAttributesClassName`, or empty.
    pub wanted_class: String,
    /// The driver to which the controller manager has handed the expansion of an in-tree volume.
    pub storage_resizer: Option<String>,
    pub selected_node: Option<String>,
    /// It changes when a person asks for a retry.
    pub retry_requested: Option<String>,
    pub status: Status,
}

impl ClaimRecord {
    /// None if the claim is not bound.
    pub fn from(PersistentVolumeClaim { metadata, spec, status }: PersistentVolumeClaim) -> Option<Self> {
        if status.phase != Phase::Bound || spec.volume_name.is_empty() {
            return None;
        }
        Some(Self {
            volume: spec.volume_name.as_str().into(),
            requested: storage_size(&spec.resources.requests).unwrap_or_default(),
            wanted_class: spec.volume_attributes_class_name.unwrap_or_default(),
            storage_resizer: metadata.annotation(STORAGE_RESIZER).map(String::from),
            selected_node: metadata.annotation(annotation::SELECTED_NODE).map(String::from),
            retry_requested: metadata.annotation(annotation::RETRY_REQUESTED).map(String::from),
            status: Status::from(status, &metadata),
            uid: metadata.uid,
        })
    }

    pub fn wants_expansion(&self) -> bool {
        self.requested > self.status.capacity
    }

    pub fn wants_modification(&self) -> bool {
        self.status.modification.is_some() || self.wanted_class != self.status.current_class
    }

    /// Whether the claim asks for anything. Only such claims are cached.
    pub fn is_unsettled(&self) -> bool {
        self.wants_expansion() || self.wants_modification()
    }

    /// A claim is indexed by its PV, and by the VolumeAttributesClasses that it names.
    pub fn index_keys(self: &Arc<Self>) -> Vec<Key> {
        let classes = [self.wanted_class.as_str(), self.status.target_class()];
        let classes = classes.into_iter().filter(|name| !name.is_empty()).map(class_index_key);
        classes.chain([self.volume.clone()]).collect()
    }
}

/// A PV's name has no slash, so these keys and the names of PVs can share an index.
pub fn class_index_key(name: &str) -> Key {
    Key::new("class", name)
}

/// A PV of this driver.
#[derive(Clone, Debug, PartialEq)]
pub struct VolumeRecord {
    pub capacity: Bytes,
    pub origin: Origin,
    pub has_node_affinity: bool,
    /// It has the annotation [`PRE_RESIZE_CAPACITY`].
    pub has_pre_resize_capacity: bool,
    /// The PV's claim, but only while the PV has that annotation.
    pub pre_resize_claim: Option<Box<Key>>,
    pub csi: Result<CsiVolume, Box<SourceError>>,
    /// The fingerprint of `claimRef.uid`.
    claim_uid: u64,
}

// One is cached for every volume of the driver.
const _: () = assert!(size_of::<VolumeRecord>() <= 56);

impl VolumeRecord {
    pub fn from(volume: PersistentVolume, interner: &Interner<VolumeSettings>) -> Self {
        let (annotations, claim) = (&volume.metadata.annotations, volume.spec.claim_ref.as_ref());
        let modify_secret =
            SecretRef::from_pair(annotations, annotation::MODIFY_SECRET_NAME, annotation::MODIFY_SECRET_NAMESPACE);
        let to_csi_volume = |Resolved { csi, usage, .. }| {
            let expand_secret = csi.controller_expand_secret_ref;
            let modify_secret = modify_secret.or_else(|| expand_secret.clone());
            let settings = VolumeSettings { usage, expand_secret, modify_secret, ..VolumeSettings::default() };
            CsiVolume::new(&csi.volume_handle, settings, interner)
        };
        let is_annotated = annotations.contains_key(PRE_RESIZE_CAPACITY);
        Self {
            capacity: storage_size(&volume.spec.capacity).unwrap_or_default(),
            origin: if volume.spec.csi.is_some() { Origin::Native } else { Origin::Migrated },
            has_node_affinity: !volume.spec.affinity().is_empty(),
            has_pre_resize_capacity: is_annotated,
            pre_resize_claim: claim.filter(|_| is_annotated).map(|claim| Box::new(claim.key())),
            claim_uid: fingerprint(claim.map(|claim| claim.uid.as_str())),
            csi: migration::resolve(volume).map(to_csi_volume).map_err(Box::new),
        }
    }

    pub fn is_bound_to(&self, claim_uid: &str) -> bool {
        self.claim_uid == fingerprint(Some(claim_uid))
    }

    pub fn has_handle(&self, handle: &str) -> bool {
        self.csi.as_ref().is_ok_and(|csi| *csi.handle == *handle)
    }

    /// Whether `driver` is the one to expand the volume. An in-tree volume must first be handed to it.
    pub fn is_expanded_by(&self, driver: &str, claim: &ClaimRecord) -> bool {
        let is_handed_over = self.origin == Origin::Native || claim.storage_resizer.as_deref() == Some(driver);
        is_handed_over && self.is_bound_to(&claim.uid)
    }

    /// Only a PV with the annotation [`PRE_RESIZE_CAPACITY`] is indexed, by its claim.
    pub fn index_keys(&self) -> Vec<Key> {
        self.pre_resize_claim.as_deref().cloned().into_iter().collect()
    }
}

#[cfg(test)]
pub mod fixtures {
    use serde_json::{Value, json};

    use super::*;

    pub fn claim(requested: i64, mut status: Value) -> ClaimRecord {
        let spec = json!({"volumeName": "pv", "resources": {"requests": {"storage": requested.to_string()}}});
        status["phase"] = json!("Bound");
        let object = json!({"metadata": {"uid": "u"}, "spec": spec, "status": status});
        ClaimRecord::from(serde_json::from_value(object).unwrap()).unwrap()
    }

    pub fn volume(capacity: i64) -> VolumeRecord {
        volume_of("u", capacity)
    }

    pub fn volume_of(claim_uid: &str, capacity: i64) -> VolumeRecord {
        let secret = json!({"namespace": "ns", "name": "login"});
        let spec = json!({
            "capacity": {"storage": capacity.to_string()},
            "accessModes": ["ReadWriteOnce"],
            "claimRef": {"uid": claim_uid},
            "csi": {"volumeHandle": "h", "controllerExpandSecretRef": secret},
        });
        VolumeRecord::from(serde_json::from_value(json!({"spec": spec})).unwrap(), &Interner::default())
    }
}
