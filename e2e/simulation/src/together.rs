//! All five controllers at once, on the same claims and PVs. People do only what is usual, and every rule holds.

use serde_json::json;

use crate::{
    api::Kind,
    attacher,
    driver::Fate,
    history::{Calm, Theme},
    kubernetes::{self, CLAIM_PROTECTION},
    objects::{self, CLASS, NODE},
    process::Program,
    provisioner, resizer,
    script::Move::{Do, Wait},
    snapshots,
    world::World,
};

const CLAIMS: [&str; 2] = ["a", "b"];

pub static THEME: Theme = Theme {
    name: "together",
    prepare,
    openings: &[&[], &[Wait(1, Fate::Succeeds)], &[Do(snapshots::request_snapshot), Wait(4, Fate::Succeeds)]],
    deeds: &[
        (create_claims, 0..2),
        (start_or_stop_pod, 0..3),
        (resizer::request_more, -1..3),
        (resizer::name_class, -1..2),
        (snapshots::request_snapshot, 0..3),
        (snapshots::request_group, -2..2),
        (|world| drop(snapshots::request_restore(world)), -1..2),
        (|world| delete_some(world, &[Kind::Claim]), 0..2),
        (|world| delete_some(world, &[Kind::Snapshot, Kind::Group]), 0..2),
    ],
    controllers: &[
        kubernetes::bind_and_release,
        kubernetes::lift_protection,
        kubernetes::attach_and_detach,
        kubernetes::expand_file_systems,
        kubernetes::collect_garbage,
    ],
    length: 30..120,
    calms: &[
        Calm::new(stop_pods_of_deleted_claims, deleted_claim),
        Calm::new(create_claims, due_while_wanted),
        Calm::new(stop_pods, due_without_pods),
        Calm::new(delete_everything, due_at_the_end),
    ],
};

fn prepare(world: &mut World) {
    world.storage.has_file_systems = world.chance(50);
    world.deploy(Program::Provisioner, &["--extra-create-metadata"]);
    world.deploy(Program::Attacher, &[]);
    world.deploy(Program::Resizer, &[]);
    snapshots::deploy(world);
    world.store.create(Kind::Class, CLASS, objects::class("Delete", "x"));
    world.store.create(Kind::CsiNode, NODE, objects::csi_node("i-1"));
    resizer::create_classes(world);
    snapshots::create_classes(world);
    create_claims(world);
}

fn create_claims(world: &mut World) {
    for name in CLAIMS {
        let mut claim = objects::claim();
        claim["metadata"]["finalizers"] = json!([CLAIM_PROTECTION]);
        claim["metadata"]["labels"] = json!({"in-group": "true"});
        world.store.create(Kind::Claim, name, claim);
    }
}

/// Each pod has the name of its claim.
fn start_or_stop_pod(world: &mut World) {
    let name = world.pick(&CLAIMS);
    let volume = json!({"name": "data", "persistentVolumeClaim": {"claimName": name}});
    let pod = json!({"spec": {"nodeName": NODE, "volumes": [volume]}, "status": {"phase": "Running"}});
    if world.store.create(Kind::Pod, name, pod).is_none() {
        world.store.delete(Kind::Pod, name);
    }
}

fn delete_some(world: &mut World, kinds: &[Kind]) {
    if let Some(object) = world.some(kinds) {
        snapshots::delete(world, &object);
    }
}

/// A claim whose source has gone cannot be served, so its owner gives up on it too.
fn stop_pods_of_deleted_claims(world: &mut World) {
    for claim in world.store.all(Kind::Claim) {
        let source = claim.at("spec.dataSource.name").as_str().map(|name| world.store.get(Kind::Snapshot, name));
        if claim.is_deleting() || source.is_some_and(|source| source.is_none_or(|snapshot| snapshot.is_deleting())) {
            world.store.delete(Kind::Pod, &claim.name);
            world.store.delete(Kind::Claim, &claim.name);
        }
    }
}

fn stop_pods(world: &mut World) {
    for name in CLAIMS {
        world.store.delete(Kind::Pod, name);
    }
}

fn delete_everything(world: &mut World) {
    for kind in [Kind::Claim, Kind::Snapshot, Kind::Group] {
        world.store.all(kind).iter().for_each(|object| snapshots::delete(world, object));
    }
}

fn deleted_claim(world: &mut World) -> Option<String> {
    let claim = world.store.now().all(Kind::Claim).find(|claim| claim.is_deleting())?;
    Some(format!("the deleted claim {} stays", claim.name))
}

fn due_while_wanted(world: &mut World) -> Option<String> {
    let checks = [provisioner::due_once_repaired, attacher::due, snapshots::due_while_wanted];
    checks.iter().find_map(|due| due(world))
}

/// An expansion that the driver has refused may wait for the volume's pods.
fn due_without_pods(world: &mut World) -> Option<String> {
    attacher::due(world).or_else(|| resizer::due(world))
}

fn due_at_the_end(world: &mut World) -> Option<String> {
    [provisioner::due_at_the_end, attacher::due, snapshots::due_at_the_end].iter().find_map(|due| due(world))
}
