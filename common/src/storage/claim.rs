//! PersistentVolumeClaims.

use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Serialize, de::IgnoredAny};

use super::{
    access::{AccessMode, VolumeMode},
    enums::Phase,
    quantity::Quantity,
};
use crate::cluster::{Kind, ObjectMeta, StringMap};

/// A claim: a `PersistentVolumeClaim`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct PersistentVolumeClaim {
    pub metadata: ObjectMeta,
    pub spec: PersistentVolumeClaimSpec,
    pub status: PersistentVolumeClaimStatus,
}

crate::object!(PersistentVolumeClaim, Kind::of::<core::PersistentVolumeClaim>());

/// A claim's `spec`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct PersistentVolumeClaimSpec {
    pub access_modes: Vec<AccessMode>,
    pub volume_mode: VolumeMode,
    pub resources: Resources,
    pub volume_name: String,
    pub storage_class_name: Option<String>,
    pub volume_attributes_class_name: Option<String>,
    pub data_source: Option<DataSource>,
    pub data_source_ref: Option<DataSource>,
    /// Whether the claim has a `selector`, which no provisioner can honour.
    #[serde(rename = "selector", deserialize_with = "is_present")]
    pub has_selector: bool,
}

fn is_present<'de, D: serde::Deserializer<'de>>(from: D) -> Result<bool, D::Error> {
    Ok(Option::<IgnoredAny>::deserialize(from)?.is_some())
}

/// A claim's `spec.resources`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resources {
    pub requests: ResourceList,
}

/// A resource list, of which only storage matters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct ResourceList {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub storage: Option<Quantity>,
}

/// The object from which a claim's volume is to be filled.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct DataSource {
    pub api_group: Option<String>,
    pub kind: String,
    pub name: String,
    pub namespace: Option<String>,
}

/// A claim's `status`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct PersistentVolumeClaimStatus {
    pub phase: Phase,
    pub capacity: ResourceList,
    pub allocated_resources: ResourceList,
    pub allocated_resource_statuses: StringMap,
    pub conditions: Vec<core::PersistentVolumeClaimCondition>,
    pub current_volume_attributes_class_name: Option<String>,
    pub modify_volume_status: Option<core::ModifyVolumeStatus>,
}
