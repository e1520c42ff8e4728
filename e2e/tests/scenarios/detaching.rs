//! The attacher when nodes and PVs are replaced, when its cache is stale, and when `ListVolumes` is large or endless.

use std::sync::atomic::{AtomicUsize, Ordering};

use outrigger_proto::csi::{ListVolumesRequest, ListVolumesResponse, Volume, list_volumes_response::Entry};

use crate::{
    fixtures::{set_decodable, undecodable_on_demand},
    prelude::*,
};

scenarios! {
    differs: [
        a_volume_is_unpublished_from_the_id_of_a_replaced_machine,
        a_retried_attach_unpublishes_from_the_noted_node_id_before_it_overwrites_that,
        a_node_id_stays_noted_across_a_restart_while_its_unpublish_fails,
        an_attached_volume_stays_published_on_its_former_node_id_until_the_detach,
        a_former_node_id_that_the_driver_does_not_know_holds_up_no_detach,
        a_former_node_id_that_another_attachment_uses_is_not_unpublished,
        a_former_node_id_is_left_to_an_attachment_that_comes_during_the_detach,
        a_removed_nodes_id_is_left_to_an_attachment_of_another_pv_with_the_same_handle,
        an_attach_whose_status_reply_was_lost_is_not_undone,
        an_attachment_that_does_not_decode_stays_published_and_holds_its_pv,
        a_pv_that_does_not_decode_is_neither_published_nor_taken_as_detached,
        a_running_attacher_detaches_a_volume_whose_pv_was_forced_away,
        a_detach_unpublishes_the_old_volume_and_not_that_of_a_replaced_pv,
        a_vanished_attach_is_undone_although_its_pv_goes_too,
        a_stale_deleted_attachment_does_not_unpublish_its_successor,
        a_stale_attachment_is_not_published_after_its_deletion,
        a_pv_that_only_the_cache_shows_protected_gets_its_finalizer_again,
        a_pv_keeps_its_finalizer_for_an_attachment_that_the_watch_has_not_shown,
        a_pv_is_released_when_only_a_new_list_shows_that_its_attachment_is_gone,
        a_list_volumes_page_of_5_mb_is_compared,
        an_endless_list_volumes_round_ends_with_a_warning_and_changes_nothing,
    ],
}

pub const NODE_ID: &str = "csi.alpha.kubernetes.io/node-id";
const FORMER_NODE_IDS: &str = "attacher.outrigger/former-node-ids";
pub const LISTS: [ControllerRpc; 2] = [ControllerRpc::ListVolumes, ControllerRpc::ListVolumesPublishedNodes];

/// Attaches the new volume `id-v` to the new node `n`, and returns the VolumeAttachment and the PV.
pub async fn attached(w: &World) -> Result<(Object, Object)> {
    let (attachment, volume) = attaching(w).await?;
    attachment.until_field("/status/attached", true).await?;
    Ok((attachment, volume))
}

async fn attaching(w: &World) -> Result<(Object, Object)> {
    w.csi_node("n", &[]).await?;
    let volume = w.volume("v", json!({})).await?;
    Ok((w.attachment("a", &volume, "n").await?, volume))
}

/// Gives `node` a new CSINode with this ID.
pub async fn register(w: &World, node: &str, id: &str) -> Result<()> {
    let old = w.api.object("CSINode", &w.own(node));
    if old.get().await?.is_some() {
        old.delete_and_wait().await?;
    }
    let drivers = json!([{"name": w.driver_name(), "nodeID": id}]);
    w.api.create("CSINode", &old.name, json!({"spec": {"drivers": drivers}})).await.map(drop)
}

/// Replaces the machine of the node `n`, and waits until the attacher knows its ID `id-new`.
pub async fn replace_machine(w: &World) -> Result<()> {
    register(w, "n", "id-new").await?;
    // Once the attacher has used a later CSINode, it has seen that one.
    register(w, "later", "id-later").await?;
    let marker = w.attachment("marker", &w.volume("marker", json!({})).await?, "later").await?;
    marker.until_field("/status/attached", true).await.map(drop)
}

pub fn published_on(w: &World, volume: &str) -> Vec<String> {
    w.driver.storage().volumes[volume].published_on.iter().cloned().collect()
}

pub async fn until_error(attachment: &Object, field: &str, part: &str) -> Result<Value> {
    attachment.until(part, |it| text(&it["status"][field]["message"]).contains(part)).await
}

pub fn fail_unpublish_from(w: &World, node_id: &'static str, code: Code) {
    w.driver.script(move |request: &Unpublish| if request.node_id == node_id { Act::fail(code) } else { Act::Serve });
}

/// Leaves `id-v` published on `id-n`, although the driver has answered with an error.
pub async fn half_attached(w: &World) -> Result<(Object, Object)> {
    w.driver.script(|request: &Publish| match request.node_id.as_str() {
        "id-n" => Act::ServeThenFail(Code::DeadlineExceeded),
        _ => Act::Serve,
    });
    let (attachment, volume) = attaching(w).await?;
    until_error(&attachment, "attachError", "DeadlineExceeded").await?;
    assert_eq!(published_on(w, "id-v"), ["id-n"]);
    Ok((attachment, volume))
}

async fn a_volume_is_unpublished_from_the_id_of_a_replaced_machine(w: &mut World) -> Result<()> {
    let _attacher = w.start(Attacher, QUICK_RETRIES).await?;
    let (attachment, _) = attached(w).await?;
    replace_machine(w).await?;
    fail_unpublish_from(w, "id-n", Code::Internal);
    attachment.delete().await?;
    until_error(&attachment, "detachError", "from the node ID \"id-n\"").await?;
    w.driver.release();
    attachment.until_gone().await?;
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

async fn a_retried_attach_unpublishes_from_the_noted_node_id_before_it_overwrites_that(w: &mut World) -> Result<()> {
    let _attacher = w.start(Attacher, NO_RETRIES).await?;
    let (attachment, _) = half_attached(w).await?;
    w.driver.script::<Unpublish>(|_| Act::Hold);
    register(w, "n", "id-new").await?;
    assert_eq!(w.driver.call::<Unpublish>(1).await?.node_id, "id-n");
    assert_eq!(attachment.read().await?["metadata"]["annotations"], json!({NODE_ID: "id-n"}));
    w.driver.release();
    let stored = attachment.until_field("/status/attached", true).await?;
    assert_eq!(stored["metadata"]["annotations"], json!({NODE_ID: "id-new"}));
    assert_eq!(published_on(w, "id-v"), ["id-new"]);
    Ok(())
}

async fn a_node_id_stays_noted_across_a_restart_while_its_unpublish_fails(w: &mut World) -> Result<()> {
    let attacher = w.start(Attacher, NO_RETRIES).await?;
    let (attachment, _) = half_attached(w).await?;
    fail_unpublish_from(w, "id-n", Code::Internal);
    register(w, "n", "id-new").await?;
    let stored = attachment.until_field("/status/attached", true).await?;
    assert_eq!(stored["metadata"]["annotations"], json!({NODE_ID: "id-new", FORMER_NODE_IDS: r#"["id-n"]"#}));
    assert_eq!(published_on(w, "id-v"), ["id-n", "id-new"]);

    attacher.kill();
    w.driver.release();
    w.api.object("CSINode", &w.own("n")).delete_and_wait().await?;
    let _attacher = w.start(Attacher, NO_RETRIES).await?;
    attachment.delete_and_wait().await?;
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

async fn an_attached_volume_stays_published_on_its_former_node_id_until_the_detach(w: &mut World) -> Result<()> {
    enable(w, &LISTS);
    let _attacher = w.start(Attacher, "--reconcile-sync=100ms").await?;
    let (attachment, _) = attached(w).await?;
    register(w, "n", "id-new").await?;
    attachment.until_field("/status/attachmentMetadata/publishedOn", "id-new").await?;
    assert_eq!(published_on(w, "id-v"), ["id-n", "id-new"]);
    attachment.delete_and_wait().await?;
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

async fn a_former_node_id_that_the_driver_does_not_know_holds_up_no_detach(w: &mut World) -> Result<()> {
    let attacher = w.start(Attacher, NO_RETRIES).await?;
    let (attachment, _) = attached(w).await?;
    replace_machine(w).await?;
    fail_unpublish_from(w, "id-n", Code::NotFound);
    attachment.delete_and_wait().await?;
    attacher.until_logged("Going on after a failed unpublish").await
}

async fn a_former_node_id_that_another_attachment_uses_is_not_unpublished(w: &mut World) -> Result<()> {
    let _attacher = w.start(Attacher, NO_RETRIES).await?;
    let (attachment, volume) = attached(w).await?;
    replace_machine(w).await?;
    register(w, "renamed", "id-n").await?;
    let other = w.attachment("b", &volume, "renamed").await?;
    other.until_field("/status/attached", true).await?;
    attachment.delete_and_wait().await?;
    assert_eq!(published_on(w, "id-v"), ["id-n"]);
    other.delete_and_wait().await?;
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

async fn a_former_node_id_is_left_to_an_attachment_that_comes_during_the_detach(w: &mut World) -> Result<()> {
    let (_attacher, proxy) = w.start_behind_proxy(Attacher, NO_RETRIES).await?;
    w.secret("login", "x").await?;
    w.csi_node("n", &[]).await?;
    let csi = json!({"controllerPublishSecretRef": {"name": "login", "namespace": w.name}});
    let volume = w.volume("v", json!({"spec": {"csi": csi}})).await?;
    let attachment = w.attachment("a", &volume, "n").await?;
    attachment.until_field("/status/attached", true).await?;
    replace_machine(w).await?;

    proxy.judge_once(&["/secrets/login"], Verdict::HoldRequest);
    attachment.delete().await?;
    proxy.until_holding(1).await?;
    register(w, "renamed", "id-n").await?;
    w.attachment("b", &volume, "renamed").await?.until_field("/status/attached", true).await?;
    proxy.release();
    attachment.until_gone().await?;
    assert_eq!(published_on(w, "id-v"), ["id-n"]);
    Ok(())
}

async fn a_removed_nodes_id_is_left_to_an_attachment_of_another_pv_with_the_same_handle(w: &mut World) -> Result<()> {
    let _attacher = w.start(Attacher, NO_RETRIES).await?;
    let alias = w.volume("alias", json!({"spec": {"csi": {"volumeHandle": "id-v"}}})).await?;
    let (attachment, _) = attached(w).await?;
    w.api.object("CSINode", &w.own("n")).delete_and_wait().await?;
    register(w, "renamed", "id-n").await?;
    let other = w.attachment("b", &alias, "renamed").await?;
    other.until_field("/status/attached", true).await?;
    attachment.delete_and_wait().await?;
    assert_eq!(published_on(w, "id-v"), ["id-n"]);
    other.delete_and_wait().await?;
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

/// The kubelet has seen the status, so a pod may be using the volume when the VolumeAttachment is forced away.
async fn an_attach_whose_status_reply_was_lost_is_not_undone(w: &mut World) -> Result<()> {
    let (attacher, proxy) = w.start_behind_proxy(Attacher, QUICK_RETRIES).await?;
    w.driver.script::<Publish>(|_| Act::Hold);
    let (attachment, volume) = attaching(w).await?;
    w.driver.call::<Publish>(1).await?;
    proxy.hold_watches(Some("volumeattachments"));
    proxy.judge_once(&["PATCH ", "/status"], Verdict::HoldAnswer);
    w.driver.release();
    attachment.until_field("/status/attached", true).await?;
    attachment.purge().await?;
    proxy.cut_connections();
    // The PV goes only once the attacher knows that the VolumeAttachment has.
    volume.delete_and_wait().await?;
    proxy.hold_watches(None);
    w.until_attachments_reconciled(&attacher).await?;
    assert_eq!((w.driver.count::<Unpublish>(), published_on(w, "id-v")), (0, vec!["id-n".to_owned()]));
    Ok(())
}

async fn an_attachment_that_does_not_decode_stays_published_and_holds_its_pv(w: &mut World) -> Result<()> {
    let proxy = w.proxy(Attacher).await?;
    proxy.judge(undecodable_on_demand);
    let attacher = w.start_through(&proxy, Attacher, NO_RETRIES).await?;

    // It leaves the cache in the middle of its attach, as one that is forced away does.
    w.driver.script::<Publish>(|_| Act::Hold);
    let (attachment, volume) = attaching(w).await?;
    w.driver.call::<Publish>(1).await?;
    set_decodable(&attachment, false).await?;
    attacher.until_logged("An object does not decode").await?;
    w.driver.release();
    let other = w.attachment("b", &w.volume("other", json!({})).await?, "n").await?;
    other.until_field("/status/attached", true).await?;
    attacher.until_idle("csi-attacher-va").await?;
    set_decodable(&attachment, true).await?;
    attachment.until_field("/status/attached", true).await?;

    set_decodable(&attachment, false).await?;
    attachment.delete().await?;
    other.delete_and_wait().await?;
    volume.delete().await?;
    attacher.until_logged("Cannot remove the PersistentVolume's finalizer").await?;
    assert!(holds(&volume.read().await?, &attacher_finalizer(w)));
    assert!(w.driver.calls::<Unpublish>().iter().all(|request| request.volume_id == "id-other"));

    set_decodable(&attachment, true).await?;
    volume.until_gone().await?;
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

async fn a_pv_that_does_not_decode_is_neither_published_nor_taken_as_detached(w: &mut World) -> Result<()> {
    let proxy = w.proxy(Attacher).await?;
    proxy.judge(undecodable_on_demand);
    w.csi_node("n", &[]).await?;
    let volume = w.volume("v", json!({})).await?;
    set_decodable(&volume, false).await?;
    let attacher = w.start_through(&proxy, Attacher, NO_RETRIES).await?;
    let attachment = w.attachment("a", &volume, "n").await?;
    until_error(&attachment, "attachError", "decode").await?;
    assert_eq!(w.driver.count::<Publish>(), 0);
    set_decodable(&volume, true).await?;
    attachment.until_field("/status/attached", true).await?;

    set_decodable(&volume, false).await?;
    volume.delete().await?;
    w.until_attachments_reconciled(&attacher).await?;
    attachment.delete().await?;
    until_error(&attachment, "detachError", "decode").await?;
    assert_eq!(published_on(w, "id-v"), ["id-n"]);
    set_decodable(&volume, true).await?;
    volume.until_gone().await?;
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

async fn a_running_attacher_detaches_a_volume_whose_pv_was_forced_away(w: &mut World) -> Result<()> {
    let attacher = w.start(Attacher, NO_RETRIES).await?;
    let (attachment, volume) = attached(w).await?;
    volume.purge().await?;
    w.until_attachments_reconciled(&attacher).await?;
    attachment.delete_and_wait().await?;
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

async fn a_detach_unpublishes_the_old_volume_and_not_that_of_a_replaced_pv(w: &mut World) -> Result<()> {
    let _attacher = w.start(Attacher, QUICK_RETRIES).await?;
    let (attachment, volume) = attached(w).await?;
    volume.purge().await?;
    let volume = w.volume("v", json!({"spec": {"csi": {"volumeHandle": "id-other"}}})).await?;
    w.attachment("b", &volume, "n").await?.until_field("/status/attached", true).await?;
    attachment.delete_and_wait().await?;
    assert!(published_on(w, "id-v").is_empty());
    assert_eq!(published_on(w, "id-other"), ["id-n"]);
    Ok(())
}

async fn a_vanished_attach_is_undone_although_its_pv_goes_too(w: &mut World) -> Result<()> {
    let _attacher = w.start(Attacher, QUICK_RETRIES).await?;
    w.driver.script::<Publish>(|_| Act::Hold);
    let (attachment, volume) = attaching(w).await?;
    w.driver.call::<Publish>(1).await?;
    attachment.purge().await?;
    volume.delete_and_wait().await?;
    w.driver.release();
    w.driver.call::<Unpublish>(1).await?;
    wait::until("the volume to be unpublished", || published_on(w, "id-v").is_empty()).await
}

/// The second VolumeAttachment stands for one that another leader has attached.
async fn a_stale_deleted_attachment_does_not_unpublish_its_successor(w: &mut World) -> Result<()> {
    let (attacher, proxy) = w.start_behind_proxy(Attacher, NO_RETRIES).await?;
    let (attachment, volume) = attached(w).await?;
    w.driver.play::<Unpublish>(vec![Act::fail(Code::Internal)]);
    attachment.delete().await?;
    until_error(&attachment, "detachError", "Internal").await?;
    proxy.hold_watches(Some("volumeattachments"));
    attachment.purge().await?;
    w.attachment("a", &volume, "n").await?.patch_status(json!({"attached": true})).await?;
    let reads = || proxy.seen(&["GET ", &format!("volumeattachments/{}", attachment.name)]).len();
    let before = reads();
    // A change to the CSINode ends the back-off.
    w.api.object("CSINode", &w.own("n")).delete().await?;
    wait::until("the retry", || reads() > before || w.driver.count::<Unpublish>() > 1).await?;
    proxy.hold_watches(None);
    w.until_attachments_reconciled(&attacher).await?;
    assert_eq!((w.driver.count::<Unpublish>(), published_on(w, "id-v")), (1, vec!["id-n".to_owned()]));
    Ok(())
}

async fn a_stale_attachment_is_not_published_after_its_deletion(w: &mut World) -> Result<()> {
    let (attacher, proxy) = w.start_behind_proxy(Attacher, NO_RETRIES).await?;
    let (attachment, _) = half_attached(w).await?;
    w.until_attachments_reconciled(&attacher).await?;
    proxy.hold_watches(Some("volumeattachments"));
    attachment.delete().await?;
    let before = w.driver.count::<Publish>();
    // The return of the driver ends the back-off.
    w.driver.listen()?;
    attachment.until_gone().await?;
    assert_eq!(w.driver.count::<Publish>(), before);
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

async fn a_pv_that_only_the_cache_shows_protected_gets_its_finalizer_again(w: &mut World) -> Result<()> {
    let (_attacher, proxy) = w.start_behind_proxy(Attacher, NO_RETRIES).await?;
    let (_, volume) = attached(w).await?;
    proxy.hold_watches(Some("persistentvolumes"));
    volume.patch(json!({"metadata": {"finalizers": ["kubernetes.io/pv-protection"]}})).await?;
    w.attachment("b", &volume, "n").await?.until_field("/status/attached", true).await?;
    assert!(holds(&volume.read().await?, &attacher_finalizer(w)));
    Ok(())
}

async fn a_pv_keeps_its_finalizer_for_an_attachment_that_the_watch_has_not_shown(w: &mut World) -> Result<()> {
    let (attacher, proxy) = w.start_behind_proxy(Attacher, NO_RETRIES).await?;
    let protected = json!({"metadata": {"finalizers": [attacher_finalizer(w)]}});
    let (volume, marker) = (w.volume("v", protected.clone()).await?, w.volume("marker", protected).await?);
    w.until_attachments_reconciled(&attacher).await?;
    proxy.hold_watches(Some("volumeattachments"));
    let attachment = w.attachment("a", &volume, "n").await?;
    volume.delete().await?;
    marker.delete_and_wait().await?;
    attacher.until_idle("csi-attacher-pv").await?;
    assert!(holds(&volume.read().await?, &attacher_finalizer(w)));
    proxy.hold_watches(None);
    attachment.delete_and_wait().await?;
    volume.until_gone().await
}

async fn a_pv_is_released_when_only_a_new_list_shows_that_its_attachment_is_gone(w: &mut World) -> Result<()> {
    let (attacher, proxy) = w.start_behind_proxy(Attacher, NO_RETRIES).await?;
    let (attachment, volume) = attached(w).await?;
    volume.delete().await?;
    w.until_attachments_reconciled(&attacher).await?;
    proxy.hold_watches(Some("volumeattachments"));
    attachment.purge().await?;
    let is_watch = |line: &str| line.contains("/volumeattachments?") && line.contains("watch=true");
    proxy.judge(move |line| if is_watch(line) { Verdict::Refuse(410) } else { Verdict::Pass });
    proxy.cut_connections();
    volume.until_gone().await
}

async fn a_list_volumes_page_of_5_mb_is_compared(w: &mut World) -> Result<()> {
    fn pad(page: &mut ListVolumesResponse) {
        let volume = |number| Volume { volume_id: format!("{number:0100}"), ..Volume::default() };
        page.entries.extend((0..50_000).map(|number| Entry { volume: Some(volume(number)), status: None }));
    }
    enable(w, &LISTS);
    w.driver.script::<ListVolumesRequest>(|_| Act::Alter(pad));
    let _attacher = w.start(Attacher, "--reconcile-sync=1s").await?;
    attached(w).await?;
    w.driver.storage().volumes.get_mut("id-v").unwrap().published_on.clear();
    wait::until("the volume to be published again", || published_on(w, "id-v") == ["id-n"]).await
}

async fn an_endless_list_volumes_round_ends_with_a_warning_and_changes_nothing(w: &mut World) -> Result<()> {
    fn never_end(page: &mut ListVolumesResponse) {
        static PAGES: AtomicUsize = AtomicUsize::new(0);
        page.entries.clear();
        page.next_token = PAGES.fetch_add(1, Ordering::Relaxed).to_string();
    }
    let first = w.start(Attacher, "").await?;
    let (attachment, _) = attached(w).await?;
    first.kill();
    enable(w, &LISTS);
    w.driver.script::<ListVolumesRequest>(|_| Act::Alter(never_end));
    let attacher = w.start(Attacher, "--reconcile-sync=10m").await?;
    attacher.until_logged("1000 pages without a new volume").await?;
    w.until_attachments_reconciled(&attacher).await?;
    assert_eq!(attachment.read().await?["status"]["attached"], true);
    assert_eq!((w.driver.count::<ListVolumesRequest>(), w.driver.count::<Publish>()), (1000, 1));
    Ok(())
}
