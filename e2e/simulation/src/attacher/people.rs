//! What Kubernetes and people do to VolumeAttachments, their PVs and their nodes.

use serde_json::json;

use super::rules;
use crate::{
    api::Kind,
    driver::Fate,
    history::{Calm, Theme},
    kubernetes,
    objects::{self, NODE},
    process::Program,
    script::Move::{Do, Reconcile},
    world::World,
};

const VOLUMES: [&str; 3] = ["a", "a", "b"];

pub static THEME: Theme = Theme {
    name: "attaching",
    prepare,
    openings: &[
        &[],
        &[Reconcile(Fate::Succeeds), Do(unpublish_by_hand)],
        &[Reconcile(Fate::LosesReply), Do(replace_node)],
    ],
    deeds: &[
        (attach, 1..4),
        (detach, 1..4),
        (replace_node, -1..4),
        (remove_node, -2..2),
        (delete_pv, -2..2),
        (unpublish_by_hand, 0..3),
    ],
    controllers: &[kubernetes::lift_protection],
    length: 10..60,
    calms: &[Calm::new(bring_node_back, rules::due), Calm::new(delete_everything, rules::due)],
};

fn prepare(world: &mut World) {
    world.storage.lists_volumes = world.chance(50);
    world.deploy(Program::Attacher, &["--reconcile-sync=7s"]);
    bring_node_back(world);
    attach(world);
}

fn attach(world: &mut World) {
    let name = world.pick(&VOLUMES);
    world.storage.add_volume(name, name, name);
    world.store.create(Kind::Volume, name, objects::volume(name, "Retain", &json!({})));
    world.store.create(Kind::Attachment, name, objects::attachment(name, NODE));
}

fn detach(world: &mut World) {
    let name = world.pick(&VOLUMES);
    world.store.delete(Kind::Attachment, name);
}

fn delete_pv(world: &mut World) {
    let name = world.pick(&VOLUMES);
    world.store.delete(Kind::Volume, name);
}

/// Another machine takes the node's name, and registers the driver with its own ID.
fn replace_node(world: &mut World) {
    let node = objects::csi_node(world.pick(&["i-1", "i-2", "i-3"]));
    world.store.merge(Kind::CsiNode, NODE, &node);
    world.store.create(Kind::CsiNode, NODE, node);
}

fn remove_node(world: &mut World) {
    world.store.delete(Kind::CsiNode, NODE);
}

fn bring_node_back(world: &mut World) {
    world.store.create(Kind::CsiNode, NODE, objects::csi_node("i-1"));
}

/// Only `ListVolumes` can show that to the attacher.
fn unpublish_by_hand(world: &mut World) {
    let name = world.pick(&VOLUMES);
    if let Some(volume) = world.storage.volumes.get_mut(name).filter(|_| world.storage.lists_volumes) {
        volume.nodes.clear();
        world.attacher.has_unpublished_by_hand = true;
        world.tell(|| format!("a person unpublishes {name}"));
    }
}

fn delete_everything(world: &mut World) {
    if world.chance(50) {
        remove_node(world);
    }
    for name in VOLUMES {
        world.store.delete(Kind::Volume, name);
        world.store.delete(Kind::Attachment, name);
    }
}
