//! The objects that every theme is made of, and what their fields mean.

use std::sync::Arc;

use outrigger_common::storage::Quantity;
use serde_json::{Value, json};

use crate::{
    api::{Kind, NAMESPACE, Object, State},
    kubernetes,
    world::World,
};

pub const DRIVER: &str = "driver.test";
pub const NODE: &str = "node";
pub const CLASS: &str = "class";
/// The StorageClass parameter that says where a volume is made.
pub const SERVER: &str = "server";
/// The size with which every claim and volume begins, in bytes.
pub const SIZE: i64 = 100;
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// A new claim, as it is once Kubernetes has handed it to the driver's provisioner.
pub fn claim() -> Value {
    json!({
        "metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": DRIVER, SELECTED_NODE: NODE}},
        "spec": {
            "storageClassName": CLASS,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": SIZE.to_string()}},
        },
        "status": {"phase": "Pending"},
    })
}

pub fn class(policy: &str, server: &str) -> Value {
    json!({"provisioner": DRIVER, "reclaimPolicy": policy, "parameters": {SERVER: server}})
}

pub fn claim_ref(name: &str, uid: &str) -> Value {
    json!({"namespace": NAMESPACE, "name": name, "uid": uid})
}

/// A PV as a person or upstream's provisioner writes it.
pub fn volume(handle: &str, policy: &str, claim_ref: &Value) -> Value {
    let mut volume = json!({
        "metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": DRIVER}},
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": SIZE.to_string()},
            "claimRef": claim_ref,
            "csi": {"driver": DRIVER, "volumeHandle": handle},
            "persistentVolumeReclaimPolicy": policy,
        },
    });
    kubernetes::admit_volume(&mut volume);
    volume
}

pub fn attachment(volume: &str, node: &str) -> Value {
    json!({
        "spec": {"attacher": DRIVER, "nodeName": node, "source": {"persistentVolumeName": volume}},
        "status": {"attached": false},
    })
}

pub fn csi_node(id: &str) -> Value {
    json!({"spec": {"drivers": [{"name": DRIVER, "nodeID": id}]}})
}

/// Unless the claim exists, binds it to a PV and a volume of the same name. Those are made if they are missing.
pub fn create_bound_claim(world: &mut World, name: &str, patch: &Value) {
    let mut value = claim();
    value["spec"]["volumeName"] = name.into();
    value["status"] = json!({"phase": "Bound", "capacity": {"storage": SIZE.to_string()}});
    json_patch::merge(&mut value, patch);
    let Some(claim) = world.store.create(Kind::Claim, name, value) else { return };
    let reference = claim_ref(name, &claim.uid);
    let mut volume = volume(name, "Retain", &reference);
    volume["status"]["phase"] = "Bound".into();
    if world.store.create(Kind::Volume, name, volume).is_none() {
        world.store.merge(Kind::Volume, name, &json!({"spec": {"claimRef": reference}}));
    }
    world.storage.add_volume(name, name, name);
}

impl Object {
    /// A PV's volume.
    pub fn handle(&self) -> &str {
        self.text("spec.csi.volumeHandle")
    }

    pub fn phase(&self) -> &str {
        self.text("status.phase")
    }

    /// The reclaim policy of a PV or a StorageClass, or the deletion policy of a content.
    pub fn policy(&self) -> &str {
        match self.kind {
            Kind::Volume => self.text("spec.persistentVolumeReclaimPolicy"),
            Kind::Class => self.text("reclaimPolicy"),
            _ => self.text("spec.deletionPolicy"),
        }
    }

    /// The quantity at a path with dots, or zero.
    pub fn bytes(&self, path: &str) -> i64 {
        self.at(path).as_str().map_or(0, |text| Quantity(text.into()).bytes().unwrap().0)
    }

    pub fn has_condition(&self, name: &str) -> bool {
        self.at("status.conditions").as_array().into_iter().flatten().any(|condition| condition["type"] == name)
    }
}

impl State {
    /// The PVs that name this volume.
    pub fn volumes_of(&self, handle: &str) -> impl Iterator<Item = &Arc<Object>> {
        self.all(Kind::Volume).filter(move |volume| volume.handle() == handle)
    }

    /// The claim in the PV's `claimRef`.
    pub fn claim_of(&self, volume: &Object) -> Option<&Arc<Object>> {
        self.with_uid(Kind::Claim, volume.text("spec.claimRef.uid"))
    }

    /// The VolumeAttachments that name this PV.
    pub fn attachments_of(&self, volume: &str) -> impl Iterator<Item = &Arc<Object>> {
        self.all(Kind::Attachment).filter(move |it| it.text("spec.source.persistentVolumeName") == volume)
    }
}
