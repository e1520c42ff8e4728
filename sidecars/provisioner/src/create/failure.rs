//! Decides what follows a failed call, or a request that cannot be built.

use std::sync::Arc;

use outrigger_common::{
    cluster::queue::{Outcome, SlowRetry},
    driver::{CallError, Code, Finality},
};

use super::{
    observed::{Failure, Observed},
    state::{State, TRIES_WITHOUT_CLAIM, finality},
    step::{ReconcileResult, Report, Step},
};
use crate::{
    intent::Intent,
    records::{retry_requested, scheduled_node},
};

/// How often a call that was once open is repeated against final errors, after its claim has gone.
pub const LAST_TRIES: u32 = 3;

pub fn after_call_error(observed: &Observed, state: &mut State, error: &CallError) -> Step {
    let (settings, finality) = (observed.settings, finality(error));
    let node = observed.waiting_claim().and_then(|claim| scheduled_node(claim));
    let is_full = finality == Finality::Final && error.code == Code::RESOURCE_EXHAUSTED && settings.has_topology;
    if let (Some(node), true, None) = (node, is_full, &observed.node_update) {
        return Step::DeselectNode(node.into());
    }

    let was_last_try = observed.waiting_claim().is_none() && state.history.was_open && !state.history.is_open;
    state.history.note(Some(error));
    let failed = |outcome| ReconcileResult::new(outcome).reporting(Report::Failed(error.to_string()));
    let Some(intent) = observed.prepared.as_ref().or(observed.entry.as_ref().map(|found| &found.entry.intent)) else {
        return failed(Outcome::Retry).into();
    };
    if finality == Finality::Open {
        return failed(Outcome::Retry).into();
    }
    if observed.node_update == Some(Ok(())) {
        let result = failed(Outcome::Idle);
        return if state.history.was_open { result } else { result.clearing(intent) }.into();
    }
    if observed.waiting_claim().is_none() {
        let history = &mut state.history;
        history.last_tries += u32::from(was_last_try);
        return match history.last_tries {
            _ if !history.was_open => failed(Outcome::Idle).clearing(intent),
            LAST_TRIES.. => failed(Outcome::Idle).clearing(intent).reporting(give_up(intent)),
            // The claim's own back-off may have grown long, and its source is held meanwhile.
            tries => failed(Outcome::Wait(settings.backoff.after(tries))),
        }
        .into();
    }
    if finality == Finality::Infeasible {
        let pause = settings.backoff.after(u32::MAX);
        let retry = observed.waiting_claim().and_then(|claim| retry_requested(claim));
        state.infeasible = SlowRetry::new((&intent.class_uid, retry), observed.now + pause);
        let cause = format!("the request is infeasible, so retries will be slower, every {pause:?}: {error}");
        return ReconcileResult::new(Outcome::Wait(pause)).reporting(Report::Failed(cause)).into();
    }
    failed(Outcome::Retry).into()
}

/// Bounds the time for which a volume that no claim waits for can hold its source, and stay unreported.
pub fn count_try_without_claim(
    observed: &Observed,
    state: &mut State,
    intent: &Arc<Intent>,
    result: &mut ReconcileResult,
) {
    let tries = state.history.tries_without_claim.saturating_add(1);
    state.history.tries_without_claim = tries;
    // The claim's own back-off may have grown long, and its source or a new claim of its name waits meanwhile.
    if result.outcome == Outcome::Retry && state.created.is_none() {
        result.outcome = Outcome::Wait(observed.settings.backoff.after(tries));
    }
    if tries == TRIES_WITHOUT_CLAIM {
        let message = format!(
            "no claim needs it any longer, and {tries} tries have not settled it; any source is freed and the tries go \
             on; if they never succeed and the volume exists, delete it by hand"
        );
        result.reports.push(Report::VolumeMayBeLeaked(intent.clone(), message));
    }
}

/// A final error does not show that an earlier open call made nothing, so the volume's name goes to a person.
pub fn give_up(intent: &Arc<Intent>) -> Report {
    let message = "a call was open, the driver now refuses the request, and the claim no longer needs it; if the \
                   volume exists, delete it by hand";
    Report::VolumeMayBeLeaked(intent.clone(), message.into())
}

pub fn after_failure(observed: &Observed, state: &mut State, failure: &Failure) -> Step {
    let backoff = observed.settings.backoff;
    let claim = observed.waiting_claim().or(observed.cache.claim.as_ref());
    let node = claim.and_then(|claim| scheduled_node(claim));
    // A new node's CSINode follows its Node within moments, while a driver can take minutes to start there.
    let (cause, grace_period) = match failure {
        Failure::Error(cause) => {
            return ReconcileResult::new(Outcome::Retry).reporting(Report::Failed(cause.clone())).into();
        }
        Failure::Populator(kind) => {
            return ReconcileResult::new(Outcome::Idle).reporting(Report::LeftToPopulator(kind.clone())).into();
        }
        Failure::NoTopology(cause) => (cause.clone(), backoff.after(u32::MAX)),
        Failure::NoCsiNode { node_exists } => {
            let cause = format!("the selected node {:?} has no CSINode", node.unwrap_or_default());
            (cause, if *node_exists { backoff.start } else { std::time::Duration::ZERO })
        }
    };
    let failed = |outcome| ReconcileResult::new(outcome).reporting(Report::Failed(cause.clone())).into();
    let Some(node) = node else { return failed(Outcome::Wait(backoff.after(u32::MAX))) };

    state.unusable_node.take_if(|(known, _)| known != node);
    let (_, since) = state.unusable_node.get_or_insert_with(|| (node.into(), observed.now));
    let deadline = *since + grace_period;
    if observed.now < deadline {
        return failed(Outcome::Wait(deadline - observed.now));
    }
    if observed.synced_nodes.is_none() {
        return Step::SyncNodes;
    }
    match &observed.node_update {
        None => Step::DeselectNode(node.into()),
        Some(Ok(())) => {
            state.unusable_node = None;
            failed(Outcome::Idle)
        }
        Some(Err(_)) => failed(Outcome::Retry),
    }
}
