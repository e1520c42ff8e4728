//! With `--node-deployment`, the nodes compete for a claim that binds at once.

use std::time::Duration;

use outrigger_common::{cluster::queue::Outcome, driver::Origin};
use outrigger_proto::csi::GetCapacityRequest;

use super::{Pass, RESYNC, Setback, prepare::Order};
use crate::{
    intent::{
        recipe::Recipe,
        topology::{self, Segment},
    },
    nodes::LocalNode,
    options::Contest,
    records::SELECTED_NODE,
};

impl Pass<'_> {
    /// Winning selects this node on the claim, and that change starts the provisioning.
    pub(super) async fn compete(
        &mut self,
        order: Order<'_>,
        local: &LocalNode,
        contest: Contest,
    ) -> Result<Outcome, Setback> {
        let allowed = topology::allowed(&Recipe::of(order.class, self.shared.scope.plugin)?.class.allowed_topologies)?;
        let here = local.segment.clone().unwrap_or_default();
        if !allowed.is_empty() && !allowed.iter().any(|segment| segment.fits(&here)) {
            return Ok(Outcome::Idle);
        }
        let turn = *self
            .memory
            .turn
            .get_or_insert_with(|| self.started + delay(contest, self.memory.turns_taken, fastrand::f64()));
        if self.started < turn {
            return Ok(Outcome::Wait(turn - self.started));
        }
        (self.memory.turn, self.memory.turns_taken) = (None, self.memory.turns_taken.saturating_add(1));
        if self.has_room(Order { node: Some(&local.name), ..order }, &here).await == Some(false) {
            tracing::info!("Leaving the claim to a node with more room");
            return Ok(Outcome::Wait(RESYNC));
        }
        let select = |annotations: &mut serde_json::Map<_, _>| {
            annotations.insert(SELECTED_NODE.into(), local.name.as_str().into()).is_none_or(|winner| winner == "")
        };
        self.annotate(order.claim, select).await?;
        self.memory.turns_taken = 0;
        Ok(Outcome::Idle)
    }

    /// None if it cannot be told. The node then competes, and its attempt shows the error to the claim's owner.
    async fn has_room(&self, order: Order<'_>, here: &Segment) -> Option<bool> {
        let intent = self.creator.prepare(order).await.ok()?;
        let request = intent.request(std::collections::BTreeMap::new()).ok()?;
        for topology in
            request.accessibility_requirements.map_or_else(|| vec![here.to_csi()], |places| places.requisite)
        {
            let question = GetCapacityRequest {
                volume_capabilities: request.volume_capabilities.clone(),
                parameters: request.parameters.clone(),
                accessible_topology: Some(topology),
            };
            if self.shared.term.driver.call(Origin::Native, question).await.ok()?.available_capacity >= intent.bytes.0 {
                return Some(true);
            }
        }
        Some(false)
    }
}

/// `luck` is from 0 to 1.
fn delay(Contest { base_delay, max_delay }: Contest, turns_taken: u32, luck: f64) -> Duration {
    base_delay.saturating_mul(2_u32.saturating_pow(turns_taken)).min(max_delay).saturating_sub(base_delay.mul_f64(luck))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_its_limit_less_a_random_part_of_the_base() {
        let contest = Contest { base_delay: Duration::from_secs(20), max_delay: Duration::from_mins(1) };
        let waits =
            [(0, 0.), (0, 1.), (1, 0.5), (2, 0.), (99, 1.)].map(|(turns, luck)| delay(contest, turns, luck).as_secs());
        assert_eq!(waits, [20, 0, 30, 60, 40]);
    }
}
