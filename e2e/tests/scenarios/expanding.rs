//! Claims that ask for more room.

use crate::prelude::*;

scenarios! {
    same: [
        a_volume_grows_and_the_claim_says_so @ Since(32),
        node_expansion_is_left_to_the_kubelet @ Since(32),
        a_node_only_driver_is_not_called @ Since(32),
        without_the_recovery_gate_a_claim_gets_only_conditions,
        an_infeasible_size_is_not_retried_and_a_smaller_one_recovers @ Since(32),
        an_unfinished_expansion_completes_before_the_next_begins @ Since(32),
        a_volume_in_use_is_not_tried_again_while_a_pod_has_it,
        a_volume_in_use_is_retried_when_in_use_errors_are_not_handled,
        a_resync_ends_the_back_off_of_a_failed_expansion,
    ],
    differs: [
        expansion_resumes_when_the_pod_goes,
        a_lagging_watch_repeats_no_expansion_and_skips_no_back_off,
        a_failed_status_write_needs_no_second_call @ Since(32),
        a_reply_with_too_small_a_capacity_is_an_error_and_shrinks_no_pv,
        pods_are_not_watched_until_a_volume_is_in_use,
    ],
}

pub const STAGE: &str = "/status/allocatedResourceStatuses/storage";
const CAPACITY: &str = "/status/capacity/storage";
pub const EARLIER_SIZE: &str = "volume.alpha.kubernetes.io/pre-resize-capacity";

/// Returns a bound claim that has just asked for `size`, and its PV.
pub async fn growing(w: &World, name: &str, size: &str) -> Result<(Object, Object)> {
    if w.api.object("StorageClass", &w.own("class")).get().await?.is_none() {
        w.class(json!({})).await?;
    }
    let (claim, volume) = w.bound_claim(name, json!({})).await?;
    claim.patch(sized(size)).await?;
    Ok((claim, volume))
}

/// The number of calls for the volume of the claim `name`.
pub fn calls_for(w: &World, name: &str) -> usize {
    w.driver.calls::<Expand>().iter().filter(|request| request.volume_id == format!("id-{name}")).count()
}

/// Has a new claim grow, whose calls the driver must be scripted to fail, and waits for its retries.
pub async fn until_marker_retried(w: &World) -> Result<()> {
    growing(w, "marker", "2Gi").await?;
    wait::until("retries of a later claim", || calls_for(w, "marker") >= MARKER_CALLS).await
}

/// The sizes in GiB that the driver was asked for, in order, without repeats.
pub fn asked(w: &World) -> Vec<i64> {
    let mut sizes: Vec<_> =
        w.driver.calls::<Expand>().iter().map(|request| request.capacity_range.unwrap().required_bytes / GIB).collect();
    sizes.dedup();
    sizes
}

async fn a_volume_grows_and_the_claim_says_so(w: &mut World) -> Result<()> {
    w.secret("login", "nine").await?;
    let _resizer = w.start(Resizer, "").await?;
    w.class(json!({})).await?;
    w.driver.script::<Expand>(|_| Act::<Expand>::Alter(|reply| reply.capacity_bytes = 2 * GIB));
    let csi = json!({"fsType": "xfs", "controllerExpandSecretRef": {"name": "login", "namespace": w.name}});
    let (claim, volume) = w.bound_claim("data", json!({"spec": {"csi": csi}})).await?;
    let foreign = json!({"type": "Foreign", "status": "True", "lastProbeTime": null, "lastTransitionTime": null});
    claim.patch_status(json!({"conditions": [foreign]})).await?;
    claim.patch(sized("1.5Gi")).await?;

    let stored = claim.until_field(CAPACITY, "2Gi").await?;
    let status = json!({
        "phase": "Bound", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "2Gi"}, "allocatedResources": {"storage": "1536Mi"},
        "conditions": [foreign],
    });
    assert_eq!(stored["status"], status);
    assert_eq!(stored["metadata"]["annotations"]["volume.kubernetes.io/node-expansion-not-required"], "true");
    assert_eq!(volume.read().await?["spec"]["capacity"]["storage"], "2Gi");
    let request = w.driver.call::<Expand>(1).await?;
    let expected = json!({
        "volume_id": "id-data", "capacity_range": {"required_bytes": 3 * GIB / 2}, "secrets": "***stripped***",
        "volume_capability": {"access_mode": {"mode": "SINGLE_NODE_WRITER"}, "mount": {"fs_type": "xfs"}},
    });
    assert_eq!((shown(&request), request.secrets), (expected, secret_data("nine")));
    claim.event("Resizing", "").await?;
    assert_eq!(
        claim.event("VolumeResizeSuccessful", "").await?["source"]["component"],
        format!("external-resizer {}", w.driver_name())
    );
    Ok(())
}

async fn node_expansion_is_left_to_the_kubelet(w: &mut World) -> Result<()> {
    w.driver.storage().expands_on_node = true;
    let _resizer = w.start(Resizer, "--feature-gates=AnnotateFsResize=true").await?;
    let (claim, volume) = growing(w, "data", "2Gi").await?;
    let stored = claim.until_field(STAGE, "NodeResizePending").await?;
    assert_eq!(
        (conditions(&stored), &stored["status"]["capacity"]["storage"]),
        (vec!["FileSystemResizePending", "Resizing"], &json!("1Gi"))
    );
    assert_eq!(volume.read().await?["metadata"]["annotations"][EARLIER_SIZE], "1Gi");
    claim.event("FileSystemResizeRequired", "").await?;

    claim
        .patch_status(json!({"capacity": {"storage": "2Gi"}, "conditions": null, "allocatedResourceStatuses": null}))
        .await?;
    volume
        .until("the annotation to go", |volume| volume["metadata"]["annotations"][EARLIER_SIZE].is_null())
        .await
        .map(drop)
}

async fn a_node_only_driver_is_not_called(w: &mut World) -> Result<()> {
    w.driver.storage().controller.remove(&ControllerRpc::ExpandVolume);
    let _resizer = w.start(Resizer, "").await?;
    let (claim, volume) = growing(w, "data", "2Gi").await?;
    claim.until_field(STAGE, "NodeResizePending").await?;
    assert_eq!((&volume.read().await?["spec"]["capacity"]["storage"], w.driver.count::<Expand>()), (&json!("2Gi"), 0));
    Ok(())
}

async fn without_the_recovery_gate_a_claim_gets_only_conditions(w: &mut World) -> Result<()> {
    w.driver.storage().expands_on_node = true;
    let _resizer =
        w.start(Resizer, "--feature-gates=RecoverVolumeExpansionFailure=false --retry-interval-start=50ms").await?;
    w.driver.play::<Expand>(vec![Act::fail(Code::OutOfRange)]);
    let (claim, _) = growing(w, "data", "2Gi").await?;
    let stored = claim.until("the node step", |claim| conditions(claim) == ["FileSystemResizePending"]).await?;
    assert!(stored["status"]["allocatedResources"].is_null() && stored.pointer(STAGE).is_none());
    claim.event("VolumeResizeFailed", "OutOfRange").await.map(drop)
}

async fn an_infeasible_size_is_not_retried_and_a_smaller_one_recovers(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, "--retry-interval-start=50ms").await?;
    w.driver.script(|request: &Expand| match &*request.volume_id {
        "id-marker" => Act::fail(Code::Internal),
        _ if request.capacity_range.unwrap().required_bytes > 5 * GIB => Act::fail(Code::OutOfRange),
        _ => Act::Serve,
    });
    let (claim, _) = growing(w, "data", "9Gi").await?;
    let stored = claim.until_field(STAGE, "ControllerResizeInfeasible").await?;
    assert_eq!(conditions(&stored), ["ControllerResizeError", "Resizing"]);
    assert!(
        stored["status"]["conditions"].to_string().contains("rpc error: code = OutOfRange desc = scripted failure\"")
    );
    until_marker_retried(w).await?;
    assert!(calls_for(w, "data") <= 3);
    claim.patch(sized("2Gi")).await?;
    let stored = claim.until_field(CAPACITY, "2Gi").await?;
    assert_eq!((conditions(&stored), &stored["status"]["allocatedResources"]["storage"]), (vec![], &json!("2Gi")));
    Ok(())
}

async fn an_unfinished_expansion_completes_before_the_next_begins(w: &mut World) -> Result<()> {
    let resizer = w.start(Resizer, "").await?;
    w.driver.script::<Expand>(|_| Act::LoseReply);
    let (claim, _) = growing(w, "data", "2Gi").await?;
    w.driver.call::<Expand>(1).await?;
    resizer.kill();
    claim.patch(sized("3Gi")).await?;
    w.driver.release();
    let _resizer = w.start(Resizer, "").await?;
    claim.until_field(CAPACITY, "3Gi").await?;
    assert!(asked(w) == [2, 3] && w.driver.count::<Expand>() >= 3);
    Ok(())
}

/// Returns a claim whose expansion the driver has refused as in use, and the pod that uses it.
async fn refused_as_in_use(w: &World, name: &str) -> Result<(Object, Object)> {
    let pod = w.pod(name, json!({"persistentVolumeClaim": {"claimName": name}}), &[], json!({})).await?;
    w.driver.script::<Expand>(|_| Act::fail(Code::FailedPrecondition));
    let (claim, _) = growing(w, name, "2Gi").await?;
    claim.event("VolumeResizeFailed", "FailedPrecondition").await?;
    w.driver.release();
    Ok((claim, pod))
}

async fn a_volume_in_use_is_not_tried_again_while_a_pod_has_it(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, "--retry-interval-start=1s --retry-interval-max=1s").await?;
    let (claim, pod) = refused_as_in_use(w, "data").await?;
    w.driver.script(
        |request: &Expand| if request.volume_id == "id-marker" { Act::fail(Code::Internal) } else { Act::Serve },
    );
    until_marker_retried(w).await?;
    assert_eq!(claim.read().await?["status"]["capacity"]["storage"], "1Gi");
    pod.patch_status(json!({"phase": "Succeeded"})).await?;
    claim.until_field(CAPACITY, "2Gi").await.map(drop)
}

async fn a_volume_in_use_is_retried_when_in_use_errors_are_not_handled(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, "--retry-interval-start=1s --handle-volume-inuse-error=false").await?;
    refused_as_in_use(w, "data").await?.0.until_field(CAPACITY, "2Gi").await?;
    assert_eq!(requests(w, "list", "pods"), 0);
    Ok(())
}

async fn expansion_resumes_when_the_pod_goes(w: &mut World) -> Result<()> {
    let resizer = w.start(Resizer, NO_RETRIES).await?;
    let (claim, pod) = refused_as_in_use(w, "data").await?;
    // Once a later pod's deletion has resumed another claim, the resizer has seen the first pod too.
    let (marker, marker_pod) = refused_as_in_use(w, "marker").await?;
    marker_pod.delete().await?;
    marker.until_field(CAPACITY, "2Gi").await?;
    resizer.until_idle(&resizer_queue(w)).await?;
    assert_eq!(calls_for(w, "data"), 1);
    pod.delete().await?;
    claim.until_field(CAPACITY, "2Gi").await.map(drop)
}

async fn a_resync_ends_the_back_off_of_a_failed_expansion(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, &format!("{NO_RETRIES} --resync-period=1s")).await?;
    w.driver.play::<Expand>((0..5).map(|_| Act::fail(Code::Internal)).collect());
    growing(w, "data", "2Gi").await?.0.until_field(CAPACITY, "2Gi").await.map(drop)
}

async fn a_lagging_watch_repeats_no_expansion_and_skips_no_back_off(w: &mut World) -> Result<()> {
    let (resizer, proxy) = w.start_behind_proxy(Resizer, NO_RETRIES).await?;
    proxy.delay_watches(Duration::from_millis(200));
    w.driver
        .script(|request: &Expand| if request.volume_id == "id-bad" { Act::fail(Code::Internal) } else { Act::Serve });
    growing(w, "bad", "2Gi").await?.0.event("VolumeResizeFailed", "Internal").await?;
    growing(w, "good", "2Gi").await?.0.until_field(CAPACITY, "2Gi").await?;
    // Once a later claim has grown, the watches have delivered the resizer's own writes to the first two.
    growing(w, "marker", "2Gi").await?.0.until_field(CAPACITY, "2Gi").await?;
    resizer.until_idle(&resizer_queue(w)).await?;
    assert_eq!((calls_for(w, "bad"), calls_for(w, "good")), (1, 1));
    Ok(())
}

async fn a_failed_status_write_needs_no_second_call(w: &mut World) -> Result<()> {
    let (_resizer, proxy) = w.start_behind_proxy(Resizer, QUICK_RETRIES).await?;
    w.driver.play::<Expand>(vec![Act::<Expand>::Alter(|reply| reply.node_expansion_required = true)]);
    let mut writes = 0;
    proxy.judge(move |line| {
        writes += usize::from(line.contains("/status"));
        if line.contains("/status") && (2..=4).contains(&writes) { Verdict::Refuse(500) } else { Verdict::Pass }
    });
    let (claim, _) = growing(w, "data", "2Gi").await?;
    let stored = claim.until_field(STAGE, "NodeResizePending").await?;
    assert_eq!((&stored["status"]["capacity"]["storage"], w.driver.count::<Expand>()), (&json!("1Gi"), 1));
    Ok(())
}

async fn a_reply_with_too_small_a_capacity_is_an_error_and_shrinks_no_pv(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, QUICK_RETRIES).await?;
    w.driver.play::<Expand>(vec![
        Act::<Expand>::Alter(|reply| reply.capacity_bytes = 1),
        Act::<Expand>::Alter(|reply| reply.capacity_bytes = 512),
        Act::Hold,
    ]);
    let (claim, volume) = growing(w, "data", "2Gi").await?;
    claim.event("VolumeResizeFailed", "size of 1 bytes, less than").await?;
    claim.event("VolumeResizeFailed", "size of 512 bytes, less than").await?;
    w.driver.call::<Expand>(3).await?;
    assert_eq!(volume.read().await?["spec"]["capacity"]["storage"], "1Gi");
    w.driver.release();
    claim.until_field(CAPACITY, "2Gi").await.map(drop)
}

async fn pods_are_not_watched_until_a_volume_is_in_use(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, "").await?;
    growing(w, "plain", "2Gi").await?.0.until_field(CAPACITY, "2Gi").await?;
    assert_eq!(requests(w, "list", "pods"), 0);
    refused_as_in_use(w, "data").await?;
    wait::until("a look at the pods", || requests(w, "list", "pods") == 1).await?;
    let audit = w.plane.audit(&w.name)?;
    assert!(
        audit
            .iter()
            .filter(|it| it["objectRef"]["resource"] == "pods")
            .all(|it| it["objectRef"]["namespace"] == w.name)
    );
    Ok(())
}
