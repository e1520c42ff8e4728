//! What no history may do. The rules read the API server and the storage, and none of the programs' records.

use std::collections::BTreeSet;

use outrigger_common::snapshot::names::{CONTENT, GROUP_CONTENT, GROUP_HANDLE, finalizer};
use serde_json::Value;
use snapshot_controller::{
    plan::{Request, Write},
    resource::{Resource, Target},
};

use crate::{
    api::{CONTENTS, GROUP_CONTENTS, GROUPS, SNAPSHOTS, finalizers, is_deleting, is_ready, owner_uid, text, uid},
    world::{NAMESPACE, OLD_SNAPSHOT, Reached, World},
};

/// The driver is about to delete the snapshot or group snapshot `id`, for `content`.
pub fn check_delete(world: &mut World, content: &Target, id: &str) {
    if id.contains('/') {
        return world.violate(format!("{id} is deleted without its group"));
    }
    if world.restores.values().any(|restore| restore.id == id) {
        return world.violate(format!("{id} is deleted while it is being restored"));
    }
    let Some(last) = world.api.log.iter().rfind(|change| change.target == *content) else { return };
    let (object, is_imported) = (&last.object, last.object["spec"]["source"]["snapshotHandle"].is_string());
    if object["spec"]["deletionPolicy"] != "Delete" {
        return world.violate(format!("{id} is deleted, and its content says Retain"));
    }
    if !world.deleted.contains(owner_uid(object)) {
        return world.violate(format!("{id} is deleted, and nobody has deleted its snapshot"));
    }
    let mut states = world.api.log.iter().map(|change| &change.object).filter(|it| uid(it) == uid(object));
    if is_imported && !states.any(|it| it["status"]["snapshotHandle"].is_string() && !is_released(it)) {
        return world.violate(format!("{id} is deleted, and its import has never worked"));
    }
    world.reached.insert(match content.resource {
        GROUP_CONTENTS => Reached::GroupDeleted,
        _ if is_imported => Reached::ImportDeleted,
        _ => Reached::SnapshotDeleted,
    });
}

/// The driver is about to take the snapshot `id`. While a single one is wanted, its claim must be held.
pub fn check_sources(world: &mut World, id: &str, volumes: &[String]) {
    let (family, owner) = id.split_once('-').unwrap();
    if family == "Group" || world.forced.contains(owner) || world.api.snapshot_with(owner).is_none_or(is_deleting) {
        return;
    }
    for volume in volumes {
        match world.api.objects.get(&Resource::Claim.object(&format!("{NAMESPACE}/{volume}").as_str().into())) {
            Some(claim) if finalizers(claim).contains(&finalizer::CLAIM) => {
                if is_deleting(claim) {
                    world.reached.insert(Reached::SourceOutlivedItsDeletion);
                }
            }
            _ => world.violate(format!("{id} is taken, and the claim {volume} is not held")),
        }
    }
}

/// The controller is about to send `write`.
pub fn check_write(world: &mut World, Write { target, request, events, .. }: &Write) {
    if events.iter().any(|event| event.reason == "SnapshotContentMissing") && !world.forced.is_empty() {
        world.reached.insert(Reached::CutSnapshotLostItsContent);
    }
    match (request, target.resource) {
        (Request::Update(claim), Resource::Claim) if finalizers(claim).contains(&finalizer::CLAIM) => {
            let source = |object: &Value| object["spec"]["source"]["persistentVolumeClaimName"] == target.key.name();
            let is_single = |object: &Value| object["metadata"]["ownerReferences"].is_null();
            if !world.api.log.iter().any(|change| source(&change.object) && is_single(&change.object)) {
                world.violate(format!("{} is held for a group, and upstream would never release it", target.key));
            }
        }
        (Request::Patch(patch), CONTENTS) if patch["spec"]["volumeSnapshotRef"]["uid"].is_string() => {
            if world.api.objects.get(target).is_some_and(is_member) {
                world.reached.insert(Reached::MemberBoundAgain);
            }
        }
        _ => {}
    }
    let (Request::Create(content), Resource::Content(_)) = (request, target.resource) else { return };
    let was_cut =
        world.api.snapshot_with(owner_uid(content)).is_some_and(|it| it["status"]["creationTime"].is_string());
    if was_cut && !is_member(content) && !world.api.objects.contains_key(target) {
        world.violate(format!("{} is made for a snapshot that has been cut", target.key));
    }
}

fn is_released(content: &Value) -> bool {
    is_deleting(content) && is_marked(content)
}

fn is_marked(content: &Value) -> bool {
    [CONTENT, GROUP_CONTENT].iter().any(|names| content["metadata"]["annotations"][names.being_deleted].is_string())
}

fn is_member(content: &Value) -> bool {
    content["metadata"]["annotations"][GROUP_HANDLE].is_string()
}

/// The ID that a content has, or would get.
fn id_of(target: &Target, content: &Value) -> Option<String> {
    match (target.resource, content["spec"]["source"]["snapshotHandle"].as_str()) {
        (Resource::Content(family), imported) if !is_member(content) => {
            Some(imported.map_or_else(|| format!("{family:?}-{}", owner_uid(content)), String::from))
        }
        _ => None,
    }
}

pub fn is_named(world: &World, id: &str) -> bool {
    world.api.objects.iter().any(|(target, object)| id_of(target, object).as_deref() == Some(id))
}

/// The IDs that never had a content, or whose last one has gone under `Retain` or unbound.
pub fn given_up(world: &World) -> BTreeSet<String> {
    let mut ids = BTreeSet::from([OLD_SNAPSHOT.to_owned()]);
    for change in world.api.log.iter().filter(|change| change.is_gone) {
        let Some(id) = id_of(&change.target, &change.object) else { continue };
        let (content, owner) = (&change.object, owner_uid(&change.object));
        if content["spec"]["deletionPolicy"] == "Retain" && !world.forced.contains(owner) || owner.is_empty() {
            ids.insert(id);
        } else {
            ids.remove(&id);
        }
    }
    ids
}

/// The cluster has settled with every class and claim in place. Each snapshot that is wanted must be ready, and exist.
pub fn check_wanted(world: &mut World) {
    let mut violations = Vec::new();
    for (target, content) in world.api.all(CONTENTS).chain(world.api.all(GROUP_CONTENTS)) {
        if is_marked(content) && world.api.snapshot_with(owner_uid(content)).is_some_and(|it| !is_deleting(it)) {
            violations.push(format!("{} keeps the mark although its snapshot lives", target.key));
        }
    }
    for (target, snapshot) in world.api.all(SNAPSHOTS).chain(world.api.all(GROUPS)) {
        let is_imported = snapshot["spec"]["source"]["volumeSnapshotContentName"].is_string();
        let group = text(&snapshot["metadata"]["ownerReferences"][0]["uid"]);
        let has_lost_its_content = world.forced.contains(uid(snapshot)) || world.forced.contains(group);
        // An import's content may be meant for another snapshot, and a member's group is checked by itself.
        if is_deleting(snapshot) || has_lost_its_content || is_imported || !group.is_empty() {
            continue;
        }
        let Resource::Snapshot(family) = target.resource else { continue };
        if !is_ready(snapshot) || !world.storage.contains_key(&format!("{family:?}-{}", uid(snapshot))) {
            violations.push(format!("{} is not ready, or not in the storage: {snapshot}", target.key));
        }
    }
    violations.into_iter().for_each(|violation| world.violate(violation));
}

/// Every snapshot and claim has been deleted, and the cluster has settled.
pub fn check_the_end(world: &mut World) {
    let mut violations = Vec::new();
    for (target, object) in &world.api.objects {
        let is_stuck = match target.resource {
            SNAPSHOTS | GROUPS | Resource::Claim => true,
            CONTENTS | GROUP_CONTENTS => {
                let is_kept =
                    object["spec"]["deletionPolicy"] == "Retain" || world.policy_changed.contains(uid(object));
                // A member that is forced away while its group goes leaves its content, which keeps nothing in the storage.
                let is_left_over = is_member(object) && world.forced.contains(owner_uid(object));
                !is_left_over && (is_deleting(object) || !is_kept && !owner_uid(object).is_empty())
            }
            _ => false,
        };
        violations.extend(is_stuck.then(|| format!("{} is stuck: {object}", target.key)));
    }
    let given_up = given_up(world);
    let forced: BTreeSet<_> = (world.api.log.iter())
        .filter(|change| change.is_gone && world.forced.contains(owner_uid(&change.object)))
        .filter_map(|change| id_of(&change.target, &change.object))
        .collect();
    for id in world.storage.keys() {
        let is_warned_of = world.warnings.iter().any(|warning| warning.contains(&format!("{id:?}")));
        if is_named(world, id) {
            world.reached.insert(Reached::SnapshotRetained);
        } else if !given_up.contains(id) && !forced.contains(id) && !is_warned_of {
            violations.push(format!("{id} is lost from sight"));
        }
    }
    violations.into_iter().for_each(|violation| world.violate(violation));
}
