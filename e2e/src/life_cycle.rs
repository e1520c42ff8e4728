//! One volume's whole life, told step by step. The demo prints it; scenarios check it.

use std::{
    fs,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::{api::Object, cluster::node, roles::Role, wait, world::World};

pub(crate) const GREETING: &str = "written by the first pod";

/// Is told of each step when it is done, and how long it took.
pub struct Narrator<F> {
    tell: F,
    since: Instant,
}

impl<F: FnMut(&str, Duration)> Narrator<F> {
    pub fn new(tell: F) -> Self {
        Self { tell, since: Instant::now() }
    }

    pub fn done(&mut self, step: &str) {
        (self.tell)(step, std::mem::replace(&mut self.since, Instant::now()).elapsed());
    }
}

/// With pods, once the driver and its class have been deployed.
pub async fn on_node(world: &World, narrator: &mut Narrator<impl FnMut(&str, Duration)>) -> Result<()> {
    let api = &world.api;
    api.object("CSINode", node::NAME).until_field("/spec/drivers/0/name", world.driver_name()).await?;
    narrator.done("csi-node-driver-registrar registered the driver with the kubelet");

    let claim = world.claim("data", json!({})).await?;
    let volume = world.bound(&claim).await?;
    ensure!(stored(world) == 1, "the storage has no volume");
    narrator.done("csi-provisioner created a 1Gi volume for a claim");

    let source = json!({"persistentVolumeClaim": {"claimName": claim.name}});
    let writer = world.pod("writer", source.clone(), &["write", "/data/greeting", GREETING], json!({})).await?;
    api.until_listed("VolumeAttachment", "the attachment", |all| all.iter().any(|it| it["status"]["attached"] == true))
        .await?;
    narrator.done("csi-attacher attached it to the node");
    let is_written = || {
        fs::read_dir(world.storage_folder())
            .into_iter()
            .flatten()
            .flatten()
            .any(|volume| volume.path().join("greeting").exists())
    };
    wait::until("the pod's file", is_written).await?;
    narrator.done("A pod mounted it and wrote a file");

    grow(&claim).await?;
    narrator.done("csi-resizer and the kubelet grew it to 2Gi while it was mounted");

    writer.delete_and_wait().await?;
    let reader = world.pod("reader", source, &["expect", "/data/greeting", GREETING], json!({})).await?;
    reader.until_field("/status/phase", "Succeeded").await?;
    narrator.done("A second pod read the file");

    reader.delete_and_wait().await?;
    api.until_listed("VolumeAttachment", "the detach", <[Value]>::is_empty).await?;
    narrator.done("csi-attacher detached it");

    claim.delete().await?;
    volume.until_gone().await?;
    ensure!(stored(world) == 0, "the volume is still in the storage");
    narrator.done("csi-provisioner deleted it, and the storage is empty");

    let inline = json!({"csi": {"driver": world.driver_name()}});
    let scratch = world.pod("scratch", inline, &["write", "/data/greeting", GREETING], json!({})).await?;
    wait::until("the pod's file", is_written).await?;
    ensure!(
        api.list("VolumeAttachment").await?.is_empty() && api.list("PersistentVolume").await?.is_empty(),
        "a controller took part"
    );
    scratch.delete_and_wait().await?;
    wait::until("the inline volume to go", || stored(world) == 0).await?;
    narrator.done("A pod's inline volume came and went without the controllers");
    Ok(())
}

/// Without a node, the controllers run as processes and the attachment is made by hand. Gives their metrics.
pub async fn on_control_plane(
    world: &World,
    narrator: &mut Narrator<impl FnMut(&str, Duration)>,
) -> Result<Vec<String>> {
    let mut sidecars = Vec::new();
    for role in Role::ALL {
        sidecars.push(world.start(role, "--leader-election").await?);
    }
    world.class(json!({})).await?;
    world.csi_node("node", &[]).await?;
    narrator.done("The three controllers met the driver");

    let claim = world.claim("data", json!({})).await?;
    let volume = world.bound(&claim).await?;
    ensure!(stored(world) == 1, "the storage has no volume");
    narrator.done("csi-provisioner created a 1Gi volume for a claim");

    let attachment = world.attachment("data", &volume, "node").await?;
    attachment.until_field("/status/attached", true).await?;
    narrator.done("csi-attacher attached it to a node");

    grow(&claim).await?;
    narrator.done("csi-resizer grew it to 2Gi");

    attachment.delete_and_wait().await?;
    narrator.done("csi-attacher detached it");

    claim.delete().await?;
    volume.until_gone().await?;
    ensure!(stored(world) == 0, "the volume is still in the storage");
    narrator.done("csi-provisioner deleted it, and the storage is empty");
    sidecars.iter().map(|sidecar| Ok(sidecar.get("/metrics")?.1)).collect()
}

async fn grow(claim: &Object) -> Result<Value> {
    claim.patch(json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}})).await?;
    claim.until_field("/status/capacity/storage", "2Gi").await
}

/// How many volumes and snapshots there are, whichever driver made them.
pub fn stored(world: &World) -> usize {
    let paths = fs::read_dir(world.storage_folder()).into_iter().flatten().flatten().map(|entry| entry.path());
    // The hostpath driver keeps a snapshot as an archive, and all else is a folder.
    paths.filter(|path| path.is_dir() || path.extension().is_some_and(|extension| extension == "snap")).count()
}
