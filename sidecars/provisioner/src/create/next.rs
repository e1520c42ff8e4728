//! Decides whether to call `CreateVolume`, and with which request.

use std::{sync::Arc, time::Duration};

use outrigger_common::{
    cluster::queue::Outcome,
    storage::{PersistentVolumeClaim, ReclaimPolicy},
};

use super::{
    conclude::{MAY_BE_MADE_AGAIN, conclude},
    failure::{LAST_TRIES, after_call_error, after_failure, give_up},
    node_election::compete,
    observed::{ClaimState, Observed},
    state::{Attempt, History, State},
    step::{IntentInputs, ReconcileResult, Report, Step},
    trust::{self, Objection, ValidEntry},
};
use crate::{
    intent::{
        Intent,
        class::ResolvedClass,
        secrets::{self, Names},
    },
    journal::{self, Entry, EntryView, Recorded},
    records::{class_name, retry_requested, scheduled_node, selected_node},
};

/// How long a claim that waits for no known change is left alone.
const RESYNC: Duration = Duration::from_mins(15);

/// The next step for one claim and its volume.
pub fn next(observed: &Observed, state: &mut State) -> Step {
    let mut step = decide(observed, state);
    // Recording or clearing the entry forgets the request that it has displaced, and that may have made a volume.
    if let Some(displaced) = observed.entry.as_ref().and_then(|found| found.displaced.as_ref()) {
        match &mut step {
            Step::Record { warning, .. } => *warning = Some(request_changed(displaced)),
            Step::Finish(result) if result.entry_to_clear.is_some() => result.reports.push(request_changed(displaced)),
            _ => {}
        }
    }
    if let Step::Finish(result) = &step {
        let is_over = observed.entry.is_none() && observed.recorded.is_none() && observed.waiting_claim().is_none();
        if result.entry_to_clear.is_some() || (is_over && state.created.is_none()) {
            *state = State::default();
        }
    }
    step
}

fn decide(observed: &Observed, state: &mut State) -> Step {
    match &observed.reply {
        Some(Ok(created)) if state.created.is_none() => {
            state.history.note(None);
            state.created = Some(created.clone());
        }
        Some(Err(error)) => return after_call_error(observed, state, error),
        None if observed.entry.as_ref().is_some_and(|found| found.is_foreign) => state.history.assume_open_call(),
        Some(Ok(_)) | None => {}
    }
    // Upstream gives up a claim that is bound to another PV or has moved to another node, even if it is deleted later.
    // A new claim of its name may have used the volume's folder, even if that one is deleted later.
    if observed.waiting_claim().is_none() {
        state.history.has_unseen_activity |=
            observed.live.as_ref().is_some_and(|it| !matches!(it.claim, ClaimState::Deleted));
    }
    if let Some(created) = state.created.clone() {
        return conclude(observed, state, &created);
    }
    if let Some(failure) = &observed.failure {
        return after_failure(observed, state, failure);
    }
    match (&observed.entry, observed.waiting_claim()) {
        (Some(found), _) => resume(observed, state, found),
        (None, Some(claim)) => build_afresh(observed, state, claim),
        // The claim was found gone after its entry was recorded, and before any call.
        (None, None) => match observed.prepared.as_ref().filter(|_| observed.recorded.is_some()) {
            Some(intent) => ReconcileResult::new(Outcome::Idle).clearing(intent).into(),
            None => ReconcileResult::new(Outcome::Idle).into(),
        },
    }
}

/// Takes up a journal entry: our own after a failed call, or one that another process left.
fn resume(observed: &Observed, state: &mut State, found: &EntryView) -> Step {
    let (intent, history, settings) = (&found.entry.intent, state.history, observed.settings);
    // If the claim is still pending, it is reconciled again once the entry is cleared.
    let outcome = if observed.waiting_claim().is_some() { Outcome::InProgress(Duration::ZERO) } else { Outcome::Idle };
    let cleared = ReconcileResult::new(outcome).clearing(intent);

    let has_pv = match &observed.existing_pv {
        Some(volume) => volume.as_ref().is_some_and(|volume| settings.scope.is_on_this_node(volume)),
        None => observed.cache.volume.as_ref().is_some_and(|volume| volume.id.is_some()),
    };
    // Whoever wrote this PV may have removed it since, and an open call may have made its volume again.
    if has_pv && history.was_open && observed.existing_pv.is_none() {
        state.history.has_unseen_activity = true;
        return Step::ReadPv(intent.name.clone());
    }
    if has_pv {
        return match reason_to_warn(observed, history, intent) {
            Some(reason) => cleared.reporting(Report::VolumeMayBeLeaked(intent.clone(), reason.into())).into(),
            None => cleared.into(),
        };
    }

    // Another process may have written a PV that the cache lacks, and its entry is checked against the live claim.
    if !found.is_trusted && history.is_open {
        if observed.existing_pv.is_none() {
            return Step::ReadPv(intent.name.clone());
        }
        if observed.live.is_none() {
            return Step::ReadClassThenClaim(intent.class.clone());
        }
    }
    // The cache keeps nothing of a bound claim, so only the API server can tell one from a deleted claim.
    let may_be_deleted = history.was_open && !history.has_unseen_activity && !history.had_final_error;
    if may_be_deleted && observed.cache.claim.is_none() && observed.live.is_none() {
        return Step::ReadClassThenClaim(intent.class.clone());
    }
    let validated = match validate_entry(observed, found) {
        Err(Objection::Overruled(reason)) => {
            let message = format!("its journal entry is dropped, because {reason}");
            return cleared.reporting(Report::VolumeMayBeLeaked(intent.clone(), message)).into();
        }
        validated => validated,
    };

    let is_class_replaced = observed.class().is_some_and(|class| class.metadata.uid != intent.class_uid);
    match observed.waiting_claim() {
        Some(claim) if !history.is_open || is_class_replaced || names_another_secret(observed, claim, intent) => {
            return build_afresh(observed, state, claim);
        }
        None if !history.was_open => return cleared.into(),
        None if !history.is_open && history.last_tries >= LAST_TRIES => {
            return cleared.reporting(give_up(intent)).into();
        }
        Some(_) | None => {}
    }
    match validated {
        Ok(validated) => repeat(observed, found, validated),
        Err(objection) => ReconcileResult::new(Outcome::Wait(settings.backoff.after(u32::MAX)))
            .reporting(Report::Failed(objection.to_string()))
            .into(),
    }
}

/// A StorageClass can take the Secret's name from the claim's annotations, and its owner can correct those.
fn names_another_secret(observed: &Observed, claim: &PersistentVolumeClaim, intent: &Intent) -> bool {
    let Some(class) = observed.class() else { return false };
    let names = Names { volume: &intent.name, claim: &claim.metadata.key(), annotations: &claim.metadata.annotations };
    ResolvedClass::of(class, observed.settings.scope.plugin)
        .and_then(|resolved| secrets::for_provisioner(&resolved.class.parameters, &names))
        .is_ok_and(|secret| secret != intent.secrets.provisioner)
}

/// Why a PV of the volume's name may not account for all that an open call has made.
fn reason_to_warn(observed: &Observed, history: History, intent: &Intent) -> Option<&'static str> {
    if !history.was_open {
        return None;
    }
    if observed.class().is_none_or(|class| class.metadata.uid != intent.class_uid) {
        return Some(
            "a call was open, and then its StorageClass was replaced or deleted; the old request may have made a volume \
             of this name that no PV will record",
        );
    }
    let record = observed.settings.scope.volume(observed.existing_pv.clone()??)?;
    (history.calls > 0 && record.is_to_be_deleted()).then_some(MAY_BE_MADE_AGAIN)
}

fn validate_entry(observed: &Observed, found: &EntryView) -> Result<ValidEntry, Objection> {
    let (intent, settings) = (&found.entry.intent, observed.settings);
    if found.is_trusted {
        return Ok(ValidEntry { overrides: intent.overrides(), is_confirmed_by_class: true });
    }
    if observed.source_matches == Some(false) {
        return Err(Objection::Overruled("its claim's source has another ID"));
    }
    let validate_entry =
        |claim| trust::validate_entry(intent, claim, observed.own_class(), &settings.naming, settings.scope.plugin);
    match validate_entry(observed.unbound_claim().map(|claim| &**claim)) {
        // A claim that has moved to another node will not get the volume, so its orphan need not wait for a class.
        Err(Objection::NeedsClass(_)) if observed.waiting_claim().is_none() => validate_entry(None),
        verdict => verdict,
    }
}

/// Sends the very same request again.
fn repeat(
    observed: &Observed,
    found: &EntryView,
    ValidEntry { mut overrides, is_confirmed_by_class }: ValidEntry,
) -> Step {
    let intent = &found.entry.intent;
    if let Some(claim) = observed.unbound_claim()
        && !found.is_trusted
        && intent.source.is_some()
        && observed.source_matches.is_none()
    {
        return Step::CheckSource(claim.clone(), intent.clone());
    }
    if let Some(reference) = &intent.secrets.provisioner {
        let problem = match &observed.secret {
            None => return Step::ReadSecret(reference.clone()),
            Some(Err(problem)) => Some(problem.clone()),
            Some(Ok(uid)) if is_confirmed_by_class || found.entry.proof == Some(journal::proof(intent, uid)) => None,
            Some(Ok(_)) => Some(format!(
                "no StorageClass names the Secret {reference}, and the entry does not prove that its writer could read it"
            )),
        };
        if let Some(problem) = problem {
            let stuck =
                Report::SecretUnavailable(intent.clone(), format!("it may exist, and cannot be reached: {problem}"));
            return ReconcileResult::new(Outcome::Retry).reporting(stuck).reporting(Report::Failed(problem)).into();
        }
    }
    if found.entry.force_retain {
        overrides.policy = ReclaimPolicy::Retain;
    }
    match observed.recorded {
        None => Step::Record { entry: found.entry.clone(), is_trusted: found.is_trusted, warning: None },
        Some(Recorded::Superseded) => ReconcileResult::new(Outcome::Retry).into(),
        Some(Recorded::Durably | Recorded::InMemory) => {
            Step::CreateVolume(Attempt { intent: intent.clone(), overrides }.into())
        }
    }
}

/// Builds the request from the claim and the StorageClass as they are now.
fn build_afresh(observed: &Observed, state: &mut State, claim: &Arc<PersistentVolumeClaim>) -> Step {
    let Some(intent) = &observed.prepared else { return check_preconditions(observed, state, claim) };
    let proof = match (&intent.secrets.provisioner, &observed.secret) {
        (None, _) => None,
        (Some(reference), None) => return Step::ReadSecret(reference.clone()),
        (Some(_), Some(Err(problem))) => return failed(problem.clone()),
        (Some(_), Some(Ok(uid))) => Some(uid.as_str()),
    };
    let (entry, warning) = entry_for(observed.entry.as_ref(), state.history, intent, proof);
    match observed.recorded {
        None => return Step::Record { entry, is_trusted: true, warning },
        Some(Recorded::Superseded) => return ReconcileResult::new(Outcome::Retry).into(),
        Some(Recorded::Durably | Recorded::InMemory) => {}
    }
    // The cached claim may already be deleted, and its volume retained. CreateVolume would return that volume and its
    // new PV would say `Delete`, so the claim is read first. After any later call, it is read before the PV is written.
    if state.history.has_no_calls() && observed.live.is_none() {
        return Step::ReadClassThenClaim(intent.class.clone());
    }
    let is_same_class = observed.class().is_some_and(|class| class.metadata.uid == intent.class_uid);
    let is_same_node = observed.cache.claim.as_ref().is_none_or(|cached| selected_node(cached) == selected_node(claim));
    if !is_same_class || !is_same_node {
        return ReconcileResult::new(Outcome::Retry).into();
    }
    let mut overrides = entry.intent.overrides();
    if entry.force_retain {
        overrides.policy = ReclaimPolicy::Retain;
    }
    Step::CreateVolume(Attempt { intent: entry.intent, overrides }.into())
}

fn check_preconditions(observed: &Observed, state: &mut State, claim: &Arc<PersistentVolumeClaim>) -> Step {
    let settings = observed.settings;
    let Some(class) = observed.class() else {
        let reason = format!("the StorageClass {:?} does not exist", class_name(claim));
        return ReconcileResult::new(Outcome::Wait(RESYNC)).reporting(Report::Skipped(reason)).into();
    };
    if !settings.scope.is_our_name(&class.provisioner) {
        let reason = format!("the StorageClass is for the provisioner {:?}", class.provisioner);
        return ReconcileResult::new(Outcome::Idle).reporting(Report::Skipped(reason)).into();
    }
    if scheduled_node(claim).is_none() && class.waits_for_consumer() {
        return ReconcileResult::new(Outcome::Idle).into();
    }
    // A changed flag must not give an unfinished volume a second name.
    let name = match (&observed.entry, settings.naming.name(&claim.metadata.uid)) {
        (Some(found), _) => found.entry.intent.name.clone(),
        (None, Ok(name)) => name,
        (None, Err(error)) => return failed(error.to_string()),
    };
    match &observed.cache.volume {
        Some(volume) if volume.is_for(&claim.metadata.uid) => {
            return ReconcileResult::new(Outcome::Later(RESYNC)).into();
        }
        Some(_) => return failed(format!("the PV {name} exists already, and is not this claim's")),
        None => {}
    }
    let (node, has_begun) = (selected_node(claim).map(String::from), !state.history.has_no_calls());
    let inputs = IntentInputs { claim: claim.clone(), class: class.clone(), name, node, has_begun };
    if let (Some(local), Some(election), None) = (&settings.scope.local, settings.node_election, scheduled_node(claim))
    {
        return compete(observed, state, inputs, local, election, RESYNC);
    }
    match state.infeasible.remaining((&class.metadata.uid, retry_requested(claim)), observed.now) {
        Some(left) => ReconcileResult::new(Outcome::Wait(left)).into(),
        None => Step::Prepare(inputs),
    }
}

/// The entry for a fresh intent, and a warning if the one that it replaces may have made another volume.
fn entry_for(
    old: Option<&EntryView>,
    history: History,
    intent: &Arc<Intent>,
    secret_uid: Option<&str>,
) -> (Entry, Option<Report>) {
    let old = old.map(|found| &found.entry);
    // An unchanged entry needs no write.
    let intent = old.map(|old| &old.intent).filter(|old| old.is_equivalent(intent)).unwrap_or(intent);
    let proof = secret_uid.map(|uid| journal::proof(intent, uid));
    let mut entry = Entry { intent: intent.clone(), proof, ..Entry::default() };
    let Some(old) = old.filter(|_| history.was_open) else { return (entry, None) };

    // The driver may answer the new request with the volume that the old one made.
    entry.force_retain =
        old.force_retain || (old.intent.policy == ReclaimPolicy::Retain && intent.policy != ReclaimPolicy::Retain);
    (entry, (!old.intent.has_same_request(intent)).then(|| request_changed(&old.intent)))
}

fn request_changed(old: &Arc<Intent>) -> Report {
    let message = "a call was open, and then its StorageClass was replaced or its request changed; the old request may \
                   have made a volume of this name that no PV will record";
    Report::VolumeMayBeLeaked(old.clone(), message.into())
}

fn failed(cause: String) -> Step {
    ReconcileResult::new(Outcome::Retry).reporting(Report::Failed(cause)).into()
}
