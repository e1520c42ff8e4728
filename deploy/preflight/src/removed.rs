//! The in-tree plugins that Kubernetes has removed with no migration.

use k8s_openapi::api::core::v1::{PersistentVolumeSpec, Volume};

/// Each plugin, and whether `$source` uses it. A PV and a pod's volume have the same fields, but of different types.
macro_rules! plugins {
    ($source:expr) => {
        [
            ("kubernetes.io/cephfs", $source.cephfs.is_some()),
            ("kubernetes.io/flocker", $source.flocker.is_some()),
            ("kubernetes.io/glusterfs", $source.glusterfs.is_some()),
            ("kubernetes.io/photon-pd", $source.photon_persistent_disk.is_some()),
            ("kubernetes.io/quobyte", $source.quobyte.is_some()),
            ("kubernetes.io/rbd", $source.rbd.is_some()),
            ("kubernetes.io/scaleio", $source.scale_io.is_some()),
            ("kubernetes.io/storageos", $source.storageos.is_some()),
        ]
    };
}

/// The removed plugin that a StorageClass names.
pub fn for_provisioner(provisioner: &str) -> Option<&'static str> {
    let empty = Volume::default();
    plugins!(empty).into_iter().map(|(name, _)| name).find(|name| *name == provisioner)
}

/// The removed plugin that a PV uses.
pub fn for_volume(spec: &PersistentVolumeSpec) -> Option<&'static str> {
    plugins!(spec).into_iter().find_map(|(name, is_used)| is_used.then_some(name))
}

/// The removed plugin that a pod's volume uses.
pub fn for_inline_volume(volume: &Volume) -> Option<&'static str> {
    plugins!(volume).into_iter().find_map(|(name, is_used)| is_used.then_some(name))
}
