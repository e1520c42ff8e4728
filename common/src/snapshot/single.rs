//! VolumeSnapshots and their contents.

#![expect(missing_docs, reason = "the fields are those of the Kubernetes API")]

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::api::resource;
use serde::Deserialize;

use super::{
    kind,
    parts::{DeletionPolicy, SnapshotError, SnapshotRef},
};
use crate::{
    cluster::{ObjectMeta, null_as_default},
    storage::VolumeMode,
};

/// A user's request for a snapshot.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolumeSnapshot {
    pub metadata: ObjectMeta,
    #[serde(deserialize_with = "null_as_default")]
    pub spec: SnapshotSpec,
    #[serde(deserialize_with = "null_as_default")]
    pub status: SnapshotStatus,
}

crate::object!(VolumeSnapshot, kind::SNAPSHOT);

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotSpec {
    #[serde(deserialize_with = "null_as_default")]
    pub source: SnapshotSource,
    pub volume_snapshot_class_name: Option<String>,
}

/// A claim for a dynamic snapshot, or a content for an imported one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotSource {
    pub persistent_volume_claim_name: Option<String>,
    pub volume_snapshot_content_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SnapshotStatus {
    pub bound_volume_snapshot_content_name: Option<String>,
    pub ready_to_use: Option<bool>,
    pub creation_time: Option<Timestamp>,
    /// The API allows a number or a string, and k8s-openapi's type reads both.
    pub restore_size: Option<resource::Quantity>,
    pub error: Option<SnapshotError>,
    pub volume_group_snapshot_name: Option<String>,
}

/// A snapshot in the storage.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolumeSnapshotContent {
    pub metadata: ObjectMeta,
    #[serde(deserialize_with = "null_as_default")]
    pub spec: ContentSpec,
    /// `None` until the sidecar has reported on the content for the first time.
    pub status: Option<ContentStatus>,
}

crate::object!(VolumeSnapshotContent, kind::CONTENT);

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentSpec {
    #[serde(deserialize_with = "null_as_default")]
    pub driver: String,
    #[serde(deserialize_with = "null_as_default")]
    pub deletion_policy: DeletionPolicy,
    #[serde(deserialize_with = "null_as_default")]
    pub source: ContentSource,
    #[serde(deserialize_with = "null_as_default")]
    pub volume_snapshot_ref: SnapshotRef,
    pub volume_snapshot_class_name: Option<String>,
    pub source_volume_mode: Option<VolumeMode>,
}

/// A volume for a dynamic snapshot or a group's member, or the ID of an imported snapshot.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentSource {
    pub volume_handle: Option<String>,
    pub snapshot_handle: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContentStatus {
    pub snapshot_handle: Option<String>,
    pub ready_to_use: Option<bool>,
    /// In nanoseconds since 1970.
    pub creation_time: Option<i64>,
    /// In bytes.
    pub restore_size: Option<i64>,
    pub error: Option<SnapshotError>,
    pub volume_group_snapshot_handle: Option<String>,
}
