//! One snapshot's whole life, told step by step. The demo prints it; scenarios check it.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use serde_json::json;

use crate::{
    api::{Object, text},
    driver::ControllerRpc,
    life_cycle::{GREETING, Narrator, stored},
    roles::Role,
    wait,
    world::World,
};

/// With pods, once the driver and both classes have been deployed, and while the storage is empty.
pub async fn on_node(world: &World, narrator: &mut Narrator<impl FnMut(&str, Duration)>) -> Result<()> {
    let run = async |claim: &Object, verb: &str| {
        let source = json!({"persistentVolumeClaim": {"claimName": claim.name}});
        world.pod(&claim.name, source, &[verb, "/data/greeting", GREETING], json!({})).await
    };
    let write = async |claim: &Object| {
        let (pod, file) = (run(claim, "write").await?, greeting_of(world, claim).await?);
        wait::until("the pod's file", || fs::read_to_string(&file).is_ok_and(|it| it == GREETING)).await?;
        pod.delete_and_wait().await
    };
    let read = async |claim: &Object| {
        let pod = run(claim, "expect").await?;
        pod.until_field("/status/phase", "Succeeded").await?;
        pod.delete_and_wait().await
    };
    live(world, narrator, "A pod", write, read).await
}

/// Without a node, the controllers run as processes and the harness plays the pods. The StorageClass must exist.
/// Gives the snapshotter's metrics.
pub async fn on_control_plane(world: &World, narrator: &mut Narrator<impl FnMut(&str, Duration)>) -> Result<String> {
    world.driver.storage().controller.insert(ControllerRpc::CreateDeleteSnapshot);
    world.api.define_snapshots().await?;
    world.snapshot_class(json!({})).await?;
    let _provisioner = world.start(Role::Provisioner, "").await?;
    let _controller = world.start(Role::SnapshotController, "").await?;
    let snapshotter = world.start(Role::Snapshotter, "").await?;
    let write = async |claim: &Object| Ok(fs::write(greeting_of(world, claim).await?, GREETING)?);
    let read = async |claim: &Object| {
        ensure!(fs::read_to_string(greeting_of(world, claim).await?)? == GREETING, "the file holds something else");
        Ok(())
    };
    live(world, narrator, "The harness", write, read).await?;
    Ok(snapshotter.get("/metrics")?.1)
}

/// `user` says who does `write` and `read`, which get a claim each.
async fn live(
    world: &World,
    narrator: &mut Narrator<impl FnMut(&str, Duration)>,
    user: &str,
    write: impl AsyncFn(&Object) -> Result<()>,
    read: impl AsyncFn(&Object) -> Result<()>,
) -> Result<()> {
    let original = world.claim("original", json!({})).await?;
    write(&original).await?;
    narrator.done(&format!("{user} wrote a file to a new volume"));

    let snapshot = world.snapshot("backup", &original.name, json!({})).await?;
    snapshot.until_field("/status/readyToUse", true).await?;
    let content = world.content_of(&snapshot).await?;
    narrator.done("snapshot-controller and csi-snapshotter took a snapshot of it");

    delete_with_volume(world, &original).await?;
    ensure!(stored(world) == 1, "the storage does not hold the snapshot alone");
    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": snapshot.name});
    let restored = world.claim("restored", json!({"spec": {"dataSource": source}})).await?;
    world.bound(&restored).await?;
    narrator.done("csi-provisioner deleted the volume, and restored the snapshot into another");

    read(&restored).await?;
    narrator.done(&format!("{user} read the file from that one"));

    snapshot.delete_and_wait().await?;
    content.until_gone().await?;
    delete_with_volume(world, &restored).await?;
    ensure!(stored(world) == 0, "the storage is not empty");
    narrator.done("The snapshot and the volume were deleted, and the storage is empty");
    Ok(())
}

/// Where the driver keeps the file of a claim's volume.
async fn greeting_of(world: &World, claim: &Object) -> Result<PathBuf> {
    let volume = world.bound(claim).await?.read().await?;
    Ok(world.storage_folder().join(text(&volume["spec"]["csi"]["volumeHandle"])).join("greeting"))
}

async fn delete_with_volume(world: &World, claim: &Object) -> Result<()> {
    let volume = world.bound(claim).await?;
    claim.delete().await?;
    volume.until_gone().await
}
