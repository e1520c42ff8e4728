//! What the attacher waits for, and what it lets go with a warning, when machines, PVs and the driver change.

use outrigger_proto::csi::{ListVolumesRequest, ListVolumesResponse};

use crate::{
    detaching::{
        LISTS, NODE_ID, attached, fail_unpublish_from, half_attached, published_on, register, replace_machine,
        until_error,
    },
    fixtures::{is_list, warnings},
    prelude::*,
};

scenarios! {
    same: [
        a_volume_is_unpublished_although_another_attachment_of_its_removed_node_has_lost_its_pv,
        a_passing_error_on_the_secret_sends_no_publish_or_unpublish_without_it,
        a_detach_from_a_removed_node_waits_for_as_long_as_its_unpublish_fails,
    ],
    differs: [
        a_detach_gives_up_on_the_id_of_a_replaced_machine_with_a_warning,
        an_attach_gives_up_on_the_id_of_a_replaced_machine_and_leaves_it_to_the_detach,
        a_former_id_is_tried_again_while_the_driver_refuses_to_publish,
        the_node_ids_that_an_earlier_release_noted_are_unpublished,
        an_outage_of_the_storage_uses_up_no_tries_on_a_former_id,
        a_detach_from_a_replaced_machine_ends_while_attachments_cannot_be_listed,
        a_detach_gives_up_on_the_volume_of_a_replaced_pv_whose_secret_is_gone,
        the_volume_of_a_pv_that_was_forced_away_is_detached_after_a_restart,
        the_volume_of_a_pv_that_was_forced_away_is_left_to_an_attachment_of_its_new_pv,
        an_undo_leaves_the_volume_to_an_attachment_of_another_pv,
        the_finalizers_go_after_the_driver_has_stopped_attaching,
        a_deleted_pv_says_why_it_keeps_the_attachers_finalizer,
        an_attach_error_goes_when_the_driver_lists_the_volume_again,
        a_detach_is_recorded_although_the_first_write_of_its_status_fails,
        the_attacher_logs_a_lasting_failure_once_and_nothing_else,
    ],
}

/// The rate limit would otherwise set the pace of the retries.
const MANY_RETRIES: &str = "--retry-interval-start=50ms --retry-interval-max=200ms --kube-api-qps=100";
const PUBLISHED_VOLUMES: &str = "attacher.outrigger/published-volumes";

fn with_secret(w: &World) -> Value {
    json!({"spec": {"csi": {"controllerPublishSecretRef": {"name": "login", "namespace": w.name}}}})
}

async fn attach(w: &World, name: &str, special: Value) -> Result<(Object, Object)> {
    let volume = w.volume(name, special).await?;
    let attachment = w.attachment(name, &volume, "n").await?;
    attachment.until_field("/status/attached", true).await?;
    Ok((attachment, volume))
}

async fn allow_events(w: &World) -> Result<()> {
    w.kubeconfig(Attacher).await?;
    w.grant(Attacher, "events", "create patch").await
}

/// Stops the attacher, and checks that one warning says that it has left the volume `id-v` behind, and has `part`.
async fn check_left_published(attacher: &Sidecar, part: &str) -> Result<()> {
    attacher.terminate().await?;
    let lines = warnings(attacher);
    let names_it = |line: &&String| ["may still be published", "id-v", part].iter().all(|it| line.contains(it));
    assert_eq!(lines.iter().filter(names_it).count(), 1, "{lines:?}");
    Ok(())
}

async fn a_volume_is_unpublished_although_another_attachment_of_its_removed_node_has_lost_its_pv(
    w: &mut World,
) -> Result<()> {
    let first = w.start(Attacher, "").await?;
    let (attachment, _) = attached(w).await?;
    let (_, lost) = attach(w, "lost", json!({})).await?;
    first.kill();
    lost.purge().await?;
    w.api.object("CSINode", &w.own("n")).delete_and_wait().await?;
    let _second = w.start(Attacher, "").await?;
    attachment.delete_and_wait().await?;
    assert!(published_on(w, "id-v").is_empty());
    assert_eq!(published_on(w, "id-lost"), ["id-n"]);
    Ok(())
}

async fn a_passing_error_on_the_secret_sends_no_publish_or_unpublish_without_it(w: &mut World) -> Result<()> {
    w.secret("login", "x").await?;
    w.csi_node("n", &[]).await?;
    let (_attacher, proxy) = w.start_behind_proxy(Attacher, QUICK_RETRIES).await?;
    proxy.judge_once(&["/secrets/login"], Verdict::Refuse(500));
    let (attachment, _) = attach(w, "v", with_secret(w)).await?;
    proxy.judge_once(&["/secrets/login"], Verdict::Refuse(500));
    attachment.delete_and_wait().await?;
    assert!(proxy.seen(&["/secrets/login"]).len() >= 4 && published_on(w, "id-v").is_empty());
    assert!(w.driver.calls::<Publish>().iter().all(|request| request.secrets == secret_data("x")));
    assert!(w.driver.calls::<Unpublish>().iter().all(|request| request.secrets == secret_data("x")));
    Ok(())
}

async fn a_detach_from_a_removed_node_waits_for_as_long_as_its_unpublish_fails(w: &mut World) -> Result<()> {
    let _attacher = w.start(Attacher, MANY_RETRIES).await?;
    let (attachment, _) = attached(w).await?;
    w.api.object("CSINode", &w.own("n")).delete_and_wait().await?;
    fail_unpublish_from(w, "id-n", Code::Internal);
    attachment.delete().await?;
    w.driver.call::<Unpublish>(12).await?;
    w.driver.release();
    attachment.until_gone().await?;
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

async fn a_detach_gives_up_on_the_id_of_a_replaced_machine_with_a_warning(w: &mut World) -> Result<()> {
    allow_events(w).await?;
    let attacher = w.start(Attacher, MANY_RETRIES).await?;
    let (attachment, _) = attached(w).await?;
    replace_machine(w).await?;
    fail_unpublish_from(w, "id-n", Code::Internal);
    attachment.delete_and_wait().await?;
    attachment.event("VolumeLeftPublished", "node ID id-n:").await?;
    assert_eq!(w.driver.calls::<Unpublish>().iter().filter(|request| request.node_id == "id-n").count(), 6);
    check_left_published(&attacher, "node ID id-n:").await
}

async fn an_attach_gives_up_on_the_id_of_a_replaced_machine_and_leaves_it_to_the_detach(w: &mut World) -> Result<()> {
    let attacher = w.start(Attacher, MANY_RETRIES).await?;
    let (attachment, _) = half_attached(w).await?;
    fail_unpublish_from(w, "id-n", Code::DeadlineExceeded);
    register(w, "n", "id-new").await?;
    attachment.until_field("/status/attached", true).await?;
    assert_eq!(published_on(w, "id-v"), ["id-n", "id-new"]);
    w.driver.release();
    attachment.delete_and_wait().await?;
    assert!(published_on(w, "id-v").is_empty());
    check_left_published(&attacher, "node ID id-n:").await
}

async fn a_former_id_is_tried_again_while_the_driver_refuses_to_publish(w: &mut World) -> Result<()> {
    let _attacher = w.start(Attacher, MANY_RETRIES).await?;
    let (attachment, _) = half_attached(w).await?;
    fail_unpublish_from(w, "id-n", Code::Unavailable);
    w.driver.script::<Publish>(|_| Act::fail(Code::FailedPrecondition));
    register(w, "n", "id-new").await?;
    wait::until("a publish", || w.driver.calls::<Publish>().iter().any(|request| request.node_id == "id-new")).await?;
    w.driver.script::<Unpublish>(|_| Act::Serve);
    wait::until("the unpublish", || published_on(w, "id-v").is_empty()).await?;
    w.driver.release();
    attachment.until_field("/status/attached", true).await.map(drop)
}

async fn the_node_ids_that_an_earlier_release_noted_are_unpublished(w: &mut World) -> Result<()> {
    let attachment = w.attachment("a", &w.volume("v", json!({})).await?, "n").await?;
    let annotations = json!({NODE_ID: "id-n", "attacher.outrigger/later-node-ids": r#"["id-new"]"#});
    attachment.patch(json!({"metadata": {"annotations": annotations, "finalizers": [attacher_finalizer(w)]}})).await?;
    attachment.delete().await?;
    let _attacher = w.start(Attacher, NO_RETRIES).await?;
    attachment.until_gone().await?;
    let node_ids: Vec<_> = w.driver.calls::<Unpublish>().into_iter().map(|request| request.node_id).collect();
    assert_eq!(node_ids, ["id-n", "id-new"]);
    Ok(())
}

async fn an_outage_of_the_storage_uses_up_no_tries_on_a_former_id(w: &mut World) -> Result<()> {
    let _attacher = w.start(Attacher, MANY_RETRIES).await?;
    let (attachment, _) = attached(w).await?;
    replace_machine(w).await?;
    w.driver.play::<Unpublish>((0..20).map(|_| Act::fail(Code::Unavailable)).collect());
    attachment.delete_and_wait().await?;
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

async fn a_detach_from_a_replaced_machine_ends_while_attachments_cannot_be_listed(w: &mut World) -> Result<()> {
    let (attacher, proxy) = w.start_behind_proxy(Attacher, MANY_RETRIES).await?;
    let (attachment, _) = attached(w).await?;
    replace_machine(w).await?;
    proxy.judge(|line| if is_list(line, "volumeattachments") { Verdict::Refuse(500) } else { Verdict::Pass });
    attachment.delete_and_wait().await?;
    assert_eq!(w.driver.call::<Unpublish>(1).await?.node_id, "id-new");
    check_left_published(&attacher, "node ID id-n:").await
}

async fn a_detach_gives_up_on_the_volume_of_a_replaced_pv_whose_secret_is_gone(w: &mut World) -> Result<()> {
    let secret = w.secret("login", "x").await?;
    w.csi_node("n", &[]).await?;
    let attacher = w.start(Attacher, MANY_RETRIES).await?;
    let (attachment, volume) = attach(w, "v", with_secret(w)).await?;
    volume.purge().await?;
    secret.purge().await?;
    w.volume("v", json!({"spec": {"csi": {"volumeHandle": "id-other"}}})).await?;
    w.until_attachments_reconciled(&attacher).await?;
    attachment.delete_and_wait().await?;
    assert_eq!(w.driver.count::<Unpublish>(), 0);
    check_left_published(&attacher, "node ID id-n:").await
}

async fn until_volume_noted(attachment: &Object) -> Result<()> {
    attachment.until("the note", |it| it["metadata"]["annotations"][PUBLISHED_VOLUMES].is_string()).await.map(drop)
}

async fn the_volume_of_a_pv_that_was_forced_away_is_detached_after_a_restart(w: &mut World) -> Result<()> {
    w.secret("login", "x").await?;
    w.csi_node("n", &[]).await?;
    let first = w.start(Attacher, NO_RETRIES).await?;
    let (attachment, volume) = attach(w, "v", with_secret(w)).await?;
    volume.purge().await?;
    until_volume_noted(&attachment).await?;
    first.kill();
    let _second = w.start(Attacher, NO_RETRIES).await?;
    attachment.delete_and_wait().await?;
    let expected = Unpublish { volume_id: "id-v".into(), node_id: "id-n".into(), secrets: secret_data("x") };
    assert_eq!(w.driver.calls::<Unpublish>(), [expected]);
    Ok(())
}

fn alias() -> Value {
    json!({"spec": {"csi": {"volumeHandle": "id-v"}}})
}

async fn the_volume_of_a_pv_that_was_forced_away_is_left_to_an_attachment_of_its_new_pv(w: &mut World) -> Result<()> {
    let _attacher = w.start(Attacher, NO_RETRIES).await?;
    let (attachment, volume) = attached(w).await?;
    volume.purge().await?;
    until_volume_noted(&attachment).await?;
    let (successor, _) = attach(w, "renamed", alias()).await?;
    attachment.delete_and_wait().await?;
    assert_eq!(published_on(w, "id-v"), ["id-n"]);
    successor.delete_and_wait().await?;
    assert!(published_on(w, "id-v").is_empty());
    Ok(())
}

async fn an_undo_leaves_the_volume_to_an_attachment_of_another_pv(w: &mut World) -> Result<()> {
    w.csi_node("n", &[]).await?;
    let attacher = w.start(Attacher, NO_RETRIES).await?;
    attach(w, "alias", alias()).await?;
    w.driver.script::<Publish>(|_| Act::Hold);
    let attachment = w.attachment("a", &w.volume("v", json!({})).await?, "n").await?;
    w.driver.call::<Publish>(2).await?;
    attachment.purge().await?;
    w.driver.release();
    w.until_attachments_reconciled(&attacher).await?;
    assert_eq!(published_on(w, "id-v"), ["id-n"]);
    Ok(())
}

async fn the_finalizers_go_after_the_driver_has_stopped_attaching(w: &mut World) -> Result<()> {
    let first = w.start(Attacher, NO_RETRIES).await?;
    let (attachment, volume) = attached(w).await?;
    let (earlier, detached_volume) = attach(w, "earlier", json!({})).await?;
    earlier.delete_and_wait().await?;
    first.kill();
    w.driver.storage().controller.remove(&ControllerRpc::PublishUnpublishVolume);
    volume.delete().await?;

    let second = w.start(Attacher, NO_RETRIES).await?;
    detached_volume.delete_and_wait().await?;
    assert!(holds(&volume.read().await?, &attacher_finalizer(w)));
    attachment.delete_and_wait().await?;
    volume.until_gone().await?;
    assert_eq!(w.driver.count::<Unpublish>(), 1);
    check_left_published(&second, "PUBLISH_UNPUBLISH_VOLUME").await
}

async fn a_deleted_pv_says_why_it_keeps_the_attachers_finalizer(w: &mut World) -> Result<()> {
    allow_events(w).await?;
    let (_attacher, proxy) = w.start_behind_proxy(Attacher, NO_RETRIES).await?;
    let (attachment, volume) = attached(w).await?;
    volume.delete().await?;
    volume.event("WaitingForDetach", &attachment.name).await?;
    proxy.judge(|line| if is_list(line, "volumeattachments") { Verdict::Refuse(500) } else { Verdict::Pass });
    attachment.delete_and_wait().await?;
    volume.event("FailedRemoveFinalizer", "cannot list volumeattachments").await?;
    proxy.judge(|_| Verdict::Pass);
    volume.until_gone().await
}

async fn an_attach_error_goes_when_the_driver_lists_the_volume_again(w: &mut World) -> Result<()> {
    enable(w, &LISTS);
    let first = w.start(Attacher, "--reconcile-sync=200ms").await?;
    let (attachment, _) = attached(w).await?;
    w.driver.script::<Publish>(|_| Act::fail(Code::Internal));
    w.driver.script::<ListVolumesRequest>(|_| Act::Alter(|page: &mut ListVolumesResponse| page.entries.clear()));
    until_error(&attachment, "attachError", "Internal").await?;
    first.kill();

    w.driver.script::<ListVolumesRequest>(|_| Act::Serve);
    let _second = w.start(Attacher, "--reconcile-sync=200ms").await?;
    let stored = attachment.until_field("/status/attachError", Value::Null).await?;
    assert_eq!(stored["status"], json!({"attached": true, "attachmentMetadata": {"publishedOn": "id-n"}}));
    Ok(())
}

async fn a_detach_is_recorded_although_the_first_write_of_its_status_fails(w: &mut World) -> Result<()> {
    let (_attacher, proxy) = w.start_behind_proxy(Attacher, QUICK_RETRIES).await?;
    let (attachment, _) = attached(w).await?;
    attachment.patch(json!({"metadata": {"finalizers": [attacher_finalizer(w), "example.test/other"]}})).await?;
    proxy.judge_once(&["PATCH ", "/status"], Verdict::Refuse(500));
    attachment.delete().await?;
    attachment.until_field("/status", json!({"attached": false})).await?;
    assert_eq!(w.driver.count::<Unpublish>(), 1);
    attachment.purge().await
}

async fn the_attacher_logs_a_lasting_failure_once_and_nothing_else(w: &mut World) -> Result<()> {
    enable(w, &LISTS);
    w.driver.script::<ListVolumesRequest>(|_| Act::fail(Code::Internal));
    let attacher = w.start(Attacher, &format!("{NO_RETRIES} --reconcile-sync=50ms")).await?;
    w.driver.call::<ListVolumesRequest>(4).await?;

    // The pod is scheduled before the driver has registered on its node.
    let volume = w.volume("v", json!({})).await?;
    let attachment = w.attachment("a", &volume, "n").await?;
    until_error(&attachment, "attachError", "CSINode").await?;
    w.csi_node("n", &[]).await?;
    attachment.until_field("/status/attached", true).await?;

    w.driver.play::<Unpublish>((0..3).map(|_| Act::fail(Code::Internal)).collect());
    attachment.delete().await?;
    for number in 1..=3 {
        w.driver.call::<Unpublish>(number).await?;
        attachment.patch(json!({"metadata": {"annotations": {"try": number.to_string()}}})).await?;
    }
    volume.delete_and_wait().await?;
    attacher.terminate().await?;
    let lines = warnings(&attacher);
    assert!(lines.len() == 2 && lines[0].contains("ListVolumes") && lines[1].contains("Cannot detach"), "{lines:?}");
    Ok(())
}
