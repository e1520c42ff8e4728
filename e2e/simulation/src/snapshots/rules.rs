//! What no history may do to a snapshot. The rules read the API server and the storage, and no program's records.

use outrigger_common::snapshot::names::finalizer;
use outrigger_proto::csi::{CreateVolumeRequest, volume_content_source::Type};

use super::books::{
    self, contents, id_of, is_import, is_marked, is_member, is_ready, is_released, owner_uid, snapshot_with,
};
use crate::{
    api::{Kind, Object},
    driver::Call,
    endings::Ending,
    process::Program,
    storage,
    world::{Observation, World},
};

pub fn observe(world: &mut World, program: Program, observation: Observation) {
    let is_first_since_rest = world.snapshots.rested_at.is_some_and(|rest| rest + 1 == world.store.position());
    match observation {
        Observation::Wrote(object) if program == Program::SnapshotController && is_first_since_rest => {
            world.violate(format!("only a new controller writes {}, so nothing woke the old one", object.value));
        }
        Observation::Sent(Call::DeleteSnapshot(request)) => check_delete(world, &request.snapshot_id),
        Observation::Sent(Call::DeleteGroup(request)) => check_delete(world, &request.group_snapshot_id),
        Observation::Serving(Call::DeleteSnapshot(request), _) => check_not_restored(world, &request.snapshot_id),
        Observation::Serving(Call::DeleteGroup(request), _) => check_not_restored(world, &request.group_snapshot_id),
        Observation::Serving(Call::CreateSnapshot(request), fate) if fate.takes_effect() => {
            check_source(world, &request.name, &request.source_volume_id);
        }
        Observation::Serving(Call::CreateVolume(request), fate) if fate.takes_effect() => check_restore(world, request),
        Observation::Wrote(object) => check_write(world, object),
        Observation::Reported(message) => note_report(world, message),
        _ => {}
    }
}

fn check_delete(world: &mut World, id: &str) {
    let content = world.store.written().rfind(|object| id_of(object).as_deref() == Some(id)).cloned();
    let Some(content) = content else {
        return world.violate(format!("{id} is deleted, although it has no content of its own"));
    };
    let has_worked = |version: &Object| version.at("status.snapshotHandle").is_string() && !is_released(version);
    if content.policy() != "Delete" {
        world.violate(format!("{id} is deleted, and its content says Retain"));
    } else if !world.snapshots.deleted.contains(owner_uid(&content)) {
        world.violate(format!("{id} is deleted, and nobody has deleted its snapshot"));
    } else if is_import(&content) && !content.lineage().any(has_worked) {
        world.violate(format!("{id} is deleted, and its import has never worked"));
    }
    world.reach(match content.kind {
        Kind::GroupContent => Ending::GroupDeleted,
        _ if is_import(&content) => Ending::ImportDeleted,
        _ => Ending::SnapshotDeleted,
    });
}

fn check_not_restored(world: &mut World, id: &str) {
    if world.snapshots.restores.values().any(|restore| restore.id == id) {
        world.violate(format!("{id} is deleted while it is being restored"));
    }
}

/// The real provisioner must not find its source gone.
fn check_restore(world: &mut World, request: &CreateVolumeRequest) {
    let source = request.volume_content_source.as_ref().and_then(|source| source.r#type.as_ref());
    let Some(Type::Snapshot(source)) = source else { return };
    if !world.storage.snapshots.contains_key(storage::root(&source.snapshot_id)) {
        world.violate(format!("{} is to be filled from {}, which has been deleted", request.name, source.snapshot_id));
    }
    world.reach(Ending::VolumeRestored);
}

/// While a single snapshot is wanted, its claim must be held at the moment at which it is taken.
fn check_source(world: &mut World, id: &str, handle: &str) {
    let state = world.store.now();
    let owner = id.strip_prefix("snapshot-").unwrap();
    let is_wanted = snapshot_with(state, owner).is_some_and(|snapshot| !snapshot.is_deleting());
    if world.storage.snapshots.contains_key(id) || world.snapshots.forced.contains(owner) || !is_wanted {
        return;
    }
    let claim = state.volumes_of(handle).find_map(|volume| state.claim_of(volume));
    match claim.filter(|claim| claim.has_finalizer(finalizer::CLAIM)) {
        Some(claim) if claim.is_deleting() => world.reach(Ending::SourceOutlivedItsDeletion),
        Some(_) => {}
        None => world.violate(format!("{id} is taken, and the claim of {handle} is not held")),
    }
}

fn check_write(world: &mut World, object: &Object) {
    match (object.kind, &object.previous) {
        (Kind::Claim, Some(old)) if object.has_finalizer(finalizer::CLAIM) && !old.has_finalizer(finalizer::CLAIM) => {
            let is_single_snapshot_of_it = |snapshot: &Object| {
                snapshot.text("spec.source.persistentVolumeClaimName") == object.name
                    && snapshot.at("metadata.ownerReferences").is_null()
            };
            if !world.store.written().any(|other| is_single_snapshot_of_it(other)) {
                world.violate(format!("{} is held for a group, and upstream would never release it", object.name));
            }
        }
        (Kind::Content, Some(old)) if is_member(object) && owner_uid(object) != owner_uid(old) => {
            world.reach(Ending::MemberBoundAgain);
        }
        (Kind::Content | Kind::GroupContent, None) if !is_member(object) => {
            let snapshot = snapshot_with(world.store.now(), owner_uid(object));
            if snapshot.is_some_and(|snapshot| snapshot.at("status.creationTime").is_string()) {
                world.violate(format!("{} is made for a snapshot that has been cut", object.name));
            }
        }
        (Kind::Snapshot | Kind::Group, _) if world.snapshots.forced.contains(&object.uid) => {
            let is_lost = object.at("status.creationTime").is_string() && object.at("status.error").is_object();
            world.verdict.endings.extend(is_lost.then_some(Ending::CutSnapshotLostItsContent));
        }
        _ => {}
    }
}

fn note_report(world: &mut World, message: &str) {
    if message.contains("is let go") {
        let is_import = message.contains("has never worked");
        world.reach(if is_import { Ending::ImportNeverWorked } else { Ending::SidecarGaveUp });
        world.snapshots.warnings.push(message.into());
    } else if let Some((_, source)) = message.split_once("filled from ns/") {
        let is_member = source.starts_with("snapshot-");
        world.reach(if is_member { Ending::GroupWaitedForRestore } else { Ending::DeletionWaitedForRestore });
    }
}

/// No snapshot holds a deleted claim for ever.
pub fn held_claim(world: &mut World) -> Option<String> {
    let claim = world.store.now().all(Kind::Claim).find(|claim| claim.is_deleting())?;
    Some(format!("the deleted claim {} stays", claim.name))
}

/// What is due with every class and claim in place: each snapshot that is wanted is ready, and exists.
pub fn due_while_wanted(world: &mut World) -> Option<String> {
    let state = world.store.now();
    let forced = &world.snapshots.forced;
    for content in contents(state).filter(|content| is_marked(content)) {
        if snapshot_with(state, owner_uid(content)).is_some_and(|snapshot| !snapshot.is_deleting()) {
            return Some(format!("{} keeps the mark although its snapshot lives", content.name));
        }
    }
    for snapshot in state.all(Kind::Snapshot).chain(state.all(Kind::Group)) {
        // An import's content may be meant for another snapshot, and a member's group is checked by itself.
        let is_imported = snapshot.at("spec.source.volumeSnapshotContentName").is_string();
        let is_member = snapshot.at("metadata.ownerReferences").is_array();
        if snapshot.is_deleting() || forced.contains(&snapshot.uid) || is_imported || is_member {
            continue;
        }
        let prefix = if snapshot.kind == Kind::Group { "groupsnapshot" } else { "snapshot" };
        if !is_ready(snapshot) || !world.storage.snapshots.contains_key(&format!("{prefix}-{}", snapshot.uid)) {
            return Some(format!("{} is not ready, or not in the storage: {}", snapshot.name, snapshot.value));
        }
    }
    None
}

/// What is due once every snapshot and claim has been deleted.
pub fn due_at_the_end(world: &mut World) -> Option<String> {
    let state = world.store.now();
    let books = &world.snapshots;
    let is_stuck = |content: &Object| {
        let is_kept = content.policy() == "Retain" || books.policy_changed.contains(&content.uid);
        // A member that is forced away while its group goes leaves its content, which keeps nothing in the storage.
        let is_left_over = is_member(content) && books.forced.contains(owner_uid(content));
        !is_left_over && (content.is_deleting() || !is_kept && !owner_uid(content).is_empty())
    };
    let deleted = state.all(Kind::Snapshot).chain(state.all(Kind::Group)).chain(state.all(Kind::Claim));
    if let Some(object) = deleted.chain(contents(state).filter(|content| is_stuck(content))).next() {
        return Some(format!("{} is stuck: {}", object.name, object.value));
    }
    let mut excused = books::given_up(world);
    excused
        .extend(books::gone_contents(world).filter(|(_, it)| books.forced.contains(owner_uid(it))).map(|(id, _)| id));
    let mut is_any_retained = false;
    for id in world.storage.snapshots.keys() {
        if books::is_named(state, id) {
            is_any_retained = true;
        } else if !excused.contains(id) && !books.warnings.iter().any(|warning| warning.contains(&format!("{id:?}"))) {
            return Some(format!("{id} is lost from sight"));
        }
    }
    world.verdict.endings.extend(is_any_retained.then_some(Ending::SnapshotRetained));
    None
}
