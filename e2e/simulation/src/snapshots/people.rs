//! What users, administrators and some provisioner do to snapshots and their claims.

use std::time::Duration;

use outrigger_common::snapshot::names::{DEFAULT_CLASS, DEFAULT_GROUP_CLASS};
use serde_json::json;

use super::{
    books::{self, OLD_SNAPSHOT, Restore, is_import, is_marked, is_ready, is_released, owner_uid, snapshot_with},
    rules,
};
use crate::{
    api::{Kind, NAMESPACE, Object},
    driver::Fate,
    history::{Calm, Theme},
    kubernetes,
    objects::{self, DRIVER},
    process::Program,
    script::Move::{self, Do, Reconcile, Wait},
    storage::{self, Snapshot},
    world::World,
};

const RESTORE_FINALIZER: &str = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";
const CONTENTS: &[Kind] = &[Kind::Content, Kind::GroupContent];

const READY: Move = Wait(4, Fate::Succeeds);

pub static THEME: Theme = Theme {
    name: "snapshots",
    prepare,
    openings: &[
        &[Do(import)],
        &[Do(import), READY],
        &[Do(import), Wait(1, Fate::Fails), Do(delete_snapshots), Wait(1, Fate::Fails)],
        &[Do(request_snapshot)],
        &[Do(request_snapshot), READY],
        &[Do(request_snapshot), READY, Do(force_content_away)],
        &[Do(request_snapshot), Reconcile(Fate::NeverArrives), Do(delete_every_claim)],
        &[Do(request_snapshot), Reconcile(Fate::LosesReply), Do(delete_snapshots), Wait(20, Fate::Fails)],
        &[Do(request_group)],
        &[Do(request_group), READY, Do(force_member_away)],
        &[Do(request_group), READY, Do(restore_at_once), Do(delete_snapshots)],
    ],
    deeds: &[
        (request_snapshot, 0..4),
        (request_group, -1..3),
        (import, -2..3),
        (create_classes_and_claims, 0..2),
        (|world| delete_some(world, &[Kind::Snapshot, Kind::Group]), 1..3),
        (|world| delete_some(world, &[Kind::Group]), -1..2),
        (|world| delete_some(world, &[Kind::SnapshotClass, Kind::GroupClass]), -3..2),
        (delete_claim, -2..3),
        (delete_content, -2..2),
        (force_content_away, -3..2),
        (change_policy, -2..3),
        (force_member_away, -2..3),
        (point_at_new_snapshot, -2..3),
        (|world| drop(request_restore(world)), -2..2),
        (restore_at_once, -1..3),
        (begin_some_restore, 0..2),
        (finish_restores, -1..2),
    ],
    controllers: &[kubernetes::collect_garbage],
    length: 10..80,
    calms: &[
        Calm::new(finish_restores, |_| None),
        // A claim that is being deleted goes in the first of these, and is made again in the second.
        Calm::new(create_classes_and_claims, rules::held_claim),
        // After a slow list, the next sync waits for four times as long.
        Calm::new(create_classes_and_claims, rules::due_while_wanted).lasting(Duration::from_secs(30)),
        Calm::new(replace_controller, rules::due_while_wanted),
        Calm::new(delete_everything, rules::due_at_the_end),
    ],
};

fn prepare(world: &mut World) {
    world.snapshots.provisioner_protects = world.chance(50);
    world.storage.snapshots.insert(OLD_SNAPSHOT.into(), Snapshot { volumes: vec!["old".into()], upload_left: 0 });
    deploy(world);
    create_classes_and_claims(world);
}

pub fn deploy(world: &mut World) {
    world.storage.lists_snapshots = world.chance(50);
    world.deploy(Program::Snapshotter, &[]);
    // Only a failed request needs a timer. All else must be woken by its cause, or the history fails.
    world.snapshots.never_retries = world.faults.requests == 0;
    let never_retries = ["--retry-interval-start=1h", "--retry-interval-max=1h"];
    world.deploy(Program::SnapshotController, if world.snapshots.never_retries { &never_retries } else { &[] });
}

/// A controller that waits for no timer has done all that it was woken for, so a new one must find nothing to do.
fn replace_controller(world: &mut World) {
    if world.snapshots.never_retries {
        world.snapshots.rested_at = Some(world.store.position());
        world.crash(Program::SnapshotController);
    }
}

/// Creates those that do not exist.
pub fn create_classes(world: &mut World) {
    for (kind, default) in [(Kind::SnapshotClass, DEFAULT_CLASS), (Kind::GroupClass, DEFAULT_GROUP_CLASS)] {
        let annotations = json!({default: "true"});
        let deleted = json!({"metadata": {"annotations": annotations}, "driver": DRIVER, "deletionPolicy": "Delete"});
        world.store.create(kind, "deleted", deleted);
        world.store.create(kind, "kept", json!({"driver": DRIVER, "deletionPolicy": "Retain"}));
    }
}

/// The first two claims make up the group.
fn create_classes_and_claims(world: &mut World) {
    create_classes(world);
    for name in ["a", "b", "c"] {
        objects::create_bound_claim(
            world,
            name,
            &json!({"metadata": {"labels": {"in-group": (name != "c").to_string()}}}),
        );
    }
}

fn some_class(world: &mut World) -> Option<&'static str> {
    world.pick(&[Some("deleted"), Some("kept"), None])
}

fn some_name(world: &mut World) -> &'static str {
    world.pick(&["s1", "s2"])
}

pub fn request_snapshot(world: &mut World) {
    let name = some_name(world);
    let source = json!({"persistentVolumeClaimName": world.pick(&["a", "b"])});
    let snapshot = json!({"spec": {"source": source, "volumeSnapshotClassName": some_class(world)}});
    world.store.create(Kind::Snapshot, name, snapshot);
}

pub fn request_group(world: &mut World) {
    let source = json!({"selector": {"matchLabels": {"in-group": "true"}}});
    let group = json!({"spec": {"source": source, "volumeGroupSnapshotClassName": some_class(world)}});
    world.store.create(Kind::Group, "group", group);
}

/// Imports a snapshot whose content has been given up.
fn import(world: &mut World) {
    let mut kept = books::given_up(world);
    kept.retain(|id| id.starts_with("snapshot-") && world.storage.snapshots.contains_key(id));
    kept.retain(|id| !books::is_named(world.store.now(), id));
    let Some(id) = world.random.choice(kept) else { return };
    let name = some_name(world);
    let spec = json!({
        "driver": DRIVER,
        "deletionPolicy": "Delete",
        "source": {"snapshotHandle": id},
        "volumeSnapshotRef": {"namespace": NAMESPACE, "name": name},
    });
    world.store.create(Kind::Content, &id, json!({"spec": spec}));
    world.store.create(Kind::Snapshot, name, json!({"spec": {"source": {"volumeSnapshotContentName": id}}}));
}

pub fn delete(world: &mut World, object: &Object) {
    world.snapshots.deleted.insert(object.uid.clone());
    world.store.delete(object.kind, &object.name);
}

fn delete_some(world: &mut World, kinds: &[Kind]) {
    if let Some(object) = world.some(kinds) {
        delete(world, &object);
    }
}

fn delete_snapshots(world: &mut World) {
    for kind in [Kind::Snapshot, Kind::Group] {
        world.store.all(kind).iter().for_each(|snapshot| delete(world, snapshot));
    }
}

fn delete_every_claim(world: &mut World) {
    world.store.all(Kind::Claim).iter().for_each(|claim| delete(world, claim));
}

fn delete_everything(world: &mut World) {
    delete_snapshots(world);
    delete_every_claim(world);
}

/// Without the provisioner's finalizer, only its pending claim protects the source of a restore.
fn delete_claim(world: &mut World) {
    let Some(claim) = world.some(&[Kind::Claim]) else { return };
    if world.snapshots.provisioner_protects || !world.snapshots.restores.contains_key(&claim.name) {
        delete(world, &claim);
    }
}

/// Deleting a marked content is an order to delete its snapshot now, so nobody gives it during a restore.
fn delete_content(world: &mut World) {
    let Some(content) = world.some(CONTENTS).filter(|_| world.snapshots.restores.is_empty()) else { return };
    if !is_marked(&content) || snapshot_with(world.store.now(), owner_uid(&content)).is_none() {
        delete(world, &content);
    }
}

fn force_content_away(world: &mut World) {
    let Some(content) = world.some(CONTENTS) else { return };
    world.snapshots.forced.insert(owner_uid(&content).into());
    world.store.force_away(content.kind, &content.name);
}

/// Nobody does this during a restore, which the member's finalizers protect.
fn force_member_away(world: &mut World) {
    let Some(snapshot) = world.some(&[Kind::Snapshot]) else { return };
    if snapshot.at("metadata.ownerReferences").is_array() && world.snapshots.restores.is_empty() {
        world.snapshots.forced.insert(snapshot.uid.clone());
        world.snapshots.deleted.insert(snapshot.uid.clone());
        world.store.force_away(Kind::Snapshot, &snapshot.name);
    }
}

/// Gives a retained import to a new VolumeSnapshot, with its UID.
fn point_at_new_snapshot(world: &mut World) {
    let Some(content) = world.some(&[Kind::Content]).filter(|it| is_import(it) && it.policy() == "Retain") else {
        return;
    };
    if content.is_deleting() || snapshot_with(world.store.now(), owner_uid(&content)).is_some() {
        return;
    }
    let name = some_name(world);
    let snapshot = json!({"spec": {"source": {"volumeSnapshotContentName": content.name}}});
    let Some(snapshot) = world.store.create(Kind::Snapshot, name, snapshot) else { return };
    let patch = json!({"spec": {"volumeSnapshotRef": {"name": name, "uid": snapshot.uid}}});
    world.store.merge(Kind::Content, &content.name, &patch);
}

/// Once a content is released, a change of its policy can come too late.
fn change_policy(world: &mut World) {
    let Some(content) = world.some(CONTENTS).filter(|content| !is_released(content)) else { return };
    world.snapshots.policy_changed.insert(content.uid.clone());
    let policy = if content.policy() == "Delete" { "Retain" } else { "Delete" };
    world.store.merge(content.kind, &content.name, &json!({"spec": {"deletionPolicy": policy}}));
}

/// Makes a claim that is to be filled from a snapshot, and gives its name.
pub fn request_restore(world: &mut World) -> Option<String> {
    let snapshot = world.some(&[Kind::Snapshot])?;
    let mut claim = objects::claim();
    claim["spec"]["dataSource"] =
        json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": snapshot.name});
    let name = format!("restored-{}", world.store.position());
    world.store.create(Kind::Claim, &name, claim);
    Some(name)
}

/// The provisioner may be quicker than the controller's watch on claims.
fn restore_at_once(world: &mut World) {
    if let Some(claim) = request_restore(world).and_then(|name| world.store.get(Kind::Claim, &name)) {
        begin_restore(world, &claim);
    }
}

fn begin_some_restore(world: &mut World) {
    if let Some(claim) = world.some(&[Kind::Claim]) {
        begin_restore(world, &claim);
    }
}

/// Makes the provisioner's checks, and has the driver begin.
fn begin_restore(world: &mut World, claim: &Object) {
    let snapshot = world.store.get(Kind::Snapshot, claim.text("spec.dataSource.name"));
    let Some(snapshot) = snapshot.filter(|snapshot| is_ready(snapshot)) else { return };
    let content = world.store.get(Kind::Content, snapshot.text("status.boundVolumeSnapshotContentName"));
    let Some(content) = content.filter(|content| owner_uid(content) == snapshot.uid) else { return };
    let is_too_late = snapshot.is_deleting() && !snapshot.has_finalizer(RESTORE_FINALIZER);
    if claim.phase() != "Pending" || is_too_late || world.snapshots.restores.contains_key(&claim.name) {
        return;
    }
    if world.snapshots.provisioner_protects {
        world.store.set_finalizer(Kind::Snapshot, &snapshot.name, RESTORE_FINALIZER, true);
    }
    world.tell(|| format!("the driver begins to fill {}", claim.name));
    let id = storage::root(content.text("status.snapshotHandle")).into();
    world.snapshots.restores.insert(claim.name.clone(), Restore { snapshot: snapshot.name.clone(), id });
}

fn finish_restores(world: &mut World) {
    for (claim, Restore { snapshot, .. }) in std::mem::take(&mut world.snapshots.restores) {
        world.store.merge(Kind::Claim, &claim, &json!({"status": {"phase": "Bound"}}));
        world.store.set_finalizer(Kind::Snapshot, &snapshot, RESTORE_FINALIZER, false);
    }
}
