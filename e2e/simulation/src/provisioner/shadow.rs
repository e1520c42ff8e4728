//! What upstream could have done with one claim, had it run in the place of our process and got the same answers.
//!
//! A request takes time, so a condition counts if it held at any moment since the work may have begun.

use super::books::{claim_uid, waits};
use crate::{
    api::{Kind, Object, State, Store},
    driver::Fate,
    objects::{CLASS, SERVER},
    process::Process,
    world::World,
};

/// How far the caches of claims and of StorageClasses had come. Upstream would have had the same caches.
#[derive(Clone, Copy, Default)]
struct Caches {
    claims: usize,
    classes: usize,
}

#[derive(Clone, Default)]
pub struct Shadow {
    /// Upstream would go on with the volume after the claim's deletion.
    is_in_progress: bool,
    /// Some call may have had no final answer, ours or another process's.
    pub may_be_open: bool,
    claim_name: String,
    /// The positions of the read before the last call, and of the moment at which the driver served that call.
    read: usize,
    served: usize,
    /// The caches when the work that led to the last call may have begun, and when that call was answered.
    before_call: Caches,
    at_answer: Option<Caches>,
    /// The volume that the last call has returned, until it has got a PV.
    pub returned: Option<String>,
}

impl Shadow {
    pub fn has_been_answered(&self) -> bool {
        self.at_answer.is_some()
    }

    /// Notes a call, and tells whether it was needed.
    pub fn called(&mut self, store: &Store, process: &Process, claim_name: &str, uid: &str) -> bool {
        let first = |kind| process.first_listed[&kind];
        self.before_call = self.at_answer.unwrap_or(Caches { claims: first(Kind::Claim), classes: first(Kind::Class) });
        // Upstream forgets a claim that it finds bound, or on another node.
        let is_remembered = |state: &State| state.with_uid(Kind::Claim, uid).is_none() || waits(state, uid);
        self.is_in_progress &= store.ever_since(self.served, is_remembered);
        let is_cached_as_waiting = store.ever_since(self.before_call.claims, |state| waits(state, uid));
        self.is_in_progress |= is_cached_as_waiting;
        self.claim_name = claim_name.into();
        self.read = process.last_read;
        self.returned = None;
        // The first call could return a volume that has been retained, so it must not rest on the cache.
        let waited_at_read = store.ever_since(self.read, |state| waits(state, uid));
        self.may_be_open || if self.has_been_answered() { is_cached_as_waiting } else { waited_at_read }
    }

    pub fn served(&mut self, store: &Store) {
        self.served = store.position();
    }

    pub fn answered(&mut self, process: &Process, handle: String, fate: Fate) {
        self.at_answer = Some(Caches { claims: process.seen[&Kind::Claim], classes: process.seen[&Kind::Class] });
        self.is_in_progress &= !fate.is_final_error();
        self.may_be_open |= !fate.is_final_error();
        self.returned = fate.is_success().then_some(handle);
    }

    /// One answer is good for one PV, which people may then change or remove.
    pub fn wrote_pv(&mut self) {
        self.is_in_progress = false;
        self.returned = None;
    }

    /// Whether the volume may get a PV with the policy `Delete`.
    pub fn allows_policy_delete(&self, world: &World, handle: &str) -> bool {
        self.would_act(world, handle) && self.had_class(world, |class| class.policy() == "Delete")
    }

    /// Whether the volume may be deleted at once, in the place of getting a PV.
    pub fn allows_discard(&self, world: &World, handle: &str) -> bool {
        self.would_act(world, handle)
            && world.store.ever_since(self.served, |it| it.volumes_of(handle).next().is_none())
    }

    fn would_act(&self, world: &World, handle: &str) -> bool {
        let waited = world.store.ever_since(self.read, |state| waits(state, claim_uid(handle)));
        self.returned.as_deref() == Some(handle) && (waited || self.would_finish(world, handle))
    }

    /// Upstream builds each request from the StorageClass as it is then. Unlike upstream, we also promise to keep the
    /// volume once a later claim of the same name has had a call or has a volume.
    fn would_finish(&self, world: &World, handle: &str) -> bool {
        let own_uid = claim_uid(handle);
        let is_later = |name: &str, uid: &str| name == self.claim_name && uid > own_uid;
        let mut since_first_call = world.provisioner.calls.iter().skip_while(|(_, uid)| uid != own_uid);
        let is_for_later = |volume: &Object| {
            volume.phase() == "Bound" && is_later(volume.text("spec.claimRef.name"), volume.text("spec.claimRef.uid"))
        };
        self.is_in_progress
            && self.had_class(world, |class| class.at("parameters")[SERVER] == handle.split(':').next().unwrap())
            && !since_first_call.any(|(name, uid)| is_later(name, uid))
            && world.store.ever_since(self.served, |state| !state.all(Kind::Volume).any(|it| is_for_later(it)))
    }

    fn had_class(&self, world: &World, fits: impl Fn(&Object) -> bool) -> bool {
        let has_it = |state: &State| state.get(Kind::Class, CLASS).is_some_and(|class| fits(class));
        world.store.ever_since(self.before_call.classes, has_it)
    }
}
