//! No volume is lost from sight, whenever the provisioner dies.

use crate::{prelude::*, topology::start_on_node};

scenarios! {
    differs: [
        a_waiting_claim_gets_its_usual_pv_after_two_crashes,
        a_lost_reply_and_a_crash_leave_an_orphan,
        a_pv_that_admission_denied_is_written_as_an_orphan @ Since(30),
        a_pv_that_can_never_be_valid_is_written_as_a_bare_orphan,
        a_claim_that_binds_to_another_pv_leaves_an_orphan,
        final_errors_after_a_lost_reply_do_not_hide_the_volume,
        a_rejected_volume_whose_clean_up_failed_becomes_an_orphan,
        no_volume_leaks_when_a_stale_claim_arrives_late,
        the_node_that_loses_a_race_for_a_claim_leaves_an_orphan,
        no_volume_leaks_when_two_provisioners_overlap,
        the_first_request_is_repeated_although_nodes_and_flags_have_changed,
        a_volume_whose_secret_is_gone_is_reported_by_name,
        a_claim_can_go_at_once_when_the_provisioner_never_returns,
        an_orderly_stop_leaves_no_journal_behind,
    ],
}

pub const ENTRY: &str = "entry.journal.outrigger/";
pub const ACTIVE: &str = "csi_sidecar_journal_active";
pub const ORPHAN_LABEL: &str = "journal.outrigger/orphan";
pub const POLICY: &str = "/spec/persistentVolumeReclaimPolicy";

pub fn entries(leases: &[Value]) -> Vec<(&String, &Value)> {
    leases
        .iter()
        .filter_map(|lease| lease["metadata"]["annotations"].as_object())
        .flatten()
        .filter(|(key, _)| key.starts_with(ENTRY))
        .collect()
}

pub async fn until_clear(w: &World) -> Result<()> {
    w.api.until_listed("Lease", "the journal to be empty", |leases| entries(leases).is_empty()).await.map(drop)
}

pub async fn nothing_remains(w: &World, volume: &Object) -> Result<()> {
    w.driver.until_holding(0).await?;
    volume.until_gone().await?;
    until_clear(w).await
}

/// Waits until the PV is an orphan and a warning says so, and gives the PV.
pub async fn until_orphaned(volume: &Object) -> Result<Value> {
    let stored = volume.until_field("/status/phase", "Released").await?;
    assert_eq!(stored.pointer(POLICY), Some(&json!("Retain")));
    assert_eq!(stored["metadata"]["labels"][ORPHAN_LABEL], "true");
    let event = volume.event("UnfinishedVolume", "kept as the orphan PV").await?;
    assert_eq!((&event["type"], &event["involvedObject"]["uid"]), (&json!("Warning"), &stored["metadata"]["uid"]));
    Ok(stored)
}

/// The PV becomes an orphan, the journal is cleared, and the driver has the volume and has been asked to delete none.
pub async fn is_kept_as_orphan(w: &World, provisioner: &Sidecar, volume: &Object) -> Result<()> {
    let stored = until_orphaned(volume).await?;
    until_clear(w).await?;
    w.until_volumes_reconciled(provisioner).await?;
    assert!(w.driver.storage().volumes.contains_key(text(&stored["spec"]["csi"]["volumeHandle"])));
    assert_eq!(w.driver.count::<Delete>(), 0);
    Ok(())
}

/// Deletes an orphan's volume as a person would.
pub async fn delete_orphan(volume: &Object) -> Result<()> {
    volume.patch(reclaim("Delete")).await?;
    volume.until_gone().await
}

/// The driver makes the claim's volume, its reply is lost, and the provisioner is killed. Gives the claim and its PV.
pub async fn crash_in_mid_create(w: &World, claim: Value) -> Result<(Object, Object)> {
    let (provisioner, held) = (w.start(Provisioner, "").await?, w.driver.storage().folders());
    w.driver.script::<Create>(|_| Act::LoseReply);
    let claim = w.claim("data", claim).await?;
    w.driver.until_holding(held + 1).await?;
    provisioner.kill();
    w.driver.release();
    Ok((claim.clone(), w.future_volume(&claim).await?))
}

/// The same, and then the claim is deleted. Gives the class and the PV.
pub async fn abandon(w: &World, class: Value) -> Result<(Object, Object)> {
    let class = w.class(class).await?;
    let (claim, volume) = crash_in_mid_create(w, json!({})).await?;
    claim.delete_and_wait().await?;
    Ok((class, volume))
}

async fn a_waiting_claim_gets_its_usual_pv_after_two_crashes(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, volume) = crash_in_mid_create(w, json!({})).await?;
    w.driver.script::<Create>(|_| Act::LoseReply);
    let successor = w.start(Provisioner, "").await?;
    w.driver.call::<Create>(2).await?;
    successor.kill();
    w.driver.release();

    let _provisioner = w.start(Provisioner, "").await?;
    let stored = w.bound(&claim).await?.read().await?;
    assert_eq!(stored.pointer(POLICY), Some(&json!("Delete")));
    assert!(stored["metadata"]["labels"].is_null() && holds(&stored, PROVISIONER_FINALIZER));
    claim.delete().await?;
    nothing_remains(w, &volume).await
}

async fn a_lost_reply_and_a_crash_leave_an_orphan(w: &mut World) -> Result<()> {
    let (_, volume) = abandon(w, json!({})).await?;
    let provisioner = w.start(Provisioner, "").await?;
    is_kept_as_orphan(w, &provisioner, &volume).await?;
    provisioner.until_metric("csi_sidecar_journal_unsettled_entries", &[], 0).await?;
    provisioner.until_metric(ACTIVE, &[], 1).await
}

/// Has admission deny the PVs of the class, until the binding that this gives is deleted.
pub async fn deny_pvs(w: &World, class: &Object) -> Result<Object> {
    let rule =
        json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["persistentvolumes"]});
    let test = json!({"expression": format!("object.spec.?storageClassName.orValue('') != '{}'", class.name), "reason": "Forbidden", "message": "not today"});
    w.api
        .create(
            "ValidatingAdmissionPolicy",
            &w.name,
            json!({"spec": {"matchConstraints": {"resourceRules": [rule]}, "validations": [test]}}),
        )
        .await?;
    let binding = w
        .api
        .create(
            "ValidatingAdmissionPolicyBinding",
            &w.name,
            json!({"spec": {"policyName": w.name, "validationActions": ["Deny"]}}),
        )
        .await?;
    let spec = json!({"storageClassName": class.name, "capacity": {"storage": 1}, "accessModes": ["ReadWriteOnce"], "hostPath": {"path": "/x"}});
    let (trial, path) = (
        json!({"metadata": {"name": "trial"}, "spec": spec}),
        format!("{}?dryRun=All", w.api.collection("PersistentVolume")),
    );
    wait::find("the policy", async || Ok(w.api.call(http::Method::POST, &path, Some(&trial)).await.err())).await?;
    Ok(binding)
}

async fn a_pv_that_admission_denied_is_written_as_an_orphan(w: &mut World) -> Result<()> {
    let binding = deny_pvs(w, &w.class(json!({})).await?).await?;
    let provisioner = w.start(Provisioner, "").await?;
    let claim = w.claim("data", json!({})).await?;
    let volume = w.future_volume(&claim).await?;
    wait::until("several tries", || requests(w, "create", "persistentvolumes") > 3).await?;
    assert_eq!(w.driver.count::<Create>(), 1);
    provisioner.kill();
    claim.delete_and_wait().await?;
    binding.delete().await?;
    let provisioner = w.start(Provisioner, "").await?;
    is_kept_as_orphan(w, &provisioner, &volume).await
}

async fn a_pv_that_can_never_be_valid_is_written_as_a_bare_orphan(w: &mut World) -> Result<()> {
    w.enable_topology();
    let provisioner = w.start(Provisioner, "--immediate-topology=false --retry-interval-max=200ms").await?;
    w.class(json!({})).await?;
    w.driver.script::<Create>(|_| {
        Act::<Create>::Alter(|reply| {
            let segments = [("not a label".into(), "x".into())].into();
            reply.volume.as_mut().unwrap().accessible_topology = vec![outrigger_proto::csi::Topology { segments }];
        })
    });
    let claim = w.claim("data", json!({})).await?;
    let volume = w.future_volume(&claim).await?;
    claim.event("ProvisioningFailed", "not a label").await?;
    claim.delete().await?;
    is_kept_as_orphan(w, &provisioner, &volume).await?;
    delete_orphan(&volume).await?;
    nothing_remains(w, &volume).await
}

async fn a_claim_that_binds_to_another_pv_leaves_an_orphan(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let class = w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::ServeThenFail(Code::DeadlineExceeded));
    let claim = w.claim("data", json!({})).await?;
    w.driver.until_holding(1).await?;
    let other = w.volume("other", json!({"spec": {"storageClassName": class.name}})).await?;
    assert_eq!(w.bound(&claim).await?.name, other.name);
    w.driver.release();
    let volume = w.future_volume(&claim).await?;
    is_kept_as_orphan(w, &provisioner, &volume).await?;
    delete_orphan(&volume).await?;
    assert_eq!(w.driver.storage().volumes.keys().collect::<Vec<_>>(), ["id-other"]);
    Ok(())
}

async fn final_errors_after_a_lost_reply_do_not_hide_the_volume(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, volume) = crash_in_mid_create(w, json!({})).await?;
    w.driver.play::<Create>(vec![
        Act::fail(Code::InvalidArgument),
        Act::fail(Code::Unauthenticated),
        Act::fail(Code::Internal),
    ]);
    let provisioner = w.start(Provisioner, "--retry-interval-start=50ms").await?;
    claim.event("ProvisioningFailed", "InvalidArgument").await?;
    claim.delete().await?;
    is_kept_as_orphan(w, &provisioner, &volume).await
}

async fn a_rejected_volume_whose_clean_up_failed_becomes_an_orphan(w: &mut World) -> Result<()> {
    let too_small = |_: &Create| Act::<Create>::Alter(|reply| reply.volume.as_mut().unwrap().capacity_bytes = 1);
    let provisioner = w.start(Provisioner, "").await?;
    w.class(json!({})).await?;
    w.driver.script(too_small);
    w.driver.script::<Delete>(|_| Act::fail(Code::Internal));
    let claim = w.claim("data", json!({})).await?;
    let volume = w.future_volume(&claim).await?;
    w.driver.call::<Delete>(5).await?;
    provisioner.kill();
    claim.delete_and_wait().await?;
    w.driver.script::<Delete>(|_| Act::Serve);
    let _provisioner = w.start(Provisioner, "").await?;
    until_orphaned(&volume).await?;
    assert_eq!(w.driver.storage().folders(), 1);
    delete_orphan(&volume).await?;
    nothing_remains(w, &volume).await
}

async fn no_volume_leaks_when_a_stale_claim_arrives_late(w: &mut World) -> Result<()> {
    let (provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    w.class(json!({})).await?;
    w.driver.play::<Create>(vec![Act::Hold]);
    let claim = w.claim("data", json!({})).await?;
    w.driver.call::<Create>(1).await?;
    proxy.hold_watches(Some("persistentvolumeclaims"));
    claim.patch(json!({"metadata": {"labels": {"still": "unbound"}}})).await?;
    w.driver.release();
    let volume = w.bound(&claim).await?;
    claim.delete().await?;
    nothing_remains(w, &volume).await?;
    let reads = requests(w, "get", "persistentvolumeclaims");
    let is_checked = || requests(w, "get", "persistentvolumeclaims") > reads;
    proxy.step_watches(&w.driver_name(), "the old copy to be checked", is_checked).await?;
    provisioner.until_idle("claims").await?;
    assert_eq!(w.driver.count::<Create>(), 1);
    nothing_remains(w, &volume).await
}

async fn the_node_that_loses_a_race_for_a_claim_leaves_an_orphan(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.class(json!({"volumeBindingMode": "WaitForFirstConsumer"})).await?;
    let become_node = |zone: &str, id_of| {
        let mut storage = w.driver.storage();
        (storage.node_topology, storage.id_of) = ([(key.clone(), zone.into())].into(), id_of);
    };
    become_node("a", |name| format!("a-{}", name.len()));
    let loser = start_on_node(w, "a", "").await?;
    w.driver.play::<Create>(vec![Act::LoseReply]);
    let claim = w.claim("data", on_node(w, "a")).await?;
    w.driver.until_holding(1).await?;
    loser.kill();

    become_node("b", |name| format!("b-{}", name.len()));
    claim.patch(on_node(w, "b")).await?;
    let _winner = start_on_node(w, "b", "").await?;
    let volume = w.bound(&claim).await?;
    become_node("a", |name| format!("a-{}", name.len()));
    let loser = start_on_node(w, "a", "").await?;
    let name_of = |pv: &Value| text(&pv["metadata"]["name"]).to_owned();
    let is_orphan = |name: &String| name.starts_with(&format!("{}-orphan-", volume.name));
    let find = async || anyhow::Ok(w.api.list("PersistentVolume").await?.iter().map(name_of).find(is_orphan));
    let orphan = w.api.object("PersistentVolume", &wait::find("the orphan", find).await?);
    is_kept_as_orphan(w, &loser, &orphan).await?;

    delete_orphan(&orphan).await?;
    assert_eq!(w.driver.storage().folders(), 1);
    let stored = volume.read().await?;
    assert!(w.driver.storage().volumes.contains_key(text(&stored["spec"]["csi"]["volumeHandle"])));
    Ok(())
}

async fn no_volume_leaks_when_two_provisioners_overlap(w: &mut World) -> Result<()> {
    let _both = [w.start(Provisioner, QUICK_RETRIES).await?, w.start(Provisioner, QUICK_RETRIES).await?];
    w.class(json!({})).await?;
    let claims = many(20, async |number| w.claim(&format!("c{number}"), json!({})).await).await?;
    let volumes = many(20, async |number| w.bound(&claims[number]).await).await?;
    until_clear(w).await?;
    assert_eq!((w.driver.storage().folders(), w.driver.count::<Delete>()), (20, 0));
    many(20, async |number| claims[number].delete().await).await?;
    many(20, async |number| nothing_remains(w, &volumes[number]).await).await.map(drop)
}

async fn the_first_request_is_repeated_although_nodes_and_flags_have_changed(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    let node = w.node("n1", &key, "a").await?;
    w.class(json!({"volumeBindingMode": "WaitForFirstConsumer", "parameters": {"tier": "old"}})).await?;
    let (claim, volume) = crash_in_mid_create(w, on_node(w, "n1")).await?;
    for object in node {
        object.delete().await?;
    }
    w.node("n2", &key, "b").await?;
    let _provisioner = w.start(Provisioner, "--volume-name-prefix=renamed --extra-create-metadata").await?;
    assert_eq!(w.bound(&claim).await?.name, volume.name);
    until_clear(w).await?;
    assert_eq!(w.driver.calls::<Create>(), vec![w.driver.call(1).await?; 2]);
    Ok(())
}

async fn a_volume_whose_secret_is_gone_is_reported_by_name(w: &mut World) -> Result<()> {
    let secret = w.secret("login", "six").await?;
    let (_, volume) = abandon(w, json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    secret.delete().await?;
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    provisioner.until_metric("csi_sidecar_journal_stuck_volume", &[&volume.name], 1).await?;
    volume.event("UnfinishedVolume", "login not found").await?;
    w.secret("login", "six").await?;
    is_kept_as_orphan(w, &provisioner, &volume).await?;
    provisioner.until_metric("csi_sidecar_journal_stuck_volume", &[], 0).await
}

async fn a_claim_can_go_at_once_when_the_provisioner_never_returns(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, _) = crash_in_mid_create(w, json!({})).await?;
    assert_eq!(claim.read().await?["metadata"]["finalizers"], json!(["kubernetes.io/pvc-protection"]));
    claim.delete_and_wait().await
}

async fn an_orderly_stop_leaves_no_journal_behind(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, "").await?;
    w.class(json!({})).await?;
    w.driver.play::<Create>(vec![Act::Hold]);
    let claim = w.claim("data", json!({})).await?;
    w.driver.call::<Create>(1).await?;
    provisioner.signal(Signal::TERM)?;
    provisioner.until_logged("Shutting down").await?;
    w.driver.release();
    assert_eq!((provisioner.exit_code().await?, w.api.list("Lease").await?), (Some(0), Vec::new()));
    w.bound(&claim).await.map(drop)
}
