//! The steps that tie a group and its snapshots together, where the group's content does not.

use std::time::Duration;

use jiff::Timestamp;
use outrigger_common::cluster::queue::Outcome;

use super::{
    attempt::{Attempt, GroupState},
    inputs::{self, Planned},
    request::{self, Settings},
    step::Step,
};
use crate::content::Source;

/// The cache may lack the group of a member that is younger than this only because it is behind.
const GROUP_LAG: Duration = Duration::from_secs(30);
const MIN_RECHECK: Duration = Duration::from_secs(1);

/// The next step for a member that is not ready. Its readiness is never taken on trust. None if nothing is to be done.
pub fn poll(settings: &Settings, attempt: &Attempt, now: Timestamp) -> Option<Planned> {
    let content = &attempt.content;
    let handle = content.handle()?;
    let group = content.group_handle()?;
    if attempt.group == GroupState::Deleted && content.is_being_deleted {
        return None;
    }
    if settings.lists_snapshots {
        return Some(inputs::look_up(settings, attempt, handle, now));
    }
    // While the group has a content, that is polled, and the snapshot controller passes its state on.
    let age = content.age(now);
    if attempt.group == GroupState::Named || attempt.group == GroupState::Unknown && age < GROUP_LAG {
        return Some(Ok(Step::End(Outcome::InProgress((age / 10).clamp(MIN_RECHECK, GROUP_LAG)), None)));
    }
    Some(match &attempt.memory.members {
        None => Ok(Step::ListMembers(group.into())),
        Some(members) => inputs::ask(attempt, request::get_group(group, members.clone())),
    })
}

/// The steps up to and including the call that deletes the group snapshot `handle`.
///
/// Release 8.2 listed the members in a field that later CRDs drop. Their contents show them then, and the driver is
/// asked for any that have none.
pub fn delete_group(attempt: &Attempt, handle: &str) -> Planned {
    let listed = request::listed_members(&attempt.content);
    if !listed.is_empty() {
        return inputs::delete(attempt, handle, listed);
    }
    let Some(found) = attempt.memory.members.clone() else { return Ok(Step::ListMembers(handle.into())) };
    let is_complete = matches!(&attempt.content.source, Source::Volumes(volumes) if found.len() >= volumes.len());
    if is_complete || attempt.has_asked_for_members {
        inputs::delete(attempt, handle, found)
    } else {
        inputs::ask(attempt, request::get_group(handle, found))
    }
}
