//! What blocks a VolumeAttachment.

use jiff::Timestamp;
use outrigger_common::cluster::Key;
use serde_json::json;

use super::{
    blocker::Blocker,
    cause,
    controller::{Role, Work, is_unregistered},
    finalizer::{self, ATTACHER_PREFIX},
};
use crate::{
    cluster::{Attachment, Deletion, Failure, Lookup, Node, Pod, View, Volume},
    name::{Name, Resource},
};

pub fn diagnose(view: &mut View, key: &Key, attachment: &Attachment) -> Option<Blocker> {
    let name = Resource::Attachment.named(key);
    match &attachment.meta.deletion {
        Some(deletion) => detaching(view, &name, attachment, deletion),
        None if attachment.is_attached => node_gone(view, &name, attachment, None),
        None => Some(attaching(view, &name, attachment)),
    }
}

fn attaching(view: &mut View, name: &Name, attachment: &Attachment) -> Blocker {
    let Attachment { driver, node, meta, .. } = attachment;
    let (since, failure) = (meta.created, attachment.failure.as_deref());
    let volume = volume_of(view, attachment);
    if let Some(blocker) = volume_missing(name, attachment, volume, since) {
        return blocker;
    }
    if let (Some(key), Lookup::Found(volume)) = (&attachment.volume, volume) {
        if volume.meta.deletion.is_some() {
            let detail = format!("The PV {key} is being deleted, so it is not attached to {node}.");
            return cause::BEING_DELETED.at(name, since, detail).with_error(failure);
        }
        if let Some(blocker) = attached_elsewhere(view, key, volume, node, since) {
            return if blocker.last_error.is_some() { blocker } else { blocker.with_error(failure) };
        }
    }
    if let Some(blocker) = node_gone(view, name, attachment, Some(since)) {
        return blocker.with_error(failure);
    }
    if failure.is_some() && is_unregistered(view, driver, node) {
        let detail = format!("The CSINode {node} does not list {driver}.");
        return cause::DRIVER_NOT_ON_NODE.at(name, since, detail).with_error(failure);
    }
    work(name, attachment, volume.found(), since).blocker(view)
}

fn detaching(view: &mut View, name: &Name, attachment: &Attachment, deletion: &Deletion) -> Option<Blocker> {
    let Some(finalizer) = deletion.finalizers.iter().find(|it| it.starts_with(ATTACHER_PREFIX)) else {
        return finalizer::blocker(name, deletion);
    };
    let (volume, failure) = (volume_of(view, attachment), attachment.failure.as_deref());
    let mut work = work(name, attachment, volume.found(), deletion.since);
    if view.get::<Node>(&attachment.node.as_str().into()).is_absent() {
        if failure.is_some_and(|failure| failure.has_code("NotFound")) {
            let handle = volume.found().map_or(String::new(), |volume| format!(" {:?}", volume.handle));
            let id = attachment.node_id.as_ref().map_or(String::new(), |id| format!(" under the ID {id:?}"));
            let detail = format!("The volume{handle} was attached to the node {}{id}.", attachment.node);
            // The UID keeps the command from acting on a later VolumeAttachment of this name.
            let patch = json!({"metadata": {"uid": deletion.uid, "$deleteFromPrimitiveList/finalizers": [finalizer]}});
            let blocker = cause::NODE_GONE_NOT_FOUND.at(name, deletion.since, detail).with_error(failure);
            return Some(blocker.with_command(name.kubectl("patch", &["-p", &patch.to_string()])));
        }
        work.task += ", which is gone";
    }
    // A running attacher remembers a deleted PV and still calls the driver, whose error is then the better cause.
    let missing = volume_missing(name, attachment, volume, deletion.since);
    Some(missing.filter(|_| !failure.is_some_and(Failure::is_from_driver)).unwrap_or_else(|| work.blocker(view)))
}

fn work<'a>(name: &'a Name, attachment: &'a Attachment, volume: Option<&'a Volume>, since: Timestamp) -> Work<'a> {
    let (node, failure) = (&attachment.node, attachment.failure.as_deref());
    let what = attachment.volume.as_ref().map_or("an inline volume", Key::as_str);
    let (task, failed) = match attachment.meta.deletion {
        Some(_) => (format!("detach {what} from the node {node}"), cause::DETACH_FAILED),
        None => (format!("attach {what} to the node {node}"), cause::ATTACH_FAILED),
    };
    let is_former_id = failure.is_some_and(|failure| failure.message.starts_with("cannot unpublish the volume"));
    Work {
        object: name,
        since: Some(since),
        role: Role::Attacher,
        driver: &attachment.driver,
        task,
        secret: volume.and_then(|volume| volume.secrets.publish.as_ref()),
        failure,
        failed: if is_former_id { cause::FORMER_NODE_ID } else { failed },
    }
}

fn volume_of<'a>(view: &mut View<'a>, attachment: &Attachment) -> Lookup<&'a Volume> {
    attachment.volume.as_ref().map_or(Lookup::Unknown, |key| view.get(key))
}

fn volume_missing(name: &Name, attachment: &Attachment, volume: Lookup<&Volume>, since: Timestamp) -> Option<Blocker> {
    let key = attachment.volume.as_ref().filter(|_| volume.is_absent())?;
    let detail = format!("The attacher needs the PV {key} to call the driver for the node {}.", attachment.node);
    Some(cause::VOLUME_MISSING.at(name, since, detail).with_error(attachment.failure.as_deref()))
}

fn node_gone(view: &mut View, name: &Name, attachment: &Attachment, since: Option<Timestamp>) -> Option<Blocker> {
    let node = &attachment.node;
    let is_gone = view.get::<Node>(&node.as_str().into()).is_absent();
    is_gone.then(|| cause::NODE_GONE.at(name, since, format!("The VolumeAttachment names {node}, which has no Node.")))
}

/// The blocker for a Node that is not ready, whose kubelet may never report that a volume is unmounted.
pub fn node_not_ready(view: &mut View, name: &Name, node: &str) -> Option<Blocker> {
    let found = view.get::<Node>(&node.into()).found()?;
    let since = found.not_ready_since?;
    if !found.is_unreachable {
        let detail = format!("The node {node} is not ready, but its kubelet still reports, so the machine is running.");
        return Some(cause::NODE_NOT_READY.at(name, since, detail));
    }
    let detail =
        format!("The node {node} is not ready, so its kubelet cannot confirm that it has let go of its volumes.");
    let taint = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute";
    let command = Resource::Node.named(&node.into()).kubectl("taint", &[taint]);
    Some(cause::NODE_NOT_READY.at(name, since, detail).with_command(command))
}

/// The blocker for a single-node PV that `node` wants while another node's VolumeAttachment still has it.
pub fn attached_elsewhere(
    view: &mut View,
    key: &Key,
    volume: &Volume,
    node: &str,
    since: Timestamp,
) -> Option<Blocker> {
    if !volume.is_single_node {
        return None;
    }
    let attachments = view.referring::<Attachment>(key, "")?;
    let holds = |other: &Attachment| *other.node != node && (other.is_attached || other.meta.deletion.is_some());
    let (other_key, other) = attachments.into_iter().find(|(_, other)| holds(other))?;
    let name = Resource::Attachment.named(other_key);
    let own = diagnose_holder(view, &name, other);
    Some(own.unwrap_or_else(|| {
        let pods = volume.claim.as_ref().and_then(|claim| view.referring::<Pod>(claim, claim.namespace()));
        let user =
            pods.into_iter().flatten().find(|(_, pod)| pod.node.as_ref() == Some(&other.node) && !pod.has_ended());
        let user = user.map_or(String::new(), |(pod, _)| format!(", where the pod {pod} uses it"));
        cause::ATTACHED_ELSEWHERE.at(
            &name,
            since,
            format!("{key} is wanted on {node} and attached to {}{user}.", other.node),
        )
    }))
}

/// Why a VolumeAttachment that is in the way does not go. None if it is simply in use on a healthy node.
pub fn diagnose_holder(view: &mut View, name: &Name, attachment: &Attachment) -> Option<Blocker> {
    match &attachment.meta.deletion {
        Some(deletion) => detaching(view, name, attachment, deletion),
        None => node_gone(view, name, attachment, None).or_else(|| node_not_ready(view, name, &attachment.node)),
    }
}
