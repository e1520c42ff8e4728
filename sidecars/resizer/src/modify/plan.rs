//! Which VolumeAttributesClass a volume gets next, and what each stage writes to the claim.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::{api::core::v1::ModifyVolumeStatus, apimachinery::pkg::apis::meta::v1::Time};
use outrigger_common::{
    cluster::{non_empty, queue::SlowRetry},
    driver::{CallError, Code, Finality},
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

/// What is remembered of a claim from one reconcile to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RetryState {
    /// No call for the target in the claim's status can still be running. A new process cannot know that.
    pub no_call_is_open: bool,
    pub slow_retry: SlowRetry,
}

impl RetryState {
    pub fn after(error: &CallError, target: &str, retry_at: Instant) -> Self {
        let finality = finality(error);
        let mut state = Self { no_call_is_open: finality != Finality::Open, ..Self::default() };
        if finality == Finality::Infeasible {
            state.slow_retry = SlowRetry::new(target, retry_at);
        }
        state
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Plan {
    Nothing,
    /// The driver has called the class infeasible, and is not asked again for this long.
    Wait(Duration),
    /// The claim no longer names a class.
    Cancel,
    /// Repeat the call for the target in the claim's status, which must reach a result before a newer class is taken up.
    Resume(String),
    /// Make the class that the claim names the target, and call the driver for it.
    Start(String),
}

pub fn plan(claim: &ClaimRecord, state: RetryState, now: Instant) -> Plan {
    let (wanted, status) = (claim.wanted_class.as_str(), &claim.status);
    if status.target_class() == wanted
        && let Some(pause) = state.slow_retry.remaining(wanted, now)
    {
        return Plan::Wait(pause);
    }
    let is_in_progress = status.modification.as_ref().is_some_and(|it| it.status == IN_PROGRESS);
    if !claim.wants_modification() {
        Plan::Nothing
    } else if is_in_progress && (wanted.is_empty() || !state.no_call_is_open) {
        Plan::Resume(status.target_class().into())
    } else if !wanted.is_empty() {
        Plan::Start(wanted.into())
    } else if status.condition(MODIFYING).is_some() {
        Plan::Cancel
    } else {
        Plan::Nothing
    }
}

pub fn cancelled(mut status: Status) -> Status {
    status.remove_conditions(&[MODIFYING]);
    status
}

pub fn pending(mut status: Status) -> Status {
    status.modification.get_or_insert_default().status = PENDING.into();
    status
}

pub fn started(mut status: Status, target: &str, now: Timestamp) -> Status {
    status.modification = Some(modification(IN_PROGRESS, target));
    update_condition(&mut status, MODIFYING, "", &format!("Changing the volume to the class {target:?}."), now);
    status
}

pub fn finished(mut status: Status, target: &str) -> Status {
    status.current_class = target.into();
    status.modification = None;
    status.remove_conditions(&[MODIFYING, ERROR]);
    status
}

pub fn failed(mut status: Status, target: &str, error: &CallError, now: Timestamp) -> Status {
    let (stage, result) = match finality(error) {
        Finality::Open => (IN_PROGRESS, "may still be running"),
        Finality::Final => (IN_PROGRESS, "failed, and will be tried again"),
        Finality::Infeasible => (INFEASIBLE, "failed, and will be tried again"),
    };
    status.modification = Some(modification(stage, target));
    update_condition(&mut status, MODIFYING, "", &format!("The change to the class {target:?} {result}."), now);
    update_condition(&mut status, ERROR, &error.code.to_string(), &error.message, now);
    status
}

fn finality(error: &CallError) -> Finality {
    error.finality(&[Code::RESOURCE_EXHAUSTED], &[Code::INVALID_ARGUMENT])
}

fn modification(stage: &str, target: &str) -> ModifyVolumeStatus {
    ModifyVolumeStatus { status: stage.into(), target_volume_attributes_class_name: Some(target.into()) }
}

/// The transition time moves only when the condition is new or its reason changes.
fn update_condition(status: &mut Status, type_: &str, reason: &str, message: &str, now: Timestamp) {
    let mut new = condition(type_, message, now);
    new.reason = non_empty(reason.into());
    new.last_probe_time = Some(Time(now));
    if let Some(old) = status.condition(type_).filter(|old| old.reason == new.reason && old.status == new.status) {
        new.last_transition_time.clone_from(&old.last_transition_time);
    }
    status.set_condition(new);
}
