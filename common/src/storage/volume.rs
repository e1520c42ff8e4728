//! PersistentVolumes.

use serde::{Deserialize, Serialize};

use super::{AccessMode, AzureDisk, AzureFile, CloudDisk, GceDisk, Sizes, Usage, VolumeMode, VsphereDisk, is_zero};
use crate::cluster::{Key, Kind, Labels, Meta, null_as_default, secrets::SecretRef};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub metadata: Meta,
    pub spec: VolumeSpec,
    pub status: VolumeStatus,
}

crate::object!(Volume, Kind::cluster_wide("v1", "PersistentVolume", "persistentvolumes"));

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeStatus {
    pub phase: String,
    pub last_phase_transition_time: Option<jiff::Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSpec {
    pub capacity: Sizes,
    pub access_modes: Vec<AccessMode>,
    pub volume_mode: VolumeMode,
    #[serde(skip_serializing_if = "is_zero")]
    pub mount_options: Vec<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub claim_ref: Option<ClaimRef>,
    #[serde(skip_serializing_if = "is_zero")]
    pub persistent_volume_reclaim_policy: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub storage_class_name: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub volume_attributes_class_name: Option<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub node_affinity: Option<NodeAffinity>,
    #[serde(skip_serializing_if = "is_zero")]
    pub csi: Option<CsiSource>,
    #[serde(skip_serializing_if = "is_zero")]
    pub aws_elastic_block_store: Option<Box<CloudDisk>>,
    #[serde(skip_serializing_if = "is_zero")]
    pub gce_persistent_disk: Option<Box<GceDisk>>,
    #[serde(skip_serializing_if = "is_zero")]
    pub cinder: Option<Box<CloudDisk>>,
    #[serde(skip_serializing_if = "is_zero")]
    pub azure_disk: Option<Box<AzureDisk>>,
    #[serde(skip_serializing_if = "is_zero")]
    pub azure_file: Option<Box<AzureFile>>,
    #[serde(skip_serializing_if = "is_zero")]
    pub vsphere_volume: Option<Box<VsphereDisk>>,
    #[serde(skip_serializing_if = "is_zero")]
    pub portworx_volume: Option<Box<CloudDisk>>,
}

impl VolumeSpec {
    pub fn usage(&self) -> Usage {
        Usage {
            access_modes: self.access_modes.clone(),
            volume_mode: self.volume_mode,
            fs_type: self.csi.as_ref().map(|csi| csi.fs_type.clone()).unwrap_or_default(),
            mount_options: self.mount_options.clone(),
        }
    }

    pub fn is_served_by(&self, driver: &str) -> bool {
        self.csi.as_ref().is_some_and(|csi| csi.driver == driver)
    }

    /// The required node selector terms, of which one must match.
    pub fn affinity(&self) -> &[SelectorTerm] {
        self.node_affinity.as_ref().map_or(&[], |affinity| &affinity.required.node_selector_terms)
    }

    pub fn set_affinity(&mut self, terms: Vec<SelectorTerm>) {
        let required = NodeSelector { node_selector_terms: terms };
        self.node_affinity = (!required.node_selector_terms.is_empty()).then_some(NodeAffinity { required });
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimRef {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub resource_version: String,
}

impl ClaimRef {
    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiSource {
    pub driver: String,
    pub volume_handle: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub read_only: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub fs_type: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub volume_attributes: Labels,
    #[serde(skip_serializing_if = "is_zero")]
    pub controller_publish_secret_ref: Option<SecretRef>,
    #[serde(skip_serializing_if = "is_zero")]
    pub controller_expand_secret_ref: Option<SecretRef>,
    #[serde(skip_serializing_if = "is_zero")]
    pub node_stage_secret_ref: Option<SecretRef>,
    #[serde(skip_serializing_if = "is_zero")]
    pub node_publish_secret_ref: Option<SecretRef>,
    #[serde(skip_serializing_if = "is_zero")]
    pub node_expand_secret_ref: Option<SecretRef>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeAffinity {
    pub required: NodeSelector,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeSelector {
    #[serde(deserialize_with = "null_as_default")]
    pub node_selector_terms: Vec<SelectorTerm>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SelectorTerm {
    pub match_expressions: Vec<Requirement>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Requirement {
    pub key: String,
    pub operator: String,
    pub values: Vec<String>,
}

impl Requirement {
    pub fn one_of(key: &str, values: Vec<String>) -> Self {
        Self { key: key.into(), operator: "In".into(), values }
    }
}
