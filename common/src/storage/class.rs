//! StorageClasses and VolumeAttributesClasses.

use k8s_openapi::api::storage::{v1 as storage, v1beta1};
use serde::Deserialize;

use super::enums::{BindingMode, ReclaimPolicy};
use crate::cluster::{Kind, Object, ObjectMeta, StringMap, null_as_default};

/// A StorageClass.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct StorageClass {
    pub metadata: ObjectMeta,
    pub provisioner: String,
    pub parameters: StringMap,
    pub reclaim_policy: ReclaimPolicy,
    pub volume_binding_mode: BindingMode,
    pub mount_options: Vec<String>,
    pub allowed_topologies: Vec<TopologyTerm>,
}

crate::tags!(StorageClass {
    metadata: 1,
    provisioner: 2,
    parameters: 3,
    reclaim_policy: 4,
    mount_options: 5,
    volume_binding_mode: 7,
    allowed_topologies: 8
});

crate::object!(StorageClass, Kind::of::<storage::StorageClass>(), Accept::Protobuf);

impl StorageClass {
    /// Whether a volume is made only once the scheduler has selected a node.
    pub fn waits_for_consumer(&self) -> bool {
        self.volume_binding_mode == BindingMode::WaitForFirstConsumer
    }
}

/// One of a StorageClass's `allowedTopologies`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct TopologyTerm {
    pub match_label_expressions: Vec<TopologyLabel>,
}

crate::tags!(TopologyTerm { match_label_expressions: 1 });

/// The values that a topology key may have.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct TopologyLabel {
    pub key: String,
    #[serde(deserialize_with = "null_as_default")]
    pub values: Vec<String>,
}

crate::tags!(TopologyLabel { key: 1, values: 2 });

/// A VolumeAttributesClass, of either version that is served.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct VolumeAttributesClass {
    pub metadata: ObjectMeta,
    pub driver_name: String,
    pub parameters: StringMap,
}

crate::tags!(VolumeAttributesClass { metadata: 1, driver_name: 2, parameters: 3 });

crate::object!(
    VolumeAttributesClass,
    Kind { api_version: "storage.k8s.io/v1", ..VolumeAttributesClass::BETA },
    Accept::Protobuf
);

impl VolumeAttributesClass {
    const BETA: Kind = Kind::of::<v1beta1::VolumeAttributesClass>();

    /// The versions to ask discovery for, best first. Kubernetes 1.31 to 1.33 serve only the beta.
    pub const VERSIONS: [Kind; 2] = [<Self as Object>::KIND, Self::BETA];
}
