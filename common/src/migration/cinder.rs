//! OpenStack Cinder.

use super::{class, error::Result, plugin::Plugin, topology};
use crate::storage::{CloudDisk, CsiSource, PersistentVolume, PersistentVolumeSpec, StorageClass};

const ZONE_KEY: &str = "topology.cinder.csi.openstack.org/zone";

pub struct Cinder;

impl Plugin for Cinder {
    fn in_tree_name(&self) -> &'static str {
        "kubernetes.io/cinder"
    }

    fn driver(&self) -> &'static str {
        "cinder.csi.openstack.org"
    }

    fn owns(&self, spec: &PersistentVolumeSpec) -> bool {
        spec.cinder.is_some()
    }

    fn class_to_csi(&self, class: &mut StorageClass) -> Result<()> {
        class::rename_fs_type(class);
        class::rename_allowed_zones(class, ZONE_KEY);
        Ok(())
    }

    fn take_source(&self, volume: &mut PersistentVolume) -> Result<CsiSource> {
        let CloudDisk { volume_id, fs_type, read_only } = *volume.spec.cinder.take().unwrap_or_default();
        topology::to_csi(volume, ZONE_KEY);
        Ok(CsiSource { volume_handle: volume_id, fs_type, read_only, ..CsiSource::default() })
    }

    fn put_source(&self, volume: &mut PersistentVolume, csi: CsiSource) -> Result<()> {
        volume.spec.cinder = Some(Box::new(csi.into()));
        topology::to_in_tree(volume, ZONE_KEY, None)
    }
}
