//! The calls to the driver, and what their replies mean for a content's status.

use jiff::Timestamp;
use outrigger_common::{
    cluster::non_empty,
    driver::{CallError, Code},
    snapshot::MemberInfo,
};
use outrigger_proto::csi;

use crate::{
    content::Content,
    family::Family,
    status::{Status, nanoseconds},
};

/// A request without its secrets, which only the executor holds.
#[derive(Clone, Debug, PartialEq)]
pub enum Call {
    CreateSnapshot(csi::CreateSnapshotRequest),
    ListSnapshots(csi::ListSnapshotsRequest),
    DeleteSnapshot(csi::DeleteSnapshotRequest),
    CreateGroup(csi::CreateVolumeGroupSnapshotRequest),
    GetGroup(csi::GetVolumeGroupSnapshotRequest),
    DeleteGroup(csi::DeleteVolumeGroupSnapshotRequest),
}

/// The driver's reply to a [`Call`].
#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// From `CreateSnapshot`, or the entry of `ListSnapshots` that has the ID.
    Snapshot(Option<csi::Snapshot>),
    Group(Option<csi::VolumeGroupSnapshot>),
    Deleted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Create,
    LookUp,
    Delete,
}

impl Call {
    pub(super) fn purpose(&self) -> Purpose {
        match self {
            Self::CreateSnapshot(_) | Self::CreateGroup(_) => Purpose::Create,
            Self::ListSnapshots(_) | Self::GetGroup(_) => Purpose::LookUp,
            Self::DeleteSnapshot(_) | Self::DeleteGroup(_) => Purpose::Delete,
        }
    }

    /// The name in a create call.
    pub(super) fn name(&self) -> Option<&str> {
        match self {
            Self::CreateSnapshot(request) => Some(&request.name),
            Self::CreateGroup(request) => Some(&request.name),
            _ => None,
        }
    }

    /// Reads a reply as the status that it stands for on `content`. None if the call has deleted the snapshot.
    pub(super) fn interpret(&self, content: &Content, answer: Answer) -> Result<Option<Status>, CallError> {
        let status = match (self, answer) {
            (Self::DeleteSnapshot(_) | Self::DeleteGroup(_), _) => return Ok(None),
            (Self::CreateSnapshot(_), Answer::Snapshot(Some(snapshot))) if !snapshot.snapshot_id.is_empty() => {
                snapshot_status(&snapshot.snapshot_id, &snapshot)
            }
            (Self::ListSnapshots(request), Answer::Snapshot(Some(snapshot)))
                if snapshot.snapshot_id == request.snapshot_id =>
            {
                let status = snapshot_status(&request.snapshot_id, &snapshot);
                Status { group_handle: non_empty(snapshot.group_snapshot_id), ..status }
            }
            (Self::ListSnapshots(request), _) => {
                let reason = format!("ListSnapshots does not show the snapshot {:?}", request.snapshot_id);
                return Err(CallError::answer(Code::NOT_FOUND, reason));
            }
            (Self::CreateGroup(_), Answer::Group(Some(group))) if !group.group_snapshot_id.is_empty() => {
                let members = group.snapshots.iter().filter(|it| !it.snapshot_id.is_empty()).map(member).collect();
                Status { members, ..group_status(&group.group_snapshot_id, &group) }
            }
            (Self::GetGroup(request), Answer::Group(Some(group))) => {
                if !group.group_snapshot_id.is_empty() && group.group_snapshot_id != request.group_snapshot_id {
                    let reason = format!("the driver does not show the group snapshot {:?}", request.group_snapshot_id);
                    return Err(CallError::answer(Code::NOT_FOUND, reason));
                }
                match content.family() {
                    Family::Group => group_status(&request.group_snapshot_id, &group),
                    Family::Snapshot => member_status(content.handle().unwrap_or_default(), &group),
                }
            }
            // The storage may have done the work all the same, so the call stays open.
            _ => return Err(CallError::unanswered(Code::INTERNAL, "the driver's reply names no snapshot")),
        };
        Ok(Some(status))
    }
}

fn snapshot_status(handle: &str, snapshot: &csi::Snapshot) -> Status {
    Status {
        handle: Some(handle.into()),
        ready_to_use: Some(snapshot.ready_to_use),
        creation_time: time(snapshot.creation_time),
        restore_size: size(snapshot),
        ..Status::default()
    }
}

fn group_status(handle: &str, group: &csi::VolumeGroupSnapshot) -> Status {
    Status {
        handle: Some(handle.into()),
        ready_to_use: Some(group.ready_to_use),
        creation_time: time(group.creation_time),
        ..Status::default()
    }
}

/// What a group's state says of its snapshot `handle`.
fn member_status(handle: &str, group: &csi::VolumeGroupSnapshot) -> Status {
    let entry = group.snapshots.iter().find(|snapshot| snapshot.snapshot_id == handle);
    Status {
        handle: Some(handle.into()),
        ready_to_use: Some(group.ready_to_use || entry.is_some_and(|entry| entry.ready_to_use)),
        creation_time: entry.and_then(|entry| time(entry.creation_time)).or(time(group.creation_time)),
        restore_size: entry.and_then(size),
        ..Status::default()
    }
}

fn member(snapshot: &csi::Snapshot) -> MemberInfo {
    MemberInfo {
        volume_handle: snapshot.source_volume_id.clone(),
        snapshot_handle: snapshot.snapshot_id.clone(),
        ready_to_use: Some(snapshot.ready_to_use),
        creation_time: time(snapshot.creation_time).and_then(nanoseconds),
        restore_size: size(snapshot),
    }
}

fn size(snapshot: &csi::Snapshot) -> Option<i64> {
    (snapshot.size_bytes > 0).then_some(snapshot.size_bytes)
}

/// Drivers that do not know the time send none, the epoch, or Go's zero time, which no status can hold.
fn time(time: Option<csi::Timestamp>) -> Option<Timestamp> {
    let time = Timestamp::new(time?.seconds, time?.nanos).ok()?;
    (nanoseconds(time)? > 0).then_some(time)
}
