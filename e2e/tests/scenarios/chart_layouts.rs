//! What a vendor changes to fit the charts to its driver and to its users' clusters.

use std::{collections::BTreeSet, fs};

use outrigger_e2e::{
    helm::{self, example},
    process,
};

use crate::{
    charts::{pod_of, try_out},
    prelude::*,
};

scenarios! {
    differs: [
        one_pod_can_hold_the_controllers_and_the_node_sidecars,
        both_pods_can_use_the_hosts_network,
        replicas_are_spread_and_have_a_disruption_budget,
        names_and_labels_can_be_overridden,
        a_global_registry_replaces_that_of_every_image,
        only_a_rule_for_the_secret_satisfies_the_secret_check,
    ],
}

fn containers(pod: &Value) -> &[Value] {
    pod["containers"].as_array().unwrap()
}

fn ports(pod: &Value) -> Vec<u64> {
    containers(pod).iter().filter_map(|it| it["ports"][0]["containerPort"].as_u64()).collect()
}

async fn one_pod_can_hold_the_controllers_and_the_node_sidecars(w: &mut World) -> Result<()> {
    let chart = w.folder.join("vendor");
    fs::create_dir_all(chart.join("templates"))?;
    let library = json!({"name": "outrigger", "version": "*", "repository": format!("file://{}", helm::chart("outrigger").display())});
    let description = json!({"apiVersion": "v2", "name": "vendor", "version": "1.0.0", "dependencies": [library]});
    fs::write(chart.join("Chart.yaml"), description.to_string())?;
    let pod = r#"
apiVersion: v1
kind: Pod
metadata: {name: all}
spec:
  containers: {{- include "outrigger.singlePodContainers" . | nindent 4 }}
  volumes: {{- include "outrigger.nodeVolumes" . | nindent 4 }}
"#;
    fs::write(chart.join("templates/pod.yaml"), pod)?;
    process::output(w.tool("helm")?.args(["dependency", "update"]).arg(&chart))?;
    let values = json!({"outrigger": {"driverName": "disk.test", "securityContext": {"runAsUser": 1000}}});
    let objects = helm::documents(&process::output(&mut w.helm("template", &chart, &values)?)?)?;
    let pod = &objects[0]["spec"];
    let names: Vec<_> = containers(pod).iter().map(|it| text(&it["name"])).collect();
    assert_eq!(names, ["csi-node-driver-registrar", "livenessprobe", "csi-provisioner", "csi-attacher", "csi-resizer"]);
    // The socket is in the kubelet's folder, which only root may enter.
    assert!(containers(pod).iter().all(|it| it["securityContext"]["runAsUser"].is_null()));
    let workload = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "all"}, "spec": {
        "selector": {"matchLabels": {"app": "all"}}, "template": {"metadata": {"labels": {"app": "all"}}, "spec": pod},
    }});
    try_out(w, &[workload])
}

async fn both_pods_can_use_the_hosts_network(w: &mut World) -> Result<()> {
    let on_host = json!({"pod": {"hostNetwork": true}});
    let values = merged(example("minimal")?, json!({"controller": on_host, "node": on_host}));
    let objects = w.render(&values)?;
    try_out(w, &objects)?;
    let pods = ["controller", "node"].map(|component| pod_of(&objects, component));
    let all: Vec<_> = pods.iter().flat_map(ports).collect();
    assert_eq!((all.len(), BTreeSet::from_iter(&all).len()), (6, 6));
    for pod in &pods {
        let probe = containers(pod).iter().find(|it| it["name"] == "livenessprobe").unwrap();
        let port = &containers(pod)[0]["livenessProbe"]["httpGet"]["port"];
        assert!(has(&probe["args"], &format!("--http-endpoint=:{port}")), "{pod}");
    }
    let clash = w.render(&merged(values, json!({"outrigger": {"registrar": {"port": 8081}}}))).unwrap_err();
    assert!(clash.to_string().contains("outrigger.registrar.port are both 8081, but they share the host's network"));
    Ok(())
}

async fn replicas_are_spread_and_have_a_disruption_budget(w: &mut World) -> Result<()> {
    let budget = |objects: &[Value]| objects.iter().find(|it| it["kind"] == "PodDisruptionBudget").cloned();
    let objects = w.render(&example("minimal")?)?;
    let selector = &objects.iter().find(|it| it["kind"] == "Deployment").unwrap()["spec"]["selector"];
    assert_eq!(&budget(&objects).unwrap()["spec"]["selector"], selector);
    assert_eq!(&pod_of(&objects, "controller")["topologySpreadConstraints"][0]["labelSelector"], selector);
    for controller in [json!({"replicas": 1}), json!({"podDisruptionBudget": {"enabled": false}})] {
        assert_eq!(budget(&w.render(&merged(example("minimal")?, json!({"controller": controller})))?), None);
    }
    Ok(())
}

async fn names_and_labels_can_be_overridden(w: &mut World) -> Result<()> {
    let labels = json!({"team": "storage", "app.kubernetes.io/instance": "ignored"});
    let overrides = json!({"nameOverride": "short", "fullnameOverride": "whole", "commonLabels": labels});
    let objects = w.render(&merged(example("everything")?, overrides))?;
    for object in &objects {
        let (kind, metadata) = (text(&object["kind"]), &object["metadata"]);
        let has_own_name = kind == "CSIDriver" || kind.ends_with("Class");
        assert!(has_own_name || text(&metadata["name"]).contains("whole-"), "{metadata}");
        let labels =
            ["team", "app.kubernetes.io/name", "app.kubernetes.io/instance"].map(|key| &metadata["labels"][key]);
        assert_eq!(labels, ["storage", "short", helm::RELEASE], "{kind}");
        let pod = &object["spec"]["template"];
        assert!(pod.is_null() || pod["metadata"]["labels"]["team"] == "storage", "{kind}");
    }
    Ok(())
}

async fn a_global_registry_replaces_that_of_every_image(w: &mut World) -> Result<()> {
    let added = json!([{"name": "a", "image": "busybox:1"}, {"name": "b", "image": "vendor.test:5000/tools/b:2"}]);
    let values = json!({
        "global": {"imageRegistry": "mirror.test/proxy"},
        "driver": {"image": "vendor/disk:1"},
        "outrigger": {"image": {"tag": "3"}},
        "node": {"pod": {"containers": added}},
        "preflight": {"enabled": true},
    });
    let objects = w.render(&merged(example("minimal")?, values))?;
    let pods = ["controller", "node", "preflight"].map(|component| pod_of(&objects, component));
    let images: BTreeSet<_> = pods.iter().flat_map(containers).map(|it| text(&it["image"]).to_owned()).collect();
    let expected = ["busybox:1", "outrigger:3", "tools/b:2", "vendor/disk:1"];
    assert_eq!(images, expected.map(|image| format!("mirror.test/proxy/{image}")).into());
    Ok(())
}

async fn only_a_rule_for_the_secret_satisfies_the_secret_check(w: &mut World) -> Result<()> {
    let rule = |resource, verb, names: &[&str]| {
        let rule = json!({"apiGroups": [""], "resources": [resource], "verbs": [verb], "resourceNames": names});
        json!({"controller": {"clusterRules": [rule]}})
    };
    let class = json!({"name": "a", "parameters": {"csi.storage.k8s.io/provisioner-secret-name": "login"}});
    for (more, is_accepted) in [
        (rule("nodes", "get", &[]), false),
        (rule("secrets", "list", &[]), false),
        (rule("secrets", "get", &["other"]), false),
        (rule("secrets", "get", &["login"]), true),
        (rule("*", "*", &[]), true),
        (json!({"secretsGrantedElsewhere": true}), true),
    ] {
        let values = merged(merged(example("minimal")?, json!({"storageClasses": [class]})), more.clone());
        let refusal = w.render(&values).err().map(|error| error.to_string().contains("names a Secret"));
        assert_eq!(refusal, (!is_accepted).then_some(true), "{more}");
    }
    Ok(())
}
