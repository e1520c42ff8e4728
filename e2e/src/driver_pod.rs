//! A driver and all seven programs in one pod, as a vendor's manifest for upstream's images would have them.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};

use crate::{
    api::{Object, text},
    binaries::{SIDECARS, hostpath_programs},
    cluster::{IMAGE, image, node},
    life_cycle::{self, Narrator},
    roles::{self, Role},
    snapshot_life,
    world::World,
};

const POD: &str = "driver";

/// Deploys the pod, takes a volume and a snapshot through their lives, and gives each sidecar's metrics.
pub async fn serve_one_life(world: &World, narrator: &mut Narrator<impl FnMut(&str, Duration)>) -> Result<Vec<String>> {
    world.api.define_snapshots().await?;
    let pod = deploy(world).await?;
    world.class(json!({})).await?;
    world.snapshot_class(json!({})).await?;
    let is_ready = |pod: &Value| {
        pod["status"]["containerStatuses"].as_array().is_some_and(|all| all.iter().all(|it| it["ready"] == true))
    };
    let live = async {
        pod.until("the driver's pod to be ready", is_ready).await?;
        life_cycle::on_node(world, narrator).await?;
        snapshot_life::on_node(world, narrator).await
    };
    let outcome = live.await;
    let mut metrics = Vec::new();
    for (program, port) in programs() {
        let log = world.api.send(Method::GET, &format!("{}/log?container={program}", pod.path), None).await?.1;
        fs::write(world.folder.join(format!("{program}.log")), text(&log))?;
        let scraped = world.api.send(Method::GET, &format!("{}:{port}/proxy/metrics", pod.path), None).await?.1;
        metrics.push(text(&scraped).to_owned());
    }
    let containers = pod.read().await?["status"]["containerStatuses"].as_array().cloned().unwrap_or_default();
    pod.delete_and_wait().await?;
    outcome?;
    ensure!(containers.iter().all(|container| container["restartCount"] == 0), "a container restarted: {containers:?}");
    Ok(metrics)
}

/// The sidecars, with their HTTP ports.
fn programs() -> impl Iterator<Item = (&'static str, u16)> {
    SIDECARS.into_iter().zip(8080..)
}

async fn deploy(world: &World) -> Result<Object> {
    let (api, name) = (&world.api, world.driver_name());
    let kubelet = |folder: &str| format!("{}/{folder}", node::KUBELET_FOLDER);
    api.create(
        "CSIDriver",
        &name,
        json!({"spec": {"volumeLifecycleModes": ["Persistent", "Ephemeral"], "podInfoOnMount": true}}),
    )
    .await?;
    api.create("ServiceAccount", POD, json!({})).await?;
    for role in Role::ALL.into_iter().chain([Role::Snapshotter, Role::SnapshotController]) {
        roles::grant_stock(api, POD, role, |_, _| false).await?;
    }

    let socket = json!({"name": "socket", "mountPath": "/csi"});
    let mut containers = vec![json!({
        "name": "driver",
        "image": IMAGE,
        "command": driver_command(&name)?,
        "env": [{"name": "PATH", "value": "/"}],
        "securityContext": {"privileged": true},
        "livenessProbe": {"httpGet": {"path": "/healthz", "port": 8084}, "initialDelaySeconds": 20, "timeoutSeconds": 10},
        "volumeMounts": [
            socket,
            {"name": "storage", "mountPath": "/storage"},
            {"name": "pods", "mountPath": kubelet("pods"), "mountPropagation": "Bidirectional"},
        ],
    })];
    for (program, port) in programs() {
        let own_flag = match program {
            "csi-node-driver-registrar" => {
                format!("--kubelet-registration-path={}", kubelet(&format!("plugins/{name}/csi.sock")))
            }
            "livenessprobe" => "--probe-timeout=10s".into(),
            _ => "--leader-election".into(),
        };
        let mut arguments = vec![format!("--http-endpoint=:{port}"), own_flag];
        if program != Role::SnapshotController.program() {
            arguments.push("--csi-address=/csi/csi.sock".into());
        }
        containers.push(json!({
            "name": program,
            "image": image::of(program),
            "args": arguments,
            "securityContext": {"readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [socket, {"name": "registry", "mountPath": "/registration"}],
        }));
    }
    let folders = [
        ("socket", kubelet(&format!("plugins/{name}")).into()),
        ("registry", kubelet("plugins_registry").into()),
        ("pods", kubelet("pods").into()),
        ("storage", world.storage_folder()),
    ];
    let volumes =
        folders.map(|(name, path)| json!({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}));
    // With this much grace, the pod goes in time only if each container's PID 1 heeds SIGTERM.
    let spec = json!({"serviceAccountName": POD, "terminationGracePeriodSeconds": 3600, "containers": containers, "volumes": volumes});
    api.create("Pod", POD, json!({"spec": spec})).await
}

fn driver_command(name: &str) -> Result<Value> {
    let Some(program) = hostpath_programs().into_iter().next() else {
        return Ok(json!(["/test-driver", name, "/csi/csi.sock", "/storage"]));
    };
    let program = format!("/{}", program.file_name().context("no file name")?.display());
    Ok(json!([
        program,
        format!("--drivername={name}"),
        "--endpoint=unix:///csi/csi.sock",
        "--nodeid=node",
        "--statedir=/storage",
        "--enable-attach"
    ]))
}
