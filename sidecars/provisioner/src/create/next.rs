//! Chooses which decision a claim and its volume are at, and keeps their history.

use outrigger_common::cluster::queue::Outcome;

use super::{
    build::{build_afresh, request_changed},
    conclude::conclude,
    failure::{after_call_error, after_failure, count_try_without_claim},
    namesakes::is_gone_without_successor,
    observed::Observed,
    resume::resume,
    state::State,
    step::{ReconcileResult, Report, Step},
};

/// The next step for one claim and its volume.
pub fn next(observed: &Observed, state: &mut State) -> Step {
    let mut step = decide(observed, state);
    // Recording or clearing the entry forgets the request that it has displaced, and that may have made a volume.
    let displaced = observed.entry.as_ref().and_then(|found| found.displaced.as_ref()).map(request_changed);
    match &mut step {
        Step::Record { warnings, .. } => warnings.extend(displaced),
        Step::CreateVolume(attempt) => {
            let claim_waits = observed.waiting_claim().is_some();
            let is_same_class = observed.class().is_some_and(|it| it.metadata.uid == attempt.intent.class_uid);
            state.history.is_in_progress |= claim_waits;
            state.history.had_its_class = claim_waits && is_same_class;
        }
        Step::Finish(result) => finish(observed, state, result, displaced),
        _ => {}
    }
    step
}

fn finish(observed: &Observed, state: &mut State, result: &mut ReconcileResult, displaced: Option<Report>) {
    let has_claim = observed.waiting_claim().is_some();
    if let Some(intent) = &result.entry_to_clear {
        result.reports.extend(displaced);
        let has_pv = observed.cache.volume.is_some();
        if state.history.was_unclear && !state.history.was_open && !has_pv {
            result.reports.push(Report::UnclearAnswers(intent.clone()));
        }
        *state = State::default();
    } else if has_claim {
        state.history.tries_without_claim = 0;
    } else if let Some(found) = &observed.entry {
        count_try_without_claim(observed, state, &found.entry.intent, result);
    } else if observed.recorded.is_none() && state.created.is_none() {
        *state = State::default();
    }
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
    // Upstream forgets a claim that is bound to another PV, or has lost its node, even if it is deleted later.
    let has_moved_on = observed.live.as_ref().is_some_and(|live| !is_gone_without_successor(observed, &live.claim));
    if (observed.waiting_claim().is_none() && has_moved_on) || (observed.awaits_node() && state.created.is_none()) {
        state.history.is_in_progress = false;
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
