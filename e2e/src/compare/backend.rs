//! Answers the driver's calls from the storage of the history that each concerns, with that history's faults.

use std::{collections::BTreeMap, sync::Arc};

use outrigger_proto::csi::{self, list_snapshots_response::Entry, volume_content_source::Type as SourceType};
use parking_lot::Mutex;
use tonic::Status;

use super::{
    action::{Call, Fault, NODES},
    mirror::Mirror,
    storage::{GIB, Storage},
};
use crate::driver::{self, Act, ControllerRpc, Driver, PluginService};

pub(super) const ZONE: &str = "outrigger.test/zone";

/// By namespace.
pub(super) type Storages = BTreeMap<String, Arc<Mutex<Storage>>>;

pub(super) fn install(driver: &Driver, storages: &Storages, mirror: &Arc<Mirror>) {
    {
        let mut settings = driver.storage();
        settings.services.insert(PluginService::VolumeAccessibilityConstraints);
        settings.services.insert(PluginService::GroupControllerService);
        settings.controller.insert(ControllerRpc::CloneVolume);
        settings.controller.insert(ControllerRpc::CreateDeleteSnapshot);
        settings.controller.insert(ControllerRpc::ListSnapshots);
    }
    script::<csi::CreateVolumeRequest>(driver, storages, mirror);
    script::<csi::DeleteVolumeRequest>(driver, storages, mirror);
    script::<csi::ControllerPublishVolumeRequest>(driver, storages, mirror);
    script::<csi::ControllerUnpublishVolumeRequest>(driver, storages, mirror);
    script::<csi::ControllerExpandVolumeRequest>(driver, storages, mirror);
    script::<csi::CreateSnapshotRequest>(driver, storages, mirror);
    script::<csi::DeleteSnapshotRequest>(driver, storages, mirror);
    script::<csi::ListSnapshotsRequest>(driver, storages, mirror);
    script::<csi::CreateVolumeGroupSnapshotRequest>(driver, storages, mirror);
    script::<csi::DeleteVolumeGroupSnapshotRequest>(driver, storages, mirror);
    script::<csi::GetVolumeGroupSnapshotRequest>(driver, storages, mirror);
}

trait Request: driver::Call {
    /// The faults that apply, the most specific first.
    fn calls(&self) -> Vec<Call>;
    /// What it is about, beginning with the namespace and a dot.
    fn subject(&self) -> String;
    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status>;
    /// The name of the volume that it asks for.
    fn new_volume(&self) -> Option<&str> {
        None
    }
}

fn script<R: Request>(driver: &Driver, storages: &Storages, mirror: &Arc<Mirror>) {
    let storages = storages.clone();
    let mirror = mirror.clone();
    driver.script(move |request: &R| {
        let subject = request.subject();
        let namespace = subject.split('.').next().unwrap_or_default();
        let Some(storage) = storages.get(namespace) else { return Act::fail(tonic::Code::InvalidArgument) };
        let mut storage = storage.lock();
        let fault = request.calls().iter().find_map(|call| storage.faults.get(call).copied());
        let answer = match fault {
            Some(Fault::Refused(code)) => Err(Status::new(code, "refused")),
            Some(Fault::Spoilt(code)) => request.work(&mut storage).and(Err(Status::new(code, "spoilt"))),
            _ => request.work(&mut storage),
        };
        if let Some(id) = request.new_volume().map(|name| storage.id(name)) {
            let code = answer.as_ref().map_or_else(Status::code, |_| tonic::Code::Ok);
            storage.doubts.answered(&id, code, fault == Some(Fault::Slow));
        }
        let method = R::PATH.rsplit('/').next().unwrap_or_default();
        let outcome =
            answer.as_ref().map_or_else(|status| format!("{:?}, {}", status.code(), status.message()), |_| "OK".into());
        let mut slowness = (fault == Some(Fault::Slow)).then(|| storage.releases.subscribe());
        let pace = if slowness.is_some() { " (slow)" } else { "" };
        mirror.note(namespace, format!("{method} {subject}: {outcome}{pace}"));
        Act::Answer(Box::pin(async move {
            if let Some(releases) = &mut slowness {
                let _ = releases.changed().await;
            }
            answer
        }))
    });
}

fn zone_of(request: &csi::CreateVolumeRequest) -> Option<String> {
    request.accessibility_requirements.as_ref()?.preferred.first()?.segments.get(ZONE).cloned()
}

fn claim_field<'a>(request: &'a csi::CreateVolumeRequest, field: &str) -> &'a str {
    request.parameters.get(&format!("csi.storage.k8s.io/pvc/{field}")).map_or("", String::as_str)
}

impl Request for csi::CreateVolumeRequest {
    fn new_volume(&self) -> Option<&str> {
        Some(&self.name)
    }

    fn calls(&self) -> Vec<Call> {
        let node = NODES.into_iter().find(|node| zone_of(self).as_deref() == Some(node));
        node.map(Call::CreateVolumeIn).into_iter().chain([Call::CreateVolume]).collect()
    }

    fn subject(&self) -> String {
        let place = zone_of(self).map(|zone| format!(" in {zone}")).unwrap_or_default();
        format!("{}.{}{place}", claim_field(self, "namespace"), self.name)
    }

    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let id = storage.id(&self.name);
        let zone = zone_of(self);
        if !storage.volumes.contains_key(&id) {
            let has_source = match self.volume_content_source.as_ref().and_then(|source| source.r#type.as_ref()) {
                Some(SourceType::Snapshot(source)) => storage.snapshots.contains_key(&source.snapshot_id),
                Some(SourceType::Volume(source)) => storage.volumes.contains_key(&source.volume_id),
                None => true,
            };
            if !has_source {
                return Err(Status::not_found("no such source"));
            }
            let bytes = self.capacity_range.unwrap_or_default().required_bytes;
            storage.create_volume(&id, claim_field(self, "name"), zone.clone(), bytes);
        }
        let volume = storage.volume(&id)?;
        if volume.zone != zone {
            return Err(Status::already_exists("the volume is in another zone"));
        }
        let place = zone.map(|zone| csi::Topology { segments: [(ZONE.into(), zone)].into() });
        let volume = csi::Volume {
            capacity_bytes: volume.bytes,
            volume_id: id,
            content_source: self.volume_content_source.clone(),
            accessible_topology: place.into_iter().collect(),
            ..Default::default()
        };
        Ok(csi::CreateVolumeResponse { volume: Some(volume) })
    }
}

impl Request for csi::DeleteVolumeRequest {
    fn calls(&self) -> Vec<Call> {
        vec![Call::DeleteVolume]
    }

    fn subject(&self) -> String {
        self.volume_id.clone()
    }

    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        storage.delete_volume(&self.volume_id).map(|()| csi::DeleteVolumeResponse {})
    }
}

impl Request for csi::ControllerPublishVolumeRequest {
    fn calls(&self) -> Vec<Call> {
        vec![Call::Publish]
    }

    fn subject(&self) -> String {
        format!("{} on {}", self.volume_id, self.node_id)
    }

    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        if storage.old_machines.contains(&self.node_id) {
            return Err(Status::not_found("no such machine"));
        }
        storage.volume(&self.volume_id)?.published_on.insert(self.node_id.clone());
        Ok(csi::ControllerPublishVolumeResponse::default())
    }
}

impl Request for csi::ControllerUnpublishVolumeRequest {
    fn calls(&self) -> Vec<Call> {
        vec![Call::Unpublish]
    }

    fn subject(&self) -> String {
        format!("{} on {}", self.volume_id, self.node_id)
    }

    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        storage.unpublish(&self.volume_id, &self.node_id).map(|()| csi::ControllerUnpublishVolumeResponse {})
    }
}

impl Request for csi::ControllerExpandVolumeRequest {
    fn calls(&self) -> Vec<Call> {
        vec![Call::Expand]
    }

    fn subject(&self) -> String {
        format!("{} to {}Gi", self.volume_id, self.capacity_range.unwrap_or_default().required_bytes / GIB)
    }

    /// Only a call that grows the volume asks for the node's step, so a repeated one does not.
    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let volume = storage.volume(&self.volume_id)?;
        let wanted = self.capacity_range.unwrap_or_default().required_bytes;
        let node_expansion_required = wanted > volume.bytes;
        volume.bytes = volume.bytes.max(wanted);
        Ok(csi::ControllerExpandVolumeResponse { capacity_bytes: volume.bytes, node_expansion_required })
    }
}

const CUT_AT: csi::Timestamp = csi::Timestamp { seconds: 1_700_000_000, nanos: 0 };

fn describe(storage: &Storage, id: &str) -> Option<csi::Snapshot> {
    let snapshot = storage.snapshots.get(id)?;
    Some(csi::Snapshot {
        size_bytes: GIB,
        snapshot_id: id.into(),
        source_volume_id: snapshot.volume.clone(),
        creation_time: Some(CUT_AT),
        ready_to_use: snapshot.is_ready,
        group_snapshot_id: snapshot.group.clone(),
    })
}

fn describe_group(storage: &Storage, id: &str) -> Result<csi::VolumeGroupSnapshot, Status> {
    let snapshots: Vec<_> = storage.members(id).iter().filter_map(|member| describe(storage, member)).collect();
    let ready_to_use = snapshots.first().ok_or_else(|| Status::not_found("no such group"))?.ready_to_use;
    Ok(csi::VolumeGroupSnapshot { group_snapshot_id: id.into(), snapshots, creation_time: Some(CUT_AT), ready_to_use })
}

impl Request for csi::CreateSnapshotRequest {
    fn calls(&self) -> Vec<Call> {
        vec![Call::CreateSnapshot]
    }

    fn subject(&self) -> String {
        format!("{} as {}", self.source_volume_id, self.name)
    }

    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let id = storage.id(&self.name);
        storage.take_snapshot(&id, &self.source_volume_id, "")?;
        Ok(csi::CreateSnapshotResponse { snapshot: describe(storage, &id) })
    }
}

impl Request for csi::DeleteSnapshotRequest {
    fn calls(&self) -> Vec<Call> {
        vec![Call::DeleteSnapshot]
    }

    fn subject(&self) -> String {
        self.snapshot_id.clone()
    }

    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        if storage.snapshots.get(&self.snapshot_id).is_some_and(|snapshot| !snapshot.group.is_empty()) {
            return Err(Status::invalid_argument("the snapshot can only be deleted with its group"));
        }
        storage.delete_snapshot(&self.snapshot_id);
        Ok(csi::DeleteSnapshotResponse {})
    }
}

impl Request for csi::ListSnapshotsRequest {
    fn calls(&self) -> Vec<Call> {
        vec![Call::ListSnapshots]
    }

    fn subject(&self) -> String {
        self.snapshot_id.clone()
    }

    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let ids = storage.snapshots.keys().filter(|id| storage.setting.ignores_list_filter || **id == self.snapshot_id);
        let entries = ids.map(|id| Entry { snapshot: describe(storage, id) }).collect();
        Ok(csi::ListSnapshotsResponse { entries, ..Default::default() })
    }
}

impl Request for csi::CreateVolumeGroupSnapshotRequest {
    fn calls(&self) -> Vec<Call> {
        vec![Call::CreateSnapshot]
    }

    fn subject(&self) -> String {
        format!("{} as {}", self.source_volume_ids.join(" and "), self.name)
    }

    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let id = storage.id(&self.name);
        for volume in &self.source_volume_ids {
            storage.volume(volume)?;
        }
        for volume in &self.source_volume_ids {
            storage.take_snapshot(&format!("{id}/{volume}"), volume, &id)?;
        }
        Ok(csi::CreateVolumeGroupSnapshotResponse { group_snapshot: Some(describe_group(storage, &id)?) })
    }
}

impl Request for csi::DeleteVolumeGroupSnapshotRequest {
    fn calls(&self) -> Vec<Call> {
        vec![Call::DeleteSnapshot]
    }

    fn subject(&self) -> String {
        self.group_snapshot_id.clone()
    }

    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        for member in storage.members(&self.group_snapshot_id) {
            storage.delete_snapshot(&member);
        }
        Ok(csi::DeleteVolumeGroupSnapshotResponse {})
    }
}

impl Request for csi::GetVolumeGroupSnapshotRequest {
    fn calls(&self) -> Vec<Call> {
        vec![Call::ListSnapshots]
    }

    fn subject(&self) -> String {
        self.group_snapshot_id.clone()
    }

    fn work(&self, storage: &mut Storage) -> Result<Self::Reply, Status> {
        let group = describe_group(storage, &self.group_snapshot_id)?;
        Ok(csi::GetVolumeGroupSnapshotResponse { group_snapshot: Some(group) })
    }
}
