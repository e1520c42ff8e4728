//! Volumes that are filled from a snapshot, from another claim, or by a populator.

use crate::prelude::*;

scenarios! {
    same: [
        a_snapshot_is_held_while_it_is_restored,
        a_restore_into_another_volume_mode_needs_the_contents_annotation,
        a_flag_allows_any_restore_into_another_volume_mode,
        a_clone_source_is_held_until_it_is_deleted,
        a_populators_claim_is_left_alone,
        a_source_in_another_namespace_needs_the_feature_gate_and_a_reference_grant,
    ],
    differs: [
        cloning_protection_threads_limit_the_sources_released_at_once @ Alone,
        a_snapshot_is_held_for_the_last_of_its_restores @ Alone,
        a_source_waits_for_the_unfinished_volume_of_a_deleted_claim @ Alone,
        a_source_does_not_wait_for_a_volume_that_cannot_be_reached @ Alone,
        the_sweep_frees_snapshots_even_if_their_api_comes_later @ Alone,
        a_broken_watch_cannot_hide_a_restore_from_the_sweep @ Alone,
    ],
}

pub const SNAPSHOT_FINALIZER: &str = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";
pub const CLONE_FINALIZER: &str = "provisioner.storage.kubernetes.io/cloning-protection";

/// Creates a VolumeSnapshot that is ready to use, and returns it with its content.
pub async fn snapshot(w: &World, namespace: &str) -> Result<[Object; 2]> {
    enable(w, &[ControllerRpc::CreateDeleteSnapshot]);
    w.api.define_snapshots().await?;
    let status = json!({"boundVolumeSnapshotContentName": w.own("content"), "readyToUse": true, "restoreSize": "1Gi"});
    let spec = json!({"source": {"volumeSnapshotContentName": w.own("content")}, "newer": "field"});
    let snapshot = w.api.within(namespace).create("VolumeSnapshot", "snap", json!({"spec": spec})).await?;
    snapshot.patch_status(status).await?;
    let reference = json!({"namespace": namespace, "name": "snap", "uid": snapshot.uid().await?});
    let spec = json!({"volumeSnapshotRef": reference, "sourceVolumeMode": "Filesystem"});
    let content = w.imported_content("content", json!({"spec": spec})).await?;
    content.patch_status(json!({"snapshotHandle": "id-snap"})).await?;
    Ok([snapshot, content])
}

pub fn from_snapshot() -> Value {
    json!({"spec": {"dataSource": {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "snap"}}})
}

pub fn from_claim(name: &str) -> Value {
    json!({"spec": {"dataSource": {"kind": "PersistentVolumeClaim", "name": name}}})
}

/// Waits until the provisioner has reconciled every clone source that was deleted so far. It has one worker for them, so
/// it releases this marker after them.
async fn until_clone_sources_reconciled(w: &World) -> Result<()> {
    w.claim(
        "marker",
        json!({"metadata": {"finalizers": [CLONE_FINALIZER]}, "spec": {"storageClassName": w.own("none")}}),
    )
    .await?
    .delete_and_wait()
    .await
}

/// Waits until a sweep has reconciled every VolumeSnapshot so far, and has removed the finalizer from unused ones. The
/// sweep that finds the first marker queues them all, and its one worker comes to the second marker after them.
async fn until_swept(w: &World) -> Result<()> {
    for name in ["first-marker", "second-marker"] {
        let marker =
            w.api.create("VolumeSnapshot", name, json!({"metadata": {"finalizers": [SNAPSHOT_FINALIZER]}})).await?;
        marker.until_field("/metadata/finalizers", Value::Null).await?;
    }
    Ok(())
}

async fn a_snapshot_is_held_while_it_is_restored(w: &mut World) -> Result<()> {
    let [snapshot, _] = snapshot(w, &w.name).await?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let small = w.claim("small", merged(from_snapshot(), sized("1Mi"))).await?;
    small.event("ProvisioningFailed", "size").await?;
    small.delete_and_wait().await?;

    w.driver.play::<Create>(vec![
        Act::<Create>::Alter(|reply| reply.volume.as_mut().unwrap().content_source = None),
        Act::Hold,
    ]);
    let claim = w.claim("data", from_snapshot()).await?;
    assert_eq!(
        shown(&w.driver.call::<Create>(2).await?)["volume_content_source"],
        json!({"snapshot": {"snapshot_id": "id-snap"}})
    );
    assert!(holds(&snapshot.read().await?, SNAPSHOT_FINALIZER) && w.driver.count::<Delete>() == 1);
    w.driver.release();
    w.bound(&claim).await?;
    snapshot.until("the finalizer to go", |snapshot| !holds(snapshot, SNAPSHOT_FINALIZER)).await.map(drop)
}

async fn a_restore_into_another_volume_mode_needs_the_contents_annotation(w: &mut World) -> Result<()> {
    let [_, content] = snapshot(w, &w.name).await?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let claim = w.claim("data", merged(from_snapshot(), json!({"spec": {"volumeMode": "Block"}}))).await?;
    claim.event("ProvisioningFailed", "allow-volume-mode-change").await?;
    content
        .patch(
            json!({"metadata": {"annotations": {"snapshot.storage.kubernetes.io/allow-volume-mode-change": "true"}}}),
        )
        .await?;
    w.bound(&claim).await.map(drop)
}

async fn a_flag_allows_any_restore_into_another_volume_mode(w: &mut World) -> Result<()> {
    snapshot(w, &w.name).await?;
    let _provisioner = w.start(Provisioner, "--prevent-volume-mode-conversion=false").await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("data", merged(from_snapshot(), json!({"spec": {"volumeMode": "Block"}}))).await?).await.map(drop)
}

async fn a_clone_source_is_held_until_it_is_deleted(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::CloneVolume]);
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let (source, _) = w.bound_claim("source", json!({})).await?;
    w.bound(&w.claim("first", from_claim("source")).await?).await?;
    assert_eq!(
        shown(&w.driver.call::<Create>(1).await?)["volume_content_source"],
        json!({"volume": {"volume_id": "id-source"}})
    );
    assert!(holds(&source.read().await?, CLONE_FINALIZER));

    w.driver.script::<Create>(|_| Act::Hold);
    let before = w.driver.count::<Create>();
    let second = w.claim("second", from_claim("source")).await?;
    w.driver.call::<Create>(before + 1).await?;
    source.delete().await?;
    until_clone_sources_reconciled(w).await?;
    assert!(holds(&source.read().await?, CLONE_FINALIZER));
    w.driver.release();
    w.bound(&second).await?;
    source.until_gone().await
}

async fn cloning_protection_threads_limit_the_sources_released_at_once(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::CloneVolume]);
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, "--cloning-protection-threads=3").await?;
    let claims = format!("PUT /api/v1/namespaces/{}/persistentvolumeclaims/", w.name);
    let swallowed = claims.clone();
    proxy.judge(move |line| if line.starts_with(&swallowed) { Verdict::Swallow } else { Verdict::Pass });
    let mut sources = Vec::new();
    for number in 0..5 {
        let (source, _) = w.bound_claim(&format!("source{number}"), json!({})).await?;
        source.patch(json!({"metadata": {"finalizers": [CLONE_FINALIZER]}})).await?;
        sources.push(source);
    }
    // Binding can take seconds, and a write that hangs for that long gives its worker up.
    for source in sources {
        source.delete().await?;
    }
    wait::until("three releases", || proxy.seen(&[&claims]).len() >= 3).await?;
    provisioner.until_metric("workqueue_depth", &["name=\"cloning\""], 2).await?;
    assert_eq!(proxy.seen(&[&claims]).len(), 3);
    Ok(())
}

async fn a_populators_claim_is_left_alone(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let claim = w
        .claim("data", json!({"spec": {"dataSourceRef": {"apiGroup": "example.test", "kind": "Image", "name": "x"}}}))
        .await?;
    assert_eq!(claim.event("Provisioning", "populat").await?["source"]["component"], "external-provisioner");
    w.until_claims_reconciled(&provisioner).await?;
    assert!(w.driver.count::<Create>() == 0 && claim.events("ProvisioningFailed").await?.is_empty());
    Ok(())
}

async fn a_source_in_another_namespace_needs_the_feature_gate_and_a_reference_grant(w: &mut World) -> Result<()> {
    let there = w.api.create("Namespace", &w.own("there"), json!({})).await?.name;
    snapshot(w, &there).await?;
    w.api.define("ReferenceGrant").await?;
    w.grant(Provisioner, "referencegrants.gateway.networking.k8s.io", "get list watch").await?;
    let without_gate = w.start(Provisioner, "").await?;
    w.class(json!({})).await?;
    let reference = merged(from_snapshot()["spec"]["dataSource"].take(), json!({"namespace": there}));
    let claim = w.claim("data", json!({"spec": {"dataSourceRef": reference}})).await?;
    claim.event("ProvisioningFailed", "CrossNamespaceVolumeDataSource").await?;
    without_gate.kill();

    let _provisioner =
        w.start(Provisioner, "--feature-gates=CrossNamespaceVolumeDataSource=true --retry-interval-max=1s").await?;
    claim.event("ProvisioningFailed", &there).await?;
    let from = json!([{"group": "", "kind": "PersistentVolumeClaim", "namespace": w.name}]);
    let to = json!([{"group": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot"}]);
    w.api.within(&there).create("ReferenceGrant", "grant", json!({"spec": {"from": from, "to": to}})).await?;
    w.bound(&claim).await.map(drop)
}

async fn a_snapshot_is_held_for_the_last_of_its_restores(w: &mut World) -> Result<()> {
    let [snapshot, _] = snapshot(w, &w.name).await?;
    let provisioner = w.start(Provisioner, "--timeout=5m").await?;
    w.class(json!({})).await?;
    w.driver.play::<Create>(vec![Act::Hold]);
    w.claim("slow", from_snapshot()).await?;
    w.driver.call::<Create>(1).await?;
    w.bound(&w.claim("quick", from_snapshot()).await?).await?;
    // Once a later claim is provisioned, the provisioner has seen that the quick one is bound.
    w.bound(&w.claim("marker", json!({})).await?).await?;
    provisioner.until_idle("snapshots").await?;
    assert!(holds(&snapshot.read().await?, SNAPSHOT_FINALIZER));
    w.driver.release();
    let freed = snapshot.until("the finalizer to go", |snapshot| !holds(snapshot, SNAPSHOT_FINALIZER)).await?;
    assert_eq!(freed["spec"]["newer"], "field");
    Ok(())
}

async fn a_source_waits_for_the_unfinished_volume_of_a_deleted_claim(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::CloneVolume]);
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let (source, _) = w.bound_claim("source", json!({})).await?;
    w.driver.script::<Create>(|_| Act::ServeThenFail(Code::Unavailable));
    let clone = w.claim("clone", from_claim("source")).await?;
    let copy = w.future_volume(&clone).await?;
    w.driver.until_holding(2).await?;
    provisioner.kill();
    source.delete().await?;
    clone.delete_and_wait().await?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    until_clone_sources_reconciled(w).await?;
    assert!(holds(&source.read().await?, CLONE_FINALIZER));
    w.driver.release();
    source.until_gone().await?;
    copy.until_field("/metadata/labels/journal.outrigger~1orphan", "true").await.map(drop)
}

async fn a_source_does_not_wait_for_a_volume_that_cannot_be_reached(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::CloneVolume]);
    let secret = w.secret("login", "x").await?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    let (source, _) = w.bound_claim("source", json!({})).await?;
    w.driver.script::<Create>(|_| Act::fail(Code::Unavailable));
    let clone = w.claim("clone", from_claim("source")).await?;
    w.driver.call::<Create>(1).await?;
    for object in [&source, &clone, &secret] {
        object.delete().await?;
    }
    source.until_gone().await
}

async fn the_sweep_frees_snapshots_even_if_their_api_comes_later(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::CreateDeleteSnapshot]);
    let provisioner = w.start(Provisioner, "--snapshot-orphan-sweep-interval=200ms").await?;
    wait::until("a sweep that finds no snapshot API", || requests(w, "list", "volumesnapshots") > 0).await?;
    let [needed, _] = snapshot(w, &w.name).await?;
    // The claim's StorageClass does not exist, so the provisioner must assume that another driver will restore it.
    w.claim("pending", from_snapshot()).await?;
    w.until_claims_reconciled(&provisioner).await?;
    needed.patch(json!({"metadata": {"finalizers": [SNAPSHOT_FINALIZER]}})).await?;
    w.api.create("VolumeSnapshot", "broken", json!({})).await?.patch_status(json!({"readyToUse": "perhaps"})).await?;
    until_swept(w).await?;
    assert!(holds(&needed.read().await?, SNAPSHOT_FINALIZER));
    Ok(())
}

async fn a_broken_watch_cannot_hide_a_restore_from_the_sweep(w: &mut World) -> Result<()> {
    let [needed, _] = snapshot(w, &w.name).await?;
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, "--snapshot-orphan-sweep-interval=200ms").await?;
    proxy.break_watches("persistentvolumeclaims");
    provisioner.until_logged("Cannot watch").await?;
    w.claim("pending", from_snapshot()).await?;
    needed.patch(json!({"metadata": {"finalizers": [SNAPSHOT_FINALIZER]}})).await?;
    until_swept(w).await?;
    assert!(holds(&needed.read().await?, SNAPSHOT_FINALIZER));
    Ok(())
}
