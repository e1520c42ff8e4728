//! The kinds that are served, one version of an object, and all objects at one moment.

use std::sync::{Arc, OnceLock};

use serde_json::Value;

/// Every object of a namespaced kind is in this one.
pub const NAMESPACE: &str = "ns";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Claim,
    Volume,
    Pod,
    Secret,
    Class,
    AttributesClass,
    Attachment,
    CsiNode,
    Lease,
    Snapshot,
    Content,
    SnapshotClass,
    Group,
    GroupContent,
    GroupClass,
}

/// A kind's names in the API.
pub struct Names {
    pub kind: Kind,
    pub api_version: &'static str,
    pub name: &'static str,
    pub plural: &'static str,
}

const STORAGE: &str = "storage.k8s.io/v1";
const SNAPSHOTS: &str = "snapshot.storage.k8s.io/v1";
const GROUPS: &str = "groupsnapshot.storage.k8s.io/v1";

const fn names(kind: Kind, api_version: &'static str, name: &'static str, plural: &'static str) -> Names {
    Names { kind, api_version, name, plural }
}

pub static KINDS: [Names; 15] = [
    names(Kind::Claim, "v1", "PersistentVolumeClaim", "persistentvolumeclaims"),
    names(Kind::Volume, "v1", "PersistentVolume", "persistentvolumes"),
    names(Kind::Pod, "v1", "Pod", "pods"),
    names(Kind::Secret, "v1", "Secret", "secrets"),
    names(Kind::Class, STORAGE, "StorageClass", "storageclasses"),
    names(Kind::AttributesClass, STORAGE, "VolumeAttributesClass", "volumeattributesclasses"),
    names(Kind::Attachment, STORAGE, "VolumeAttachment", "volumeattachments"),
    names(Kind::CsiNode, STORAGE, "CSINode", "csinodes"),
    names(Kind::Lease, "coordination.k8s.io/v1", "Lease", "leases"),
    names(Kind::Snapshot, SNAPSHOTS, "VolumeSnapshot", "volumesnapshots"),
    names(Kind::Content, SNAPSHOTS, "VolumeSnapshotContent", "volumesnapshotcontents"),
    names(Kind::SnapshotClass, SNAPSHOTS, "VolumeSnapshotClass", "volumesnapshotclasses"),
    names(Kind::Group, GROUPS, "VolumeGroupSnapshot", "volumegroupsnapshots"),
    names(Kind::GroupContent, GROUPS, "VolumeGroupSnapshotContent", "volumegroupsnapshotcontents"),
    names(Kind::GroupClass, GROUPS, "VolumeGroupSnapshotClass", "volumegroupsnapshotclasses"),
];

impl Kind {
    pub fn names(self) -> &'static Names {
        KINDS.iter().find(|names| names.kind == self).unwrap()
    }

    pub fn is_namespaced(self) -> bool {
        matches!(self, Self::Claim | Self::Pod | Self::Secret | Self::Lease | Self::Snapshot | Self::Group)
    }

    pub fn is_custom(self) -> bool {
        [SNAPSHOTS, GROUPS].contains(&self.names().api_version)
    }
}

/// One version of an object.
pub struct Object {
    pub kind: Kind,
    pub name: String,
    pub uid: String,
    pub value: Value,
    /// The version that this one replaced.
    pub previous: Option<Arc<Self>>,
    pub(super) encoded: OnceLock<Vec<u8>>,
}

impl Object {
    /// The field at a path with dots, or null.
    pub fn at(&self, path: &str) -> &Value {
        path.split('.').fold(&self.value, |value, field| &value[field])
    }

    /// The text at a path with dots, or an empty one.
    pub fn text(&self, path: &str) -> &str {
        self.at(path).as_str().unwrap_or_default()
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.at("metadata.annotations")[key].as_str()
    }

    pub fn finalizers(&self) -> impl Iterator<Item = &str> {
        self.at("metadata.finalizers").as_array().into_iter().flatten().filter_map(Value::as_str)
    }

    pub fn has_finalizer(&self, name: &str) -> bool {
        self.finalizers().any(|finalizer| finalizer == name)
    }

    pub fn is_deleting(&self) -> bool {
        self.at("metadata.deletionTimestamp").is_string()
    }

    /// This version, and each earlier one that no restore has undone.
    pub fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |object| object.previous.as_deref())
    }

    pub fn encoded(&self) -> &[u8] {
        self.encoded.get_or_init(|| serde_json::to_vec(&self.value).unwrap())
    }
}

/// All objects at one moment, by kind and then by name.
#[derive(Clone, Default)]
pub struct State(Vec<Arc<Object>>);

impl State {
    pub fn get(&self, kind: Kind, name: &str) -> Option<&Arc<Object>> {
        self.0.get(self.search(kind, name).ok()?)
    }

    pub fn all(&self, kind: Kind) -> std::slice::Iter<'_, Arc<Object>> {
        let start = self.0.partition_point(|object| object.kind < kind);
        let end = self.0.partition_point(|object| object.kind <= kind);
        self.0[start..end].iter()
    }

    /// The very object, and not a later one of its name.
    pub fn with_uid(&self, kind: Kind, uid: &str) -> Option<&Arc<Object>> {
        self.all(kind).find(|object| object.uid == uid)
    }

    pub(super) fn put(&mut self, object: Arc<Object>) {
        match self.search(object.kind, &object.name) {
            Ok(index) => self.0[index] = object,
            Err(index) => self.0.insert(index, object),
        }
    }

    pub(super) fn remove(&mut self, kind: Kind, name: &str) {
        self.0.retain(|object| object.kind != kind || object.name != name);
    }

    fn search(&self, kind: Kind, name: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|object| (object.kind, object.name.as_str()).cmp(&(kind, name)))
    }
}
