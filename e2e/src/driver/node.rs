//! The driver's node service, which bind-mounts a volume's folder.

use std::{fs, io, path::Path};

use outrigger_proto::csi::{self, node_service_capability as capability};
use tonic::Status;

use super::{Call, Storage};

impl Call for csi::NodeGetCapabilitiesRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let kinds = storage.node.iter().map(|kind| capability::Type::Rpc(capability::Rpc { r#type: (*kind).into() }));
        Ok(csi::NodeGetCapabilitiesResponse {
            capabilities: kinds.map(|kind| csi::NodeServiceCapability { r#type: Some(kind) }).collect(),
        })
    }
}

impl Call for csi::NodeGetInfoRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let accessible_topology =
            Some(csi::Topology { segments: storage.node_topology.clone() }).filter(|it| !it.segments.is_empty());
        Ok(csi::NodeGetInfoResponse { node_id: storage.node_id.clone(), accessible_topology, ..Default::default() })
    }
}

impl Call for csi::NodeStageVolumeRequest {
    fn serve(self, _: &mut Storage) -> Result<Self::Reply, Status> {
        Err(Status::unimplemented("a folder needs no staging"))
    }
}

impl Call for csi::NodeUnstageVolumeRequest {
    fn serve(self, _: &mut Storage) -> Result<Self::Reply, Status> {
        Err(Status::unimplemented("a folder needs no staging"))
    }
}

impl Call for csi::NodePublishVolumeRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        if is_inline(&self.volume_id) {
            storage.add(&self.volume_id, 0)?;
        } else if self.publish_context.get("publishedOn") != Some(&storage.node_id) {
            return Err(Status::failed_precondition("the volume is not attached to this node"));
        }
        if !Path::new(&self.target_path).exists() {
            fs::create_dir_all(&self.target_path)?;
            bind(&storage.volume(&self.volume_id)?.folder, &self.target_path)?;
        }
        Ok(csi::NodePublishVolumeResponse {})
    }
}

impl Call for csi::NodeUnpublishVolumeRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        if Path::new(&self.target_path).exists() {
            unbind(&self.target_path)?;
            fs::remove_dir(&self.target_path)?;
        }
        if is_inline(&self.volume_id) {
            csi::DeleteVolumeRequest { volume_id: self.volume_id, ..Default::default() }.serve(storage)?;
        }
        Ok(csi::NodeUnpublishVolumeResponse {})
    }
}

impl Call for csi::NodeExpandVolumeRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        Ok(csi::NodeExpandVolumeResponse { capacity_bytes: storage.volume(&self.volume_id)?.bytes })
    }
}

/// The kubelet makes up the IDs of pods' ephemeral volumes.
fn is_inline(id: &str) -> bool {
    id.starts_with("csi-")
}

#[cfg(target_os = "linux")]
fn bind(folder: &Path, target: &str) -> io::Result<()> {
    Ok(rustix::mount::mount_bind(folder, target)?)
}

#[cfg(target_os = "linux")]
fn unbind(target: &str) -> io::Result<()> {
    Ok(rustix::mount::unmount(target, rustix::mount::UnmountFlags::empty())?)
}

#[cfg(not(target_os = "linux"))]
fn bind(_: &Path, target: &str) -> io::Result<()> {
    unbind(target)
}

#[cfg(not(target_os = "linux"))]
fn unbind(_: &str) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
