//! Recovery deletes no volume that may be in use, and takes no entry on trust.

use outrigger_e2e::sidecar::Launch;

use crate::{
    journal::{ENTRY, POLICY, abandon, crash_in_mid_create, entries, is_kept_as_orphan, until_clear, until_orphaned},
    open_calls::until_retries_were_due,
    prelude::*,
};

scenarios! {
    same: [a_failed_call_is_not_repeated_for_a_claim_that_is_made_again],
    differs: [
        an_open_call_leaves_an_orphan_when_its_claim_is_made_again,
        a_failed_call_and_a_crash_leave_an_orphan_when_the_claim_is_made_again,
        a_volume_that_upstream_finished_and_a_person_retained_becomes_an_orphan @ WithUpstream,
        a_volume_that_was_finished_without_the_journal_and_retained_becomes_an_orphan,
        a_retained_volume_whose_entry_outlives_its_pv_becomes_an_orphan,
        a_volume_whose_pv_lost_its_finalizer_becomes_an_orphan,
        a_volume_set_to_retain_while_the_provisioner_is_down_is_kept,
        an_entry_from_a_backup_leaves_an_orphan,
        a_volume_imported_while_the_provisioner_is_down_gets_no_second_pv,
        a_volume_imported_while_the_pv_watch_is_broken_gets_no_second_pv,
        a_volume_imported_while_its_claim_is_pending_outlives_the_claim,
        a_forged_entry_gets_no_secret_and_no_volume,
    ],
}

async fn the_lease(w: &World) -> Result<(Object, Value)> {
    let lease = w.api.list("Lease").await?.pop().unwrap();
    Ok((w.api.object("Lease", text(&lease["metadata"]["name"])), lease))
}

/// Gives every call for the first claim `act`, then deletes the claim and makes it again under its name. A driver may
/// name a folder after the claim, so deleting the first claim's volume would delete the second's data. Gives the first
/// claim's PV.
async fn fail_and_make_again(w: &World, act: fn() -> Act<Create>) -> Result<Object> {
    w.class(json!({})).await?;
    w.driver.script::<Create>(move |_| act());
    let first = w.claim("data", json!({})).await?;
    let volume = w.future_volume(&first).await?;
    first.event("ProvisioningFailed", "scripted failure").await?;
    let name = volume.name.clone();
    w.driver.script(move |request: &Create| if request.name == name { act() } else { Act::Serve });
    first.delete_and_wait().await?;
    w.claim("data", json!({})).await?;
    Ok(volume)
}

async fn a_failed_call_is_not_repeated_for_a_claim_that_is_made_again(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let volume = fail_and_make_again(w, || Act::ServeThenFail(Code::Internal)).await?;
    w.bound(&w.api.object("PersistentVolumeClaim", "data")).await?;
    until_clear(w).await?;
    w.until_claims_reconciled(&provisioner).await?;
    let calls = w.driver.history(&volume.name);
    w.driver.release();
    until_retries_were_due(w).await?;
    assert_eq!((w.driver.history(&volume.name), w.driver.count::<Delete>(), volume.get().await?), (calls, 0, None));
    Ok(())
}

async fn an_open_call_leaves_an_orphan_when_its_claim_is_made_again(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let volume = fail_and_make_again(w, || Act::ServeThenFail(Code::DeadlineExceeded)).await?;
    w.bound(&w.api.object("PersistentVolumeClaim", "data")).await?;
    w.driver.release();
    is_kept_as_orphan(w, &provisioner, &volume).await
}

async fn a_failed_call_and_a_crash_leave_an_orphan_when_the_claim_is_made_again(w: &mut World) -> Result<()> {
    let (first, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    proxy.judge(swallow_changes_of_leases);
    let volume = fail_and_make_again(w, || Act::ServeThenFail(Code::Internal)).await?;
    first.kill();
    w.driver.release();
    let provisioner = w.start(Provisioner, "").await?;
    assert_ne!(w.bound(&w.api.object("PersistentVolumeClaim", "data")).await?.name, volume.name);
    is_kept_as_orphan(w, &provisioner, &volume).await
}

/// `other` leads between two terms of ours, and knows nothing of the journal.
async fn finish_and_retain(w: &World, other: Launch) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, volume) = crash_in_mid_create(w, json!({})).await?;
    let other = other.start().await?;
    w.bound(&claim).await?;
    volume.patch(reclaim("Retain")).await?;
    claim.delete_and_wait().await?;
    volume.delete_and_wait().await?;
    other.kill();
    is_kept_as_orphan(w, &w.start(Provisioner, "").await?, &volume).await
}

async fn a_volume_that_upstream_finished_and_a_person_retained_becomes_an_orphan(w: &mut World) -> Result<()> {
    finish_and_retain(w, w.launch(Provisioner).await?.instead(&w.binaries.upstreams().unwrap())).await
}

async fn a_volume_that_was_finished_without_the_journal_and_retained_becomes_an_orphan(w: &mut World) -> Result<()> {
    finish_and_retain(w, w.launch(Provisioner).await?.flags("--journal=false")).await
}

/// A Lease can be created, and then never changed.
pub fn swallow_changes_of_leases(line: &str) -> Verdict {
    if line.contains("/leases/") && !line.starts_with("GET") { Verdict::Swallow } else { Verdict::Pass }
}

/// Kills the provisioner after it has written the PV and before it has cleared the entry. Then the claim is deleted.
async fn crash_after_the_pv(w: &World, policy: &str) -> Result<Object> {
    w.class(json!({"reclaimPolicy": policy})).await?;
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    proxy.judge(swallow_changes_of_leases);
    let claim = w.claim("data", json!({})).await?;
    let volume = w.bound(&claim).await?;
    volume.until("the policy's finalizers", |it| holds(it, PROVISIONER_FINALIZER) == (policy == "Delete")).await?;
    provisioner.kill();
    assert_eq!(entries(&w.api.list("Lease").await?).len(), 1);
    claim.delete_and_wait().await?;
    Ok(volume)
}

async fn a_retained_volume_whose_entry_outlives_its_pv_becomes_an_orphan(w: &mut World) -> Result<()> {
    let volume = crash_after_the_pv(w, "Retain").await?;
    volume.delete_and_wait().await?;
    is_kept_as_orphan(w, &w.start(Provisioner, "").await?, &volume).await
}

async fn a_volume_whose_pv_lost_its_finalizer_becomes_an_orphan(w: &mut World) -> Result<()> {
    let volume = crash_after_the_pv(w, "Delete").await?;
    volume.purge().await?;
    is_kept_as_orphan(w, &w.start(Provisioner, "").await?, &volume).await
}

async fn a_volume_set_to_retain_while_the_provisioner_is_down_is_kept(w: &mut World) -> Result<()> {
    let volume = crash_after_the_pv(w, "Delete").await?;
    volume.patch(reclaim("Retain")).await?;
    let provisioner = w.start(Provisioner, "").await?;
    until_clear(w).await?;
    volume.delete_and_wait().await?;
    w.until_volumes_reconciled(&provisioner).await?;
    assert_eq!((w.driver.count::<Create>(), w.driver.count::<Delete>(), volume.get().await?), (1, 0, None));
    Ok(())
}

async fn an_entry_from_a_backup_leaves_an_orphan(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, volume) = crash_in_mid_create(w, json!({})).await?;
    let (lease, backup) = the_lease(w).await?;
    let provisioner = w.start(Provisioner, "").await?;
    w.bound(&claim).await?;
    lease.until_gone().await?;
    volume.patch(reclaim("Retain")).await?;
    claim.delete_and_wait().await?;
    volume.delete_and_wait().await?;
    let restored = merged(backup, json!({"metadata": {"uid": null, "resourceVersion": null}}));
    w.api.create("Lease", &lease.name, restored).await?;
    is_kept_as_orphan(w, &provisioner, &volume).await
}

/// A static PV for the volume that `volume` would name.
pub async fn import(w: &World, volume: &Object) -> Result<Object> {
    w.volume("imported", json!({"spec": {"csi": {"volumeHandle": format!("id-{}", volume.name)}}})).await
}

async fn a_volume_imported_while_the_provisioner_is_down_gets_no_second_pv(w: &mut World) -> Result<()> {
    let (_, volume) = abandon(w, json!({})).await?;
    import(w, &volume).await?;
    let provisioner = w.start(Provisioner, "").await?;
    until_clear(w).await?;
    w.until_claims_reconciled(&provisioner).await?;
    w.until_volumes_reconciled(&provisioner).await?;
    assert_eq!((volume.get().await?, w.driver.count::<Delete>(), w.driver.storage().folders()), (None, 0, 1));
    Ok(())
}

async fn a_volume_imported_while_the_pv_watch_is_broken_gets_no_second_pv(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::ServeThenFail(Code::DeadlineExceeded));
    let claim = w.claim("data", json!({})).await?;
    let volume = w.future_volume(&claim).await?;
    w.driver.until_holding(1).await?;
    claim.delete_and_wait().await?;
    proxy.break_watches("persistentvolumes");
    import(w, &volume).await?;
    w.driver.release();
    until_clear(w).await?;
    assert_eq!((volume.get().await?, w.driver.count::<Delete>(), w.driver.storage().folders()), (None, 0, 1));
    Ok(())
}

async fn a_volume_imported_while_its_claim_is_pending_outlives_the_claim(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, volume) = crash_in_mid_create(w, json!({})).await?;
    let imported = import(w, &volume).await?;
    let _provisioner = w.start(Provisioner, "").await?;
    w.bound(&claim).await?.until_field(POLICY, "Delete").await?;
    claim.delete().await?;
    volume.event("VolumeFailedDelete", &imported.name).await?;
    assert_eq!(w.driver.count::<Delete>(), 0);
    Ok(())
}

async fn a_forged_entry_gets_no_secret_and_no_volume(w: &mut World) -> Result<()> {
    w.secret("own", "four").await?;
    w.secret("theirs", "five").await?;
    w.driver.storage().add("id-their-database", GIB)?;
    let (_, volume) = abandon(w, json!({"parameters": secret_parameters(w, "provisioner-secret", "own")})).await?;
    let (lease, stored) = the_lease(w).await?;
    let genuine: Value = serde_json::from_str(text(entries(std::slice::from_ref(&stored))[0].1))?;
    let forge = |digit: u8, change: Value| {
        let uid = format!("0000000{digit}-0000-0000-0000-000000000000");
        let intent = merged(json!({"name": format!("pvc-{uid}"), "claim": {"uid": uid}}), change);
        json!({format!("{ENTRY}{uid}"): merged(genuine.clone(), json!({"intent": intent})).to_string()})
    };
    let theirs = json!({"provisioner": {"name": "theirs"}});
    let forgeries = [
        forge(1, json!({"secrets": theirs})),
        forge(2, json!({"secrets": theirs, "class": "absent"})),
        forge(3, json!({"class": "not/a/name", "parameters": {"server": "mine"}})),
        forge(4, json!({"name": "their-database"})),
        json!({format!("{ENTRY}junk"): "{]"}),
    ];
    lease.patch(json!({"metadata": {"annotations": forgeries.into_iter().reduce(merged)}})).await?;

    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    provisioner.until_metric("csi_sidecar_journal_stuck_volume", &[], 3).await?;
    w.api.object("PersistentVolume", "their-database").event("UnfinishedVolume", "does not derive").await?;
    until_orphaned(&volume).await?;
    provisioner.until_logged("the entry junk").await?;
    assert!(!provisioner.log().contains("cannot read the StorageClass"));
    assert_eq!(w.driver.calls::<Create>(), vec![w.driver.call(1).await?; 2]);
    assert_eq!((w.driver.count::<Delete>(), w.driver.storage().folders()), (0, 2));
    Ok(())
}
