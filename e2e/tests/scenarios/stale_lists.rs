//! A controller's first list shows work that another replica has since finished, or that is no longer wanted.
//!
//! Each scenario has a marker, an object whose work is still wanted, to show that the list has been acted on.

use outrigger_e2e::{proxy::Proxy, roles::Role};

use crate::{fixtures::*, prelude::*};

scenarios! {
    differs: [
        a_stale_list_does_not_take_a_volume_back_to_its_old_attributes_class @ Since(34),
        a_stale_list_does_not_repeat_an_expansion_that_another_has_followed,
        a_stale_list_does_not_detach_a_volume_that_is_attached_again,
        a_stale_list_does_not_delete_a_volume_that_is_now_retained,
    ],
}

async fn freeze(w: &World, role: Role, resource: &'static str) -> Result<Proxy> {
    let proxy = w.proxy(role).await?;
    proxy.freeze_cache(&w.api, resource).await?;
    Ok(proxy)
}

async fn a_stale_list_does_not_take_a_volume_back_to_its_old_attributes_class(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    for name in ["old", "new"] {
        w.attributes_class(name, json!({"speed": name})).await?;
    }
    let naming = |class| json!({"spec": {"volumeAttributesClassName": w.own(class)}});
    let (claim, volume) = w.bound_claim("data", json!({})).await?;
    let (marker, _) = w.bound_claim("marker", json!({})).await?;
    marker.patch(naming("new")).await?;
    claim.patch(naming("old")).await?;
    let under_way = json!({"status": "InProgress", "targetVolumeAttributesClassName": w.own("old")});
    claim.patch_status(json!({"modifyVolumeStatus": under_way})).await?;

    let proxy = freeze(w, Resizer, "persistentvolumeclaims").await?;
    claim.patch(naming("new")).await?;
    volume.patch(naming("new")).await?;
    claim.patch_status(json!({"modifyVolumeStatus": null, "currentVolumeAttributesClassName": w.own("new")})).await?;

    let resizer = w.start_through(&proxy, Resizer, QUICK_RETRIES).await?;
    marker.until_field(CURRENT_CLASS, w.own("new")).await?;
    resizer.until_idle(&resizer_queue(w)).await?;
    assert!(w.driver.calls::<Modify>().iter().all(|call| call.volume_id == "id-marker"), "the volume was modified");
    assert_eq!(volume.read().await?["spec"]["volumeAttributesClassName"], w.own("new"));
    Ok(())
}

async fn a_stale_list_does_not_repeat_an_expansion_that_another_has_followed(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, volume) = w.bound_claim("data", json!({})).await?;
    let (marker, _) = w.bound_claim("marker", json!({})).await?;
    marker.patch(sized("2Gi")).await?;
    claim.patch(sized("2Gi")).await?;
    let under_way = json!({
        "allocatedResources": {"storage": "2Gi"},
        "allocatedResourceStatuses": {"storage": "ControllerResizeInProgress"},
        "conditions": [{"type": "Resizing", "status": "True"}],
    });
    claim.patch_status(under_way).await?;

    let proxy = freeze(w, Resizer, "persistentvolumeclaims").await?;
    let size = json!({"storage": "3Gi"});
    claim.patch(sized("3Gi")).await?;
    volume.patch(json!({"spec": {"capacity": size}})).await?;
    let done =
        json!({"capacity": size, "allocatedResources": size, "allocatedResourceStatuses": null, "conditions": null});
    claim.patch_status(done).await?;

    let resizer = w.start_through(&proxy, Resizer, QUICK_RETRIES).await?;
    marker.until_field(CAPACITY, "2Gi").await?;
    resizer.until_idle(&resizer_queue(w)).await?;
    assert!(w.driver.calls::<Expand>().iter().all(|call| call.volume_id == "id-marker"), "the volume was expanded");
    assert_eq!(volume.read().await?["spec"]["capacity"], size);
    Ok(())
}

async fn a_stale_list_does_not_detach_a_volume_that_is_attached_again(w: &mut World) -> Result<()> {
    w.csi_node(NODE, &[]).await?;
    let volume = w.volume("data", json!({})).await?;
    let attach_as_another_replica = async || {
        let attachment = w.attachment("data", &volume, NODE).await?;
        attachment.patch(begun_by_attacher(w)).await?;
        attachment.patch_status(json!({"attached": true})).await?;
        anyhow::Ok(attachment)
    };
    let old = attach_as_another_replica().await?;
    old.delete().await?;
    let marker = w.attachment("marker", &w.volume("marker", json!({})).await?, NODE).await?;

    let proxy = freeze(w, Attacher, "volumeattachments").await?;
    old.purge().await?;
    attach_as_another_replica().await?;

    let attacher = w.start_through(&proxy, Attacher, QUICK_RETRIES).await?;
    marker.until_field("/status/attached", true).await?;
    with_at_most::<Unpublish, _>(w, 0, attacher.until_idle("csi-attacher-va")).await
}

async fn a_stale_list_does_not_delete_a_volume_that_is_now_retained(w: &mut World) -> Result<()> {
    let released = async |name| {
        let (claim, volume) = w.bound_claim(name, deletable(w)).await?;
        claim.delete().await?;
        volume.until_field("/status/phase", "Released").await?;
        anyhow::Ok(volume)
    };
    let (volume, marker) = (released("data").await?, released("marker").await?);
    let proxy = freeze(w, Provisioner, "persistentvolumes").await?;
    volume.patch(reclaim("Retain")).await?;

    let provisioner = w.start_through(&proxy, Provisioner, QUICK_RETRIES).await?;
    marker.until_gone().await?;
    provisioner.until_idle("volumes").await?;
    assert_eq!(w.driver.storage().volumes.keys().collect::<Vec<_>>(), ["id-data"]);
    Ok(())
}
