//! AWS Elastic Block Store.

use super::{
    attributes::{any_case, partition},
    class,
    error::{Result, invalid},
    plugin::Plugin,
    topology,
};
use crate::storage::{AwsDisk, CsiSource, PersistentVolume, PersistentVolumeSpec, StorageClass};

const ZONE_KEY: &str = "topology.ebs.csi.aws.com/zone";

pub struct AwsEbs;

impl Plugin for AwsEbs {
    fn in_tree_name(&self) -> &'static str {
        "kubernetes.io/aws-ebs"
    }

    fn driver(&self) -> &'static str {
        "ebs.csi.aws.com"
    }

    fn owns(&self, spec: &PersistentVolumeSpec) -> bool {
        spec.aws_elastic_block_store.is_some()
    }

    fn class_to_csi(&self, class: &mut StorageClass) -> Result<()> {
        if any_case(&class.parameters, "iopspergb").is_some() {
            // The in-tree plugin raised IOPS to the volume type's minimum without being asked.
            class.parameters.insert("allowautoiopspergbincrease".into(), "true".into());
        }
        class::rename_fs_type(class);
        class::rename_allowed_zones(class, ZONE_KEY);
        class::zone_parameters_to_topology(class, ZONE_KEY)
    }

    fn take_source(&self, volume: &mut PersistentVolume) -> Result<CsiSource> {
        let disk = volume.spec.aws_elastic_block_store.take().unwrap_or_default();
        topology::to_csi(volume, ZONE_KEY);
        Ok(CsiSource {
            volume_handle: handle(&disk.volume_id)?.into(),
            fs_type: disk.fs_type,
            read_only: disk.read_only,
            volume_attributes: [("partition".into(), disk.partition.to_string())].into(),
            ..CsiSource::default()
        })
    }

    fn put_source(&self, volume: &mut PersistentVolume, csi: CsiSource) -> Result<()> {
        let partition = csi.volume_attributes.get("partition").map_or(Ok(0), |text| partition(text))?;
        let disk = AwsDisk { volume_id: csi.volume_handle, fs_type: csi.fs_type, read_only: csi.read_only, partition };
        volume.spec.aws_elastic_block_store = Some(disk.into());
        topology::to_in_tree(volume, ZONE_KEY, Some(region_of))
    }
}

fn handle(volume_id: &str) -> Result<&str> {
    let Some(url) = volume_id.strip_prefix("aws://") else { return Ok(volume_id) };
    let before_query = url.split(['?', '#']).next().unwrap_or_default();
    let path = before_query.split_once('/').map_or("", |(_zone, path)| path.trim_matches('/'));
    if path.starts_with("vol-") && !path.contains('/') {
        Ok(path)
    } else {
        Err(invalid("awsElasticBlockStore.volumeID", volume_id, "is not aws://ZONE/vol-ID"))
    }
}

fn region_of(zone: &str) -> Option<String> {
    let parts: Vec<&str> = zone.split('-').collect();
    match parts.len() {
        3 | 4 if parts.last()?.len() == 2 => zone.get(..zone.len() - 1).map(String::from),
        // Local and Wavelength zones.
        5 | 7 => Some(parts[..3].join("-")),
        _ => None,
    }
}
