//! A controller starts while the API server's cache is far behind.

use outrigger_e2e::{proxy::Proxy, roles::Role};

use crate::prelude::*;

scenarios! {
    differs: [
        a_claim_that_has_gone_does_not_revive_its_retained_volume,
        a_stale_pv_list_cannot_hide_that_a_volume_was_imported,
        a_pv_that_was_replaced_is_attached_as_it_is_now,
    ],
}

async fn freeze(w: &World, role: Role, resource: &'static str) -> Result<Proxy> {
    let proxy = Proxy::start(&w.kubeconfig(role).await?).await?;
    proxy.freeze_cache(&w.api, resource).await?;
    Ok(proxy)
}

async fn start(w: &World, role: Role, proxy: &Proxy) -> Result<Sidecar> {
    w.launch(role).await?.path("--kubeconfig", &proxy.kubeconfig).start().await
}

async fn a_claim_that_has_gone_does_not_revive_its_retained_volume(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    claim.until("its provisioner to be named", |claim| claim["metadata"]["annotations"].is_object()).await?;
    let proxy = freeze(w, Provisioner, "persistentvolumeclaims").await?;
    let earlier = w.start(Provisioner, "").await?;
    let volume = w.bound(&claim).await?;
    volume.patch(reclaim("Retain")).await?;
    claim.delete_and_wait().await?;
    volume.delete_and_wait().await?;
    earlier.terminate().await?;

    let provisioner = start(w, Provisioner, &proxy).await?;
    let reconciles = || provisioner.metric("workqueue_work_duration_seconds_count", &["\"claims\""]);
    wait::until("the stale claim to be reconciled", || reconciles() >= Some(1.)).await?;
    provisioner.until_idle("claims").await?;
    assert_eq!((w.driver.count::<Create>(), volume.get().await?, w.driver.storage().folders()), (1, None, 1));
    Ok(())
}

async fn a_stale_pv_list_cannot_hide_that_a_volume_was_imported(w: &mut World) -> Result<()> {
    let made_by_us = json!({"metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": w.driver_name()}}});
    let (claim, volume) = w.bound_claim("data", merged(reclaim("Delete"), made_by_us)).await?;
    claim.delete().await?;
    volume.until_field("/status/phase", "Released").await?;
    let proxy = freeze(w, Provisioner, "persistentvolumes").await?;
    w.volume("imported", json!({"spec": {"csi": {"volumeHandle": "id-data"}}})).await?;

    let _provisioner = start(w, Provisioner, &proxy).await?;
    volume.event("VolumeFailedDelete", "names the same volume").await?;
    assert_eq!(w.driver.count::<Delete>(), 0);
    Ok(())
}

async fn a_pv_that_was_replaced_is_attached_as_it_is_now(w: &mut World) -> Result<()> {
    let old = w.volume("data", json!({"metadata": {"finalizers": [attacher_finalizer(w)]}})).await?;
    w.csi_node("node", &[]).await?;
    let proxy = freeze(w, Attacher, "persistentvolumes").await?;
    old.purge().await?;
    let volume = w.volume("data", json!({"spec": {"csi": {"volumeHandle": "id-new"}}})).await?;
    w.attachment("data", &volume, "node").await?;

    let _attacher = start(w, Attacher, &proxy).await?;
    assert_eq!(w.driver.call::<Publish>(1).await?.volume_id, "id-new");
    Ok(())
}
