//! One volume's whole life, told step by step. The demo prints it; scenarios check it.

use std::{
    env, fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};

use crate::{
    api::{Object, text},
    cluster::{IMAGE, node},
    roles::{self, Role},
    wait,
    world::World,
};

/// Runs the life cycle against a driver that is not ours: kubernetes-csi's `hostpathplugin`, then the programs that
/// it calls (`mount` and `umount`), separated as in `PATH`.
const DRIVER_VARIABLE: &str = "OUTRIGGER_HOSTPATH_DRIVER";
const POD: &str = "driver";
const GREETING: &str = "written by the first pod";

/// Is told of each step when it is done, and how long it took.
pub struct Narrator<F> {
    tell: F,
    since: Instant,
}

impl<F: FnMut(&str, Duration)> Narrator<F> {
    pub fn new(tell: F) -> Self {
        Self { tell, since: Instant::now() }
    }

    pub fn done(&mut self, step: &str) {
        (self.tell)(step, std::mem::replace(&mut self.since, Instant::now()).elapsed());
    }
}

/// On a real node, with the driver and the sidecars in a pod. Gives each sidecar's metrics.
pub async fn on_node(world: &World, narrator: &mut Narrator<impl FnMut(&str, Duration)>) -> Result<Vec<String>> {
    let pod = deploy(world).await?;
    let outcome = live_on_node(world, &pod, narrator).await;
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

async fn live_on_node(world: &World, pod: &Object, narrator: &mut Narrator<impl FnMut(&str, Duration)>) -> Result<()> {
    let api = &world.api;
    let is_ready = |pod: &Value| {
        pod["status"]["containerStatuses"].as_array().is_some_and(|all| all.iter().all(|it| it["ready"] == true))
    };
    pod.until("the driver's pod to be ready", is_ready).await?;
    api.object("CSINode", node::NAME).until_field("/spec/drivers/0/name", world.driver_name()).await?;
    narrator.done("csi-node-driver-registrar registered the driver with the kubelet");

    world.class(json!({})).await?;
    let claim = world.claim("data", json!({})).await?;
    let volume = world.bound(&claim).await?;
    ensure!(stored(world) == 1, "the storage has no volume");
    narrator.done("csi-provisioner created a 1Gi volume for a claim");

    let source = json!({"persistentVolumeClaim": {"claimName": claim.name}});
    let writer = world.pod("writer", source.clone(), &["write", "/data/greeting", GREETING], json!({})).await?;
    api.until_listed("VolumeAttachment", "the attachment", |all| all.iter().any(|it| it["status"]["attached"] == true))
        .await?;
    narrator.done("csi-attacher attached it to the node");
    let is_written = || {
        fs::read_dir(storage(world))
            .into_iter()
            .flatten()
            .flatten()
            .any(|volume| volume.path().join("greeting").exists())
    };
    wait::until("the pod's file", is_written).await?;
    narrator.done("A pod mounted it and wrote a file");

    grow(&claim).await?;
    narrator.done("csi-resizer and the kubelet grew it to 2Gi while it was mounted");

    writer.delete_and_wait().await?;
    let reader = world.pod("reader", source, &["expect", "/data/greeting", GREETING], json!({})).await?;
    reader.until_field("/status/phase", "Succeeded").await?;
    narrator.done("A second pod read the file");

    reader.delete_and_wait().await?;
    api.until_listed("VolumeAttachment", "the detach", <[Value]>::is_empty).await?;
    narrator.done("csi-attacher detached it");

    claim.delete().await?;
    volume.until_gone().await?;
    ensure!(stored(world) == 0, "the volume is still in the storage");
    narrator.done("csi-provisioner deleted it, and the storage is empty");

    let inline = json!({"csi": {"driver": world.driver_name()}});
    let scratch = world.pod("scratch", inline, &["write", "/data/greeting", GREETING], json!({})).await?;
    wait::until("the pod's file", is_written).await?;
    ensure!(
        api.list("VolumeAttachment").await?.is_empty() && api.list("PersistentVolume").await?.is_empty(),
        "a controller took part"
    );
    scratch.delete_and_wait().await?;
    wait::until("the inline volume to go", || stored(world) == 0).await?;
    narrator.done("A pod's inline volume came and went without the controllers");
    Ok(())
}

/// Without a node, the controllers run as processes and the attachment is made by hand. Gives their metrics.
pub async fn on_control_plane(
    world: &World,
    narrator: &mut Narrator<impl FnMut(&str, Duration)>,
) -> Result<Vec<String>> {
    let mut sidecars = Vec::new();
    for role in Role::ALL {
        sidecars.push(world.start(role, "--leader-election").await?);
    }
    world.class(json!({})).await?;
    world.csi_node("node", &[]).await?;
    narrator.done("The three controllers met the driver");

    let claim = world.claim("data", json!({})).await?;
    let volume = world.bound(&claim).await?;
    ensure!(stored(world) == 1, "the storage has no volume");
    narrator.done("csi-provisioner created a 1Gi volume for a claim");

    let attachment = world.attachment("data", &volume, "node").await?;
    attachment.until_field("/status/attached", true).await?;
    narrator.done("csi-attacher attached it to a node");

    grow(&claim).await?;
    narrator.done("csi-resizer grew it to 2Gi");

    attachment.delete_and_wait().await?;
    narrator.done("csi-attacher detached it");

    claim.delete().await?;
    volume.until_gone().await?;
    ensure!(stored(world) == 0, "the volume is still in the storage");
    narrator.done("csi-provisioner deleted it, and the storage is empty");
    sidecars.iter().map(|sidecar| Ok(sidecar.get("/metrics")?.1)).collect()
}

async fn grow(claim: &Object) -> Result<Value> {
    claim.patch(json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}})).await?;
    claim.until_field("/status/capacity/storage", "2Gi").await
}

fn storage(world: &World) -> PathBuf {
    world.folder.join("volumes")
}

fn stored(world: &World) -> usize {
    fs::read_dir(storage(world)).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir()).count()
}

/// The sidecars, with their HTTP ports.
fn programs() -> impl Iterator<Item = (&'static str, u16)> {
    Role::ALL.map(Role::program).into_iter().chain(["csi-node-driver-registrar", "livenessprobe"]).zip(8080..)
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
    for role in Role::ALL {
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
        containers.push(json!({
            "name": program,
            "image": IMAGE,
            "command": [format!("/{program}"), "--csi-address=/csi/csi.sock", format!("--http-endpoint=:{port}"), own_flag],
            "securityContext": {"readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]}},
            "volumeMounts": [socket, {"name": "registry", "mountPath": "/registration"}],
        }));
    }
    let folders = [
        ("socket", kubelet(&format!("plugins/{name}")).into()),
        ("registry", kubelet("plugins_registry").into()),
        ("pods", kubelet("pods").into()),
        ("storage", storage(world)),
    ];
    let volumes =
        folders.map(|(name, path)| json!({"name": name, "hostPath": {"path": path, "type": "DirectoryOrCreate"}}));
    // With this much grace, the pod goes in time only if each container's PID 1 heeds SIGTERM.
    let spec = json!({"serviceAccountName": POD, "terminationGracePeriodSeconds": 3600, "containers": containers, "volumes": volumes});
    api.create("Pod", POD, json!({"spec": spec})).await
}

pub(crate) fn hostpath_programs() -> Vec<PathBuf> {
    env::var_os(DRIVER_VARIABLE).iter().flat_map(env::split_paths).collect()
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
