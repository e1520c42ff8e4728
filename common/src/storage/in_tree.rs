//! The in-tree volume sources that have a migration. A PV and a pod spell them alike.

use serde::Deserialize;

/// An AWS, Cinder or Portworx volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct CloudDisk {
    #[serde(rename = "volumeID")]
    pub volume_id: String,
    pub fs_type: String,
    pub read_only: bool,
    /// AWS only.
    pub partition: i32,
}

/// A `gcePersistentDisk`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct GceDisk {
    pub pd_name: String,
    pub fs_type: String,
    pub read_only: bool,
    pub partition: i32,
}

/// An `azureDisk`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct AzureDisk {
    pub disk_name: String,
    #[serde(rename = "diskURI")]
    pub disk_uri: String,
    pub kind: Option<String>,
    pub caching_mode: Option<String>,
    pub fs_type: Option<String>,
    pub read_only: bool,
}

/// An `azureFile` share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct AzureFile {
    pub share_name: String,
    pub secret_name: String,
    pub secret_namespace: Option<String>,
    pub read_only: bool,
}

/// A `vsphereVolume`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct VsphereDisk {
    pub volume_path: String,
    pub fs_type: String,
    pub storage_policy_name: String,
}
