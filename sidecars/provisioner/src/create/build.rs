//! Decides whether a waiting claim can be served, and builds its request from the objects as they are now.

use std::{sync::Arc, time::Duration};

use outrigger_common::{
    cluster::queue::Outcome,
    storage::{PersistentVolumeClaim, ReclaimPolicy},
};

use super::{
    namesakes,
    node_election::compete,
    observed::Observed,
    state::{Attempt, History, State},
    step::{IntentInputs, ReconcileResult, Report, Step},
};
use crate::{
    intent::Intent,
    journal::{self, Entry, EntryView, Recorded},
    records::{class_name, retry_requested, scheduled_node, selected_node},
};

/// How long a claim that waits for no known change is left alone.
pub const RESYNC: Duration = Duration::from_mins(15);

pub fn build_afresh(observed: &Observed, state: &mut State, claim: &Arc<PersistentVolumeClaim>) -> Step {
    let Some(intent) = &observed.prepared else { return check_preconditions(observed, state, claim) };
    let proof = match (&intent.secrets.provisioner, &observed.secret) {
        (None, _) => None,
        (Some(reference), None) => return Step::ReadSecret(reference.clone()),
        (Some(_), Some(Err(problem))) => return failed(problem.clone()),
        (Some(_), Some(Ok(uid))) => Some(uid.as_str()),
    };
    let (entry, mut warnings) = entry_for(observed.entry.as_ref(), state.history, intent, proof);
    match observed.recorded {
        None => {
            warnings.extend(namesakes::awaited(observed, state).map(|volume| Report::NamesakeRemains(volume.into())));
            return Step::Record { entry, is_trusted: true, warnings };
        }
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
    if observed.awaits_node() {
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
    if let Some(wait) = namesakes::wait(observed, state) {
        return wait;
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
) -> (Entry, Vec<Report>) {
    let old = old.map(|found| &found.entry);
    // An unchanged entry needs no write.
    let intent = old.map(|old| &old.intent).filter(|old| old.is_equivalent(intent)).unwrap_or(intent);
    let proof = secret_uid.map(|uid| journal::proof(intent, uid));
    let mut entry = Entry { intent: intent.clone(), proof, ..Entry::default() };
    let Some(old) = old else { return (entry, Vec::new()) };
    entry.is_name_reused = old.is_name_reused;
    if !history.was_open {
        let is_elsewhere =
            old.intent.parameters != intent.parameters || old.intent.secrets.provisioner != intent.secrets.provisioner;
        let warning = (history.was_unclear && is_elsewhere).then(|| Report::UnclearAnswers(old.intent.clone()));
        return (entry, warning.into_iter().collect());
    }

    // The driver may answer the new request with the volume that the old one made.
    entry.force_retain =
        old.force_retain || (old.intent.policy == ReclaimPolicy::Retain && intent.policy != ReclaimPolicy::Retain);
    let warning = (!old.intent.has_same_request(intent)).then(|| request_changed(&old.intent));
    (entry, warning.into_iter().collect())
}

pub fn request_changed(old: &Arc<Intent>) -> Report {
    let message = "a call was open, and then its StorageClass was replaced or its request changed; the old request may \
                   have made a volume of this name that no PV will record";
    Report::VolumeMayBeLeaked(old.clone(), message.into())
}

fn failed(cause: String) -> Step {
    ReconcileResult::new(Outcome::Retry).reporting(Report::Failed(cause)).into()
}
