//! Where volumes are asked for, and which node provisions them.

use outrigger_proto::csi::{GetCapacityRequest, Topology};

use crate::{fixtures::undecodable, prelude::*};

scenarios! {
    same: [
        requisite_and_preferred_topology_follow_the_binding_mode_and_flags,
        the_feature_gate_turns_topology_off,
        a_full_or_unknown_node_is_given_back_to_the_scheduler,
        retries_repeat_the_topology_after_the_node_has_gone,
        a_node_serves_only_its_own_claims_and_volumes,
        nodes_with_room_compete_for_an_immediate_claim,
        without_immediate_binding_a_node_waits_to_be_selected,
    ],
    differs: [
        a_claim_starts_when_its_nodes_driver_registers,
        a_node_competes_without_topology_and_for_a_beta_class_annotation,
        each_node_is_offered_with_the_keys_that_the_driver_registered_on_it,
        a_claim_on_a_node_without_topology_is_rescheduled_after_the_longest_retry_interval,
        a_node_that_does_not_decode_holds_up_only_its_own_claims,
    ],
}

const LATE: &str = "WaitForFirstConsumer";

/// The requisite and the preferred zones of the last request.
fn zones(w: &World) -> [String; 2] {
    zones_of(&w.driver.calls::<Create>().pop().unwrap())
}

fn zones_of(request: &Create) -> [String; 2] {
    let places = request.accessibility_requirements.clone().unwrap_or_default();
    [places.requisite, places.preferred]
        .map(|list| list.into_iter().flat_map(|it: Topology| it.segments.into_values()).collect())
}

async fn three_zones(w: &World) -> Result<String> {
    let key = w.enable_topology();
    for (node, zone) in [("n1", "c"), ("n2", "a"), ("n3", "b"), ("n4", "b")] {
        w.node(node, &key, zone).await?;
    }
    Ok(key)
}

async fn requisite_and_preferred_topology_follow_the_binding_mode_and_flags(w: &mut World) -> Result<()> {
    let key = three_zones(w).await?;
    let allowed = json!([{"matchLabelExpressions": [{"key": key, "values": ["z", "b"]}]}]);
    let cases = [
        ("", Value::Null, "data-web-0", None, ["abc", "abc"]),
        ("", Value::Null, "logs-web-1", None, ["abc", "bca"]),
        ("", Value::Null, "myclaim", None, ["abc", "cab"]),
        ("", allowed.clone(), "a-web-0", None, ["bz", "zb"]),
        ("", Value::Null, "p", Some("n1"), ["abc", "cab"]),
        ("", allowed.clone(), "q", Some("n3"), ["bz", "bz"]),
        ("--strict-topology", allowed, "r", Some("n3"), ["b", "b"]),
        ("--immediate-topology=false", Value::Null, "s", None, ["", ""]),
    ];
    for (flags, allowed, name, node, expected) in cases {
        let class =
            w.named_class(name, json!({"allowedTopologies": allowed, "volumeBindingMode": node.map(|_| LATE)})).await?;
        let _provisioner = w.start(Provisioner, flags).await?;
        let claim =
            merged(node.map_or(json!({}), |node| on_node(w, node)), json!({"spec": {"storageClassName": class.name}}));
        let volume = w.bound(&w.claim(name, claim).await?).await?.read().await?;
        assert_eq!(zones(w), expected, "{name}");
        let term = |zone: char| json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [zone]}]}]}});
        assert_eq!(volume["spec"]["nodeAffinity"], json!(expected[1].chars().next().map(term)));
    }
    Ok(())
}

async fn the_feature_gate_turns_topology_off(w: &mut World) -> Result<()> {
    three_zones(w).await?;
    let _provisioner = w.start(Provisioner, "--feature-gates=Topology=false").await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("data", json!({})).await?).await?;
    assert_eq!((zones(w), requests(w, "list", "nodes")), ([String::new(), String::new()], 0));
    Ok(())
}

async fn a_full_or_unknown_node_is_given_back_to_the_scheduler(w: &mut World) -> Result<()> {
    let key = three_zones(w).await?;
    w.api.create("Node", &w.own("bare"), json!({"metadata": {"labels": {key: "a"}}})).await?;
    let _provisioner = w.start(Provisioner, "").await?;
    w.class(json!({"volumeBindingMode": LATE})).await?;
    w.driver.script::<Create>(|_| Act::fail(Code::ResourceExhausted));
    for node in ["n1", "ghost", "bare"] {
        let claim = w.claim(node, on_node(w, node)).await?;
        claim
            .until("the node to be unselected", |claim| claim["metadata"]["annotations"][SELECTED_NODE].is_null())
            .await?;
        claim.event("ProvisioningFailed", "").await?;
    }
    assert_eq!(w.driver.count::<Create>(), 1);

    w.driver.script::<Create>(|_| Act::fail(Code::Internal));
    let claim = w.claim("kept", on_node(w, "n1")).await?;
    w.driver.call::<Create>(3).await?;
    assert_eq!(claim.read().await?["metadata"]["annotations"][SELECTED_NODE], w.own("n1"));
    Ok(())
}

async fn retries_repeat_the_topology_after_the_node_has_gone(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    let node = w.node("n1", &key, "a").await?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({"volumeBindingMode": LATE})).await?;
    w.driver.script::<Create>(|_| Act::fail(Code::Aborted));
    let claim = w.claim("data", on_node(w, "n1")).await?;
    let first = w.driver.call::<Create>(1).await?;
    w.node("n2", &key, "b").await?;
    for object in node {
        object.delete().await?;
    }

    // A claim that binds at once is offered every zone, which shows the nodes that the provisioner knows.
    let name = first.name.clone();
    w.driver.script(move |request: &Create| if request.name == name { Act::fail(Code::Aborted) } else { Act::Serve });
    let (immediate, mut markers) = (w.named_class("immediate", json!({})).await?, 0);
    let offers_only_the_new_zone = async || {
        markers += 1;
        let marker =
            w.claim(&format!("marker{markers}"), json!({"spec": {"storageClassName": immediate.name}})).await?;
        let volume = w.bound(&marker).await?;
        Ok(w.driver.calls::<Create>().into_iter().find(|call| call.name == volume.name && zones_of(call)[0] == "b"))
    };
    wait::find("the provisioner to see the nodes change", offers_only_the_new_zone).await?;

    w.driver.release();
    w.bound(&claim).await?;
    assert!(w.driver.calls::<Create>().iter().filter(|call| call.name == first.name).all(|call| *call == first));
    Ok(())
}

async fn a_claim_starts_when_its_nodes_driver_registers(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.api.create("Node", &w.own("n1"), json!({"metadata": {"labels": {&key: "a"}}})).await?;
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({"volumeBindingMode": LATE})).await?;
    let claim = w.claim("data", on_node(w, "n1")).await?;
    claim.event("ProvisioningFailed", "has no CSINode").await?;
    let empty = w.api.create("CSINode", &w.own("n1"), json!({"spec": {"drivers": []}})).await?;
    claim.event("ProvisioningFailed", "lists the driver").await?;
    empty
        .patch(json!({"spec": {"drivers": [{"name": w.driver_name(), "nodeID": "n", "topologyKeys": [key]}]}}))
        .await?;
    w.bound(&claim).await.map(drop)
}

pub async fn start_on_node(w: &World, node: &str, flags: &str) -> Result<Sidecar> {
    w.launch(Provisioner).await?.flags("--node-deployment").flags(flags).env("NODE_NAME", &w.own(node)).start().await
}

async fn a_node_serves_only_its_own_claims_and_volumes(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.driver.storage().node_topology = [(key.clone(), "here".into())].into();
    let _provisioner = start_on_node(w, "here", "--strict-topology").await?;
    w.class(json!({"volumeBindingMode": LATE})).await?;
    let theirs = w.claim("theirs", on_node(w, "there")).await?;
    let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": ["there"]}]}]}});
    let special = json!({"metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": w.driver_name()}}, "spec": {"nodeAffinity": affinity}});
    let (far_claim, far_volume) = w.bound_claim("far", merged(special, reclaim("Delete"))).await?;
    far_volume.until("the finalizer", |volume| holds(volume, PROVISIONER_FINALIZER)).await?;
    far_claim.delete().await?;
    far_volume.until_field("/status/phase", "Released").await?;

    let ours = w.claim("ours", on_node(w, "here")).await?;
    let volume = w.bound(&ours).await?;
    let identity =
        volume.read().await?["spec"]["csi"]["volumeAttributes"]["storage.kubernetes.io/csiProvisionerIdentity"].take();
    assert!(text(&identity).ends_with(&w.own("here")) && zones(w) == ["here", "here"]);
    ours.delete().await?;
    volume.until_gone().await?;
    assert_eq!((w.driver.count::<Create>(), requests(w, "list", "nodes")), (1, 0));
    assert!(w.driver.calls::<Delete>().iter().all(|request| request.volume_id.ends_with(&volume.name)));
    assert_eq!(theirs.read().await?["status"]["phase"], "Pending");
    Ok(())
}

async fn nodes_with_room_compete_for_an_immediate_claim(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.driver.storage().node_topology = [(key.clone(), "here".into())].into();
    w.driver.storage().free_bytes = 2 * GIB;
    let _provisioner = start_on_node(w, "here", "--node-deployment-base-delay=100ms").await?;
    w.class(json!({})).await?;
    let elsewhere = w
        .named_class(
            "elsewhere",
            json!({"allowedTopologies": [{"matchLabelExpressions": [{"key": key, "values": ["there"]}]}]}),
        )
        .await?;
    let left = [
        w.claim("large", sized("3Gi")).await?,
        w.claim("far", json!({"spec": {"storageClassName": elsewhere.name}})).await?,
    ];
    let question = shown(&w.driver.call::<GetCapacityRequest>(1).await?);
    assert_eq!(
        (&question["accessible_topology"]["segments"][&key], question["volume_capabilities"].is_array()),
        (&json!("here"), true)
    );

    let claim = w.claim("small", json!({})).await?;
    w.bound(&claim).await?;
    assert_eq!(claim.read().await?["metadata"]["annotations"][SELECTED_NODE], w.own("here"));
    for claim in left {
        assert!(claim.read().await?["metadata"]["annotations"][SELECTED_NODE].is_null());
    }
    Ok(())
}

async fn without_immediate_binding_a_node_waits_to_be_selected(w: &mut World) -> Result<()> {
    let flags = "--node-deployment-base-delay=1ms --node-deployment-immediate-binding=false";
    let provisioner = start_on_node(w, "here", flags).await?;
    w.class(json!({})).await?;
    let open = w.claim("open", json!({})).await?;
    open.until("its provisioner to be named", |claim| claim["metadata"]["annotations"].is_object()).await?;
    w.bound(&w.claim("chosen", on_node(w, "here")).await?).await?;
    provisioner.until_idle("claims").await?;
    assert!(open.read().await?["metadata"]["annotations"][SELECTED_NODE].is_null());
    assert_eq!(w.driver.count::<Create>(), 1);
    open.patch(on_node(w, "here")).await?;
    w.bound(&open).await.map(drop)
}

async fn a_node_competes_without_topology_and_for_a_beta_class_annotation(w: &mut World) -> Result<()> {
    let _provisioner = start_on_node(w, "here", "--node-deployment-base-delay=100ms").await?;
    let class = w.class(json!({})).await?;
    let special = json!({"metadata": {"annotations": {"volume.beta.kubernetes.io/storage-class": class.name}}, "spec": {"storageClassName": null}});
    assert_eq!(w.bound(&w.claim("data", special).await?).await?.read().await?["spec"]["storageClassName"], class.name);
    Ok(())
}

/// The requisite segments that a new claim is offered, each as its values, separated by spaces.
async fn offered(w: &World, node: Option<&str>) -> Result<String> {
    let name = format!("claim{}", w.driver.count::<Create>());
    let volume = w.bound(&w.claim(&name, node.map_or(json!({}), |node| on_node(w, node))).await?).await?;
    let request = w.driver.calls::<Create>().into_iter().find(|call| call.name == volume.name).unwrap();
    let requisite = request.accessibility_requirements.unwrap().requisite;
    Ok(requisite.into_iter().map(|it| it.segments.into_values().collect()).collect::<Vec<String>>().join(" "))
}

async fn until_offered(w: &World, node: Option<&str>, expected: &str) -> Result<()> {
    wait::find(expected, async || Ok((offered(w, node).await? == expected).then_some(()))).await
}

async fn each_node_is_offered_with_the_keys_that_the_driver_registered_on_it(w: &mut World) -> Result<()> {
    let zone = w.enable_topology();
    let region = zone.replace("/zone", "/region");
    let (both, only_region) = ([&*region, &*zone], [&*region]);
    let nodes = [("n1", "1", "a"), ("n2", "1", "b"), ("coarse", "2", "c"), ("driverless", "3", "d")];
    for (name, in_region, in_zone) in nodes {
        w.api
            .create("Node", &w.own(name), json!({"metadata": {"labels": {&region: in_region, &zone: in_zone}}}))
            .await?;
    }
    w.csi_node("n1", &both).await?;
    let second = w.csi_node("n2", &both).await?;
    let coarse = w.csi_node("coarse", &only_region).await?;
    let _provisioner = w.start(Provisioner, "").await?;
    w.class(json!({})).await?;
    assert_eq!(offered(w, None).await?, "2 1a 1b");
    assert_eq!(offered(w, Some("n1")).await?, "1a 1b");
    assert_eq!(offered(w, Some("coarse")).await?, "1 2");

    // Only CSINodes change here, and no Node does.
    coarse.delete().await?;
    w.csi_node("coarse", &both).await?;
    second.patch(json!({"spec": {"drivers": []}})).await?;
    until_offered(w, None, "1a 2c").await?;
    assert_eq!(offered(w, Some("n1")).await?, "1a 2c");
    w.api.object("Node", &w.own("coarse")).patch(json!({"metadata": {"labels": {&zone: "e"}}})).await?;
    until_offered(w, Some("n1"), "1a 2e").await
}

/// Makes a node for each way of having no topology. Gives their names, each with the cause in its claim's event.
pub async fn nodes_without_topology(w: &World, key: &str) -> Result<[(&'static str, &'static str); 4]> {
    let labelled = json!({"metadata": {"labels": {key: "x"}}});
    w.api.create("Node", &w.own("driverless"), labelled.clone()).await?;
    w.api.create("CSINode", &w.own("driverless"), json!({"spec": {"drivers": []}})).await?;
    w.api.create("Node", &w.own("keyless"), labelled).await?;
    w.csi_node("keyless", &[]).await?;
    w.api.create("Node", &w.own("unlabelled"), json!({})).await?;
    w.csi_node("unlabelled", &[key]).await?;
    w.csi_node("gone", &[key]).await?;
    Ok([
        ("driverless", "lists the driver"),
        ("keyless", "no topology keys"),
        ("unlabelled", "lacks the topology label"),
        ("gone", "does not exist"),
    ])
}

async fn a_claim_on_a_node_without_topology_is_rescheduled_after_the_longest_retry_interval(
    w: &mut World,
) -> Result<()> {
    let key = w.enable_topology();
    w.node("good", &key, "a").await?;
    w.class(json!({"volumeBindingMode": LATE})).await?;
    let claims = nodes_without_topology(w, &key).await?;
    let provisioner = w.start(Provisioner, "--retry-interval-start=50ms --retry-interval-max=10m").await?;
    for (node, cause) in &claims {
        w.claim(node, on_node(w, node)).await?.event("ProvisioningFailed", cause).await?;
    }
    assert_eq!(offered(w, Some("good")).await?, "a");
    w.until_claims_reconciled(&provisioner).await?;
    let claim = |node| w.api.object("PersistentVolumeClaim", node);
    for (node, _) in &claims {
        assert_eq!(claim(node).read().await?["metadata"]["annotations"][SELECTED_NODE], w.own(node));
    }
    provisioner.terminate().await?;

    let _provisioner = w.start(Provisioner, "--retry-interval-max=2s").await?;
    for (node, _) in &claims {
        claim(node).until("no selected node", |it| it["metadata"]["annotations"][SELECTED_NODE].is_null()).await?;
    }
    assert_eq!(w.driver.count::<Create>(), 1);
    claim("driverless").patch(on_node(w, "good")).await?;
    w.bound(&claim("driverless")).await.map(drop)
}

async fn a_node_that_does_not_decode_holds_up_only_its_own_claims(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.node("good", &key, "a").await?;
    w.node("odd", &key, "b").await?;
    nodes_without_topology(w, &key).await?;
    w.class(json!({})).await?;
    for (resource, kind) in [("nodes", "Node"), ("csinodes", "CSINode")] {
        let proxy = w.proxy(Provisioner).await?;
        proxy.judge(undecodable(resource, w.own("odd")));
        let provisioner = w.start_through(&proxy, Provisioner, QUICK_RETRIES).await?;
        let waiting = w.claim(resource, on_node(w, "odd")).await?;
        waiting.event("ProvisioningFailed", &format!("the {kind} {} does not decode", w.own("odd"))).await?;
        assert_eq!([offered(w, None).await?, offered(w, Some("good")).await?], ["a", "a"]);
        let moved = w.claim(&format!("{resource}-moved"), on_node(w, "driverless")).await?;
        // Once it has no node, this class binds it at once.
        w.bound(&moved).await?;
        assert_eq!(waiting.read().await?["metadata"]["annotations"][SELECTED_NODE], w.own("odd"));

        proxy.judge(|_| Verdict::Pass);
        w.bound(&waiting).await?;
        provisioner.terminate().await?;
    }
    Ok(())
}
