//! Finds the plugin for a driver, a StorageClass or a volume.

use super::{aws_ebs, azure_disk, azure_file, cinder, gce_pd, plugin::Plugin, portworx, vsphere};
use crate::storage::PersistentVolumeSpec;

/// Every in-tree plugin that has a migration.
pub const PLUGINS: [&dyn Plugin; 7] = [
    &aws_ebs::AwsEbs,
    &gce_pd::GcePd,
    &cinder::Cinder,
    &azure_disk::AzureDisks,
    &azure_file::AzureFiles,
    &vsphere::Vsphere,
    &portworx::Portworx,
];

/// The plugin that the CSI driver `driver` replaces.
pub fn for_driver(driver: &str) -> Option<&'static dyn Plugin> {
    PLUGINS.into_iter().find(|plugin| plugin.driver() == driver)
}

/// The plugin that a StorageClass's `provisioner` names.
pub fn for_in_tree_name(name: &str) -> Option<&'static dyn Plugin> {
    PLUGINS.into_iter().find(|plugin| plugin.in_tree_name() == name)
}

/// The plugin whose in-tree source a PV or a pod's volume has.
pub fn for_volume(spec: &PersistentVolumeSpec) -> Option<&'static dyn Plugin> {
    PLUGINS.into_iter().find(|plugin| plugin.owns(spec))
}
