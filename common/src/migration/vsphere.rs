//! vSphere.

use super::{class, error::Result, plugin::Plugin, topology};
use crate::storage::{CsiSource, PersistentVolume, PersistentVolumeSpec, StorageClass, VsphereDisk};

const KEYS: topology::Keys =
    topology::Keys { zone: "topology.csi.vmware.com/zone", region: "topology.csi.vmware.com/region" };
const POLICY: &str = "storagepolicyname";
const LEGACY_PARAMETERS: [&str; 8] = [
    "cachereservation",
    "datastore",
    "diskformat",
    "diskstripes",
    "forceprovisioning",
    "hostfailurestotolerate",
    "iopslimit",
    "objectspacereservation",
];

pub struct Vsphere;

impl Plugin for Vsphere {
    fn in_tree_name(&self) -> &'static str {
        "kubernetes.io/vsphere-volume"
    }

    fn driver(&self) -> &'static str {
        "csi.vsphere.vmware.com"
    }

    fn owns(&self, spec: &PersistentVolumeSpec) -> bool {
        spec.vsphere_volume.is_some()
    }

    fn class_to_csi(&self, class: &mut StorageClass) -> Result<()> {
        let kept =
            std::mem::take(&mut class.parameters).into_iter().filter_map(|(key, value)| match key.to_lowercase() {
                key if key == POLICY || key == "fstype" => Some((key, value)),
                key if LEGACY_PARAMETERS.contains(&key.as_str()) => Some((key + "-migrationparam", value)),
                _ => None,
            });
        class.parameters = kept.chain([("csimigration".into(), "true".into())]).collect();
        class::rename_fs_type(class);
        class::rename_allowed_zones(class, KEYS.zone);
        Ok(())
    }

    fn take_source(&self, volume: &mut PersistentVolume) -> Result<CsiSource> {
        let VsphereDisk { volume_path, fs_type, storage_policy_name } =
            *volume.spec.vsphere_volume.take().unwrap_or_default();
        for (key, driver_key) in key_pairs(volume) {
            topology::move_to_driver_key(volume, key, driver_key, |label| vec![label]);
        }
        let policy = (!storage_policy_name.is_empty()).then(|| (POLICY.into(), storage_policy_name));
        Ok(CsiSource {
            volume_handle: volume_path,
            fs_type,
            volume_attributes: policy.into_iter().collect(),
            ..CsiSource::default()
        })
    }

    fn put_source(&self, volume: &mut PersistentVolume, mut csi: CsiSource) -> Result<()> {
        let volume_path = csi.volume_attributes.remove("initialvolumefilepath").unwrap_or_default();
        volume.spec.vsphere_volume =
            Some(Box::new(VsphereDisk { volume_path, fs_type: csi.fs_type, ..VsphereDisk::default() }));
        for (key, driver_key) in key_pairs(volume) {
            topology::rename(volume, driver_key, key);
            if let Some(first) = topology::values(volume, key).first() {
                topology::label_unless_set(volume, key, first);
            }
        }
        Ok(())
    }
}

fn key_pairs(volume: &PersistentVolume) -> [(&'static str, &'static str); 2] {
    let keys = topology::keys_of(volume);
    [(keys.zone, KEYS.zone), (keys.region, KEYS.region)]
}
