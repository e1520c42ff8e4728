//! The VolumeAttributesClass state machine, without I/O.

use outrigger_common::{
    driver::{CallError, Code},
    storage::{Condition, ModifyVolumeStatus},
};
use tokio::time::Instant;

use crate::{
    records::ClaimRecord,
    status::{Status, condition},
};

pub const PENDING: &str = "Pending";
pub const IN_PROGRESS: &str = "InProgress";
pub const INFEASIBLE: &str = "Infeasible";

pub const MODIFYING: &str = "ModifyingVolume";
pub const ERROR: &str = "ModifyVolumeError";

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RetryState {
    /// No call for the recorded target can still be running. A new process cannot know that.
    pub is_certain: bool,
    pub held_until: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Plan {
    Nothing,
    Hold(Instant),
    Cancel,
    /// Drives the recorded target to a result before anything newer.
    Resume(String),
    AwaitClass(String),
    Start(String),
}

pub fn plan(claim: &ClaimRecord, class_exists: impl Fn(&str) -> bool, state: RetryState, now: Instant) -> Plan {
    let wanted = &claim.wanted_class;
    let recorded = claim.status.modification.as_ref();
    let target = recorded.map(|recorded| &recorded.target_volume_attributes_class_name);
    let running = target.filter(|_| recorded.is_some_and(|recorded| recorded.status == IN_PROGRESS));
    match (state.held_until, running) {
        (Some(until), _) if now < until && target == Some(wanted) => Plan::Hold(until),
        _ if !claim.wants_change() => Plan::Nothing,
        (_, Some(target)) if wanted.is_empty() || !state.is_certain => Plan::Resume(target.clone()),
        _ if wanted.is_empty() => claim.status.condition(MODIFYING).map_or(Plan::Nothing, |_| Plan::Cancel),
        _ if class_exists(wanted) => Plan::Start(wanted.clone()),
        _ => Plan::AwaitClass(wanted.clone()),
    }
}

pub fn cancelled(mut status: Status) -> Status {
    status.clear(&[MODIFYING]);
    status
}

pub fn pending(mut status: Status) -> Status {
    status.modification.get_or_insert_default().status = PENDING.into();
    status
}

pub fn started(mut status: Status, target: &str, now: &str) -> Status {
    status.modification =
        Some(ModifyVolumeStatus { status: IN_PROGRESS.into(), target_volume_attributes_class_name: target.into() });
    probe(&mut status, MODIFYING, "", &format!("Changing the volume to the class {target:?}."), now);
    status
}

pub fn finished(mut status: Status, target: &str) -> Status {
    (status.current_class, status.modification) = (target.into(), None);
    status.clear(&[MODIFYING, ERROR]);
    status
}

pub fn refused(mut status: Status, target: &str, error: &CallError, now: &str) -> Status {
    let resize_status = if is_infeasible(error) { INFEASIBLE } else { IN_PROGRESS };
    status.modification =
        Some(ModifyVolumeStatus { status: resize_status.into(), target_volume_attributes_class_name: target.into() });
    let news = if is_final(error) { "failed, and will be tried again" } else { "may still be running" };
    probe(&mut status, MODIFYING, "", &format!("The change to the class {target:?} {news}."), now);
    probe(&mut status, ERROR, &error.code.to_string(), &error.message, now);
    status
}

impl RetryState {
    pub fn after(error: &CallError, retry_at: Instant) -> Self {
        Self { is_certain: is_final(error), held_until: is_infeasible(error).then_some(retry_at) }
    }
}

fn is_final(error: &CallError) -> bool {
    !error.may_be_running() && error.code != Code::RESOURCE_EXHAUSTED
}

fn is_infeasible(error: &CallError) -> bool {
    error.code == Code::INVALID_ARGUMENT
}

/// The transition time moves only when the condition is new or its reason changes.
fn probe(status: &mut Status, kind: &str, reason: &str, message: &str, now: &str) {
    let mut new =
        Condition { reason: reason.into(), last_probe_time: Some(now.into()), ..condition(kind, message, now) };
    if let Some(old) = status.condition(kind).filter(|old| old.reason == new.reason && old.status == new.status) {
        new.last_transition_time.clone_from(&old.last_transition_time);
    }
    status.set(new);
}
