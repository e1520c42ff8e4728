//! All data is wanted, unless a person has given it up or upstream would delete it too.
//!
//! The rules look only at what really happened, and never at what the provisioner believes.

use outrigger_proto::csi::CreateVolumeRequest;

use super::{
    FINALIZER,
    books::{self, claim_uid, is_released_for_deletion, is_squatted, volume_name, waits},
};
use crate::{
    api::{Kind, Object, Request, State, Verb},
    driver::{CLAIM_NAME, Call, Fate},
    endings::Ending,
    objects::{CLASS, SERVER, SIZE},
    process::Program::Provisioner,
    storage,
    world::{Observation, World},
};

pub const ORPHAN_LABEL: &str = "journal.outrigger/orphan";
pub const DELETABLE: &str = "journal.outrigger/deletable-while-claim-uid";

/// The parts of an Event's message that show an ending.
const REPORTS: [(&str, Ending); 7] = [
    ("the driver now refuses the request", Ending::GaveUp),
    ("its request changed", Ending::WarnedOfOldRequest),
    ("the PV of its name was not provisioned for its claim", Ending::WarnedDespitePv),
    ("its StorageClass was replaced or deleted", Ending::WarnedDespitePv),
    ("it may exist, and cannot be reached", Ending::StuckWithoutSecret),
    ("names the same volume", Ending::DeleteHeldByPv),
    ("is still attached to node", Ending::DeleteHeldByAttachment),
];

pub fn observe(world: &mut World, observation: Observation) {
    match observation {
        Observation::Started => {
            check_hand_over(world);
            world.provisioner.shadows.clear();
            world.provisioner.calls.clear();
            world.provisioner.journal_failures = 0;
            books::assume_open_calls(world);
        }
        Observation::Crashed => books::erase_traces(world, |_, traces| traces.in_memory = false),
        Observation::Sent(Call::CreateVolume(request)) => check_create(world, request),
        Observation::Serving(Call::CreateVolume(request), fate) => account_for(world, &handle_of(request), fate),
        Observation::Answered(Call::CreateVolume(request), fate) => {
            let shadow = world.provisioner.shadows.get_mut(claim_uid(&request.name)).unwrap();
            shadow.answered(&world.processes[&Provisioner], handle_of(request), fate);
        }
        Observation::Sent(Call::DeleteVolume(request)) => check_delete(world, &request.volume_id),
        Observation::Serving(Call::DeleteVolume(request), fate) if fate.takes_effect() => {
            world.provisioner.accountable.remove(&request.volume_id);
        }
        // With several PVs, the work on another may be under way.
        Observation::Answered(Call::DeleteVolume(request), _) if !has_had_aliases(world, &request.volume_id) => {
            world.provisioner.delete_answered.insert(request.volume_id.clone(), world.store.position());
        }
        Observation::Requested(request, code) => note_request(world, request, code),
        Observation::Wrote(volume) if volume.kind == Kind::Volume => match &volume.previous {
            Some(old) => check_changed_pv(world, old, volume),
            None => check_new_pv(world, volume),
        },
        Observation::Wrote(lease) if lease.kind == Kind::Lease => note_cleared_entries(world, lease),
        Observation::Reported(message) => note_report(world, message),
        _ => {}
    }
}

/// A process that stops cleanly names each volume that is only in its memory, unless a restore has deceived it.
fn check_hand_over(world: &mut World) {
    let state = world.store.now();
    let books = &world.provisioner;
    let is_in_sight = |handle: &str| {
        has_entry(state, handle) || state.volumes_of(handle).next().is_some() || books.has_warned_of(handle)
    };
    let lost = books.accountable.iter().find(|(handle, traces)| traces.in_memory && !is_in_sight(handle));
    if let Some((handle, _)) = lost.filter(|_| !books.has_restored) {
        world.violate(format!("{handle} is lost from sight in a clean restart"));
    }
    books::erase_traces(world, |_, traces| traces.in_memory = false);
}

fn handle_of(request: &CreateVolumeRequest) -> String {
    storage::handle(&request.parameters[SERVER], &request.name)
}

fn has_entry(state: &State, handle: &str) -> bool {
    books::entries(state).iter().any(|entry| entry.handle == handle)
}

fn has_had_aliases(world: &World, handle: &str) -> bool {
    world.store.ever_since(0, |state| state.volumes_of(handle).count() > 1)
}

fn check_create(world: &mut World, request: &CreateVolumeRequest) {
    let claim = &request.parameters[CLAIM_NAME];
    let uid = claim_uid(&request.name);
    let books = &mut world.provisioner;
    books.calls.push((claim.clone(), uid.into()));
    let may_be_unrecorded = books.has_restored || books.journal_failures > 1;
    let shadow = books.shadows.entry(uid.into()).or_default();
    if !shadow.called(&world.store, &world.processes[&Provisioner], claim, uid) {
        world.violate(format!("{} is asked for after its claim has gone, although no call is open", request.name));
    }
    if !may_be_unrecorded && !has_entry(world.store.now(), &handle_of(request)) {
        world.violate(format!("{} is asked for with no entry, although the journal works", request.name));
    }
}

fn account_for(world: &mut World, handle: &str, fate: Fate) {
    let state = world.store.now();
    let books = &mut world.provisioner;
    books.shadows.get_mut(claim_uid(handle)).unwrap().served(&world.store);
    let is_out_of_hand =
        is_squatted(state, handle) || state.volumes_of(handle).any(|it| books.is_removed_by_person(it));
    if fate.takes_effect() && !fate.is_final_error() && !is_out_of_hand {
        let traces = books.accountable.entry(handle.into()).or_default();
        traces.in_memory = true;
        traces.in_journal |= has_entry(state, handle);
    }
}

fn check_delete(world: &mut World, handle: &str) {
    let Some(objection) = objection_to_delete(world, handle) else { return world.reach(Ending::Deleted) };
    let shadow = world.provisioner.shadows.get(claim_uid(handle));
    let Some(shadow) = shadow.filter(|shadow| shadow.allows_discard(world, handle)) else {
        let lost = world.storage.sharing_with(handle).join(", ");
        return world.violate(format!("{handle} is deleted, with the data of [{lost}], although {objection}"));
    };
    if world.storage.volumes.get(handle).is_none_or(|volume| volume.bytes < SIZE) {
        world.reach(Ending::Discarded);
    } else if shadow.allows_policy_delete(world, handle) {
        world.reach(Ending::DiscardedForLaterClaim);
    } else {
        world.violate(format!("{handle} is discarded, where upstream would keep it"));
    }
}

/// Why no PV is a reason to delete the volume now.
fn objection_to_delete(world: &World, handle: &str) -> Option<&'static str> {
    let store = &world.store;
    let process = &world.processes[&Provisioner];
    let is_due = |state: &State| state.volumes_of(handle).any(|volume| is_released_for_deletion(volume));
    if !store.ever_since(process.last_read, is_due) {
        return Some("no PV of it is released with the policy Delete");
    }
    // The work on this delete began after each of these.
    let first_due = store.log.iter().position(|change| is_due(&change.state))?;
    let last_try = world.provisioner.delete_answered.get(handle).copied().unwrap_or(0);
    let began = first_due.max(process.started_at).max(last_try.min(process.last_read));
    if !store
        .ever_since(began, |state| is_due(state) && state.volumes_of(handle).all(|it| is_released_for_deletion(it)))
    {
        return Some("another PV holds it");
    }
    let is_attached = |state: &State, name: &str| {
        state.volumes_of(handle).any(|volume| volume.name == name) && state.attachments_of(name).next().is_some()
    };
    let mut volumes = store.now().volumes_of(handle);
    volumes
        .any(|volume| !store.ever_since(began, |state| !is_attached(state, &volume.name)))
        .then_some("it is attached")
}

fn check_new_pv(world: &mut World, volume: &Object) {
    let handle = volume.handle();
    let uid = claim_uid(handle);
    let shadow = world.provisioner.shadows.get(uid);
    if volume.policy() == "Delete" && !shadow.is_some_and(|shadow| shadow.allows_policy_delete(world, handle)) {
        world.violate(format!("{} gets the policy Delete, which upstream would not have given it", volume.name));
    }
    let state = world.store.now();
    let says_delete = |state: &State| state.get(Kind::Class, CLASS).is_some_and(|class| class.policy() == "Delete");
    let is_folder_used = |other: &&str| *other != handle && state.volumes_of(other).next().is_some();
    let ending = if volume.at("metadata.labels")[ORPHAN_LABEL].is_null() {
        if volume.policy() == "Retain" && world.store.ever_since(0, |it| waits(it, uid) && says_delete(it)) {
            Ending::PvRetainedByNewClass
        } else if waits(state, uid) {
            Ending::PvForWaitingClaim
        } else {
            Ending::PvForDeletedClaim
        }
    } else if volume.at("spec.csi.volumeAttributes")[SERVER].is_null() {
        Ending::BareOrphan
    } else if volume.name != volume_name(uid) {
        Ending::OrphanOfAnotherName
    } else if world.storage.sharing_with(handle).iter().any(is_folder_used) {
        Ending::OrphanInUsedFolder
    } else {
        Ending::Orphan
    };
    if volume.annotation(DELETABLE).is_some() && !world.store.ever_since(0, says_delete) {
        world.violate(format!("the orphan {} may expire, although no StorageClass has said Delete", volume.name));
    }
    world.reach(ending);
}

fn check_changed_pv(world: &mut World, old: &Object, new: &Object) {
    if old.policy() != "Delete" && new.policy() == "Delete" {
        if !allows_expiry(world, old) {
            world.violate(format!("{} gets the policy Delete, although it is no unused orphan", new.name));
        }
        world.reach(Ending::OrphanExpired);
    } else if old.annotation(DELETABLE).is_some() && new.annotation(DELETABLE).is_none() {
        world.reach(Ending::OrphanSpared);
    }
}

/// Whether `--delete-orphans-after` covers the PV, apart from its age.
fn allows_expiry(world: &World, orphan: &Object) -> bool {
    let is_untouched = |version: &Object| version.annotation(DELETABLE).is_some() && version.phase() != "Bound";
    let claim = orphan.text("spec.claimRef.name");
    let has_orphan = |state: &State| state.with_uid(Kind::Volume, &orphan.uid).is_some();
    let began = world.processes[&Provisioner].started_at;
    let ever = |holds: &dyn Fn(&State) -> bool| world.store.ever_since(began, |it| has_orphan(it) && holds(it));
    orphan.lineage().all(is_untouched)
        && ever(&|state| state.get(Kind::Claim, claim).is_none())
        && ever(&|state| state.volumes_of(orphan.handle()).count() == 1)
        && ever(&|state| state.all(Kind::Volume).filter(|it| it.text("spec.claimRef.name") == claim).count() == 1)
}

fn note_request(world: &mut World, request: &Request, code: Option<u16>) {
    match (request.kind, request.verb, code) {
        (Kind::Lease, _, None | Some(409 | 500)) => world.provisioner.journal_failures += 1,
        (Kind::Volume, Verb::Create, Some(200)) => {
            let handle = request.body["spec"]["csi"]["volumeHandle"].as_str().unwrap();
            world.provisioner.shadows.entry(claim_uid(handle).into()).or_default().wrote_pv();
        }
        (Kind::Volume, Verb::Get, Some(200 | 404)) => {
            let is_due =
                |state: &State| state.get(Kind::Volume, &request.name).is_some_and(|it| is_released_for_deletion(it));
            let cached = &world.store.log[world.processes[&Provisioner].seen[&Kind::Volume]].state;
            if is_due(cached) && !is_due(world.store.now()) {
                world.reach(Ending::DeleteCalledOff);
            }
        }
        _ => {}
    }
}

fn note_cleared_entries(world: &mut World, lease: &Object) {
    for entry in lease.previous.iter().flat_map(|old| books::entries_in(old)) {
        let state = world.store.now();
        let Some(shadow) = world.provisioner.shadows.get(&entry.claim_uid) else { continue };
        if !shadow.has_been_answered() || has_entry(state, &entry.handle) {
            continue;
        }
        if !shadow.may_be_open {
            world.reach(Ending::DroppedAfterFinalErrors);
        } else if shadow.returned.is_some() && state.volumes_of(&entry.handle).any(|it| !it.name.starts_with("pvc-")) {
            world.reach(Ending::LeftToAnotherPv);
        }
    }
}

fn note_report(world: &mut World, message: &str) {
    let warning = message.split_once("Volume pvc-").filter(|_| !message.contains("kept as the orphan"));
    if let Some((uid, _)) = warning.and_then(|(_, rest)| rest.split_once(' ')) {
        world.provisioner.warned.insert(volume_name(uid));
    }
    for (part, ending) in REPORTS {
        if message.contains(part) {
            world.reach(ending);
        }
    }
}

/// What is due even while a StorageClass or a Secret is missing.
pub fn due(world: &mut World) -> Option<String> {
    let state = world.store.now();
    let books = &world.provisioner;
    let entries = books::entries(state);
    if let Some(entry) =
        entries.iter().find(|entry| !waits(state, &entry.claim_uid) && !books.has_warned_of(&entry.handle))
    {
        return Some(format!("the entry of {} stays, with no warning", entry.handle));
    }
    for volume in state.all(Kind::Volume).filter(|volume| is_released_for_deletion(volume)) {
        // Like upstream, the provisioner leaves a PV alone that is being deleted and lacks its finalizer.
        let is_ours = !volume.is_deleting() || volume.has_finalizer(FINALIZER);
        if is_ours && state.volumes_of(volume.handle()).all(|other| is_released_for_deletion(other)) {
            return Some(format!("{} is released, and is never deleted", volume.name));
        }
    }
    let mut endings = Vec::new();
    for handle in books.accountable.keys() {
        if state.volumes_of(handle).next().is_some() {
            endings.push(Ending::EndsInPv);
        } else if books.has_warned_of(handle) {
            endings.push(Ending::EndsInWarning);
        } else if !entries.iter().any(|entry| entry.handle == *handle) {
            return Some(format!("{handle} is lost from sight"));
        }
    }
    world.verdict.endings.extend(endings);
    None
}

/// What is due once the StorageClass and the Secret exist.
pub fn due_once_repaired(world: &mut World) -> Option<String> {
    let state = world.store.now();
    for claim in state.all(Kind::Claim).filter(|claim| waits(state, &claim.uid)) {
        let name = volume_name(&claim.uid);
        // A person must decide about a PV that has the volume or its name, and about a retained volume that is too small.
        let is_in_the_way = |volume: &Object| volume.name == name || volume.handle().ends_with(&name);
        let is_too_small = world.storage.volumes.values().any(|volume| volume.name == name && volume.bytes < SIZE);
        if !is_too_small && !state.all(Kind::Volume).any(|volume| is_in_the_way(volume)) && !claim.is_deleting() {
            return Some(format!("the claim {} waits for ever", claim.name));
        }
    }
    due(world)
}

/// What is due once every claim has been deleted.
pub fn due_at_the_end(world: &mut World) -> Option<String> {
    let state = world.store.now();
    let is_held = |volume: &Object| volume.is_deleting() && !is_released_for_deletion(volume);
    match state.all(Kind::Volume).find(|volume| is_held(volume)) {
        Some(volume) => Some(format!("the deleted PV {} stays", volume.name)),
        None => due(world),
    }
}
