//! No volume is leaked, whenever the provisioner dies.

use crate::{prelude::*, topology::start_on_node};

scenarios! {
    differs: [
        no_volume_leaks_after_a_lost_reply_and_a_crash,
        no_volume_leaks_when_the_claim_and_its_class_are_gone,
        no_volume_leaks_when_admission_denies_the_pv @ Since(30),
        no_volume_leaks_when_the_pv_can_never_be_valid,
        no_volume_leaks_when_the_claim_binds_to_another_pv,
        no_volume_leaks_when_a_final_error_follows_a_lost_reply,
        no_volume_leaks_when_the_clean_up_of_a_rejected_volume_fails,
        no_volume_leaks_when_a_stale_claim_arrives_late,
        no_volume_leaks_when_two_nodes_provision_one_claim,
        no_volume_leaks_when_two_provisioners_overlap,
        the_first_request_is_repeated_whatever_has_changed,
        a_replaced_class_is_used_after_an_internal_error,
        a_volume_whose_secret_is_gone_is_reported_by_name,
        a_claim_can_go_at_once_when_the_provisioner_never_returns,
        an_orderly_stop_leaves_no_journal_behind,
    ],
}

pub const ENTRY: &str = "entry.journal.outrigger/";
pub const ACTIVE: &str = "csi_sidecar_journal_active";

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

/// The same, and then the claim is deleted. Gives its PV.
pub async fn orphan(w: &World, class: Value) -> Result<(Object, Object)> {
    let class = w.class(class).await?;
    let (claim, volume) = crash_in_mid_create(w, json!({})).await?;
    claim.delete_and_wait().await?;
    Ok((class, volume))
}

async fn no_volume_leaks_after_a_lost_reply_and_a_crash(w: &mut World) -> Result<()> {
    let (_, volume) = orphan(w, json!({})).await?;
    let provisioner = w.start(Provisioner, "").await?;
    nothing_remains(w, &volume).await?;
    provisioner.until_metric("csi_sidecar_journal_unsettled_entries", &[], 0).await?;
    provisioner.until_metric(ACTIVE, &[], 1).await
}

async fn no_volume_leaks_when_the_claim_and_its_class_are_gone(w: &mut World) -> Result<()> {
    w.secret("login", "three").await?;
    let (class, volume) = orphan(w, json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    class.delete().await?;
    let _provisioner = w.start(Provisioner, "").await?;
    nothing_remains(w, &volume).await?;
    assert_eq!(w.driver.call::<Delete>(1).await?.secrets, secret_data("three"));
    Ok(())
}

async fn no_volume_leaks_when_admission_denies_the_pv(w: &mut World) -> Result<()> {
    let class = w.class(json!({})).await?;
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

    let provisioner = w.start(Provisioner, "").await?;
    let claim = w.claim("data", json!({})).await?;
    let volume = w.future_volume(&claim).await?;
    wait::until("several tries", || requests(w, "create", "persistentvolumes") > 3).await?;
    assert_eq!(w.driver.count::<Create>(), 1);
    provisioner.kill();
    claim.delete_and_wait().await?;
    binding.delete().await?;
    let _provisioner = w.start(Provisioner, "").await?;
    nothing_remains(w, &volume).await
}

async fn no_volume_leaks_when_the_pv_can_never_be_valid(w: &mut World) -> Result<()> {
    w.enable_topology();
    let _provisioner = w.start(Provisioner, "--immediate-topology=false --retry-interval-max=200ms").await?;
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
    nothing_remains(w, &volume).await
}

async fn no_volume_leaks_when_the_claim_binds_to_another_pv(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let class = w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::ServeThenFail(Code::DeadlineExceeded));
    let claim = w.claim("data", json!({})).await?;
    w.driver.until_holding(1).await?;
    let other = w.volume("other", json!({"spec": {"storageClassName": class.name}})).await?;
    assert_eq!(w.bound(&claim).await?.name, other.name);
    w.driver.release();
    w.driver.until_holding(1).await?;
    assert!(w.driver.storage().volumes.contains_key("id-other"));
    w.future_volume(&claim).await?.until_gone().await?;
    until_clear(w).await
}

async fn no_volume_leaks_when_a_final_error_follows_a_lost_reply(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, volume) = crash_in_mid_create(w, json!({})).await?;
    w.driver.play::<Create>(vec![
        Act::fail(Code::InvalidArgument),
        Act::fail(Code::Unauthenticated),
        Act::fail(Code::Internal),
    ]);
    let _provisioner = w.start(Provisioner, "--retry-interval-start=50ms").await?;
    claim.event("ProvisioningFailed", "InvalidArgument").await?;
    claim.delete().await?;
    nothing_remains(w, &volume).await
}

async fn no_volume_leaks_when_the_clean_up_of_a_rejected_volume_fails(w: &mut World) -> Result<()> {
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
    proxy.step_watches(&format!(r#""namespace":"{}""#, w.name), "the old copy to be checked", is_checked).await?;
    provisioner.until_idle("claims").await?;
    assert_eq!(w.driver.count::<Create>(), 1);
    nothing_remains(w, &volume).await
}

async fn no_volume_leaks_when_two_nodes_provision_one_claim(w: &mut World) -> Result<()> {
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
    let _loser = start_on_node(w, "a", "").await?;
    w.driver.until_holding(1).await?;
    until_clear(w).await?;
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

async fn the_first_request_is_repeated_whatever_has_changed(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    let node = w.node("n1", &key, "a").await?;
    let class = w.class(json!({"volumeBindingMode": "WaitForFirstConsumer", "parameters": {"tier": "old"}})).await?;
    let (claim, volume) = crash_in_mid_create(w, on_node(w, "n1")).await?;
    for object in node.into_iter().chain([class]) {
        object.delete().await?;
    }
    w.node("n2", &key, "b").await?;
    w.class(json!({"volumeBindingMode": "WaitForFirstConsumer", "parameters": {"tier": "new"}})).await?;
    let _provisioner = w.start(Provisioner, "--volume-name-prefix=renamed --extra-create-metadata").await?;
    assert_eq!(w.bound(&claim).await?.name, volume.name);
    until_clear(w).await?;
    assert_eq!(w.driver.calls::<Create>(), vec![w.driver.call(1).await?; 2]);
    Ok(())
}

async fn a_replaced_class_is_used_after_an_internal_error(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.driver
        .script(|request: &Create| if request.parameters.is_empty() { Act::Serve } else { Act::fail(Code::Internal) });
    let class = w.class(json!({"parameters": {"wrong": "yes"}})).await?;
    let claim = w.claim("data", json!({})).await?;
    claim.event("ProvisioningFailed", "Internal").await?;
    class.delete().await?;
    w.class(json!({})).await?;
    w.bound(&claim).await.map(drop)
}

async fn a_volume_whose_secret_is_gone_is_reported_by_name(w: &mut World) -> Result<()> {
    let secret = w.secret("login", "six").await?;
    let (_, volume) = orphan(w, json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    secret.delete().await?;
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    provisioner.until_metric("csi_sidecar_journal_stuck_volume", &[&volume.name], 1).await?;
    volume.event("UnfinishedVolume", "login not found").await?;
    w.secret("login", "six").await?;
    nothing_remains(w, &volume).await?;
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
