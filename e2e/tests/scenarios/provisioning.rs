//! From a claim to a `CreateVolume` request and a PV.

use outrigger_e2e::life_cycle::{self, Narrator};
use outrigger_proto::csi::volume_capability::AccessType;

use crate::prelude::*;

scenarios! {
    same: [
        a_volume_lives_its_whole_life,
        the_request_and_the_pv_follow_claim_class_and_flags,
        a_claims_size_reaches_the_driver_and_the_pv_exactly,
        a_block_volume_has_no_filesystem_and_may_be_read_only,
        secrets_come_from_templates_deprecated_keys_and_the_fallback,
        a_bad_claim_or_class_gets_a_warning_and_no_call,
        an_attributes_class_becomes_mutable_parameters @ Since(34),
        an_infeasible_request_is_not_retried_until_the_class_is_replaced,
        a_rejected_volume_is_deleted_again,
        a_claim_deleted_in_mid_call_leaves_no_volume,
    ],
    differs: [
        a_claim_starts_when_its_class_appears,
        a_reply_without_a_volume_is_an_error,
        a_custom_name_is_created_once_and_a_collision_is_reported,
        a_volume_costs_five_calls_and_fifteen_writes,
    ],
}

async fn a_volume_lives_its_whole_life(w: &mut World) -> Result<()> {
    life_cycle::on_control_plane(w, &mut Narrator::new(|_, _| {})).await.map(drop)
}

async fn the_request_and_the_pv_follow_claim_class_and_flags(w: &mut World) -> Result<()> {
    let provisioner =
        w.start(Provisioner, "--extra-create-metadata --default-fstype=xfs --volume-name-prefix=disk").await?;
    w.driver.play::<Create>(vec![Act::<Create>::Alter(|reply| {
        let volume = reply.volume.as_mut().unwrap();
        (volume.capacity_bytes, volume.volume_context) = (3 * GIB, [("pool".into(), "7".into())].into());
    })]);
    let class = w.class(json!({"parameters": {"tier": "gold"}, "mountOptions": ["noatime"]})).await?;
    let claim = w.claim("data", json!({"spec": {"accessModes": ["ReadWriteOnce", "ReadOnlyMany"]}})).await?;
    let (mut volume, uid) = (w.bound(&claim).await?.until_field("/status/phase", "Bound").await?, claim.uid().await?);

    let (request, name) = (w.driver.call::<Create>(1).await?, format!("disk-{uid}"));
    let capability =
        |mode| json!({"access_mode": {"mode": mode}, "mount": {"fs_type": "xfs", "mount_flags": "***stripped***"}});
    let expected = json!({
        "name": name,
        "capacity_range": {"required_bytes": GIB},
        "volume_capabilities": [capability("SINGLE_NODE_WRITER"), capability("MULTI_NODE_READER_ONLY")],
        "parameters": {"tier": "gold", "csi.storage.k8s.io/pv/name": name, "csi.storage.k8s.io/pvc/name": "data", "csi.storage.k8s.io/pvc/namespace": w.name},
    });
    assert_eq!(shown(&request), expected);
    assert!(
        matches!(&request.volume_capabilities[0].access_type, Some(AccessType::Mount(mount)) if mount.mount_flags == ["noatime"])
    );

    let identity = volume["spec"]["csi"]["volumeAttributes"]["storage.kubernetes.io/csiProvisionerIdentity"].clone();
    assert!(text(&identity).ends_with(&format!("-{}", w.driver_name())));
    let version = volume["spec"]["claimRef"]["resourceVersion"].clone();
    let expected = json!({
        "accessModes": ["ReadWriteOnce", "ReadOnlyMany"],
        "capacity": {"storage": "3Gi"},
        "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": w.name, "name": "data", "uid": uid, "resourceVersion": version},
        "csi": {
            "driver": w.driver_name(),
            "fsType": "xfs",
            "volumeHandle": format!("id-{name}"),
            "volumeAttributes": {"pool": "7", "storage.kubernetes.io/csiProvisionerIdentity": identity},
        },
        "mountOptions": ["noatime"],
        "persistentVolumeReclaimPolicy": "Delete",
        "storageClassName": class.name,
        "volumeMode": "Filesystem",
    });
    assert_eq!(volume["spec"], expected);
    let annotations = json!({
        "pv.kubernetes.io/provisioned-by": w.driver_name(),
        "volume.kubernetes.io/provisioner-deletion-secret-name": "",
        "volume.kubernetes.io/provisioner-deletion-secret-namespace": "",
    });
    let meta = volume["metadata"].take();
    assert_eq!((&meta["annotations"], &meta["labels"]), (&annotations, &Value::Null));
    assert_eq!(meta["finalizers"], json!([PROVISIONER_FINALIZER, "kubernetes.io/pv-protection"]));

    claim.event("Provisioning", &format!("{}/data", w.name)).await?;
    let event = claim.event("ProvisioningSucceeded", &name).await?;
    assert!(
        event["type"] == "Normal" && text(&event["source"]["component"]).starts_with(&format!("{}_", w.driver_name()))
    );
    let labels = [&*format!("class=\"{}\"", class.name), "source=\"\""];
    assert!(provisioner.metric("controller_persistentvolumeclaim_provision_total", &labels) >= Some(1.));
    assert!(
        provisioner
            .metric("controller_persistentvolumeclaim_provision_duration_seconds_bucket", &["le=\"0.005\""])
            .is_some()
    );
    Ok(())
}

async fn a_claims_size_reaches_the_driver_and_the_pv_exactly(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, "").await?;
    w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::<Create>::Alter(|reply| reply.volume.as_mut().unwrap().capacity_bytes = 0));
    for (number, (size, bytes, stored)) in
        [("1.5Gi", 3 * GIB / 2, "1536Mi"), ("1e9", 1_000_000_000, "1000000000"), ("1500m", 2, "2")]
            .into_iter()
            .enumerate()
    {
        let claim = w.claim(&format!("c{number}"), sized(size)).await?;
        let volume = w.bound(&claim).await?.read().await?;
        let request =
            w.driver.calls::<Create>().into_iter().find(|request| volume["metadata"]["name"] == request.name).unwrap();
        assert_eq!(request.capacity_range.unwrap().required_bytes, bytes);
        // The API server may spell a number of bytes its own way.
        assert!([stored, "1G"].contains(&text(&volume["spec"]["capacity"]["storage"])), "{}", volume["spec"]);
    }
    Ok(())
}

async fn a_block_volume_has_no_filesystem_and_may_be_read_only(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::SingleNodeMultiWriter]);
    let _provisioner = w.start(Provisioner, "--controller-publish-readonly").await?;
    w.class(json!({"parameters": {"csi.storage.k8s.io/fstype": "ext4"}})).await?;
    for (mode, expected, read_only) in [
        ("ReadOnlyMany", "MULTI_NODE_READER_ONLY", json!(true)),
        ("ReadWriteOncePod", "SINGLE_NODE_SINGLE_WRITER", Value::Null),
    ] {
        let claim =
            w.claim(&mode.to_lowercase(), json!({"spec": {"volumeMode": "Block", "accessModes": [mode]}})).await?;
        let spec = w.bound(&claim).await?.read().await?["spec"].take();
        let request = shown(w.driver.calls::<Create>().last().unwrap());
        assert_eq!(
            (&request["volume_capabilities"], &request["parameters"]),
            (&json!([{"access_mode": {"mode": expected}, "block": {}}]), &Value::Null)
        );
        assert_eq!(
            [&spec["volumeMode"], &spec["csi"]["fsType"], &spec["csi"]["readOnly"]],
            [&json!("Block"), &Value::Null, &read_only]
        );
    }
    Ok(())
}

async fn secrets_come_from_templates_deprecated_keys_and_the_fallback(w: &mut World) -> Result<()> {
    w.secret("data-blue", "one").await?;
    let _provisioner = w.start(Provisioner, "").await?;
    let own = json!({
        "csi.storage.k8s.io/provisioner-secret-name": "${pvc.name}-${pvc.annotations['team']}",
        "csi.storage.k8s.io/provisioner-secret-namespace": "${pvc.namespace}",
        "csiNodeStageSecretName": "${pv.name}",
        "csiNodeStageSecretNamespace": "stage",
    });
    w.class(json!({"parameters": merged(secret_parameters(w, "secret", "any"), own)})).await?;
    let claim = w.claim("data", json!({"metadata": {"annotations": {"team": "blue"}}})).await?;
    let volume = w.bound(&claim).await?;

    let (request, stored) = (w.driver.call::<Create>(1).await?, volume.read().await?);
    assert_eq!(request.secrets, secret_data("one"));
    assert_eq!(
        request.parameters.into_keys().collect::<Vec<_>>(),
        ["csiNodeStageSecretName", "csiNodeStageSecretNamespace"]
    );
    assert_eq!(stored["spec"]["csi"]["nodeStageSecretRef"], json!({"name": volume.name, "namespace": "stage"}));
    for usage in ["controllerPublish", "controllerExpand", "nodePublish", "nodeExpand"] {
        assert_eq!(stored["spec"]["csi"][format!("{usage}SecretRef")], json!({"name": "any", "namespace": w.name}));
    }
    let annotation = |key: &str| &stored["metadata"]["annotations"][format!("volume.kubernetes.io/{key}")];
    assert_eq!(
        ["provisioner-deletion-secret-name", "controller-modify-secret-name"].map(annotation),
        ["data-blue", "any"]
    );

    claim.delete().await?;
    assert_eq!(w.driver.call::<Delete>(1).await?.secrets, secret_data("one"));
    Ok(())
}

async fn a_bad_claim_or_class_gets_a_warning_and_no_call(w: &mut World) -> Result<()> {
    w.secret("other", "x").await?;
    let provisioner = w.start(Provisioner, "").await?;
    let cases = [
        (json!({"csi.storage.k8s.io/colour": "red"}), json!({}), "colour"),
        (json!({"fstype": "xfs", "csi.storage.k8s.io/fstype": "xfs"}), json!({}), "fstype"),
        (secret_parameters(w, "provisioner-secret", "absent"), json!({}), "absent"),
        (secret_parameters(w, "node-stage-secret", "${pvc.uid}"), json!({}), "pvc.uid"),
        (json!({}), json!({"selector": {}}), "elector"),
        (json!({}), json!({"dataSource": {"kind": "PersistentVolumeClaim", "name": "x"}}), "CLONE_VOLUME"),
    ];
    for (number, (parameters, spec, cause)) in cases.into_iter().enumerate() {
        let class = w.named_class(&format!("c{number}"), json!({"parameters": parameters})).await?;
        let claim =
            w.claim(&class.name, json!({"spec": merged(spec, json!({"storageClassName": class.name}))})).await?;
        assert_eq!(claim.event("ProvisioningFailed", cause).await?["type"], "Warning");
    }
    assert_eq!(w.driver.count::<Create>(), 0);
    assert!(provisioner.metric("controller_persistentvolumeclaim_provision_failed_total", &[]) >= Some(6.));
    w.class(json!({})).await?;
    w.bound(&w.claim("good", json!({})).await?).await.map(drop)
}

async fn an_attributes_class_becomes_mutable_parameters(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    w.grant(Provisioner, "volumeattributesclasses.storage.k8s.io", "get").await?;
    let provisioner = w.start(Provisioner, "").await?;
    w.class(json!({})).await?;
    let fast = w.attributes_class("fast", json!({"iops": "9"})).await?;
    let with = |class: &Object| json!({"spec": {"volumeAttributesClassName": class.name}});
    let volume = w.bound(&w.claim("a", with(&fast)).await?).await?;
    assert_eq!(shown(&w.driver.call::<Create>(1).await?)["mutable_parameters"], json!({"iops": "9"}));
    assert_eq!(volume.read().await?["spec"]["volumeAttributesClassName"], fast.name);

    let foreign = w
        .api
        .create("VolumeAttributesClass", &w.own("foreign"), json!({"driverName": "other", "parameters": {"a": "b"}}))
        .await?;
    let claim = w.claim("b", with(&foreign)).await?;
    claim.event("ProvisioningFailed", "other").await?;
    provisioner.kill();
    let _without_gate = w.start(Provisioner, "--feature-gates=VolumeAttributesClass=false").await?;
    let stored = w.future_volume(&claim).await?.until("the PV", |_| true).await?;
    assert!(
        stored["spec"]["volumeAttributesClassName"].is_null()
            && w.driver.calls::<Create>().last().unwrap().mutable_parameters.is_empty()
    );
    Ok(())
}

async fn an_infeasible_request_is_not_retried_until_the_class_is_replaced(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, "--retry-interval-start=50ms").await?;
    w.driver.script(|request: &Create| match request.parameters.get("fault").map(String::as_str) {
        Some("infeasible") => Act::fail(Code::InvalidArgument),
        Some(_) => Act::fail(Code::Internal),
        None => Act::Serve,
    });
    let calls = |fault: &str| {
        w.driver.calls::<Create>().iter().filter(|call| call.parameters.values().any(|it| it == fault)).count()
    };
    let class = w.class(json!({"parameters": {"fault": "infeasible"}})).await?;
    let claim = w.claim("data", json!({})).await?;
    claim.event("ProvisioningFailed", "rpc error: code = InvalidArgument desc = scripted failure").await?;
    claim.patch(json!({"metadata": {"labels": {"poked": "yes"}}})).await?;

    let failing = w.named_class("marker", json!({"parameters": {"fault": "ordinary"}})).await?;
    w.claim("marker", json!({"spec": {"storageClassName": failing.name}})).await?;
    wait::until("retries of a later claim", || calls("ordinary") >= MARKER_CALLS).await?;
    provisioner.until_idle("claims").await?;
    assert_eq!(calls("infeasible"), 1);

    class.delete().await?;
    w.class(json!({})).await?;
    w.bound(&claim).await.map(drop)
}

async fn a_rejected_volume_is_deleted_again(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.driver.play::<Create>(vec![Act::<Create>::Alter(|reply| reply.volume.as_mut().unwrap().capacity_bytes = 1)]);
    w.driver.play::<Delete>(vec![Act::fail(Code::Internal)]);
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    assert_eq!(w.bound(&claim).await?.read().await?["spec"]["capacity"]["storage"], "1Gi");
    assert_eq!((w.driver.count::<Delete>(), w.driver.storage().folders()), (2, 1));
    claim.event("ProvisioningFailed", "less than").await.map(drop)
}

async fn a_claim_deleted_in_mid_call_leaves_no_volume(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, "--timeout=2s --retry-interval-start=100ms").await?;
    w.driver.script::<Create>(|_| Act::LoseReply);
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    let volume = w.future_volume(&claim).await?;
    w.driver.until_holding(1).await?;
    claim.delete_and_wait().await?;
    w.driver.release();
    w.driver.until_holding(0).await?;
    volume.until_gone().await
}

async fn a_claim_starts_when_its_class_appears(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let claim = w
        .claim(
            "data",
            json!({"metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": w.driver_name()}}}),
        )
        .await?;
    wait::until("a first look", || {
        provisioner.metric("controller_persistentvolumeclaim_provision_failed_total", &[]).is_some()
    })
    .await?;
    // The control plane has no annotation left to add, so only the new StorageClass can wake the claim.
    claim.patch(on_node(w, "n")).await?;
    claim
        .patch(json!({"metadata": {"annotations": {"volume.beta.kubernetes.io/storage-provisioner": w.driver_name()}}}))
        .await?;
    w.until_claims_reconciled(&provisioner).await?;
    w.class(json!({"volumeBindingMode": "WaitForFirstConsumer"})).await?;
    w.bound(&claim).await.map(drop)
}

async fn a_reply_without_a_volume_is_an_error(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.driver.play::<Create>(vec![
        Act::<Create>::Alter(|reply| reply.volume = None),
        Act::<Create>::Alter(|reply| reply.volume.as_mut().unwrap().volume_id.clear()),
    ]);
    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    claim.event("ProvisioningFailed", "no volume ID").await?;
    w.bound(&claim).await?;
    assert_eq!((w.driver.count::<Create>(), w.driver.count::<Delete>()), (3, 0));
    Ok(())
}

async fn a_custom_name_is_created_once_and_a_collision_is_reported(w: &mut World) -> Result<()> {
    // A PV's name takes one hexadecimal digit of its claim's UID, so two names collide by the seventeenth claim.
    let _provisioner = w
        .start(Provisioner, &format!("--volume-name-prefix={} --volume-name-uuid-length=1 --worker-threads=1", w.name))
        .await?;
    w.class(json!({})).await?;
    let mut digits = Vec::new();
    loop {
        let claim = w.claim(&format!("c{}", digits.len()), json!({})).await?;
        let digit = claim.uid().await?.remove(0);
        if digits.contains(&digit) {
            claim.event("ProvisioningFailed", "is not this claim's").await?;
            break;
        }
        assert_eq!(w.bound(&claim).await?.name, format!("{}-{digit}", w.name));
        digits.push(digit);
    }
    assert_eq!((w.driver.count::<Create>(), w.driver.count::<Delete>()), (digits.len(), 0));
    Ok(())
}

async fn a_volume_costs_five_calls_and_fifteen_writes(w: &mut World) -> Result<()> {
    life_cycle::on_control_plane(w, &mut Narrator::new(|_, _| {})).await?;
    let calls = [
        w.driver.count::<Create>(),
        w.driver.count::<Publish>(),
        w.driver.count::<Expand>(),
        w.driver.count::<Unpublish>(),
        w.driver.count::<Delete>(),
    ];
    assert_eq!(calls, [1; 5]);
    let audit = w.plane.audit(&w.name)?;
    let is_for_the_volume = |request: &&Value| {
        let resource = text(&request["objectRef"]["resource"]);
        ["create", "patch", "update", "delete"].contains(&text(&request["verb"]))
            // Two controllers race for the PV at its end, and the loser's guarded write is repeated.
            && request["responseStatus"]["code"] != 409
            && !["leases", "selfsubjectaccessreviews"].contains(&resource)
            && (resource != "events" || text(&request["objectRef"]["name"]).starts_with("data."))
    };
    let writes: Vec<_> = audit.iter().filter(is_for_the_volume).map(|request| text(&request["requestURI"])).collect();
    assert!((13..=15).contains(&writes.len()), "{writes:#?}");
    Ok(())
}
