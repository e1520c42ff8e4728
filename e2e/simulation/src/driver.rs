//! An idempotent CSI driver, whose calls fail before or after their work.

use outrigger_common::driver::{CallError, Code, ControllerRpc, PluginService};
use outrigger_proto::{
    Rpc,
    csi::{self, controller_service_capability, group_controller_service_capability, plugin_capability},
};
use prost::Message;

use crate::{
    objects::{DRIVER, NODE, SERVER},
    resizer::PRE_RESIZE_CAPACITY,
    storage::{Snapshot, Storage},
    world::World,
};

/// The parameter that `--extra-create-metadata` adds.
pub const CLAIM_NAME: &str = "csi.storage.k8s.io/pvc/name";
/// The one parameter of a VolumeAttributesClass, which holds its name.
pub const CLASS_NAME: &str = "class";

pub type Answer = Result<Vec<u8>, CallError>;

macro_rules! calls {
    ($($name:ident($request:ident),)*) => {
        /// A call that reads or changes the storage.
        #[derive(Debug)]
        pub enum Call { $($name(Box<csi::$request>),)* }

        impl Call {
            pub fn name(&self) -> &'static str {
                match self { $(Self::$name(_) => stringify!($name),)* }
            }

            pub fn decode(path: &str, request: &[u8]) -> Option<Self> {
                match path {
                    $(csi::$request::PATH => Some(Self::$name(Message::decode(request).unwrap())),)*
                    _ => None,
                }
            }
        }
    };
}

calls! {
    CreateVolume(CreateVolumeRequest),
    DeleteVolume(DeleteVolumeRequest),
    ListVolumes(ListVolumesRequest),
    Publish(ControllerPublishVolumeRequest),
    Unpublish(ControllerUnpublishVolumeRequest),
    Expand(ControllerExpandVolumeRequest),
    Modify(ControllerModifyVolumeRequest),
    CreateSnapshot(CreateSnapshotRequest),
    DeleteSnapshot(DeleteSnapshotRequest),
    ListSnapshots(ListSnapshotsRequest),
    CreateGroup(CreateVolumeGroupSnapshotRequest),
    DeleteGroup(DeleteVolumeGroupSnapshotRequest),
    GetGroup(GetVolumeGroupSnapshotRequest),
}

/// How one call goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Succeeds,
    /// A new volume is smaller than asked for. Any other call succeeds.
    IsTooSmall,
    LosesReply,
    NeverArrives,
    ActsAndFails,
    Fails,
    IsInvalid,
}

impl Fate {
    pub const FAULTS: [Self; 6] =
        [Self::IsTooSmall, Self::LosesReply, Self::NeverArrives, Self::ActsAndFails, Self::Fails, Self::IsInvalid];

    pub fn is_success(self) -> bool {
        matches!(self, Self::Succeeds | Self::IsTooSmall)
    }

    pub fn is_final_error(self) -> bool {
        matches!(self, Self::ActsAndFails | Self::Fails | Self::IsInvalid)
    }

    pub fn takes_effect(self) -> bool {
        self.is_success() || matches!(self, Self::LosesReply | Self::ActsAndFails)
    }

    /// Leaves out the lies against which no controller can guard.
    pub fn honest_for(self, call: &Call) -> Self {
        match (self, call) {
            // Nobody could keep such a snapshot in sight.
            (Self::ActsAndFails, Call::CreateSnapshot(_) | Call::CreateGroup(_))
            // That answer says that the driver does not know the node.
            | (Self::IsInvalid, Call::Unpublish(_)) => Self::Fails,
            _ => self,
        }
    }
}

pub fn serve(world: &mut World, call: &Call, fate: Fate) -> Answer {
    let done = fate.takes_effect().then(|| carry_out(world, call, fate));
    let codes: &[Code] = match (fate, call) {
        (Fate::Succeeds | Fate::IsTooSmall, _) => return done.unwrap(),
        (Fate::LosesReply, _) => return Err(CallError::unanswered(Code::DEADLINE_EXCEEDED, "no answer")),
        (Fate::NeverArrives, _) => &[Code::UNAVAILABLE],
        (Fate::IsInvalid, _) => &[Code::INVALID_ARGUMENT],
        (_, Call::CreateVolume(_) | Call::Unpublish(_)) => &[Code::INTERNAL],
        (_, Call::Expand(_)) => &[Code::INTERNAL, Code::FAILED_PRECONDITION],
        _ => &[Code::INTERNAL, Code::NOT_FOUND, Code::PERMISSION_DENIED],
    };
    Err(CallError::answer(*world.random.choice(codes).unwrap(), "the storage is out of order"))
}

fn carry_out(world: &mut World, call: &Call, fate: Fate) -> Answer {
    let storage = &mut world.storage;
    let not_found = || CallError::answer(Code::NOT_FOUND, "the storage does not have it");
    match call {
        Call::CreateVolume(request) => return Ok(create_volume(storage, request, fate).encode_to_vec()),
        Call::DeleteVolume(request) => drop(storage.volumes.remove(&request.volume_id)),
        Call::ListVolumes(request) if request.starting_token.is_empty() => {
            return Ok(list_volumes(storage).encode_to_vec());
        }
        Call::ListVolumes(_) => return Err(CallError::answer(Code::ABORTED, "the list has one page")),
        Call::Publish(request) => {
            storage.volumes.get_mut(&request.volume_id).ok_or_else(not_found)?.nodes.insert(request.node_id.clone());
        }
        Call::Unpublish(request) => {
            if let Some(volume) = storage.volumes.get_mut(&request.volume_id) {
                volume.nodes.remove(&request.node_id);
            }
        }
        Call::Expand(request) => {
            let volume = storage.volumes.get_mut(&request.volume_id).ok_or_else(not_found)?;
            volume.bytes = volume.bytes.max(request.capacity_range.unwrap().required_bytes);
            // Some drivers ask for the node step only once. That is safe if the PV notes it.
            let is_noted = world.store.now().volumes_of(&request.volume_id).any(|pv| {
                pv.annotation(PRE_RESIZE_CAPACITY).is_some() && pv.bytes("spec.capacity.storage") == volume.bytes
            });
            let node_expansion_required = storage.has_file_systems && !is_noted;
            let reply = csi::ControllerExpandVolumeResponse { capacity_bytes: volume.bytes, node_expansion_required };
            return Ok(reply.encode_to_vec());
        }
        Call::Modify(request) => {
            let volume = storage.volumes.get_mut(&request.volume_id).ok_or_else(not_found)?;
            volume.class.clone_from(&request.mutable_parameters[CLASS_NAME]);
        }
        Call::CreateSnapshot(request) => {
            take_snapshot(world, &request.name, std::slice::from_ref(&request.source_volume_id));
            let snapshot = world.storage.describe_snapshot(&request.name);
            return Ok(csi::CreateSnapshotResponse { snapshot }.encode_to_vec());
        }
        Call::CreateGroup(request) => {
            take_snapshot(world, &request.name, &request.source_volume_ids);
            let group_snapshot = world.storage.describe_group(&request.name);
            return Ok(csi::CreateVolumeGroupSnapshotResponse { group_snapshot }.encode_to_vec());
        }
        Call::ListSnapshots(request) => {
            storage.upload(&request.snapshot_id);
            let mut reply = csi::ListSnapshotsResponse::default();
            if let snapshot @ Some(_) = storage.describe_snapshot(&request.snapshot_id) {
                reply.entries.push(csi::list_snapshots_response::Entry { snapshot });
            }
            return Ok(reply.encode_to_vec());
        }
        Call::GetGroup(request) => {
            storage.upload(&request.group_snapshot_id);
            let group_snapshot = Some(storage.describe_group(&request.group_snapshot_id).ok_or_else(not_found)?);
            return Ok(csi::GetVolumeGroupSnapshotResponse { group_snapshot }.encode_to_vec());
        }
        Call::DeleteSnapshot(request) => drop(storage.snapshots.remove(&request.snapshot_id)),
        Call::DeleteGroup(request) => drop(storage.snapshots.remove(&request.group_snapshot_id)),
    }
    Ok(Vec::new())
}

fn create_volume(storage: &mut Storage, request: &csi::CreateVolumeRequest, fate: Fate) -> csi::CreateVolumeResponse {
    let parameters = &request.parameters;
    let bytes = if fate == Fate::IsTooSmall { 1 } else { request.capacity_range.unwrap().required_bytes };
    let volume_id = storage.provision(&parameters[SERVER], &request.name, &parameters[CLAIM_NAME], bytes);
    let volume = csi::Volume {
        capacity_bytes: storage.volumes[&volume_id].bytes,
        volume_id,
        volume_context: [(SERVER.into(), parameters[SERVER].clone())].into(),
        content_source: request.volume_content_source.clone(),
        accessible_topology: Vec::new(),
    };
    csi::CreateVolumeResponse { volume: Some(volume) }
}

fn list_volumes(storage: &Storage) -> csi::ListVolumesResponse {
    use csi::list_volumes_response::{Entry, VolumeStatus};
    let mut reply = csi::ListVolumesResponse::default();
    for (handle, volume) in &storage.volumes {
        reply.entries.push(Entry {
            volume: Some(csi::Volume { volume_id: handle.clone(), ..csi::Volume::default() }),
            status: Some(VolumeStatus { published_node_ids: volume.nodes.iter().cloned().collect() }),
        });
    }
    reply
}

fn take_snapshot(world: &mut World, id: &str, volumes: &[String]) {
    world.storage.upload(id);
    let upload_left = world.random.u8(..3);
    world.storage.snapshots.entry(id.into()).or_insert_with(|| Snapshot { volumes: volumes.to_vec(), upload_left });
}

/// Answers the calls in which the driver says what it is.
pub fn describe(storage: &Storage, path: &str) -> Option<Vec<u8>> {
    Some(match path {
        csi::ProbeRequest::PATH => Vec::new(),
        csi::GetPluginInfoRequest::PATH => {
            csi::GetPluginInfoResponse { name: DRIVER.into(), ..Default::default() }.encode_to_vec()
        }
        csi::NodeGetInfoRequest::PATH => {
            csi::NodeGetInfoResponse { node_id: NODE.into(), ..Default::default() }.encode_to_vec()
        }
        csi::GetPluginCapabilitiesRequest::PATH => {
            let service = plugin_capability::Service { r#type: PluginService::ControllerService.into() };
            let capability = csi::PluginCapability { r#type: Some(plugin_capability::Type::Service(service)) };
            csi::GetPluginCapabilitiesResponse { capabilities: vec![capability] }.encode_to_vec()
        }
        csi::ControllerGetCapabilitiesRequest::PATH => controller_capabilities(storage).encode_to_vec(),
        csi::GroupControllerGetCapabilitiesRequest::PATH => {
            use group_controller_service_capability::{Rpc, Type, rpc::Type::CreateDeleteGetVolumeGroupSnapshot};
            let rpc = Type::Rpc(Rpc { r#type: CreateDeleteGetVolumeGroupSnapshot.into() });
            let capabilities = vec![csi::GroupControllerServiceCapability { r#type: Some(rpc) }];
            csi::GroupControllerGetCapabilitiesResponse { capabilities }.encode_to_vec()
        }
        _ => return None,
    })
}

fn controller_capabilities(storage: &Storage) -> csi::ControllerGetCapabilitiesResponse {
    use controller_service_capability::{Rpc, Type};
    let mut rpcs = vec![
        ControllerRpc::CreateDeleteVolume,
        ControllerRpc::PublishUnpublishVolume,
        ControllerRpc::ExpandVolume,
        ControllerRpc::ModifyVolume,
        ControllerRpc::CreateDeleteSnapshot,
    ];
    if storage.lists_volumes {
        rpcs.extend([ControllerRpc::ListVolumes, ControllerRpc::ListVolumesPublishedNodes]);
    }
    rpcs.extend(storage.lists_snapshots.then_some(ControllerRpc::ListSnapshots));
    let mut reply = csi::ControllerGetCapabilitiesResponse::default();
    for rpc in rpcs {
        let rpc = Type::Rpc(Rpc { r#type: rpc.into() });
        reply.capabilities.push(csi::ControllerServiceCapability { r#type: Some(rpc) });
    }
    reply
}
