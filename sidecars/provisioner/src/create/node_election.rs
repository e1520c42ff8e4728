//! With `--node-deployment`, the nodes compete for a claim that binds at once.

use std::time::Duration;

use outrigger_common::{cluster::queue::Outcome, retry::Backoff};

use super::{
    observed::Observed,
    state::State,
    step::{Ending, Order, Report, Step},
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
    order: Order,
    local: &LocalNode,
    election: NodeElection,
    resync: Duration,
) -> Step {
    let failed = |cause| Ending::new(Outcome::Retry).reporting(Report::Failed(cause)).into();
    let resolved = ResolvedClass::of(&order.class, observed.settings.scope.plugin);
    let allowed = match resolved.and_then(|resolved| topology::allowed(&resolved.class.allowed_topologies)) {
        Ok(allowed) => allowed,
        Err(error) => return failed(format!("{error:#}")),
    };
    let here = local.segment.clone().unwrap_or_default();
    if !allowed.is_empty() && !allowed.iter().any(|segment| segment.fits(&here)) {
        return Ending::new(Outcome::Idle).into();
    }
    let wait = delay(election, state.election_turns_taken, observed.luck);
    let turn = *state.election_turn.get_or_insert(observed.now + wait);
    if observed.now < turn {
        return Ending::new(Outcome::Wait(turn - observed.now)).into();
    }
    let ending = match (observed.has_room, &observed.node_update) {
        (None, _) => return Step::AskCapacity(Order { node: Some(local.name.clone()), ..order }),
        (Some(true), None) => return Step::SelectNode(local.name.clone()),
        (Some(true), Some(Ok(()))) => {
            (state.election_turn, state.election_turns_taken) = (None, 0);
            return Ending::new(Outcome::Idle).into();
        }
        (Some(true), Some(Err(cause))) => failed(cause.clone()),
        (Some(false), _) => Ending::new(Outcome::Wait(resync)).into(),
    };
    (state.election_turn, state.election_turns_taken) = (None, state.election_turns_taken.saturating_add(1));
    ending
}

/// `luck` is from 0 to 1.
fn delay(NodeElection { base_delay, max_delay }: NodeElection, turns_taken: u32, luck: f64) -> Duration {
    let backoff = Backoff { start: base_delay, max: max_delay };
    backoff.after(turns_taken.saturating_add(1)).saturating_sub(base_delay.mul_f64(luck))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_its_limit_less_a_random_part_of_the_base() {
        let election = NodeElection { base_delay: Duration::from_secs(20), max_delay: Duration::from_mins(1) };
        let waits =
            [(0, 0.), (0, 1.), (1, 0.5), (2, 0.), (99, 1.)].map(|(turns, luck)| delay(election, turns, luck).as_secs());
        assert_eq!(waits, [20, 0, 30, 60, 40]);
    }
}
