//! Azure Disk.

use super::{
    attributes::any_case,
    class,
    error::{Result, invalid},
    plugin::Plugin,
};
use crate::storage::{AccessMode, AzureDisk, CsiSource, PersistentVolume, PersistentVolumeSpec, StorageClass};

const ZONE_KEY: &str = "topology.disk.csi.azure.com/zone";
const MANAGED: &str = "Managed";

pub struct AzureDisks;

impl Plugin for AzureDisks {
    fn in_tree_name(&self) -> &'static str {
        "kubernetes.io/azure-disk"
    }

    fn driver(&self) -> &'static str {
        "disk.csi.azure.com"
    }

    fn owns(&self, spec: &PersistentVolumeSpec) -> bool {
        spec.azure_disk.is_some()
    }

    fn class_to_csi(&self, class: &mut StorageClass) -> Result<()> {
        class::rename_allowed_zones(class, ZONE_KEY);
        class::zone_parameters_to_topology(class, ZONE_KEY)?;
        // A bare number is a fault domain, for which the driver reports an empty zone.
        let zones =
            class::allowed_labels(class).filter(|label| label.key == ZONE_KEY).flat_map(|label| &mut label.values);
        zones.filter(|zone| zone.bytes().all(|byte| byte.is_ascii_digit())).for_each(String::clear);
        Ok(())
    }

    fn take_source(&self, volume: &mut PersistentVolume) -> Result<CsiSource> {
        let disk = volume.spec.azure_disk.take().unwrap_or_default();
        if let Some(kind) = disk.kind.filter(|kind| !kind.eq_ignore_ascii_case(MANAGED)) {
            return Err(invalid("azureDisk.kind", &kind, "cannot be migrated; only Managed can"));
        }
        let attributes =
            [("kind", Some(MANAGED.into())), ("cachingmode", disk.caching_mode), ("fstype", disk.fs_type.clone())];
        Ok(CsiSource {
            volume_handle: disk.disk_uri,
            fs_type: disk.fs_type.unwrap_or_default(),
            read_only: disk.read_only,
            volume_attributes: attributes.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect(),
            ..CsiSource::default()
        })
    }

    fn put_source(&self, volume: &mut PersistentVolume, csi: CsiSource) -> Result<()> {
        let attribute = |key| any_case(&csi.volume_attributes, key).filter(|value| !value.is_empty()).cloned();
        let name = disk_name(&csi.volume_handle).filter(|name| !name.is_empty());
        volume.spec.azure_disk = Some(Box::new(AzureDisk {
            disk_name: name
                .ok_or_else(|| invalid("volumeHandle", &csi.volume_handle, "is not an Azure disk URI"))?
                .into(),
            kind: Some(MANAGED.into()),
            caching_mode: attribute("cachingmode"),
            fs_type: attribute("fstype").or(Some(csi.fs_type)),
            read_only: csi.read_only,
            disk_uri: csi.volume_handle,
        }));
        Ok(())
    }

    fn inline_identity(&self, _: &PersistentVolumeSpec, csi: &CsiSource) -> (String, AccessMode) {
        (csi.volume_handle.clone(), AccessMode::ReadWriteOnce)
    }
}

fn disk_name(uri: &str) -> Option<&str> {
    if uri.starts_with("http") {
        return Some(uri.rsplit_once("/vhds/")?.1);
    }
    let (owner, name) = uri.rsplit_once("/providers/Microsoft.Compute/disks/")?;
    owner.split_once("/subscriptions/")?.1.contains("/resourceGroups/").then_some(name)
}
