//! What the charts give the snapshotter and the snapshot controller.

use outrigger_e2e::{
    helm::{self, example},
    process,
};

use crate::{
    charts::{SNAPSHOT_CONTROLLER, Workload, grants, pod_of},
    prelude::*,
};

scenarios! {
    differs: [
        a_wrong_snapshot_value_is_named_in_the_error,
        snapshots_add_only_their_own_containers_and_rules,
        the_chart_names_missing_crds_and_warns_of_a_second_controller @ Alone,
        a_node_takes_a_snapshot_with_the_per_node_layouts_flags_and_roles @ Alone @ Since(30),
    ],
}

fn with_snapshotter(more: Value) -> Result<Value> {
    Ok(merged(merged(example("minimal")?, json!({"outrigger": {"snapshotter": {"enabled": true}}})), more))
}

fn classes(specials: &[Value]) -> Value {
    let class = |special: &Value| merged(json!({"name": "a", "deletionPolicy": "Delete"}), special.clone());
    json!({"volumeSnapshotClasses": specials.iter().map(class).collect::<Value>()})
}

async fn a_wrong_snapshot_value_is_named_in_the_error(w: &mut World) -> Result<()> {
    let sidecars = |values| json!({"outrigger": values});
    let secret = json!({"parameters": {"csi.storage.k8s.io/snapshotter-secret-name": "s"}});
    for (wrong, cause) in [
        (merged(classes(&[json!({})]), sidecars(json!({"snapshotter": {"enabled": false}}))), "snapshotter.enabled"),
        (classes(&[json!({"deletionPolicy": null})]), "deletionPolicy"),
        (classes(&[json!({}), json!({})]), "twice"),
        (classes(&[json!({"default": true}), json!({"name": "b", "default": true})]), "not a and b"),
        (classes(&[secret]), "features.secrets=true"),
        (sidecars(json!({"snapshotter": {"port": 8080}})), "outrigger.snapshotter.port are both 8080"),
        (sidecars(json!({"snapshotter": {"nodeDeployment": true}, "features": {"groupSnapshots": true}})), "no node"),
        (sidecars(json!({"snapshotController": {"enabled": true}})), "enabled"),
    ] {
        let error = w.render(&with_snapshotter(wrong.clone())?).unwrap_err().to_string();
        assert!(error.contains(cause), "{wrong}: {error}");
    }
    Ok(())
}

async fn snapshots_add_only_their_own_containers_and_rules(w: &mut World) -> Result<()> {
    let plain = w.render(&example("minimal")?)?;
    assert!(!json!(plain).to_string().contains("snapshot.storage"));

    let objects = w.render(&with_snapshotter(classes(&[json!({"default": true})]))?)?;
    let added = &grants(&objects, "controller") - &grants(&plain, "controller");
    assert!(added.iter().all(|grant| grant.ends_with(".snapshot.storage.k8s.io")), "{added:?}");
    // Whoever takes snapshots can also restore them.
    assert!(added.contains("get volumesnapshots.snapshot.storage.k8s.io"));
    assert!(grants(&objects, SNAPSHOT_CONTROLLER).is_empty());
    assert_eq!(pod_of(&objects, "controller")["containers"][4]["command"], json!(["/csi-snapshotter"]));
    // The role has no rules for groups, so the snapshotter is told not to look for them.
    let gate = "--feature-gates=CSIVolumeGroupSnapshot=false";
    assert!(has(&pod_of(&objects, "controller")["containers"][4]["args"], gate));
    let class = objects.iter().find(|object| object["kind"] == "VolumeSnapshotClass").unwrap();
    let default = &class["metadata"]["annotations"]["snapshot.storage.kubernetes.io/is-default-class"];
    assert_eq!([&class["driver"], &class["deletionPolicy"], default], ["disk.example.com", "Delete", "true"]);

    let per_node = w.render(&example("per-node")?)?;
    let controller = pod_of(&per_node, SNAPSHOT_CONTROLLER)["containers"][0].take();
    assert!(has(&controller["args"], "--enable-distributed-snapshotting") && controller["volumeMounts"].is_null());
    assert!(grants(&per_node, SNAPSHOT_CONTROLLER).contains("list nodes."));
    Ok(())
}

async fn the_chart_names_missing_crds_and_warns_of_a_second_controller(w: &mut World) -> Result<()> {
    let install = |values: &Value| {
        let mut helm = w.helm("install", &helm::chart("outrigger-driver"), &with_snapshotter(values.clone())?)?;
        // Helm would remember which kinds are served.
        process::output(helm.arg("--dry-run=server").env("KUBECACHEDIR", process::scratch()?))
    };
    let controller = json!({"snapshotController": {"enabled": true}});
    assert!(install(&json!({}))?.contains("The snapshotter waits for the snapshot CRDs"));
    for values in [&controller, &classes(&[json!({})])] {
        let error = install(values).unwrap_err().to_string();
        assert!(error.contains("needs the snapshot CRDs"), "{error}");
    }

    w.api.define_snapshots().await?;
    let notes = wait::find("discovery to show the CRDs", async || Ok(install(&controller).ok())).await?;
    assert!(notes.contains("only one snapshot controller"), "{notes}");
    let groups = merged(controller, json!({"outrigger": {"features": {"groupSnapshots": true}}}));
    let error = install(&groups).unwrap_err().to_string();
    assert!(error.contains("needs the group snapshot CRDs"), "{error}");
    Ok(())
}

async fn a_node_takes_a_snapshot_with_the_per_node_layouts_flags_and_roles(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    enable(w, &[ControllerRpc::CreateDeleteSnapshot]);
    w.api.define_snapshots().await?;
    let [node, _] = w.node("here", &key, "local").await?;
    let affinity =
        json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": ["local"]}]}]});
    w.bound_claim("data", json!({"spec": {"nodeAffinity": {"required": affinity}}})).await?;
    let values = merged(example("per-node")?, classes(&[json!({"default": true})]));
    let _snapshotter = Workload::install(w, values.clone(), "node").await?.start(w, "csi-snapshotter").await?;
    let _controller = Workload::install(w, values, SNAPSHOT_CONTROLLER).await?.start(w, SNAPSHOT_CONTROLLER).await?;

    let snapshot = w.snapshot("backup", "data", json!({"spec": {"volumeSnapshotClassName": null}})).await?;
    snapshot.until_field("/status/readyToUse", true).await?;
    let content = w.content_of(&snapshot).await?.read().await?;
    assert_eq!(content["metadata"]["labels"]["snapshot.storage.kubernetes.io/managed-by"], node.name);
    snapshot.delete_and_wait().await?;
    assert!(w.driver.storage().snapshots.is_empty());
    Ok(())
}
