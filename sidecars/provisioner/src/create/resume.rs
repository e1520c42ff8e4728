//! Decides what becomes of a journal entry: its call is repeated, its request is built afresh, or it is cleared.

use std::time::Duration;

use outrigger_common::{
    cluster::queue::Outcome,
    storage::{PersistentVolumeClaim, ReclaimPolicy},
};

use super::{
    build::{RESYNC, build_afresh},
    conclude::MAY_BE_MADE_AGAIN,
    failure::{LAST_TRIES, give_up},
    observed::Observed,
    state::{Attempt, History, State},
    step::{ReconcileResult, Report, Step},
    trust::{self, Objection, ValidEntry},
};
use crate::{
    intent::{
        Intent, PROVISIONED_BY,
        class::ResolvedClass,
        secrets::{self, Names},
    },
    journal::{self, EntryView, Recorded},
    records::selected_node,
};

/// How often an open call is made before the nodes and the VolumeAttributesClass that it names are looked at again.
const UNQUESTIONED_CALLS: u32 = 3;

/// Takes up a journal entry: our own after a failed call, or one that another process left.
pub fn resume(observed: &Observed, state: &mut State, found: &EntryView) -> Step {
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
        state.history.note_unseen_activity();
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
    if history.is_in_progress && observed.cache.claim.is_none() && observed.live.is_none() {
        return Step::ReadClassThenClaim(intent.class.clone());
    }
    let validated = match validate_entry(observed, found) {
        Err(Objection::Overruled(reason)) => {
            let message = format!("its journal entry is dropped, because {reason}");
            return cleared.reporting(Report::VolumeMayBeLeaked(intent.clone(), message)).into();
        }
        validated => validated,
    };

    match observed.waiting_claim() {
        // A call now could make the volume where the scheduler will not put the pod.
        Some(_) if observed.awaits_node() && history.was_open => {
            return ReconcileResult::new(Outcome::Later(RESYNC)).into();
        }
        Some(_) if observed.awaits_node() => return cleared.into(),
        Some(claim) if history.is_open && has_lost_its_node(observed, history, claim, intent) => {}
        Some(claim) if !history.is_open || is_outdated(observed, claim, intent) => {
            return build_afresh(observed, state, claim);
        }
        Some(claim) if may_never_be_answered(observed, history, intent) => return build_afresh(observed, state, claim),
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

/// Whether the selected node has gone during this process's calls. Like upstream, it finishes the volume in that zone,
/// which may have it already and may get another node.
fn has_lost_its_node(observed: &Observed, history: History, claim: &PersistentVolumeClaim, intent: &Intent) -> bool {
    let is_same_node = intent.node.is_some() && intent.node.as_deref() == selected_node(claim);
    is_same_node && intent.placement.is_some() && observed.cache.node_segment.is_none() && !history.has_unseen_activity
}

/// Whether the claim could not use a volume that was made by this request, or could never get an answer to it.
fn is_outdated(observed: &Observed, claim: &PersistentVolumeClaim, intent: &Intent) -> bool {
    let is_class_replaced = observed.class().is_some_and(|class| class.metadata.uid != intent.class_uid);
    is_class_replaced || names_another_secret(observed, claim, intent) || !fits_selected_node(observed, claim, intent)
}

/// After a few calls the request is built again, for comparison. It gives way if what it asks for has gone.
fn may_never_be_answered(observed: &Observed, history: History, intent: &Intent) -> bool {
    // Upstream keeps an open call's topology for as long as its process lasts.
    let placement = intent.placement.as_ref().filter(|_| history.has_unseen_activity);
    let names_what_can_go = placement.is_some() || !intent.mutable_parameters.is_empty();
    if history.calls < UNQUESTIONED_CALLS || !names_what_can_go || observed.own_class().is_none() {
        return false;
    }
    let Some(fresh) = &observed.prepared else { return true };
    let placements = placement.zip(fresh.placement.as_ref());
    placements.is_some_and(|(old, fresh)| !old.is_offered_by(fresh))
        || fresh.mutable_parameters != intent.mutable_parameters
}

fn fits_selected_node(observed: &Observed, claim: &PersistentVolumeClaim, intent: &Intent) -> bool {
    let Some((placement, node)) = intent.placement.as_ref().zip(selected_node(claim)) else { return true };
    match &observed.cache.node_segment {
        Some(segment) => placement.prefers(segment),
        None => intent.node.as_ref().is_none_or(|own| own == node),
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
    let volume = observed.existing_pv.clone()??;
    let is_for_claim = volume.spec.claim_ref.as_ref().is_some_and(|claim| claim.uid.ends_with(&intent.claim.uid));
    if !is_for_claim || volume.metadata.annotation(PROVISIONED_BY).is_none() {
        return Some(
            "a call was open, and the PV of its name was not provisioned for its claim, so it may name another volume",
        );
    }
    let record = observed.settings.scope.volume(volume)?;
    (history.calls > 0 && record.is_released_for_deletion).then_some(MAY_BE_MADE_AGAIN)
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
        None => Step::Record { entry: found.entry.clone(), is_trusted: found.is_trusted, warnings: Vec::new() },
        Some(Recorded::Superseded) => ReconcileResult::new(Outcome::Retry).into(),
        Some(Recorded::Durably | Recorded::InMemory) => {
            Step::CreateVolume(Attempt { intent: intent.clone(), overrides }.into())
        }
    }
}
