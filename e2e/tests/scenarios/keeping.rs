//! Recovery deletes no volume that may be in use, and takes no entry on trust.

use crate::{
    journal::{ENTRY, crash_in_mid_create, entries, orphan, until_clear},
    prelude::*,
};

scenarios! {
    differs: [
        a_retained_volume_is_never_deleted,
        a_volume_set_to_retain_while_the_provisioner_is_down_is_kept,
        a_volume_imported_while_the_provisioner_is_down_is_kept,
        a_volume_imported_while_its_recovered_pv_awaits_deletion_is_kept,
        a_volume_imported_while_the_pv_watch_is_broken_is_kept,
        a_volume_imported_while_its_claim_is_pending_is_kept,
        a_stale_entry_yields_a_retained_pv_and_a_warning,
        a_forged_entry_gets_no_secret_and_no_volume,
    ],
}

async fn the_lease(w: &World) -> Result<(Object, Value)> {
    let lease = w.api.list("Lease").await?.pop().unwrap();
    Ok((w.api.object("Lease", text(&lease["metadata"]["name"])), lease))
}

/// Kills the provisioner after it has written the PV and before it has cleared the entry. Then the volume is used,
/// `meanwhile` happens to the PV, and claim and PV are deleted.
async fn crash_after_the_pv(w: &World, policy: &str, meanwhile: Value) -> Result<()> {
    w.class(json!({"reclaimPolicy": policy})).await?;
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    proxy.judge(
        |line| if line.contains("/leases/") && !line.starts_with("GET") { Verdict::Swallow } else { Verdict::Pass },
    );
    let claim = w.claim("data", json!({})).await?;
    let volume = w.bound(&claim).await?;
    let has_written = |method: &str| !proxy.seen(&[method, "/leases/"]).is_empty();
    wait::until("an attempt to clear the entry", || ["PUT", "PATCH", "DELETE"].into_iter().any(has_written)).await?;
    provisioner.kill();
    assert_eq!(entries(&w.api.list("Lease").await?).len(), 1);
    volume.patch(meanwhile).await?;
    claim.delete_and_wait().await?;
    volume.delete().await?;

    let provisioner = w.start(Provisioner, "").await?;
    volume.until_gone().await?;
    until_clear(w).await?;
    w.until_claims_reconciled(&provisioner).await?;
    w.until_volumes_reconciled(&provisioner).await?;
    assert_eq!((w.driver.count::<Create>(), w.driver.count::<Delete>(), volume.get().await?), (1, 0, None));
    Ok(())
}

async fn a_retained_volume_is_never_deleted(w: &mut World) -> Result<()> {
    crash_after_the_pv(w, "Retain", json!({})).await
}

async fn a_volume_set_to_retain_while_the_provisioner_is_down_is_kept(w: &mut World) -> Result<()> {
    crash_after_the_pv(w, "Delete", reclaim("Retain")).await
}

async fn a_volume_imported_while_the_provisioner_is_down_is_kept(w: &mut World) -> Result<()> {
    let (_, volume) = orphan(w, json!({})).await?;
    import(w, &volume).await?;
    let provisioner = w.start(Provisioner, "").await?;
    until_clear(w).await?;
    w.until_claims_reconciled(&provisioner).await?;
    w.until_volumes_reconciled(&provisioner).await?;
    assert_eq!((volume.get().await?, w.driver.count::<Delete>(), w.driver.storage().folders()), (None, 0, 1));
    Ok(())
}

async fn import(w: &World, volume: &Object) -> Result<Object> {
    w.volume("imported", json!({"spec": {"csi": {"volumeHandle": format!("id-{}", volume.name)}}})).await
}

async fn a_volume_imported_while_its_recovered_pv_awaits_deletion_is_kept(w: &mut World) -> Result<()> {
    let (_, volume) = orphan(w, json!({})).await?;
    w.driver.play::<Delete>(vec![Act::fail(Code::Internal)]);
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.driver.call::<Delete>(1).await?;
    provisioner.kill();
    import(w, &volume).await?;
    let _provisioner = w.start(Provisioner, "").await?;
    volume.event("VolumeFailedDelete", "names the same volume").await?;
    assert_eq!(w.driver.storage().folders(), 1);
    Ok(())
}

async fn a_volume_imported_while_the_pv_watch_is_broken_is_kept(w: &mut World) -> Result<()> {
    let (_, volume) = orphan(w, json!({})).await?;
    w.driver.script::<Delete>(|_| Act::fail(Code::Internal));
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, QUICK_RETRIES).await?;
    w.driver.call::<Delete>(1).await?;
    proxy.break_watches("persistentvolumes");
    import(w, &volume).await?;
    volume.event("VolumeFailedDelete", "names the same volume").await.map(drop)
}

async fn a_volume_imported_while_its_claim_is_pending_is_kept(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, volume) = crash_in_mid_create(w, json!({})).await?;
    let imported = import(w, &volume).await?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    claim.event("ProvisioningFailed", "another PV names the volume").await?;
    imported.delete_and_wait().await?;
    volume.until_field("/spec/persistentVolumeReclaimPolicy", "Retain").await.map(drop)
}

async fn a_stale_entry_yields_a_retained_pv_and_a_warning(w: &mut World) -> Result<()> {
    let (_, volume) = orphan(w, json!({})).await?;
    let (waiting, _) = crash_with_orphan_pending(w).await?;
    the_lease(w).await?.0.patch(json!({"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}})).await?;
    // The first successor renews the Lease and dies too, and the entries stay stale.
    w.driver.script::<Create>(|_| Act::Hold);
    let (successor, calls) = (w.start(Provisioner, "").await?, w.driver.count::<Create>());
    w.driver.call::<Create>(calls + 1).await?;
    successor.kill();
    w.driver.release();

    let _provisioner = w.start(Provisioner, "").await?;
    volume.until_field("/spec/persistentVolumeReclaimPolicy", "Retain").await?;
    assert_eq!(volume.event("UnfinishedVolume", "Retain").await?["type"], "Warning");
    assert_eq!(w.bound(&waiting).await?.read().await?["spec"]["persistentVolumeReclaimPolicy"], "Delete");
    until_clear(w).await?;
    assert_eq!(w.driver.count::<Delete>(), 0);
    Ok(())
}

/// Adds the entry of a claim that still waits, without settling the one that is there.
async fn crash_with_orphan_pending(w: &World) -> Result<(Object, Object)> {
    w.driver.script::<Create>(|_| Act::LoseReply);
    let provisioner = w.start(Provisioner, "").await?;
    let claim = w.claim("waiting", json!({})).await?;
    w.driver.until_holding(2).await?;
    provisioner.kill();
    Ok((claim.clone(), w.future_volume(&claim).await?))
}

async fn a_forged_entry_gets_no_secret_and_no_volume(w: &mut World) -> Result<()> {
    w.secret("own", "four").await?;
    w.secret("theirs", "five").await?;
    w.driver.storage().add("id-their-database", GIB)?;
    orphan(w, json!({"parameters": secret_parameters(w, "provisioner-secret", "own")})).await?;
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
        forge(3, json!({"class": "absent", "parameters": {"server": "mine"}})),
        forge(4, json!({"name": "their-database"})),
        json!({format!("{ENTRY}junk"): "{]"}),
    ];
    lease.patch(json!({"metadata": {"annotations": forgeries.into_iter().reduce(merged)}})).await?;

    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    provisioner.until_metric("csi_sidecar_journal_stuck_volume", &[], 3).await?;
    w.api.object("PersistentVolume", "their-database").event("UnfinishedVolume", "does not derive").await?;
    w.driver.until_holding(1).await?;
    provisioner.until_logged("the entry junk").await?;
    assert_eq!(w.driver.calls::<Create>(), vec![w.driver.call(1).await?; 2]);
    assert!(w.driver.count::<Delete>() == 1 && w.driver.storage().volumes.contains_key("id-their-database"));
    Ok(())
}
