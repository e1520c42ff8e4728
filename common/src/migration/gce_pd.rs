//! GCE Persistent Disk.

use super::{
    attributes::partition,
    class,
    error::{Result, invalid},
    plugin::{HandleParts, Plugin},
    topology,
};
use crate::storage::{AccessMode, CsiSource, GceDisk, PersistentVolume, PersistentVolumeSpec, StorageClass};

const ZONE_KEY: &str = "topology.gke.io/zone";
const UNSPECIFIED: &str = "UNSPECIFIED";

pub struct GcePd;

impl Plugin for GcePd {
    fn in_tree_name(&self) -> &'static str {
        "kubernetes.io/gce-pd"
    }

    fn driver(&self) -> &'static str {
        "pd.csi.storage.gke.io"
    }

    fn owns(&self, spec: &PersistentVolumeSpec) -> bool {
        spec.gce_persistent_disk.is_some()
    }

    fn class_to_csi(&self, class: &mut StorageClass) -> Result<()> {
        class::rename_fs_type(class);
        class::rename_allowed_zones(class, ZONE_KEY);
        class::zone_parameters_to_topology(class, ZONE_KEY)
    }

    fn take_source(&self, volume: &mut PersistentVolume) -> Result<CsiSource> {
        let disk = volume.spec.gce_persistent_disk.take().unwrap_or_default();
        let label = |key| volume.metadata.labels.get(key).map(String::as_str).filter(|zones| !zones.is_empty());
        let zones = label(topology::BETA.zone).or(label(topology::CURRENT.zone)).unwrap_or(UNSPECIFIED);
        let place = if zones.contains(topology::SEPARATOR) {
            format!("regions/{}", topology::one_region(zones.split(topology::SEPARATOR), region_of)?)
        } else {
            format!("zones/{zones}")
        };
        topology::to_csi(volume, ZONE_KEY);

        // The in-tree plugin let a disk claim modes that the driver refuses.
        let modes = &mut volume.spec.access_modes;
        if !modes.is_empty() {
            let writes = modes.contains(&AccessMode::ReadWriteOnce) || modes.contains(&AccessMode::ReadWriteMany);
            *modes = vec![mode(modes.contains(&AccessMode::ReadOnlyMany) && !writes)];
        }
        let partition = if disk.partition == 0 { String::new() } else { disk.partition.to_string() };
        Ok(CsiSource {
            volume_handle: format!("projects/{UNSPECIFIED}/{place}/disks/{}", disk.pd_name),
            fs_type: disk.fs_type,
            read_only: disk.read_only,
            volume_attributes: [("partition".into(), partition)].into(),
            ..CsiSource::default()
        })
    }

    fn put_source(&self, volume: &mut PersistentVolume, csi: CsiSource) -> Result<()> {
        let [.., name] = six_parts("volumeHandle", &csi.volume_handle)?;
        let given = csi.volume_attributes.get("partition").filter(|text| !text.is_empty());
        let partition = given.map_or(Ok(0), |text| partition(text))?;
        let disk = GceDisk { pd_name: name.into(), fs_type: csi.fs_type, read_only: csi.read_only, partition };
        volume.spec.gce_persistent_disk = Some(disk.into());
        topology::to_in_tree(volume, ZONE_KEY, Some(region_of))
    }

    fn inline_identity(&self, in_tree: &PersistentVolumeSpec, csi: &CsiSource) -> (String, AccessMode) {
        let name = in_tree.gce_persistent_disk.as_ref().map_or("", |disk| &disk.pd_name);
        (format!("{}-{name}", self.driver()), mode(csi.read_only))
    }

    fn repair_handle(&self, handle: &str, node_id: &str) -> Result<String> {
        let [_, project, scope, place, _, name] = six_parts("volumeHandle", handle)?;
        if project != UNSPECIFIED {
            return Ok(handle.into());
        }
        let [_, project, _, node_zone, ..] = six_parts("node ID", node_id)?;
        let place = match (scope, place) {
            ("zones", UNSPECIFIED) => node_zone.into(),
            ("regions", UNSPECIFIED) => topology::one_region([node_zone], region_of)?,
            ("zones" | "regions", known) => known.into(),
            _ => return Err(invalid("volumeHandle", handle, "has neither zones nor regions")),
        };
        Ok(format!("projects/{project}/{scope}/{place}/disks/{name}"))
    }

    fn handle_parts<'a>(&self, handle: &'a str) -> HandleParts<'a> {
        let Ok([_, project, _, place, _, name]) = six_parts("", handle) else { return HandleParts::opaque(handle) };
        HandleParts { name, location: [project, place].map(|part| (part != UNSPECIFIED).then_some(part)) }
    }
}

fn mode(read_only: bool) -> AccessMode {
    if read_only { AccessMode::ReadOnlyMany } else { AccessMode::ReadWriteOnce }
}

fn six_parts<'a>(field: &'static str, path: &'a str) -> Result<[&'a str; 6]> {
    let parts: Vec<&str> = path.split('/').collect();
    parts.first_chunk().copied().ok_or_else(|| invalid(field, path, "has fewer than six parts"))
}

fn region_of(zone: &str) -> Option<String> {
    let (region, _) = zone.rsplit_once('-')?;
    (region.matches('-').count() == 1).then(|| region.into())
}
