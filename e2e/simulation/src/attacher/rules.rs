//! Each publication is noted on a VolumeAttachment before its call, and both that and its PV stay until it is undone.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    api::{Kind, Object, State},
    driver::Call,
    endings::Ending,
    process::Program::Attacher,
    world::{Observation, World},
};

const FINALIZER: &str = "external-attacher/driver-test";
const NODE_ID: &str = "csi.alpha.kubernetes.io/node-id";
const FORMER_NODE_IDS: &str = "attacher.outrigger/former-node-ids";

#[derive(Default)]
pub struct Books {
    pub(super) has_unpublished_by_hand: bool,
    /// The Events that say that a volume may still be published.
    warnings: BTreeSet<String>,
}

pub fn observe(world: &mut World, observation: Observation) {
    match observation {
        Observation::Sent(Call::Publish(request)) => check_publish(world, &request.volume_id, &request.node_id),
        Observation::Sent(Call::Unpublish(request)) => check_unpublish(world, &request.volume_id, &request.node_id),
        Observation::Wrote(object) => check_write(world, object),
        Observation::Reported(message) if message.contains("may still be published") => {
            world.attacher.warnings.insert(message.into());
        }
        Observation::Reported(message) if message.contains("stays while the VolumeAttachment") => {
            world.reach(Ending::DeletedPvWaitedForDetach);
        }
        _ => {}
    }
}

fn is_attached(attachment: &Object) -> bool {
    attachment.at("status.attached") == true
}

fn notes(attachment: &Object, node_id: &str) -> bool {
    let formers = attachment.annotation(FORMER_NODE_IDS).unwrap_or_default();
    attachment.annotation(NODE_ID) == Some(node_id) || formers.contains(&format!("{node_id:?}"))
}

/// The VolumeAttachments that would lead a new process to this publication.
fn records_of<'a>(state: &'a State, handle: &'a str, node_id: &'a str) -> impl Iterator<Item = &'a Arc<Object>> {
    let volumes = state.volumes_of(handle).filter(|volume| volume.has_finalizer(FINALIZER));
    let attachments = volumes.flat_map(|volume| state.attachments_of(&volume.name));
    attachments.filter(move |attachment| attachment.has_finalizer(FINALIZER) && notes(attachment, node_id))
}

fn check_publish(world: &mut World, handle: &str, node_id: &str) {
    if !world.held_at_last_read(Attacher, |state| records_of(state, handle, node_id).any(|it| !it.is_deleting())) {
        world
            .violate(format!("{handle} is published on {node_id}, which no live and protected VolumeAttachment notes"));
    }
    if records_of(world.store.now(), handle, node_id).any(|attachment| is_attached(attachment)) {
        world.reach(Ending::PublishedAgain);
    }
}

fn check_unpublish(world: &mut World, handle: &str, node_id: &str) {
    let is_in_use = |attachment: &Arc<Object>| is_attached(attachment) && !attachment.is_deleting();
    if !world.held_at_last_read(Attacher, |state| !records_of(state, handle, node_id).any(is_in_use)) {
        world.violate(format!("{handle} is unpublished from {node_id}, where a pod may be using it"));
    }
    let state = world.store.now();
    if records_of(state, handle, node_id).any(|attachment| attachment.annotation(NODE_ID) != Some(node_id)) {
        world.reach(Ending::UnpublishedFromFormerNode);
    } else if state.all(Kind::CsiNode).next().is_none() {
        world.reach(Ending::DetachedWithoutCsiNode);
    }
}

fn check_write(world: &mut World, object: &Object) {
    if let Some(violation) = unrecorded_publication(world) {
        world.violate(violation);
    }
    let Some(old) = object.previous.as_ref().filter(|_| object.kind == Kind::Attachment) else { return };
    if is_attached(object) && !is_attached(old) {
        if !is_published(world, object) && !world.attacher.has_unpublished_by_hand {
            world.violate(format!("{} says that it is attached, and its volume is not published", object.name));
        }
        world.reach(Ending::Attached);
    } else if old.has_finalizer(FINALIZER) && !object.has_finalizer(FINALIZER) {
        world.reach(Ending::Detached);
    }
}

fn is_published(world: &World, attachment: &Object) -> bool {
    let volume = world.store.get(Kind::Volume, attachment.text("spec.source.persistentVolumeName"));
    let volume = volume.and_then(|volume| world.storage.volumes.get(volume.handle()));
    volume.is_some_and(|volume| volume.nodes.iter().any(|node_id| notes(attachment, node_id)))
}

fn unrecorded_publication(world: &World) -> Option<String> {
    for (handle, volume) in &world.storage.volumes {
        for node_id in volume.nodes.iter().filter(|id| records_of(world.store.now(), handle, id).next().is_none()) {
            let names_it = |text: &String| text.contains(&format!("volume {handle})")) && text.contains(node_id);
            if !world.attacher.warnings.iter().any(names_it) {
                return Some(format!(
                    "{handle} is published on {node_id}, and neither an object nor a warning says so"
                ));
            }
        }
    }
    None
}

/// What is due while the nodes exist, or once every VolumeAttachment has been deleted.
pub fn due(world: &mut World) -> Option<String> {
    let state = world.store.now();
    for attachment in state.all(Kind::Attachment) {
        let volume = state.get(Kind::Volume, attachment.text("spec.source.persistentVolumeName"));
        if attachment.is_deleting() {
            return Some(format!("{} is never detached", attachment.name));
        }
        if volume.is_some_and(|it| !it.is_deleting()) && !(is_attached(attachment) && is_published(world, attachment)) {
            return Some(format!("{} is never attached", attachment.name));
        }
    }
    let mut unused = state.all(Kind::Volume).filter(|volume| state.attachments_of(&volume.name).next().is_none());
    match unused.find(|volume| volume.is_deleting() && volume.has_finalizer(FINALIZER)) {
        Some(volume) => Some(format!("the deleted PV {} keeps the attacher's finalizer", volume.name)),
        None => unrecorded_publication(world),
    }
}
