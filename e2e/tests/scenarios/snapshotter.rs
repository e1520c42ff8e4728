//! csi-snapshotter takes, imports and deletes snapshots.

use outrigger_e2e::{life_cycle::Narrator, snapshot_life};
use outrigger_proto::csi::GetPluginInfoRequest;

use crate::{contents::*, prelude::*};

scenarios! {
    same: [
        a_snapshot_is_taken_and_deleted_with_its_parameters_and_secret,
        a_retained_snapshot_stays_and_the_policy_is_read_at_the_deletion,
        a_deleted_content_stays_until_the_controller_releases_it,
        an_import_is_looked_up_with_the_list_secret_until_it_is_ready,
        an_import_is_trusted_if_the_driver_cannot_list,
        a_refused_snapshot_shows_its_error_and_goes_without_a_delete_call,
        other_drivers_contents_are_left_alone,
        each_node_serves_the_contents_that_have_its_label,
        a_file_comes_back_from_a_snapshot_of_a_deleted_volume @ Alone,
    ],
    differs: [
        a_snapshots_life_takes_two_calls_and_six_requests,
        an_unbound_import_that_was_never_looked_up_is_deleted_if_the_driver_has_it,
        a_secret_that_appears_ends_the_back_off_of_a_snapshot,
        a_failed_delete_says_why_and_changes_no_status,
        others_annotations_and_finalizers_are_left_alone,
        a_policy_that_changes_behind_a_stalled_watch_keeps_the_snapshot,
        a_content_that_does_not_decode_holds_up_no_other,
    ],
}

async fn a_snapshot_is_taken_and_deleted_with_its_parameters_and_secret(w: &mut World) -> Result<()> {
    let parameters = merged(secret_parameters(w, "snapshotter-secret", "unread"), json!({"tier": "cold"}));
    prepare(w, json!({"parameters": parameters})).await?;
    w.secret("account", "hunter2").await?;
    let flags = "--extra-create-metadata --snapshot-name-prefix=pre --snapshot-name-uuid-length=5 -v=5";
    let snapshotter = w.start(SNAPSHOTTER, flags).await?;
    let content = ready_content(w, "snap", naming_secret(w, "snapshot", "account")).await?;

    let request = w.driver.call::<CreateSnapshot>(1).await?;
    assert_eq!((&*request.name, &*request.source_volume_id), ("pre-uidsn", VOLUME));
    let expected = json!({
        "tier": "cold",
        "csi.storage.k8s.io/volumesnapshot/name": "snap",
        "csi.storage.k8s.io/volumesnapshot/namespace": w.name,
        "csi.storage.k8s.io/volumesnapshotcontent/name": content.name,
    });
    assert_eq!((json!(request.parameters), request.secrets), (expected, secret_data("hunter2")));
    let time = w.driver.storage().snapshots["cut-pre-uidsn"].creation_time.unwrap();
    let time = time.seconds * 1_000_000_000 + i64::from(time.nanos);
    assert_eq!(
        content.read().await?["status"],
        json!({"snapshotHandle": "cut-pre-uidsn", "readyToUse": true, "creationTime": time, "restoreSize": GIB})
    );

    release_and_wait(&content).await?;
    let request = w.driver.call::<DeleteSnapshot>(1).await?;
    assert_eq!((&*request.snapshot_id, request.secrets), ("cut-pre-uidsn", secret_data("hunter2")));
    assert!(stored_snapshots(w).is_empty() && !snapshotter.log().contains("hunter2"));
    Ok(())
}

async fn a_retained_snapshot_stays_and_the_policy_is_read_at_the_deletion(w: &mut World) -> Result<()> {
    let class = prepare(w, json!({})).await?;
    let _snapshotter = w.start(SNAPSHOTTER, "").await?;
    let policy = |policy| json!({"spec": {"deletionPolicy": policy}});
    let kept = ready_content(w, "kept", policy("Delete")).await?;
    let deleted = ready_content(w, "deleted", policy("Retain")).await?;
    class.delete().await?;
    for (content, last) in [(kept, "Retain"), (deleted, "Delete")] {
        content.patch(policy(last)).await?;
        release_and_wait(&content).await?;
    }
    assert_eq!(stored_snapshots(w), [id_of("kept")]);
    Ok(())
}

async fn a_deleted_content_stays_until_the_controller_releases_it(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = ready_content(w, "snap", json!({})).await?;
    content.delete().await?;
    until_reconciled(w, &snapshotter, json!({})).await?;
    assert!(holds(&content.read().await?, FINALIZER) && w.driver.count::<DeleteSnapshot>() == 0);
    content.patch(annotated(BEING_DELETED, "any value")).await?;
    content.until_gone().await?;
    assert!(stored_snapshots(w).is_empty());
    Ok(())
}

async fn an_import_is_looked_up_with_the_list_secret_until_it_is_ready(w: &mut World) -> Result<()> {
    let template = secret_parameters(w, "snapshotter-list-secret", "${volumesnapshotcontent.name}");
    let class = prepare(w, json!({"parameters": template})).await?;
    w.secret(&w.own("old"), "lister").await?;
    let _snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    let mut import = importing("cut-old");
    import["spec"]["volumeSnapshotClassName"] = json!(class.name);
    let content = content(w, "old", import).await?;
    until_error(&content, "cut-old").await?;
    content.event("SnapshotContentCheckandUpdateFailed", "cut-old").await?;

    w.driver.storage().is_uploading = true;
    w.driver.storage().take_snapshot("old", VOLUME, "")?;
    assert_eq!(content.until_field("/status/snapshotHandle", "cut-old").await?["status"]["readyToUse"], false);
    w.driver.storage().is_uploading = false;
    let ready = content.until_field(READY, true).await?;
    assert_eq!([&ready["status"]["restoreSize"], &ready["status"]["error"]], [&json!(GIB), &Value::Null]);
    let expected =
        ListSnapshots { snapshot_id: "cut-old".into(), secrets: secret_data("lister"), ..Default::default() };
    assert_eq!((w.driver.call::<ListSnapshots>(1).await?, w.driver.count::<CreateSnapshot>()), (expected, 0));
    Ok(())
}

async fn an_import_is_trusted_if_the_driver_cannot_list(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.driver.storage().controller.remove(&ControllerRpc::ListSnapshots);
    let _snapshotter = w.start(SNAPSHOTTER, "").await?;
    let mut unbound = importing("cut-old");
    unbound["spec"]["volumeSnapshotRef"] = json!({"uid": null});
    let content = ready_content(w, "old", unbound).await?;
    let status = content.read().await?["status"].take();
    assert!(status["creationTime"].as_i64() > Some(0) && status["restoreSize"].is_null(), "{status}");
    // An unbound import needs no word from the snapshot controller.
    content.delete_and_wait().await?;
    assert_eq!(w.driver.call::<DeleteSnapshot>(1).await?.snapshot_id, "cut-old");
    assert_eq!(w.driver.count::<ListSnapshots>(), 0);
    Ok(())
}

async fn a_refused_snapshot_shows_its_error_and_goes_without_a_delete_call(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.driver.script::<CreateSnapshot>(|_| Act::fail(Code::Internal));
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = content(w, "snap", json!({})).await?;
    let failed = until_error(&content, "code = Internal desc = scripted failure").await?;
    assert!(!is_marked(&failed) && failed["status"]["readyToUse"] == false, "{failed}");
    let event = content.event("SnapshotCreationFailed", "scripted failure").await?;
    assert_eq!(event["source"]["component"], format!("csi-snapshotter {}", w.driver_name()));
    assert_eq!([&event["type"], &event["involvedObject"]["kind"]], ["Warning", "VolumeSnapshotContent"]);
    release_and_wait(&content).await?;
    assert_eq!(w.driver.count::<DeleteSnapshot>(), 0);
    Ok(())
}

async fn other_drivers_contents_are_left_alone(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let class = w.named_snapshot_class("other", json!({"driver": "other.outrigger.test"})).await?;
    let snapshotter = w.start(SNAPSHOTTER, "").await?;
    let contents = [
        content(w, "by-driver", json!({"spec": {"driver": "other.outrigger.test"}})).await?,
        content(w, "by-class", json!({"spec": {"volumeSnapshotClassName": class.name}})).await?,
    ];
    until_reconciled(w, &snapshotter, json!({})).await?;
    for content in contents {
        assert_eq!(content.read().await?["status"], Value::Null);
    }
    assert_eq!(w.driver.count::<CreateSnapshot>(), 0);
    Ok(())
}

async fn each_node_serves_the_contents_that_have_its_label(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let on = |node| json!({"metadata": {"labels": {"snapshot.storage.kubernetes.io/managed-by": node}}});
    let launch = w.launch(SNAPSHOTTER).await?.flags("--node-deployment").flags(NO_RETRIES);
    let snapshotter = launch.env("NODE_NAME", "here").start().await?;
    let (there, unlabelled) = (content(w, "there", on("there")).await?, content(w, "none", json!({})).await?);
    let here = ready_content(w, "here", on("here")).await?;
    until_reconciled(w, &snapshotter, on("here")).await?;
    assert_eq!(stored_snapshots(w), [id_of("here")]);
    unlabelled.patch(on("here")).await?;
    unlabelled.until_field(READY, true).await?;
    release_and_wait(&here).await?;

    // A sidecar without the flag takes every content.
    let _central = w.start(SNAPSHOTTER, "").await?;
    there.until_field(READY, true).await.map(drop)
}

async fn a_snapshots_life_takes_two_calls_and_six_requests(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    // With groups on, the requests that look for their CRDs would be counted too.
    let (snapshotter, proxy) =
        w.start_behind_proxy(SNAPSHOTTER, "--feature-gates=CSIVolumeGroupSnapshot=false").await?;
    for watch in ["volumesnapshotclasses?watch", "volumesnapshotcontents?watch"] {
        proxy.until_seen(&[watch], 1).await?;
    }
    let (calls, requests) = (w.driver.callers().len(), proxy.seen(&[]).len());
    release_and_wait(&ready_content(w, "snap", json!({})).await?).await?;
    for operation in ["snapshot", "delete-snapshot"] {
        let label = format!("operation=\"{operation}\"");
        snapshotter.until_metric("csi_sidecar_request_duration_seconds_count", &[&label], 1).await?;
    }
    snapshotter.until_idle(QUEUE).await?;
    assert_eq!((w.driver.callers().len() - calls, proxy.seen(&[]).len() - requests), (2, 6));

    let driver = format!("driver_name=\"{}\"", w.driver_name());
    let created = [&*driver, "/csi.v1.Controller/CreateSnapshot", "grpc_status_code=\"OK\""];
    snapshotter.until_metric("csi_sidecar_operations_seconds_count", &created, 1).await?;
    let native = [&created[..], &["migrated=\"false\""]].concat();
    snapshotter.until_metric("csi_sidecar_duration_seconds_count", &native, 1).await?;
    snapshotter.until_metric("csi_sidecar_oldest_waiting_seconds", &["operation=\"snapshot\""], 0).await?;
    assert_eq!(snapshotter.metric("csi_sidecar_operations_seconds_count", &["unknown-driver"]), Some(1.));
    assert_eq!(snapshotter.metric("csi_sidecar_operations_seconds_count", &["migrated"]), None);
    assert_eq!(w.driver.callers()[0].0, <GetPluginInfoRequest as outrigger_proto::Rpc>::PATH);
    assert_eq!([snapshotter.get("/healthz")?.0, snapshotter.get("/readyz")?.0], [200, 200]);
    Ok(())
}

async fn an_unbound_import_that_was_never_looked_up_is_deleted_if_the_driver_has_it(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.driver.storage().take_snapshot("alone", VOLUME, "")?;
    w.driver.storage().take_snapshot("member", VOLUME, "group")?;
    let mut contents = Vec::new();
    for name in ["alone", "member", "absent"] {
        let unbound = json!({"spec": {"volumeSnapshotRef": {"uid": ""}}});
        contents.push(content(w, name, merged(importing(&format!("cut-{name}")), unbound)).await?);
        contents.last().unwrap().delete().await?;
    }
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    for content in contents {
        content.until_gone().await?;
    }
    assert_eq!((stored_snapshots(w), w.driver.count::<DeleteSnapshot>()), (vec!["cut-member".into()], 1));
    Ok(())
}

async fn a_failed_delete_says_why_and_changes_no_status(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let secret = w.secret("account", "hunter2").await?;
    let _snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    let content = ready_content(w, "snap", naming_secret(w, "snapshot", "account")).await?;
    let status = content.read().await?["status"].take();
    secret.delete().await?;
    release(&content).await?;
    content.event("SnapshotDeleteError", &format!("{}/account", w.name)).await?;
    assert_eq!(w.driver.count::<DeleteSnapshot>(), 0);

    w.driver.script::<DeleteSnapshot>(|_| Act::Fail(Code::FailedPrecondition, "a clone needs it".into()));
    w.secret("account", "hunter2").await?;
    w.driver.call::<DeleteSnapshot>(2).await?;
    assert_eq!(content.read().await?["status"], status);
    let refused = ready_content(w, "second", json!({})).await?;
    release(&refused).await?;
    refused.event("SnapshotDeleteError", "a clone needs it").await?;
    w.driver.release();
    content.until_gone().await
}

async fn others_annotations_and_finalizers_are_left_alone(w: &mut World) -> Result<()> {
    const BACKUP: &str = "backup.example.com/hold";
    prepare(w, json!({})).await?;
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    w.driver.script::<CreateSnapshot>(|_| Act::Hold);
    let content = content(w, "snap", json!({})).await?;
    w.driver.call::<CreateSnapshot>(1).await?;
    content.patch(annotated(BACKUP, "daily")).await?;
    content.patch(json!({"metadata": {"finalizers": [FINALIZER, BACKUP]}})).await?;
    w.driver.release();
    content.until_field(READY, true).await?;

    release(&content).await?;
    let left = content.until_field("/metadata/finalizers", json!([BACKUP])).await?;
    assert_eq!(left["metadata"]["annotations"], json!({BACKUP: "daily", BEING_DELETED: "yes"}));
    assert_eq!((&left["status"], w.driver.count::<CreateSnapshot>()), (&json!({}), 1));
    Ok(())
}

async fn a_policy_that_changes_behind_a_stalled_watch_keeps_the_snapshot(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.secret("account", "hunter2").await?;
    let (_snapshotter, proxy) = w.start_behind_proxy(SNAPSHOTTER, NO_RETRIES).await?;
    let content = ready_content(w, "snap", naming_secret(w, "snapshot", "account")).await?;
    proxy.judge_once(&["/secrets/account"], Verdict::HoldRequest);
    release(&content).await?;
    proxy.until_holding(1).await?;
    proxy.stall_watches("volumesnapshotcontents").await?;
    content.patch(json!({"spec": {"deletionPolicy": "Retain"}})).await?;
    proxy.release();
    content.until_gone().await?;
    assert_eq!(stored_snapshots(w), [id_of("snap")]);
    Ok(())
}

async fn a_content_that_does_not_decode_holds_up_no_other(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let (bad, proxy) = (content(w, "bad", json!({})).await?, w.proxy(SNAPSHOTTER).await?);
    proxy.judge(crate::fixtures::undecodable("volumesnapshotcontents", bad.name.clone()));
    let snapshotter = w.start_through(&proxy, SNAPSHOTTER, "").await?;
    ready_content(w, "good", json!({})).await?;
    snapshotter.until_logged(&bad.name).await?;
    assert_eq!(stored_snapshots(w), [id_of("good")]);
    Ok(())
}

async fn a_file_comes_back_from_a_snapshot_of_a_deleted_volume(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    snapshot_life::on_control_plane(w, &mut Narrator::new(|_, _| {})).await.map(drop)
}

async fn a_secret_that_appears_ends_the_back_off_of_a_snapshot(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.grant(SNAPSHOTTER, "secrets", "get").await?;
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = content(w, "snap", naming_secret(w, "snapshot", "account")).await?;
    until_error(&content, "account").await?;
    w.secret("account", "hunter2").await?;
    content.until_field(READY, true).await?;
    assert_eq!(w.driver.call::<CreateSnapshot>(1).await?.secrets, secret_data("hunter2"));
    Ok(())
}
