//! `kubectl outrigger check`, held against the real sidecars and the real authorizer.

use std::{fs, process::Command};

use outrigger_e2e::{
    binaries::{SIDECARS, checkout},
    helm, process, roles,
};

use crate::{
    fixtures::{NODE, attached, expand, provisioned},
    plugin::{command, output, paste, run},
    prelude::*,
};

scenarios! {
    differs: [
        check_refuses_the_flags_that_the_sidecars_refuse,
        the_rbac_that_check_prints_is_enough_for_a_volumes_life,
        check_finds_no_fault_with_the_stock_roles_or_the_chart,
        kubectl_finds_the_plugin_as_krew_installs_it,
    ],
}

fn deployment(account: &str, containers: &Value) -> Value {
    let (labels, pod) = (json!({"app": account}), json!({"serviceAccountName": account, "containers": containers}));
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": account}, "spec": spec})
}

/// Creates the Deployment of a controller, whose account has the controller's name. No pod of it runs.
async fn deploy(w: &World, program: &str) -> Result<()> {
    let container =
        json!({"name": "main", "image": format!("example.com/{program}:v9.0.0"), "args": ["--leader-election"]});
    let path = format!("/apis/apps/v1/namespaces/{}/deployments", w.name);
    w.api.call(http::Method::POST, &path, Some(&deployment(program, &json!([container])))).await.map(drop)
}

async fn check_refuses_the_flags_that_the_sidecars_refuse(w: &mut World) -> Result<()> {
    let flags = [
        "-v5",
        "--v=loud",
        "--timeout=1m30s",
        "--timeout=90",
        "--probe-timeout=3s",
        "--leader-election=yes",
        "--worker-threads=-1",
        "--workers=4",
        "--kube-api-qps=2.5",
        "--health-port=9809",
        "--feature-gates=Topology=true",
        "--feature-gates=WatchList=false",
        "--logging-format=xml",
        "--logtostderr",
        "--provisioner=example.com",
    ];
    for program in SIDECARS {
        let required = (program == "csi-node-driver-registrar").then_some("--kubelet-registration-path=/csi.sock");
        let container = |flag: &&str| json!({"name": flag, "image": program, "args": required.iter().chain([flag]).collect::<Vec<_>>()});
        fs::write(w.folder.join("a.json"), deployment("a", &flags.iter().map(container).collect()).to_string())?;
        let findings = run(w, "check -f a.json -o json").await?.json()["findings"].take();
        for flag in flags {
            let is_blocker =
                |it: &Value| it["severity"] == "blocker" && text(&it["subject"]).ends_with(&format!(" {flag}"));
            let is_refused =
                !Command::new(w.binaries.own(program)).args([flag, "--version"]).output()?.status.success();
            assert_eq!(findings.as_array().unwrap().iter().any(is_blocker), is_refused, "{program} {flag}");
        }
    }
    Ok(())
}

async fn the_rbac_that_check_prints_is_enough_for_a_volumes_life(w: &mut World) -> Result<()> {
    for role in [Provisioner, Attacher, Resizer] {
        w.restrict(role, |_, _| true).await?;
        deploy(w, role.program()).await?;
    }
    let journal = |report: &Value| {
        report["containers"].as_array().unwrap().iter().find_map(|it| it["journal"].as_str().map(String::from)).unwrap()
    };
    let before = run(w, "check -o json").await?;
    assert_eq!((before.code, journal(&before.json()).as_str()), (1, "off"));
    paste(w, &json!(format!("kubectl outrigger check -n {} --rbac | kubectl apply -f -", w.name)))?;
    let after = run(w, "check -o json").await?;
    assert_eq!((after.code, journal(&after.json()).as_str(), &after.json()["findings"]), (0, "on", &json!([])));

    w.class(json!({})).await?;
    w.csi_node(NODE, &[]).await?;
    let provisioner = w.start(Provisioner, "--leader-election").await?;
    let _others = (w.start(Attacher, "--leader-election").await?, w.start(Resizer, "--leader-election").await?);
    let (claim, volume) = provisioned(w, "data").await?;
    provisioner.until_metric("csi_sidecar_journal_active", &[], 1).await?;
    expand(&claim, "2Gi").await?;
    attached(w, "a", &volume).await?.delete_and_wait().await?;
    claim.delete().await?;
    volume.until_gone().await
}

async fn check_finds_no_fault_with_the_stock_roles_or_the_chart(w: &mut World) -> Result<()> {
    for role in roles::Role::ALL.into_iter().chain([roles::Role::Snapshotter, roles::Role::SnapshotController]) {
        w.kubeconfig(role).await?;
        deploy(w, role.program()).await?;
    }
    let live = run(w, "check -o json").await?.json();
    assert_eq!((&live["verdict"], &live["findings"]), (&json!("ok"), &json!([])));

    for example in ["minimal", "everything", "per-node"] {
        let rendered =
            process::output(&mut w.helm("template", &helm::chart("outrigger-driver"), &helm::example(example)?)?)?;
        fs::write(w.folder.join("chart.yaml"), rendered)?;
        let mut piped = command(w, "check -f - -o json");
        piped.stdin(fs::File::open(w.folder.join("chart.yaml"))?);
        let report = output(piped).await?.json();
        assert_eq!(report["verdict"], "ok", "{example}: {report:#}");
        assert!(
            report["containers"].as_array().unwrap().iter().all(|it| it["swap"] == "done"),
            "{example}: {report:#}"
        );
    }
    Ok(())
}

async fn kubectl_finds_the_plugin_as_krew_installs_it(w: &mut World) -> Result<()> {
    let manifest = helm::documents(&fs::read_to_string(checkout().join("deploy/plugin/krew.yaml"))?)?.remove(0);
    let (name, version) = (text(&manifest["metadata"]["name"]), text(&manifest["spec"]["version"]));
    let printed = paste(w, &json!(format!("kubectl {name} --version")))?;
    assert_eq!(printed.trim(), format!("{} {version}", text(&manifest["spec"]["platforms"][0]["bin"])));
    let completer = checkout().join("deploy/plugin/kubectl_complete-outrigger");
    let path = format!("PATH=\"$PATH:{}\"", completer.parent().unwrap().display());
    assert!(paste(w, &json!(format!("{path} kubectl __complete {name} stu")))?.starts_with("stuck\n"));
    assert!(paste(w, &json!(format!("kubectl {name} completion bash")))?.contains("--all-namespaces"));
    Ok(())
}
