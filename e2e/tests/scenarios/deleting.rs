//! Released volumes, and the finalizer that keeps their PVs until they are gone.

use crate::prelude::*;

scenarios! {
    same: [
        the_finalizer_follows_the_reclaim_policy,
        a_pv_deleted_before_its_claim_still_has_its_volume_deleted,
        a_static_pv_takes_its_secret_from_the_class_and_does_without_a_missing_one @ Since(31),
        a_failed_delete_is_reported_and_retried,
        another_drivers_pv_is_left_alone,
    ],
    differs: [
        a_delete_starts_when_the_last_attachment_goes,
        a_broken_watch_cannot_hide_an_attachment,
        a_watch_that_never_opens_cannot_hide_an_attachment,
        a_watch_with_a_backlog_cannot_hide_an_attachment @ Alone,
        a_broken_watch_cannot_hide_that_a_class_now_retains_its_volumes,
        work_that_waits_for_a_list_does_not_hold_up_a_shutdown,
        work_that_waits_for_a_failing_list_says_why_and_goes_on_afterwards,
        a_pv_keeps_its_finalizer_when_retain_is_changed_back_to_delete,
        a_lagging_watch_cannot_hide_that_a_pv_is_now_retained,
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
    w.until_volumes_reconciled(&provisioner).await?;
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
    let provisioner = w.start(Provisioner, "").await?;
    let special = json!({"metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": "other.example.test"}}});
    let (claim, volume) = w.bound_claim("data", merged(special, reclaim("Delete"))).await?;
    claim.delete().await?;
    volume.until_field("/status/phase", "Released").await?;
    w.until_volumes_reconciled(&provisioner).await?;
    assert!(w.driver.count::<Delete>() == 0 && !holds(&volume.read().await?, PROVISIONER_FINALIZER));
    Ok(())
}

async fn a_delete_starts_when_the_last_attachment_goes(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let (claim, volume) = provisioned(w).await?;
    let (first, last) = (w.attachment("a", &volume, "n1").await?, w.attachment("b", &volume, "n2").await?);
    let marker_claim = w.claim("marker", json!({})).await?;
    let marker_volume = w.bound(&marker_claim).await?;
    let marker_attachment = w.attachment("marker", &marker_volume, "n1").await?;
    for (claim, volume) in [(&claim, &volume), (&marker_claim, &marker_volume)] {
        claim.delete().await?;
        volume.event("VolumeFailedDelete", "still attached").await?;
    }
    let deletes = || w.driver.calls::<Delete>().iter().filter(|call| call.volume_id.ends_with(&volume.name)).count();

    // Once the marker's PV has gone, the provisioner has seen the first attachment go too.
    first.delete().await?;
    marker_attachment.delete().await?;
    marker_volume.until_gone().await?;
    provisioner.until_idle("volumes").await?;
    assert_eq!(deletes(), 0);

    last.delete().await?;
    volume.until_gone().await?;
    let warnings = volume.events("VolumeFailedDelete").await?;
    assert_eq!((warnings.len(), &warnings[0]["count"], deletes()), (1, &json!(1), 1));
    Ok(())
}

/// Deletes one volume, so that the provisioner has listed VolumeAttachments. Returns the claim and the PV of another.
async fn after_a_first_delete(w: &World) -> Result<(Object, Object)> {
    let (first, _) = provisioned(w).await?;
    let claim = w.claim("second", json!({})).await?;
    let volume = w.bound(&claim).await?;
    first.delete().await?;
    w.driver.call::<Delete>(1).await?;
    Ok((claim, volume))
}

/// Attaches the PV just before its claim is deleted, and checks that the volume is kept.
async fn waits_for_a_last_moment_attachment(w: &World, (claim, volume): (Object, Object)) -> Result<()> {
    let attachment = w.attachment("a", &volume, "n").await?;
    claim.delete().await?;
    volume.event("VolumeFailedDelete", "still attached").await?;
    assert_eq!(w.driver.count::<Delete>(), 1);
    attachment.delete().await.map(drop)
}

/// After a restart of the API server, the PV watch may be back before the VolumeAttachment watch.
async fn a_broken_watch_cannot_hide_an_attachment(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    let pair = after_a_first_delete(w).await?;
    proxy.break_watches("volumeattachments");
    waits_for_a_last_moment_attachment(w, pair.clone()).await?;
    proxy.judge(|_| Verdict::Pass);
    pair.1.until_gone().await
}

async fn a_watch_that_never_opens_cannot_hide_an_attachment(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    proxy.judge(|line| {
        let is_watch = line.contains("/volumeattachments?") && line.contains("watch=true");
        if is_watch { Verdict::Swallow } else { Verdict::Pass }
    });
    waits_for_a_last_moment_attachment(w, after_a_first_delete(w).await?).await
}

async fn a_watch_with_a_backlog_cannot_hide_an_attachment(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    let pair = after_a_first_delete(w).await?;
    proxy.hold_watches(Some("volumeattachments"));
    let elsewhere = w.api.object("PersistentVolume", "elsewhere");
    wait::many(100, async |number| w.attachment(&format!("b{number}"), &elsewhere, "n").await).await?;
    waits_for_a_last_moment_attachment(w, pair).await
}

async fn a_broken_watch_cannot_hide_that_a_class_now_retains_its_volumes(w: &mut World) -> Result<()> {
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
        let is_refused = line.contains("/storageclasses") || line.contains("/volumeattachments?");
        if is_refused { Verdict::Refuse(code) } else { Verdict::Pass }
    }
}

async fn work_that_waits_for_a_list_does_not_hold_up_a_shutdown(w: &mut World) -> Result<()> {
    const READS: [&str; 2] = ["/storageclasses/", "/volumeattachments?limit"];
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    let (claim, _) = provisioned(w).await?;
    proxy.judge(refusing_classes_and_attachments(503));
    let before = READS.map(|read| proxy.seen(&[read]).len());
    proxy.cut_connections();
    claim.delete().await?;
    w.claim("second", json!({})).await?;
    for (read, before) in READS.into_iter().zip(before) {
        wait::until(read, || proxy.seen(&[read]).len() > before).await?;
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
    volume.event("VolumeFailedDelete", "cannot list volumeattachments: refused by the proxy").await?;
    second.event("ProvisioningFailed", "cannot read the StorageClass: refused by the proxy").await?;
    assert!(provisioner.log().contains("Cannot watch; trying again\" kind=\"VolumeAttachment\""));
    assert_eq!((w.driver.count::<Create>(), w.driver.count::<Delete>()), (1, 0));
    proxy.judge(|_| Verdict::Pass);
    w.bound(&second).await?;
    volume.until_gone().await
}

async fn a_pv_keeps_its_finalizer_when_retain_is_changed_back_to_delete(w: &mut World) -> Result<()> {
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, QUICK_RETRIES).await?;
    let (claim, volume) = provisioned(w).await?;
    w.until_volumes_reconciled(&provisioner).await?;

    // The provisioner sees `Retain`, but its attempts to remove the finalizer fail for now.
    let patch = format!("PATCH /api/v1/persistentvolumes/{}", volume.name);
    let (attempts, refused) = (proxy.seen(&[&patch]).len(), patch.clone());
    proxy.judge(move |line| if line.starts_with(&refused) { Verdict::Refuse(500) } else { Verdict::Pass });
    volume.patch(reclaim("Retain")).await?;
    wait::until("an attempt to remove the finalizer", || proxy.seen(&[&patch]).len() > attempts).await?;

    // Its next attempt rests on a cache that still shows `Retain`.
    proxy.hold_watches(Some("persistentvolumes"));
    volume.patch(reclaim("Delete")).await?;
    volume.delete().await?;
    let patches = requests(w, "patch", "persistentvolumes");
    proxy.judge(|_| Verdict::Pass);
    wait::until("the stale patch", || requests(w, "patch", "persistentvolumes") > patches).await?;
    provisioner.until_idle("volumes").await?;
    assert!(holds(&volume.read().await?, PROVISIONER_FINALIZER));

    proxy.hold_watches(None);
    claim.delete().await?;
    volume.until_gone().await?;
    assert_eq!(w.driver.storage().folders(), 0);
    Ok(())
}

async fn a_lagging_watch_cannot_hide_that_a_pv_is_now_retained(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    let (claim, volume) = provisioned(w).await?;
    let attachment = w.attachment("a", &volume, "n").await?;
    claim.delete().await?;
    volume.event("VolumeFailedDelete", "still attached").await?;
    proxy.hold_watches(Some("persistentvolumes"));
    volume.patch(reclaim("Retain")).await?;
    attachment.delete().await?;
    volume.until("the finalizer to go", |volume| !holds(volume, PROVISIONER_FINALIZER)).await?;
    assert_eq!(w.driver.count::<Delete>(), 0);
    Ok(())
}
