//! What the snapshot controller's scenarios share.
//!
//! The controller serves a whole cluster, so each scenario has a control plane of its own. Most play csi-snapshotter's
//! part themselves, so that they choose the moment of each of its writes.

pub use outrigger_e2e::roles::Role::SnapshotController;
use outrigger_e2e::roles::Role::Snapshotter;

use crate::prelude::*;

pub const SOURCE: &str = "snapshot.storage.kubernetes.io/volumesnapshot-as-source-protection";
pub const BOUND: &str = "snapshot.storage.kubernetes.io/volumesnapshot-bound-protection";
pub const IN_GROUP: &str = "snapshot.storage.kubernetes.io/volumesnapshot-in-group-protection";
pub const HELD: &str = "snapshot.storage.kubernetes.io/pvc-as-source-protection";
pub const PROTECTED: &str = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";
pub const MARK: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted";
pub const GROUP_PROTECTED: &str = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshotcontent-bound-protection";
pub const GROUP_MARK: &str = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-deleted";
pub const GROUPS: &str = "--feature-gates=CSIVolumeGroupSnapshot=true";
pub const CUT_AT: &str = "2023-11-14T22:13:20Z";
/// Half a second after [`CUT_AT`].
pub const CUT_AT_NANOSECONDS: i64 = 1_700_000_000_500_000_000;

/// Starts the controller, with a class and the bound claim `data`. It retries nothing, so all progress is a wake-up.
pub async fn set_up(w: &World, flags: &str) -> Result<(Sidecar, Object)> {
    let claim = prepare(w).await?;
    Ok((w.start(SnapshotController, &format!("{NO_RETRIES} {flags}")).await?, claim))
}

/// [`set_up`] without the controller.
pub async fn prepare(w: &World) -> Result<Object> {
    w.api.define_snapshots().await?;
    w.snapshot_class(json!({})).await?;
    Ok(w.bound_claim("data", json!({})).await?.0)
}

/// Installs all CRDs and both classes, and makes the bound claims `a` and `b`, which the group `db` selects. The driver
/// takes snapshots, and cannot list them.
pub async fn prepare_group_of_two(w: &World) -> Result<[Object; 2]> {
    enable(w, &[ControllerRpc::CreateDeleteSnapshot]);
    prepare(w).await?;
    w.api.define_group_snapshots().await?;
    w.group_class(json!({})).await?;
    let claims = [w.bound_claim("a", json!({})).await?.0, w.bound_claim("b", json!({})).await?.0];
    for claim in &claims {
        claim.patch(json!({"metadata": {"labels": {"group": "db"}}})).await?;
    }
    Ok(claims)
}

/// Starts the controller and csi-snapshotter.
pub async fn start_pair(w: &World, flags: &str) -> Result<[Sidecar; 2]> {
    Ok([w.start(SnapshotController, flags).await?, w.start(Snapshotter, flags).await?])
}

pub async fn start_with_group_of_two(w: &World, flags: &str) -> Result<[Sidecar; 2]> {
    prepare_group_of_two(w).await?;
    start_pair(w, flags).await
}

/// Waits until the namespace has two VolumeSnapshots of which `holds` is true, and gives them.
pub async fn two_members(w: &World, what: &str, holds: impl Fn(&Value) -> bool) -> Result<Vec<Object>> {
    let listed = w.api.until_listed("VolumeSnapshot", what, |all| all.len() == 2 && all.iter().all(&holds)).await?;
    Ok(listed.iter().map(|it| w.api.object("VolumeSnapshot", text(&it["metadata"]["name"]))).collect())
}

pub fn is_ready(snapshot: &Value) -> bool {
    snapshot["status"]["readyToUse"] == true
}

pub fn of_class(w: &World, name: &str) -> Value {
    json!({"spec": {"volumeSnapshotClassName": w.own(name)}})
}

/// Reports that the driver has taken the snapshot.
pub async fn report(content: &Object, is_ready: bool) -> Result<()> {
    let status = json!({
        "snapshotHandle": format!("id-{}", content.name),
        "creationTime": CUT_AT_NANOSECONDS,
        "restoreSize": GIB * 3 / 2,
        "readyToUse": is_ready,
        "error": null,
    });
    content.patch_status(status).await.map(drop)
}

/// Makes a snapshot ready, and gives its content.
pub async fn make_ready(w: &World, snapshot: &Object) -> Result<Object> {
    let content = w.content_of(snapshot).await?;
    report(&content, true).await?;
    snapshot.until_field("/status/readyToUse", true).await?;
    Ok(content)
}

/// A ready snapshot of the claim `data`, and its content.
pub async fn ready_snapshot(w: &World, name: &str, special: Value) -> Result<(Object, Object)> {
    let snapshot = w.snapshot(name, "data", special).await?;
    let content = make_ready(w, &snapshot).await?;
    Ok((snapshot, content))
}

/// Waits until the content is deleted and marked, and then lets it go.
pub async fn release(content: &Object) -> Result<()> {
    content.until("its release", |it| is_deleting(it) && is_marked(it)).await?;
    content.purge().await
}

pub fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

/// For a content of either kind.
pub fn is_marked(content: &Value) -> bool {
    let annotations = content["metadata"]["annotations"].as_object();
    annotations.is_some_and(|all| all.iter().any(|(key, value)| key.ends_with("-being-deleted") && value == "yes"))
}

/// Waits for a Warning and for the same cause in the status. Gives the object.
pub async fn until_failed(snapshot: &Object, reason: &str, cause: &str) -> Result<Value> {
    assert_eq!(snapshot.event(reason, cause).await?["type"], "Warning");
    snapshot.until(cause, |it| text(&it["status"]["error"]["message"]).contains(cause)).await
}

pub async fn until_held(claim: &Object, is_held: bool) -> Result<()> {
    claim.until("the claim's finalizer to come or go", |it| holds(it, HELD) == is_held).await.map(drop)
}

/// A claim that waits to be filled from the snapshot. No provisioner runs, so it stays pending.
pub async fn restore(w: &World, snapshot: &Object) -> Result<Object> {
    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": snapshot.name});
    w.claim("restored", json!({"spec": {"dataSource": source}})).await
}
