//! What the charts render.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::ensure;
use outrigger_e2e::{
    helm::{self, RELEASE, example},
    process,
};

use crate::prelude::*;

scenarios! {
    differs: [
        the_api_server_accepts_what_each_example_renders @ Since(30),
        a_wrong_chart_value_is_named_in_the_error,
        the_rbac_rules_follow_the_enabled_features,
        the_chart_grants_what_the_controllers_declare_and_no_more,
        values_override_the_charts_own_and_add_to_its_lists,
        a_vendors_chart_bundles_the_library,
        another_chart_can_hold_two_drivers,
        each_account_gets_the_rules_of_the_sidecars_in_its_pod,
        a_node_provisions_and_expands_with_the_per_node_layouts_flags_and_roles @ Since(30),
        the_per_node_journal_policy_admits_only_provisioners @ Since(30),
        the_controllers_take_every_flag_that_the_chart_can_give,
    ],
}

const NODE_NAME: &str = "here";
const POD_NAME: &str = "driver";
pub const SNAPSHOT_CONTROLLER: &str = "snapshot-controller";

fn belongs_to(object: &Value, component: &str) -> bool {
    let name = text(&object["metadata"]["name"]);
    name.ends_with(component) && name.ends_with(SNAPSHOT_CONTROLLER) == (component == SNAPSHOT_CONTROLLER)
}

/// The permissions that the roles of `component` among `objects` grant, each as `verb resource.group`.
pub fn grants(objects: &[Value], component: &str) -> BTreeSet<String> {
    let words = |list: &Value| list.as_array().unwrap().iter().map(|word| text(word).to_owned()).collect::<Vec<_>>();
    let roles = objects.iter().filter(|it| belongs_to(it, component));
    let mut grants = BTreeSet::new();
    for rule in roles.filter_map(|role| role["rules"].as_array()).flatten() {
        for resource in words(&rule["resources"]) {
            grants.extend(
                words(&rule["verbs"]).iter().map(|verb| format!("{verb} {resource}.{}", text(&rule["apiGroups"][0]))),
            );
        }
    }
    grants
}

/// Runs after every scenario: with all features on, the chart must grant whatever a controller has asked for.
pub fn check_rules_cover(w: &World) -> Result<()> {
    /// Those of the driver's pods, and those of the snapshot controller.
    static GRANTS: OnceLock<[BTreeSet<String>; 2]> = OnceLock::new();
    if GRANTS.get().is_none() {
        let mut values = example("everything")?;
        values["controller"]["clusterRules"] = json!([]);
        let (central, per_node) = (w.render(&values)?, w.render(&example("per-node")?)?);
        let _ = GRANTS.set([
            &grants(&central, "controller") | &grants(&per_node, "node"),
            &grants(&central, SNAPSHOT_CONTROLLER) | &grants(&per_node, SNAPSHOT_CONTROLLER),
        ]);
    }
    for request in w.plane.audit(&w.name)? {
        let [resource, part, group] =
            ["resource", "subresource", "apiGroup"].map(|key| text(&request["objectRef"][key]));
        let is_for_all = ["", "selfsubjectaccessreviews"].contains(&resource);
        let wanted = format!("{} {}.{group}", text(&request["verb"]), [resource, part].join("/").trim_end_matches('/'));
        // The chart allows the patch for which this stands in.
        let is_fallback = wanted.starts_with("update volumesnapshot") && part == "status";
        let is_exempt = is_for_all
            || is_fallback
            || text(&request["userAgent"]).starts_with("csi-preflight")
            || text(&request["userAgent"]).starts_with("kubectl-outrigger")
            || !text(&request["userAgent"]).contains("outrigger");
        let granted = &GRANTS.get().unwrap()[usize::from(text(&request["userAgent"]).starts_with(SNAPSHOT_CONTROLLER))];
        ensure!(is_exempt || granted.contains(&wanted), "the chart does not grant {wanted}");
    }
    Ok(())
}

/// Has the API server validate `objects` strictly, and store none.
pub fn try_out(w: &World, objects: &[Value]) -> Result<()> {
    fs::write(
        w.folder.join("objects.json"),
        json!({"apiVersion": "v1", "kind": "List", "items": objects}).to_string(),
    )?;
    let mut kubectl = w.tool("kubectl")?;
    process::output(kubectl.args(["create", "--dry-run=server", "--validate=strict", "--filename=objects.json"]))
        .map(drop)
}

pub fn pod_of(objects: &[Value], component: &str) -> Value {
    let is_it = |it: &&Value| it["spec"]["template"].is_object() && belongs_to(it, component);
    objects.iter().find(is_it).unwrap()["spec"]["template"]["spec"].clone()
}

async fn the_api_server_accepts_what_each_example_renders(w: &mut World) -> Result<()> {
    for kind in ["PodMonitor", "PrometheusRule"] {
        w.api.define(kind).await?;
    }
    w.api.define_snapshots().await?;
    let chart = helm::chart("outrigger-driver");
    for file in fs::read_dir(chart.join("ci"))? {
        let file = file?.path();
        process::output(w.tool("helm")?.args(["lint", "--strict", "--values"]).args([&file, &chart]))?;
        try_out(w, &w.render(&helm::documents(&fs::read_to_string(file)?)?[0])?)?;
    }
    Ok(())
}

async fn a_wrong_chart_value_is_named_in_the_error(w: &mut World) -> Result<()> {
    let sidecars = |values| json!({"outrigger": values});
    let class = |fields| json!({"storageClasses": [merged(json!({"name": "a"}), fields)]});
    let off = json!({"enabled": false});
    let on_nodes = |more| merged(sidecars(json!({"provisioner": {"nodeDeployment": true}})), more);
    for (wrong, cause) in [
        (sidecars(json!({"driverName": null})), "outrigger.driverName is required"),
        (sidecars(json!({"driverName": "no spaces"})), "driverName"),
        (sidecars(json!({"features": {"snapshot": true}})), "snapshot"),
        (sidecars(json!({"features": {"secrets": "false"}})), "secrets"),
        (sidecars(json!({"image": {"repository": "host:5000/outrigger:v1"}})), "repository"),
        (sidecars(json!({"attacher": {"port": 8080}})), "provisioner.port and outrigger.attacher.port are both 8080"),
        (sidecars(json!({"attacher": {"args": ["timeout=1m"]}})), "args"),
        (sidecars(json!({"provisioner": off, "attacher": off, "resizer": off})), "controller.enabled=false"),
        (sidecars(json!({"provisioner": off, "features": {"capacity": true}})), "capacity needs the provisioner"),
        (sidecars(json!({"provisioner": {"deleteOrphansAfter": "30d"}})), "deleteOrphansAfter"),
        (sidecars(json!({"provisioner": {"claimLabels": ["a,b"]}})), "claimLabels"),
        (sidecars(json!({"provisioner": {"claimAnnotations": ["*/team"]}})), "claimAnnotations"),
        (sidecars(json!({"attacher": {"nodeDeployment": true}})), "nodeDeployment"),
        (on_nodes(sidecars(json!({"features": {"topology": false}}))), "needs outrigger.features.topology"),
        (on_nodes(sidecars(json!({"registrar": {"port": 8080}}))), "outrigger.registrar.port are both 8080"),
        (on_nodes(sidecars(json!({"attacher": off, "resizer": off}))), "controller.enabled=false"),
        (on_nodes(json!({"node": off})), "needs node.enabled"),
        (on_nodes(json!({"node": {"updateStrategy": {"rollingUpdate": {"maxSurge": 1}}}})), "no maxSurge"),
        (on_nodes(json!({"windows": {"enabled": true, "container": {"image": "i"}}})), "Linux only"),
        (json!({"driver": null}), "driver.image is required"),
        (json!({"controler": {}}), "controler"),
        (json!({"controller": {"replicas": -1}}), "replicas"),
        (json!({"windows": {"enabled": true}}), "windows.container.image is required"),
        (json!({"monitoring": {"alerts": true}}), "needs monitoring.podMonitor"),
        (json!({"controller": off, "journalPolicy": {"enabled": true}}), "needs the provisioner"),
        (json!({"storageClasses": [{"name": "a"}, {"name": "a"}]}), "twice"),
        (json!({"storageClasses": [{"name": "a", "default": true}, {"name": "b", "default": true}]}), "not a and b"),
        (class(json!({"reclaimPolicy": "Keep"})), "reclaimPolicy"),
        (class(json!({"parameters": {"iops": 3000}})), "iops"),
        (class(json!({"parameters": {"csi.storage.k8s.io/provisioner-secret-name": "s"}})), "features.secrets=true"),
        (merged(class(json!({"allowVolumeExpansion": true})), sidecars(json!({"resizer": off}))), "resizer.enabled"),
    ] {
        let error = w.render(&merged(example("minimal")?, wrong.clone())).unwrap_err().to_string();
        assert!(error.contains(cause), "{wrong}: {error}");
    }
    Ok(())
}

async fn the_rbac_rules_follow_the_enabled_features(w: &mut World) -> Result<()> {
    let granted = |values| {
        anyhow::Ok(grants(&w.render(&merged(example("minimal")?, json!({"outrigger": values})))?, "controller"))
    };
    let resources = |grants: BTreeSet<String>| {
        let names: BTreeSet<_> = grants.iter().map(|grant| grant.split([' ', '.']).nth(1).unwrap()).collect();
        Vec::from_iter(names).join(" ")
    };
    let plain = granted(json!({}))?;
    for (feature, expected) in [
        ("secrets", "secrets"),
        ("snapshots", "volumesnapshotcontents volumesnapshots"),
        ("crossNamespaceSources", "referencegrants"),
        ("capacity", "csistoragecapacities pods replicasets"),
        ("attributesClasses", "volumeattributesclasses"),
        ("offlineExpansion", "pods"),
    ] {
        assert_eq!(resources(&granted(json!({"features": {feature: true}}))? - &plain), expected);
    }
    assert!(granted(json!({"features": {"capacity": true, "topology": false}}))?.contains("watch nodes."));
    for (less, expected) in [
        (json!({"features": {"topology": false}}), "nodes"),
        (json!({"attacher": {"enabled": false}}), "volumeattachments volumeattachments/status"),
        (json!({"resizer": {"enabled": false}}), "persistentvolumeclaims/status"),
    ] {
        assert_eq!(resources(&plain - &granted(less)?), expected);
    }
    Ok(())
}

/// Each `verb resource` in the manual's table of this `title`. A test in the plugin holds it to the controller's rules.
fn declared(title: &str) -> Result<BTreeSet<String>> {
    let manual = fs::read_to_string(outrigger_e2e::binaries::checkout().join("docs/compatibility.md"))?;
    let table = manual.split_once(&format!("### {title}\n\n")).unwrap().1.split("\n\n").next().unwrap();
    let mut permissions = BTreeSet::new();
    for row in table.lines().skip(2) {
        for part in row.split('|').nth(1).unwrap().split(';') {
            let (verbs, resource) = part.trim().trim_end_matches('`').split_once(" `").unwrap();
            permissions.extend(verbs.split(", ").map(|verb| format!("{verb} {resource}")));
        }
    }
    Ok(permissions)
}

async fn the_chart_grants_what_the_controllers_declare_and_no_more(w: &mut World) -> Result<()> {
    let names = ["provisioner", "attacher", "resizer", "snapshotter"];
    let mut everything = example("everything")?;
    everything["controller"]["clusterRules"] = json!([]);
    let mut granted = BTreeMap::new();
    for name in names {
        let mut values = merged(example("minimal")?, json!({"outrigger": everything["outrigger"]}));
        for other in names {
            values["outrigger"][other]["enabled"] = json!(other == name);
        }
        values["outrigger"]["features"]["capacity"] = json!(name == "provisioner");
        granted.insert(format!("csi-{name}"), grants(&w.render(&values)?, "controller"));
    }
    // Some rules come only in another layout: with an attacher in another pod, or with a snapshotter on each node.
    let on_nodes = merged(example("minimal")?, json!({"outrigger": {"provisioner": {"nodeDeployment": true}}}));
    granted.get_mut("csi-provisioner").unwrap().extend(grants(&w.render(&on_nodes)?, "node"));
    for values in [everything, example("per-node")?] {
        granted.entry(SNAPSHOT_CONTROLLER.into()).or_default().extend(grants(&w.render(&values)?, SNAPSHOT_CONTROLLER));
    }

    for (program, grants) in granted {
        let chart: BTreeSet<_> = grants.iter().map(|grant| grant.split('.').next().unwrap().to_owned()).collect();
        let mut rules = &declared(&program)? | &declared("With --leader-election")?;
        assert_eq!(&rules - &chart, BTreeSet::new(), "the chart withholds these from {program}");
        // Whoever may list a kind learns nothing more by reading one object of it.
        let reads: Vec<_> =
            rules.iter().filter_map(|rule| Some(format!("get {}", rule.strip_prefix("list ")?))).collect();
        rules.extend(reads);
        assert_eq!(&chart - &rules, BTreeSet::new(), "{program} does not use these");
    }
    Ok(())
}

async fn values_override_the_charts_own_and_add_to_its_lists(w: &mut World) -> Result<()> {
    let digest = format!("sha256:{}", "0".repeat(64));
    let container = json!({"env": [{"name": "CSI_ENDPOINT", "value": "mine"}], "securityContext": {"runAsUser": 0}});
    let pod = json!({"tolerations": [], "nodeSelector": {"pool": "a"}, "containers": [{"name": "extra", "image": "i"}, {"name": "livenessprobe", "workingDir": "/csi"}]});
    let sidecars = json!({"kubeletDir": "/data/kubelet/", "image": {"digest": digest}});
    let objects = w.render(&merged(
        example("minimal")?,
        json!({"outrigger": sidecars, "node": {"container": container, "pod": pod}}),
    ))?;
    try_out(w, &objects)?;

    let pod = pod_of(&objects, "node");
    let names =
        |list: &Value| list.as_array().unwrap().iter().map(|it| text(&it["name"])).collect::<Vec<_>>().join(" ");
    assert_eq!(names(&pod["containers"]), "driver csi-node-driver-registrar livenessprobe extra");
    let (driver, registrar) = (&pod["containers"][0], &pod["containers"][1]);
    assert_eq!((&*names(&driver["env"]), text(&driver["env"][1]["value"])), ("NODE_NAME CSI_ENDPOINT", "mine"));
    assert_eq!(
        [&pod["tolerations"], &pod["nodeSelector"]],
        [&json!([]), &json!({"kubernetes.io/os": "linux", "pool": "a"})]
    );
    assert_eq!(driver["securityContext"], json!({"privileged": true, "runAsUser": 0}));
    assert_eq!(pod["containers"][2]["workingDir"], "/csi");
    assert_eq!(registrar["image"], format!("localhost/outrigger@{digest}"));
    assert!(has(&registrar["args"], "--kubelet-registration-path=/data/kubelet/plugins/disk.example.com/csi.sock"));
    Ok(())
}

/// The vendor's chart is taken from the example in the docs.
async fn a_vendors_chart_bundles_the_library(w: &mut World) -> Result<()> {
    let manual = fs::read_to_string(outrigger_e2e::binaries::checkout().join("docs/deploying.md"))?;
    let chart = w.folder.join("vendor");
    fs::create_dir_all(chart.join("templates"))?;
    for (name, content) in
        manual.split("```yaml\n# mychart/").skip(1).filter_map(|rest| rest.split("```").next()?.split_once('\n'))
    {
        let library = format!("file://{}", helm::chart("outrigger").display());
        fs::write(
            chart.join(Path::new(name)),
            content.replace("file://../outrigger/deploy/charts/outrigger", &library),
        )?;
    }
    process::output(w.tool("helm")?.args(["dependency", "update"]).arg(&chart))?;
    let objects = helm::documents(&process::output(&mut w.helm("template", &chart, &json!({}))?)?)?;
    assert_eq!(pod_of(&objects, "controller")["containers"].as_array().unwrap().len(), 5);
    assert!(grants(&objects, "controller").contains("get secrets."));
    try_out(w, &objects)
}

async fn another_chart_can_hold_two_drivers(w: &mut World) -> Result<()> {
    let (chart, source) = (w.folder.join("both"), format!("file://{}", helm::chart("outrigger-driver").display()));
    let alias = |name| json!({"name": "outrigger-driver", "version": "*", "repository": source, "alias": name, "condition": format!("{name}.enabled")});
    let driver = |name| json!({"enabled": true, "outrigger": {"driverName": name}, "driver": {"image": "i"}});
    fs::create_dir(&chart)?;
    let description =
        json!({"apiVersion": "v2", "name": "both", "version": "1.0.0", "dependencies": [alias("a"), alias("b")]});
    fs::write(chart.join("Chart.yaml"), description.to_string())?;
    process::output(w.tool("helm")?.args(["dependency", "update"]).arg(&chart))?;
    let values = json!({"a": driver("a.test"), "b": driver("b.test")});
    let objects = helm::documents(&process::output(&mut w.helm("template", &chart, &values)?)?)?;
    let names: BTreeSet<_> = objects.iter().map(|it| (text(&it["kind"]), text(&it["metadata"]["name"]))).collect();
    assert_eq!((names.len(), names.contains(&("Deployment", "disks-b-controller"))), (objects.len(), true));
    try_out(w, &objects)
}

async fn each_account_gets_the_rules_of_the_sidecars_in_its_pod(w: &mut World) -> Result<()> {
    assert_eq!(grants(&w.render(&example("minimal")?)?, "node"), BTreeSet::new());
    let sidecars = json!({"provisioner": {"nodeDeployment": true}, "features": {"capacity": true}});
    let objects = w.render(&merged(example("minimal")?, json!({"outrigger": sidecars})))?;
    try_out(w, &objects)?;
    let [controller, node] = ["controller", "node"].map(|component| grants(&objects, component));
    for (grant, expected) in [
        ("create persistentvolumes.", [false, true]),
        ("create csistoragecapacities.storage.k8s.io", [false, true]),
        ("delete leases.coordination.k8s.io", [false, true]),
        ("watch volumeattachments.storage.k8s.io", [true, true]),
        ("patch volumeattachments.storage.k8s.io", [true, false]),
        ("patch persistentvolumeclaims/status.", [true, false]),
        ("list nodes.", [false, false]),
    ] {
        assert_eq!([controller.contains(grant), node.contains(grant)], expected, "{grant}");
    }
    let containers = |component| {
        let pod = pod_of(&objects, component);
        pod["containers"].as_array().unwrap().iter().map(|it| text(&it["name"])).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(containers("controller"), "driver csi-attacher csi-resizer livenessprobe");
    assert_eq!(containers("node"), "driver csi-node-driver-registrar livenessprobe csi-provisioner");
    Ok(())
}

/// What a release gives one of its workloads, for a control plane that has no kubelet.
pub struct Workload {
    pub pod: Value,
    kubeconfig: PathBuf,
}

impl Workload {
    /// Creates all that the chart renders for this scenario's driver, except for the workloads themselves.
    /// It may be called again, for another workload of the same release.
    pub async fn install(w: &World, values: Value, component: &str) -> Result<Self> {
        let mut objects = w.render(&merged(values, json!({"outrigger": {"driverName": w.driver_name()}})))?;
        let pod = pod_of(&objects, component);
        objects.retain(|object| !object["spec"]["template"].is_object());
        let list = json!({"apiVersion": "v1", "kind": "List", "items": objects});
        fs::write(w.folder.join("release.json"), list.to_string())?;
        process::output(w.tool("kubectl")?.args(["apply", "--server-side", "--filename=release.json"]))?;

        let account = format!("{RELEASE}-{component}");
        let token = process::output(w.tool("kubectl")?.args(["create", "token", &account]))?;
        let kubeconfig = w.folder.join(format!("{account}.kubeconfig"));
        fs::write(&kubeconfig, w.plane.kubeconfig(json!({"token": token.trim()})).to_string())?;
        // One rule of the ClusterRole, and one of the Role.
        for resource in ["events", "leases"] {
            let mut ask = w.tool("kubectl")?;
            ask.env("KUBECONFIG", &kubeconfig).args(["auth", "can-i", "create", resource]);
            wait::find("the grant", async || Ok(process::output(&mut ask).ok())).await?;
        }
        Ok(Self { pod, kubeconfig })
    }

    /// Runs a sidecar with its container's arguments and environment, but on this scenario's socket and port.
    pub async fn start(&self, w: &World, program: &str) -> Result<Sidecar> {
        let container = self.pod["containers"].as_array().unwrap().iter().find(|it| it["name"] == program).unwrap();
        let mut launch = w.program(program).path("--kubeconfig", &self.kubeconfig).env("POD_NAMESPACE", &w.name);
        for argument in container["args"].as_array().unwrap().iter().map(text) {
            if !argument.starts_with("--csi-address=") && !argument.starts_with("--http-endpoint=") {
                launch = launch.flags(argument);
            }
        }
        let fields =
            json!({"spec.nodeName": w.own(NODE_NAME), "metadata.namespace": w.name, "metadata.name": POD_NAME});
        for variable in container["env"].as_array().into_iter().flatten() {
            let field = text(&variable["valueFrom"]["fieldRef"]["fieldPath"]);
            launch = launch.env(text(&variable["name"]), variable["value"].as_str().unwrap_or(text(&fields[field])));
        }
        let sidecar = launch.start().await?;
        for probe in ["startupProbe", "livenessProbe", "readinessProbe"] {
            sidecar.until_status(text(&container[probe]["httpGet"]["path"]), 200).await?;
        }
        Ok(sidecar)
    }
}

async fn install_per_node(w: &World) -> Result<Workload> {
    let mut values = example("per-node")?;
    values["storageClasses"][0]["name"] = json!(w.own("class"));
    Workload::install(w, values, "node").await
}

async fn a_node_provisions_and_expands_with_the_per_node_layouts_flags_and_roles(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.driver.storage().node_topology = [(key.clone(), "local".into())].into();
    w.node(NODE_NAME, &key, "local").await?;
    let pod = w.pod(POD_NAME, json!({"emptyDir": {}}), &[], json!({})).await?;
    let node = install_per_node(w).await?;
    let provisioner = node.start(w, "csi-provisioner").await?;
    let capacity = w.api.until_listed("CSIStorageCapacity", "the node's capacity", |all| all.len() == 1).await?;
    assert_eq!(capacity[0]["metadata"]["ownerReferences"][0]["uid"], pod.uid().await?);

    let claim = w.claim("data", on_node(w, NODE_NAME)).await?;
    let volume = w.bound(&claim).await?;
    // The journal's policy let the provisioner through.
    assert!(requests(w, "create", "leases") > 0);
    assert_eq!(provisioner.metric("csi_sidecar_journal_active", &[]), Some(1.));
    let _resizer = node.start(w, "csi-resizer").await?;
    claim.patch(sized("2Gi")).await?;
    volume.until_field("/spec/capacity/storage", "2Gi").await?;
    claim.delete().await?;
    volume.until_gone().await?;
    assert_eq!(w.driver.count::<Delete>(), 1);
    Ok(())
}

async fn the_per_node_journal_policy_admits_only_provisioners(w: &mut World) -> Result<()> {
    let node = install_per_node(w).await?.kubeconfig;
    // Both of these may write Leases, and only the provisioner may create PVs.
    let (other_provisioner, attacher) = (w.kubeconfig(Provisioner).await?, w.kubeconfig(Attacher).await?);
    let is_admitted = |kubeconfig: &Path, metadata: &Value| {
        let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata});
        fs::write(w.folder.join("lease.json"), lease.to_string())?;
        let mut kubectl = w.tool("kubectl")?;
        kubectl.env("KUBECONFIG", kubeconfig).args(["create", "--dry-run=server", "--filename=lease.json"]);
        match process::output(&mut kubectl) {
            Err(error) if error.to_string().contains("may write this journal") => Ok(false),
            outcome => outcome.map(|_| true),
        }
    };
    let ours = json!({"name": format!("{}-journal-{NODE_NAME}-0123abcd-0", w.driver_name().replace('.', "-"))});
    wait::find("the policy", async || Ok((!is_admitted(&attacher, &ours)?).then_some(()))).await?;
    for (metadata, expected) in [
        (ours, [true, false, false]),
        (json!({"name": "another", "labels": {"journal.outrigger/id": "any"}}), [true, true, false]),
        (json!({"name": "unrelated"}), [true, true, true]),
    ] {
        let admitted = [&node, &other_provisioner, &attacher].map(|writer| is_admitted(writer, &metadata).unwrap());
        assert_eq!(admitted, expected, "{metadata}");
    }
    Ok(())
}

async fn the_controllers_take_every_flag_that_the_chart_can_give(w: &mut World) -> Result<()> {
    let sidecars = merged(example("everything")?["outrigger"].take(), json!({"features": {"capacity": false}}));
    let values = json!({"outrigger": sidecars, "storageClasses": [{"name": w.own("class")}]});
    let controller = Workload::install(w, merged(example("minimal")?, values), "controller").await?;
    assert!(has(&controller.pod["containers"][1]["args"], "--delete-orphans-after=720h"));
    let mut running = Vec::new();
    for program in ["csi-provisioner", "csi-attacher", "csi-resizer"] {
        running.push(controller.start(w, program).await?);
    }
    let labels = json!({"team": "a", "billing.example.com/unit": "b", "other": "c"});
    let metadata = json!({"labels": labels, "annotations": {"example.com/backup": "daily"}});
    w.bound(&w.claim("data", json!({"metadata": metadata})).await?).await?;
    let parameters = w.driver.calls::<Create>().remove(0).parameters;
    let passed: Vec<_> = parameters.keys().filter_map(|key| key.strip_prefix("csi.storage.k8s.io/pvc/")).collect();
    let expected =
        ["annotation/example.com/backup", "label/billing.example.com/unit", "label/team", "name", "namespace"];
    assert_eq!(passed, expected);
    Ok(())
}
