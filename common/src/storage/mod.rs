//! Kubernetes' storage objects, cut down to the fields in use, and their meaning in CSI terms.

mod access;
mod claim;
mod class;
mod in_tree;
mod node;
mod quantity;
mod volume;

pub use access::{AccessError, AccessMode, Usage, VolumeMode};
pub use claim::{Claim, ClaimSpec, ClaimStatus, Condition, DataSource, ModifyStatus, Sizes};
pub use class::{AttributesClass, StorageClass, TopologyLabel, TopologyTerm};
pub use in_tree::{AzureDisk, AzureFile, CloudDisk, GceDisk, VsphereDisk};
pub use node::{Attachment, CsiNode, Node, NodeDriver};
pub use quantity::{Bytes, Quantity, QuantityError};
pub use volume::{ClaimRef, CsiSource, NodeAffinity, Requirement, SelectorTerm, Volume, VolumeSpec};

/// Annotations that more than one sidecar reads or writes.
pub mod annotation {
    pub const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";
    pub const MODIFY_SECRET_NAME: &str = "volume.kubernetes.io/controller-modify-secret-name";
    pub const MODIFY_SECRET_NAMESPACE: &str = "volume.kubernetes.io/controller-modify-secret-namespace";
    pub const BETA_STORAGE_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
}

/// The parameters that tell a driver which claim and PV a call is for.
pub fn object_names(claim: &crate::cluster::Key, volume: &str) -> [(String, String); 3] {
    [("pvc/name", claim.name()), ("pvc/namespace", claim.namespace()), ("pv/name", volume)]
        .map(|(key, value)| (format!("csi.storage.k8s.io/{key}"), value.to_owned()))
}

/// Go leaves zero values out of its JSON, and so do we.
fn is_zero<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
