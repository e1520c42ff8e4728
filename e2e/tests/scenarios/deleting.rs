//! Released volumes, and the finalizer that keeps their PVs until they are gone.

use crate::prelude::*;

scenarios! {
    same: [
        the_finalizer_follows_the_reclaim_policy,
        a_pv_deleted_before_its_claim_still_has_its_volume_deleted,
        a_static_pv_takes_its_secret_from_the_class_and_does_without_a_missing_one,
        a_failed_delete_is_reported_and_retried,
        another_drivers_pv_is_left_alone,
    ],
    differs: [
        a_delete_starts_when_the_last_attachment_goes,
        a_broken_watch_cannot_hide_an_attachment,
        nor_can_one_that_never_opens,
        nor_one_that_has_only_begun_to_open,
        nor_one_that_works_through_a_backlog @ Heavy,
        nor_that_a_class_now_keeps_its_volumes,
        work_that_waits_for_a_list_does_not_hold_up_a_shutdown,
        work_that_waits_for_a_failing_list_says_why_and_goes_on_afterwards,
        a_policy_that_was_taken_back_costs_no_finalizer,
        a_lagging_watch_cannot_hide_that_a_volume_is_to_be_kept,
    ],
}

async fn provisioned(w: &World) -> Result<(Object, Object)> {
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    Ok((claim.clone(), w.bound(&claim).await?))
}

async fn the_finalizer_follows_the_reclaim_policy(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, "").await?;
    let (claim, volume) = provisioned(w).await?;
    for policy in ["Retain", "Delete", "Retain"] {
        volume.patch(reclaim(policy)).await?;
        volume.until(policy, |volume| holds(volume, PROVISIONER_FINALIZER) == (policy == "Delete")).await?;
    }
    claim.delete().await?;
    volume.until_field("/status/phase", "Released").await?;
    volume.delete_and_wait().await?;
    assert_eq!((w.driver.count::<Delete>(), w.driver.storage().folders()), (0, 1));
    Ok(())
}

async fn a_pv_deleted_before_its_claim_still_has_its_volume_deleted(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, "").await?;
    let (claim, volume) = provisioned(w).await?;
    volume.delete().await?;
    a_while().await;
    assert_eq!(w.driver.storage().folders(), 1);
    claim.delete().await?;
    volume.until_gone().await?;
    assert_eq!(w.driver.storage().folders(), 0);
    wait::until("the metric", || {
        provisioner.metric("controller_persistentvolume_delete_total", &[&w.own("class")]) >= Some(1.)
    })
    .await
}

async fn a_static_pv_takes_its_secret_from_the_class_and_does_without_a_missing_one(w: &mut World) -> Result<()> {
    w.secret("with", "two").await?;
    w.class(json!({"parameters": secret_parameters(w, "provisioner-secret", "${pvc.name}")})).await?;
    let _provisioner = w.start(Provisioner, "").await?;
    for (name, secrets) in [("with", secret_data("two")), ("without", [].into())] {
        let (claim, volume) = w.bound_claim(name, reclaim("Delete")).await?;
        volume.until("the finalizer", |volume| holds(volume, PROVISIONER_FINALIZER)).await?;
        claim.delete().await?;
        volume.until_gone().await?;
        assert_eq!(w.driver.calls::<Delete>().pop(), Some(Delete { volume_id: format!("id-{name}"), secrets }));
    }
    Ok(())
}

async fn a_failed_delete_is_reported_and_retried(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let (claim, volume) = provisioned(w).await?;
    w.driver.script::<Delete>(|_| Act::fail(Code::NotFound));
    claim.delete().await?;
    volume.event("VolumeFailedDelete", "rpc error: code = NotFound").await?;
    w.driver.call::<Delete>(3).await?;
    assert!(volume.read().await?["metadata"]["deletionTimestamp"].is_null());
    assert!(provisioner.metric("controller_persistentvolume_delete_failed_total", &[]) >= Some(2.));
    w.driver.release();
    volume.until_gone().await
}

async fn another_drivers_pv_is_left_alone(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, "").await?;
    let special = json!({"metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": "other.example.test"}}});
    let (claim, volume) = w.bound_claim("data", merged(special, reclaim("Delete"))).await?;
    claim.delete().await?;
    volume.until_field("/status/phase", "Released").await?;
    a_while().await;
    assert!(w.driver.count::<Delete>() == 0 && !holds(&volume.read().await?, PROVISIONER_FINALIZER));
    Ok(())
}

async fn a_delete_starts_when_the_last_attachment_goes(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let (claim, volume) = provisioned(w).await?;
    let attachments = [w.attachment("a", &volume, "n1").await?, w.attachment("b", &volume, "n2").await?];
    claim.delete().await?;
    volume.event("VolumeFailedDelete", "still attached").await?;
    for attachment in attachments {
        a_while().await;
        assert_eq!(w.driver.count::<Delete>(), 0);
        attachment.delete().await?;
    }
    volume.until_gone().await?;
    let warnings = volume.events("VolumeFailedDelete").await?;
    assert_eq!((warnings.len(), &warnings[0]["count"], w.driver.count::<Delete>()), (1, &json!(1), 1));
    Ok(())
}

/// Deletes one volume, so that attachments have just been listed. Gives the claim and the PV of another.
async fn after_a_first_delete(w: &World) -> Result<(Object, Object)> {
    let (first, _) = provisioned(w).await?;
    let claim = w.claim("second", json!({})).await?;
    let volume = w.bound(&claim).await?;
    first.delete().await?;
    w.driver.call::<Delete>(1).await?;
    Ok((claim, volume))
}

async fn waits_for_a_last_moment_attachment(w: &World, (claim, volume): (Object, Object)) -> Result<()> {
    let attachment = w.attachment("a", &volume, "n").await?;
    claim.delete().await?;
    volume.event("VolumeFailedDelete", "still attached").await?;
    assert_eq!(w.driver.count::<Delete>(), 1);
    attachment.delete().await.map(drop)
}

/// After a restart of the API server, the watch on PVs may be back first.
async fn a_broken_watch_cannot_hide_an_attachment(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    let pair = after_a_first_delete(w).await?;
    proxy.break_watches("volumeattachments");
    waits_for_a_last_moment_attachment(w, pair.clone()).await?;
    proxy.judge(|_| Verdict::Pass);
    pair.1.until_gone().await
}

async fn with_a_watch_that_never_opens(w: &World, age: Duration) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    proxy.judge(|line| if line.contains("/volumeattachments?watch") { Verdict::Swallow } else { Verdict::Pass });
    let pair = after_a_first_delete(w).await?;
    tokio::time::sleep(age).await;
    waits_for_a_last_moment_attachment(w, pair).await
}

async fn nor_can_one_that_never_opens(w: &mut World) -> Result<()> {
    with_a_watch_that_never_opens(w, Duration::from_secs(2)).await
}

async fn nor_one_that_has_only_begun_to_open(w: &mut World) -> Result<()> {
    with_a_watch_that_never_opens(w, Duration::ZERO).await
}

async fn nor_one_that_works_through_a_backlog(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    let pair = after_a_first_delete(w).await?;
    proxy.delay_watches_on("volumeattachments", Duration::from_millis(50));
    let elsewhere = w.api.object("PersistentVolume", "elsewhere");
    wait::many(100, async |number| w.attachment(&format!("b{number}"), &elsewhere, "n").await).await?;
    waits_for_a_last_moment_attachment(w, pair).await
}

async fn nor_that_a_class_now_keeps_its_volumes(w: &mut World) -> Result<()> {
    let class = w.class(json!({})).await?;
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    w.bound(&w.claim("before", json!({})).await?).await?;
    proxy.break_watches("storageclasses");
    class.delete().await?;
    w.class(json!({"reclaimPolicy": "Retain"})).await?;
    let volume = w.bound(&w.claim("after", json!({})).await?).await?;
    assert_eq!(volume.read().await?["spec"]["persistentVolumeReclaimPolicy"], "Retain");
    Ok(())
}

fn refusing_classes_and_attachments(code: u16) -> impl FnMut(&str) -> Verdict {
    move |line| {
        let is_refused = line.contains("/storageclasses?") || line.contains("/volumeattachments?");
        if is_refused { Verdict::Refuse(code) } else { Verdict::Pass }
    }
}

async fn work_that_waits_for_a_list_does_not_hold_up_a_shutdown(w: &mut World) -> Result<()> {
    const LISTS: [&str; 2] = ["/storageclasses?limit", "/volumeattachments?limit"];
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    let (claim, _) = provisioned(w).await?;
    proxy.judge(refusing_classes_and_attachments(503));
    let before = LISTS.map(|list| proxy.seen(&[list]).len());
    proxy.cut_connections();
    claim.delete().await?;
    w.claim("second", json!({})).await?;
    for (list, before) in LISTS.into_iter().zip(before) {
        wait::until(list, || proxy.seen(&[list]).len() > before).await?;
    }
    assert_eq!(provisioner.terminate().await?, Some(0));
    assert!(!provisioner.log().contains("still running"));
    assert_eq!((w.driver.count::<Create>(), w.driver.count::<Delete>()), (1, 0));
    Ok(())
}

async fn work_that_waits_for_a_failing_list_says_why_and_goes_on_afterwards(w: &mut World) -> Result<()> {
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    let (claim, volume) = provisioned(w).await?;
    proxy.judge(refusing_classes_and_attachments(500));
    proxy.cut_connections();
    provisioner.until_logged("Cannot watch; trying again\" kind=\"StorageClass\"").await?;
    claim.delete().await?;
    let second = w.claim("second", json!({})).await?;
    volume.event("VolumeFailedDelete", "waiting for a list of volumeattachments: refused by the proxy").await?;
    second.event("ProvisioningFailed", "waiting for a list of storageclasses: refused by the proxy").await?;
    assert!(provisioner.log().contains("Cannot watch; trying again\" kind=\"VolumeAttachment\""));
    assert_eq!((w.driver.count::<Create>(), w.driver.count::<Delete>()), (1, 0));
    proxy.judge(|_| Verdict::Pass);
    w.bound(&second).await?;
    volume.until_gone().await
}

async fn a_policy_that_was_taken_back_costs_no_finalizer(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    let (claim, volume) = provisioned(w).await?;
    a_while().await;
    proxy.hold_watches(Some("persistentvolumes"));
    volume.patch(reclaim("Retain")).await?;
    a_while().await;
    volume.patch(reclaim("Delete")).await?;
    volume.delete().await?;
    let patches = || proxy.seen(&["PATCH", &volume.name]).len();
    let before = patches();
    proxy.step_watches(&volume.name, "the late patch", || patches() > before).await?;
    proxy.hold_watches(None);
    claim.delete().await?;
    volume.until_gone().await?;
    assert_eq!(w.driver.storage().folders(), 0);
    Ok(())
}

async fn a_lagging_watch_cannot_hide_that_a_volume_is_to_be_kept(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    let (claim, volume) = provisioned(w).await?;
    let attachment = w.attachment("a", &volume, "n").await?;
    claim.delete().await?;
    volume.event("VolumeFailedDelete", "still attached").await?;
    proxy.hold_watches(Some("persistentvolumes"));
    volume.patch(reclaim("Retain")).await?;
    tokio::time::sleep(Duration::from_secs(3)).await;
    attachment.delete().await?;
    volume.until("the finalizer to go", |volume| !holds(volume, PROVISIONER_FINALIZER)).await?;
    assert_eq!(w.driver.count::<Delete>(), 0);
    Ok(())
}
