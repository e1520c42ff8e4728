//! Each call rests on what the claim's status records, and each status on what the driver has done.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    api::{Kind, Object, State},
    driver::{CLASS_NAME, Call, Fate},
    endings::Ending,
    process::Program::Resizer,
    world::{Observation, World},
};

pub const PRE_RESIZE_CAPACITY: &str = "volume.alpha.kubernetes.io/pre-resize-capacity";
const CURRENT_CLASS: &str = "status.currentVolumeAttributesClassName";

#[derive(Default)]
pub struct Books {
    /// Without the gate `RecoverVolumeExpansionFailure`, a claim does not record the size that is asked for.
    pub(super) is_recovery_off: bool,
    /// For each handle, the class of a call that got no answer, and so may take effect at any later time.
    open_calls: BTreeMap<String, String>,
}

pub fn observe(world: &mut World, observation: Observation) {
    match observation {
        Observation::Sent(Call::Expand(request)) => {
            let target = request.capacity_range.unwrap().required_bytes;
            let records_it = |claim: &Object| claim.bytes("status.allocatedResources.storage") == target;
            if !world.resizer.is_recovery_off && !had_claim(world, &request.volume_id, records_it) {
                world
                    .violate(format!("{} is expanded to {target}, which its claim does not record", request.volume_id));
            }
        }
        Observation::Sent(Call::Modify(request)) => {
            let target = &request.mutable_parameters[CLASS_NAME];
            let records_it =
                |it: &Object| it.text("status.modifyVolumeStatus.targetVolumeAttributesClassName") == target;
            if !had_claim(world, &request.volume_id, records_it) {
                world.violate(format!("{} is changed to {target}, which its claim does not record", request.volume_id));
            }
        }
        Observation::Serving(Call::Modify(request), fate) if fate != Fate::NeverArrives => {
            check_race(world, &request.volume_id, &request.mutable_parameters[CLASS_NAME], fate);
        }
        Observation::Wrote(object) => check_write(world, object),
        _ => {}
    }
}

/// Whether the volume's claim was like this at any moment since the resizer's last read.
fn had_claim(world: &World, handle: &str, fits: impl Fn(&Object) -> bool) -> bool {
    world.held_at_last_read(Resizer, |state| {
        state.volumes_of(handle).filter_map(|volume| state.claim_of(volume)).any(|claim| fits(claim))
    })
}

fn check_race(world: &mut World, handle: &str, target: &str, fate: Fate) {
    match world.resizer.open_calls.remove(handle) {
        Some(open) if open != target => world.violate(format!("{open} and {target} race in the driver for {handle}")),
        Some(_) => world.reach(Ending::OpenModificationRepeated),
        None => {}
    }
    if fate == Fate::LosesReply {
        world.resizer.open_calls.insert(handle.into(), target.into());
    }
}

fn volume_of<'a>(state: &'a State, claim: &Object) -> Option<&'a Arc<Object>> {
    state.get(Kind::Volume, claim.text("spec.volumeName"))
}

fn check_write(world: &mut World, object: &Object) {
    let old = object.previous.as_ref().unwrap();
    let is_claim = object.kind == Kind::Claim;
    let volume = if is_claim { volume_of(world.store.now(), object).map(|it| &**it) } else { Some(object) };
    let Some(disk) = volume.and_then(|volume| world.storage.volumes.get(volume.handle())) else { return };
    let has_node_step = is_claim && world.storage.has_file_systems;
    let usable = if has_node_step { disk.file_system_bytes } else { disk.bytes };
    let size = if is_claim { "status.capacity.storage" } else { "spec.capacity.storage" };
    let class = if is_claim { CURRENT_CLASS } else { "spec.volumeAttributesClassName" };
    let name = format!("the {:?} {}", object.kind, object.name);
    if object.bytes(size) < old.bytes(size) {
        world.violate(format!("{name} shrinks"));
    } else if object.bytes(size) > usable {
        world.violate(format!("{name} shows a size too early"));
    } else if object.text(class) != old.text(class) && object.text(class) != disk.class {
        world.violate(format!("{name} shows a class that its volume does not have"));
    } else if object.text(class) != old.text(class) {
        world.reach(Ending::Modified);
    } else if object.bytes(size) > old.bytes(size) {
        world.reach(if world.storage.has_file_systems { Ending::ExpandedWithNodeStep } else { Ending::Expanded });
    }
}

/// Each bound claim, its PV and its volume get the last size and the last class, and the status keeps no trace of the work.
pub fn due(world: &mut World) -> Option<String> {
    let state = world.store.now();
    for claim in state.all(Kind::Claim) {
        let Some(volume) = volume_of(state, claim) else { continue };
        let disk = &world.storage.volumes[volume.handle()];
        let sizes = [claim.bytes("status.capacity.storage"), volume.bytes("spec.capacity.storage")];
        let classes = [claim.text(CURRENT_CLASS), volume.text("spec.volumeAttributesClassName"), &disk.class];
        let is_busy = !claim.text("status.allocatedResourceStatuses.storage").is_empty()
            || !claim.at("status.modifyVolumeStatus").is_null()
            || !claim.at("status.conditions")[0].is_null()
            || volume.annotation(PRE_RESIZE_CAPACITY).is_some()
            || world.resizer.open_calls.contains_key(volume.handle());
        if is_busy
            || sizes != [claim.bytes("spec.resources.requests.storage"); 2]
            || classes != [claim.text("spec.volumeAttributesClassName"); 3]
        {
            return Some(format!(
                "the claim {} never gets what it asks for: {} {}",
                claim.name, claim.value, volume.value
            ));
        }
    }
    None
}
