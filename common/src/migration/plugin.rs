//! What each in-tree plugin's translation provides.

use super::error::Result;
use crate::storage::{AccessMode, CsiSource, PersistentVolume, PersistentVolumeSpec, StorageClass};

/// An in-tree volume plugin, and how its objects translate for the CSI driver that replaces it.
pub trait Plugin: Send + Sync {
    /// The `provisioner` of the plugin's StorageClasses, such as `kubernetes.io/aws-ebs`.
    fn in_tree_name(&self) -> &'static str;

    /// The name of the CSI driver that replaces the plugin.
    fn driver(&self) -> &'static str;

    /// Whether the volume's source is this plugin's.
    fn owns(&self, spec: &PersistentVolumeSpec) -> bool;

    /// Rewrites a StorageClass's parameters and allowed topologies as the driver expects them.
    fn class_to_csi(&self, class: &mut StorageClass) -> Result<()>;

    /// Takes the in-tree source out of a volume that this plugin owns, and gives the CSI source, less its driver.
    fn take_source(&self, volume: &mut PersistentVolume) -> Result<CsiSource>;

    /// Puts an in-tree source made from `csi` into the volume.
    fn put_source(&self, volume: &mut PersistentVolume, csi: CsiSource) -> Result<()>;

    /// The name and access mode that the control plane gives a pod's inline volume.
    fn inline_identity(&self, _in_tree: &PersistentVolumeSpec, csi: &CsiSource) -> (String, AccessMode) {
        (format!("{}-{}", self.driver(), csi.volume_handle), AccessMode::ReadWriteOnce)
    }

    /// Completes a translated handle from the node's ID, so that it equals the one that `ListVolumes` reports.
    fn repair_handle(&self, handle: &str, _node_id: &str) -> Result<String> {
        Ok(handle.into())
    }

    /// The part of a handle that is unchanged by a translation to the in-tree source and back.
    fn stable_part<'a>(&self, handle: &'a str) -> &'a str {
        handle
    }
}
