//! The in-tree volume sources that have a migration. A PV and a pod spell them alike in JSON; the tags are a PV's.

use serde::Deserialize;

/// A Cinder or Portworx volume.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct CloudDisk {
    #[serde(rename = "volumeID")]
    pub volume_id: String,
    pub fs_type: String,
    pub read_only: bool,
}

crate::tags!(CloudDisk { volume_id: 1, fs_type: 2, read_only: 3 });

/// An `awsElasticBlockStore`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct AwsDisk {
    #[serde(rename = "volumeID")]
    pub volume_id: String,
    pub fs_type: String,
    pub read_only: bool,
    pub partition: i32,
}

crate::tags!(AwsDisk { volume_id: 1, fs_type: 2, partition: 3, read_only: 4 });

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

crate::tags!(GceDisk { pd_name: 1, fs_type: 2, partition: 3, read_only: 4 });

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

crate::tags!(AzureDisk { disk_name: 1, disk_uri: 2, caching_mode: 3, fs_type: 4, read_only: 5, kind: 6 });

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

crate::tags!(AzureFile { secret_name: 1, share_name: 2, read_only: 3, secret_namespace: 4 });

/// A `vsphereVolume`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct VsphereDisk {
    pub volume_path: String,
    pub fs_type: String,
    pub storage_policy_name: String,
}

crate::tags!(VsphereDisk { volume_path: 1, fs_type: 2, storage_policy_name: 3 });
