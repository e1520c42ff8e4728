//! CSIStorageCapacity objects.

use outrigger_e2e::proxy::Proxy;
use outrigger_proto::csi::GetCapacityRequest;

use crate::{
    fixtures::{is_list, undecodable},
    prelude::*,
    topology::nodes_without_topology,
};

scenarios! {
    same: [each_class_has_one_capacity_object_in_each_segment, a_node_publishes_its_own_segment],
    differs: [
        existing_capacity_objects_are_adopted_and_get_their_owner,
        a_new_nodes_capacity_is_published_before_two_thousand_others_are_refreshed @ Heavy,
        a_node_without_topology_or_capacity_holds_up_no_other_segment,
        an_object_is_kept_while_its_node_or_class_does_not_decode,
        an_object_is_kept_when_a_stale_cache_lacks_its_node,
        a_duplicate_is_kept_when_only_a_stale_cache_has_the_other_object,
        an_obsolete_object_is_kept_when_only_a_stale_cache_shows_it_as_ours,
    ],
}

const KIND: &str = "CSIStorageCapacity";
const LATE: &str = "WaitForFirstConsumer";
const FLAGS: &str = "--enable-capacity --capacity-ownerref-level=-1 --kube-api-capacity-qps=1000";

async fn start(w: &World, flags: &str) -> Result<Sidecar> {
    let launch = w.launch(Provisioner).await?.flags(FLAGS);
    launch.flags(flags).env("NAMESPACE", &w.name).env("POD_NAME", "pod").env("NODE_NAME", "n1").start().await
}

/// Waits until the objects are exactly these, each as `class zone capacity`.
async fn until_published(w: &World, expected: &[&str]) -> Result<Vec<Value>> {
    let describe = |object: &Value| {
        let zone = object["nodeTopology"]["matchLabels"]
            .as_object()
            .and_then(|labels| labels.values().next())
            .map_or("-", text);
        format!(
            "{} {zone} {}",
            text(&object["storageClassName"]).trim_start_matches(&w.own("")),
            text(&object["capacity"])
        )
    };
    let matches = |all: &[Value]| {
        all.len() == expected.len()
            && expected.iter().all(|wanted| all.iter().any(|object| describe(object) == *wanted))
    };
    w.api.until_listed(KIND, &format!("{expected:?}"), matches).await
}

async fn each_class_has_one_capacity_object_in_each_segment(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    let [_, first] = w.node("n1", &key, "a").await?;
    w.node("n2", &key, "b").await?;
    w.node("n3", &key, "b").await?;
    let class = w.class(json!({"volumeBindingMode": LATE, "parameters": {"csi.storage.k8s.io/fstype": "xfs"}})).await?;
    w.named_class("immediate", json!({})).await?;
    let provisioner = start(w, "--capacity-poll-interval=1h").await?;
    let objects = until_published(w, &["class a 1Ti", "class b 1Ti"]).await?;
    let labels = json!({"csi.storage.k8s.io/drivername": w.driver_name(), "csi.storage.k8s.io/managed-by": "external-provisioner"});
    let meta = &objects[0]["metadata"];
    assert_eq!(
        [&meta["labels"], &meta["generateName"], &meta["ownerReferences"]],
        [&labels, &json!("csisc-"), &Value::Null]
    );
    assert_eq!(
        shown(&w.driver.call::<GetCapacityRequest>(1).await?)["parameters"],
        json!({"csi.storage.k8s.io/fstype": "xfs"})
    );
    for (gauge, value) in [("desired_goal", 2), ("desired_current", 2), ("obsolete", 0)] {
        provisioner.until_metric(&format!("csistoragecapacities_{gauge}"), &[], value).await?;
    }

    // A refresh that is still running would see the new capacity in both segments.
    for queue in ["csitopology", "csistoragecapacity"] {
        provisioner.until_idle(queue).await?;
    }
    w.driver.storage().free_bytes = 0;
    w.bound(&w.claim("data", on_node(w, "n2")).await?).await?;
    let objects = until_published(w, &["class a 1Ti", "class b 0"]).await?;
    for object in &objects {
        w.api.object(KIND, text(&object["metadata"]["name"])).delete().await?;
    }
    until_published(w, &["class a 0", "class b 0"]).await?;
    first.delete().await?;
    w.node("n4", &key, "c").await?;
    until_published(w, &["class b 0", "class c 0"]).await?;
    class.delete().await?;
    until_published(w, &[]).await.map(drop)
}

async fn existing_capacity_objects_are_adopted_and_get_their_owner(w: &mut World) -> Result<()> {
    w.api.create("Node", &w.own("n1"), json!({})).await?;
    w.csi_node("n1", &[]).await?;
    let class = w.class(json!({})).await?;
    let owned_by = |kind, uid: &str| json!([{"apiVersion": "apps/v1", "kind": kind, "name": "driver", "uid": uid, "controller": true}]);
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": {"containers": [{"name": "c", "image": "i"}]}});
    let set = json!({"metadata": {"ownerReferences": owned_by("Deployment", "top")}, "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template}});
    let set = w.api.create("ReplicaSet", "driver", set).await?;
    w.pod(
        "pod",
        json!({"emptyDir": {}}),
        &[],
        json!({"metadata": {"ownerReferences": owned_by("ReplicaSet", &set.uid().await?)}}),
    )
    .await?;
    for (name, class) in [("old", &*class.name), ("twin", &class.name), ("stray", "absent")] {
        existing(w, name, class).await?;
    }
    w.driver.script::<GetCapacityRequest>(|_| {
        Act::<GetCapacityRequest>::Alter(|reply| reply.maximum_volume_size = Some(GIB))
    });

    let provisioner =
        start(w, "--capacity-for-immediate-binding --capacity-ownerref-level=2 --capacity-poll-interval=200ms").await?;
    let object = until_published(w, &["class - 1Ti"]).await?.remove(0);
    assert!(["old", "twin"].contains(&text(&object["metadata"]["name"])));
    assert_eq!(
        (&object["metadata"]["ownerReferences"], &object["maximumVolumeSize"]),
        (&owned_by("Deployment", "top"), &json!("1Gi"))
    );
    w.driver.storage().free_bytes = GIB;
    until_published(w, &["class - 1Gi"]).await?;
    provisioner.kill();

    let launch = w.launch(Provisioner).await?.flags("--enable-capacity --capacity-ownerref-level=1");
    w.pod("loose", json!({"emptyDir": {}}), &[], json!({})).await?;
    assert_eq!(launch.env("NAMESPACE", &w.name).env("POD_NAME", "loose").spawn()?.exit_code().await?, Some(255));
    Ok(())
}

async fn a_node_publishes_its_own_segment(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.driver.storage().node_topology = [(key, "here".into())].into();
    w.class(json!({"volumeBindingMode": LATE})).await?;
    let _provisioner = start(w, "--node-deployment").await?;
    let objects = until_published(w, &["class here 1Ti"]).await?;
    assert_eq!(objects[0]["metadata"]["labels"]["csi.storage.k8s.io/managed-by"], "external-provisioner-n1");
    Ok(())
}

async fn a_new_nodes_capacity_is_published_before_two_thousand_others_are_refreshed(w: &mut World) -> Result<()> {
    const NODES: u32 = 2000;
    let key = w.enable_topology();
    many(NODES as usize, async |number| w.node(&format!("n{number}"), &key, &format!("z{number}")).await).await?;
    for class in ["class", "second"] {
        w.named_class(class, json!({"volumeBindingMode": LATE})).await?;
    }
    let provisioner = start(w, "--capacity-threads=16 --capacity-poll-interval=1h").await?;
    provisioner.until_metric("csistoragecapacities_desired_current", &[], 2 * NODES).await?;
    provisioner.kill();

    // At this pace, refreshing the old objects takes many times the scenario's deadline.
    w.driver.script::<GetCapacityRequest>(|_| Act::Delay(Duration::from_millis(250)));
    let provisioner = start(w, "").await?;
    w.driver.call::<GetCapacityRequest>(w.driver.count::<GetCapacityRequest>() + 2).await?;
    w.node("new", &key, "new").await?;
    provisioner.until_metric("csistoragecapacities_desired_current", &[], 2 * NODES + 2).await?;

    // A request that names every node fits in the journal, and is repeated unchanged after a crash.
    w.driver.script::<Create>(|_| Act::LoseReply);
    let claim = w.claim("data", on_node(w, "new")).await?;
    let first = w.driver.call::<Create>(1).await?;
    provisioner.kill();
    w.api.object("Node", &w.own("n7")).delete().await?;
    w.driver.release();
    let _provisioner = w.start(Provisioner, "").await?;
    w.bound(&claim).await?;
    assert!(
        first.accessibility_requirements.as_ref().unwrap().requisite.len() == 2001
            && w.driver.call::<Create>(2).await? == first
    );
    Ok(())
}

async fn a_node_without_topology_or_capacity_holds_up_no_other_segment(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    nodes_without_topology(w, &key).await?;
    for (node, zone) in [("n1", "a"), ("n2", "failing"), ("n3", "negative"), ("n4", "z")] {
        w.node(node, &key, zone).await?;
    }
    w.class(json!({"volumeBindingMode": LATE})).await?;
    let zone_key = key.clone();
    w.driver.script(move |request: &GetCapacityRequest| {
        match request.accessible_topology.as_ref().unwrap().segments.get(&zone_key).map(String::as_str) {
            Some("failing") => Act::fail(Code::Internal),
            Some("negative") => Act::<GetCapacityRequest>::Alter(|reply| reply.available_capacity = -1),
            _ => Act::Serve,
        }
    });
    let _provisioner = start(w, NO_RETRIES).await?;
    until_published(w, &["class - 1Ti", "class a 1Ti", "class negative 0", "class z 1Ti"]).await?;

    w.api.object("CSINode", &w.own("keyless")).patch(json!({"spec": {"drivers": []}})).await?;
    w.api.object("Node", &w.own("unlabelled")).patch(json!({"metadata": {"labels": {&key: "b"}}})).await?;
    w.api.object("Node", &w.own("n4")).patch(json!({"metadata": {"labels": {&key: null}}})).await?;
    until_published(w, &["class a 1Ti", "class b 1Ti", "class negative 0"]).await.map(drop)
}

async fn start_through(w: &World, proxy: &Proxy) -> Result<Sidecar> {
    let launch = w.launch(Provisioner).await?.path("--kubeconfig", &proxy.kubeconfig).flags(FLAGS).flags(NO_RETRIES);
    launch.env("NAMESPACE", &w.name).start().await
}

async fn uids(w: &World) -> Result<Vec<Value>> {
    Ok(w.api.list(KIND).await?.into_iter().map(|mut object| object["metadata"]["uid"].take()).collect())
}

async fn an_object_is_kept_while_its_node_or_class_does_not_decode(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.node("odd", &key, "a").await?;
    let class = w.class(json!({"volumeBindingMode": LATE})).await?;
    let provisioner = start(w, "").await?;
    until_published(w, &["class a 1Ti"]).await?;
    provisioner.terminate().await?;
    let before = uids(w).await?;

    for (resource, name) in [("nodes", w.own("odd")), ("csinodes", w.own("odd")), ("storageclasses", class.name)] {
        let proxy = w.proxy(Provisioner).await?;
        proxy.judge(undecodable(resource, name));
        let provisioner = start_through(w, &proxy).await?;
        provisioner.until_logged("Keeping the CSIStorageCapacity").await?;

        // Other classes and nodes come and go meanwhile.
        let other = w.named_class("other", json!({"volumeBindingMode": LATE})).await?;
        let node = w.node("other", &key, "b").await?;
        let has_other = |all: &[Value]| all.iter().any(|object| object["storageClassName"] == other.name);
        w.api.until_listed(KIND, "the other class's object", has_other).await?;
        other.delete().await?;
        w.api.until_listed(KIND, "the other class's objects to go", |all| !has_other(all)).await?;
        for object in node {
            object.delete().await?;
        }
        provisioner.terminate().await?;
        assert!(uids(w).await?.contains(&before[0]), "{resource}");
    }
    let _provisioner = start(w, "").await?;
    until_published(w, &["class a 1Ti"]).await?;
    assert_eq!(uids(w).await?, before);
    Ok(())
}

async fn an_object_is_kept_when_a_stale_cache_lacks_its_node(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.class(json!({"volumeBindingMode": LATE})).await?;
    let proxy = w.proxy(Provisioner).await?;
    proxy.freeze_cache(&w.api, "nodes").await?;
    w.node("n1", &key, "a").await?;
    let provisioner = start(w, "").await?;
    until_published(w, &["class a 1Ti"]).await?;
    provisioner.terminate().await?;
    let before = uids(w).await?;

    w.driver.storage().free_bytes = GIB;
    let provisioner = start_through(w, &proxy).await?;
    until_published(w, &["class a 1Gi"]).await?;
    provisioner.until_idle("csitopology").await?;
    assert_eq!((uids(w).await?, requests(w, "delete", "csistoragecapacities")), (before, 0));
    Ok(())
}

/// An object with this provisioner's labels, for the empty segment.
async fn existing(w: &World, name: &str, class: &str) -> Result<Object> {
    let labels = json!({"csi.storage.k8s.io/drivername": w.driver_name(), "csi.storage.k8s.io/managed-by": "external-provisioner"});
    let object =
        json!({"metadata": {"labels": labels}, "storageClassName": class, "nodeTopology": {}, "capacity": "1"});
    w.api.create(KIND, name, object).await
}

/// Starts a provisioner whose list of the objects comes before `change`, and whose watch does not show it.
async fn start_before(w: &World, change: impl Future<Output = Result<()>>) -> Result<(Sidecar, Proxy)> {
    let proxy = w.proxy(Provisioner).await?;
    proxy.hold_watches(Some("csistoragecapacities"));
    let mut hold = Some(Verdict::HoldAnswer);
    proxy.judge(move |line| hold.take_if(|_| is_list(line, "csistoragecapacities")).unwrap_or(Verdict::Pass));
    let change_unseen = async {
        proxy.until_holding(1).await?;
        wait::until("the list", || requests(w, "list", "csistoragecapacities") > 0).await?;
        change.await.map(|()| proxy.release())
    };
    let (provisioner, ()) = tokio::try_join!(start_through(w, &proxy), change_unseen)?;
    Ok((provisioner, proxy))
}

async fn a_duplicate_is_kept_when_only_a_stale_cache_has_the_other_object(w: &mut World) -> Result<()> {
    w.api.create("Node", &w.own("n1"), json!({})).await?;
    w.csi_node("n1", &[]).await?;
    let class = w.class(json!({"volumeBindingMode": LATE})).await?;
    let (first, second) = (existing(w, "a", &class.name).await?, existing(w, "b", &class.name).await?);
    let (provisioner, _proxy) = start_before(w, first.delete()).await?;
    provisioner.until_metric("csistoragecapacities_obsolete", &[], 0).await?;
    assert!(second.get().await?.is_some());
    Ok(())
}

async fn an_obsolete_object_is_kept_when_only_a_stale_cache_shows_it_as_ours(w: &mut World) -> Result<()> {
    let object = existing(w, "a", "absent").await?;
    let relabel = json!({"metadata": {"labels": {"csi.storage.k8s.io/managed-by": "another"}}});
    let (provisioner, _proxy) = start_before(w, async { object.patch(relabel).await.map(drop) }).await?;
    wait::until("the delete", || requests(w, "delete", "csistoragecapacities") > 0).await?;
    provisioner.until_idle("csitopology").await?;
    assert!(object.get().await?.is_some());
    Ok(())
}
