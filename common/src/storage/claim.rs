//! PersistentVolumeClaims.

use k8s_openapi::api::core::v1 as core;
use serde::Deserialize;

use super::{
    access::{AccessMode, VolumeMode},
    enums::Phase,
    quantity::ResourceList,
    selector::LabelSelector,
};
use crate::cluster::{
    Kind, ObjectMeta, StringMap, non_empty,
    protobuf::{Decode, Error, Value},
};

/// A claim: a `PersistentVolumeClaim`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct PersistentVolumeClaim {
    pub metadata: ObjectMeta,
    pub spec: PersistentVolumeClaimSpec,
    pub status: PersistentVolumeClaimStatus,
}

crate::tags!(PersistentVolumeClaim { metadata: 1, spec: 2, status: 3 });

crate::object!(PersistentVolumeClaim, Kind::of::<core::PersistentVolumeClaim>(), Accept::Protobuf);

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
    pub selector: Option<LabelSelector>,
}

crate::tags!(PersistentVolumeClaimSpec {
    access_modes: 1,
    resources: 2,
    volume_name: 3,
    selector: 4,
    storage_class_name: 5,
    volume_mode: 6,
    data_source: 7,
    data_source_ref: 8,
    volume_attributes_class_name: 9
});

/// A claim's `spec.resources`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resources {
    pub requests: ResourceList,
}

crate::tags!(Resources { requests: 2 });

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

crate::tags!(DataSource { api_group: 1, kind: 2, name: 3, namespace: 4 });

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

crate::tags!(PersistentVolumeClaimStatus {
    phase: 1,
    capacity: 3,
    conditions: 4,
    allocated_resources: 5,
    allocated_resource_statuses: 7,
    current_volume_attributes_class_name: 8,
    modify_volume_status: 9
});

/// The resizer compares conditions and writes them back, so an empty text must be absent, as it is in JSON.
impl Decode for core::PersistentVolumeClaimCondition {
    fn decode(value: Value) -> Result<Self, Error> {
        Ok(Self {
            type_: Decode::decode(value.field(1)?)?,
            status: Decode::decode(value.field(2)?)?,
            last_probe_time: Decode::decode(value.field(3)?)?,
            last_transition_time: Decode::decode(value.field(4)?)?,
            reason: non_empty(Decode::decode(value.field(5)?)?),
            message: non_empty(Decode::decode(value.field(6)?)?),
        })
    }
}

impl Decode for core::ModifyVolumeStatus {
    fn decode(value: Value) -> Result<Self, Error> {
        Ok(Self {
            target_volume_attributes_class_name: non_empty(Decode::decode(value.field(1)?)?),
            status: Decode::decode(value.field(2)?)?,
        })
    }
}
