//! A watch stays open and shows nothing, so a controller's cache is wrong and looks healthy.

use outrigger_e2e::proxy::Proxy;

use crate::{fixtures::*, prelude::*};

scenarios! {
    differs: [
        a_volume_attached_while_the_watch_is_stalled_is_kept @ EachEtcd,
        a_volume_attached_while_the_watch_is_stalled_is_kept_among_many_attachments @ Alone @ EachEtcd,
        a_volume_whose_attachment_does_not_decode_is_kept @ EachEtcd,
        a_volume_imported_while_the_pv_watch_is_stalled_is_kept @ EachEtcd,
        a_pv_attached_while_the_watch_is_stalled_keeps_the_attachers_finalizer @ EachEtcd,
        a_class_replaced_while_the_watch_is_stalled_gives_its_new_reclaim_policy,
        a_pv_replaced_while_the_watch_is_stalled_is_attached_as_it_is_now,
        a_silent_watch_is_not_taken_for_a_broken_one @ Alone,
    ],
}

const ATTACHMENTS: &str = "volumeattachments";

/// Starts a provisioner and has it delete one volume, after which it watches VolumeAttachments.
async fn watching_attachments(w: &World, flags: &str) -> Result<(Sidecar, Proxy)> {
    let started = w.start_behind_proxy(Provisioner, flags).await?;
    w.class(json!({})).await?;
    let (claim, volume) = provisioned(w, "first").await?;
    claim.delete().await?;
    volume.until_gone().await?;
    Ok(started)
}

/// Attaches a new volume and releases it. Gives the attachment and the PV once the delete has failed for `cause`.
async fn kept_while_attached(w: &World, name: &str, cause: &str) -> Result<(Object, Object)> {
    let deletes = w.driver.count::<Delete>();
    let (claim, volume) = provisioned(w, name).await?;
    let attachment = w.attachment(name, &volume, NODE).await?;
    claim.delete().await?;
    with_at_most::<Delete, _>(w, deletes, volume.event("VolumeFailedDelete", cause)).await?;
    Ok((attachment, volume))
}

async fn a_volume_attached_while_the_watch_is_stalled_is_kept(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = watching_attachments(w, NO_RETRIES).await?;
    proxy.stall_watches(ATTACHMENTS).await?;
    let (attachment, volume) = kept_while_attached(w, "data", "still attached").await?;
    proxy.resume_watches(ATTACHMENTS);
    attachment.delete().await?;
    volume.until_gone().await
}

/// They take more than one page, so the first page of a list proves nothing.
async fn a_volume_attached_while_the_watch_is_stalled_is_kept_among_many_attachments(w: &mut World) -> Result<()> {
    let elsewhere = w.api.object("PersistentVolume", "elsewhere");
    many(520, async |number| w.attachment(&format!("a{number}"), &elsewhere, NODE).await).await?;
    let (_provisioner, proxy) = watching_attachments(w, NO_RETRIES).await?;
    proxy.stall_watches(ATTACHMENTS).await?;
    let first = kept_while_attached(w, "one-stalled", "still attached").await?;
    proxy.hold_watches(Some(ATTACHMENTS));
    let second = kept_while_attached(w, "all-stalled", "still attached").await?;

    proxy.drop_bookmarks();
    proxy.hold_watches(None);
    proxy.resume_watches(ATTACHMENTS);
    for (attachment, volume) in [first, second] {
        attachment.delete().await?;
        volume.until_gone().await?;
    }
    Ok(())
}

async fn a_volume_whose_attachment_does_not_decode_is_kept(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = watching_attachments(w, QUICK_RETRIES).await?;
    let (name, watches) = (w.own("data"), proxy.seen(&["/volumeattachments?watch"]).len());
    let spoil = move |attachment: &mut Value| {
        if attachment["metadata"]["name"] == name {
            attachment["spec"]["source"]["persistentVolumeName"] = json!(7);
        }
    };
    let spoil_all = move |answer: &mut Value| match answer.get_mut("items").and_then(Value::as_array_mut) {
        Some(items) => items.iter_mut().for_each(&spoil),
        None => spoil(&mut answer["object"]),
    };
    proxy.judge(
        move |line| if line.contains(ATTACHMENTS) { Verdict::rewrite(spoil_all.clone()) } else { Verdict::Pass },
    );
    proxy.cut_connections();
    proxy.until_seen(&["/volumeattachments?watch"], watches + 1).await?;

    let (attachment, volume) = kept_while_attached(w, "data", "decode").await?;
    attachment.delete().await?;
    volume.until_gone().await
}

async fn a_volume_imported_while_the_pv_watch_is_stalled_is_kept(w: &mut World) -> Result<()> {
    let (claim, volume) = w.bound_claim("data", deletable(w)).await?;
    let attachment = w.attachment("data", &volume, NODE).await?;
    claim.delete().await?;
    volume.until_field("/status/phase", "Released").await?;
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    volume.event("VolumeFailedDelete", "still attached").await?;

    proxy.stall_watches("persistentvolumes").await?;
    w.volume("imported", json!({"spec": {"csi": {"volumeHandle": "id-data"}}})).await?;
    attachment.delete().await?;
    with_at_most::<Delete, _>(w, 0, volume.event("VolumeFailedDelete", "names the same volume")).await.map(drop)
}

async fn a_pv_attached_while_the_watch_is_stalled_keeps_the_attachers_finalizer(w: &mut World) -> Result<()> {
    const QUEUE: &str = "csi-attacher-pv";
    let volume = w.volume("data", json!({"metadata": {"finalizers": [attacher_finalizer(w)]}})).await?;
    w.csi_node(NODE, &[]).await?;
    let (attacher, proxy) = w.start_behind_proxy(Attacher, NO_RETRIES).await?;
    proxy.stall_watches(ATTACHMENTS).await?;
    let attachment = w.attachment("data", &volume, NODE).await?;
    volume.delete().await?;
    let reconciles = || attacher.metric("workqueue_work_duration_seconds_count", &[QUEUE]);
    wait::until("the PV to be reconciled", || reconciles() >= Some(1.)).await?;
    attacher.until_idle(QUEUE).await?;
    assert!(volume.get().await?.is_some_and(|volume| holds(&volume, &attacher_finalizer(w))), "the finalizer is gone");

    proxy.resume_watches(ATTACHMENTS);
    attachment.delete().await?;
    volume.until_gone().await
}

async fn a_class_replaced_while_the_watch_is_stalled_gives_its_new_reclaim_policy(w: &mut World) -> Result<()> {
    let class = w.class(json!({})).await?;
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    provisioned(w, "before").await?;
    proxy.stall_watches("storageclasses").await?;
    class.delete().await?;
    w.class(json!({"reclaimPolicy": "Retain"})).await?;
    let (_, volume) = provisioned(w, "after").await?;
    assert_eq!(volume.read().await?["spec"]["persistentVolumeReclaimPolicy"], "Retain");
    Ok(())
}

async fn a_pv_replaced_while_the_watch_is_stalled_is_attached_as_it_is_now(w: &mut World) -> Result<()> {
    let old = w.volume("data", json!({"metadata": {"finalizers": [attacher_finalizer(w)]}})).await?;
    w.csi_node(NODE, &[]).await?;
    let (_attacher, proxy) = w.start_behind_proxy(Attacher, QUICK_RETRIES).await?;
    // After this the attacher's cache of PVs is known to be current.
    attached(w, "other", &w.volume("other", json!({})).await?).await?;
    proxy.stall_watches("persistentvolumes").await?;
    old.purge().await?;
    let volume = w.volume("data", json!({"spec": {"csi": {"volumeHandle": "id-new"}}})).await?;
    w.attachment("data", &volume, NODE).await?;
    assert_eq!(w.driver.call::<Publish>(2).await?.volume_id, "id-new");
    Ok(())
}

/// The API server usually sends a bookmark every minute, but does not promise any.
async fn a_silent_watch_is_not_taken_for_a_broken_one(w: &mut World) -> Result<()> {
    const SILENCE: Duration = Duration::from_secs(130);
    w.class(json!({})).await?;
    w.csi_node(NODE, &[]).await?;
    let mut controllers = Vec::new();
    for role in [Provisioner, Attacher, Resizer] {
        let (sidecar, proxy) = w.start_behind_proxy(role, NO_RETRIES).await?;
        proxy.drop_bookmarks();
        wait::until("the watch on PVs", || proxy.open_watches("persistentvolumes") == 1).await?;
        let requests = proxy.seen(&["GET /api/v1/persistentvolumes"]).len();
        controllers.push((sidecar, proxy, requests));
    }
    tokio::time::sleep(SILENCE).await;
    for (sidecar, proxy, requests) in &controllers {
        assert_eq!((proxy.seen(&["GET /api/v1/persistentvolumes"]).len(), warnings(sidecar)), (*requests, vec![]));
    }
    let (claim, volume) = provisioned(w, "data").await?;
    attached(w, "data", &volume).await?;
    expand(&claim, "2Gi").await
}
