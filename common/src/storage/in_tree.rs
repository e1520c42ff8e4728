//! The in-tree volume sources that have a migration. A PV and a pod spell them alike.

use serde::{Deserialize, Serialize};

use super::is_zero;

/// An AWS, Cinder or Portworx volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CloudDisk {
    #[serde(rename = "volumeID")]
    pub volume_id: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub fs_type: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub read_only: bool,
    /// AWS only.
    #[serde(skip_serializing_if = "is_zero")]
    pub partition: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct GceDisk {
    pub pd_name: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub fs_type: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub read_only: bool,
    #[serde(skip_serializing_if = "is_zero")]
    pub partition: i32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AzureDisk {
    pub disk_name: String,
    #[serde(rename = "diskURI")]
    pub disk_uri: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub kind: Option<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub caching_mode: Option<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub fs_type: Option<String>,
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AzureFile {
    pub share_name: String,
    pub secret_name: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub secret_namespace: Option<String>,
    #[serde(skip_serializing_if = "is_zero")]
    pub read_only: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VsphereDisk {
    pub volume_path: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub fs_type: String,
    #[serde(skip_serializing_if = "is_zero")]
    pub storage_policy_name: String,
}

impl From<super::CsiSource> for CloudDisk {
    fn from(csi: super::CsiSource) -> Self {
        Self { volume_id: csi.volume_handle, fs_type: csi.fs_type, read_only: csi.read_only, partition: 0 }
    }
}
