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

    /// Splits a handle into the parts that tell one volume from another.
    fn handle_parts<'a>(&self, handle: &'a str) -> HandleParts<'a> {
        HandleParts::opaque(handle)
    }

    /// Whether the translation of this in-tree source makes up the [`HandleParts::location`].
    fn guesses_location(&self, _in_tree: &PersistentVolumeSpec) -> bool {
        false
    }
}

/// The parts of a handle that tell one volume from another.
pub struct HandleParts<'a> {
    /// The part that is unchanged by a translation to the in-tree source and back.
    pub name: &'a str,
    /// Where that name is unique, such as a project and a zone. A handle need not give these.
    pub location: [Option<&'a str>; 2],
}

impl<'a> HandleParts<'a> {
    /// A handle that is compared as a whole.
    pub fn opaque(handle: &'a str) -> Self {
        Self { name: handle, location: [None; 2] }
    }
}
