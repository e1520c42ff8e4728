//! The driver's controller service.

use outrigger_proto::csi::{
    self, controller_service_capability as capability, list_volumes_response, volume_content_source,
};
use tonic::Status;

use super::{Call, Storage};

impl Call for csi::ControllerGetCapabilitiesRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let kinds =
            storage.controller.iter().map(|kind| capability::Type::Rpc(capability::Rpc { r#type: (*kind).into() }));
        Ok(csi::ControllerGetCapabilitiesResponse {
            capabilities: kinds.map(|kind| csi::ControllerServiceCapability { r#type: Some(kind) }).collect(),
        })
    }
}

impl Call for csi::CreateVolumeRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let volume_id = (storage.id_of)(&self.name);
        if let Some(volume_content_source::Type::Snapshot(source)) =
            self.volume_content_source.as_ref().and_then(|source| source.r#type.as_ref())
        {
            storage.restore(&source.snapshot_id, &volume_id)?;
        }
        let place = self.accessibility_requirements.and_then(|places| places.preferred.into_iter().next());
        let volume = csi::Volume {
            capacity_bytes: storage.add(&volume_id, self.capacity_range.unwrap_or_default().required_bytes)?.bytes,
            // For vSphere, whose in-tree PVs keep this instead of the ID.
            volume_context: volume_id
                .starts_with('[')
                .then(|| ("initialvolumefilepath".into(), volume_id.clone()))
                .into_iter()
                .collect(),
            content_source: self.volume_content_source,
            accessible_topology: place.into_iter().collect(),
            volume_id,
        };
        Ok(csi::CreateVolumeResponse { volume: Some(volume) })
    }
}

impl Call for csi::DeleteVolumeRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        if let Some(volume) = storage.resolve(&self.volume_id).and_then(|id| storage.volumes.remove(&id)) {
            storage.deleted_while_published.extend((!volume.published_on.is_empty()).then_some(self.volume_id));
            std::fs::remove_dir_all(volume.folder)?;
        }
        Ok(csi::DeleteVolumeResponse {})
    }
}

impl Call for csi::ControllerPublishVolumeRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        storage.volume(&self.volume_id)?.published_on.insert(self.node_id.clone());
        Ok(csi::ControllerPublishVolumeResponse { publish_context: [("publishedOn".into(), self.node_id)].into() })
    }
}

impl Call for csi::ControllerUnpublishVolumeRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        if let Ok(volume) = storage.volume(&self.volume_id) {
            volume.published_on.remove(&self.node_id);
        }
        Ok(csi::ControllerUnpublishVolumeResponse {})
    }
}

impl Call for csi::ListVolumesRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let limit = usize::try_from(self.max_entries).ok().filter(|limit| *limit > 0).unwrap_or(usize::MAX);
        let mut rest = storage.volumes.range(self.starting_token..);
        let entries = rest.by_ref().take(limit).map(|(id, volume)| list_volumes_response::Entry {
            volume: Some(csi::Volume { volume_id: id.clone(), ..Default::default() }),
            status: Some(list_volumes_response::VolumeStatus {
                published_node_ids: volume.published_on.iter().cloned().collect(),
            }),
        });
        Ok(csi::ListVolumesResponse {
            entries: entries.collect(),
            next_token: rest.next().map(|(id, _)| id.clone()).unwrap_or_default(),
        })
    }
}

impl Call for csi::GetCapacityRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        Ok(csi::GetCapacityResponse { available_capacity: storage.free_bytes, ..Default::default() })
    }
}

impl Call for csi::ControllerExpandVolumeRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let (node_expansion_required, volume) = (storage.expands_on_node, storage.volume(&self.volume_id)?);
        volume.bytes = volume.bytes.max(self.capacity_range.unwrap_or_default().required_bytes);
        Ok(csi::ControllerExpandVolumeResponse { capacity_bytes: volume.bytes, node_expansion_required })
    }
}

impl Call for csi::ControllerModifyVolumeRequest {
    fn serve(self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        storage.volume(&self.volume_id).map(|_| csi::ControllerModifyVolumeResponse {})
    }
}
