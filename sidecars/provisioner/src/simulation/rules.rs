//! What may be deleted. All data is wanted, unless a person has given it up or upstream would delete it too.
//!
//! The rules look only at what really happened, and never at what the provisioner believes. A request takes time, so a
//! condition counts if it held at any moment since the work began.

use outrigger_common::{
    cluster::Key,
    storage::{ClaimRef, Phase, ReclaimPolicy},
};

use super::{
    cluster::{Cluster, Objects, Pv},
    driver::Fate,
    fixtures::SERVER,
    world::World,
};
use crate::intent::Intent;

/// How far the caches of claims and of StorageClasses had come. Upstream would have had the same caches.
#[derive(Clone, Copy, Default)]
pub struct Seen {
    pub claims: usize,
    pub class: usize,
}

/// What upstream would remember of one claim, had it run in the place of our process and got the same answers.
#[derive(Clone, Copy, Default)]
pub struct Shadow {
    /// It would go on with the volume after the claim's deletion.
    is_in_progress: bool,
    /// Some call may have had no final answer, ours or another process's.
    pub may_be_open: bool,
    pub has_called: bool,
    /// The position at which the work that led to the last call began, and that of its answer.
    began: usize,
    answered: usize,
    /// The caches when that work began.
    seen: Seen,
}

impl Shadow {
    pub fn called(&mut self, cluster: &Cluster, began: usize, seen: Seen, claim: &ClaimRef, fate: Fate) {
        self.seen = seen;
        let would_call = self.is_in_progress || cluster.ever_since(seen.claims, |objects| objects.waits(claim));
        self.is_in_progress = would_call && !fate.is_final_error();
        self.has_called = true;
        self.may_be_open |= !fate.is_final_error();
        (self.began, self.answered) = (began, cluster.position());
    }

    /// Upstream forgets a claim that it finds bound, or on another node.
    pub fn reconciled(&mut self, cluster: &Cluster, began: usize, claim: &ClaimRef) {
        self.is_in_progress &=
            cluster.ever_since(began, |objects| objects.claim(claim).is_none() || objects.waits(claim));
    }

    /// One answer is good for one PV, which people may then change or remove.
    pub fn wrote_pv(&mut self, cluster: &Cluster) {
        (self.is_in_progress, self.began) = (false, cluster.position());
    }

    /// Whether the volume that the driver has returned may get a PV with the policy `Delete`.
    pub fn allows_policy_delete(&self, world: &World, intent: &Intent) -> bool {
        let deletes = |objects: &Objects| {
            objects.class.as_ref().is_some_and(|class| class.reclaim_policy == ReclaimPolicy::Delete)
        };
        self.would_act(world, intent) && world.cluster.ever_since(self.seen.class, deletes)
    }

    /// Whether a volume that is to get no PV may be deleted at once.
    pub fn allows_discard(&self, world: &World, intent: &Intent, handle: &str) -> bool {
        self.would_act(world, intent)
            && world.cluster.ever_since(self.answered, |objects| objects.volumes_of(handle).next().is_none())
    }

    fn would_act(&self, world: &World, intent: &Intent) -> bool {
        world.cluster.ever_since(self.began, |objects| objects.waits(&intent.claim)) || self.would_finish(world, intent)
    }

    /// Upstream builds each request from the StorageClass as it is then. Unlike upstream, we also promise to keep the
    /// volume once a later claim of the same name has had a call or has a volume.
    fn would_finish(&self, world: &World, intent: &Intent) -> bool {
        let yields_it = |objects: &Objects| {
            objects.class.as_ref().is_some_and(|class| class.parameters[SERVER] == intent.parameters[SERVER])
        };
        let is_later = |claim: &ClaimRef| claim.key() == intent.claim.key() && claim.uid > intent.claim.uid;
        let mut since_first_call = world.calls.iter().skip_while(|claim| claim.uid != intent.claim.uid);
        let is_for_later = |volume: &Pv| {
            volume.object.status.phase == Phase::Bound && volume.object.spec.claim_ref.as_ref().is_some_and(is_later)
        };
        self.is_in_progress
            && world.cluster.ever_since(self.seen.class, yields_it)
            && !since_first_call.any(is_later)
            && world.cluster.ever_since(self.answered, |objects| !objects.volumes.values().any(|it| is_for_later(it)))
    }
}

/// Why the volume of the PV `name` must not be deleted now. The reconcile `began`, and took its `last_step`, at these
/// positions.
pub fn objection_to_delete(
    cluster: &Cluster,
    name: &Key,
    handle: &str,
    began: usize,
    last_step: usize,
) -> Option<&'static str> {
    let volume = cluster.at(last_step).volumes.get(name);
    let Some(volume) = volume.filter(|it| it.handle() == handle && it.is_released_for_deletion()) else {
        return Some("its PV is not released with the policy Delete");
    };
    if !volume.has_consent {
        return Some("upstream would not have given its PV the policy Delete");
    }
    if !cluster.ever_since(began, |objects| objects.volumes_of(handle).all(|(_, it)| it.is_released_for_deletion())) {
        return Some("another PV holds it");
    }
    let was_always_attached = |pv: &Key| {
        !cluster.ever_since(began, |objects| {
            !objects.attachments.contains(pv) || objects.volumes_of(handle).all(|(name, _)| name != pv)
        })
    };
    cluster.now().attachments.iter().any(was_always_attached).then_some("it is attached")
}

/// Whether `--delete-orphans-after` covers the PV `name`, apart from its age.
pub fn allows_expiry(cluster: &Cluster, name: &Key, began: usize) -> bool {
    let volume = &cluster.now().volumes[name];
    let claim = volume.object.spec.claim_ref.as_ref().map(ClaimRef::key).unwrap_or_default();
    let names_claim = |other: &Pv| other.object.spec.claim_ref.as_ref().is_some_and(|it| it.key() == claim);
    volume.may_expire
        && cluster
            .ever_since(began, |objects| objects.volumes.iter().all(|(other, it)| other == name || !names_claim(it)))
        && cluster.ever_since(began, |objects| !objects.claims.contains_key(&claim))
        && cluster.ever_since(began, |objects| objects.volumes_of(volume.handle()).all(|(other, _)| other == name))
}
