//! With `--node-deployment`, the nodes compete for a claim that binds at once.

use std::time::Duration;

use outrigger_common::{cluster::queue::Outcome, retry::Backoff};

use super::{
    observed::Observed,
    state::State,
    step::{IntentInputs, ReconcileResult, Report, Step},
};
use crate::{
    intent::{class::ResolvedClass, topology},
    nodes::LocalNode,
    options::NodeElection,
};

/// Winning selects this node on the claim, and that change starts the provisioning. A node that has no room asks again
/// after `resync`.
pub fn compete(
    observed: &Observed,
    state: &mut State,
    inputs: IntentInputs,
    local: &LocalNode,
    election: NodeElection,
    resync: Duration,
) -> Step {
    let failed = |cause| ReconcileResult::new(Outcome::Retry).reporting(Report::Failed(cause)).into();
    let resolved = ResolvedClass::of(&inputs.class, observed.settings.scope.plugin);
    let allowed = match resolved.and_then(|resolved| topology::allowed(&resolved.class.allowed_topologies)) {
        Ok(allowed) => allowed,
        Err(error) => return failed(format!("{error:#}")),
    };
    let here = local.segment.clone().unwrap_or_default();
    if !allowed.is_empty() && !allowed.iter().any(|segment| segment.fits(&here)) {
        return ReconcileResult::new(Outcome::Idle).into();
    }
    let wait = delay(election, state.election_turns_taken, observed.jitter);
    let turn = *state.election_turn.get_or_insert(observed.now + wait);
    if observed.now < turn {
        return ReconcileResult::new(Outcome::InProgress(turn - observed.now)).into();
    }
    let ending = match (observed.has_room, &observed.node_update) {
        (None, _) => return Step::AskCapacity(IntentInputs { node: Some(local.name.clone()), ..inputs }),
        (Some(true), None) => return Step::SelectNode(local.name.clone()),
        (Some(true), Some(Ok(()))) => {
            (state.election_turn, state.election_turns_taken) = (None, 0);
            return ReconcileResult::new(Outcome::Idle).into();
        }
        (Some(true), Some(Err(cause))) => failed(cause.clone()),
        (Some(false), _) => ReconcileResult::new(Outcome::Later(resync)).into(),
    };
    (state.election_turn, state.election_turns_taken) = (None, state.election_turns_taken.saturating_add(1));
    ending
}

/// `jitter` is from 0 to 1.
fn delay(NodeElection { base_delay, max_delay }: NodeElection, turns_taken: u32, jitter: f64) -> Duration {
    let backoff = Backoff { start: base_delay, max: max_delay };
    backoff.after(turns_taken.saturating_add(1)).saturating_sub(base_delay.mul_f64(jitter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_its_limit_less_a_random_part_of_the_base() {
        let election = NodeElection { base_delay: Duration::from_secs(20), max_delay: Duration::from_mins(1) };
        let waits = [(0, 0.), (0, 1.), (1, 0.5), (2, 0.), (99, 1.)]
            .map(|(turns, jitter)| delay(election, turns, jitter).as_secs());
        assert_eq!(waits, [20, 0, 30, 60, 40]);
    }
}
