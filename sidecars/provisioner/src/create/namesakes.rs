//! Orders the work for claims that have one name, one after the other.
//!
//! Some drivers name a volume's folder after its claim, so deleting the earlier claim's volume would take the later
//! one's data. The later claim's first call therefore waits for that delete, for a bounded time.

use std::time::Duration;

use outrigger_common::cluster::queue::Outcome;

use super::{
    observed::{ClaimState, Observed},
    state::State,
    step::{ReconcileResult, Report, Step},
};
use crate::records::{ClaimName, VolumeRecord, scheduled_node};

/// Long enough for a call with the default timeout, a retry and a delete.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// Whether the PV is that of an earlier claim with this name, and its volume is about to be deleted.
pub fn delays_first_call(volume: &VolumeRecord, name: ClaimName, claim_uid: &str) -> bool {
    volume.claim_name == name && volume.is_deletable && !volume.is_for(claim_uid)
}

/// Ends the reconcile while the claim's first call must wait. The earlier volume's end enqueues the claim.
pub fn wait(observed: &Observed, state: &mut State) -> Option<Step> {
    let volume = awaited(observed, state)?;
    let is_first_look = state.namesake_deadline.is_none();
    let deadline = *state.namesake_deadline.get_or_insert(observed.now + LONGEST_WAIT);
    if observed.now >= deadline {
        return None;
    }
    let result = ReconcileResult::new(Outcome::InProgress(deadline - observed.now));
    Some(if is_first_look { result.reporting(Report::AwaitingNamesake(volume.into())) } else { result }.into())
}

/// The earlier volume that a first call waits for, or has waited for in vain.
pub fn awaited<'a>(observed: &'a Observed, state: &State) -> Option<&'a str> {
    observed.cache.namesake.as_deref().filter(|_| observed.entry.is_none() && state.history.has_no_calls())
}

/// Whether the claim is gone, and no claim that has its name now can have been given a volume by anyone else.
pub fn is_gone_without_successor(observed: &Observed, claim: &ClaimState) -> bool {
    match claim {
        ClaimState::Deleted => true,
        ClaimState::Replaced(later) => {
            let nodes = observed.settings.scope.local.as_ref().zip(scheduled_node(later));
            later.spec.volume_name.is_empty() && nodes.is_none_or(|(local, node)| local.name == node)
        }
        ClaimState::Unbound(_) | ClaimState::Bound => false,
    }
}
