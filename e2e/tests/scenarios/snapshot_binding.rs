//! How the snapshot controller gives a VolumeSnapshot its content, and what it copies back.

use crate::{prelude::*, snapshot_fixtures::*};

scenarios! {
    same: [
        a_dynamic_snapshot_gets_a_content_and_follows_it @ Alone,
        a_class_names_the_secret_through_templates @ Alone,
    ],
    differs: [
        the_one_default_class_of_the_driver_is_chosen @ Alone,
        an_import_binds_only_the_content_that_is_meant_for_it @ Alone,
        a_conflict_or_an_outage_never_reaches_the_status_but_a_refusal_does @ Alone,
        a_snapshot_that_was_cut_never_gets_a_second_content @ Alone,
        a_class_is_needed_only_to_make_the_content @ Alone,
    ],
}

async fn a_dynamic_snapshot_gets_a_content_and_follows_it(w: &mut World) -> Result<()> {
    let (_controller, claim) = set_up(w, QUICK_RETRIES).await?;
    let snapshot = w.snapshot("snap", "data", json!({"metadata": {"labels": {"not": "passed"}}})).await?;
    let content = w.content_of(&snapshot).await?;
    let uid = snapshot.uid().await?;
    assert_eq!(content.name, format!("snapcontent-{uid}"));
    let mut stored = content.until("its finalizer", |it| holds(it, PROTECTED)).await?;
    let version = stored["spec"]["volumeSnapshotRef"]["resourceVersion"].take();
    let reference = json!({
        "apiVersion": "snapshot.storage.k8s.io/v1",
        "kind": "VolumeSnapshot",
        "namespace": w.name,
        "name": "snap",
        "uid": uid,
        "resourceVersion": null,
    });
    let spec = json!({
        "driver": w.driver_name(),
        "deletionPolicy": "Delete",
        "source": {"volumeHandle": "id-data"},
        "sourceVolumeMode": "Filesystem",
        "volumeSnapshotClassName": w.own("class"),
        "volumeSnapshotRef": reference,
    });
    assert_eq!(stored["spec"], spec);
    assert!(
        version.is_string() && stored["metadata"]["labels"].is_null() && stored["metadata"]["annotations"].is_null()
    );
    let mut status = json!({"boundVolumeSnapshotContentName": content.name, "readyToUse": false});
    snapshot.until_field("/status", status.clone()).await?;
    snapshot.until_field("/metadata/finalizers", json!([SOURCE, BOUND])).await?;
    assert!(holds(&claim.read().await?, HELD));

    let error = json!({"message": "the storage is full", "time": CUT_AT});
    content.patch_status(json!({"error": error, "readyToUse": false})).await?;
    snapshot.until_field("/status/error", error).await?;
    report(&content, false).await?;
    status = merged(status, json!({"creationTime": CUT_AT, "restoreSize": "1536Mi"}));
    snapshot.until_field("/status", status.clone()).await?;
    assert!(holds(&claim.read().await?, HELD), "a snapshot that is only cut still needs its claim");
    report(&content, true).await?;
    snapshot.until_field("/status", merged(status, json!({"readyToUse": true}))).await?;
    until_held(&claim, false).await?;
    for reason in ["CreatingSnapshot", "SnapshotCreated", "SnapshotReady"] {
        let event = snapshot.event(reason, "snap").await?;
        assert_eq!((text(&event["type"]), text(&event["source"]["component"])), ("Normal", "snapshot-controller"));
    }
    Ok(())
}

async fn a_class_names_the_secret_through_templates(w: &mut World) -> Result<()> {
    let _controller = set_up(w, "--prevent-volume-mode-conversion=false").await?;
    let snapshot_with = async |name: &str, secret: Option<&str>, namespace: &str| {
        let [name_key, namespace_key] =
            ["name", "namespace"].map(|half| format!("csi.storage.k8s.io/snapshotter-secret-{half}"));
        let parameters = json!({name_key: secret, namespace_key: namespace});
        w.named_snapshot_class(name, json!({"parameters": parameters})).await?;
        w.snapshot(name, "data", of_class(w, name)).await
    };
    let template = "${volumesnapshot.name}.${volumesnapshotcontent.name}";
    let content = w.content_of(&snapshot_with("good", Some(template), "${volumesnapshot.namespace}").await?).await?;
    let stored = content.read().await?;
    let annotations = json!({
        "snapshot.storage.kubernetes.io/deletion-secret-name": format!("good.{}", content.name),
        "snapshot.storage.kubernetes.io/deletion-secret-namespace": w.name,
    });
    assert_eq!(stored["metadata"]["annotations"], annotations);
    assert!(stored["spec"]["sourceVolumeMode"].is_null());

    for (name, secret, namespace) in [
        ("half", None, "default"),
        ("unknown", Some("${pvc.name}"), "default"),
        ("chosen", Some("secret"), "${volumesnapshot.name}"),
        ("invalid", Some("Secret!"), "default"),
    ] {
        let snapshot = snapshot_with(name, secret, namespace).await?;
        let failed = until_failed(&snapshot, "SnapshotContentCreationFailed", "").await?;
        assert_eq!(failed["status"]["readyToUse"], false);
    }
    assert_eq!(w.api.list("VolumeSnapshotContent").await?.len(), 1);
    Ok(())
}

async fn the_one_default_class_of_the_driver_is_chosen(w: &mut World) -> Result<()> {
    const FAILED: &str = "SetDefaultSnapshotClassFailed";
    let _controller = set_up(w, "").await?;
    let default =
        |value| json!({"metadata": {"annotations": {"snapshot.storage.kubernetes.io/is-default-class": value}}});
    let classless = json!({"spec": {"volumeSnapshotClassName": null}});
    w.named_snapshot_class("foreign", merged(default("true"), json!({"driver": "other.test"}))).await?;
    w.named_snapshot_class("misspelt", default("True")).await?;
    let first = w.snapshot("first", "data", classless.clone()).await?;
    let failed = until_failed(&first, FAILED, "no default class").await?;
    assert!(failed["status"]["readyToUse"].is_null() && failed["metadata"]["finalizers"].is_null(), "{failed}");
    let earlier = w.named_snapshot_class("earlier", default("true")).await?;
    w.content_of(&first).await?;
    let bound = first.read().await?;
    assert_eq!(
        (text(&bound["spec"]["volumeSnapshotClassName"]), &bound["status"]["error"]),
        (&*earlier.name, &Value::Null)
    );

    let later = w.named_snapshot_class("later", merged(default("true"), json!({"deletionPolicy": "Retain"}))).await?;
    let second = w.snapshot("second", "data", classless.clone()).await?;
    until_failed(&second, FAILED, "2 default classes").await?;
    earlier.delete().await?;
    let content = w.content_of(&second).await?.read().await?;
    assert_eq!(content["spec"]["volumeSnapshotClassName"], later.name);
    assert_eq!(second.read().await?["metadata"]["finalizers"], json!([SOURCE]));
    until_failed(&w.snapshot("third", "absent", classless).await?, FAILED, "absent does not exist").await.map(drop)
}

async fn an_import_binds_only_the_content_that_is_meant_for_it(w: &mut World) -> Result<()> {
    let (controller, _) = set_up(w, "").await?;
    let snapshot = w.imported_snapshot("early", of_class(w, "class")).await?;
    assert_eq!(until_failed(&snapshot, "SnapshotContentMissing", "early").await?["status"]["readyToUse"], false);
    let content = w.imported_content("early", of_class(w, "replaced")).await?;
    make_ready(w, &snapshot).await?;
    let (stored, ready) = (content.read().await?, snapshot.read().await?);
    assert_eq!(stored["spec"]["volumeSnapshotRef"]["uid"], ready["metadata"]["uid"]);
    assert_eq!(stored["spec"]["volumeSnapshotClassName"], w.own("class"));
    assert!(holds(&stored, PROTECTED) && holds(&ready, BOUND) && ready["status"]["error"].is_null());

    let dynamic = json!({"source": {"snapshotHandle": null, "volumeHandle": "id-data"}});
    for (name, spec, reason) in [
        ("other-name", json!({"volumeSnapshotRef": {"name": "another"}}), "SnapshotContentMisbound"),
        ("other-namespace", json!({"volumeSnapshotRef": {"namespace": "default"}}), "SnapshotContentMisbound"),
        ("other-uid", json!({"volumeSnapshotRef": {"uid": "earlier"}}), "SnapshotContentMisbound"),
        ("dynamic", dynamic, "SnapshotContentMismatch"),
    ] {
        let content = w.imported_content(name, json!({"spec": spec})).await?;
        let before = content.read().await?;
        let snapshot = w.imported_snapshot(name, json!({})).await?;
        until_failed(&snapshot, reason, name).await?;
        snapshot.delete_and_wait().await?;
        let after = content.read().await?;
        assert!(after["spec"] == before["spec"] && !is_deleting(&after) && !is_marked(&after), "{after}");
    }
    // A content that names a UID may be a copy from another cluster. It is protected, and an unbound one is not.
    w.api
        .object("VolumeSnapshotContent", &w.own("other-uid"))
        .until("its finalizer", |it| holds(it, PROTECTED))
        .await?;
    controller.until_idle("snapshot-controller-content").await?;
    w.api.object("VolumeSnapshotContent", &w.own("other-name")).delete_and_wait().await
}

async fn a_conflict_or_an_outage_never_reaches_the_status_but_a_refusal_does(w: &mut World) -> Result<()> {
    let claim = prepare(w).await?;
    let (controller, proxy) = w.start_behind_proxy(SnapshotController, NO_RETRIES).await?;
    for (name, method, path) in [("a", "PUT", "/persistentvolumeclaims/data"), ("b", "PATCH", "/volumesnapshots/b")] {
        proxy.judge_once(&[method, path], Verdict::HoldRequest);
        let snapshot = w.snapshot(name, "data", json!({})).await?;
        proxy.until_holding(1).await?;
        for object in [&claim, &snapshot] {
            object.patch(json!({"metadata": {"annotations": {"backup": name}, "labels": {"backup": name}}})).await?;
        }
        proxy.release();
        w.content_of(&snapshot).await?;
        // Each error that reaches a status is also logged.
        assert!(!controller.log().lines().any(|line| line.starts_with('W')), "{}", controller.log());
        assert_eq!(claim.read().await?["metadata"]["annotations"]["backup"], name);
    }
    drop(controller);

    let refuse_creates = |code| {
        let is_create = |line: &str| line.starts_with("POST") && line.contains("/volumesnapshotcontents");
        let status = json!({"kind": "Status", "code": code, "message": "said the policy"});
        proxy.judge(move |line| if is_create(line) { Verdict::Json(code, status.clone()) } else { Verdict::Pass });
    };
    refuse_creates(500);
    let creates = proxy.seen(&["POST", "/volumesnapshotcontents"]).len();
    let _controller = w.start_through(&proxy, SnapshotController, QUICK_RETRIES).await?;
    let snapshot = w.snapshot("c", "data", json!({})).await?;
    proxy.until_seen(&["POST", "/volumesnapshotcontents"], creates + MARKER_CALLS).await?;
    assert!(snapshot.read().await?["status"].is_null());
    refuse_creates(422);
    until_failed(&snapshot, "SnapshotContentCreationFailed", "said the policy").await?;
    snapshot.event("CreateSnapshotContentFailed", "said the policy").await?;
    proxy.judge(|_| Verdict::Pass);
    w.content_of(&snapshot).await?;
    assert!(snapshot.read().await?["status"]["error"].is_null());
    Ok(())
}

async fn a_snapshot_that_was_cut_never_gets_a_second_content(w: &mut World) -> Result<()> {
    let (controller, claim) = set_up(w, "").await?;
    for (name, is_ready) in [("ready", true), ("uploading", false)] {
        let snapshot = w.snapshot(name, "data", json!({})).await?;
        let content = w.content_of(&snapshot).await?;
        report(&content, is_ready).await?;
        snapshot.until_field("/status/creationTime", CUT_AT).await?;
        content.purge().await?;
        let failed = until_failed(&snapshot, "SnapshotContentMissing", &content.name).await?;
        assert_eq!(failed["status"]["readyToUse"], false);
    }
    until_held(&claim, false).await?;
    drop(controller);
    let controller = w.start(SnapshotController, QUICK_RETRIES).await?;
    w.until_snapshots_reconciled(&controller).await?;
    assert_eq!(w.api.list("VolumeSnapshotContent").await?, [Value::Null; 0]);
    w.api.object("VolumeSnapshot", "ready").delete_and_wait().await
}

async fn a_class_is_needed_only_to_make_the_content(w: &mut World) -> Result<()> {
    let (controller, _) = set_up(w, "").await?;
    let uploading = w.snapshot("uploading", "data", of_class(w, "late")).await?;
    let failed = until_failed(&uploading, "GetSnapshotClassFailed", "late").await?;
    assert!(failed["status"]["readyToUse"].is_null() && failed["metadata"]["finalizers"].is_null(), "{failed}");
    let class = w.named_snapshot_class("late", json!({})).await?;
    w.content_of(&uploading).await?;
    let (ready, content) = ready_snapshot(w, "ready", of_class(w, "late")).await?;

    class.delete().await?;
    make_ready(w, &uploading).await?;
    // Upstream's controller leaves such an error for good.
    ready.patch_status(json!({"error": {"message": "the class is missing"}})).await?;
    ready.until_field("/status/error", Value::Null).await?;
    w.until_snapshots_reconciled(&controller).await?;
    let status = ready.read().await?["status"].take();
    assert!(status["readyToUse"] == true && status["error"].is_null(), "{status}");
    ready.delete().await?;
    release(&content).await?;
    ready.until_gone().await
}
