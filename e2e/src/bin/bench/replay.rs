//! The control plane's own limit for a burst: the harness makes the sidecars' writes itself, with no read and no driver.

use std::time::{Duration, Instant};

use anyhow::Result;
use http::Method;
use outrigger_e2e::{api::merged, binaries::Binaries, cluster::Plane, world::World};
use serde_json::{Value, json};

use crate::watch::{DELETED, phase};

const CLAIM: &str = "PersistentVolumeClaim";
const PROVISIONER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
const ATTACHER: &str = "external-attacher/replay";

pub async fn burst(binaries: &Binaries, count: usize) -> Result<Duration> {
    let world = World::new(Plane::on_loopback().await?.into(), binaries).await?;
    world.class(json!({})).await?;
    let (api, name) = (&world.api, |number| format!("c{number}"));
    let claim = |number| api.object(CLAIM, &name(number));
    let volume = |number| api.object("PersistentVolume", &name(number));
    let finalizers = |names: &[&str]| json!({"metadata": {"finalizers": names}});
    let grown = || json!({"storage": "2Gi"});

    let started = Instant::now();
    phase(api, CLAIM, r#""phase":"Bound""#, count, async |number| provision(&world, &name(number)).await).await?;
    let attach = async |number| {
        let attachment = world.attachment(&name(number), &volume(number), "node").await?;
        volume(number).patch(finalizers(&["kubernetes.io/pv-protection", PROVISIONER, ATTACHER])).await?;
        attachment.patch(finalizers(&[ATTACHER])).await?;
        attachment.patch_status(json!({"attached": true})).await?;
        Ok(attachment)
    };
    let (attachments, _) = phase(api, "VolumeAttachment", r#""attached":true"#, count, attach).await?;
    let grow = async |number| {
        let stored = claim(number).patch(json!({"spec": {"resources": {"requests": grown()}}})).await?;
        let conditions = json!([{"type": "Resizing", "status": "True"}]);
        claim(number).patch_status(json!({"allocatedResources": grown(), "conditions": conditions})).await?;
        event(&world, &stored, "Resizing").await?;
        volume(number).patch(json!({"spec": {"capacity": grown()}})).await?;
        claim(number).patch_status(json!({"capacity": grown(), "conditions": null})).await?;
        event(&world, &stored, "VolumeResizeSuccessful").await
    };
    phase(api, CLAIM, r#""capacity":{"storage":"2Gi"}"#, count, grow).await?;
    let detach = async |number: usize| {
        attachments[number].delete().await?;
        attachments[number].patch(finalizers(&[])).await
    };
    phase(api, "VolumeAttachment", DELETED, count, detach).await?;
    phase(api, "PersistentVolume", r#""phase":"Released""#, count, async |number| claim(number).delete().await).await?;
    let delete = async |number| {
        volume(number).delete().await?;
        volume(number).patch(finalizers(&[ATTACHER])).await?;
        volume(number).patch(finalizers(&[])).await
    };
    phase(api, "PersistentVolume", DELETED, count, delete).await?;
    Ok(started.elapsed())
}

async fn provision(world: &World, name: &str) -> Result<()> {
    let (api, driver) = (&world.api, world.driver_name());
    let shared = json!({"storageClassName": world.own("class"), "accessModes": ["ReadWriteOnce"]});
    let size = json!({"resources": {"requests": {"storage": "1Gi"}}});
    let claim =
        json!({"apiVersion": "v1", "kind": CLAIM, "metadata": {"name": name}, "spec": merged(shared.clone(), size)});
    let claim = api.call(Method::POST, &api.collection(CLAIM), Some(&claim)).await?;
    event(world, &claim, "Provisioning").await?;
    let spec = json!({
        "capacity": {"storage": "1Gi"},
        "claimRef": reference(&claim),
        "csi": {"driver": driver, "volumeHandle": name},
        "persistentVolumeReclaimPolicy": "Delete",
    });
    let metadata = json!({"annotations": {"pv.kubernetes.io/provisioned-by": driver}, "finalizers": [PROVISIONER]});
    api.create("PersistentVolume", name, json!({"metadata": metadata, "spec": merged(shared, spec)})).await?;
    event(world, &claim, "ProvisioningSucceeded").await
}

fn reference(claim: &Value) -> Value {
    let meta = &claim["metadata"];
    json!({"apiVersion": "v1", "kind": CLAIM, "namespace": meta["namespace"], "name": meta["name"], "uid": meta["uid"]})
}

async fn event(world: &World, claim: &Value, reason: &str) -> Result<()> {
    let event = json!({"involvedObject": reference(claim), "type": "Normal", "reason": reason, "message": reason});
    world.api.create("Event", &format!("{:x}", fastrand::u128(..)), event).await.map(drop)
}
