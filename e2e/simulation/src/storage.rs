//! What the driver keeps: volumes and snapshots.

use std::collections::{BTreeMap, BTreeSet};

use outrigger_proto::csi;

use crate::objects::SIZE;

pub struct Volume {
    /// The name in its request.
    pub name: String,
    folder: String,
    pub bytes: i64,
    pub file_system_bytes: i64,
    /// The VolumeAttributesClass whose parameters it has, or empty.
    pub class: String,
    /// The IDs of the nodes on which it is published.
    pub nodes: BTreeSet<String>,
}

/// A snapshot or a group snapshot. A member's ID is the group's, a slash, and its volume.
pub struct Snapshot {
    pub volumes: Vec<String>,
    /// It is ready after this many more calls.
    pub upload_left: u8,
}

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "drivers differ in each of these by itself")]
pub struct Storage {
    /// By handle.
    pub volumes: BTreeMap<String, Volume>,
    /// By ID, which is the name in the request.
    pub snapshots: BTreeMap<String, Snapshot>,
    /// A volume's folder is named after its claim, so two claims of one name share their data.
    pub shares_folders: bool,
    /// An expansion needs a step on the node.
    pub has_file_systems: bool,
    pub lists_volumes: bool,
    pub lists_snapshots: bool,
}

pub fn handle(server: &str, name: &str) -> String {
    format!("{server}:{name}")
}

/// The ID of a snapshot, or of the group that it belongs to.
pub fn root(id: &str) -> &str {
    id.split_once('/').map_or(id, |(group, _)| group)
}

impl Storage {
    /// Makes the volume, unless it exists.
    pub fn add_volume(&mut self, handle: &str, name: &str, folder: &str) -> &mut Volume {
        self.volumes.entry(handle.into()).or_insert_with(|| Volume {
            name: name.into(),
            folder: folder.into(),
            bytes: SIZE,
            file_system_bytes: SIZE,
            class: String::new(),
            nodes: BTreeSet::new(),
        })
    }

    /// Makes the volume for a claim, unless it exists. It gets `bytes` only if it is new.
    pub fn provision(&mut self, server: &str, name: &str, claim: &str, bytes: i64) -> String {
        let handle = handle(server, name);
        if !self.volumes.contains_key(&handle) {
            let folder = format!("{server}:{}", if self.shares_folders { claim } else { name });
            let volume = self.add_volume(&handle, name, &folder);
            volume.bytes = bytes;
            volume.file_system_bytes = bytes;
        }
        handle
    }

    /// The handles whose data goes if this one is deleted.
    pub fn sharing_with(&self, handle: &str) -> Vec<&str> {
        let folder = self.volumes.get(handle).map(|volume| &volume.folder);
        self.volumes.iter().filter(|(_, it)| Some(&it.folder) == folder).map(|(handle, _)| handle.as_str()).collect()
    }

    /// Each call about a snapshot brings its upload nearer to the end.
    pub fn upload(&mut self, id: &str) {
        if let Some(snapshot) = self.snapshots.get_mut(root(id)) {
            snapshot.upload_left = snapshot.upload_left.saturating_sub(1);
        }
    }

    pub fn describe_snapshot(&self, id: &str) -> Option<csi::Snapshot> {
        let snapshot = self.snapshots.get(root(id))?;
        let (group, volume) = id.split_once('/').unwrap_or(("", &snapshot.volumes[0]));
        Some(csi::Snapshot {
            size_bytes: SIZE,
            snapshot_id: id.into(),
            source_volume_id: volume.into(),
            creation_time: Some(csi::Timestamp { seconds: 1_700_000_000, nanos: 0 }),
            ready_to_use: snapshot.upload_left == 0,
            group_snapshot_id: group.into(),
        })
    }

    pub fn describe_group(&self, id: &str) -> Option<csi::VolumeGroupSnapshot> {
        let volumes = self.snapshots.get(id)?.volumes.iter();
        let snapshots: Vec<_> = volumes.filter_map(|it| self.describe_snapshot(&format!("{id}/{it}"))).collect();
        Some(csi::VolumeGroupSnapshot {
            group_snapshot_id: id.into(),
            ready_to_use: snapshots[0].ready_to_use,
            creation_time: snapshots[0].creation_time,
            snapshots,
        })
    }
}
