//! One reconcile of a claim's size, as a series of steps. It makes every decision, and does no I/O.
//!
//! Before the driver is called, the PV is read, then the Secret, and then the claim is patched under its version. The
//! plan is made again after each of these, so the call never rests on a cached object.

use std::{fmt::Display, sync::Arc};

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::api::resource::Quantity};
use outrigger_common::{
    cluster::{
        Key,
        queue::{Outcome, SlowRetry},
        secrets::SecretRef,
        store::Synced,
    },
    driver::{CallError, Origin},
    storage::Bytes,
};
use outrigger_proto::csi::{CapacityRange, ControllerExpandVolumeRequest, ControllerExpandVolumeResponse};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::plan::{self, Call, ExpandError, Expanded, Plan, RetryState, Settings};
use crate::{
    records::{ClaimRecord, PRE_RESIZE_CAPACITY, VolumeRecord},
    status::Status,
    step::{End, Observed, Patched, RESIZE_FAILED, SecretRead},
};

/// Each step names the method of [`Attempt`] that takes its result.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Begins the preparation for this target size. [`Attempt::got_volume`].
    GetVolume(Bytes),
    /// [`Attempt::synced_pods`].
    SyncPods,
    /// [`Attempt::read_secret`].
    ReadSecret(Option<SecretRef>),
    /// Patches the claim's status. [`Attempt::marked_resizing`].
    MarkResizing(Status),
    /// The executor adds the Secret to the request. [`Attempt::called`].
    Call {
        call: Call,
        origin: Origin,
        request: Box<ControllerExpandVolumeRequest>,
    },
    /// Stands in for the call, with a driver that expands only on the node. [`Attempt::skipped_call`].
    SkipCall(Call),
    /// Patches the claim's status. [`Attempt::marked_failed`].
    MarkFailed(Status),
    /// [`Attempt::patched_volume`].
    PatchVolume(Value),
    /// Patches the claim's status. [`Attempt::marked_expanded`].
    MarkExpanded(Status, Expanded),
    Finish(End),
}

/// What the pods say of a claim.
pub enum PodUse {
    /// Whether a pod that has not ended names the claim.
    Known(Synced<bool>),
    /// The pods cannot be read, so only the driver can tell whether the volume is in use.
    Unknown,
}

/// What has been done so far towards a call for one target size.
#[derive(Default)]
struct Preparation {
    /// Set once the PV has been read.
    target: Option<Bytes>,
    pods: Option<PodUse>,
    secret: Option<SecretRead>,
    /// The claim has been marked as resizing since the Secret was read.
    is_marked: bool,
}

enum Phase {
    Preparing,
    Failed(ExpandError),
    Expanded(Expanded),
    Ended(End),
}

pub struct Attempt<'a> {
    settings: &'a Settings,
    claim_uid: String,
    volume_name: Key,
    state: RetryState,
    preparation: Preparation,
    phase: Phase,
    /// The handle of the volume that the driver has expanded in this reconcile.
    expanded_handle: Option<Arc<str>>,
    unrecorded: Option<Unrecorded>,
}

/// An answer of the driver that could not be written to the PV. It outlasts its claim, because the PV's next claim
/// needs the size and the node step.
#[derive(Clone)]
pub struct Unrecorded {
    expanded: Expanded,
    handle: Option<Arc<str>>,
}

impl<'a> Attempt<'a> {
    pub fn new(settings: &'a Settings, claim_uid: &str, volume_name: &Key, state: RetryState) -> Self {
        Self {
            settings,
            claim_uid: claim_uid.into(),
            volume_name: volume_name.clone(),
            state,
            preparation: Preparation::default(),
            phase: Phase::Preparing,
            expanded_handle: None,
            unrecorded: None,
        }
    }

    /// Goes on with the write that an earlier attempt could not make.
    pub fn resume(&mut self, unrecorded: Unrecorded) {
        self.phase = Phase::Expanded(unrecorded.expanded);
        self.expanded_handle = unrecorded.handle;
    }

    pub fn take_unrecorded(&mut self) -> Option<Unrecorded> {
        self.unrecorded.take()
    }

    pub fn next(&self, observed: Observed) -> Step {
        match &self.phase {
            Phase::Preparing => {
                let (Some(claim), Some(volume)) = (observed.claim, observed.volume) else {
                    return Step::Finish(End::IDLE);
                };
                match plan::plan(claim, volume, &self.state, self.settings, observed.now) {
                    Plan::Nothing => Step::Finish(End::IDLE),
                    Plan::Wait(pause) => Step::Finish(End::silent(Outcome::Wait(pause))),
                    Plan::Expand(target) => self.prepare_call(target, claim, volume, observed),
                    Plan::Record(expanded) => self.record(expanded, observed),
                }
            }
            Phase::Failed(error) => {
                let failed =
                    |claim: &ClaimRecord| plan::failed(claim.status.clone(), error, self.settings, observed.timestamp);
                observed.claim.and_then(failed).map_or_else(|| Step::Finish(self.failure(error)), Step::MarkFailed)
            }
            Phase::Expanded(expanded) => self.record(*expanded, observed),
            Phase::Ended(end) => Step::Finish(end.clone()),
        }
    }

    /// Whatever prevents the call is reported only after the claim has been marked, as upstream leaves it.
    fn prepare_call(&self, target: Bytes, claim: &ClaimRecord, volume: &VolumeRecord, observed: Observed) -> Step {
        let Preparation { target: prepared_for, pods, secret, is_marked } = &self.preparation;
        if *prepared_for != Some(target) {
            return Step::GetVolume(target);
        }
        if self.state.was_in_use && pods.is_none() {
            return Step::SyncPods;
        }
        let is_in_use = matches!(pods, Some(PodUse::Known(is_used)) if **is_used);
        if let Ok(csi) = &volume.csi
            && !self.settings.node_only
            && !is_in_use
            && secret.as_ref().is_none_or(|read| read.reference != csi.settings.expand_secret)
        {
            return Step::ReadSecret(csi.settings.expand_secret.clone());
        }
        if !is_marked {
            return Step::MarkResizing(plan::started(claim.status.clone(), target, self.settings, observed.timestamp));
        }
        if is_in_use {
            let message = "the driver cannot expand the volume while it is in use; waiting for its pods to end";
            return Step::Finish(End::warning(Outcome::Wait(self.settings.slow_retry), RESIZE_FAILED, message.into()));
        }
        let call = Call::new(target, claim, volume);
        if self.settings.node_only {
            return Step::SkipCall(call);
        }
        match self.request(target, volume) {
            Ok(request) => Step::Call { call, origin: volume.origin, request: request.into() },
            Err(error) => Step::Finish(self.failure(error)),
        }
    }

    fn request(&self, target: Bytes, volume: &VolumeRecord) -> Result<ControllerExpandVolumeRequest, String> {
        let csi = volume.csi.as_ref().map_err(ToString::to_string)?;
        if let Some(read) = &self.preparation.secret {
            read.result.clone()?;
        }
        let capability = csi.settings.usage.capability(self.settings.single_node_multi_writer);
        Ok(ControllerExpandVolumeRequest {
            volume_id: csi.handle.to_string(),
            capacity_range: Some(CapacityRange { required_bytes: target.0, limit_bytes: 0 }),
            volume_capability: Some(capability.map_err(|error| error.to_string())?),
            ..Default::default()
        })
    }

    /// The PV comes first, and gets its size even if the claim has been deleted or replaced meanwhile.
    fn record(&self, expanded: Expanded, observed: Observed) -> Step {
        if let Some(patch) = observed.volume.and_then(|volume| self.volume_patch(expanded, volume)) {
            return Step::PatchVolume(patch);
        }
        match observed.claim {
            // A kubelet that saw the larger PV may have finished already, and must not be asked again.
            Some(claim) if claim.status.capacity < expanded.size || !expanded.node_expansion_required => {
                let status = plan::finished(claim.status.clone(), expanded, self.settings, observed.timestamp);
                Step::MarkExpanded(status, expanded)
            }
            _ => Step::Finish(self.success(expanded)),
        }
    }

    fn volume_patch(&self, expanded: Expanded, volume: &VolumeRecord) -> Option<Value> {
        let is_same_volume = match &self.expanded_handle {
            Some(handle) => volume.has_handle(handle),
            None => volume.is_bound_to(&self.claim_uid),
        };
        if !is_same_volume {
            return None;
        }
        let mut patch = core::PersistentVolume::default();
        if volume.capacity < expanded.size {
            let capacity = [("storage".into(), Quantity(expanded.size.to_string()))];
            patch.spec.get_or_insert_default().capacity = Some(capacity.into());
        }
        if self.settings.annotates && expanded.node_expansion_required && !volume.has_pre_resize_capacity {
            patch.metadata.annotations = Some([(PRE_RESIZE_CAPACITY.into(), expanded.from.to_string())].into());
        }
        (patch != core::PersistentVolume::default()).then(|| json!(patch))
    }

    fn success(&self, expanded: Expanded) -> End {
        let (outcome, done) = (Outcome::Done("expand"), format!("Expanded {} to {}", self.volume_name, expanded.size));
        if expanded.node_expansion_required {
            End::normal(outcome, "FileSystemResizeRequired", format!("{done}; the kubelet must expand the file system"))
        } else {
            End::normal(outcome, "VolumeResizeSuccessful", done)
        }
    }

    pub fn failure(&self, error: impl Display) -> End {
        End::warning(Outcome::Retry, RESIZE_FAILED, format!("cannot expand {}: {error}", self.volume_name))
    }

    fn fail(&mut self, error: impl Display) {
        self.phase = Phase::Ended(self.failure(error));
    }

    pub fn got_volume(&mut self, target: Bytes, result: Result<(), String>) {
        match result {
            Ok(()) => self.preparation = Preparation { target: Some(target), ..Preparation::default() },
            Err(error) => self.fail(error),
        }
    }

    pub fn synced_pods(&mut self, pods: PodUse) {
        self.preparation.pods = Some(pods);
    }

    pub fn read_secret(&mut self, read: SecretRead) {
        self.preparation.secret = Some(read);
        self.preparation.is_marked = false;
    }

    pub fn marked_resizing(&mut self, patched: Patched) {
        match patched {
            Patched::Applied => self.preparation.is_marked = true,
            Patched::Outdated => {}
            Patched::Failed(error) => self.fail(format!("cannot mark the claim as resizing: {error}")),
        }
    }

    pub fn called(&mut self, call: Call, reply: Result<ControllerExpandVolumeResponse, CallError>, now: Instant) {
        match reply.map_err(ExpandError::from).and_then(|reply| plan::check_reply(&call, reply)) {
            Ok(expanded) => {
                self.state = RetryState::after_success(expanded, &call, self.settings, now);
                self.expanded_handle = call.handle;
                self.phase = Phase::Expanded(expanded);
            }
            Err(error) => {
                self.state = RetryState::after(&error, call.target, self.settings, now);
                self.phase = Phase::Failed(error);
            }
        }
    }

    pub fn skipped_call(&mut self, call: Call, now: Instant) {
        let reply = ControllerExpandVolumeResponse { capacity_bytes: call.target.0, node_expansion_required: true };
        self.called(call, Ok(reply), now);
    }

    pub fn marked_failed(&mut self, patched: Patched) {
        let Phase::Failed(error) = &self.phase else { return };
        match patched {
            Patched::Applied => self.phase = Phase::Ended(self.failure(error)),
            Patched::Outdated => {}
            Patched::Failed(unrecorded) => {
                self.fail(format!("{error}; the claim's status cannot be written: {unrecorded}"));
                // The claim would not show why it waits, so the call is repeated after the ordinary back-off.
                self.state.slow_retry = SlowRetry::default();
            }
        }
    }

    pub fn patched_volume(&mut self, patched: Patched) {
        if let Patched::Failed(error) = patched {
            if let Phase::Expanded(expanded) = self.phase {
                self.unrecorded = Some(Unrecorded { expanded, handle: self.expanded_handle.clone() });
            }
            self.fail(format!("cannot record the new size: {error}"));
        }
    }

    pub fn marked_expanded(&mut self, expanded: Expanded, patched: Patched) {
        match patched {
            Patched::Applied => self.phase = Phase::Ended(self.success(expanded)),
            Patched::Outdated => {}
            Patched::Failed(error) => self.fail(format!("cannot record the new size: {error}")),
        }
    }

    /// What the next reconcile of the claim begins with.
    pub fn state_after(&self, end: &End) -> RetryState {
        match end.outcome {
            // The kubelet has yet to answer, and may call the size infeasible again.
            Outcome::Idle | Outcome::Done(_) => {
                RetryState { slow_retry: self.state.slow_retry, ..RetryState::default() }
            }
            _ => self.state,
        }
    }
}
