//! Whatever the provisioner waits for, the wait ends, and what may be left in the storage is named.

use crate::{
    fixtures::{deletable, provisioned, warnings},
    journal::{entries, nothing_remains},
    prelude::*,
    refused_claims::zone_of,
    sources::{SNAPSHOT_FINALIZER, from_claim, from_snapshot, snapshot},
};

scenarios! {
    same: [azure_shares_of_one_name_in_two_accounts_are_different_volumes @ Alone],
    differs: [
        a_claim_binds_on_its_new_node_although_calls_for_the_old_one_time_out,
        a_clone_that_times_out_for_good_frees_its_source,
        a_snapshot_is_freed_when_a_claim_that_waits_for_a_pod_goes,
        a_claim_whose_new_pv_is_removed_gets_another,
        a_claim_whose_new_pv_is_deleted_gets_another,
        a_deleted_pv_that_is_failed_or_available_is_let_go_with_a_warning,
        a_released_pv_has_the_finalizer_before_the_call,
        a_pv_that_is_forced_away_while_its_delete_fails_is_named,
        a_delete_waits_for_a_secret_that_cannot_be_read_just_now,
        a_pod_and_its_claim_can_go_together_with_no_warning,
        a_pv_that_takes_an_open_calls_name_brings_a_warning,
    ],
}

async fn a_claim_binds_on_its_new_node_although_calls_for_the_old_one_time_out(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    let old_node = w.node("a", &key, "a").await?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({"volumeBindingMode": "WaitForFirstConsumer"})).await?;
    let zone_key = key.clone();
    w.driver.script(move |request: &Create| {
        let zone = &request.accessibility_requirements.as_ref().unwrap().preferred[0].segments[&zone_key];
        if zone == "a" { Act::fail(Code::DeadlineExceeded) } else { Act::Serve }
    });
    w.node("b", &key, "b").await?;
    let claim = w.claim("data", on_node(w, "a")).await?;
    w.driver.call::<Create>(2).await?;
    for object in old_node {
        object.delete().await?;
    }
    claim.patch(on_node(w, "b")).await?;
    let volume = w.bound(&claim).await?;
    assert_eq!(zone_of(&volume).await?, "b");
    volume.event("UnfinishedVolume", "the old request may have made").await.map(drop)
}

async fn a_clone_that_times_out_for_good_frees_its_source(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::CloneVolume]);
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let class = w.class(json!({})).await?;
    let (source, _) = w.bound_claim("source", json!({})).await?;
    w.driver.script::<Create>(|_| Act::ServeThenFail(Code::DeadlineExceeded));
    let clone = w.claim("clone", from_claim("source")).await?;
    let volume = w.future_volume(&clone).await?;
    w.driver.call::<Create>(1).await?;
    for object in [&clone, &source, &class] {
        object.delete().await?;
    }
    source.until_gone().await?;
    volume.event("UnfinishedVolume", "20 tries").await?;
    assert!(w.driver.count::<Create>() > 20 && entries(&w.api.list("Lease").await?).len() == 1);

    w.driver.call::<Create>(w.driver.count::<Create>() + MARKER_CALLS).await?;
    assert_eq!(warnings(&provisioner).iter().filter(|line| line.contains("20 tries")).count(), 1);
    w.driver.release();
    crate::journal::is_kept_as_orphan(w, &provisioner, &volume).await
}

async fn a_snapshot_is_freed_when_a_claim_that_waits_for_a_pod_goes(w: &mut World) -> Result<()> {
    let [snapshot, _] = snapshot(w, &w.name).await?;
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    let late = w.named_class("late", json!({"volumeBindingMode": "WaitForFirstConsumer"})).await?;
    let waiting = w.claim("waiting", merged(from_snapshot(), json!({"spec": {"storageClassName": late.name}}))).await?;
    let restored = w.claim("restored", from_snapshot()).await?;
    w.bound(&restored).await?;
    restored.delete_and_wait().await?;
    w.until_claims_reconciled(&provisioner).await?;
    provisioner.until_idle("snapshots").await?;
    assert!(holds(&snapshot.read().await?, SNAPSHOT_FINALIZER));
    waiting.delete_and_wait().await?;
    snapshot.delete_and_wait().await
}

/// A claim whose PV has been written and is not bound yet.
async fn with_unbound_pv(w: &World) -> Result<(Sidecar, Object, Object)> {
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    claim.until("its provisioner", |claim| claim["metadata"]["annotations"].is_object()).await?;
    let uid = claim.uid().await?;
    // It is too small for the claim, so Kubernetes does not bind it.
    let spec = json!({
        "capacity": {"storage": "1"},
        "storageClassName": w.own("class"),
        "claimRef": {"namespace": w.name, "name": claim.name, "uid": uid},
        "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": w.driver_name(), "volumeHandle": format!("id-pvc-{uid}")},
    });
    let volume =
        w.api.create("PersistentVolume", &format!("pvc-{uid}"), merged(deletable(w), json!({"spec": spec}))).await?;
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.until_claims_reconciled(&provisioner).await?;
    assert_eq!(w.driver.count::<Create>(), 0);
    Ok((provisioner, claim, volume))
}

async fn a_claim_whose_new_pv_is_removed_gets_another(w: &mut World) -> Result<()> {
    let (_provisioner, claim, volume) = with_unbound_pv(w).await?;
    volume.patch(json!({"metadata": {"finalizers": null}})).await?;
    volume.delete().await?;
    assert_eq!(w.bound(&claim).await?.name, volume.name);
    Ok(())
}

async fn a_claim_whose_new_pv_is_deleted_gets_another(w: &mut World) -> Result<()> {
    let (_provisioner, claim, volume) = with_unbound_pv(w).await?;
    volume.delete().await?;
    assert_eq!(w.bound(&claim).await?.name, volume.name);
    assert_eq!(w.driver.count::<Delete>(), 0);
    Ok(())
}

fn without_claim(w: &World) -> Value {
    json!({"spec": {"claimRef": {"namespace": w.name, "name": "gone", "uid": "gone"}}})
}

async fn a_deleted_pv_that_is_failed_or_available_is_let_go_with_a_warning(w: &mut World) -> Result<()> {
    let failed = w.volume("failed", merged(deletable(w), without_claim(w))).await?;
    failed.until_field("/status/phase", "Released").await?;
    failed.patch_status(json!({"phase": "Failed"})).await?;
    let available = w.volume("available", deletable(w)).await?;
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    for (volume, handle) in [(failed, "id-failed"), (available, "id-available")] {
        volume.delete_and_wait().await?;
        assert_eq!(volume.event("VolumeFailedDelete", handle).await?["type"], "Warning");
    }
    assert_eq!(w.driver.count::<Delete>(), 0);
    Ok(())
}

/// A retained PV that gets the policy `Delete` once it is released, while the driver fails to delete.
async fn failing_delete(w: &World) -> Result<Object> {
    w.class(json!({"reclaimPolicy": "Retain"})).await?;
    let (claim, volume) = provisioned(w, "data").await?;
    claim.delete_and_wait().await?;
    volume.until("its release", |it| it["status"]["phase"] == "Released" && !holds(it, PROVISIONER_FINALIZER)).await?;
    w.driver.script::<Delete>(|_| Act::fail(Code::Internal));
    volume.patch(reclaim("Delete")).await?;
    w.driver.call::<Delete>(1).await?;
    Ok(volume)
}

async fn a_released_pv_has_the_finalizer_before_the_call(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let volume = failing_delete(w).await?;
    volume.delete().await?;
    assert!(holds(&volume.read().await?, PROVISIONER_FINALIZER));
    w.driver.release();
    nothing_remains(w, &volume).await
}

async fn a_pv_that_is_forced_away_while_its_delete_fails_is_named(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let volume = failing_delete(w).await?;
    volume.event("VolumeFailedDelete", "Internal").await?;
    volume.purge().await?;
    volume.event("VolumeFailedDelete", &format!("id-{} of this PV stays", volume.name)).await.map(drop)
}

async fn a_delete_waits_for_a_secret_that_cannot_be_read_just_now(w: &mut World) -> Result<()> {
    w.secret("login", "key").await?;
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    let faults: [fn() -> Verdict; 3] =
        [|| Verdict::Refuse(500), || Verdict::PlainText(404), || Verdict::PlainText(502)];
    for (number, fault) in faults.into_iter().enumerate() {
        let (claim, volume) = provisioned(w, &format!("c{number}")).await?;
        proxy.judge(move |line| if line.contains("/secrets/") { fault() } else { Verdict::Pass });
        claim.delete().await?;
        volume.event("VolumeFailedDelete", "cannot read Secret").await?;
        proxy.judge(|_| Verdict::Pass);
        assert_eq!(w.driver.call::<Delete>(number + 1).await?.secrets, secret_data("key"));
    }
    Ok(())
}

/// The claim is gone before the kubelet has reported the unmount, so the attachment is not being deleted yet.
async fn a_pod_and_its_claim_can_go_together_with_no_warning(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    let (claim, volume) = provisioned(w, "data").await?;
    let attachment = w.attachment("data", &volume, "node").await?;
    claim.delete().await?;
    assert_eq!(volume.event("VolumeDelete", &w.own("node")).await?["type"], "Normal");
    attachment.delete().await?;
    nothing_remains(w, &volume).await?;
    assert_eq!(provisioner.metric("controller_persistentvolume_delete_failed_total", &[]), None);
    provisioner.terminate().await?;
    assert_eq!((volume.events("VolumeFailedDelete").await?, warnings(&provisioner)), (Vec::new(), Vec::new()));
    Ok(())
}

async fn a_pv_that_takes_an_open_calls_name_brings_a_warning(w: &mut World) -> Result<()> {
    let (_, volume) = crate::journal::abandon(w, json!({})).await?;
    let csi = json!({"driver": w.driver_name(), "volumeHandle": "another"});
    let spec = json!({"capacity": {"storage": "1"}, "accessModes": ["ReadWriteOnce"], "csi": csi});
    w.api.create("PersistentVolume", &volume.name, json!({"spec": spec})).await?;
    let _provisioner = w.start(Provisioner, "").await?;
    volume.event("UnfinishedVolume", "may name another volume").await.map(drop)
}

async fn azure_shares_of_one_name_in_two_accounts_are_different_volumes(w: &mut World) -> Result<()> {
    w.driver.storage().name = "file.csi.azure.com".into();
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let share = |account| json!({"spec": {"csi": {"volumeHandle": format!("group#{account}#share")}}});
    w.bound_claim("kept", share("first")).await?;
    let released = w.volume("released", merged(merged(deletable(w), without_claim(w)), share("second"))).await?;
    released.until_gone().await?;
    assert_eq!(w.driver.storage().volumes.keys().collect::<Vec<_>>(), ["group#first#share"]);
    Ok(())
}
