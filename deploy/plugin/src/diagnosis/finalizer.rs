//! Who owns each finalizer, and what removing it by hand would cost.

use csi_provisioner::names::CLONING_FINALIZER;
use outrigger_common::snapshot::names::{CONTENT, finalizer};
use serde::Serialize;

use super::{blocker::Blocker, cause};
use crate::{
    cluster::Deletion,
    name::{Name, Resource},
};

pub const ATTACHER_PREFIX: &str = csi_attacher::FINALIZER_PREFIX;
pub const PROVISIONER: &str = csi_provisioner::names::FINALIZER;
pub const CLAIM_PROTECTION: &str = "kubernetes.io/pvc-protection";

const KUBERNETES: &str = "kube-controller-manager";
const SNAPSHOT_CONTROLLER: &str = "the snapshot controller";
const LEAKS_VOLUME: &str = "the volume stays in the storage, and nothing records it";
const LEAKS_SNAPSHOT: &str = "the snapshot may stay in the storage, and nothing records it";
const SPOILS_COPY: &str = "a copy that is under way may fail or be incomplete";

/// Each finalizer with its owner and its cost.
const KNOWN: [(&str, &str, &str); 13] = [
    (CLAIM_PROTECTION, KUBERNETES, "the volume may be deleted while a pod still writes to it"),
    ("kubernetes.io/pv-protection", KUBERNETES, "a bound claim loses its PV, and its pods cannot start again"),
    ("kubernetes.io/pv-controller", KUBERNETES, LEAKS_VOLUME),
    ("foregroundDeletion", KUBERNETES, "the objects that it owns are deleted after it instead of before"),
    ("orphan", KUBERNETES, "the objects that it owns are deleted instead of being kept"),
    (PROVISIONER, "the driver's provisioner", LEAKS_VOLUME),
    (CLONING_FINALIZER, "the driver's provisioner", SPOILS_COPY),
    (finalizer::RESTORE, "the driver's provisioner", SPOILS_COPY),
    (finalizer::CLAIM, SNAPSHOT_CONTROLLER, SPOILS_COPY),
    (finalizer::SOURCE, SNAPSHOT_CONTROLLER, SPOILS_COPY),
    (finalizer::BOUND, SNAPSHOT_CONTROLLER, "its content and its data may stay behind"),
    (finalizer::IN_GROUP, SNAPSHOT_CONTROLLER, "its group loses a member"),
    (CONTENT.finalizer, "the driver's snapshotter", LEAKS_SNAPSHOT),
];

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Finalizer {
    pub name: String,
    pub owner: &'static str,
    pub cost_of_removal: &'static str,
}

pub fn describe(resource: Resource, name: &str) -> Finalizer {
    let (owner, cost_of_removal) = match KNOWN.iter().find(|(known, ..)| *known == name) {
        Some((_, owner, cost)) => (*owner, *cost),
        None if !name.starts_with(ATTACHER_PREFIX) => {
            ("an unknown controller", "whatever that cleans up is left behind")
        }
        None if resource == Resource::Attachment => {
            ("the driver's attacher", "the volume may stay attached, while Kubernetes gives it to another node")
        }
        None => ("the driver's attacher", "the attacher no longer knows which volume to detach"),
    };
    Finalizer { name: name.into(), owner, cost_of_removal }
}

/// For a deleted object that has no better known reason to stay.
pub fn blocker(object: &Name, deletion: &Deletion) -> Option<Blocker> {
    let detail = || format!("{object} is deleted, and waits for {}.", deletion.finalizers.join(", "));
    (!deletion.finalizers.is_empty()).then(|| cause::FINALIZER.at(object, deletion.since, detail()))
}
