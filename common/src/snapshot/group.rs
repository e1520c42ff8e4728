//! VolumeGroupSnapshots and their contents.

#![expect(missing_docs, reason = "the fields are those of the Kubernetes API")]

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use serde::{Deserialize, Serialize};

use super::{
    kind,
    parts::{DeletionPolicy, SnapshotError, SnapshotRef},
};
use crate::cluster::{ObjectMeta, null_as_default};

/// A user's request for snapshots of several claims at one moment.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolumeGroupSnapshot {
    pub metadata: ObjectMeta,
    #[serde(deserialize_with = "null_as_default")]
    pub spec: GroupSpec,
    #[serde(deserialize_with = "null_as_default")]
    pub status: GroupStatus,
}

crate::object!(VolumeGroupSnapshot, kind::GROUP);

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupSpec {
    #[serde(deserialize_with = "null_as_default")]
    pub source: GroupSource,
    pub volume_group_snapshot_class_name: Option<String>,
}

/// A selector of claims for a dynamic group, or a content for an imported one.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupSource {
    pub selector: Option<LabelSelector>,
    pub volume_group_snapshot_content_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupStatus {
    pub bound_volume_group_snapshot_content_name: Option<String>,
    pub ready_to_use: Option<bool>,
    pub creation_time: Option<Timestamp>,
    pub error: Option<SnapshotError>,
}

/// A group snapshot in the storage.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct VolumeGroupSnapshotContent {
    pub metadata: ObjectMeta,
    #[serde(deserialize_with = "null_as_default")]
    pub spec: GroupContentSpec,
    /// `None` until the sidecar has reported on the content for the first time.
    pub status: Option<GroupContentStatus>,
}

crate::object!(VolumeGroupSnapshotContent, kind::GROUP_CONTENT);

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupContentSpec {
    #[serde(deserialize_with = "null_as_default")]
    pub driver: String,
    #[serde(deserialize_with = "null_as_default")]
    pub deletion_policy: DeletionPolicy,
    #[serde(deserialize_with = "null_as_default")]
    pub source: GroupContentSource,
    #[serde(deserialize_with = "null_as_default")]
    pub volume_group_snapshot_ref: SnapshotRef,
    pub volume_group_snapshot_class_name: Option<String>,
}

/// The volumes of a dynamic group, or the IDs of an imported one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupContentSource {
    #[serde(deserialize_with = "null_as_default")]
    pub volume_handles: Vec<String>,
    pub group_snapshot_handles: Option<GroupHandles>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupHandles {
    #[serde(deserialize_with = "null_as_default")]
    pub volume_group_snapshot_handle: String,
    #[serde(deserialize_with = "null_as_default")]
    pub volume_snapshot_handles: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GroupContentStatus {
    pub volume_group_snapshot_handle: Option<String>,
    pub ready_to_use: Option<bool>,
    pub creation_time: Option<Timestamp>,
    pub error: Option<SnapshotError>,
    #[serde(deserialize_with = "null_as_default")]
    pub volume_snapshot_info_list: Vec<MemberInfo>,
}

/// What the driver has said of one snapshot in a dynamic group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MemberInfo {
    #[serde(deserialize_with = "null_as_default")]
    pub volume_handle: String,
    #[serde(deserialize_with = "null_as_default")]
    pub snapshot_handle: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_to_use: Option<bool>,
    /// In nanoseconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub creation_time: Option<i64>,
    /// In bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restore_size: Option<i64>,
}
