//! Memory and start-up time as the cluster grows. Half of its volumes are another driver's.

use std::time::{Duration, Instant};

use anyhow::Result;
use outrigger_e2e::{
    api::{Object, merged},
    binaries::Binaries,
    cluster::Plane,
    process::cpu_seconds,
    proxy::Verdict,
    roles::Role,
    sidecar::Sidecar,
    wait::many,
    world::World,
};
use serde_json::{Value, json};

use crate::figures::{Figures, Side};

const VOLUMES_PER_NODE: usize = 10;
const OTHER_DRIVER: &str = "other.outrigger.test";
const IDLE_TIME: Duration = Duration::from_secs(15);
/// The size at which the slower measurements are made too.
const CLOSE_LOOK: usize = 10_000;
/// The start is timed this often, because one garbage collection in the API server can add a second.
const STARTS: usize = 5;

pub async fn measure(sides: &[(Side, Binaries)], counts: &[usize], figures: &mut Figures) -> Result<()> {
    let mut world = World::new(Plane::on_loopback().await?.into(), &sides[0].1).await?;
    world.class(json!({})).await?;
    world.api.object("ServiceAccount", "default").until("the default account", |_| true).await?;
    // The objects are written as they would settle, so the controllers would only compete for the machine.
    world.plane.stop_controllers();
    let key = world.enable_topology();
    add_node(&world, &key, 0).await?;
    for role in Role::ALL {
        world.kubeconfig(role).await?;
    }

    let mut loaded = 0;
    for size in [0].iter().chain(counts).copied() {
        for first in (loaded..size).step_by(1000) {
            eprintln!("Loading: {first} of {size} volumes");
            many(1000.min(size - first), async |offset| add_volume(&world, &key, first + offset).await).await?;
        }
        loaded = size;
        for (side, binaries) in sides {
            world.binaries = binaries.clone();
            let mut note =
                |name: &str, value, unit| figures.note(*side, &format!("{name}, {size} volumes"), value, unit);
            let name = format!("{side:?}-{size}").to_lowercase();
            let mut sidecars = Vec::new();
            for round in 0..STARTS {
                sidecars.clear();
                let api_server_before = cpu_seconds(world.plane.api_server_id())?;
                let time = serve_one_each(&world, &key, &format!("{name}-{round}"), &mut sidecars).await?;
                note("Start to first result, summed", time.as_secs_f64(), "s")?;
                note("In that, the controllers' CPU", total_cpu(&sidecars)?, "s")?;
                note(
                    "In that, the API server's CPU",
                    cpu_seconds(world.plane.api_server_id())? - api_server_before,
                    "s",
                )?;
            }
            note("Peak memory of the controllers", total(&sidecars, "VmHWM")?, "MiB")?;
            delete_one(&world, &key, &name).await?;
            note("The same after a delete", total(&sidecars, "VmHWM")?, "MiB")?;
            for (role, sidecar) in Role::ALL.into_iter().zip(&sidecars).filter(|_| counts.last() == Some(&size)) {
                note(&format!("Of that, {}", role.program()), sidecar.mebibytes("VmHWM")?, "MiB")?;
            }
            if size == CLOSE_LOOK {
                let before = total_cpu(&sidecars)?;
                tokio::time::sleep(IDLE_TIME).await;
                note("Idle CPU", (total_cpu(&sidecars)? - before) * 1000. / IDLE_TIME.as_secs_f64(), "ms/s")?;
            }
            drop(sidecars);
            if *side == Side::Ours {
                note("Peak memory of one node's provisioner", on_one_node(&world, &key, size).await?, "MiB")?;
            }
            if *side == Side::Ours && size == CLOSE_LOOK {
                note("Peak memory in a relist over steady memory", relist(&world).await?, "")?;
            }
        }
    }
    Ok(())
}

fn total(sidecars: &[Sidecar], field: &str) -> Result<f64> {
    sidecars.iter().map(|sidecar| sidecar.mebibytes(field)).sum()
}

fn total_cpu(sidecars: &[Sidecar]) -> Result<f64> {
    sidecars.iter().map(|sidecar| cpu_seconds(sidecar.id())).sum()
}

async fn add_node(world: &World, key: &str, number: usize) -> Result<()> {
    let (name, host) = (format!("n{number}"), world.own(&format!("n{number}")));
    let labels =
        json!({key: name, "kubernetes.io/hostname": host, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"});
    world.api.create("Node", &host, json!({"metadata": {"labels": labels}})).await?;
    world.csi_node(&name, &[key]).await.map(drop)
}

/// A bound PV and its claim. Gives both.
pub async fn add_pair(world: &World, key: &str, name: &str, driver: &str, node: &str) -> Result<(Object, Object)> {
    let (api, volume_name) = (&world.api, format!("pvc-{:036x}", fastrand::u128(..)));
    let marks = json!({"pv.kubernetes.io/bind-completed": "yes", "volume.kubernetes.io/storage-provisioner": driver});
    let spec = json!({"storageClassName": world.own("class"), "accessModes": ["ReadWriteOnce"]});
    let claim = json!({"metadata": {"annotations": marks}, "spec": {"volumeName": volume_name}});
    let claim = world.claim(name, claim).await?;
    let stored = claim
        .patch_status(json!({"phase": "Bound", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}}))
        .await?;

    let finalizers = [
        "external-provisioner.volume.kubernetes.io/finalizer".into(),
        format!("external-attacher/{}", driver.replace('.', "-")),
    ];
    let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [node]}]}]}});
    let own = json!({
        "capacity": {"storage": "1Gi"},
        "claimRef": {"kind": "PersistentVolumeClaim", "namespace": world.name, "name": name, "uid": stored["metadata"]["uid"]},
        "csi": {"driver": driver, "volumeHandle": format!("id-{volume_name}"), "fsType": "ext4", "volumeAttributes": {"pool": "main"}},
        "nodeAffinity": affinity,
        "persistentVolumeReclaimPolicy": "Delete",
    });
    let metadata = json!({"annotations": {"pv.kubernetes.io/provisioned-by": driver}, "finalizers": finalizers});
    let volume =
        api.create("PersistentVolume", &volume_name, json!({"metadata": metadata, "spec": merged(spec, own)})).await?;
    volume.patch_status(json!({"phase": "Bound"})).await?;
    Ok((claim, volume))
}

/// With its claim, its attachment and its pod, and for every tenth a node.
async fn add_volume(world: &World, key: &str, number: usize) -> Result<()> {
    let (name, node) = (format!("data-{number}"), format!("n{}", number / VOLUMES_PER_NODE));
    let driver = if number.is_multiple_of(2) { world.driver_name() } else { OTHER_DRIVER.into() };
    if number > 0 && number.is_multiple_of(VOLUMES_PER_NODE) {
        add_node(world, key, number / VOLUMES_PER_NODE).await?;
    }
    let (_, volume) = add_pair(world, key, &name, &driver, &node).await?;
    let metadata = json!({
        "annotations": {"csi.alpha.kubernetes.io/node-id": format!("id-{node}")},
        "finalizers": [format!("external-attacher/{}", driver.replace('.', "-"))],
    });
    let spec =
        json!({"attacher": driver, "nodeName": world.own(&node), "source": {"persistentVolumeName": volume.name}});
    let attachment = world
        .api
        .create("VolumeAttachment", &format!("csi-{number:064x}"), json!({"metadata": metadata, "spec": spec}))
        .await?;
    attachment.patch_status(json!({"attached": true, "attachmentMetadata": {"devicePath": "/dev/sdb"}})).await?;
    let container = json!({"name": "main", "image": "app:1", "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
    let pod = json!({"spec": {"nodeName": world.own(&node), "containers": [container], "volumes": volumes}});
    world.api.create("Pod", &name, pod).await.map(drop)
}

async fn pending_claim(world: &World, name: &str, special: Value) -> Result<Object> {
    let addressed =
        json!({"metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": world.driver_name()}}});
    world.future_volume(&world.claim(name, merged(addressed, special)).await?).await
}

/// Starts the controllers one after another, each with one request waiting. Gives the time until all were served.
async fn serve_one_each(world: &World, key: &str, name: &str, sidecars: &mut Vec<Sidecar>) -> Result<Duration> {
    let (claim, volume) = add_pair(world, key, name, &world.driver_name(), "n0").await?;
    world.driver.storage().add(&format!("id-{}", volume.name), 1 << 30)?;
    claim.patch(json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}})).await?;
    let results = [
        (pending_claim(world, &format!("{name}-new"), json!({})).await?, "/kind", json!("PersistentVolume")),
        (world.attachment(name, &volume, "n0").await?, "/status/attached", json!(true)),
        (claim, "/status/capacity/storage", json!("2Gi")),
    ];
    let started = Instant::now();
    for (role, (object, pointer, value)) in Role::ALL.into_iter().zip(results) {
        sidecars.push(world.launch(role).await?.spawn()?);
        while object.get().await?.is_none_or(|found| found.pointer(pointer) != Some(&value)) {
            sidecars.iter().try_for_each(|sidecar| sidecar.ensure_running())?;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
    Ok(started.elapsed())
}

/// Our provisioner lists the attachments only then.
async fn delete_one(world: &World, key: &str, name: &str) -> Result<()> {
    let (_, volume) = add_pair(world, key, &format!("{name}-old"), &world.driver_name(), "n0").await?;
    volume.patch_status(json!({"phase": "Released"})).await?;
    volume.until("the delete", |volume| volume["metadata"]["deletionTimestamp"].is_string()).await.map(drop)
}

async fn on_one_node(world: &World, key: &str, size: usize) -> Result<f64> {
    world.driver.storage().node_topology = [(key.into(), "n0".into())].into();
    let selected = json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "n0"}}});
    let volume = pending_claim(world, &format!("local-{size}"), selected).await?;
    let provisioner =
        world.launch(Role::Provisioner).await?.flags("--node-deployment").env("NODE_NAME", "n0").spawn()?;
    volume.until("the PV", |_| true).await?;
    delete_one(world, key, &format!("local-{size}")).await?;
    provisioner.mebibytes("VmHWM")
}

/// Has every watch expire once.
async fn relist(world: &World) -> Result<f64> {
    let (mut steady, mut peak) = (0., 0.);
    for role in Role::ALL {
        let (sidecar, proxy) = world.start_behind_proxy(role, "").await?;
        let settle = async || {
            let mut last = usize::MAX;
            while std::mem::replace(&mut last, proxy.seen(&[]).len()) != last {
                tokio::time::sleep(Duration::from_secs(3)).await;
            }
        };
        settle().await;
        steady += sidecar.mebibytes("VmRSS")?;
        let listed = || proxy.seen(&["limit=10000"]).len() - proxy.seen(&["continue="]).len();
        let (lists, mut expired) = (listed(), std::collections::HashSet::new());
        proxy.judge(move |line| match line.split_once("?watch=true") {
            Some((resource, _)) if expired.insert(resource.to_owned()) => Verdict::Refuse(410),
            _ => Verdict::Pass,
        });
        proxy.cut_connections();
        settle().await;
        anyhow::ensure!(lists > 0 && listed() >= 2 * lists, "not everything was listed again");
        peak += sidecar.mebibytes("VmHWM")?;
    }
    Ok(peak / steady)
}
