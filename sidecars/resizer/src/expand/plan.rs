//! The expansion state machine, without I/O.

use outrigger_common::{
    driver::{CallError, Code, Origin},
    storage::Bytes,
};
use outrigger_proto::csi::ControllerExpandVolumeResponse;
use tokio::time::Instant;

use crate::{
    records::{ClaimRecord, VolumeRecord},
    status::{Status, condition},
};

pub const IN_PROGRESS: &str = "ControllerResizeInProgress";
pub const INFEASIBLE: &str = "ControllerResizeInfeasible";
pub const NODE_PENDING: &str = "NodeResizePending";
pub const NODE_IN_PROGRESS: &str = "NodeResizeInProgress";
pub const NODE_INFEASIBLE: &str = "NodeResizeInfeasible";

pub const RESIZING: &str = "Resizing";
pub const FILESYSTEM_PENDING: &str = "FileSystemResizePending";
pub const CONTROLLER_ERROR: &str = "ControllerResizeError";
const CONDITIONS: [&str; 4] = [RESIZING, FILESYSTEM_PENDING, CONTROLLER_ERROR, "NodeResizeError"];

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub driver: String,
    pub recovers: bool,
    pub node_only: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RetryState {
    /// The last call is known not to be running, so a smaller request may replace its target.
    pub failed_for_good: bool,
    pub held_until: Option<Instant>,
    /// The driver's answer, until both the PV and the claim record it.
    pub grown: Option<Grown>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grown {
    pub size: Bytes,
    pub needs_node: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plan {
    Nothing,
    Hold(Instant),
    Grow(Bytes),
    Record(Grown),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("the driver reported a size of {} bytes, less than the {} that were asked for", .got.0, .asked.0)]
    Short { asked: Bytes, got: Bytes },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finality {
    /// Nothing is known: the call may be running, or was never made.
    Open,
    Final,
    Infeasible,
}

impl Refusal {
    pub fn finality(&self) -> Finality {
        match self {
            Self::Call(error) if error.may_be_running() || error.code == Code::RESOURCE_EXHAUSTED => Finality::Open,
            Self::Call(CallError { code: Code::INVALID_ARGUMENT | Code::OUT_OF_RANGE | Code::NOT_FOUND, .. }) => {
                Finality::Infeasible
            }
            Self::Call(_) | Self::Short { .. } => Finality::Final,
        }
    }

    pub fn means_in_use(&self) -> bool {
        matches!(self, Self::Call(CallError { code: Code::FAILED_PRECONDITION, .. }))
    }
}

pub fn plan(claim: &ClaimRecord, volume: &VolumeRecord, state: &RetryState, settings: &Settings, now: Instant) -> Plan {
    let is_ours = match volume.form {
        Some(Origin::Native) => true,
        Some(_) => claim.resizer.as_ref() == Some(&settings.driver),
        None => false,
    };
    if !is_ours || !claim.wants_growth() || !volume.is_bound_to(claim) {
        return Plan::Nothing;
    }
    // A write whose reply was lost may have let the kubelet finish.
    if let Some(grown) = state.grown.filter(|grown| claim.status.capacity < grown.size) {
        return Plan::Record(grown);
    }
    match (target(claim, volume.capacity, state, settings), state.held_until) {
        (None, _) => Plan::Nothing,
        (target, Some(until)) if now < until && target == claim.status.allocated => Plan::Hold(until),
        (Some(target), _) => Plan::Grow(target),
    }
}

/// A size that the driver may be working on is driven to a result before a newer request is taken up.
fn target(claim: &ClaimRecord, on_volume: Bytes, state: &RetryState, settings: &Settings) -> Option<Bytes> {
    let (requested, status) = (claim.requested, &claim.status);
    let volume_is_short = on_volume < requested;
    let unless_node_is_next = (volume_is_short || !node_is_next(status)).then_some(requested);
    if !settings.recovers {
        return unless_node_is_next;
    }
    let allocated = status.allocated.unwrap_or(requested);
    match (status.resize_status.as_str(), volume_is_short) {
        ("", false) => status.allocated.or(unless_node_is_next),
        (IN_PROGRESS, true) if state.failed_for_good => Some(requested),
        (INFEASIBLE, true) => Some(requested),
        (NODE_INFEASIBLE, false) if settings.node_only => Some(requested),
        (IN_PROGRESS | INFEASIBLE | NODE_INFEASIBLE, _) => Some(allocated),
        (NODE_PENDING | NODE_IN_PROGRESS, _) => (volume_is_short && on_volume < allocated).then_some(allocated),
        _ => unless_node_is_next,
    }
}

fn node_is_next(status: &Status) -> bool {
    status.condition(FILESYSTEM_PENDING).is_some_and(|condition| condition.status == "True")
}

/// What, beside the request, can change the plan.
pub fn progress(status: &Status) -> (Bytes, &str, bool) {
    (status.capacity, &status.resize_status, node_is_next(status))
}

pub fn judge(asked: Bytes, reply: ControllerExpandVolumeResponse) -> Result<Grown, Refusal> {
    let got = Bytes(reply.capacity_bytes);
    if got < asked {
        Err(Refusal::Short { asked, got })
    } else {
        Ok(Grown { size: got, needs_node: reply.node_expansion_required })
    }
}

pub fn started(mut status: Status, target: Bytes, settings: &Settings, now: &str) -> Status {
    let is_repeat = settings.recovers && status.allocated == Some(target);
    if !is_repeat {
        status.clear(&CONDITIONS);
    }
    if settings.recovers {
        (status.allocated, status.node_expansion_not_required) = (Some(target), false);
        if !is_repeat {
            status.resize_status = IN_PROGRESS.into();
        }
    }
    status.set(condition(RESIZING, "", now));
    status
}

pub fn finished(mut status: Status, grown: Grown, settings: &Settings, now: &str) -> Status {
    if !(grown.needs_node && settings.recovers) {
        status.clear(&CONDITIONS);
    }
    if grown.needs_node {
        status.set(condition(FILESYSTEM_PENDING, "The node grows the file system once a pod uses the volume.", now));
    } else {
        status.capacity = status.capacity.max(grown.size);
    }
    if settings.recovers {
        status.resize_status = if grown.needs_node { NODE_PENDING } else { "" }.into();
        status.node_expansion_not_required = !grown.needs_node;
    }
    status
}

/// None if the refusal leaves the claim as it is.
pub fn refused(mut status: Status, refusal: &Refusal, settings: &Settings, now: &str) -> Option<Status> {
    if !settings.recovers || refusal.finality() == Finality::Open {
        return None;
    }
    if refusal.finality() == Finality::Infeasible {
        status.resize_status = INFEASIBLE.into();
    }
    status.set(condition(CONTROLLER_ERROR, &format!("cannot expand the volume: {refusal}"), now));
    Some(status)
}

impl RetryState {
    pub fn after(finality: Finality, retry_at: Instant, settings: &Settings) -> Self {
        let held_until = (settings.recovers && finality == Finality::Infeasible).then_some(retry_at);
        Self { failed_for_good: finality != Finality::Open, held_until, grown: None }
    }
}
