//! An idempotent driver whose calls fail before or after their work.

use csi_snapshotter::plan::{Answer, Call};
use outrigger_common::driver::{CallError, Code};
use outrigger_proto::csi;
use snapshot_controller::resource::Target;

use crate::{
    rules,
    world::{Taken, World},
};

/// `content` is the one for which the call is made.
pub fn call(world: &mut World, content: &Target, call: &Call) -> Result<Answer, CallError> {
    // A call that has done its work never ends in a final error, or nobody could keep its snapshot in sight.
    if world.injects_fault(world.refusal_odds) {
        let code = world.random.choice([Code::INTERNAL, Code::NOT_FOUND, Code::PERMISSION_DENIED]).unwrap();
        return Err(CallError::answer(code, "the storage is out of order"));
    }
    let answer = serve(world, content, call);
    if world.injects_fault(30) { Err(CallError::unanswered(Code::DEADLINE_EXCEEDED, "no answer")) } else { answer }
}

fn serve(world: &mut World, content: &Target, call: &Call) -> Result<Answer, CallError> {
    Ok(match call {
        Call::CreateSnapshot(request) => {
            take(world, &request.name, std::slice::from_ref(&request.source_volume_id));
            Answer::Snapshot(describe(world, &request.name))
        }
        Call::CreateGroup(request) => {
            take(world, &request.name, &request.source_volume_ids);
            Answer::Group(describe_group(world, &request.name))
        }
        Call::ListSnapshots(request) => {
            upload(world, root(&request.snapshot_id));
            Answer::Snapshot(describe(world, &request.snapshot_id))
        }
        Call::GetGroup(request) => {
            upload(world, &request.group_snapshot_id);
            let group = describe_group(world, &request.group_snapshot_id);
            Answer::Group(Some(group.ok_or_else(|| CallError::answer(Code::NOT_FOUND, "no such group"))?))
        }
        Call::DeleteSnapshot(csi::DeleteSnapshotRequest { snapshot_id: id, .. })
        | Call::DeleteGroup(csi::DeleteVolumeGroupSnapshotRequest { group_snapshot_id: id, .. }) => {
            rules::check_delete(world, content, id);
            world.storage.remove(id);
            Answer::Deleted
        }
    })
}

/// The ID of a snapshot, or of the group that it belongs to.
pub fn root(id: &str) -> &str {
    id.split_once('/').map_or(id, |(group, _)| group)
}

fn take(world: &mut World, id: &str, volumes: &[String]) {
    upload(world, id);
    if !world.storage.contains_key(id) {
        rules::check_sources(world, id, volumes);
        world.storage.insert(id.into(), Taken { volumes: volumes.to_vec(), upload_left: world.random.u8(..3) });
    }
}

fn upload(world: &mut World, id: &str) {
    if let Some(taken) = world.storage.get_mut(id) {
        taken.upload_left = taken.upload_left.saturating_sub(1);
    }
}

fn describe_group(world: &World, id: &str) -> Option<csi::VolumeGroupSnapshot> {
    let volumes = &world.storage.get(id)?.volumes;
    let snapshots: Vec<_> = volumes.iter().filter_map(|volume| describe(world, &format!("{id}/{volume}"))).collect();
    Some(csi::VolumeGroupSnapshot {
        group_snapshot_id: id.into(),
        ready_to_use: snapshots[0].ready_to_use,
        creation_time: snapshots[0].creation_time,
        snapshots,
    })
}

fn describe(world: &World, id: &str) -> Option<csi::Snapshot> {
    let taken = world.storage.get(root(id))?;
    let (group, volume) = id.split_once('/').unwrap_or(("", &taken.volumes[0]));
    Some(csi::Snapshot {
        size_bytes: 1 << 30,
        snapshot_id: id.into(),
        source_volume_id: volume.into(),
        creation_time: Some(csi::Timestamp { seconds: 1_700_000_000, nanos: 0 }),
        ready_to_use: taken.upload_left == 0,
        group_snapshot_id: group.into(),
    })
}
