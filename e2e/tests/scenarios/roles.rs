//! Roles that grant less than the stock ones.

use crate::prelude::*;

scenarios! {
    differs: [
        a_resizer_expands_without_attributes_classes_and_pods,
        a_provisioner_that_cannot_patch_pvs_adds_no_finalizer,
        a_provisioner_needs_no_nodes_attachments_or_events_for_a_plain_driver,
        a_delete_waits_while_attachments_cannot_be_listed,
        a_claim_waits_while_nodes_cannot_be_listed,
        a_restore_needs_no_update_on_snapshots,
    ],
}

const MISSING: &str = "csi_sidecar_permission_missing";

/// Waits for the gauge, and checks that the log names the rule once.
async fn reports(sidecar: &Sidecar, verb: &str, resource: &str) -> Result<()> {
    let labels = [format!("verb=\"{verb}\""), format!("resource=\"{resource}\"")];
    sidecar.until_metric(MISSING, &[&labels[0], &labels[1]], 1).await?;
    a_while().await;
    assert_eq!(
        sidecar
            .log()
            .lines()
            .filter(|line| line.contains("lacks a permission") && labels.iter().all(|label| line.contains(label)))
            .count(),
        1
    );
    Ok(())
}

async fn a_resizer_expands_without_attributes_classes_and_pods(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    w.restrict(Resizer, |resource, _| ["volumeattributesclasses", "pods"].contains(&resource)).await?;
    let resizer = w.start(Resizer, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let fast = w.attributes_class("fast", json!({"speed": "fast"})).await?;
    w.driver.play::<Expand>(vec![Act::fail(Code::FailedPrecondition)]);
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    claim.patch(merged(sized("2Gi"), json!({"spec": {"volumeAttributesClassName": fast.name}}))).await?;
    assert!(claim.until_field("/status/capacity/storage", "2Gi").await?["status"]["modifyVolumeStatus"].is_null());
    reports(&resizer, "list", "volumeattributesclasses").await?;
    reports(&resizer, "list", "pods").await?;

    w.grant(Resizer, "volumeattributesclasses.storage.k8s.io", "list watch").await?;
    claim.until_field("/status/currentVolumeAttributesClassName", fast.name).await?;
    resizer.until_metric(MISSING, &["volumeattributesclasses"], 0).await
}

async fn a_provisioner_that_cannot_patch_pvs_adds_no_finalizer(w: &mut World) -> Result<()> {
    w.restrict(Provisioner, |resource, verb| (resource, verb) == ("persistentvolumes", "patch")).await?;
    let provisioner = w.start(Provisioner, "").await?;
    w.class(json!({})).await?;
    let (brief, lasting) = (w.claim("brief", json!({})).await?, w.bound(&w.claim("lasting", json!({})).await?).await?);
    let volume = w.bound(&brief).await?;
    reports(&provisioner, "patch", "persistentvolumes").await?;
    assert!(!holds(&volume.read().await?, PROVISIONER_FINALIZER));
    brief.delete().await?;
    volume.until_gone().await?;
    assert_eq!((w.driver.storage().folders(), w.driver.count::<Delete>()), (1, 1));

    w.grant(Provisioner, "persistentvolumes", "patch").await?;
    lasting.until("the finalizer", |volume| holds(volume, PROVISIONER_FINALIZER)).await.map(drop)
}

async fn a_provisioner_needs_no_nodes_attachments_or_events_for_a_plain_driver(w: &mut World) -> Result<()> {
    w.driver.storage().controller.remove(&ControllerRpc::PublishUnpublishVolume);
    w.restrict(Provisioner, |resource, _| ["nodes", "csinodes", "volumeattachments", "events"].contains(&resource))
        .await?;
    let provisioner = w.start(Provisioner, "").await?;
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    let volume = w.bound(&claim).await?;
    claim.delete().await?;
    volume.until_gone().await?;
    reports(&provisioner, "create", "events").await?;
    provisioner.until_metric(MISSING, &[], 1).await
}

async fn a_delete_waits_while_attachments_cannot_be_listed(w: &mut World) -> Result<()> {
    w.restrict(Provisioner, |resource, _| resource == "volumeattachments").await?;
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    let volume = w.bound(&claim).await?;
    claim.delete().await?;
    volume.event("VolumeFailedDelete", "cannot list VolumeAttachments").await?;
    reports(&provisioner, "list", "volumeattachments").await?;
    assert_eq!(w.driver.count::<Delete>(), 0);
    w.grant(Provisioner, "volumeattachments.storage.k8s.io", "list watch").await?;
    volume.until_gone().await
}

async fn a_claim_waits_while_nodes_cannot_be_listed(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.node("n", &key, "a").await?;
    w.restrict(Provisioner, |resource, _| resource == "nodes").await?;
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({"volumeBindingMode": "WaitForFirstConsumer"})).await?;
    let claim = w.claim("data", on_node(w, "n")).await?;
    claim.event("ProvisioningFailed", "cannot list Nodes").await?;
    w.grant(Provisioner, "nodes", "list watch").await?;
    w.bound(&claim).await.map(drop)
}

async fn a_restore_needs_no_update_on_snapshots(w: &mut World) -> Result<()> {
    crate::sources::snapshot(w, &w.name).await?;
    w.restrict(Provisioner, |resource, verb| resource == "volumesnapshots" && ["watch", "update"].contains(&verb))
        .await?;
    let provisioner = w.start(Provisioner, "--snapshot-orphan-sweep-interval=0").await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("data", crate::sources::from_snapshot()).await?).await?;
    reports(&provisioner, "update", "volumesnapshots").await
}
