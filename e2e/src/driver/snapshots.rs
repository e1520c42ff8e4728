//! The driver's snapshots and group snapshots. A snapshot is a copy of a volume's folder.

use std::{fs, io, path::Path};

use outrigger_proto::csi::{self, group_controller_service_capability as capability, list_snapshots_response};
use tonic::Status;

use super::{Call, Storage, storage::SNAPSHOT_PREFIX};

impl Storage {
    /// Takes the snapshot `name` of a volume, unless it exists. `group` is empty, or the ID of its group snapshot.
    pub fn take_snapshot(&mut self, name: &str, volume_id: &str, group: &str) -> Result<csi::Snapshot, Status> {
        let id = format!("{SNAPSHOT_PREFIX}{name}");
        if !self.snapshots.contains_key(&id) {
            let (folder, volume) = (self.folder_of(&id), self.volume(volume_id)?);
            copy_folder(&volume.folder, &folder)?;
            let now = jiff::Timestamp::now();
            let snapshot = csi::Snapshot {
                size_bytes: volume.bytes,
                snapshot_id: id.clone(),
                source_volume_id: volume_id.into(),
                creation_time: Some(csi::Timestamp { seconds: now.as_second(), nanos: now.subsec_nanosecond() }),
                ready_to_use: false,
                group_snapshot_id: group.into(),
            };
            self.snapshots.insert(id.clone(), snapshot);
        }
        let snapshot = self.snapshot(&id).filter(|snapshot| snapshot.source_volume_id == volume_id);
        snapshot.ok_or_else(|| Status::already_exists(format!("{name} is a snapshot of another volume")))
    }

    /// Fills a new volume's folder. A snapshot ID of another form stands for an empty snapshot that a scenario made up.
    pub(super) fn restore(&self, snapshot_id: &str, volume_id: &str) -> Result<(), Status> {
        if !snapshot_id.starts_with(SNAPSHOT_PREFIX) || self.volumes.contains_key(volume_id) {
            return Ok(());
        }
        if !self.folder_of(snapshot_id).exists() {
            return Err(Status::not_found(format!("no snapshot {snapshot_id}")));
        }
        Ok(copy_folder(&self.folder_of(snapshot_id), &self.folder_of(volume_id))?)
    }

    fn snapshot(&self, id: &str) -> Option<csi::Snapshot> {
        Some(csi::Snapshot { ready_to_use: !self.is_uploading, ..self.snapshots.get(id)?.clone() })
    }

    fn remove_snapshot(&mut self, id: &str) -> io::Result<()> {
        self.snapshots.remove(id);
        let folder = self.folder_of(id);
        if id.starts_with(SNAPSHOT_PREFIX) && folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
    }

    fn members(&self, group: &str) -> Vec<csi::Snapshot> {
        let members = self.snapshots.values().filter(|snapshot| snapshot.group_snapshot_id == group);
        members.filter_map(|member| self.snapshot(&member.snapshot_id)).collect()
    }

    fn group_snapshot(&self, id: String) -> Result<csi::VolumeGroupSnapshot, Status> {
        let snapshots = self.members(&id);
        let first = snapshots.first().ok_or_else(|| Status::not_found(format!("no group snapshot {id}")))?;
        let (creation_time, ready_to_use) = (first.creation_time, first.ready_to_use);
        Ok(csi::VolumeGroupSnapshot { group_snapshot_id: id, snapshots, creation_time, ready_to_use })
    }
}

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            copy_folder(&entry.path(), &to.join(entry.file_name()))?;
        } else {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
}

impl Call for csi::CreateSnapshotRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let snapshot = storage.take_snapshot(&self.name, &self.source_volume_id, "")?;
        Ok(csi::CreateSnapshotResponse { snapshot: Some(snapshot) })
    }
}

impl Call for csi::DeleteSnapshotRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        if storage.snapshot(&self.snapshot_id).is_some_and(|snapshot| !snapshot.group_snapshot_id.is_empty()) {
            return Err(Status::invalid_argument("the snapshot can only be deleted with its group"));
        }
        storage.remove_snapshot(&self.snapshot_id)?;
        Ok(csi::DeleteSnapshotResponse {})
    }
}

impl Call for csi::ListSnapshotsRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let ids = storage.snapshots.keys().filter(|id| self.snapshot_id.is_empty() || **id == self.snapshot_id);
        let entries = ids.map(|id| list_snapshots_response::Entry { snapshot: storage.snapshot(id) }).collect();
        Ok(csi::ListSnapshotsResponse { entries, ..Default::default() })
    }
}

impl Call for csi::GroupControllerGetCapabilitiesRequest {
    fn serve(self, _: &mut Storage) -> Result<Self::Reply, Status> {
        let rpc = capability::Rpc { r#type: capability::rpc::Type::CreateDeleteGetVolumeGroupSnapshot.into() };
        let capability = csi::GroupControllerServiceCapability { r#type: Some(capability::Type::Rpc(rpc)) };
        Ok(csi::GroupControllerGetCapabilitiesResponse { capabilities: vec![capability] })
    }
}

impl Call for csi::CreateVolumeGroupSnapshotRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let id = format!("id-{}", self.name);
        if storage.members(&id).is_empty() {
            // A group snapshot is taken whole or not at all.
            for volume in &self.source_volume_ids {
                storage.volume(volume)?;
            }
            for volume in &self.source_volume_ids {
                storage.take_snapshot(&format!("{}-{volume}", self.name), volume, &id)?;
            }
        }
        Ok(csi::CreateVolumeGroupSnapshotResponse { group_snapshot: Some(storage.group_snapshot(id)?) })
    }
}

impl Call for csi::DeleteVolumeGroupSnapshotRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let members = storage.members(&self.group_snapshot_id);
        if !members.iter().all(|member| self.snapshot_ids.contains(&member.snapshot_id)) {
            return Err(Status::invalid_argument("the request does not name every member"));
        }
        for member in members {
            storage.remove_snapshot(&member.snapshot_id)?;
        }
        Ok(csi::DeleteVolumeGroupSnapshotResponse {})
    }
}

impl Call for csi::GetVolumeGroupSnapshotRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let group_snapshot = storage.group_snapshot(self.group_snapshot_id)?;
        Ok(csi::GetVolumeGroupSnapshotResponse { group_snapshot: Some(group_snapshot) })
    }
}
