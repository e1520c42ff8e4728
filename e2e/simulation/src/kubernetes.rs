//! Kubernetes' own controllers. Each function is one pass, on the objects as they are.

use serde_json::{Value, json};

use crate::{
    api::{Kind, Object},
    objects,
    world::World,
};

const VOLUME_PROTECTION: &str = "kubernetes.io/pv-protection";
pub const CLAIM_PROTECTION: &str = "kubernetes.io/pvc-protection";

/// What admission adds to a new PV.
pub fn admit_volume(volume: &mut Value) {
    let mut finalizers = volume["metadata"]["finalizers"].as_array().cloned().unwrap_or_default();
    finalizers.push(VOLUME_PROTECTION.into());
    volume["metadata"]["finalizers"] = finalizers.into();
    volume["status"] = json!({"phase": "Pending"});
}

/// The PV controller.
pub fn bind_and_release(world: &mut World) {
    for volume in world.store.all(Kind::Volume) {
        let phase = match world.store.now().claim_of(&volume).cloned() {
            Some(claim) if claim.text("spec.volumeName") == volume.name => "Bound",
            Some(claim) if claim.text("spec.volumeName").is_empty() => {
                if volume.is_deleting() {
                    continue;
                }
                let status = json!({"phase": "Bound", "capacity": volume.at("spec.capacity")});
                let binding = json!({"spec": {"volumeName": volume.name}, "status": status});
                world.store.merge(Kind::Claim, &claim.name, &binding);
                "Bound"
            }
            // The claim is bound to another PV, and Kubernetes gives this one up only if it is to be deleted.
            Some(_) if volume.policy() != "Delete" => continue,
            Some(_) | None => "Released",
        };
        if phase != volume.phase() {
            world.store.merge(Kind::Volume, &volume.name, &json!({"status": {"phase": phase}}));
        }
    }
}

/// Lets a deleted PV go once it is not bound, and a deleted claim once no pod uses it.
pub fn lift_protection(world: &mut World) {
    for claim in world.store.all(Kind::Claim) {
        if claim.is_deleting() && !world.store.now().all(Kind::Pod).any(|pod| claim_of(pod) == claim.name) {
            world.store.set_finalizer(Kind::Claim, &claim.name, CLAIM_PROTECTION, false);
        }
    }
    for volume in world.store.all(Kind::Volume) {
        if volume.is_deleting() && volume.phase() != "Bound" {
            world.store.set_finalizer(Kind::Volume, &volume.name, VOLUME_PROTECTION, false);
        }
    }
}

/// The attach-detach controller.
pub fn attach_and_detach(world: &mut World) {
    let mut wanted = Vec::new();
    for pod in world.store.all(Kind::Pod) {
        let claim = world.store.get(Kind::Claim, claim_of(&pod));
        let Some(claim) = claim.filter(|claim| claim.phase() == "Bound") else { continue };
        let volume = claim.text("spec.volumeName");
        let node = pod.text("spec.nodeName");
        let name = format!("{volume}-on-{node}");
        world.store.create(Kind::Attachment, &name, objects::attachment(volume, node));
        wanted.push(name);
    }
    for attachment in world.store.all(Kind::Attachment) {
        if !wanted.contains(&attachment.name) {
            world.store.delete(Kind::Attachment, &attachment.name);
        }
    }
}

/// The kubelet acts on a PV that is larger than its claim, whether or not the resizer has marked the claim yet.
pub fn expand_file_systems(world: &mut World) {
    if !world.storage.has_file_systems {
        return;
    }
    for volume in world.store.all(Kind::Volume) {
        let claim = world.store.now().claim_of(&volume).cloned();
        let Some(claim) = claim.filter(|claim| claim.text("spec.volumeName") == volume.name) else { continue };
        let size = volume.bytes("spec.capacity.storage");
        if claim.bytes("status.capacity.storage") >= size && !claim.has_condition("FileSystemResizePending") {
            continue;
        }
        world.storage.volumes.get_mut(volume.handle()).unwrap().file_system_bytes = size;
        let conditions = claim.at("status.conditions").as_array().into_iter().flatten();
        let others: Vec<_> = conditions.filter(|it| !it["type"].as_str().unwrap().contains("Resiz")).collect();
        let capacity = volume.at("spec.capacity");
        let status = json!({"capacity": capacity, "allocatedResourceStatuses": null, "conditions": others});
        world.store.merge(Kind::Claim, &claim.name, &json!({"status": status}));
    }
}

/// The garbage collector deletes the members of a group that has gone.
pub fn collect_garbage(world: &mut World) {
    for snapshot in world.store.all(Kind::Snapshot) {
        let Some(owner) = snapshot.at("metadata.ownerReferences")[0]["uid"].as_str() else { continue };
        if world.store.now().with_uid(Kind::Group, owner).is_none() {
            world.store.delete(Kind::Snapshot, &snapshot.name);
        }
    }
}

fn claim_of(pod: &Object) -> &str {
    pod.at("spec.volumes")[0]["persistentVolumeClaim"]["claimName"].as_str().unwrap()
}
