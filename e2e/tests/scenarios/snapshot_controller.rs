//! The snapshot controller as a process: its start, its Lease, its metrics, and objects that it cannot use.

use crate::{prelude::*, snapshot_fixtures::*};

scenarios! {
    differs: [
        the_controller_exits_without_its_crds_and_starts_if_they_come_in_time @ Alone,
        the_command_lines_that_vendors_ship_start_and_a_signal_ends_them @ Alone,
        one_bad_object_stops_no_other @ Alone,
        the_metrics_count_each_operation_once @ Alone,
    ],
}

const DURATIONS: &str = "snapshot_controller_operation_total_seconds_count";
const IN_FLIGHT: &str = "snapshot_controller_operations_in_flight";

async fn the_controller_exits_without_its_crds_and_starts_if_they_come_in_time(w: &mut World) -> Result<()> {
    let exits = async |w: &World, flags: &str, cause: &str| {
        let controller = w.launch(SnapshotController).await?.flags(flags).spawn()?;
        assert_eq!(controller.exit_code().await?, Some(1));
        assert!(controller.log().lines().last().is_some_and(|line| line.contains(cause)), "{}", controller.log());
        anyhow::Ok(())
    };
    exits(w, "--retry-crd-interval-max=3s --leader-election", "volumesnapshots").await?;
    exits(w, "--worker-threads=0", "worker-threads").await?;
    let patient = w.start(SnapshotController, "--retry-crd-interval-max=10m").await?;
    patient.until_logged("Waiting for the snapshot CRDs").await?;
    prepare(w).await?;
    ready_snapshot(w, "snap", json!({})).await.map(drop)
}

async fn the_command_lines_that_vendors_ship_start_and_a_signal_ends_them(w: &mut World) -> Result<()> {
    prepare(w).await?;
    w.api.define_group_snapshots().await?;
    w.grant(SnapshotController, "nodes", "get list watch").await?;
    let elected = format!("--v=2 --leader-election=true --leader-election-namespace={}", w.name);
    let busy = format!("{elected} --kube-api-qps=100 --kube-api-burst=200 --retry-interval-max=30m");
    let lines = [
        (format!("{busy} --worker-threads=250"), 0),
        (busy, 0),
        (elected, 0),
        ("--v=5 --leader-election=true --enable-distributed-snapshotting".into(), 0),
        ("--v=5".into(), 0),
        ("--feature-gates=CSIVolumeGroupSnapshot=false".into(), 0),
        ("--enable-volume-group-snapshots=true".into(), 1),
    ];
    for (number, (flags, warnings)) in lines.into_iter().enumerate() {
        let controller = w.start(SnapshotController, &flags).await?;
        ready_snapshot(w, &format!("snap-{number}"), json!({})).await?;
        if flags.contains("--leader-election") {
            let lease = w.api.object("Lease", "snapshot-controller-leader").read().await?;
            assert_ne!(text(&lease["spec"]["holderIdentity"]), "");
            assert_eq!(controller.get("/healthz/leader-election")?.0, 200);
        }
        let serves_groups = controller.metric("workqueue_depth", &["group-snapshot"]).is_some();
        assert_eq!(serves_groups, !flags.contains("Snapshot=false"));
        controller.signal(if number % 2 == 0 { Signal::INT } else { Signal::TERM })?;
        assert_eq!(controller.exit_code().await?, Some(0));
        let log = controller.log();
        assert_eq!(log.lines().filter(|line| line.starts_with('W')).count(), warnings, "{log}");
    }
    Ok(())
}

async fn one_bad_object_stops_no_other(w: &mut World) -> Result<()> {
    w.api.define_lax_snapshots().await?;
    w.snapshot_class(json!({})).await?;
    w.bound_claim("data", json!({})).await?;
    w.api.create("VolumeSnapshot", "garbled", json!({"spec": {"source": 7}})).await?;
    w.api.create("VolumeSnapshotContent", "garbled", json!({"spec": {"driver": []}})).await?;
    w.api.create("VolumeSnapshotClass", "garbled", json!({"parameters": "none"})).await?;
    let controller = w.start(SnapshotController, NO_RETRIES).await?;

    let both = json!({"spec": {"source": {"volumeSnapshotContentName": "also"}}});
    until_failed(&w.snapshot("both", "data", both).await?, "SnapshotValidationError", "exactly one").await?;
    let empty = w.api.create("VolumeSnapshot", "empty", json!({})).await?;
    until_failed(&empty, "SnapshotValidationError", "exactly one").await?;
    for (name, claim) in [("blank", ""), ("path", "../data"), ("query", "data?watch=true")] {
        let snapshot = w.snapshot(name, claim, json!({})).await?;
        until_failed(&snapshot, "SnapshotContentCreationFailed", "does not exist").await?;
    }
    let content = w.imported_content("two", json!({"spec": {"source": {"volumeHandle": "id-data"}}})).await?;
    content.event("ContentValidationError", "exactly one").await?;
    until_failed(&w.imported_snapshot("two", json!({})).await?, "SnapshotHandleSet", "both sources").await?;

    let default = json!({"snapshot.storage.kubernetes.io/is-default-class": "true"});
    w.named_snapshot_class("default", json!({"metadata": {"annotations": default}})).await?;
    let snapshot = w.snapshot("good", "data", json!({"spec": {"volumeSnapshotClassName": null}})).await?;
    let content = w.content_of(&snapshot).await?;
    content.patch_status(json!({"error": {}, "creationTime": i64::MIN, "restoreSize": -1})).await?;
    snapshot.until_field("/status/error", json!({})).await?;
    make_ready(w, &snapshot).await?;
    snapshot.delete().await?;
    release(&content).await?;
    snapshot.until_gone().await?;
    controller.ensure_running()
}

async fn the_metrics_count_each_operation_once(w: &mut World) -> Result<()> {
    let (controller, _) = set_up(w, "").await?;
    let counted = async |operation: &str, kind: &str, status: &str| {
        let labels = [
            format!("driver_name=\"{}\"", w.driver_name()),
            format!("operation_name=\"{operation}\""),
            format!("snapshot_type=\"{kind}\""),
            format!("operation_status=\"{status}\""),
        ];
        controller.until_metric(DURATIONS, &labels.each_ref().map(String::as_str), 1).await
    };
    assert_eq!(controller.metric(IN_FLIGHT, &[]), Some(0.));
    let snapshot = w.snapshot("snap", "data", json!({})).await?;
    let content = w.content_of(&snapshot).await?;
    controller.until_metric(IN_FLIGHT, &[], 2).await?;
    report(&content, false).await?;
    counted("CreateSnapshot", "dynamic", "success").await?;
    snapshot.delete().await?;
    release(&content).await?;
    counted("CreateSnapshotAndReady", "dynamic", "cancel").await?;
    counted("DeleteSnapshot", "dynamic", "success").await?;

    w.imported_content("imported", json!({})).await?;
    make_ready(w, &w.imported_snapshot("imported", json!({})).await?).await?;
    counted("CreateSnapshotAndReady", "pre-provisioned", "success").await?;
    assert_eq!((controller.metric(DURATIONS, &[]), controller.metric(IN_FLIGHT, &[])), (Some(5.), Some(0.)));
    for operation in ["operation=\"volume-snapshot\"", "operation=\"delete-volume-snapshot\""] {
        controller.until_metric("csi_sidecar_request_duration_seconds_count", &[operation], 1).await?;
    }
    assert_eq!((controller.get("/healthz")?.0, controller.get("/readyz")?.0), (200, 200));
    Ok(())
}
