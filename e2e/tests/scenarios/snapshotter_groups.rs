//! csi-snapshotter serves VolumeGroupSnapshotContents and their members.

use http::Method;
use outrigger_proto::csi::{
    CreateVolumeGroupSnapshotRequest as CreateGroup, DeleteVolumeGroupSnapshotRequest as DeleteGroup,
    GetVolumeGroupSnapshotRequest as GetGroup, GroupControllerGetCapabilitiesRequest,
};

use crate::{contents::*, fixtures::warnings, prelude::*};

scenarios! {
    same: [
        a_group_is_taken_and_deleted_with_its_parameters_and_secret,
        a_member_is_looked_up_and_never_created_or_deleted,
        groups_are_not_touched_with_the_gate_off,
    ],
    differs: [
        a_slow_group_is_polled_and_its_list_follows_the_driver,
        a_refused_group_backs_off,
        an_imported_group_is_polled_until_it_is_ready,
        a_member_is_not_called_ready_by_a_driver_that_cannot_list,
        a_node_finds_the_group_class_although_it_has_no_label,
        absent_crds_are_reported_once_and_served_when_they_appear @ Alone,
        groups_are_served_at_the_version_that_the_cluster_has @ Alone,
    ],
}

const GATE: &str = "--feature-gates=CSIVolumeGroupSnapshot=true";
const GROUP_FINALIZER: &str = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshotcontent-bound-protection";
const GROUP_BEING_DELETED: &str = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-deleted";
const GROUP_ID: &str = "id-groupsnapshot-uid-group";
/// They are not in the order of their names, so that a scenario sees whether the order is kept.
const VOLUMES: [&str; 2] = ["id-logs", VOLUME];

async fn prepare_groups(w: &World, class: Value) -> Result<Object> {
    prepare(w, json!({})).await?;
    w.driver.storage().add(VOLUMES[0], GIB)?;
    w.api.define_group_snapshots().await?;
    w.group_class(class).await
}

async fn start(w: &World, flags: &str) -> Result<Sidecar> {
    w.start(SNAPSHOTTER, &format!("{GATE} {flags}")).await
}

fn group_body(w: &World, name: &str) -> Value {
    let spec = json!({
        "driver": w.driver_name(),
        "deletionPolicy": "Delete",
        "source": {"volumeHandles": VOLUMES},
        "volumeGroupSnapshotClassName": w.own("class"),
        "volumeGroupSnapshotRef": {"namespace": w.name, "name": name, "uid": format!("uid-{name}")},
    });
    json!({"metadata": {"finalizers": [GROUP_FINALIZER]}, "spec": spec})
}

async fn group(w: &World, name: &str, special: Value) -> Result<Object> {
    w.api.create("VolumeGroupSnapshotContent", &w.own(name), merged(group_body(w, name), special)).await
}

async fn release_group(group: &Object) -> Result<()> {
    group.patch(annotated(GROUP_BEING_DELETED, "yes")).await?;
    group.delete_and_wait().await
}

/// The content that the snapshot controller makes for the snapshot `cut-member` of a group, before it has a status.
async fn member(w: &World) -> Result<Object> {
    w.driver.storage().take_snapshot("member", VOLUME, GROUP_ID)?;
    let mut member = annotated("groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle", GROUP_ID);
    member["spec"] = json!({"volumeSnapshotClassName": null});
    content(w, "member", member).await
}

fn member_status() -> Value {
    json!({"snapshotHandle": "cut-member", "volumeGroupSnapshotHandle": GROUP_ID, "readyToUse": false})
}

fn listed(group: &Value, field: &str) -> Value {
    group["status"]["volumeSnapshotInfoList"].as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

async fn a_group_is_taken_and_deleted_with_its_parameters_and_secret(w: &mut World) -> Result<()> {
    let parameters = merged(secret_parameters(w, "group-snapshotter-secret", "unread"), json!({"tier": "cold"}));
    prepare_groups(w, json!({"parameters": parameters})).await?;
    w.secret("account", "hunter2").await?;
    // A driver that does not answer this is asked for groups all the same.
    w.driver.script::<GroupControllerGetCapabilitiesRequest>(|_| Act::fail(Code::Unimplemented));
    let snapshotter = start(w, "--extra-create-metadata").await?;
    let group = group(w, "group", naming_secret(w, "groupsnapshot", "account")).await?;
    let ready = group.until_field(READY, true).await?;

    let request = w.driver.call::<CreateGroup>(1).await?;
    assert_eq!((&*request.name, json!(request.source_volume_ids)), ("groupsnapshot-uid-group", json!(VOLUMES)));
    let expected = json!({
        "tier": "cold",
        "csi.storage.k8s.io/volumegroupsnapshot/name": "group",
        "csi.storage.k8s.io/volumegroupsnapshot/namespace": w.name,
        "csi.storage.k8s.io/volumegroupsnapshotcontent/name": group.name,
    });
    assert_eq!((json!(request.parameters), request.secrets), (expected, secret_data("hunter2")));
    let members = stored_snapshots(w);
    let seconds = w.driver.storage().snapshots[&members[0]].creation_time.unwrap().seconds;
    assert_eq!(ready["status"]["creationTime"], jiff::Timestamp::from_second(seconds)?.to_string());
    assert_eq!(ready["status"]["volumeGroupSnapshotHandle"], GROUP_ID);
    assert_eq!(
        ["snapshotHandle", "volumeHandle", "restoreSize"].map(|field| listed(&ready, field)),
        [json!(members), json!([VOLUME, VOLUMES[0]]), json!([GIB, GIB])]
    );

    release_group(&group).await?;
    let expected =
        DeleteGroup { group_snapshot_id: GROUP_ID.into(), snapshot_ids: members, secrets: secret_data("hunter2") };
    assert_eq!((w.driver.call::<DeleteGroup>(1).await?, stored_snapshots(w).len()), (expected, 0));
    snapshotter.until_idle("csi-snapshotter-groupsnapshotcontent").await
}

async fn a_member_is_looked_up_and_never_created_or_deleted(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let snapshotter = w.start(SNAPSHOTTER, "--resync-period=5s").await?;
    let member = member(w).await?;
    until_reconciled(w, &snapshotter, json!({})).await?;
    assert_eq!(member.read().await?["status"], Value::Null);
    member.patch_status(member_status()).await?;
    member.until_field(READY, true).await?;
    release_and_wait(&member).await?;
    assert_eq!((w.driver.count::<CreateSnapshot>(), w.driver.count::<DeleteSnapshot>()), (0, 0));
    Ok(())
}

async fn groups_are_not_touched_with_the_gate_off(w: &mut World) -> Result<()> {
    prepare_groups(w, json!({})).await?;
    group(w, "group", json!({})).await?;
    let (snapshotter, proxy) =
        w.start_behind_proxy(SNAPSHOTTER, "--feature-gates=CSIVolumeGroupSnapshot=false").await?;
    until_reconciled(w, &snapshotter, json!({})).await?;
    assert!(proxy.seen(&["groupsnapshot"]).is_empty());
    assert_eq!(w.driver.count::<GroupControllerGetCapabilitiesRequest>(), 0);
    Ok(())
}

async fn a_slow_group_is_polled_and_its_list_follows_the_driver(w: &mut World) -> Result<()> {
    prepare_groups(w, json!({})).await?;
    w.driver.storage().is_uploading = true;
    let _snapshotter = start(w, QUICK_RETRIES).await?;
    let group = group(w, "group", json!({})).await?;
    w.driver.call::<CreateGroup>(2).await?;
    let uploading = group.read().await?;
    w.driver.call::<CreateGroup>(w.driver.count::<CreateGroup>() + MARKER_CALLS).await?;
    assert_eq!((listed(&uploading, "readyToUse"), &group.read().await?), (json!([false, false]), &uploading));
    w.driver.storage().is_uploading = false;
    assert_eq!(listed(&group.until_field(READY, true).await?, "readyToUse"), json!([true, true]));
    Ok(())
}

async fn a_refused_group_backs_off(w: &mut World) -> Result<()> {
    prepare_groups(w, json!({})).await?;
    w.driver.storage().is_uploading = true;
    let _snapshotter = start(w, NO_RETRIES).await?;
    let refused = group(w, "refused", json!({"spec": {"source": {"volumeHandles": ["id-absent"]}}})).await?;
    refused.event("GroupSnapshotCreationFailed", "id-absent").await?;
    let slow = group(w, "slow", json!({})).await?;
    slow.until_field(READY, false).await?;
    // This marker comes after all of the snapshotter's writes to the two.
    let marker = group(w, "marker", json!({"spec": {"volumeGroupSnapshotClassName": null}})).await?;
    until_error(&marker, "names no").await?;
    release_group(&marker).await?;
    assert_eq!(w.driver.count::<CreateGroup>(), 2);
    release_group(&refused).await?;
    assert_eq!(w.driver.count::<DeleteGroup>(), 0);
    Ok(())
}

async fn an_imported_group_is_polled_until_it_is_ready(w: &mut World) -> Result<()> {
    let template = secret_parameters(w, "group-snapshotter-get-secret", "${volumegroupsnapshotcontent.name}");
    prepare_groups(w, json!({"parameters": template})).await?;
    w.secret(&w.own("old"), "getter").await?;
    w.driver.storage().is_uploading = true;
    w.driver.storage().take_snapshot("member", VOLUME, GROUP_ID)?;
    let _snapshotter = start(w, QUICK_RETRIES).await?;
    let handles = json!({"volumeGroupSnapshotHandle": GROUP_ID, "volumeSnapshotHandles": ["cut-member"]});
    let source = json!({"volumeHandles": null, "groupSnapshotHandles": handles});
    let group = group(w, "old", json!({"spec": {"source": source}})).await?;
    let (group_snapshot_id, snapshot_ids) = (GROUP_ID.into(), vec!["cut-member".into()]);
    let expected = GetGroup { group_snapshot_id, snapshot_ids, secrets: secret_data("getter") };
    assert_eq!(w.driver.call::<GetGroup>(3).await?, expected);
    w.driver.storage().is_uploading = false;
    assert_eq!(group.until_field(READY, true).await?["status"]["volumeSnapshotInfoList"], Value::Null);
    release_group(&group).await?;
    assert_eq!((stored_snapshots(w).len(), w.driver.count::<CreateGroup>()), (0, 0));
    Ok(())
}

async fn a_member_is_not_called_ready_by_a_driver_that_cannot_list(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.driver.storage().controller.remove(&ControllerRpc::ListSnapshots);
    let member = member(w).await?;
    member.patch_status(member_status()).await?;
    let snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    until_reconciled(w, &snapshotter, json!({})).await?;
    assert_eq!(member.read().await?["status"], member_status());
    Ok(())
}

async fn a_node_finds_the_group_class_although_it_has_no_label(w: &mut World) -> Result<()> {
    prepare_groups(w, json!({})).await?;
    let launch = w.launch(SNAPSHOTTER).await?.flags(GATE).flags("--node-deployment");
    let _snapshotter = launch.env("NODE_NAME", "here").start().await?;
    let labels = json!({"snapshot.storage.kubernetes.io/managed-by": "here"});
    group(w, "group", json!({"metadata": {"labels": labels}})).await?.until_field(READY, true).await.map(drop)
}

async fn absent_crds_are_reported_once_and_served_when_they_appear(w: &mut World) -> Result<()> {
    prepare_driver(w)?;
    let (snapshotter, proxy) = w.start_behind_proxy(SNAPSHOTTER, &format!("{GATE} --leader-election")).await?;
    // It has then looked for the group CRDs a second time.
    proxy.until_seen(&["GET /apis/groupsnapshot.storage.k8s.io/v1beta2"], 2).await?;
    for path in ["/healthz", "/readyz", "/healthz/leader-election"] {
        assert_eq!(snapshotter.get(path)?.0, 200);
    }
    prepare(w, json!({})).await?;
    ready_content(w, "snap", json!({})).await?;

    w.api.define_group_snapshots().await?;
    w.group_class(json!({})).await?;
    group(w, "group", json!({"spec": {"source": {"volumeHandles": [VOLUME]}}})).await?.until_field(READY, true).await?;
    let warnings = warnings(&snapshotter);
    assert!(warnings.len() == 2 && warnings.iter().all(|line| line.contains("not installed")), "{warnings:?}");
    Ok(())
}

async fn groups_are_served_at_the_version_that_the_cluster_has(w: &mut World) -> Result<()> {
    const VERSION: &str = "groupsnapshot.storage.k8s.io/v1beta2";
    prepare(w, json!({})).await?;
    w.driver.storage().add(VOLUMES[0], GIB)?;
    w.api.define_group_snapshots_at("v1beta2").await?;
    let class = json!({"driver": w.driver_name(), "deletionPolicy": "Delete"});
    for (kind, name, body) in
        [("VolumeGroupSnapshotClass", "class", class), ("VolumeGroupSnapshotContent", "group", group_body(w, "group"))]
    {
        let body = merged(body, json!({"apiVersion": VERSION, "kind": kind, "metadata": {"name": w.own(name)}}));
        w.api.call(Method::POST, &w.api.collection(kind).replace("/v1/", "/v1beta2/"), Some(&body)).await?;
    }
    let snapshotter = start(w, "").await?;
    let group = w.api.object("VolumeGroupSnapshotContent", &w.own("group")).at_version("v1beta2");
    group.until_field(READY, true).await?;
    release_group(&group).await?;
    assert_eq!((stored_snapshots(w).len(), warnings(&snapshotter)), (0, Vec::new()));
    Ok(())
}
