//! One reconcile of a claim's VolumeAttributesClass, as a series of steps. It makes every decision, and does no I/O.
//!
//! Before the driver is called, the classes are synced, the PV is read, then the Secret, and then the claim is patched
//! under its version or read. The plan is made again after each of these, so the call never rests on a cached object.

use std::{fmt::Display, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1 as core;
use outrigger_common::{
    cluster::{
        Key, StringMap,
        queue::{Outcome, SlowRetry},
        secrets::SecretRef,
        store::Synced,
    },
    driver::{CallError, Origin},
    storage::object_names,
};
use outrigger_proto::csi::ControllerModifyVolumeRequest;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::plan::{self, Plan, RetryState};
use crate::{
    records::{ClaimRecord, VolumeRecord},
    status::Status,
    step::{End, MODIFY_FAILED, Observed, Patched, SecretRead},
};

/// The creation of the class ends this wait.
const UNTIL_CLASS_EXISTS: Outcome = Outcome::Wait(Duration::from_hours(24));

#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub extra_metadata: bool,
    /// How long an infeasible class waits, unless the claim names another.
    pub slow_retry: Duration,
}

/// The parameters of a VolumeAttributesClass, or none if it does not exist.
pub type Class = Synced<Option<Arc<StringMap>>>;

/// Each step names the method of [`Attempt`] that takes its result.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Begins the preparation for this target class. [`Attempt::synced_class`].
    SyncClass(String),
    /// [`Attempt::got_volume`].
    GetVolume,
    /// [`Attempt::read_secret`].
    ReadSecret(Option<SecretRef>),
    /// [`Attempt::got_claim`].
    GetClaim,
    /// Patches the claim's status. [`Attempt::marked_modifying`].
    MarkModifying(Status),
    /// The executor adds the Secret to the request. [`Attempt::called`].
    Call {
        target: String,
        is_resumed: bool,
        request: ControllerModifyVolumeRequest,
    },
    /// [`Attempt::patched_volume`].
    PatchVolume(Value),
    /// Patches the claim's status, and then ends the reconcile like this. [`Attempt::marked_and_finished`].
    MarkAndFinish(Status, End),
    Finish(End),
}

/// What has been done so far towards a call for one target class.
struct Preparation {
    target: String,
    class: Class,
    has_read_volume: bool,
    secret: Option<SecretRead>,
    claim_check: Option<ClaimCheck>,
}

/// How the claim was shown to be current, after the Secret.
#[derive(Clone, Copy, PartialEq)]
enum ClaimCheck {
    Read,
    Marked,
}

enum Phase {
    Preparing,
    Failed { target: String, error: CallError },
    Modified { target: String, handle: String, is_on_volume: bool },
    Ended(End),
}

pub struct Attempt<'a> {
    settings: &'a Settings,
    claim_key: Key,
    volume_name: Key,
    state: RetryState,
    preparation: Option<Preparation>,
    phase: Phase,
}

impl<'a> Attempt<'a> {
    pub fn new(settings: &'a Settings, claim_key: &Key, volume_name: &Key, state: RetryState) -> Self {
        let (claim_key, volume_name) = (claim_key.clone(), volume_name.clone());
        Self { settings, claim_key, volume_name, state, preparation: None, phase: Phase::Preparing }
    }

    pub fn next(&self, observed: Observed) -> Step {
        match &self.phase {
            Phase::Preparing => {
                let (Some(claim), Some(volume)) = (observed.claim, observed.volume) else {
                    return Step::Finish(End::IDLE);
                };
                // A claim stays `Bound` for a while after its PV's name has passed to another claim's volume.
                if volume.origin != Origin::Native || !volume.is_bound_to(&claim.uid) {
                    return Step::Finish(End::IDLE);
                }
                match plan::plan(claim, self.state, observed.now) {
                    Plan::Nothing => Step::Finish(End::IDLE),
                    Plan::Wait(pause) => Step::Finish(End::silent(Outcome::Wait(pause))),
                    Plan::Cancel => {
                        let message = "The claim no longer names a VolumeAttributesClass".into();
                        let end = End::normal(Outcome::Idle, "VolumeModifyCanceled", message);
                        Step::MarkAndFinish(plan::cancelled(claim.status.clone()), end)
                    }
                    Plan::Resume(target) => self.prepare_call(target, true, claim, volume, observed),
                    Plan::Start(target) => self.prepare_call(target, false, claim, volume, observed),
                }
            }
            Phase::Failed { target, error } => {
                let end = End::warning(Outcome::Retry, MODIFY_FAILED, error.to_string());
                let Some(claim) = observed.claim else { return Step::Finish(end) };
                Step::MarkAndFinish(plan::failed(claim.status.clone(), target, error, observed.timestamp), end)
            }
            // The PV comes first, and gets its class even if the claim has been deleted meanwhile.
            Phase::Modified { target, handle, is_on_volume: false }
                if observed.volume.is_some_and(|it| it.has_handle(handle)) =>
            {
                let volume_attributes_class_name = Some(target.clone());
                let spec = core::PersistentVolumeSpec { volume_attributes_class_name, ..Default::default() };
                Step::PatchVolume(json!({"spec": spec}))
            }
            Phase::Modified { target, .. } => {
                let message = format!("Changed {} to the class {target}", self.volume_name);
                let end = End::normal(Outcome::Done("modify"), "VolumeModifySuccessful", message);
                let Some(claim) = observed.claim else { return Step::Finish(end) };
                Step::MarkAndFinish(plan::finished(claim.status.clone(), target), end)
            }
            Phase::Ended(end) => Step::Finish(end.clone()),
        }
    }

    /// A Secret that cannot be read is reported only after the claim has been marked, as upstream leaves it.
    fn prepare_call(
        &self,
        target: String,
        is_resumed: bool,
        claim: &ClaimRecord,
        volume: &VolumeRecord,
        observed: Observed,
    ) -> Step {
        let Some(preparation) = self.preparation.as_ref().filter(|it| it.target == target) else {
            return Step::SyncClass(target);
        };
        let Some(parameters) = &*preparation.class else {
            let message = format!("VolumeAttributesClass {target:?} does not exist");
            if !is_resumed {
                let end = End::warning(UNTIL_CLASS_EXISTS, MODIFY_FAILED, message);
                return Step::MarkAndFinish(plan::pending(claim.status.clone()), end);
            }
            // The status must go on showing that a call for the target may be running.
            return match preparation.claim_check {
                None => Step::GetClaim,
                Some(_) => Step::Finish(End::warning(Outcome::Retry, MODIFY_FAILED, message)),
            };
        };
        if !preparation.has_read_volume {
            return Step::GetVolume;
        }
        if let Ok(csi) = &volume.csi
            && preparation.secret.as_ref().is_none_or(|read| read.reference != csi.settings.modify_secret)
        {
            return Step::ReadSecret(csi.settings.modify_secret.clone());
        }
        if is_resumed && preparation.claim_check.is_none() {
            return Step::GetClaim;
        }
        if !is_resumed && preparation.claim_check != Some(ClaimCheck::Marked) {
            return Step::MarkModifying(plan::started(claim.status.clone(), &target, observed.timestamp));
        }
        if let Some(SecretRead { result: Err(error), .. }) = &preparation.secret {
            return Step::Finish(self.failure(error));
        }
        match &volume.csi {
            Ok(csi) => Step::Call { target, is_resumed, request: self.request(&csi.handle, parameters) },
            Err(error) => Step::Finish(self.failure(error)),
        }
    }

    fn request(&self, handle: &str, parameters: &StringMap) -> ControllerModifyVolumeRequest {
        let mut mutable_parameters = parameters.clone();
        if self.settings.extra_metadata {
            mutable_parameters.extend(object_names(&self.claim_key, self.volume_name.as_str()));
        }
        ControllerModifyVolumeRequest { volume_id: handle.into(), mutable_parameters, ..Default::default() }
    }

    pub fn failure(&self, error: impl Display) -> End {
        End::warning(Outcome::Retry, MODIFY_FAILED, format!("cannot modify {}: {error}", self.volume_name))
    }

    fn fail(&mut self, error: impl Display) {
        self.phase = Phase::Ended(self.failure(error));
    }

    /// Notes the progress that a read has made, or ends the reconcile with its error.
    fn advance(&mut self, result: Result<(), String>, note: impl FnOnce(&mut Preparation)) {
        if let Err(error) = result {
            self.fail(error);
        } else if let Some(preparation) = &mut self.preparation {
            note(preparation);
        }
    }

    pub fn synced_class(&mut self, target: String, result: Result<Class, String>) {
        match result {
            Ok(class) => {
                // Either the slow retry is due, or the claim names another class, and may then return to the first.
                self.state.slow_retry = SlowRetry::default();
                let fresh = Preparation { target, class, has_read_volume: false, secret: None, claim_check: None };
                self.preparation = Some(fresh);
            }
            Err(error) => self.fail(error),
        }
    }

    pub fn got_volume(&mut self, result: Result<(), String>) {
        self.advance(result, |preparation| preparation.has_read_volume = true);
    }

    pub fn read_secret(&mut self, read: SecretRead) {
        if let Some(preparation) = &mut self.preparation {
            preparation.secret = Some(read);
            preparation.claim_check = None;
        }
    }

    pub fn got_claim(&mut self, result: Result<(), String>) {
        self.advance(result, |preparation| preparation.claim_check = Some(ClaimCheck::Read));
    }

    pub fn marked_modifying(&mut self, patched: Patched) {
        match patched {
            Patched::Applied => {
                self.state = RetryState { no_call_is_open: true, ..RetryState::default() };
                self.advance(Ok(()), |preparation| preparation.claim_check = Some(ClaimCheck::Marked));
            }
            Patched::Outdated => {}
            Patched::Failed(error) => self.fail(format!("cannot mark the claim as being modified: {error}")),
        }
    }

    pub fn called(&mut self, target: String, handle: String, reply: Result<(), CallError>, now: Instant) {
        match reply {
            Ok(()) => {
                // Until the claim shows the result, this call is repeated before any other, so that the PV gets it too.
                self.state = RetryState::default();
                self.phase = Phase::Modified { target, handle, is_on_volume: false };
            }
            Err(error) => {
                self.state = RetryState::after(&error, &target, now + self.settings.slow_retry);
                self.phase = Phase::Failed { target, error };
            }
        }
    }

    pub fn patched_volume(&mut self, patched: Patched) {
        match (patched, &mut self.phase) {
            (Patched::Applied, Phase::Modified { is_on_volume, .. }) => *is_on_volume = true,
            (Patched::Failed(error), _) => self.fail(format!("cannot record the new class: {error}")),
            _ => {}
        }
    }

    pub fn marked_and_finished(&mut self, end: End, patched: Patched) {
        match patched {
            Patched::Applied => self.phase = Phase::Ended(end),
            Patched::Outdated => {}
            Patched::Failed(error) => {
                let unrecorded = end.event.map(|event| event.message).unwrap_or_default();
                self.fail(format!("cannot write the claim's status ({unrecorded}): {error}"));
                // The claim would not show why it waits, so the call is repeated after the ordinary back-off.
                self.state.slow_retry = SlowRetry::default();
            }
        }
    }

    /// What the next reconcile of the claim begins with.
    pub fn state_after(&self, end: &End) -> RetryState {
        if matches!(end.outcome, Outcome::Idle | Outcome::Done(_)) {
            return RetryState::default();
        }
        self.state
    }
}
