//! What an expansion still owes when its claim is replaced, its PV is edited, or the driver or the kubelet says less.

use crate::{
    expanding::{EARLIER_SIZE, STAGE, asked, calls_for, growing, until_marker_retried},
    fixtures::{CAPACITY, CURRENT_CLASS, expand, is_list, warnings},
    prelude::*,
};

scenarios! {
    same: [
        a_passing_error_on_the_secret_sends_no_expansion_or_modification_without_it @ Since(34),
    ],
    differs: [
        a_node_step_outlasts_its_claim_and_an_answer_without_one,
        a_node_step_outlasts_a_claim_that_is_replaced_during_the_call,
        a_node_step_that_the_kubelet_refused_outlasts_an_answer_without_one @ Since(32),
        a_size_that_the_kubelet_keeps_refusing_gets_the_slow_retry @ Since(32),
        a_claim_whose_pv_was_grown_by_hand_gets_the_size_that_it_requests @ Since(32),
        a_pv_that_was_grown_by_hand_ends_an_infeasible_expansion @ Since(32),
        a_reply_of_size_0_stands_for_the_size_that_was_asked_for,
        a_volume_that_was_in_use_is_tried_again_while_pods_cannot_be_listed,
        the_resizer_logs_a_lasting_failure_once_and_nothing_else,
    ],
}

const RETRY_REQUESTED: &str = "retry.outrigger/requested-at";

/// Returns a claim that has just asked for 2Gi, and its PV, which outlives it.
async fn growing_retained(w: &World) -> Result<(Object, Object)> {
    w.driver.storage().expands_on_node = true;
    w.class(json!({})).await?;
    let (claim, volume) = w.bound_claim("data", reclaim("Retain")).await?;
    claim.patch(sized("2Gi")).await?;
    Ok((claim, volume))
}

async fn make_available(claim: &Object, volume: &Object) -> Result<()> {
    claim.purge().await?;
    volume.until_field("/status/phase", "Released").await?;
    volume.patch(json!({"spec": {"claimRef": null}})).await.map(drop)
}

/// Binds a claim of 2Gi to the PV, for which the driver asks for no node step, and checks that the kubelet gets one.
async fn check_successor_waits_for_the_kubelet(w: &World, volume: &Object) -> Result<()> {
    w.driver.storage().expands_on_node = false;
    let successor = w.claim("data", merged(sized("2Gi"), json!({"spec": {"volumeName": volume.name}}))).await?;
    let has_result = |claim: &Value| {
        conditions(claim).contains(&"FileSystemResizePending") || claim.pointer(CAPACITY) == Some(&json!("2Gi"))
    };
    let stored = successor.until("the expansion", has_result).await?;
    assert_eq!(stored.pointer(CAPACITY).unwrap(), "1Gi");
    assert!(stored["metadata"]["annotations"]["volume.kubernetes.io/node-expansion-not-required"].is_null());
    assert_eq!(volume.read().await?["metadata"]["annotations"][EARLIER_SIZE], "1Gi");
    Ok(())
}

async fn a_node_step_outlasts_its_claim_and_an_answer_without_one(w: &mut World) -> Result<()> {
    let first = w.start(Resizer, NO_RETRIES).await?;
    let (claim, volume) = growing_retained(w).await?;
    claim.event("FileSystemResizeRequired", "").await?;
    first.kill();
    make_available(&claim, &volume).await?;
    let _second = w.start(Resizer, NO_RETRIES).await?;
    check_successor_waits_for_the_kubelet(w, &volume).await
}

async fn a_node_step_outlasts_a_claim_that_is_replaced_during_the_call(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, &format!("{NO_RETRIES} --timeout=10m")).await?;
    w.driver.script::<Expand>(|_| Act::Hold);
    let (claim, volume) = growing_retained(w).await?;
    w.driver.call::<Expand>(1).await?;
    make_available(&claim, &volume).await?;
    w.driver.release();
    volume.until_field("/spec/capacity/storage", "2Gi").await?;
    check_successor_waits_for_the_kubelet(w, &volume).await
}

async fn refuse_on_node(claim: &Object) -> Result<()> {
    claim.until_field(STAGE, "NodeResizePending").await?;
    claim.patch_status(json!({"allocatedResourceStatuses": {"storage": "NodeResizeInfeasible"}})).await.map(drop)
}

async fn a_node_step_that_the_kubelet_refused_outlasts_an_answer_without_one(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, "--feature-gates=AnnotateFsResize=false").await?;
    w.driver.play::<Expand>(vec![Act::<Expand>::Alter(|reply| reply.node_expansion_required = true)]);
    let (claim, _) = growing(w, "data", "2Gi").await?;
    refuse_on_node(&claim).await?;
    assert_eq!(claim.until_field(STAGE, "NodeResizePending").await?.pointer(CAPACITY).unwrap(), "1Gi");
    Ok(())
}

async fn a_size_that_the_kubelet_keeps_refusing_gets_the_slow_retry(w: &mut World) -> Result<()> {
    w.driver.storage().expands_on_node = true;
    w.driver.script(
        |request: &Expand| if request.volume_id == "id-marker" { Act::fail(Code::Internal) } else { Act::Serve },
    );
    let _resizer = w.start(Resizer, "--retry-interval-start=50ms").await?;
    let (claim, _) = growing(w, "data", "2Gi").await?;
    refuse_on_node(&claim).await?;
    refuse_on_node(&claim).await?;
    until_marker_retried(w).await?;
    assert_eq!(calls_for(w, "data"), 2);
    assert_eq!(claim.read().await?.pointer(STAGE).unwrap(), "NodeResizeInfeasible");

    claim.patch(json!({"metadata": {"annotations": {RETRY_REQUESTED: "now"}}})).await?;
    claim.until_field(STAGE, "NodeResizePending").await.map(drop)
}

async fn a_claim_whose_pv_was_grown_by_hand_gets_the_size_that_it_requests(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, NO_RETRIES).await?;
    let (claim, volume) = growing(w, "data", "2Gi").await?;
    claim.until_field(CAPACITY, "2Gi").await?;
    volume.patch(json!({"spec": {"capacity": {"storage": "3Gi"}}})).await?;
    expand(&claim, "3Gi").await?;
    assert_eq!(asked(w), [2, 3]);
    assert_eq!(w.driver.count::<Expand>(), 2);
    Ok(())
}

async fn a_pv_that_was_grown_by_hand_ends_an_infeasible_expansion(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, NO_RETRIES).await?;
    w.driver.play::<Expand>(vec![Act::fail(Code::OutOfRange)]);
    let (claim, volume) = growing(w, "data", "9Gi").await?;
    claim.until_field(STAGE, "ControllerResizeInfeasible").await?;
    volume.patch(json!({"spec": {"capacity": {"storage": "3Gi"}}})).await?;
    expand(&claim, "3Gi").await?;
    assert_eq!(asked(w), [9, 3]);
    Ok(())
}

async fn a_reply_of_size_0_stands_for_the_size_that_was_asked_for(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, NO_RETRIES).await?;
    w.driver.script::<Expand>(|_| Act::<Expand>::Alter(|reply| reply.capacity_bytes = 0));
    let (claim, volume) = growing(w, "data", "2Gi").await?;
    claim.until_field(CAPACITY, "2Gi").await?;
    assert_eq!(volume.read().await?["spec"]["capacity"]["storage"], "2Gi");
    Ok(())
}

async fn a_passing_error_on_the_secret_sends_no_expansion_or_modification_without_it(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    w.secret("login", "x").await?;
    w.class(json!({})).await?;
    let class = w.attributes_class("fast", json!({"speed": "fast"})).await?;
    let (_resizer, proxy) = w.start_behind_proxy(Resizer, QUICK_RETRIES).await?;
    let csi = json!({"controllerExpandSecretRef": {"name": "login", "namespace": w.name}});
    let (claim, _) = w.bound_claim("data", json!({"spec": {"csi": csi}})).await?;

    proxy.judge_once(&["/secrets/login"], Verdict::Refuse(500));
    expand(&claim, "2Gi").await?;
    proxy.judge_once(&["/secrets/login"], Verdict::Refuse(500));
    claim.patch(json!({"spec": {"volumeAttributesClassName": class.name}})).await?;
    claim.until_field(CURRENT_CLASS, class.name.as_str()).await?;
    assert!(proxy.seen(&["/secrets/login"]).len() >= 4);
    assert!(w.driver.calls::<Expand>().iter().all(|request| request.secrets == secret_data("x")));
    assert!(w.driver.calls::<Modify>().iter().all(|request| request.secrets == secret_data("x")));
    Ok(())
}

async fn a_volume_that_was_in_use_is_tried_again_while_pods_cannot_be_listed(w: &mut World) -> Result<()> {
    let (_resizer, proxy) = w.start_behind_proxy(Resizer, QUICK_RETRIES).await?;
    proxy.judge(|line| if is_list(line, "pods") { Verdict::Refuse(500) } else { Verdict::Pass });
    w.driver.play::<Expand>(vec![Act::fail(Code::FailedPrecondition)]);
    growing(w, "data", "2Gi").await?.0.until_field(CAPACITY, "2Gi").await.map(drop)
}

async fn the_resizer_logs_a_lasting_failure_once_and_nothing_else(w: &mut World) -> Result<()> {
    let resizer = w.start(Resizer, QUICK_RETRIES).await?;
    w.driver.play::<Expand>((0..4).map(|_| Act::fail(Code::Internal)).collect());
    let (claim, _) = growing(w, "data", "2Gi").await?;
    claim.until_field(CAPACITY, "2Gi").await?;
    expand(&claim, "3Gi").await?;
    claim.delete_and_wait().await?;
    resizer.terminate().await?;
    let lines = warnings(&resizer);
    assert!(lines.len() == 1 && lines[0].contains("scripted failure"), "{lines:?}");
    Ok(())
}
