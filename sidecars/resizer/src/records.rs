//! What the resizer keeps of claims and volumes. A claim that asks for nothing is not kept at all.

use std::sync::Arc;

use outrigger_common::{
    cluster::{Interner, Key, Object, ResourceVersion, events::ObjectReference, fingerprint, secrets::SecretRef},
    driver::Origin,
    migration::{self, Resolved, SourceError},
    storage::{self, Bytes, ResourceList, Usage, annotation},
};

use crate::status::Status;

const RESIZER_ANNOTATION: &str = "volume.kubernetes.io/storage-resizer";
pub const PRE_RESIZE_CAPACITY: &str = "volume.alpha.kubernetes.io/pre-resize-capacity";

/// A bound claim.
#[derive(Clone, Debug, PartialEq)]
pub struct ClaimRecord {
    pub uid: String,
    pub volume: Key,
    pub requested: Bytes,
    /// Empty for none.
    pub wanted_class: String,
    /// The driver to which the control plane handed an in-tree volume.
    pub resizer: Option<String>,
    pub status: Status,
}

impl ClaimRecord {
    pub fn from(claim: storage::PersistentVolumeClaim) -> Option<Self> {
        let storage::PersistentVolumeClaim { metadata, spec, status } = claim;
        (status.phase == storage::Phase::Bound && !spec.volume_name.is_empty()).then(|| Self {
            volume: spec.volume_name.as_str().into(),
            requested: size(&spec.resources.requests).unwrap_or_default(),
            wanted_class: spec.volume_attributes_class_name.unwrap_or_default(),
            resizer: metadata.annotation(RESIZER_ANNOTATION).map(String::from),
            status: Status::from(status, &metadata),
            uid: metadata.uid,
        })
    }

    pub fn wants_growth(&self) -> bool {
        self.requested > self.status.capacity
    }

    pub fn wants_change(&self) -> bool {
        self.status.modification.is_some() || self.wanted_class != self.status.current_class
    }

    pub fn terms(self: &Arc<Self>) -> Vec<Key> {
        let target = self.status.modification.iter().map(|status| &status.target_volume_attributes_class_name);
        let classes = target.chain([&self.wanted_class]).filter(|name| !name.is_empty()).map(|name| class_term(name));
        classes.chain([self.volume.clone()]).collect()
    }

    pub fn subject(&self, key: &Key, version: ResourceVersion) -> ObjectReference {
        ObjectReference { kind: storage::PersistentVolumeClaim::KIND, key: key.clone(), uid: self.uid.clone(), version }
    }
}

/// A PV's name has no slash, so both kinds of term fit in one index.
pub fn class_term(name: &str) -> Key {
    Key::new("class", name)
}

/// A size too large for CSI counts as the largest, which the driver then refuses in its own words.
pub fn size(sizes: &ResourceList) -> Option<Bytes> {
    sizes.storage.as_ref().map(|quantity| quantity.bytes().unwrap_or(Bytes(i64::MAX)))
}

#[derive(Clone, Debug, PartialEq)]
pub struct VolumeRecord {
    pub capacity: Bytes,
    pub has_pre_resize_capacity: bool,
    /// None for another driver's.
    pub form: Option<Origin>,
    pub target: Result<Target, Box<SourceError>>,
    claim: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub handle: Arc<str>,
    pub traits: Arc<Traits>,
}

/// What the volumes of one class usually have in common.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Traits {
    pub usage: Usage,
    pub expand_secret: Option<SecretRef>,
    pub modify_secret: Option<SecretRef>,
}

impl VolumeRecord {
    pub fn from(volume: storage::PersistentVolume, is_ours: bool, traits: &Interner<Traits>) -> Self {
        let annotations = &volume.metadata.annotations;
        let modify_secret =
            SecretRef::from_pair(annotations, annotation::MODIFY_SECRET_NAME, annotation::MODIFY_SECRET_NAMESPACE);
        let target = |Resolved { csi, usage, .. }| {
            let expand_secret = csi.controller_expand_secret_ref;
            let modify_secret = modify_secret.or_else(|| expand_secret.clone());
            Target {
                handle: csi.volume_handle.into(),
                traits: traits.share(Traits { usage, expand_secret, modify_secret }),
            }
        };
        Self {
            capacity: size(&volume.spec.capacity).unwrap_or_default(),
            has_pre_resize_capacity: annotations.contains_key(PRE_RESIZE_CAPACITY),
            form: is_ours.then(|| if volume.spec.csi.is_some() { Origin::Native } else { Origin::Migrated }),
            claim: fingerprint(volume.spec.claim_ref.as_ref().map(|claim| claim.uid.as_str())),
            target: migration::resolve(volume).map(target).map_err(Box::new),
        }
    }

    pub fn is_bound_to(&self, claim: &ClaimRecord) -> bool {
        self.claim == fingerprint(Some(claim.uid.as_str()))
    }

    pub fn target(&self) -> Result<&Target, SourceError> {
        self.target.as_ref().map_err(|error| (**error).clone())
    }
}

// One is kept for every volume of the driver.
const _: () = assert!(size_of::<VolumeRecord>() <= 48);

#[cfg(test)]
pub mod fixtures {
    use serde_json::{Value, json};

    use super::*;

    pub fn claim(requested: i64, status: Value) -> ClaimRecord {
        let spec = json!({"volumeName": "pv", "resources": {"requests": {"storage": requested.to_string()}}});
        let mut object = json!({"metadata": {"uid": "u"}, "spec": spec});
        object["status"] = status;
        object["status"]["phase"] = json!("Bound");
        ClaimRecord::from(serde_json::from_value(object).unwrap()).unwrap()
    }

    pub fn volume(capacity: i64) -> VolumeRecord {
        let spec = json!({"capacity": {"storage": capacity.to_string()}, "claimRef": {"uid": "u"}, "csi": {"volumeHandle": "h"}});
        VolumeRecord::from(serde_json::from_value(json!({"spec": spec})).unwrap(), true, &Interner::default())
    }
}
