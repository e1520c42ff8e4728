//! Some drivers name a volume's folder after its claim, so the volumes of claims of one name may share their data.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use crate::{
    fixtures::{provisioned, warnings},
    journal::{POLICY, abandon, is_kept_as_orphan, until_clear, until_orphaned},
    prelude::*,
};

scenarios! {
    differs: [
        jobs_that_reuse_names_leave_nothing_and_lose_no_folder,
        a_later_claim_waits_for_the_delete_of_a_released_volume,
        a_later_claim_does_not_wait_for_a_volume_that_is_attached,
        an_earlier_volume_that_cannot_be_deleted_in_time_becomes_an_orphan,
        an_orphan_never_expires_if_its_claim_was_replaced_during_the_call,
        an_orphan_never_expires_if_its_claims_name_is_used_before_it_is_written,
        an_orphan_never_expires_if_its_claims_name_was_used_while_we_were_away,
    ],
}

const DELETABLE: &str = "journal.outrigger/deletable-while-claim-uid";

/// Has the driver act as one whose folders are named after claims, and gives the volumes whose delete took the folder
/// of a later volume. It needs `--extra-create-metadata`.
fn track_folders(w: &World, create: fn() -> Act<Create>) -> Arc<Mutex<Vec<String>>> {
    let by_claim = Arc::new(Mutex::new(HashMap::<String, Vec<String>>::new()));
    let made = by_claim.clone();
    w.driver.script(move |request: &Create| {
        let mut made = made.lock();
        let volumes = made.entry(request.parameters["csi.storage.k8s.io/pvc/name"].clone()).or_default();
        let id = format!("id-{}", request.name);
        if !volumes.contains(&id) {
            volumes.push(id);
        }
        create()
    });
    let wrong_deletes = Arc::new(Mutex::new(Vec::new()));
    let wrong = wrong_deletes.clone();
    w.driver.script(move |request: &Delete| {
        if !by_claim.lock().values().any(|volumes| volumes.last() == Some(&request.volume_id)) {
            wrong.lock().push(request.volume_id.clone());
        }
        Act::Serve
    });
    wrong_deletes
}

async fn jobs_that_reuse_names_leave_nothing_and_lose_no_folder(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, "--extra-create-metadata").await?;
    w.class(json!({})).await?;
    let wrong_deletes = track_folders(w, || Act::Delay(Duration::from_secs(2)));
    let pipeline = async |number: usize| {
        for run in 0..5 {
            let claim = w.claim(&format!("job{number}"), json!({})).await?;
            let volume = w.future_volume(&claim).await?;
            match (number + run * (1 + number / 3)) % 3 {
                0 => drop(w.bound(&claim).await?),
                1 => wait::until("its call", || !w.driver.history(&volume.name).is_empty()).await?,
                _ => {}
            }
            claim.delete_and_wait().await?;
        }
        Ok(())
    };
    many(12, pipeline).await?;
    until_clear(w).await?;
    let is_ours = |volume: &Value| volume["spec"]["csi"]["driver"] == w.driver_name();
    w.api.until_listed("PersistentVolume", "no PV", |volumes| !volumes.iter().any(is_ours)).await?;
    assert_eq!((w.driver.storage().folders(), wrong_deletes.lock().clone()), (0, Vec::new()));
    assert_eq!(warnings(&provisioner), Vec::<String>::new());
    Ok(())
}

async fn a_later_claim_waits_for_the_delete_of_a_released_volume(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, &format!("{NO_RETRIES} --timeout=5m")).await?;
    w.class(json!({})).await?;
    let (claim, earlier) = provisioned(w, "data").await?;
    w.driver.play::<Delete>(vec![Act::Hold]);
    claim.delete_and_wait().await?;
    w.claim("data", json!({})).await?.event("Provisioning", &earlier.name).await?;
    w.driver.call::<Delete>(1).await?;
    assert_eq!(w.driver.count::<Create>(), 1);
    w.driver.release();
    w.bound(&claim).await?;
    assert_eq!(earlier.get().await?, None);
    Ok(())
}

async fn a_later_claim_does_not_wait_for_a_volume_that_is_attached(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    let (claim, earlier) = provisioned(w, "data").await?;
    w.attachment("data", &earlier, "node").await?;
    claim.delete_and_wait().await?;
    provisioned(w, "data").await?;
    assert!(!provisioner.log().contains("No longer waiting"));
    Ok(())
}

/// Replaces a claim during its call, which the driver holds until it is released. Gives the new claim and the old PV.
async fn replace_during_the_call(w: &World) -> Result<(Object, Object)> {
    w.class(json!({})).await?;
    w.driver.play::<Create>(vec![Act::Hold]);
    let claim = w.claim("data", json!({})).await?;
    let earlier = w.future_volume(&claim).await?;
    w.driver.call::<Create>(1).await?;
    claim.delete_and_wait().await?;
    w.claim("data", json!({})).await?.event("Provisioning", &earlier.name).await?;
    Ok((claim, earlier))
}

async fn an_earlier_volume_that_cannot_be_deleted_in_time_becomes_an_orphan(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, "--timeout=5m --retry-interval-max=2s").await?;
    let (claim, earlier) = replace_during_the_call(w).await?;
    w.driver.release();
    w.driver.script::<Delete>(|_| Act::fail(Code::Internal));
    w.bound(&claim).await?;
    assert!(until_orphaned(&earlier).await?["metadata"]["annotations"][DELETABLE].is_null());
    assert!(
        warnings(&provisioner).iter().any(|line| line.contains("No longer waiting") && line.contains(&earlier.name))
    );
    assert_eq!(w.driver.storage().folders(), 2);
    Ok(())
}

/// Retains the claim's volume, and removes the claim.
async fn retain_and_delete(w: &World, claim: &Object) -> Result<Object> {
    let volume = w.bound(claim).await?;
    volume.patch(reclaim("Retain")).await?;
    claim.delete_and_wait().await?;
    Ok(volume)
}

async fn never_expires(w: &World, provisioner: &Sidecar, orphan: &Object) -> Result<()> {
    is_kept_as_orphan(w, provisioner, orphan).await?;
    let stored = orphan.until("its expiry to end", |it| it["metadata"]["annotations"][DELETABLE].is_null()).await?;
    assert_eq!(stored.pointer(POLICY).unwrap(), "Retain");
    Ok(())
}

async fn an_orphan_never_expires_if_its_claim_was_replaced_during_the_call(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, "--timeout=5m --delete-orphans-after=1ms").await?;
    let (claim, orphan) = replace_during_the_call(w).await?;
    retain_and_delete(w, &claim).await?.delete_and_wait().await?;
    w.driver.release();
    never_expires(w, &provisioner, &orphan).await
}

/// The earlier entry cannot be settled for want of its Secret, and only the journal carries the reuse over a crash.
async fn an_orphan_never_expires_if_its_claims_name_is_used_before_it_is_written(w: &mut World) -> Result<()> {
    let secret = w.secret("login", "x").await?;
    let (_, orphan) = abandon(w, json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    secret.delete().await?;
    let first = w.start(Provisioner, "").await?;
    let class = w.named_class("plain", json!({})).await?;
    let claim = w.claim("data", json!({"spec": {"storageClassName": class.name}})).await?;
    retain_and_delete(w, &claim).await?.delete_and_wait().await?;
    w.api.until_listed("Lease", "one entry", |leases| crate::journal::entries(leases).len() == 1).await?;
    first.kill();
    w.secret("login", "x").await?;
    never_expires(w, &w.start(Provisioner, "--delete-orphans-after=1ms").await?, &orphan).await
}

async fn an_orphan_never_expires_if_its_claims_name_was_used_while_we_were_away(w: &mut World) -> Result<()> {
    let (_, orphan) = abandon(w, json!({})).await?;
    let first = w.start(Provisioner, "").await?;
    assert!(until_orphaned(&orphan).await?["metadata"]["annotations"][DELETABLE].is_string());
    first.kill();
    w.bound_claim("data", json!({})).await?.0.delete_and_wait().await?;
    never_expires(w, &w.start(Provisioner, "--delete-orphans-after=1ms").await?, &orphan).await
}
