//! `kubectl outrigger retry`. Each back-off here outlasts the scenario, so only the command can end it.

use crate::{
    contents::{self, CreateSnapshot, DeleteSnapshot, SNAPSHOTTER},
    fixtures::{CAPACITY, CURRENT_CLASS, NODE},
    plugin::{paste, run, until_stuck},
    prelude::*,
};

scenarios! {
    differs: [
        retry_ends_the_provisioners_back_off_for_a_claim_and_for_a_pv,
        retry_ends_the_attachers_back_off_in_both_directions,
        retry_ends_each_of_the_resizers_waits_for_a_size @ Since(32),
        retry_ends_each_of_the_resizers_waits_for_a_class @ Since(34),
        retry_ends_the_snapshotters_back_off_in_both_directions,
    ],
}

async fn retry(w: &World, object: &str) -> Result<()> {
    let output = run(w, &format!("retry {object} -o json")).await?;
    assert_eq!((output.code, output.json()["retried"].as_array().map(Vec::len)), (0, Some(1)), "{}", output.stdout);
    Ok(())
}

async fn retry_ends_the_provisioners_back_off_for_a_claim_and_for_a_pv(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::fail(Code::Internal));
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let claim = w.claim("data", json!({})).await?;
    let report = until_stuck(w, "pvc/data", "ProvisioningFailed").await?;
    provisioner.until_idle("claims").await?;
    w.driver.script::<Create>(|_| Act::fail(Code::InvalidArgument));
    paste(w, &report["blocker"]["command"])?;
    claim.event("ProvisioningFailed", "InvalidArgument").await?;
    provisioner.until_idle("claims").await?;
    w.driver.script::<Create>(|_| Act::Serve);
    retry(w, "pvc/data").await?;
    let volume = w.bound(&claim).await?;

    let before = claim.read().await?["metadata"]["annotations"]["retry.outrigger/requested-at"].take();
    assert_eq!(run(w, "retry pvc/data -o json").await?.json()["retried"], json!([]));
    assert_eq!(claim.read().await?["metadata"]["annotations"]["retry.outrigger/requested-at"], text(&before));

    w.driver.play::<Delete>(vec![Act::fail(Code::Internal)]);
    claim.delete().await?;
    until_stuck(w, &format!("pv/{}", volume.name), "DeleteFailed").await?;
    retry(w, &format!("pv/{}", volume.name)).await?;
    volume.until_gone().await?;
    assert_eq!(w.driver.count::<Delete>(), 2);
    Ok(())
}

async fn retry_ends_the_attachers_back_off_in_both_directions(w: &mut World) -> Result<()> {
    w.node(NODE, "zone", "a").await?;
    let (_, volume) = w.bound_claim("data", json!({})).await?;
    w.driver.play::<Publish>(vec![Act::fail(Code::Internal)]);
    w.driver.play::<Unpublish>(vec![Act::fail(Code::Internal)]);
    let _attacher = w.start(Attacher, NO_RETRIES).await?;
    let attachment = w.attachment("a", &volume, NODE).await?;
    until_stuck(w, "pvc/data", "AttachFailed").await?;
    retry(w, "pvc/data").await?;
    attachment.until_field("/status/attached", true).await?;
    attachment.delete().await?;
    until_stuck(w, "pvc/data", "DetachFailed").await?;
    retry(w, &format!("va/{}", attachment.name)).await?;
    attachment.until_gone().await?;
    assert_eq!([w.driver.count::<Publish>(), w.driver.count::<Unpublish>()], [2, 2]);
    Ok(())
}

async fn retry_ends_each_of_the_resizers_waits_for_a_size(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    let source = json!({"persistentVolumeClaim": {"claimName": "data"}});
    w.pod("user", source, &[], json!({"spec": {"nodeName": w.own(NODE)}})).await?;
    let failures =
        [(Code::Internal, "ResizeFailed"), (Code::FailedPrecondition, "InUse"), (Code::OutOfRange, "Infeasible")];
    w.driver.play::<Expand>(failures.map(|(code, _)| Act::fail(code)).into());
    let _resizer = w.start(Resizer, NO_RETRIES).await?;
    claim.patch(sized("2Gi")).await?;
    for (number, (_, cause)) in failures.into_iter().enumerate() {
        until_stuck(w, "pvc/data", cause).await?;
        assert_eq!(w.driver.count::<Expand>(), number + 1);
        retry(w, "pvc/data").await?;
    }
    claim.until_field(CAPACITY, "2Gi").await.map(drop)
}

async fn retry_ends_each_of_the_resizers_waits_for_a_class(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    w.class(json!({})).await?;
    let class = w.attributes_class("fast", json!({"speed": "fast"})).await?;
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    w.driver.script::<Modify>(|_| Act::fail(Code::Internal));
    let resizer = w.start(Resizer, NO_RETRIES).await?;
    claim.patch(json!({"spec": {"volumeAttributesClassName": class.name}})).await?;
    until_stuck(w, "pvc/data", "ModifyFailed").await?;
    resizer.until_idle(&resizer_queue(w)).await?;
    w.driver.script::<Modify>(|_| Act::fail(Code::InvalidArgument));
    retry(w, "pvc/data").await?;
    until_stuck(w, "pvc/data", "Infeasible").await?;
    w.driver.script::<Modify>(|_| Act::Serve);
    retry(w, "pvc/data").await?;
    claim.until_field(CURRENT_CLASS, class.name).await.map(drop)
}

async fn retry_ends_the_snapshotters_back_off_in_both_directions(w: &mut World) -> Result<()> {
    contents::prepare(w, json!({})).await?;
    w.driver.play::<CreateSnapshot>(vec![Act::fail(Code::Internal)]);
    w.driver.script::<DeleteSnapshot>(|_| Act::fail(Code::Internal));
    let content = contents::content(w, "snap", json!({})).await?;
    let snapshot = w.snapshot("snap", "data", json!({})).await?;
    snapshot.patch_status(json!({"boundVolumeSnapshotContentName": content.name})).await?;
    let snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    until_stuck(w, "vs/snap", "SnapshotFailed").await?;
    assert_eq!(run(w, "retry vs/snap -o json").await?.json()["retried"][1]["name"], content.name);
    content.until_field("/status/readyToUse", true).await?;

    contents::release(&content).await?;
    until_stuck(w, &format!("vsc/{}", content.name), "DeleteFailed").await?;
    // Releasing the content takes two writes, and each may bring an attempt.
    contents::until_reconciled(w, &snapshotter, json!({})).await?;
    let failures = w.driver.count::<DeleteSnapshot>();
    assert!(failures <= 2, "{failures} attempts without a back-off");
    w.driver.script::<DeleteSnapshot>(|_| Act::Serve);
    retry(w, &format!("vsc/{}", content.name)).await?;
    content.until_gone().await?;
    assert_eq!([w.driver.count::<CreateSnapshot>(), w.driver.count::<DeleteSnapshot>()], [2, failures + 1]);
    Ok(())
}
