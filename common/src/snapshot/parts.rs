//! What single snapshots and groups have in common.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::cluster::{Key, null_as_default};

/// What becomes of the snapshot in the storage when its objects are deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DeletionPolicy {
    /// The snapshot is deleted.
    Delete,
    /// The snapshot is kept. A policy that is absent or that we do not know counts as this one.
    #[default]
    #[serde(other)]
    Retain,
}

/// A content's reference to its VolumeSnapshot or VolumeGroupSnapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct SnapshotRef {
    #[serde(deserialize_with = "null_as_default")]
    pub namespace: String,
    #[serde(deserialize_with = "null_as_default")]
    pub name: String,
    /// Empty until an imported content is bound.
    #[serde(deserialize_with = "null_as_default")]
    pub uid: String,
}

impl SnapshotRef {
    /// The key of the object that is referred to.
    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }
}

/// The `status.error` of any snapshot object.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct SnapshotError {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl SnapshotError {
    /// An error at `time`, which is cut to whole seconds as Kubernetes writes times.
    pub fn new(message: String, time: Timestamp) -> Self {
        Self { time: Timestamp::from_second(time.as_second()).ok(), message: Some(message) }
    }
}
