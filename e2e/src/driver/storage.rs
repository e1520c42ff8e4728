//! The driver's settings, its volumes and its snapshots.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

pub use outrigger_proto::csi::{
    controller_service_capability::rpc::Type as ControllerRpc, node_service_capability::rpc::Type as NodeRpc,
    plugin_capability::service::Type as PluginService,
};
use outrigger_proto::{Rpc, csi};
use tonic::Status;

/// How the ID of a snapshot begins, which tells its folder from a volume's.
pub(super) const SNAPSHOT_PREFIX: &str = "cut-";

/// A call that the driver answers.
pub trait Call: Rpc {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status>;
}

pub struct Storage {
    pub name: String,
    pub is_ready: bool,
    /// Compresses every reply with gzip, whether or not the caller offers that, as a Go server can.
    pub compresses: bool,
    pub services: BTreeSet<PluginService>,
    pub controller: BTreeSet<ControllerRpc>,
    pub node: BTreeSet<NodeRpc>,
    pub node_id: String,
    pub node_topology: BTreeMap<String, String>,
    pub expands_on_node: bool,
    pub free_bytes: i64,
    /// From a volume's name to its ID.
    pub id_of: fn(&str) -> String,
    /// By ID.
    pub volumes: BTreeMap<String, Volume>,
    pub deleted_while_published: Vec<String>,
    /// By ID.
    pub snapshots: BTreeMap<String, csi::Snapshot>,
    /// While this is set, no snapshot is ready to use.
    pub is_uploading: bool,
    /// Other processes serve the same folder, as the pods of one driver do.
    pub is_shared: bool,
    root: PathBuf,
}

#[derive(Default)]
pub struct Volume {
    pub bytes: i64,
    pub published_on: BTreeSet<String>,
    pub(super) folder: PathBuf,
}

impl Storage {
    pub(super) fn new(name: &str, root: &Path) -> Self {
        Self {
            name: name.into(),
            is_ready: true,
            compresses: false,
            services: [PluginService::ControllerService].into(),
            controller: [
                ControllerRpc::CreateDeleteVolume,
                ControllerRpc::PublishUnpublishVolume,
                ControllerRpc::ExpandVolume,
            ]
            .into(),
            node: [NodeRpc::ExpandVolume].into(),
            node_id: "id-node".into(),
            node_topology: BTreeMap::new(),
            expands_on_node: false,
            free_bytes: 1 << 40,
            id_of: |name| format!("id-{name}"),
            volumes: BTreeMap::new(),
            deleted_while_published: Vec::new(),
            snapshots: BTreeMap::new(),
            is_uploading: false,
            is_shared: false,
            root: root.into(),
        }
    }

    /// Makes a volume, unless it exists.
    pub fn add(&mut self, id: &str, bytes: i64) -> std::io::Result<&mut Volume> {
        let folder = self.folder_of(id);
        std::fs::create_dir_all(&folder)?;
        Ok(self.volumes.entry(id.into()).or_insert(Volume { bytes, folder, ..Volume::default() }))
    }

    /// Where the files of a volume or a snapshot are.
    pub fn folder_of(&self, id: &str) -> PathBuf {
        self.root.join(id.replace('/', "_"))
    }

    /// Takes note of the volumes that other processes have made or deleted.
    pub(super) fn catch_up(&mut self) -> std::io::Result<()> {
        self.volumes.retain(|_, volume| volume.folder.exists());
        for entry in std::fs::read_dir(&self.root)?.flatten() {
            let id: String = entry.file_name().to_string_lossy().into();
            if !id.starts_with(SNAPSHOT_PREFIX) {
                self.volumes.entry(id).or_insert(Volume { folder: entry.path(), ..Volume::default() });
            }
        }
        Ok(())
    }

    /// How many volumes and snapshots there are on disk.
    pub fn folders(&self) -> usize {
        std::fs::read_dir(&self.root).map_or(0, Iterator::count)
    }

    /// An in-tree PV keeps only part of an ID, so a volume also answers to any ID that has its claim's UID.
    pub(super) fn resolve(&self, id: &str) -> Option<String> {
        let uid = |id: &str| Some(id.split_once("pvc-")?.1.get(..36)?.to_owned());
        let exact = self.volumes.contains_key(id).then(|| id.to_owned());
        exact.or_else(|| {
            uid(id).and_then(|wanted| self.volumes.keys().find(|known| uid(known).as_ref() == Some(&wanted)).cloned())
        })
    }

    pub(super) fn volume(&mut self, id: &str) -> Result<&mut Volume, Status> {
        self.resolve(id)
            .and_then(|id| self.volumes.get_mut(&id))
            .ok_or_else(|| Status::not_found(format!("no volume {id}")))
    }
}
