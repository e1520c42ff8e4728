//! What users, administrators and the provisioner do meanwhile.

use outrigger_common::{
    cluster::Key,
    snapshot::names::{DEFAULT_CLASS, DEFAULT_GROUP_CLASS},
};
use serde_json::{Value, json};
use snapshot_controller::{
    family::Family,
    records::Record,
    resource::{Resource, Target},
};

use crate::{
    api::{CONTENTS, GROUP_CONTENTS, GROUPS, SNAPSHOTS, finalizers, is_deleting, is_ready, owner_uid, text, uid},
    driver::root,
    rules,
    world::{DRIVER, NAMESPACE, Restore, World},
};

const RESTORE_FINALIZER: &str = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";
/// Each claim's volume has the claim's name as its handle. The first two make up the group.
const CLAIMS: [&str; 3] = ["a", "b", "c"];

/// Something that is done to an object that exists.
type Action = fn(&mut World, &Target, &Value);

pub fn in_namespace(resource: Resource, name: &str) -> Target {
    resource.object(&Key::new(NAMESPACE, name))
}

/// Creates the classes and the claims that do not exist.
pub fn create_classes_and_claims(world: &mut World) {
    for family in [Family::Single, Family::Group] {
        for (name, policy) in [("deleted", "Delete"), ("kept", "Retain")] {
            let is_default = (name == "deleted").to_string();
            let annotations = json!({DEFAULT_CLASS: is_default, DEFAULT_GROUP_CLASS: is_default});
            let class = json!({"metadata": {"annotations": annotations}, "driver": DRIVER, "deletionPolicy": policy});
            world.api.create(&Resource::Class(family).object(&name.into()), class);
        }
    }
    for name in CLAIMS {
        let spec = json!({"claimRef": {"namespace": NAMESPACE, "name": name}, "csi": {"driver": DRIVER, "volumeHandle": name}});
        world.api.create(&Resource::Volume.object(&name.into()), json!({"spec": spec}));
        let labels = json!({"in-group": (name != "c").to_string()});
        let (target, claim) = (in_namespace(Resource::Claim, name), json!({"spec": {"volumeName": name}}));
        if world.api.create(&target, claim).is_some() {
            world.api.edit(&target, &json!({"metadata": {"labels": labels}, "status": {"phase": "Bound"}}));
        }
    }
}

pub fn act(world: &mut World) {
    let (action, resources): (Action, &[Resource]) = match world.random.u8(..100) {
        0..20 => return request_snapshot(world),
        20..26 => return request_group(world),
        26..31 => return import(world),
        31..36 => return create_classes_and_claims(world),
        36..49 => (delete, &[SNAPSHOTS, GROUPS]),
        49..52 => (delete, &[GROUPS]),
        52..57 => (delete_claim, &[Resource::Claim]),
        57..59 => (delete, &[Resource::Class(Family::Single), Resource::Class(Family::Group)]),
        59..63 => (delete_content, &[CONTENTS, GROUP_CONTENTS]),
        63..65 => (force_content_away, &[CONTENTS, GROUP_CONTENTS]),
        65..71 => (change_policy, &[CONTENTS, GROUP_CONTENTS]),
        71..73 => (force_member_away, &[SNAPSHOTS]),
        73..75 => (point_at_new_snapshot, &[CONTENTS]),
        75..77 => (annotate, &[SNAPSHOTS, GROUPS, CONTENTS, Resource::Claim]),
        77..87 => (request_restore, &[SNAPSHOTS]),
        87..96 => (begin_restore, &[Resource::Claim]),
        _ => return finish_restores(world),
    };
    let candidates: Vec<_> = resources.iter().flat_map(|resource| world.api.all(*resource)).collect();
    if let Some((target, object)) = world.random.choice(candidates) {
        let (target, object) = (target.clone(), object.clone());
        action(world, &target, &object);
    }
}

fn some_class(world: &mut World) -> Option<&'static str> {
    world.random.choice([Some("deleted"), Some("kept"), None]).unwrap()
}

fn some_snapshot(world: &mut World) -> Target {
    in_namespace(SNAPSHOTS, &format!("s{}", world.random.u8(..3)))
}

fn request_snapshot(world: &mut World) {
    let (target, claim) = (some_snapshot(world), world.random.choice(CLAIMS));
    let spec = json!({"source": {"persistentVolumeClaimName": claim}, "volumeSnapshotClassName": some_class(world)});
    world.api.create(&target, json!({"spec": spec}));
}

fn request_group(world: &mut World) {
    let source = json!({"selector": {"matchLabels": {"in-group": "true"}}});
    let spec = json!({"source": source, "volumeGroupSnapshotClassName": some_class(world)});
    world.api.create(&in_namespace(GROUPS, "group"), json!({"spec": spec}));
}

/// Imports a snapshot whose content has been given up.
fn import(world: &mut World) {
    let kept =
        rules::given_up(world).into_iter().filter(|id| id.starts_with("Single") && world.storage.contains_key(id));
    let kept: Vec<_> = kept.filter(|id| !rules::is_named(world, id)).collect();
    let (Some(id), target) = (world.random.choice(kept), some_snapshot(world)) else { return };
    let spec = json!({
        "driver": DRIVER,
        "deletionPolicy": "Delete",
        "source": {"snapshotHandle": id},
        "volumeSnapshotRef": {"namespace": NAMESPACE, "name": target.key.name()},
    });
    world.api.create(&CONTENTS.object(&id.as_str().into()), json!({"spec": spec}));
    world.api.create(&target, json!({"spec": {"source": {"volumeSnapshotContentName": id}}}));
}

pub fn delete(world: &mut World, target: &Target, object: &Value) {
    world.deleted.insert(uid(object).into());
    world.api.delete(target);
}

/// Without the provisioner's finalizer, only its pending claim protects the source of a restore.
fn delete_claim(world: &mut World, target: &Target, claim: &Value) {
    if world.provisioner_protects || !world.restores.contains_key(target) {
        delete(world, target, claim);
    }
}

fn is_marked(target: &Target, content: &Value) -> bool {
    Record::decode(target.resource, content).unwrap().content().unwrap().is_marked
}

/// Deleting a marked content is an order to delete its snapshot now, so nobody gives it during a restore.
fn delete_content(world: &mut World, target: &Target, content: &Value) {
    if world.restores.is_empty()
        && (!is_marked(target, content) || world.api.snapshot_with(owner_uid(content)).is_none())
    {
        delete(world, target, content);
    }
}

fn force_content_away(world: &mut World, target: &Target, content: &Value) {
    world.forced.insert(owner_uid(content).into());
    world.api.edit(target, &json!({"metadata": {"finalizers": null}}));
    world.api.delete(target);
}

/// Nobody does this during a restore, which the member's finalizers protect.
fn force_member_away(world: &mut World, target: &Target, snapshot: &Value) {
    if snapshot["metadata"]["ownerReferences"].is_array() && world.restores.is_empty() {
        world.forced.insert(uid(snapshot).into());
        world.api.edit(target, &json!({"metadata": {"finalizers": null}}));
        delete(world, target, snapshot);
    }
}

/// Gives a retained import to a new VolumeSnapshot, with its UID.
fn point_at_new_snapshot(world: &mut World, target: &Target, content: &Value) {
    let is_retained_import =
        content["spec"]["source"]["snapshotHandle"].is_string() && content["spec"]["deletionPolicy"] == "Retain";
    if !is_retained_import || is_deleting(content) || world.api.snapshot_with(owner_uid(content)).is_some() {
        return;
    }
    let snapshot = some_snapshot(world);
    let spec = json!({"source": {"volumeSnapshotContentName": target.key.name()}});
    let Some(created) = world.api.create(&snapshot, json!({"spec": spec})) else { return };
    world
        .api
        .edit(target, &json!({"spec": {"volumeSnapshotRef": {"name": snapshot.key.name(), "uid": uid(&created)}}}));
}

/// Once a content is released, a change of its policy can come too late.
fn change_policy(world: &mut World, target: &Target, content: &Value) {
    if !(is_deleting(content) && is_marked(target, content)) {
        world.policy_changed.insert(uid(content).into());
        let policy = if content["spec"]["deletionPolicy"] == "Delete" { "Retain" } else { "Delete" };
        world.api.edit(target, &json!({"spec": {"deletionPolicy": policy}}));
    }
}

/// A backup tool's write, which makes conflicts.
fn annotate(world: &mut World, target: &Target, _: &Value) {
    world.api.edit(target, &json!({"metadata": {"annotations": {"backup": world.api.log.len().to_string()}}}));
}

/// The provisioner may be quicker than the controller's watch on claims.
fn request_restore(world: &mut World, snapshot: &Target, _: &Value) {
    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": snapshot.key.name()});
    let target = in_namespace(Resource::Claim, &format!("restored-{}", world.api.log.len()));
    let claim = world.api.create(&target, json!({"spec": {"dataSource": source}, "status": {"phase": "Pending"}}));
    if world.random.bool() {
        begin_restore(world, &target, &claim.unwrap());
    }
}

/// Makes the provisioner's checks, and has the driver begin.
fn begin_restore(world: &mut World, target: &Target, claim: &Value) {
    let source = in_namespace(SNAPSHOTS, text(&claim["spec"]["dataSource"]["name"]));
    let Some(snapshot) = world.api.objects.get(&source).filter(|it| is_ready(it)).cloned() else { return };
    let mut names = finalizers(&snapshot);
    let is_protected = names.contains(&RESTORE_FINALIZER);
    let content = CONTENTS.object(&text(&snapshot["status"]["boundVolumeSnapshotContentName"]).into());
    let content = world.api.objects.get(&content).filter(|content| owner_uid(content) == uid(&snapshot));
    let Some(id) = content.map(|content| root(text(&content["status"]["snapshotHandle"])).to_owned()) else { return };
    if claim["status"]["phase"] != "Pending"
        || is_deleting(&snapshot) && !is_protected
        || world.restores.contains_key(target)
    {
        return;
    }
    if world.provisioner_protects && !is_protected {
        names.push(RESTORE_FINALIZER);
        world.api.edit(&source, &json!({"metadata": {"finalizers": names}}));
    }
    world.restores.insert(target.clone(), Restore { snapshot: source, id });
}

pub fn finish_restores(world: &mut World) {
    for (claim, Restore { snapshot, .. }) in std::mem::take(&mut world.restores) {
        world.api.edit(&claim, &json!({"status": {"phase": "Bound"}}));
        let Some(object) = world.api.objects.get(&snapshot).cloned() else { continue };
        let others: Vec<_> = finalizers(&object).into_iter().filter(|name| *name != RESTORE_FINALIZER).collect();
        world.api.edit(&snapshot, &json!({"metadata": {"finalizers": others}}));
    }
}
