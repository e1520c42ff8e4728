//! Upstream's provisioner, for the terms in which it leads. It knows nothing of the journal.

use std::sync::Arc;

use super::{
    FINALIZER,
    books::{self, is_released_for_deletion, volume_name, waits},
};
use crate::{
    api::{Kind, Object},
    driver::Fate,
    endings::Ending,
    objects::{self, CLASS, SERVER, SIZE},
    process::Program::Provisioner,
    world::World,
};

pub struct Upstream {
    /// The claims whose last call may still be running.
    in_progress: Vec<Arc<Object>>,
    /// The flags with which our provisioner comes back.
    our_flags: Vec<String>,
}

pub fn take_over_or_hand_back(world: &mut World) {
    let Some(our_flags) = world.deployed.remove(&Provisioner) else { return hand_back(world) };
    world.crash(Provisioner);
    world.tell(|| "UPSTREAM LEADS".into());
    world.provisioner.upstream = Some(Upstream { in_progress: Vec::new(), our_flags });
}

pub fn hand_back(world: &mut World) {
    if let Some(upstream) = world.provisioner.upstream.take() {
        world.deployed.insert(Provisioner, upstream.our_flags);
    }
}

/// Looks at every claim and every PV once, if upstream leads.
pub fn work(world: &mut World) {
    let Some(mut upstream) = world.provisioner.upstream.take() else { return };
    let state = world.store.now().clone();
    upstream.in_progress.retain(|claim| state.with_uid(Kind::Claim, &claim.uid).is_none());
    upstream.in_progress.extend(state.all(Kind::Claim).filter(|claim| waits(&state, &claim.uid)).cloned());
    upstream.in_progress.retain(|claim| provision(world, claim));
    for volume in state.all(Kind::Volume) {
        let is_due = is_released_for_deletion(volume) && (!volume.is_deleting() || volume.has_finalizer(FINALIZER));
        if is_due && state.attachments_of(&volume.name).next().is_none() && delete(world, volume.handle()) {
            world.store.force_away(Kind::Volume, &volume.name);
        }
    }
    world.provisioner.upstream = Some(upstream);
}

/// True if the claim is still in progress.
fn provision(world: &mut World, claim: &Object) -> bool {
    let name = volume_name(&claim.uid);
    let (Some(class), None) = (world.store.get(Kind::Class, CLASS), world.store.get(Kind::Volume, &name)) else {
        return false;
    };
    let fate = world.fate();
    world.tell(|| format!("upstream asks for {name}: {fate:?}"));
    if !fate.takes_effect() {
        return !fate.is_final_error();
    }
    let server = class.at("parameters")[SERVER].as_str().unwrap();
    let handle = world.storage.provision(server, &name, &claim.name, if fate == Fate::IsTooSmall { 1 } else { SIZE });
    if !fate.is_success() {
        return !fate.is_final_error();
    }
    if world.storage.volumes[&handle].bytes < SIZE {
        delete(world, &handle);
        return true;
    }
    if books::entries(world.store.now()).iter().any(|entry| entry.claim_uid == claim.uid) {
        world.reach(Ending::PvByUpstreamForOurEntry);
    }
    let volume = objects::volume(&handle, class.policy(), &objects::claim_ref(&claim.name, &claim.uid));
    world.store.create(Kind::Volume, &name, volume);
    world.store.set_finalizer(Kind::Volume, &name, FINALIZER, true);
    false
}

/// True if the call is answered with success.
fn delete(world: &mut World, handle: &str) -> bool {
    let fate = world.fate();
    world.tell(|| format!("upstream deletes {handle}: {fate:?}"));
    if fate.takes_effect() {
        world.storage.volumes.remove(handle);
        world.provisioner.accountable.remove(handle);
    }
    fate.is_success()
}
