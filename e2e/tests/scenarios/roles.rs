//! Roles that grant less than the stock ones.

use crate::{
    fixtures::{NODE, attached, provisioned},
    prelude::*,
};

scenarios! {
    differs: [
        a_resizer_expands_without_attributes_classes_and_pods @ Since(34),
        a_provisioner_that_cannot_patch_pvs_adds_no_finalizer,
        a_provisioner_needs_no_nodes_attachments_or_events_for_a_plain_driver,
        a_delete_waits_while_attachments_cannot_be_listed,
        a_claim_waits_while_nodes_cannot_be_listed,
        a_restore_needs_no_update_on_snapshots,
        an_attacher_detaches_without_get_on_attachments,
    ],
}

const MISSING: &str = "csi_sidecar_permission_missing";

fn labels(verb: &str, resource: &str) -> [String; 2] {
    [format!("verb=\"{verb}\""), format!("resource=\"{resource}\"")]
}

async fn until_reported_missing(sidecar: &Sidecar, verb: &str, resource: &str) -> Result<()> {
    let [verb, resource] = labels(verb, resource);
    sidecar.until_metric(MISSING, &[&verb, &resource], 1).await
}

/// Stops the sidecar, so that its log is complete, and checks that the log names each missing permission once.
async fn check_logged_once(sidecar: &Sidecar, permissions: &[(&str, &str)]) -> Result<()> {
    sidecar.terminate().await?;
    let log = sidecar.log();
    for (verb, resource) in permissions {
        let labels = labels(verb, resource);
        let names_it = |line: &&str| line.contains("lacks a permission") && labels.iter().all(|it| line.contains(it));
        assert_eq!(log.lines().filter(names_it).count(), 1, "{verb} {resource}");
    }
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
    until_reported_missing(&resizer, "list", "volumeattributesclasses").await?;
    until_reported_missing(&resizer, "list", "pods").await?;

    w.grant(Resizer, "volumeattributesclasses.storage.k8s.io", "list watch").await?;
    claim.until_field("/status/currentVolumeAttributesClassName", fast.name).await?;
    resizer.until_metric(MISSING, &["volumeattributesclasses"], 0).await?;
    check_logged_once(&resizer, &[("list", "volumeattributesclasses"), ("list", "pods")]).await
}

async fn a_provisioner_that_cannot_patch_pvs_adds_no_finalizer(w: &mut World) -> Result<()> {
    w.restrict(Provisioner, |resource, verb| (resource, verb) == ("persistentvolumes", "patch")).await?;
    let provisioner = w.start(Provisioner, "").await?;
    w.class(json!({})).await?;
    let (brief, lasting) = (w.claim("brief", json!({})).await?, w.bound(&w.claim("lasting", json!({})).await?).await?);
    let volume = w.bound(&brief).await?;
    until_reported_missing(&provisioner, "patch", "persistentvolumes").await?;
    provisioner.until_idle("volumes").await?;
    assert!(!holds(&volume.read().await?, PROVISIONER_FINALIZER));
    brief.delete().await?;
    volume.until_gone().await?;
    assert_eq!((w.driver.storage().folders(), w.driver.count::<Delete>()), (1, 1));

    w.grant(Provisioner, "persistentvolumes", "patch").await?;
    lasting.until("the finalizer", |volume| holds(volume, PROVISIONER_FINALIZER)).await?;
    check_logged_once(&provisioner, &[("patch", "persistentvolumes")]).await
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
    until_reported_missing(&provisioner, "create", "events").await?;
    provisioner.until_metric(MISSING, &[], 1).await?;
    check_logged_once(&provisioner, &[("create", "events")]).await
}

async fn a_delete_waits_while_attachments_cannot_be_listed(w: &mut World) -> Result<()> {
    w.restrict(Provisioner, |resource, _| resource == "volumeattachments").await?;
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    let volume = w.bound(&claim).await?;
    claim.delete().await?;
    volume.event("VolumeFailedDelete", "cannot list volumeattachments").await?;
    until_reported_missing(&provisioner, "list", "volumeattachments").await?;
    wait::until("a second forbidden list", || requests(w, "list", "volumeattachments") > 1).await?;
    assert_eq!(w.driver.count::<Delete>(), 0);
    w.grant(Provisioner, "volumeattachments.storage.k8s.io", "list watch").await?;
    volume.until_gone().await?;
    check_logged_once(&provisioner, &[("list", "volumeattachments")]).await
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
    for name in ["first", "second"] {
        w.bound(&w.claim(name, crate::sources::from_snapshot()).await?).await?;
    }
    until_reported_missing(&provisioner, "update", "volumesnapshots").await?;
    check_logged_once(&provisioner, &[("update", "volumesnapshots")]).await
}

async fn an_attacher_detaches_without_get_on_attachments(w: &mut World) -> Result<()> {
    w.restrict(Attacher, |resource, verb| (resource, verb) == ("volumeattachments", "get")).await?;
    let _provisioner = w.start(Provisioner, "").await?;
    let attacher = w.start(Attacher, NO_RETRIES).await?;
    w.class(json!({})).await?;
    w.csi_node(NODE, &[]).await?;
    let (_, volume) = provisioned(w, "data").await?;
    let attachment = attached(w, "data", &volume).await?;
    attachment.delete().await?;
    attachment.until_gone().await?;
    assert_eq!(w.driver.count::<Unpublish>(), 1);
    check_logged_once(&attacher, &[("get", "volumeattachments")]).await
}
