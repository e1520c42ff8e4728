//! StorageClasses and VolumeAttributesClasses.

use serde::Deserialize;

use crate::cluster::{Kind, Labels, Meta, null_as_default};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StorageClass {
    pub metadata: Meta,
    pub provisioner: String,
    pub parameters: Labels,
    pub reclaim_policy: String,
    pub volume_binding_mode: String,
    pub mount_options: Vec<String>,
    pub allowed_topologies: Vec<TopologyTerm>,
}

crate::object!(StorageClass, Kind::cluster_wide("storage.k8s.io/v1", "StorageClass", "storageclasses"));

impl StorageClass {
    pub fn waits_for_consumer(&self) -> bool {
        self.volume_binding_mode == "WaitForFirstConsumer"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TopologyTerm {
    pub match_label_expressions: Vec<TopologyLabel>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct TopologyLabel {
    pub key: String,
    #[serde(deserialize_with = "null_as_default")]
    pub values: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttributesClass {
    pub metadata: Meta,
    pub driver_name: String,
    pub parameters: Labels,
}

crate::object!(
    AttributesClass,
    Kind::cluster_wide("storage.k8s.io/v1", "VolumeAttributesClass", "volumeattributesclasses")
);
