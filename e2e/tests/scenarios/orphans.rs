//! Orphan PVs: how they are shown, and who may delete them.

use crate::{
    journal::{POLICY, abandon, delete_orphan, is_kept_as_orphan, nothing_remains, until_clear, until_orphaned},
    keeping::import,
    prelude::*,
};

scenarios! {
    differs: [
        an_orphan_is_counted_and_is_deleted_with_its_secret_although_its_class_is_gone,
        a_new_claim_of_the_same_name_does_not_bind_to_an_orphan,
        only_old_orphans_whose_class_said_delete_expire,
        an_orphan_expires_when_it_comes_of_age,
        an_orphan_never_expires_once_a_claim_has_had_its_claims_name,
        an_orphan_that_was_bound_never_expires,
        an_orphan_whose_volume_another_pv_has_named_never_expires,
        an_orphan_does_not_expire_when_its_volume_was_imported_during_a_restart,
    ],
}

const GAUGE: &str = "csi_sidecar_orphan_volumes";
const EXPIRE_AT_ONCE: &str = "--delete-orphans-after=1ms";

/// Gives an orphan PV for a claim of each name, whose class has the policy beside it, and the provisioner that wrote them.
async fn orphans<const N: usize>(w: &World, claims: [(&str, &str); N]) -> Result<(Sidecar, [Object; N])> {
    let (crashing, mut volumes) = (w.start(Provisioner, "").await?, Vec::new());
    w.driver.script::<Create>(|_| Act::LoseReply);
    for (name, policy) in claims {
        let class = w.named_class(name, json!({"reclaimPolicy": policy})).await?;
        let claim = w.claim(name, json!({"spec": {"storageClassName": class.name}})).await?;
        volumes.push(w.future_volume(&claim).await?);
    }
    w.driver.until_holding(N).await?;
    crashing.kill();
    w.driver.release();
    for (name, _) in claims {
        w.api.object("PersistentVolumeClaim", name).delete_and_wait().await?;
    }
    let provisioner = w.start(Provisioner, "").await?;
    for volume in &volumes {
        until_orphaned(volume).await?;
    }
    until_clear(w).await?;
    Ok((provisioner, std::array::from_fn(|number| volumes[number].clone())))
}

/// Starts a provisioner for which every orphan is old enough, and checks that it deletes `expiring` and not `kept`.
async fn only_one_expires(w: &World, expiring: &Object, kept: &Object) -> Result<Sidecar> {
    let provisioner = w.start(Provisioner, EXPIRE_AT_ONCE).await?;
    expiring.until_gone().await?;
    w.until_volumes_reconciled(&provisioner).await?;
    assert_eq!(kept.read().await?.pointer(POLICY).unwrap(), "Retain");
    assert_eq!(w.driver.storage().volumes.keys().collect::<Vec<_>>(), [&format!("id-{}", kept.name)]);
    Ok(provisioner)
}

async fn an_orphan_is_counted_and_is_deleted_with_its_secret_although_its_class_is_gone(w: &mut World) -> Result<()> {
    w.secret("login", "three").await?;
    let (class, volume) =
        abandon(w, json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    class.delete().await?;
    let first = w.start(Provisioner, "").await?;
    is_kept_as_orphan(w, &first, &volume).await?;
    first.until_metric(GAUGE, &[], 1).await?;
    first.kill();

    let second = w.start(Provisioner, NO_RETRIES).await?;
    second.until_metric(GAUGE, &[], 1).await?;
    delete_orphan(&volume).await?;
    nothing_remains(w, &volume).await?;
    assert_eq!(w.driver.call::<Delete>(1).await?.secrets, secret_data("three"));
    second.until_metric(GAUGE, &[], 0).await
}

async fn a_new_claim_of_the_same_name_does_not_bind_to_an_orphan(w: &mut World) -> Result<()> {
    let (provisioner, [orphan]) = orphans(w, [("class", "Delete")]).await?;
    assert_ne!(w.bound(&w.claim("class", json!({})).await?).await?.name, orphan.name);
    is_kept_as_orphan(w, &provisioner, &orphan).await
}

async fn only_old_orphans_whose_class_said_delete_expire(w: &mut World) -> Result<()> {
    let (provisioner, [expiring, kept]) = orphans(w, [("a", "Delete"), ("b", "Retain")]).await?;
    provisioner.kill();
    let patient = w.start(Provisioner, "--delete-orphans-after=1h").await?;
    patient.until_metric(GAUGE, &[], 2).await?;
    w.until_volumes_reconciled(&patient).await?;
    patient.kill();
    until_orphaned(&expiring).await?;
    only_one_expires(w, &expiring, &kept).await?.until_metric(GAUGE, &[], 1).await
}

async fn an_orphan_expires_when_it_comes_of_age(w: &mut World) -> Result<()> {
    let (_, volume) = abandon(w, json!({})).await?;
    let _provisioner = w.start(Provisioner, &format!("{NO_RETRIES} --delete-orphans-after=3s")).await?;
    volume.event("UnfinishedVolume", "kept as the orphan PV").await?;
    nothing_remains(w, &volume).await
}

async fn an_orphan_never_expires_once_a_claim_has_had_its_claims_name(w: &mut World) -> Result<()> {
    let (provisioner, [expiring, kept]) = orphans(w, [("a", "Delete"), ("b", "Delete")]).await?;
    provisioner.kill();
    let namesake = w.claim("b", json!({"spec": {"storageClassName": w.own("none")}})).await?;
    only_one_expires(w, &expiring, &kept).await?.kill();
    namesake.delete_and_wait().await?;
    only_one_expires(w, &expiring, &kept).await.map(drop)
}

async fn an_orphan_that_was_bound_never_expires(w: &mut World) -> Result<()> {
    let (provisioner, [expiring, kept]) = orphans(w, [("a", "Delete"), ("b", "Delete")]).await?;
    kept.patch(json!({"spec": {"claimRef": null}})).await?;
    let user = w.claim("user", json!({"spec": {"storageClassName": w.own("b"), "volumeName": kept.name}})).await?;
    w.bound(&user).await?;
    provisioner.until_metric(GAUGE, &[], 1).await?;
    provisioner.kill();
    user.delete_and_wait().await?;
    kept.until_field("/status/phase", "Released").await?;
    only_one_expires(w, &expiring, &kept).await.map(drop)
}

async fn an_orphan_whose_volume_another_pv_has_named_never_expires(w: &mut World) -> Result<()> {
    let (provisioner, [expiring, kept]) = orphans(w, [("a", "Delete"), ("b", "Delete")]).await?;
    let imported = import(w, &kept).await?;
    w.until_volumes_reconciled(&provisioner).await?;
    provisioner.kill();
    imported.delete_and_wait().await?;
    only_one_expires(w, &expiring, &kept).await.map(drop)
}

async fn an_orphan_does_not_expire_when_its_volume_was_imported_during_a_restart(w: &mut World) -> Result<()> {
    let (provisioner, [expiring, kept]) = orphans(w, [("a", "Delete"), ("b", "Delete")]).await?;
    provisioner.kill();
    let imported = import(w, &kept).await?;
    let provisioner = only_one_expires(w, &expiring, &kept).await?;
    imported.delete_and_wait().await?;
    w.until_volumes_reconciled(&provisioner).await?;
    assert_eq!(kept.read().await?.pointer(POLICY).unwrap(), "Retain");
    Ok(())
}
