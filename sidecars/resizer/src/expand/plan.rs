//! Which size a volume is expanded to next, and what each stage writes to the claim.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use outrigger_common::{
    cluster::queue::SlowRetry,
    driver::{CallError, Code, Finality},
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
#[expect(clippy::struct_excessive_bools, reason = "each is a flag, a gate or a capability of its own")]
pub struct Settings {
    pub driver: String,
    /// The gate `RecoverVolumeExpansionFailure`.
    pub recovers: bool,
    /// The gate `AnnotateFsResize`.
    pub annotates: bool,
    /// The driver has no `ControllerExpandVolume`, so the kubelet does all the work.
    pub node_only: bool,
    pub single_node_multi_writer: bool,
    pub handles_in_use: bool,
    /// How long an infeasible size, or a volume in use, waits unless something changes.
    pub slow_retry: Duration,
}

/// What is remembered of a claim from one reconcile to the next.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RetryState {
    /// The last call is known to have ended, so a smaller request may replace its target.
    pub last_error_was_final: bool,
    /// The driver refused the last call because the volume is in use.
    pub was_in_use: bool,
    pub slow_retry: SlowRetry,
    /// The driver's answer, until both the PV and the claim show it.
    pub expanded: Option<Expanded>,
}

/// A call that is about to be made, with what its answer is judged by.
#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    /// The claim's capacity.
    pub from: Bytes,
    pub target: Bytes,
    /// None if the PV has no usable source, which a driver that expands only on the node does not need.
    pub handle: Option<Arc<str>>,
    /// An earlier answer asked for a node step that has not been done. A driver need not ask again, because the volume
    /// has its size already.
    pub node_step_is_due: bool,
    /// The kubelet has called this size infeasible.
    pub is_refused_by_node: bool,
}

impl Call {
    pub fn new(target: Bytes, claim: &ClaimRecord, volume: &VolumeRecord) -> Self {
        let status = &claim.status;
        let is_refused_by_node = status.resize_stage == NODE_INFEASIBLE;
        let volume_records_node_step = volume.has_pre_resize_capacity && status.capacity < volume.capacity;
        Self {
            from: status.capacity,
            target,
            handle: volume.csi.as_ref().ok().map(|csi| csi.handle.clone()),
            node_step_is_due: volume_records_node_step || is_refused_by_node || is_filesystem_pending(status),
            is_refused_by_node,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Expanded {
    /// The claim's capacity when the driver was called.
    pub from: Bytes,
    pub size: Bytes,
    pub node_expansion_required: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Plan {
    Nothing,
    /// The driver or the kubelet has called the target infeasible, and is not asked again for this long.
    Wait(Duration),
    Expand(Bytes),
    /// Write the answer of an earlier call to the PV and the claim.
    Record(Expanded),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ExpandError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("the driver reported a size of {} bytes, less than the {} that were asked for", .got.0, .asked.0)]
    TooSmall { asked: Bytes, got: Bytes },
}

impl ExpandError {
    pub fn finality(&self) -> Finality {
        match self {
            Self::Call(error) => error
                .finality(&[Code::RESOURCE_EXHAUSTED], &[Code::INVALID_ARGUMENT, Code::OUT_OF_RANGE, Code::NOT_FOUND]),
            Self::TooSmall { .. } => Finality::Final,
        }
    }
}

impl RetryState {
    /// Recording the answer has the kubelet try again. If it refuses once more, the next try is a slow one.
    pub fn after_success(expanded: Expanded, call: &Call, settings: &Settings, now: Instant) -> Self {
        let mut state = Self { expanded: Some(expanded), ..Self::default() };
        if call.is_refused_by_node {
            state.slow_retry = SlowRetry::new(call.target, now + settings.slow_retry);
        }
        state
    }

    pub fn after(error: &ExpandError, target: Bytes, settings: &Settings, now: Instant) -> Self {
        let finality = error.finality();
        let is_in_use = matches!(error, ExpandError::Call(error) if error.code == Code::FAILED_PRECONDITION);
        let mut state = Self {
            last_error_was_final: finality != Finality::Open,
            was_in_use: settings.handles_in_use && is_in_use,
            ..Self::default()
        };
        if settings.recovers && finality == Finality::Infeasible {
            state.slow_retry = SlowRetry::new(target, now + settings.slow_retry);
        }
        state
    }
}

pub fn plan(claim: &ClaimRecord, volume: &VolumeRecord, state: &RetryState, settings: &Settings, now: Instant) -> Plan {
    if !claim.wants_expansion() || !volume.is_expanded_by(&settings.driver, claim) {
        return Plan::Nothing;
    }
    // If the reply to a status patch was lost, the kubelet may have finished with that size since.
    if let Some(expanded) = state.expanded.filter(|expanded| claim.status.capacity < expanded.size) {
        return Plan::Record(expanded);
    }
    let Some(target) = target(claim, volume.capacity, state, settings) else { return Plan::Nothing };
    state.slow_retry.remaining(target, now).map_or(Plan::Expand(target), Plan::Wait)
}

/// A size that the driver may still be working on is brought to a result before a newer request is taken up.
fn target(claim: &ClaimRecord, volume_capacity: Bytes, state: &RetryState, settings: &Settings) -> Option<Bytes> {
    let (requested, status) = (claim.requested, &claim.status);
    let volume_is_too_small = volume_capacity < requested;
    let requested_unless_pending = (volume_is_too_small || !is_filesystem_pending(status)).then_some(requested);
    if !settings.recovers {
        return requested_unless_pending;
    }
    let allocated = status.allocated.unwrap_or(requested);
    // With no call open the request counts, but a request that was lowered too late cannot undo what the PV has got.
    let afresh = requested.max(allocated.min(volume_capacity));
    match (status.resize_stage.as_str(), volume_is_too_small) {
        ("", false) if status.allocated.is_some() => Some(afresh),
        (IN_PROGRESS, _) if state.last_error_was_final => Some(afresh),
        (NODE_INFEASIBLE, false) if settings.node_only => Some(requested),
        (INFEASIBLE, _) | (NODE_INFEASIBLE, false) => Some(afresh),
        (IN_PROGRESS | NODE_INFEASIBLE, _) => Some(allocated),
        (NODE_PENDING | NODE_IN_PROGRESS, _) => {
            (volume_is_too_small && volume_capacity < allocated).then_some(allocated)
        }
        _ => requested_unless_pending,
    }
}

fn is_filesystem_pending(status: &Status) -> bool {
    status.condition(FILESYSTEM_PENDING).is_some_and(|condition| condition.status == "True")
}

/// The parts of a claim's status whose change can change the plan.
pub fn deciding_fields(status: &Status) -> (Bytes, &str, bool) {
    (status.capacity, &status.resize_stage, is_filesystem_pending(status))
}

pub fn check_reply(call: &Call, reply: ControllerExpandVolumeResponse) -> Result<Expanded, ExpandError> {
    // In CSI a size of 0 is an unknown one.
    let size = if reply.capacity_bytes == 0 { call.target } else { Bytes(reply.capacity_bytes) };
    if size < call.target {
        return Err(ExpandError::TooSmall { asked: call.target, got: size });
    }
    let node_expansion_required = reply.node_expansion_required || call.node_step_is_due;
    Ok(Expanded { from: call.from, size, node_expansion_required })
}

pub fn started(mut status: Status, target: Bytes, settings: &Settings, now: Timestamp) -> Status {
    let is_repeat = settings.recovers && status.allocated == Some(target);
    if !is_repeat {
        status.remove_conditions(&CONDITIONS);
    }
    if settings.recovers {
        status.allocated = Some(target);
        status.node_expansion_not_required = false;
        if !is_repeat {
            status.resize_stage = IN_PROGRESS.into();
        }
    }
    status.set_condition(condition(RESIZING, "", now));
    status
}

pub fn finished(mut status: Status, expanded: Expanded, settings: &Settings, now: Timestamp) -> Status {
    let Expanded { size, node_expansion_required, .. } = expanded;
    if !(node_expansion_required && settings.recovers) {
        status.remove_conditions(&CONDITIONS);
    }
    if node_expansion_required {
        let message = "The kubelet expands the file system once a pod uses the volume.";
        status.set_condition(condition(FILESYSTEM_PENDING, message, now));
    } else {
        status.capacity = status.capacity.max(size);
    }
    if settings.recovers {
        status.resize_stage = if node_expansion_required { NODE_PENDING } else { "" }.into();
        status.node_expansion_not_required = !node_expansion_required;
    }
    status
}

/// None if the error leaves the claim as it is.
pub fn failed(mut status: Status, error: &ExpandError, settings: &Settings, now: Timestamp) -> Option<Status> {
    if !settings.recovers || error.finality() == Finality::Open {
        return None;
    }
    if error.finality() == Finality::Infeasible {
        status.resize_stage = INFEASIBLE.into();
    }
    status.set_condition(condition(CONTROLLER_ERROR, &format!("cannot expand the volume: {error}"), now));
    Some(status)
}
