//! Kubernetes' storage objects, cut down to the fields in use, and their meaning in CSI terms.

mod access;
mod claim;
mod class;
mod csi_volume;
mod enums;
mod full;
mod in_tree;
mod names;
mod node;
mod quantity;
#[cfg(test)]
mod tests;
mod volume;

pub use access::{AccessError, AccessMode, Usage, VolumeMode};
pub use claim::{
    DataSource, PersistentVolumeClaim, PersistentVolumeClaimSpec, PersistentVolumeClaimStatus, ResourceList,
};
pub use class::{StorageClass, TopologyLabel, TopologyTerm, VolumeAttributesClass};
pub use csi_volume::{CsiVolume, VolumeSettings};
pub use enums::{BindingMode, Operator, Phase, ReclaimPolicy};
pub use in_tree::{AzureDisk, AzureFile, CloudDisk, GceDisk, VsphereDisk};
pub use names::{annotation, name_from_uid, object_names};
pub use node::{CsiNode, Node, NodeDriver, VolumeAttachment};
pub use quantity::{Bytes, Quantity, QuantityError};
pub use volume::{
    ClaimRef, CsiSource, NodeAffinity, PersistentVolume, PersistentVolumeSpec, Requirement, SelectorTerm,
};
