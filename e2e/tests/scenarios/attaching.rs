//! VolumeAttachments.

use outrigger_proto::csi::ListVolumesRequest;

use crate::prelude::*;

scenarios! {
    same: [
        attaching_and_detaching_leave_the_objects_as_upstream_does,
        an_attachment_is_marked_attached_if_the_driver_does_not_publish,
        errors_and_their_codes_reach_the_status @ Since(33),
        a_detach_takes_the_node_id_from_the_annotation_once_the_csinode_is_gone,
        an_attachment_that_never_reached_the_driver_goes_without_a_call,
        an_inline_spec_needs_no_pv,
        a_missing_pv_or_secret_never_counts_as_detached,
        a_volume_that_the_driver_does_not_list_is_published_again,
        a_resync_ends_the_back_off_of_a_failed_attach,
    ],
    differs: [
        hanging_detaches_on_one_node_leave_room_for_others,
        hanging_attaches_on_one_node_leave_room_for_others,
        each_page_of_list_volumes_has_its_own_deadline,
        a_volume_listed_while_it_is_being_published_is_not_published_again,
        a_long_error_is_cut_between_characters,
        a_lagging_watch_repeats_no_attach_and_skips_no_back_off,
        another_controllers_finalizer_is_neither_dropped_nor_revived,
        an_attachment_starts_when_its_pv_or_its_node_appears,
        an_attach_is_undone_if_its_attachment_vanishes,
    ],
}

const NODE_ID: &str = "csi.alpha.kubernetes.io/node-id";
const LISTS: [ControllerRpc; 2] = [ControllerRpc::ListVolumes, ControllerRpc::ListVolumesPublishedNodes];

/// Attaches a new PV to the node `n`, and returns the VolumeAttachment and the PV.
async fn attached(w: &World, name: &str, volume: Value) -> Result<(Object, Object)> {
    let volume = w.volume(name, volume).await?;
    let attachment = w.attachment(name, &volume, "n").await?;
    attachment.until_field("/status/attached", true).await?;
    Ok((attachment, volume))
}

async fn start(w: &World, flags: &str) -> Result<Sidecar> {
    w.csi_node("n", &[]).await?;
    w.start(Attacher, flags).await
}

async fn until_error(attachment: &Object, field: &str, part: &str) -> Result<Value> {
    Ok(attachment.until(part, |it| text(&it["status"][field]["message"]).contains(part)).await?["status"].take())
}

fn with_secret(w: &World) -> Value {
    json!({"spec": {"csi": {"controllerPublishSecretRef": {"name": "login", "namespace": w.name}}}})
}

async fn attaching_and_detaching_leave_the_objects_as_upstream_does(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::PublishReadonly, ControllerRpc::SingleNodeMultiWriter]);
    w.secret("login", "seven").await?;
    let _attacher = start(w, "--default-fstype=xfs").await?;
    let special =
        merged(with_secret(w), json!({"spec": {"csi": {"readOnly": true, "volumeAttributes": {"pool": "7"}}}}));
    let (attachment, volume) = attached(w, "v", special).await?;
    let (request, finalizer) = (w.driver.call::<Publish>(1).await?, attacher_finalizer(w));
    let expected = json!({
        "volume_id": "id-v", "node_id": "id-n", "readonly": true, "secrets": "***stripped***", "volume_context": {"pool": "7"},
        "volume_capability": {"access_mode": {"mode": "SINGLE_NODE_MULTI_WRITER"}, "mount": {"fs_type": "xfs"}},
    });
    assert_eq!((shown(&request), request.secrets), (expected, secret_data("seven")));
    let stored = attachment.read().await?;
    assert_eq!(stored["status"], json!({"attached": true, "attachmentMetadata": {"publishedOn": "id-n"}}));
    assert_eq!(
        [&stored["metadata"]["finalizers"], &stored["metadata"]["annotations"]],
        [&json!([finalizer]), &json!({NODE_ID: "id-n"})]
    );
    assert_eq!(volume.read().await?["metadata"]["finalizers"], json!(["kubernetes.io/pv-protection", finalizer]));

    attachment.patch(json!({"metadata": {"finalizers": [finalizer, "example.test/other"]}})).await?;
    volume.delete().await?;
    attachment.delete().await?;
    let stored = attachment.until_field("/status", json!({"attached": false})).await?;
    assert_eq!(stored["metadata"]["finalizers"], json!(["example.test/other"]));
    assert_eq!(
        w.driver.call::<Unpublish>(1).await?,
        Unpublish { volume_id: "id-v".into(), node_id: "id-n".into(), secrets: secret_data("seven") }
    );
    assert!(holds(&volume.read().await?, &finalizer));
    attachment.purge().await?;
    volume.until_gone().await
}

async fn an_attachment_is_marked_attached_if_the_driver_does_not_publish(w: &mut World) -> Result<()> {
    w.driver.storage().services.clear();
    let _attacher = w.start(Attacher, "").await?;
    let attachment = w.attachment("a", &w.api.object("PersistentVolume", "absent"), "n").await?;
    let stored = attachment.until_field("/status", json!({"attached": true})).await?;
    assert!(
        stored["metadata"]["finalizers"].is_null()
            && stored["metadata"]["annotations"].is_null()
            && w.driver.count::<Publish>() == 0
    );
    Ok(())
}

async fn errors_and_their_codes_reach_the_status(w: &mut World) -> Result<()> {
    let attacher = start(w, QUICK_RETRIES).await?;
    w.driver.script::<Publish>(|_| Act::fail(Code::ResourceExhausted));
    w.driver.script::<Unpublish>(|_| Act::fail(Code::NotFound));
    let attachment = w.attachment("a", &w.volume("v", json!({})).await?, "n").await?;
    let status =
        until_error(&attachment, "attachError", "rpc error: code = ResourceExhausted desc = scripted failure").await?;
    assert!(
        status["attachError"]["errorCode"] == 8
            && status["attachError"]["time"].is_string()
            && status["attached"] == false
    );
    attacher.kill();

    let _attacher =
        w.start(Attacher, "--feature-gates=MutableCSINodeAllocatableCount=false --retry-interval-max=1s").await?;
    w.driver.script::<Publish>(|_| Act::fail(Code::Internal));
    let other = w.attachment("b", &w.volume("u", json!({})).await?, "n").await?;
    assert!(until_error(&other, "attachError", "Internal").await?["attachError"]["errorCode"].is_null());
    attachment.delete().await?;
    let status = until_error(&attachment, "detachError", "NotFound").await?;
    assert!(status["detachError"]["errorCode"].is_null() && status["attachError"].is_object());
    w.driver.release();
    attachment.until_gone().await?;
    other.until_field("/status/attachError", Value::Null).await.map(drop)
}

async fn a_detach_takes_the_node_id_from_the_annotation_once_the_csinode_is_gone(w: &mut World) -> Result<()> {
    let _attacher = start(w, "").await?;
    let (attachment, _) = attached(w, "v", json!({})).await?;
    w.api.object("CSINode", &w.own("n")).delete().await?;
    // Once the attacher has used a later CSINode, it has seen the first one go.
    w.csi_node("later", &[]).await?;
    let marker = w.attachment("marker", &w.volume("marker", json!({})).await?, "later").await?;
    marker.until_field("/status/attached", true).await?;
    attachment.delete_and_wait().await?;
    assert_eq!(w.driver.call::<Unpublish>(1).await?.node_id, "id-n");
    Ok(())
}

async fn an_attachment_that_never_reached_the_driver_goes_without_a_call(w: &mut World) -> Result<()> {
    let _attacher = start(w, "").await?;
    let mixed = json!({"spec": {"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]}});
    for (name, volume, node, cause) in [("a", json!({}), "ghost", "ghost"), ("b", mixed, "n", "ReadOnlyMany")] {
        let attachment = w.attachment(name, &w.volume(name, volume).await?, node).await?;
        until_error(&attachment, "attachError", cause).await?;
        attachment.delete_and_wait().await?;
    }
    assert_eq!(w.driver.count::<Publish>() + w.driver.count::<Unpublish>(), 0);
    Ok(())
}

async fn an_inline_spec_needs_no_pv(w: &mut World) -> Result<()> {
    let _attacher = start(w, "").await?;
    w.driver.storage().add("id-inline", GIB)?;
    let spec = json!({"accessModes": ["ReadWriteMany"], "csi": {"driver": w.driver_name(), "volumeHandle": "id-inline", "readOnly": true}});
    let attachment = w.attachment_of("a", json!({"inlineVolumeSpec": spec}), "n").await?;
    attachment.until_field("/status/attached", true).await?;
    let capability = json!({"access_mode": {"mode": "MULTI_NODE_MULTI_WRITER"}, "mount": {}});
    assert_eq!(
        shown(&w.driver.call::<Publish>(1).await?),
        json!({"volume_id": "id-inline", "node_id": "id-n", "volume_capability": capability})
    );
    attachment.delete_and_wait().await
}

async fn a_missing_pv_or_secret_never_counts_as_detached(w: &mut World) -> Result<()> {
    let secret = w.secret("login", "eight").await?;
    let attacher = start(w, QUICK_RETRIES).await?;
    let (first, volume) = attached(w, "a", json!({})).await?;
    let (second, _) = attached(w, "b", with_secret(w)).await?;
    // A running attacher would remember the PV.
    attacher.kill();
    volume.purge().await?;
    secret.purge().await?;
    let _attacher = w.start(Attacher, QUICK_RETRIES).await?;
    for (attachment, missing) in [(first, volume), (second, secret)] {
        attachment.delete().await?;
        assert_eq!(until_error(&attachment, "detachError", &missing.name).await?["attached"], true);
    }
    assert_eq!(w.driver.count::<Unpublish>(), 0);
    Ok(())
}

/// Attaches `count` volumes, has the driver lose the last one's attachment, and checks that only it is published again.
async fn forget_one_of(w: &World, count: usize, flags: &str) -> Result<()> {
    enable(w, &LISTS);
    let _attacher = start(w, &format!("--reconcile-sync=100ms --max-entries=1 --kube-api-qps=100 {flags}")).await?;
    many(count, async |number| attached(w, &format!("v{number}"), json!({})).await).await?;
    w.driver.call::<ListVolumesRequest>(w.driver.count::<ListVolumesRequest>() + 2 * count).await?;
    let (before, last) = (w.driver.count::<Publish>(), format!("id-v{}", count - 1));
    w.driver.storage().volumes.get_mut(&last).unwrap().published_on.clear();
    w.driver.call::<Publish>(before + 1).await?;
    w.driver.call::<ListVolumesRequest>(w.driver.count::<ListVolumesRequest>() + 2 * count).await?;
    assert!(w.driver.calls::<Publish>()[before..].iter().all(|request| request.volume_id == last));
    assert!(w.driver.calls::<ListVolumesRequest>().iter().all(|request| request.max_entries == 1));
    Ok(())
}

async fn a_volume_that_the_driver_does_not_list_is_published_again(w: &mut World) -> Result<()> {
    forget_one_of(w, 3, "").await
}

async fn each_page_of_list_volumes_has_its_own_deadline(w: &mut World) -> Result<()> {
    w.driver.script::<ListVolumesRequest>(|_| Act::Delay(Duration::from_millis(300)));
    forget_one_of(w, 8, "--timeout=2s").await
}

async fn a_volume_listed_while_it_is_being_published_is_not_published_again(w: &mut World) -> Result<()> {
    enable(w, &LISTS);
    let attacher = start(w, "--reconcile-sync=50ms").await?;
    w.driver.script::<Publish>(|_| Act::Hold);
    let attachment = w.attachment("a", &w.volume("v", json!({})).await?, "n").await?;
    w.driver.call::<Publish>(1).await?;
    w.driver.storage().volumes.get_mut("id-v").unwrap().published_on.insert("id-n".into());
    w.driver.call::<ListVolumesRequest>(w.driver.count::<ListVolumesRequest>() + 3).await?;
    w.driver.release();
    attachment.until_field("/status/attached", true).await?;
    w.driver.call::<ListVolumesRequest>(w.driver.count::<ListVolumesRequest>() + 2).await?;
    w.until_attachments_reconciled(&attacher).await?;
    assert_eq!(w.driver.count::<Publish>(), 1);
    Ok(())
}

/// Starts an attacher with 10 workers, and returns it with 41 PVs: 40 for the node `n`, and one for the node `healthy`.
async fn crowd(w: &World) -> Result<(Sidecar, Vec<Object>)> {
    w.csi_node("healthy", &[]).await?;
    let volumes = many(41, async |number| w.volume(&format!("v{number}"), json!({})).await).await?;
    Ok((start(w, "--worker-threads=10 --timeout=10m --kube-api-qps=200").await?, volumes))
}

async fn hanging_detaches_on_one_node_leave_room_for_others(w: &mut World) -> Result<()> {
    let (_attacher, volumes) = crowd(w).await?;
    let attachments = many(40, async |number| w.attachment(&format!("a{number}"), &volumes[number], "n").await).await?;
    many(40, async |number| attachments[number].until_field("/status/attached", true).await).await?;
    w.driver.script::<Unpublish>(|_| Act::Hold);
    many(40, async |number| attachments[number].delete().await).await?;
    w.driver.call::<Unpublish>(8).await?;
    w.attachment("healthy", &volumes[40], "healthy").await?.until_field("/status/attached", true).await?;
    w.driver.release();
    many(40, async |number| attachments[number].until_gone().await).await?;
    assert!(w.driver.most_in_flight() <= 10);
    Ok(())
}

async fn hanging_attaches_on_one_node_leave_room_for_others(w: &mut World) -> Result<()> {
    let (_attacher, volumes) = crowd(w).await?;
    let healthy = w.attachment("healthy", &volumes[40], "healthy").await?;
    healthy.until_field("/status/attached", true).await?;
    w.driver.script::<Publish>(|_| Act::Hold);
    many(40, async |number| w.attachment(&format!("a{number}"), &volumes[number], "n").await).await?;
    w.driver.call::<Publish>(9).await?;
    healthy.delete_and_wait().await?;
    assert!(w.driver.most_in_flight() <= 10);
    Ok(())
}

async fn a_long_error_is_cut_between_characters(w: &mut World) -> Result<()> {
    let _attacher = start(w, "").await?;
    w.driver.script::<Publish>(|_| Act::Fail(Code::Internal, "€".repeat(667)));
    let attachment = w.attachment("a", &w.volume("v", json!({})).await?, "n").await?;
    let error = until_error(&attachment, "attachError", "€€€").await?["attachError"].take();
    assert!((1022..=1024).contains(&text(&error["message"]).len()) && text(&error["message"]).ends_with('€'));
    // An older API server drops the field.
    assert_eq!(error["errorCode"], json!((w.plane.minor_version >= 33).then_some(13)));
    Ok(())
}

async fn a_resync_ends_the_back_off_of_a_failed_attach(w: &mut World) -> Result<()> {
    let _attacher = start(w, &format!("{NO_RETRIES} --resync=1s")).await?;
    w.driver.play::<Publish>((0..5).map(|_| Act::fail(Code::Internal)).collect());
    attached(w, "data", json!({})).await.map(drop)
}

async fn a_lagging_watch_repeats_no_attach_and_skips_no_back_off(w: &mut World) -> Result<()> {
    w.csi_node("n", &[]).await?;
    let (good, bad) = (w.volume("good", json!({})).await?, w.volume("bad", json!({})).await?);
    let (attacher, proxy) = w.start_behind_proxy(Attacher, NO_RETRIES).await?;
    proxy.delay_watches(Duration::from_millis(300));
    w.driver
        .script(|request: &Publish| if request.volume_id == "id-bad" { Act::fail(Code::Internal) } else { Act::Serve });
    let failing = w.attachment("bad", &bad, "n").await?;
    let attachment = w.attachment("good", &good, "n").await?;
    attachment.until_field("/status/attached", true).await?;
    until_error(&failing, "attachError", "Internal").await?;
    attachment.delete_and_wait().await?;
    // Other scenarios' PVs would hold up the marker's for too long.
    proxy.delay_watches_on("volumeattachments", Duration::from_millis(300));
    w.until_attachments_reconciled(&attacher).await?;
    assert_eq!((w.driver.count::<Publish>(), w.driver.count::<Unpublish>()), (2, 1));
    Ok(())
}

async fn another_controllers_finalizer_is_neither_dropped_nor_revived(w: &mut World) -> Result<()> {
    let volume = w.volume("v", json!({})).await?;
    let attachment = w.attachment("a", &volume, "n").await?;
    let set = async |names: &[&str]| attachment.patch(json!({"metadata": {"finalizers": names}})).await;
    set(&["example.test/old"]).await?;
    let (_attacher, proxy) = w.start_behind_proxy(Attacher, NO_RETRIES).await?;
    until_error(&attachment, "attachError", "CSINode").await?;
    proxy.hold_watches(Some("volumeattachments"));
    set(&["example.test/new", "example.test/brief"]).await?;
    w.csi_node("n", &[]).await?;
    let stored = attachment.until_field("/status/attached", true).await?;
    assert!(
        holds(&stored, "example.test/new")
            && holds(&stored, &attacher_finalizer(w))
            && !holds(&stored, "example.test/old")
    );

    proxy.hold_watches(None);
    w.driver.script::<Unpublish>(|_| Act::Hold);
    attachment.delete().await?;
    w.driver.call::<Unpublish>(1).await?;
    proxy.hold_watches(Some("volumeattachments"));
    set(&["example.test/new", &attacher_finalizer(w)]).await?;
    w.driver.release();
    attachment.until_field("/metadata/finalizers", json!(["example.test/new"])).await.map(drop)
}

async fn an_attachment_starts_when_its_pv_or_its_node_appears(w: &mut World) -> Result<()> {
    let _attacher = w.start(Attacher, NO_RETRIES).await?;
    let attachment = w.attachment("a", &w.api.object("PersistentVolume", &w.own("v")), "n").await?;
    until_error(&attachment, "attachError", "not found").await?;
    w.volume("v", json!({})).await?;
    until_error(&attachment, "attachError", "CSINode").await?;
    w.driver.play::<Publish>(vec![Act::fail(Code::Internal)]);
    w.csi_node("n", &[]).await?;
    until_error(&attachment, "attachError", "Internal").await?;
    attachment.patch(json!({"metadata": {"annotations": {"try": "again"}}})).await?;
    attachment.until_field("/status/attached", true).await.map(drop)
}

/// The same happens when a VolumeAttachment is deleted just before the attacher adds its finalizer.
async fn an_attach_is_undone_if_its_attachment_vanishes(w: &mut World) -> Result<()> {
    w.csi_node("n", &[]).await?;
    let (_attacher, proxy) = w.start_behind_proxy(Attacher, QUICK_RETRIES).await?;
    w.driver.script::<Publish>(|_| Act::Hold);
    let attachment = w.attachment("a", &w.volume("v", json!({})).await?, "n").await?;
    w.driver.call::<Publish>(1).await?;
    proxy.hold_watches(Some("volumeattachments"));
    attachment.purge().await?;
    w.driver.release();
    w.driver.call::<Unpublish>(1).await?;
    wait::until("the volume to be unpublished", || w.driver.storage().volumes["id-v"].published_on.is_empty()).await
}
