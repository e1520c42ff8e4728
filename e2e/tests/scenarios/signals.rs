//! What the sidecars tell an operator when something is wrong, and when it no longer is.

use crate::{
    fixtures::{CAPACITY, NODE, attached, provisioned},
    prelude::*,
};

scenarios! {
    differs: [
        a_granted_permission_clears_its_gauge_with_no_work_to_prompt_it,
        a_rule_that_work_goes_on_without_is_labelled_optional,
        a_controller_that_cannot_do_its_job_is_not_ready_and_leaves_the_lease,
        a_controller_that_cannot_lead_is_not_ready,
        a_controller_works_where_access_reviews_are_refused,
        every_sidecar_names_both_drivers_when_deployed_for_another,
        a_failed_detach_names_its_pv_claim_and_handle_in_the_log,
        failed_attaches_and_detaches_get_events_where_the_role_allows_them,
        a_secret_that_appears_ends_the_back_off_of_every_controller,
        a_secret_that_appears_ends_the_back_off_of_a_delete,
        failing_claims_are_counted_until_they_go,
        a_timeout_names_the_flag_that_set_it,
    ],
}

const MISSING: &str = "csi_sidecar_permission_missing";

async fn a_granted_permission_clears_its_gauge_with_no_work_to_prompt_it(w: &mut World) -> Result<()> {
    w.restrict(Resizer, |resource, verb| (resource, verb) == ("persistentvolumes", "patch")).await?;
    let resizer = w.start(Resizer, NO_RETRIES).await?;
    w.class(json!({})).await?;
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    claim.patch(sized("2Gi")).await?;
    claim.event("VolumeResizeFailed", "forbidden").await?;
    resizer.until_metric(MISSING, &[], 1).await?;
    assert_eq!(resizer.metric(MISSING, &["optional"]), None);
    let refused = requests(w, "patch", "persistentvolumes");
    w.grant(Resizer, "persistentvolumes", "patch").await?;
    resizer.until_metric(MISSING, &[], 0).await?;
    assert_eq!(requests(w, "patch", "persistentvolumes"), refused);
    Ok(())
}

async fn a_rule_that_work_goes_on_without_is_labelled_optional(w: &mut World) -> Result<()> {
    w.restrict(Provisioner, |resource, verb| (resource, verb) == ("leases", "delete")).await?;
    let provisioner = w.start(Provisioner, "").await?;
    w.class(json!({})).await?;
    provisioned(w, "data").await?;
    provisioner.until_metric(MISSING, &[r#"optional="true""#, "leases", "delete"], 1).await?;
    provisioner.until_metric(MISSING, &[], 1).await
}

async fn a_controller_that_cannot_do_its_job_is_not_ready_and_leaves_the_lease(w: &mut World) -> Result<()> {
    for (role, resource, granted, verb) in [
        (Provisioner, "persistentvolumes", "persistentvolumes", "create"),
        (Attacher, "volumeattachments/status", "volumeattachments/status.storage.k8s.io", "patch"),
        (Resizer, "persistentvolumeclaims", "persistentvolumeclaims", "list"),
    ] {
        w.restrict(role, |withheld, its_verb| (withheld, its_verb) == (resource, verb)).await?;
        let leases = w.api.list("Lease").await?.len();
        let controller = w.start(role, "--leader-election").await?;
        controller.until_metric(MISSING, &[resource, verb], 1).await?;
        let reviews = requests(w, "create", "selfsubjectaccessreviews");
        wait::until("another round of reviews", || requests(w, "create", "selfsubjectaccessreviews") > reviews).await?;
        assert_eq!([controller.get("/readyz")?.0, controller.get("/healthz")?.0], [503, 200]);
        assert_eq!(w.api.list("Lease").await?.len(), leases);

        w.grant(role, granted, verb).await?;
        controller.until_status("/readyz", 200).await?;
        controller.until_metric("leader_election_master_status", &[], 1).await?;
    }
    Ok(())
}

async fn a_controller_that_cannot_lead_is_not_ready(w: &mut World) -> Result<()> {
    w.restrict(Attacher, |resource, _| resource == "leases").await?;
    let attacher = w.start(Attacher, "--leader-election").await?;
    attacher.until_metric(MISSING, &["leases"], 2).await?;
    assert_eq!(attacher.get("/readyz")?.0, 503);
    Ok(())
}

async fn a_controller_works_where_access_reviews_are_refused(w: &mut World) -> Result<()> {
    let proxy = w.proxy(Provisioner).await?;
    proxy.judge(|line| if line.contains("selfsubjectaccessreviews") { Verdict::Refuse(500) } else { Verdict::Pass });
    let provisioner = w.start_through(&proxy, Provisioner, "").await?;
    w.class(json!({})).await?;
    provisioned(w, "data").await?;
    provisioner.until_status("/readyz", 200).await
}

async fn every_sidecar_names_both_drivers_when_deployed_for_another(w: &mut World) -> Result<()> {
    let registrar = w.program("csi-node-driver-registrar").flags("--kubelet-registration-path=/csi.sock");
    let mut launches = vec![w.program("livenessprobe"), registrar.path("--plugin-registration-path", &w.folder)];
    for role in [Provisioner, Attacher, Resizer] {
        launches.push(w.launch(role).await?);
    }
    for launch in launches {
        let sidecar = launch.env("OUTRIGGER_DRIVER_NAME", "other.example.com").spawn()?;
        assert_ne!(sidecar.exit_code().await?, Some(0));
        let log = sidecar.log();
        let last_line = log.lines().last().unwrap();
        assert!(last_line.contains("other.example.com") && last_line.contains(&w.driver_name()), "{log}");
    }
    Ok(())
}

/// Gives the attachment, and the names of its PV, claim and volume.
async fn fail_to_detach(w: &World) -> Result<(Object, [String; 3])> {
    w.class(json!({})).await?;
    w.csi_node(NODE, &[]).await?;
    let (_, volume) = w.bound_claim("data", json!({})).await?;
    let attachment = attached(w, "first", &volume).await?;
    w.driver.script::<Unpublish>(|_| Act::fail(Code::Internal));
    attachment.delete().await?;
    attachment.until("the error", |it| it["status"]["detachError"].is_object()).await?;
    let handle = text(&volume.read().await?["spec"]["csi"]["volumeHandle"]).to_owned();
    Ok((attachment, [volume.name, format!("{}/data", w.name), handle]))
}

async fn a_failed_detach_names_its_pv_claim_and_handle_in_the_log(w: &mut World) -> Result<()> {
    let attacher = w.start(Attacher, NO_RETRIES).await?;
    let (_, [pv, claim, handle]) = fail_to_detach(w).await?;
    attacher.terminate().await?;
    let log = attacher.log();
    let line = log.lines().find(|line| line.contains("Cannot detach")).unwrap();
    for field in [format!("pv={pv:?}"), format!("claim={claim:?}"), format!("volume={handle:?}")] {
        assert!(line.contains(&field), "{line}");
    }
    assert_eq!(requests(w, "create", "events"), 0);
    Ok(())
}

async fn failed_attaches_and_detaches_get_events_where_the_role_allows_them(w: &mut World) -> Result<()> {
    w.kubeconfig(Attacher).await?;
    w.grant(Attacher, "events", "create patch").await?;
    let _attacher = w.start(Attacher, NO_RETRIES).await?;
    let (attachment, names) = fail_to_detach(w).await?;
    let event = attachment.event("FailedDetachVolume", "scripted failure").await?;
    assert!(names.iter().all(|name| text(&event["message"]).contains(name)), "{event}");
    w.driver.script::<Publish>(|_| Act::fail(Code::Internal));
    let refused = w.attachment("second", &w.volume("other", json!({})).await?, NODE).await?;
    refused.event("FailedAttachVolume", "scripted failure").await.map(drop)
}

async fn a_secret_that_appears_ends_the_back_off_of_every_controller(w: &mut World) -> Result<()> {
    w.secret("login", "old").await?.delete_and_wait().await?;
    let mut running = Vec::new();
    for role in [Provisioner, Attacher, Resizer] {
        running.push(w.start(role, NO_RETRIES).await?);
    }
    w.class(json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    w.csi_node(NODE, &[]).await?;
    let login = json!({"name": "login", "namespace": w.name});
    let csi = json!({"controllerPublishSecretRef": login, "controllerExpandSecretRef": login});
    let (growing, volume) = w.bound_claim("old", json!({"spec": {"csi": csi}})).await?;
    let (pending, attachment) = (w.claim("new", json!({})).await?, w.attachment("data", &volume, NODE).await?);
    growing.patch(sized("2Gi")).await?;
    pending.event("ProvisioningFailed", "not found").await?;
    growing.event("VolumeResizeFailed", "not found").await?;
    attachment.until("the error", |it| it["status"]["attachError"].is_object()).await?;

    w.secret("login", "one").await?;
    w.bound(&pending).await?;
    growing.until_field(CAPACITY, "2Gi").await?;
    attachment.until_field("/status/attached", true).await.map(drop)
}

async fn a_secret_that_appears_ends_the_back_off_of_a_delete(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    w.driver.script(|request: &Delete| if request.secrets.is_empty() { Act::fail(Code::Internal) } else { Act::Serve });
    let secret = w.secret("login", "one").await?;
    let (claim, volume) = provisioned(w, "data").await?;
    secret.delete_and_wait().await?;
    claim.delete().await?;
    volume.event("VolumeFailedDelete", "scripted failure").await?;
    w.secret("login", "two").await?;
    volume.until_gone().await
}

async fn failing_claims_are_counted_until_they_go(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    provisioned(w, "healthy").await?;
    w.driver.play::<Create>([Code::Internal, Code::InvalidArgument, Code::Internal].map(Act::fail).into());
    let claims = many(3, async |number| w.claim(&format!("c{number}"), json!({})).await).await?;
    provisioner.until_metric("csi_sidecar_failing_items", &[r#"operation="provision""#], 3).await?;
    many(3, async |number| claims[number].delete().await).await?;
    provisioner.until_metric("csi_sidecar_failing_items", &[], 0).await
}

async fn a_timeout_names_the_flag_that_set_it(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, &format!("--timeout=2s {NO_RETRIES}")).await?;
    let _resizer = w.start(Resizer, &format!("--resize-timeout=1s {NO_RETRIES}")).await?;
    w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::Hold);
    w.driver.script::<Expand>(|_| Act::Hold);
    let ((growing, _), pending) = (w.bound_claim("old", json!({})).await?, w.claim("new", json!({})).await?);
    growing.patch(sized("2Gi")).await?;
    pending.event("ProvisioningFailed", "within 2.0s, the limit set by --timeout").await?;
    growing.event("VolumeResizeFailed", "within 1.0s, the limit set by --resize-timeout").await.map(drop)
}
