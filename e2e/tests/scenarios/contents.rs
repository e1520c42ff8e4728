//! What the scenarios of csi-snapshotter begin with. They play the snapshot controller's part themselves.

use outrigger_e2e::roles::Role;
pub use outrigger_proto::csi::{
    CreateSnapshotRequest as CreateSnapshot, DeleteSnapshotRequest as DeleteSnapshot,
    ListSnapshotsRequest as ListSnapshots,
};

use crate::prelude::*;

pub const SNAPSHOTTER: Role = Role::Snapshotter;
pub const FINALIZER: &str = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection";
pub const BEING_CREATED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-created";
pub const BEING_DELETED: &str = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted";
pub const QUEUE: &str = "csi-snapshotter-content";
pub const READY: &str = "/status/readyToUse";
/// The volume that [`prepare`] puts into the storage.
pub const VOLUME: &str = "id-data";

/// Gives the driver snapshots and a volume, and leaves the cluster alone.
pub fn prepare_driver(w: &World) -> Result<()> {
    enable(w, &[ControllerRpc::CreateDeleteSnapshot, ControllerRpc::ListSnapshots]);
    w.driver.storage().add(VOLUME, GIB)?;
    Ok(())
}

/// Prepares the driver, installs the CRDs, and gives the class.
pub async fn prepare(w: &World, class: Value) -> Result<Object> {
    prepare_driver(w)?;
    w.api.define_snapshots().await?;
    w.snapshot_class(class).await
}

/// A content as the snapshot controller makes it for the VolumeSnapshot `NAME`, whose UID is `uid-NAME`. The driver will
/// give its snapshot the ID [`id_of`].
pub async fn content(w: &World, name: &str, special: Value) -> Result<Object> {
    let spec = json!({
        "driver": w.driver_name(),
        "deletionPolicy": "Delete",
        "source": {"volumeHandle": VOLUME},
        "volumeSnapshotClassName": w.own("class"),
        "volumeSnapshotRef": {"namespace": w.name, "name": name, "uid": format!("uid-{name}")},
    });
    let content = json!({"metadata": {"finalizers": [FINALIZER]}, "spec": spec});
    w.api.create("VolumeSnapshotContent", &w.own(name), merged(content, special)).await
}

pub async fn ready_content(w: &World, name: &str, special: Value) -> Result<Object> {
    let content = content(w, name, special).await?;
    content.until("it to be ready", |it| it["status"]["readyToUse"] == true && !is_marked(it)).await?;
    Ok(content)
}

pub fn id_of(name: &str) -> String {
    format!("cut-snapshot-uid-{name}")
}

/// What makes a content an import of the snapshot `id`.
pub fn importing(id: &str) -> Value {
    json!({"spec": {"source": {"volumeHandle": null, "snapshotHandle": id}, "volumeSnapshotClassName": null}})
}

pub fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

/// The annotations that name a Secret. `domain` is `snapshot` or `groupsnapshot`.
pub fn naming_secret(w: &World, domain: &str, name: &str) -> Value {
    let key = |half| format!("{domain}.storage.kubernetes.io/deletion-secret-{half}");
    json!({"metadata": {"annotations": {key("name"): name, key("namespace"): w.name}}})
}

pub fn is_marked(content: &Value) -> bool {
    content["metadata"]["annotations"][BEING_CREATED].is_string()
}

/// Does what the snapshot controller does once the VolumeSnapshot is deleted.
pub async fn release(content: &Object) -> Result<()> {
    content.patch(annotated(BEING_DELETED, "yes")).await?;
    content.delete().await
}

pub async fn release_and_wait(content: &Object) -> Result<()> {
    release(content).await?;
    content.until_gone().await
}

pub async fn until_error(content: &Object, part: &str) -> Result<Value> {
    content.until(&format!("the error {part:?}"), |it| text(&it["status"]["error"]["message"]).contains(part)).await
}

/// Waits until the snapshotter has reconciled every earlier change to a content. The marker names no class, so the
/// snapshotter reports that and does not call the driver.
pub async fn until_reconciled(w: &World, snapshotter: &Sidecar, special: Value) -> Result<()> {
    let mut classless = special;
    classless["spec"]["volumeSnapshotClassName"] = Value::Null;
    let marker = content(w, &format!("marker-{}", fastrand::u32(..)), classless).await?;
    marker.until("the error", |it| it["status"]["error"].is_object()).await?;
    release_and_wait(&marker).await?;
    snapshotter.until_idle(QUEUE).await
}

pub fn stored_snapshots(w: &World) -> Vec<String> {
    w.driver.storage().snapshots.keys().cloned().collect()
}
