//! The resizer's timeouts, feature gates and per-node mode, and the requests that it cannot serve.

use http::Method;

use crate::prelude::*;

scenarios! {
    same: [],
    differs: [
        expansion_and_modification_have_their_own_timeouts @ Since(34),
        an_explicit_timeout_overrides_the_resizers_other_timeouts @ Since(34),
        the_pre_resize_capacity_is_noted_by_default_and_outlives_its_claim,
        a_volume_is_modified_where_attributes_classes_are_beta @ Kubernetes("1.33.4")
            @ Flags("--feature-gates=VolumeAttributesClass=true --runtime-config=storage.k8s.io/v1beta1=true"),
        a_claim_is_warned_once_that_the_driver_cannot_modify_volumes @ Since(34),
        a_claim_is_warned_once_that_the_attributes_class_gate_is_off @ Since(34),
        a_claim_is_warned_once_that_the_driver_cannot_expand_volumes,
        each_nodes_resizer_leads_and_expands_only_its_own_volumes,
        a_per_node_resizer_leaves_a_claim_that_only_its_cache_shows_on_its_node,
        a_per_node_resizer_without_a_node_name_says_so,
    ],
}

const CAPACITY: &str = "/status/capacity/storage";
const PRE_RESIZE_CAPACITY: &str = "/metadata/annotations/volume.alpha.kubernetes.io~1pre-resize-capacity";

fn naming(class: &str) -> Value {
    json!({"spec": {"volumeAttributesClassName": class}})
}

/// Has a claim ask for a size and a class, while the driver answers neither call.
async fn with_both_calls_held(w: &World, flags: &str) -> Result<(Sidecar, Object)> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    w.driver.script::<Expand>(|_| Act::Hold);
    w.driver.script::<Modify>(|_| Act::Hold);
    let resizer = w.start(Resizer, &format!("{NO_RETRIES} {flags}")).await?;
    w.class(json!({})).await?;
    let class = w.attributes_class("fast", json!({"speed": "fast"})).await?;
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    claim.patch(merged(sized("2Gi"), naming(&class.name))).await?;
    Ok((resizer, claim))
}

async fn expansion_and_modification_have_their_own_timeouts(w: &mut World) -> Result<()> {
    let (_resizer, claim) = with_both_calls_held(w, "--resize-timeout=10m --modify-timeout=1s").await?;
    claim.event("VolumeModifyFailed", "DeadlineExceeded").await?;
    w.driver.call::<Expand>(1).await?;
    w.driver.release();
    claim.until_field(CAPACITY, "2Gi").await?;
    assert_eq!((w.driver.count::<Expand>(), claim.events("VolumeResizeFailed").await?.len()), (1, 0));
    Ok(())
}

async fn an_explicit_timeout_overrides_the_resizers_other_timeouts(w: &mut World) -> Result<()> {
    let (_resizer, claim) = with_both_calls_held(w, "--timeout=2s --resize-timeout=10m --modify-timeout=10m").await?;
    claim.event("VolumeResizeFailed", "DeadlineExceeded").await?;
    claim.event("VolumeModifyFailed", "DeadlineExceeded").await.map(drop)
}

async fn the_pre_resize_capacity_is_noted_by_default_and_outlives_its_claim(w: &mut World) -> Result<()> {
    w.driver.storage().expands_on_node = true;
    let _resizer = w.start(Resizer, NO_RETRIES).await?;
    w.class(json!({})).await?;
    let (claim, volume) = w.bound_claim("data", reclaim("Retain")).await?;
    claim.patch(sized("2Gi")).await?;
    claim.event("FileSystemResizeRequired", "").await?;
    claim.purge().await?;
    volume.until_field("/status/phase", "Released").await?;

    // The controller manager gives the next claim the noted size. It requests no more, so the resizer does not cache it.
    volume.patch(json!({"spec": {"claimRef": null}})).await?;
    let successor = w.claim("successor", json!({"spec": {"volumeName": volume.name}})).await?;
    w.bound(&successor).await?;
    assert_eq!(successor.read().await?.pointer(CAPACITY).unwrap(), "1Gi");
    assert_eq!(volume.read().await?.pointer(PRE_RESIZE_CAPACITY).unwrap(), "1Gi");
    successor.patch_status(json!({"capacity": {"storage": "2Gi"}})).await?;
    volume.until_field(PRE_RESIZE_CAPACITY, Value::Null).await.map(drop)
}

async fn a_volume_is_modified_where_attributes_classes_are_beta(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    let _resizer = w.start(Resizer, NO_RETRIES).await?;
    let name = w.own("fast");
    let class = json!({"metadata": {"name": name}, "driverName": w.driver_name(), "parameters": {"speed": "fast"}});
    w.api.call(Method::POST, "/apis/storage.k8s.io/v1beta1/volumeattributesclasses", Some(&class)).await?;
    w.class(json!({})).await?;
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    claim.patch(naming(&name)).await?;
    claim.until_field("/status/currentVolumeAttributesClassName", name).await?;
    assert_eq!(w.driver.call::<Modify>(1).await?.mutable_parameters["speed"], "fast");
    Ok(())
}

/// Checks that `request` gets one warning that names `cause`, also after another change, and no status or call.
async fn check_warned_once(w: &World, request: Value, reason: &str, cause: &str) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    let status = claim.patch(request.clone()).await?["status"].take();
    claim.event(reason, cause).await?;
    claim.patch(on_node(w, "any")).await?;
    // Warnings are written in order, so a repeat for the first claim would come before that of a later one.
    let (marker, _) = w.bound_claim("marker", json!({})).await?;
    marker.patch(request).await?;
    marker.event(reason, cause).await?;
    let events = claim.events(reason).await?;
    assert_eq!((events.len(), &events[0]["count"], &events[0]["type"]), (1, &json!(1), &json!("Warning")));
    assert_eq!(
        (&claim.read().await?["status"], w.driver.count::<Expand>(), w.driver.count::<Modify>()),
        (&status, 0, 0)
    );
    Ok(())
}

async fn a_claim_is_warned_once_that_the_driver_cannot_modify_volumes(w: &mut World) -> Result<()> {
    let _resizer = w.start(Resizer, QUICK_RETRIES).await?;
    check_warned_once(w, naming("fast"), "VolumeModifyFailed", "MODIFY_VOLUME").await
}

async fn a_claim_is_warned_once_that_the_attributes_class_gate_is_off(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    let _resizer = w.start(Resizer, "--feature-gates=VolumeAttributesClass=false").await?;
    check_warned_once(w, naming("fast"), "VolumeModifyFailed", "feature gate").await
}

async fn a_claim_is_warned_once_that_the_driver_cannot_expand_volumes(w: &mut World) -> Result<()> {
    w.driver.storage().controller = [ControllerRpc::ModifyVolume].into();
    w.driver.storage().node.clear();
    let _resizer = w.start(Resizer, QUICK_RETRIES).await?;
    check_warned_once(w, sized("2Gi"), "VolumeResizeFailed", "EXPAND_VOLUME").await
}

/// Starts the resizer of a node whose name is its value of the topology `key`, and waits until it leads.
async fn start_on_node(w: &World, key: &str, node: &str) -> Result<Sidecar> {
    w.driver.storage().node_topology = [(key.into(), node.into())].into();
    let launch = w.launch(Resizer).await?.flags("--node-deployment --leader-election").env("NODE_NAME", &w.own(node));
    let resizer = launch.start().await?;
    let lease = format!("external-resizer-{}-{}", w.driver_name().replace('.', "-"), w.own(node));
    w.api.object("Lease", &lease).until("a holder", |lease| lease["spec"]["holderIdentity"].is_string()).await?;
    Ok(resizer)
}

async fn each_nodes_resizer_leads_and_expands_only_its_own_volumes(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.class(json!({})).await?;
    let with_affinity = async |name: &str, node: &str| {
        let term = json!({"matchExpressions": [{"key": key, "operator": "In", "values": [node]}]});
        let affinity = json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}});
        let (claim, _) = w.bound_claim(name, affinity).await?;
        claim.patch(sized("2Gi")).await.map(|_| claim)
    };
    let without_affinity = async |name: &str, selected: Value| {
        let (claim, _) = w.bound_claim(name, json!({})).await?;
        claim.patch(merged(sized("2Gi"), selected)).await.map(|_| claim)
    };
    let first = start_on_node(w, &key, "one").await?;
    let of_second = [with_affinity("a", "two").await?, without_affinity("b", on_node(w, "two")).await?];
    let of_nobody = without_affinity("c", json!({})).await?;
    for claim in [with_affinity("d", "one").await?, without_affinity("e", on_node(w, "one")).await?] {
        claim.until_field(CAPACITY, "2Gi").await?;
    }
    of_nobody.event("VolumeResizeFailed", "no node affinity").await?;
    first.until_idle(&resizer_queue(w)).await?;
    assert_eq!(w.driver.count::<Expand>(), 2);

    let _second = start_on_node(w, &key, "two").await?;
    for claim in of_second {
        claim.until_field(CAPACITY, "2Gi").await?;
    }
    assert_eq!(w.driver.count::<Expand>(), 4);
    Ok(())
}

async fn a_per_node_resizer_leaves_a_claim_that_only_its_cache_shows_on_its_node(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, volume) = w.bound_claim("data", json!({})).await?;
    claim.patch(merged(sized("2Gi"), on_node(w, "one"))).await?;
    let proxy = w.proxy(Resizer).await?;
    proxy.freeze_cache(&w.api, "persistentvolumeclaims").await?;
    claim.patch(on_node(w, "two")).await?;

    let launch = w.launch(Resizer).await?.path("--kubeconfig", &proxy.kubeconfig).flags("--node-deployment");
    let resizer = launch.env("NODE_NAME", &w.own("one")).start().await?;
    proxy.until_seen(&["GET ", &format!("persistentvolumes/{}", volume.name)], 1).await?;
    resizer.until_idle(&resizer_queue(w)).await?;
    assert_eq!((w.driver.count::<Expand>(), conditions(&claim.read().await?).len()), (0, 0));
    Ok(())
}

async fn a_per_node_resizer_without_a_node_name_says_so(w: &mut World) -> Result<()> {
    let resizer = w.launch(Resizer).await?.flags("--node-deployment").env("NODE_NAME", "").spawn()?;
    assert_eq!(resizer.exit_code().await?, Some(1));
    assert!(resizer.log().contains("NODE_NAME"));
    Ok(())
}
