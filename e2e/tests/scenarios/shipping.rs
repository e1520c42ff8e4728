//! The other ways to deploy, and the workflows.

use std::{fs, process::Command};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use outrigger_e2e::{
    binaries::{SIDECARS, checkout},
    cluster::{image, tools},
    helm, process,
};

use crate::prelude::*;

scenarios! {
    differs: [
        the_kustomize_component_swaps_the_seven_images_and_nothing_else,
        the_add_ons_install_the_chart_in_every_cluster_that_does_not_opt_out,
        the_workflows_are_well_formed,
    ],
}

fn read(path: &str) -> Result<String> {
    Ok(fs::read_to_string(checkout().join(path))?)
}

async fn the_kustomize_component_swaps_the_seven_images_and_nothing_else(w: &mut World) -> Result<()> {
    let digest = format!("@sha256:{}", "0".repeat(64));
    let spellings = [("example.com/sig-storage/", ":v1.2.3"), ("mirror:5000/", &*digest), ("", "")];
    let swapped =
        SIDECARS.iter().flat_map(|name| spellings.map(|(head, tail)| (format!("{head}{name}{tail}"), image::of(name))));
    let renamed = ("example.com/kubernetes-csi/external-attacher:v4-build".into(), image::of("csi-attacher"));
    let others = ["example.com/snapshot-conversion-webhook:v8", "example.com/my-csi-provisioner:v1"]
        .map(|it| (it.into(), it.into()));
    let (before, after): (Vec<String>, Vec<String>) = swapped.chain([renamed]).chain(others).unzip();
    let deployment = |images: &[String]| {
        let containers: Value = images
            .iter()
            .enumerate()
            .map(|(at, it)| json!({"name": format!("c{at}"), "image": it, "args": ["--v=5"]}))
            .collect();
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "d"}, "spec": {"template": {"spec": {"containers": containers}}}})
    };

    fs::create_dir(w.folder.join("outrigger"))?;
    fs::write(w.folder.join("outrigger/kustomization.yaml"), read("deploy/kustomize/kustomization.yaml")?)?;
    fs::write(w.folder.join("vendor.json"), deployment(&before).to_string())?;
    fs::write(w.folder.join("kustomization.yaml"), "resources: [vendor.json]\ncomponents: [outrigger]")?;
    assert_eq!(helm::documents(&process::output(w.tool("kubectl")?.arg("kustomize"))?)?, [deployment(&after)]);
    Ok(())
}

async fn the_add_ons_install_the_chart_in_every_cluster_that_does_not_opt_out(w: &mut World) -> Result<()> {
    let spec =
        |name| anyhow::Ok(helm::documents(&read(&format!("deploy/cluster-api/{name}.yaml"))?)?[0]["spec"].take());
    let (proxy, set) = (spec("helm-chart-proxy")?, spec("cluster-resource-set")?);
    let manual = read("docs/deploying.md")?;
    let opt_out = manual.split('`').find(|word| word.starts_with("skip.outrigger/")).unwrap();
    for add_on in [&proxy, &set] {
        let selector = Selector::try_from(serde_json::from_value::<LabelSelector>(add_on["clusterSelector"].clone())?)?;
        let selects =
            |labels: &[&str]| selector.matches(&labels.iter().map(|&key| (key.into(), String::new())).collect());
        assert!(selects(&[]) && selects(&["skip.outrigger/another-driver"]) && !selects(&[opt_out]), "{selector}");
    }

    let chart = &helm::documents(&read(&format!("deploy/charts/{}/Chart.yaml", text(&proxy["chartName"])))?)?[0];
    assert_eq!([&proxy["version"], &chart["version"]], [env!("CARGO_PKG_VERSION"); 2]);
    let values = text(&proxy["valuesTemplate"]).replace("{{ .Cluster.metadata.name }}", "workload");
    crate::charts::try_out(w, &w.render(&helm::documents(&values)?[0])?)
}

async fn the_workflows_are_well_formed(_: &mut World) -> Result<()> {
    let workflows = ["quick", "release"].map(|name| checkout().join(format!(".github/workflows/{name}.yaml")));
    let report = Command::new(tools::find("actionlint")?).args(workflows).output()?;
    assert!(report.status.success(), "{}", String::from_utf8_lossy(&[report.stdout, report.stderr].concat()));
    Ok(())
}
