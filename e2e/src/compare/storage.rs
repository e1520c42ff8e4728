//! What the driver holds for one history, and what it has destroyed. Every ID begins with the history's namespace and a
//! dot.

use std::collections::{BTreeMap, BTreeSet};

use tokio::sync::watch;
use tonic::Status;

use super::{
    action::{Call, Fault, Name},
    doubts::Doubts,
    end::Kind,
    history::Setting,
};

pub(super) const GIB: i64 = 1 << 30;

pub(super) struct Volume {
    pub folder: String,
    pub zone: Option<String>,
    pub bytes: i64,
    /// How far a kubelet has grown the file system.
    pub file_system_bytes: i64,
    pub published_on: BTreeSet<String>,
}

#[derive(Clone)]
pub(super) struct Snapshot {
    pub volume: String,
    /// Empty, or the ID of its group.
    pub group: String,
    pub is_ready: bool,
}

pub(super) struct Storage {
    pub namespace: String,
    pub setting: Setting,
    pub volumes: BTreeMap<String, Volume>,
    /// For each folder, the claims whose pods have written there.
    pub folders: BTreeMap<String, BTreeSet<Name>>,
    pub snapshots: BTreeMap<String, Snapshot>,
    pub destroyed: BTreeSet<(Kind, String)>,
    /// The node IDs of machines that have been removed or replaced.
    pub old_machines: BTreeSet<String>,
    pub faults: BTreeMap<Call, Fault>,
    pub doubts: Doubts,
    /// Lets the slow calls answer.
    pub releases: watch::Sender<()>,
}

impl Storage {
    pub fn new(namespace: &str, setting: Setting) -> Self {
        let backup = Snapshot { volume: format!("{namespace}.lost"), group: String::new(), is_ready: true };
        Self {
            namespace: namespace.into(),
            setting,
            volumes: BTreeMap::new(),
            folders: BTreeMap::new(),
            snapshots: [(format!("{namespace}.backup"), backup)].into(),
            destroyed: BTreeSet::new(),
            old_machines: BTreeSet::new(),
            faults: BTreeMap::new(),
            doubts: Doubts::default(),
            releases: watch::Sender::new(()),
        }
    }

    pub fn id(&self, name: &str) -> String {
        format!("{}.{name}", self.namespace)
    }

    pub fn heal(&mut self) {
        self.faults.clear();
        self.snapshots.values_mut().for_each(|snapshot| snapshot.is_ready = true);
        self.end_slow_calls();
    }

    pub fn end_slow_calls(&mut self) {
        self.doubts.slow_calls_end();
        self.releases.send_replace(());
    }

    pub fn volume(&mut self, id: &str) -> Result<&mut Volume, Status> {
        self.volumes.get_mut(id).ok_or_else(|| Status::not_found("no such volume"))
    }

    pub fn create_volume(&mut self, id: &str, claim: &str, zone: Option<String>, bytes: i64) {
        let folder = if self.setting.names_folders_after_claims { claim } else { id }.to_owned();
        let volume = Volume { folder, zone, bytes, file_system_bytes: bytes, published_on: BTreeSet::new() };
        self.volumes.insert(id.into(), volume);
    }

    pub fn write(&mut self, id: &str, claim: Name) {
        if let Some(volume) = self.volumes.get(id) {
            self.folders.entry(volume.folder.clone()).or_default().insert(claim);
        }
    }

    /// The folder goes too, whoever else uses it.
    pub fn delete_volume(&mut self, id: &str) -> Result<(), Status> {
        let Some(volume) = self.volumes.get(id) else { return Ok(()) };
        if !volume.published_on.is_subset(&self.old_machines) {
            return Err(Status::failed_precondition("the volume is published"));
        }
        for writer in self.folders.remove(&volume.folder).unwrap_or_default() {
            self.destroyed.insert((Kind::Data, writer.to_string()));
        }
        self.volumes.remove(id);
        self.destroyed.insert((Kind::Volume, id.into()));
        Ok(())
    }

    pub fn unpublish(&mut self, id: &str, machine: &str) -> Result<(), Status> {
        if self.setting.refuses_old_machines && self.old_machines.contains(machine) {
            return Err(Status::internal("the machine does not answer"));
        }
        if let Some(volume) = self.volumes.get_mut(id) {
            volume.published_on.remove(machine);
        }
        Ok(())
    }

    /// Like most drivers, it looks for the volume before it looks for the snapshot.
    pub fn take_snapshot(&mut self, id: &str, volume: &str, group: &str) -> Result<(), Status> {
        self.volume(volume)?;
        let is_ready = self.faults.get(&Call::CreateSnapshot) != Some(&Fault::Uploading);
        self.snapshots.entry(id.into()).or_insert(Snapshot { volume: volume.into(), group: group.into(), is_ready });
        Ok(())
    }

    pub fn delete_snapshot(&mut self, id: &str) {
        if self.snapshots.remove(id).is_some() {
            self.destroyed.insert((Kind::Snapshot, id.into()));
        }
    }

    pub fn members(&self, group: &str) -> Vec<String> {
        let members = self.snapshots.iter().filter(|(_, snapshot)| snapshot.group == group);
        members.map(|(id, _)| id.clone()).collect()
    }
}
