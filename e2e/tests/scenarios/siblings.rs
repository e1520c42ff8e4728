//! Faults that are fixed for one sequence, in the sequences next to it.

use crate::{
    contents::{self, CreateSnapshot, DeleteSnapshot, SNAPSHOTTER, until_error},
    expanding::EARLIER_SIZE,
    fixtures::{provisioned, warnings},
    journal::{ORPHAN_LABEL, abandon, until_clear},
    prelude::*,
    refused_claims::zone_of,
    sources::{CLONE_FINALIZER, from_claim},
};

scenarios! {
    same: [
        a_removed_node_is_deselected_although_its_calls_time_out,
        an_immediate_claim_leaves_a_removed_zone_whose_calls_time_out,
        a_mended_attributes_class_is_used_although_calls_time_out @ Since(34),
        a_volume_is_finished_in_its_zone_although_its_node_and_class_are_replaced,
        a_cancelled_claims_volume_is_deleted_although_its_class_now_retains,
        a_volume_is_deleted_although_a_webhook_denies_the_finalizer,
        a_volume_is_deleted_although_a_webhook_for_pv_updates_is_down,
        a_replaced_claims_volume_is_deleted_although_its_secret_has_gone,
        a_cancelled_claims_volume_is_deleted_although_an_earlier_pv_of_its_name_changes,
        a_volume_is_deleted_if_its_claim_and_class_go_while_its_pv_cannot_be_written,
        no_snapshot_is_taken_for_a_retained_content_that_is_deleted_after_a_refusal,
    ],
    differs: [
        a_volume_is_deleted_if_its_claim_goes_during_a_shutdown,
        an_orphan_never_expires_if_its_claims_name_is_used_while_anothers_entry_waits,
        a_clone_of_a_claim_that_was_already_deleted_does_not_hold_it,
        a_node_step_outlasts_its_claim_and_one_failed_patch_of_the_pv,
        a_snapshot_is_named_after_an_unclear_error_a_refusal_and_a_restart,
        a_content_that_is_forced_away_while_its_delete_fails_is_named,
    ],
}

/// Makes the zone a, whose calls time out. Gives the topology key, and a's Node and CSINode.
async fn dead_zone(w: &World) -> Result<(String, [Object; 2])> {
    let key = w.enable_topology();
    let node = w.node("a", &key, "a").await?;
    let zone_key = key.clone();
    w.driver.script(move |request: &Create| {
        let zone = &request.accessibility_requirements.as_ref().unwrap().preferred[0].segments[&zone_key];
        if zone == "a" { Act::fail(Code::DeadlineExceeded) } else { Act::Serve }
    });
    Ok((key, node))
}

/// The scheduler selects no other node until the provisioner has removed the annotation.
async fn a_removed_node_is_deselected_although_its_calls_time_out(w: &mut World) -> Result<()> {
    let (key, node) = dead_zone(w).await?;
    w.node("b", &key, "b").await?;
    let first = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({"volumeBindingMode": "WaitForFirstConsumer"})).await?;
    let claim = w.claim("data", on_node(w, "a")).await?;
    w.driver.call::<Create>(2).await?;
    for object in node {
        object.delete().await?;
    }
    first.terminate().await?;
    let _second = w.start(Provisioner, "").await?;
    claim.until("no node", |claim| claim["metadata"]["annotations"][SELECTED_NODE].is_null()).await?;
    claim.patch(on_node(w, "b")).await?;
    assert_eq!(zone_of(&w.bound(&claim).await?).await?, "b");
    Ok(())
}

async fn an_immediate_claim_leaves_a_removed_zone_whose_calls_time_out(w: &mut World) -> Result<()> {
    let (key, node) = dead_zone(w).await?;
    let first = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    w.driver.call::<Create>(2).await?;
    for object in node {
        object.delete().await?;
    }
    w.node("b", &key, "b").await?;
    first.terminate().await?;
    let _second = w.start(Provisioner, "--retry-interval-max=2s").await?;
    assert_eq!(zone_of(&w.bound(&claim).await?).await?, "b");
    Ok(())
}

async fn a_mended_attributes_class_is_used_although_calls_time_out(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    w.grant(Provisioner, "volumeattributesclasses.storage.k8s.io", "get").await?;
    w.driver.script(|request: &Create| {
        if request.mutable_parameters["pool"] == "dead" { Act::fail(Code::Unavailable) } else { Act::Serve }
    });
    w.class(json!({})).await?;
    let class = w.attributes_class("tier", json!({"pool": "dead"})).await?;
    let _provisioner = w.start(Provisioner, "--retry-interval-max=2s").await?;
    let claim = w.claim("data", json!({"spec": {"volumeAttributesClassName": class.name}})).await?;
    w.driver.call::<Create>(2).await?;
    class.purge().await?;
    w.attributes_class("tier", json!({"pool": "right"})).await?;
    w.bound(&claim).await.map(drop)
}

/// A released PV gets the policy `Delete` while every update of a PV is answered with `status`.
async fn is_deleted_without_the_finalizer(w: &World, status: u16) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, "--retry-interval-max=2s").await?;
    w.class(json!({"reclaimPolicy": "Retain"})).await?;
    let (claim, volume) = provisioned(w, "data").await?;
    claim.delete_and_wait().await?;
    volume.until("its release", |it| it["status"]["phase"] == "Released" && !holds(it, PROVISIONER_FINALIZER)).await?;
    proxy.judge(move |line| {
        let is_update = line.starts_with("PATCH") || line.starts_with("PUT");
        if is_update && line.contains("/persistentvolumes/") { Verdict::Refuse(status) } else { Verdict::Pass }
    });
    volume.patch(reclaim("Delete")).await?;
    w.driver.until_holding(0).await?;
    volume.until_gone().await
}

/// A webhook's denial has the status 400, unless the webhook names another.
async fn a_volume_is_deleted_although_a_webhook_denies_the_finalizer(w: &mut World) -> Result<()> {
    is_deleted_without_the_finalizer(w, 400).await
}

async fn a_volume_is_deleted_although_a_webhook_for_pv_updates_is_down(w: &mut World) -> Result<()> {
    is_deleted_without_the_finalizer(w, 500).await
}

/// Waits until the driver is asked to delete the volume, and fails if it becomes an orphan instead.
async fn until_deleted(w: &World, volume: &Object) -> Result<()> {
    let handle = format!("id-{}", volume.name);
    wait::find("the volume's delete", async || {
        let is_orphan = volume.get().await?.is_some_and(|it| it["metadata"]["labels"][ORPHAN_LABEL] == "true");
        anyhow::ensure!(!is_orphan, "the volume has become an orphan");
        Ok(w.driver.calls::<Delete>().iter().any(|call| call.volume_id == handle).then_some(()))
    })
    .await
}

/// Makes the claim `data`, and waits until the driver holds its call, which is call `number`.
async fn claim_in_mid_call(w: &World, number: usize) -> Result<(Object, Object)> {
    w.driver.play::<Create>(vec![Act::Hold]);
    let claim = w.claim("data", json!({})).await?;
    let volume = w.future_volume(&claim).await?;
    w.driver.call::<Create>(number).await?;
    Ok((claim, volume))
}

async fn a_replaced_claims_volume_is_deleted_although_its_secret_has_gone(w: &mut World) -> Result<()> {
    let secret = w.secret("login", "x").await?;
    let _provisioner = w.start(Provisioner, "--timeout=5m --retry-interval-max=2s").await?;
    w.class(json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    let (claim, volume) = claim_in_mid_call(w, 1).await?;
    claim.delete_and_wait().await?;
    secret.delete().await?;
    w.claim("data", json!({})).await?;
    w.driver.release();
    until_deleted(w, &volume).await
}

/// The earlier volume is still attached when the later claim comes, and is deleted during that claim's call.
async fn a_cancelled_claims_volume_is_deleted_although_an_earlier_pv_of_its_name_changes(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, "--timeout=5m --retry-interval-max=2s").await?;
    w.class(json!({})).await?;
    let (claim, earlier) = provisioned(w, "data").await?;
    let attachment = w.attachment("data", &earlier, "node").await?;
    claim.delete_and_wait().await?;
    let (claim, volume) = claim_in_mid_call(w, 2).await?;
    attachment.delete().await?;
    earlier.until_gone().await?;
    claim.delete_and_wait().await?;
    w.driver.release();
    until_deleted(w, &volume).await
}

async fn a_volume_is_deleted_if_its_claim_goes_during_a_shutdown(w: &mut World) -> Result<()> {
    let first = w.start(Provisioner, "--timeout=5m").await?;
    w.class(json!({})).await?;
    let (claim, volume) = claim_in_mid_call(w, 1).await?;
    first.signal(Signal::TERM)?;
    claim.delete_and_wait().await?;
    w.driver.release();
    first.exit_code().await?;
    let _second = w.start(Provisioner, "").await?;
    until_deleted(w, &volume).await
}

async fn a_volume_is_deleted_if_its_claim_and_class_go_while_its_pv_cannot_be_written(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, "--retry-interval-max=2s").await?;
    let class = w.class(json!({})).await?;
    proxy.judge(|line| {
        if line.starts_with("POST") && line.contains("/persistentvolumes") {
            Verdict::Refuse(500)
        } else {
            Verdict::Pass
        }
    });
    let claim = w.claim("data", json!({})).await?;
    let volume = w.future_volume(&claim).await?;
    proxy.until_seen(&["POST", "/persistentvolumes"], 2).await?;
    claim.delete_and_wait().await?;
    class.delete().await?;
    proxy.judge(|_| Verdict::Pass);
    until_deleted(w, &volume).await
}

async fn a_clone_of_a_claim_that_was_already_deleted_does_not_hold_it(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::CloneVolume]);
    w.class(json!({})).await?;
    let (source, _) = w.bound_claim("source", json!({})).await?;
    let first = w.start(Provisioner, "").await?;
    w.bound(&w.claim("early", from_claim("source")).await?).await?;
    first.terminate().await?;
    source.delete().await?;
    let deleted = source.read().await?;
    assert!(holds(&deleted, CLONE_FINALIZER));
    // Times have whole seconds, and the clone's must be the later one.
    wait::find("a later claim", async || {
        let late = w.claim("late", from_claim("source")).await?;
        if late.read().await?["metadata"]["creationTimestamp"] != deleted["metadata"]["deletionTimestamp"] {
            return Ok(Some(()));
        }
        late.delete_and_wait().await.map(|()| None)
    })
    .await?;
    let _second = w.start(Provisioner, "--retry-interval-max=2s").await?;
    source.until_gone().await
}

async fn a_node_step_outlasts_its_claim_and_one_failed_patch_of_the_pv(w: &mut World) -> Result<()> {
    let (_resizer, proxy) = w.start_behind_proxy(Resizer, &format!("{QUICK_RETRIES} --timeout=10m")).await?;
    w.driver.script::<Expand>(|_| Act::Hold);
    w.driver.storage().expands_on_node = true;
    w.class(json!({})).await?;
    let (claim, volume) = w.bound_claim("data", reclaim("Retain")).await?;
    claim.patch(sized("2Gi")).await?;
    w.driver.call::<Expand>(1).await?;
    claim.purge().await?;
    volume.until_field("/status/phase", "Released").await?;
    proxy.judge_once(&["PATCH", "/persistentvolumes/"], Verdict::Refuse(500));
    w.driver.release();
    let stored = volume.until_field("/spec/capacity/storage", "2Gi").await?;
    assert_eq!(stored["metadata"]["annotations"][EARLIER_SIZE], "1Gi");
    Ok(())
}

async fn a_snapshot_is_named_after_an_unclear_error_a_refusal_and_a_restart(w: &mut World) -> Result<()> {
    contents::prepare(w, json!({})).await?;
    let mut is_first = true;
    w.driver.script::<CreateSnapshot>(move |_| {
        if std::mem::take(&mut is_first) { Act::ServeThenFail(Code::Internal) } else { Act::fail(Code::NotFound) }
    });
    let first = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    let content = contents::content(w, "snap", json!({})).await?;
    until_error(&content, "NotFound").await?;
    first.terminate().await?;
    contents::release(&content).await?;
    let second = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    content.until_gone().await?;
    second.terminate().await?;
    assert_eq!(contents::stored_snapshots(w).len(), 1);
    assert!([first, second].iter().flat_map(warnings).any(|line| line.contains("snapshot-uid-snap")));
    Ok(())
}

async fn a_content_that_is_forced_away_while_its_delete_fails_is_named(w: &mut World) -> Result<()> {
    contents::prepare(w, json!({})).await?;
    w.driver.script::<DeleteSnapshot>(|_| Act::fail(Code::Internal));
    let snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = contents::ready_content(w, "snap", json!({})).await?;
    contents::release(&content).await?;
    content.event("SnapshotDeleteError", "Internal").await?;
    content.purge().await?;
    contents::until_reconciled(w, &snapshotter, json!({})).await?;
    let lines = warnings(&snapshotter);
    assert!(lines.iter().any(|line| line.contains(&contents::id_of("snap"))), "{lines:?}");
    Ok(())
}

async fn no_snapshot_is_taken_for_a_retained_content_that_is_deleted_after_a_refusal(w: &mut World) -> Result<()> {
    contents::prepare(w, json!({})).await?;
    let mut is_first = true;
    w.driver.script::<CreateSnapshot>(move |_| {
        Act::fail(if std::mem::take(&mut is_first) { Code::Unavailable } else { Code::FailedPrecondition })
    });
    let first = w.start(SNAPSHOTTER, "--retry-interval-start=3s").await?;
    let content = contents::content(w, "snap", json!({"spec": {"deletionPolicy": "Retain"}})).await?;
    until_error(&content, "FailedPrecondition").await?;
    content.until("the call's end", |it| it["metadata"]["annotations"][contents::BEING_CREATED] != "yes").await?;
    first.kill();
    contents::release(&content).await?;
    w.driver.release();
    let second = w.start(SNAPSHOTTER, "").await?;
    content.until_gone().await?;
    assert_eq!(contents::stored_snapshots(w), [""; 0], "warnings: {:?}", warnings(&second));
    Ok(())
}

/// The entry is an earlier process's, and cannot be settled for want of its Secret.
async fn an_orphan_never_expires_if_its_claims_name_is_used_while_anothers_entry_waits(w: &mut World) -> Result<()> {
    let secret = w.secret("login", "x").await?;
    let (_, orphan) = abandon(w, json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    secret.delete().await?;
    // This is what upstream leaves if it leads meanwhile, and a later claim of that name is retained.
    let (claim, retained) = w.bound_claim("data", reclaim("Retain")).await?;
    claim.delete_and_wait().await?;
    let provisioner = w.start(Provisioner, "--delete-orphans-after=1ms --retry-interval-max=2s").await?;
    orphan.event("UnfinishedVolume", "cannot be reached").await?;
    w.until_volumes_reconciled(&provisioner).await?;
    retained.delete_and_wait().await?;
    w.until_volumes_reconciled(&provisioner).await?;
    w.secret("login", "x").await?;
    until_clear(w).await?;
    let is_spared = |it: &Value| {
        it["metadata"]["annotations"]["journal.outrigger/deletable-while-claim-uid"].is_null()
            && it["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
    };
    wait::find("the orphan to be spared", async || {
        anyhow::ensure!(w.driver.count::<Delete>() == 0, "the orphan has expired");
        Ok(orphan.get().await?.filter(is_spared).map(drop))
    })
    .await
}

async fn a_volume_is_finished_in_its_zone_although_its_node_and_class_are_replaced(w: &mut World) -> Result<()> {
    let (_, node) = dead_zone(w).await?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let late_binding = json!({"volumeBindingMode": "WaitForFirstConsumer"});
    let class = w.class(late_binding.clone()).await?;
    let claim = w.claim("data", on_node(w, "a")).await?;
    w.driver.call::<Create>(2).await?;
    for object in node {
        object.delete().await?;
    }
    w.driver.call::<Create>(w.driver.count::<Create>() + MARKER_CALLS).await?;
    class.delete_and_wait().await?;
    w.class(late_binding).await?;
    w.driver.call::<Create>(w.driver.count::<Create>() + MARKER_CALLS).await?;
    w.driver.script::<Create>(|_| Act::Serve);
    assert_eq!(zone_of(&w.bound(&claim).await?).await?, "a");
    Ok(())
}

async fn a_cancelled_claims_volume_is_deleted_although_its_class_now_retains(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, "--timeout=10m").await?;
    let class = w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::Hold);
    let claim = w.claim("data", json!({})).await?;
    let volume = w.future_volume(&claim).await?;
    w.driver.call::<Create>(1).await?;
    claim.delete_and_wait().await?;
    class.delete_and_wait().await?;
    w.class(json!({"reclaimPolicy": "Retain"})).await?;
    w.driver.release();
    until_deleted(w, &volume).await
}
