//! What blocks a Pod, as far as storage is concerned.

use outrigger_common::cluster::Key;

use super::{
    attachment,
    blocker::{Blocker, worst},
    cause, claim,
    controller::{is_secret_missing, is_unregistered},
    finalizer,
    provisioning::NO_FREE_STORAGE,
};
use crate::{
    cluster::{Attachment, Claim, Lookup, Node, Pod, View, Volume},
    name::{Name, Resource},
    sidecar,
};

pub fn diagnose(view: &mut View, key: &Key, pod: &Pod) -> Option<Blocker> {
    let name = Resource::Pod.named(key);
    if let Some(blocker) = failing_sidecar(&name, pod) {
        return Some(blocker);
    }
    if pod.claims.is_empty() && !pod.has_inline_volume {
        return None;
    }
    if let Some(deletion) = &pod.meta.deletion {
        let of_node = pod.node.as_ref().and_then(|node| attachment::node_not_ready(view, &name, node));
        return of_node.or_else(|| finalizer::blocker(&name, deletion));
    }
    if pod.is_mounted || pod.has_ended() {
        return None;
    }
    let of_claims = worst(pod.claims.iter().filter_map(|claim| of_claim(view, &name, pod, claim)));
    of_claims.or_else(|| of_pod(view, &name, pod))
}

fn of_claim(view: &mut View, name: &Name, pod: &Pod, key: &Key) -> Option<Blocker> {
    let since = pod.meta.created;
    let claim = match view.get::<Claim>(key) {
        Lookup::Found(claim) => claim,
        Lookup::Absent => return Some(cause::CLAIM_MISSING.at(name, since, format!("There is no claim {key}."))),
        Lookup::Unknown => return None,
    };
    if claim.meta.deletion.is_some() {
        return Some(cause::BEING_DELETED.at(name, since, format!("The pod's claim {key} is being deleted.")));
    }
    if claim.request().is_some() {
        return claim::diagnose(view, key, claim);
    }
    let (node, volume_key) = (pod.node.as_ref()?, claim.volume.as_ref()?);
    let volume = view.get::<Volume>(volume_key).found()?;
    let attachments = view.referring::<Attachment>(volume_key, "").unwrap_or_default();
    let of_attachment = match attachments.into_iter().find(|(_, attachment)| attachment.node == *node) {
        Some((key, here)) => attachment::diagnose(view, key, here),
        None => attachment::attached_elsewhere(view, volume_key, volume, node, since),
    };
    of_attachment.or_else(|| {
        let driver = volume.driver.as_ref()?;
        let (cause, detail) = if view.get::<Node>(&node.as_str().into()).is_absent() {
            (cause::NODE_GONE, format!("The pod is assigned to {node}, which has no Node."))
        } else if is_unregistered(view, driver, node) {
            (cause::DRIVER_NOT_ON_NODE, format!("The CSINode {node} does not list {driver}."))
        } else {
            let secret = volume.secrets.mount.iter().flatten().find(|secret| is_secret_missing(view, secret))?;
            (cause::SECRET_MISSING, format!("The kubelet needs the Secret {secret} to mount {volume_key}."))
        };
        Some(cause.at(name, since, detail).with_error(view.warning(
            name,
            &pod.meta,
            &["FailedMount", "FailedMapVolume"],
        )))
    })
}

fn of_pod(view: &mut View, name: &Name, pod: &Pod) -> Option<Blocker> {
    let since = pod.meta.created;
    let Some(node) = &pod.node else {
        let verdict = pod.unschedulable.as_deref()?;
        let is_about_volumes = verdict.message.to_lowercase().contains("volume");
        let cause = if verdict.message.contains(NO_FREE_STORAGE) {
            cause::NO_CAPACITY
        } else {
            is_about_volumes.then_some(cause::UNSCHEDULABLE)?
        };
        return Some(
            cause.at(name, since, "The scheduler finds no node for the pod.".into()).with_error(Some(verdict)),
        );
    };
    let failure = view.warning(name, &pod.meta, &["FailedMount", "FailedMapVolume"])?;
    Some(cause::MOUNT_FAILED.at(name, since, format!("The kubelet of {node} reports it.")).with_error(Some(failure)))
}

fn failing_sidecar(name: &Name, pod: &Pod) -> Option<Blocker> {
    let failing = pod.failing_sidecar.as_ref().filter(|_| pod.meta.deletion.is_none())?;
    let container = &failing.container;
    let Some(code) = failing.exit_code else {
        let blocker =
            cause::SIDECAR_NOT_READY.at(name, failing.since, format!("The container {container} is not ready."));
        return Some(blocker.with_command(name.kubectl("logs", &["-c", container])));
    };
    let hint = match (failing.program, code) {
        (_, 2) => " That is the code for a flag or a gate that it does not know.",
        (sidecar::RESIZER, 255) => " It does so if the driver can neither grow nor modify volumes.",
        (sidecar::SNAPSHOTTER, 1) => " It does so if the driver cannot take snapshots.",
        (sidecar::SNAPSHOT_CONTROLLER, 1) => " It does so if the snapshot CRDs are missing.",
        (sidecar::REGISTRAR, 1) => " It does so if the kubelet refuses the driver, as for a topology value collision.",
        (_, 137) => " It was killed, for its memory limit or for a failed probe.",
        _ => "",
    };
    let blocker =
        cause::SIDECAR_EXITS.at(name, failing.since, format!("The container {container} exited with {code}.{hint}"));
    Some(blocker.with_command(name.kubectl("logs", &["-c", container, "--previous"])))
}
