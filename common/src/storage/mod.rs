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
mod selector;
#[cfg(test)]
mod tests;
mod volume;

pub use access::{AccessError, AccessMode, Usage, VolumeMode};
pub use claim::{DataSource, PersistentVolumeClaim, PersistentVolumeClaimSpec, PersistentVolumeClaimStatus};
pub use class::{StorageClass, TopologyLabel, TopologyTerm, VolumeAttributesClass};
pub use csi_volume::{CsiVolume, VolumeSettings};
pub use enums::{BindingMode, Operator, Phase, ReclaimPolicy};
pub use in_tree::{AwsDisk, AzureDisk, AzureFile, CloudDisk, GceDisk, VsphereDisk};
pub use names::{FS_TYPE, RESERVED_PREFIX, annotation, name_from_uid, object_names};
pub use node::{CsiNode, Node, NodeDriver, VolumeAttachment};
pub use quantity::{Bytes, Quantity, QuantityError, ResourceList};
pub use selector::{LabelSelector, NodeAffinity, Requirement, SelectorTerm};
pub use volume::{ClaimRef, CsiSource, PersistentVolume, PersistentVolumeSpec};
