//! The packaged chart on a real node, from `helm install` to `helm uninstall`.

use std::{collections::BTreeSet, path::PathBuf, process::Command};

use http::Method;
use outrigger_e2e::{
    cluster::{IMAGE, node, tools::sha256},
    helm::{self, RELEASE},
    life_cycle::{self, Narrator},
    process::{self, Process},
    prometheus::Prometheus,
    snapshot_life,
};

use crate::{
    journal::{ORPHAN_LABEL, delete_orphan},
    prelude::*,
};

scenarios! {
    differs: [a_driver_is_installed_watched_upgraded_and_removed @ Node],
}

/// The metrics that have no series in this cluster.
const SILENT_WHEN_HEALTHY: [&str; 3] =
    ["csi_sidecar_topology_conflict", "csi_sidecar_audit_volumes_without_pv", "csi_sidecar_audit_pvs_without_volume"];

/// These steps share one scenario, because a node takes long to start.
async fn a_driver_is_installed_watched_upgraded_and_removed(w: &mut World) -> Result<()> {
    for kind in ["PodMonitor", "PrometheusRule"] {
        w.api.define(kind).await?;
    }
    w.api.define_snapshots().await?;
    w.api.object("ServiceAccount", "default").until("the default account", |_| true).await?;
    w.api.within("kube-node-lease").object("Lease", node::NAME).until("the node's Lease", |_| true).await?;
    w.api.object("ConfigMap", "kube-root-ca.crt").until("the cluster's certificate", |_| true).await?;
    let (chart, before) = (package(w)?, everything(w)?);

    finish(w, w.helm("install", &chart, &values(w))?.arg("--wait")).await?;
    let named = async |kind| w.api.object(kind, &format!("{RELEASE}-sidecars")).read().await;
    let rules = named("PrometheusRule").await?;
    let prometheus = Prometheus::start(w, &named("PodMonitor").await?, &rules).await?;
    life_cycle::on_node(w, &mut Narrator::new(|_, _| {})).await?;
    snapshot_life::on_node(w, &mut Narrator::new(|_, _| {})).await?;
    every_query_names_what_exists(w, &prometheus, &rules).await?;
    drop(prometheus);
    if has_admission_policies(w) {
        only_the_provisioner_writes_the_journal(w).await?;
    }
    for pod in w.api.list("Pod").await? {
        assert!(
            pod["status"]["containerStatuses"].as_array().unwrap().iter().all(|it| it["restartCount"] == 0),
            "{pod}"
        );
    }

    let changed = merged(values(w), json!({"outrigger": {"logLevel": 2}}));
    // This in-tree PV is no obstacle to any driver but the one that would take it over.
    let in_tree = w.volume("old", json!({"spec": {"awsElasticBlockStore": {"volumeID": "vol-1"}}})).await?;
    let as_ebs = merged(changed.clone(), json!({"outrigger": {"driverName": "ebs.csi.aws.com"}}));
    let refusal = finish(w, &mut w.helm("upgrade", &chart, &as_ebs)?).await.unwrap_err().to_string();
    assert!(refusal.contains("preflight"), "{refusal}");
    finish(w, &mut w.helm("upgrade", &chart, &values(w))?).await?;
    in_tree.purge().await?;
    an_upgrade_in_mid_burst_loses_nothing(w, w.helm("upgrade", &chart, &changed)?.arg("--wait")).await?;
    let refused: Vec<_> =
        w.plane.audit(&w.name)?.into_iter().filter(|it| it["responseStatus"]["code"] == 403).collect();
    assert!(refused.is_empty(), "{refused:?}");

    // Helm deletes the roles while the pods are still terminating, so their last requests are forbidden.
    w.expects_refusals = true;
    finish(w, w.tool("helm")?.args(["uninstall", RELEASE, "--wait", "--cascade=foreground"])).await?;
    w.api.object("CSINode", node::NAME).until_field("/spec/drivers", Value::Null).await?;
    let driver = w.driver_name().replace('.', "-");
    let leases = ["external-attacher-leader-", "external-resizer-", "external-snapshotter-leader-", ""]
        .map(|stem| format!("{stem}{driver}"));
    let leases = leases.into_iter().chain(["snapshot-controller-leader".into()]);
    let leases: BTreeSet<_> = leases.map(|name| format!("lease.coordination.k8s.io/{name}")).collect();
    // Helm can return before the pods have terminated.
    let is_ending =
        |name: &String| ["pod/", "replicaset.", "deployment.", "daemonset."].iter().any(|kind| name.starts_with(kind));
    let left = wait::find("the workloads to go", async || {
        Ok(Some(&everything(w)? - &before).filter(|left| !left.iter().any(is_ending)))
    });
    assert_eq!(left.await?, leases);
    Ok(())
}

fn package(w: &World) -> Result<PathBuf> {
    process::output(w.tool("helm")?.arg("package").arg(helm::chart("outrigger-driver")))?;
    Ok(w.folder.join(format!("outrigger-driver-{}.tgz", env!("CARGO_PKG_VERSION"))))
}

fn has_admission_policies(w: &World) -> bool {
    w.plane.minor_version >= 30
}

fn values(w: &World) -> Value {
    let driver = json!({
        "container": {
            "command": ["/test-driver", w.driver_name(), "/csi/csi.sock", "/storage"],
            "volumeMounts": [{"name": "storage", "mountPath": "/storage"}],
        },
        "pod": {"volumes": [{"name": "storage", "hostPath": {"path": w.storage_folder()}}]},
    });
    json!({
        "outrigger": {
            "driverName": w.driver_name(),
            "securityContext": {"runAsUser": 12345, "runAsNonRoot": true},
            "features": {"capacity": true, "attributesClasses": true},
            "snapshotter": {"enabled": true},
        },
        "driver": {"image": IMAGE},
        "csiDriver": {"ephemeral": true},
        "storageClasses": [{"name": w.own("class")}],
        "volumeSnapshotClasses": [{"name": w.own("class"), "deletionPolicy": "Delete"}],
        "snapshotController": {"enabled": true},
        "controller": driver,
        "node": driver,
        "monitoring": {"podMonitor": true, "alerts": true, "dashboard": true},
        "preflight": {"enabled": true},
        "journalPolicy": {"enabled": has_admission_policies(w)},
    })
}

/// Runs Helm to its end, under its own timeout, which is longer than a scenario's deadline.
async fn finish(w: &World, helm: &mut Command) -> Result<()> {
    let helm = Process::spawn(helm.arg("--timeout=4m"), &w.folder.join(format!("helm-{}.log", fastrand::u32(..))))?;
    while helm.status().is_none() {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    if helm.exit_code().await? == Some(0) {
        return Ok(());
    }
    anyhow::bail!("{}\n{}", helm.log(), process::output(w.tool("kubectl")?.args(["get", "pods,events"]))?)
}

/// The names of all objects of every kind, but for events.
fn everything(w: &World) -> Result<BTreeSet<String>> {
    let kinds = process::output(w.tool("kubectl")?.args(["api-resources", "--verbs=list", "--output=name"]))?;
    let kinds = kinds.lines().filter(|kind| !kind.starts_with("events")).collect::<Vec<_>>().join(",");
    let names = process::output(w.tool("kubectl")?.args(["get", &kinds, "--all-namespaces", "--output=name"]))?;
    Ok(names.lines().map(String::from).collect())
}

async fn every_query_names_what_exists(w: &World, prometheus: &Prometheus, rules: &Value) -> Result<()> {
    let dashboard = w.api.object("ConfigMap", &format!("{RELEASE}-dashboard")).read().await?;
    let dashboard: Value = serde_json::from_str(text(&dashboard["data"]["outrigger.json"]))?;
    let within = |list: &Value, key: &str| -> Vec<String> {
        let members = list.as_array().unwrap().iter().flat_map(|it| it[key].as_array().unwrap());
        members.map(|it| text(&it["expr"]).replace("$__rate_interval", "1m").replace("$job", ".+")).collect()
    };
    let queries = [within(&rules["spec"]["groups"], "rules"), within(&dashboard["panels"], "targets")];
    for query in queries.iter().inspect(|queries| assert!(!queries.is_empty())).flatten() {
        wait::find(&format!("the names in {query}"), async || {
            let mut unknown = prometheus.unknown_names(query)?;
            // Without a series, nothing shows the labels that a query selects by either.
            let is_silent = SILENT_WHEN_HEALTHY.iter().any(|metric| unknown.contains(*metric));
            unknown.retain(|name| name != "optional" && !SILENT_WHEN_HEALTHY.contains(&name.as_str()));
            unknown.retain(|name| !is_silent || name.starts_with("csi_"));
            Ok(unknown.is_empty().then_some(()))
        })
        .await?;
    }
    let misspelt = prometheus.unknown_names("sum by (jbo) (up) + csi_sidecar_registerd")?;
    assert_eq!(misspelt, ["csi_sidecar_registerd", "jbo"].map(String::from).into());
    // Five sidecars in each of two controller pods, two on the node, and two snapshot controllers.
    for healthy in
        ["sum(up) == 14", "count(outrigger:leaders:sum == 1) == 5", "csi_sidecar_journal_active == 1", "absent(ALERTS)"]
    {
        wait::find(healthy, async || Ok(prometheus.query(healthy)?.pop())).await?;
    }
    Ok(())
}

async fn only_the_provisioner_writes_the_journal(w: &World) -> Result<()> {
    let audit = w.plane.audit(&w.name)?;
    let written = audit
        .iter()
        .find(|it| text(&it["objectRef"]["name"]).contains("-journal-") && it["responseStatus"]["code"] == 201);
    let id: String = sha256(format!("{}/", w.driver_name()).as_bytes()).chars().take(32).collect();
    for (metadata, expected) in [
        (json!({"name": written.unwrap()["objectRef"]["name"]}), 403),
        (json!({"name": "forged", "labels": {"journal.outrigger/id": id}}), 403),
        (json!({"name": "unrelated"}), 201),
    ] {
        let path = format!("{}?dryRun=All", w.api.collection("Lease"));
        let (status, reply) = w.api.send(Method::POST, &path, Some(&json!({"metadata": metadata}))).await?;
        assert_eq!(status, expected, "{reply}");
    }
    Ok(())
}

/// Claims come for as long as the upgrade runs, and every other one goes again at once.
async fn an_upgrade_in_mid_burst_loses_nothing(w: &World, upgrade: &mut Command) -> Result<()> {
    let (old_pods, mut kept) = (w.api.list("Pod").await?, Vec::new());
    let upgrade = async {
        finish(w, upgrade).await?;
        for pod in &old_pods {
            w.api.object("Pod", text(&pod["metadata"]["name"])).until_gone().await?;
        }
        anyhow::Ok(())
    };
    let burst = async {
        loop {
            let brief = w.claim(&format!("brief-{}", kept.len()), json!({})).await?;
            kept.push(w.claim(&format!("kept-{}", kept.len()), json!({})).await?);
            tokio::time::sleep(Duration::from_millis(300)).await;
            brief.delete().await?;
        }
    };
    tokio::select! { outcome = upgrade => outcome, outcome = burst => outcome }?;
    for claim in w.api.list("PersistentVolumeClaim").await? {
        let name = text(&claim["metadata"]["name"]);
        if kept.iter().all(|claim| claim.name != name) {
            w.api.send(Method::DELETE, &w.api.object("PersistentVolumeClaim", name).path, None).await?;
        }
    }

    let volumes = many(kept.len(), async |number| w.bound(&kept[number]).await).await?;
    assert!(volumes.iter().all(|volume| w.storage_folder().join(format!("id-{}", volume.name)).exists()));
    many(kept.len(), async |number| kept[number].delete().await).await?;
    w.api.until_listed("Lease", "an empty journal", |all| all.len() == 5).await?;
    // A claim that went while its call passed from one leader to the next has left an orphan PV.
    let are_orphans = |all: &[Value]| all.iter().all(|volume| volume["metadata"]["labels"][ORPHAN_LABEL] == "true");
    w.api.until_listed("PersistentVolume", "the deletes", are_orphans).await?;
    for orphan in w.api.list("PersistentVolume").await? {
        delete_orphan(&w.api.object("PersistentVolume", text(&orphan["metadata"]["name"]))).await?;
    }
    wait::until("an empty storage", || life_cycle::stored(w) == 0).await
}
