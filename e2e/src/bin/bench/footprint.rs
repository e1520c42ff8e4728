//! Memory and start-up time as the cluster grows. Half of its volumes are another driver's.

use std::time::{Duration, Instant};

use anyhow::Result;
use http::Method;
use outrigger_e2e::{
    api::{Object, text},
    binaries::Binaries,
    cluster::Plane,
    process::cpu_seconds,
    proxy::Verdict,
    roles::Role,
    sidecar::Sidecar,
    wait::{self, many},
    world::World,
};
use serde_json::{Value, json};

use crate::{
    figures::{Figures, Side, real},
    lists,
    volumes::{add_node, add_pair, add_volume, pending_claim},
};

const DELETES: u32 = 100;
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
        let is_largest = counts.last() == Some(&size);
        for (side, binaries) in sides {
            world.binaries = binaries.clone();
            let mut note =
                |name: &str, value, unit| figures.note(*side, &format!("{name}, {size} volumes"), value, unit);
            let name = format!("{side:?}-{size}").to_lowercase();
            let mut sidecars = Vec::new();
            for round in 0..STARTS {
                sidecars.clear();
                let api_server_before = cpu_seconds(world.plane.api_server_id())?;
                let times = serve_one_each(&world, *side, &key, &format!("{name}-{round}"), &mut sidecars).await?;
                note("Start to first result, summed", times.iter().sum(), "s")?;
                for (role, time) in Role::ALL.into_iter().zip(times).filter(|_| size >= CLOSE_LOOK) {
                    note(&format!("In that, {}", role.program()), time, "s")?;
                }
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
            for (role, sidecar) in Role::ALL.into_iter().zip(&sidecars).filter(|_| is_largest) {
                note(&format!("Of that, {}", role.program()), sidecar.mebibytes("VmHWM")?, "MiB")?;
            }
            if size == CLOSE_LOOK {
                let before = total_cpu(&sidecars)?;
                tokio::time::sleep(IDLE_TIME).await;
                note("Idle CPU", (total_cpu(&sidecars)? - before) * 1000. / IDLE_TIME.as_secs_f64(), "ms/s")?;
            }
            if is_largest {
                let (time, lists) = delete_in_turn(&world, &key, &name).await?;
                note(&format!("Each of {DELETES} deletes in turn"), time.as_secs_f64(), "s")?;
                note("In those, whole lists of attachments", real(lists), "")?;
            }
            drop(sidecars);
            if is_largest {
                note("Leaders killed to standbys' results", fail_over(&world, &key, &name).await?.as_secs_f64(), "s")?;
            }
            if *side == Side::Ours {
                note("Peak memory of one node's provisioner", on_one_node(&world, &key, size).await?, "MiB")?;
            }
            if *side == Side::Ours && size == CLOSE_LOOK {
                note("Peak memory in a relist over steady memory", relist(&world).await?, "")?;
            }
        }
    }
    lists::measure(&world, loaded, figures).await
}

fn total(sidecars: &[Sidecar], field: &str) -> Result<f64> {
    sidecars.iter().map(|sidecar| sidecar.mebibytes(field)).sum()
}

fn total_cpu(sidecars: &[Sidecar]) -> Result<f64> {
    sidecars.iter().map(|sidecar| cpu_seconds(sidecar.id())).sum()
}

/// A result that a controller owes: the object, the field, and the value that the field is to get.
type Owed = (Object, &'static str, Value);

/// Makes one request for each controller.
async fn request_one_each(world: &World, key: &str, name: &str) -> Result<[Owed; 3]> {
    let (claim, volume) = add_pair(world, key, name, &world.driver_name(), "n0").await?;
    world.driver.storage().add(&format!("id-{}", volume.name), 1 << 30)?;
    claim.patch(json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}})).await?;
    Ok([
        (pending_claim(world, &format!("{name}-new"), json!({})).await?, "/kind", json!("PersistentVolume")),
        (world.attachment(name, &volume, "n0").await?, "/status/attached", json!(true)),
        (claim, "/status/capacity/storage", json!("2Gi")),
    ])
}

async fn until_served((object, pointer, value): Owed, sidecars: &[Sidecar]) -> Result<()> {
    while object.get().await?.is_none_or(|found| found.pointer(pointer) != Some(&value)) {
        sidecars.iter().try_for_each(|sidecar| sidecar.ensure_running())?;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}

/// Starts the controllers one after another, each with one request waiting. Gives each one's time to serve it.
async fn serve_one_each(
    world: &World,
    side: Side,
    key: &str,
    name: &str,
    sidecars: &mut Vec<Sidecar>,
) -> Result<Vec<f64>> {
    let mut times = Vec::new();
    for (role, owed) in Role::ALL.into_iter().zip(request_one_each(world, key, name).await?) {
        let started = Instant::now();
        sidecars.push(world.launch(role).await?.spawn()?);
        until_served(owed, sidecars).await?;
        times.push(started.elapsed().as_secs_f64());
        // Ours may serve before its lists end, and the rest of those counts towards the CPU and the memory.
        if let (Side::Ours, Some(sidecar)) = (side, sidecars.last()) {
            wait::until("the first lists to end", || sidecar.log().contains("\"Started\"")).await?;
        }
    }
    Ok(times)
}

/// Kills the three leaders at once, as the loss of their node would. Gives the time until each standby has served.
async fn fail_over(world: &World, key: &str, name: &str) -> Result<Duration> {
    let replicas = async |host| {
        many(Role::ALL.len(), async |role| {
            world.launch(Role::ALL[role]).await?.flags("--leader-election").on_host(host).start().await
        })
        .await
    };
    let leaders = replicas("leader").await?;
    for owed in request_one_each(world, key, &format!("{name}-led")).await? {
        until_served(owed, &leaders).await?;
    }
    let standbys = replicas("standby").await?;
    // A standby counts a Lease's duration from when it first saw it, which must be before the leader's end.
    tokio::time::sleep(IDLE_TIME).await;
    leaders.iter().for_each(|leader| leader.kill());
    let killed = Instant::now();
    for owed in request_one_each(world, key, &format!("{name}-taken")).await? {
        until_served(owed, &standbys).await?;
    }
    let time = killed.elapsed();
    drop(standbys);
    let leases = world.api.collection("Lease");
    world.api.call(Method::DELETE, &leases, None).await?;
    Ok(time)
}

/// Deletes volumes one after another. Gives the time for each, and how often all attachments were listed meanwhile.
async fn delete_in_turn(world: &World, key: &str, name: &str) -> Result<(Duration, usize)> {
    let whole_lists = || {
        let is_whole = |request: &&Value| {
            let (_, query) = text(&request["requestURI"]).split_once("/volumeattachments?").unwrap_or_default();
            let is_probe = query.split('&').any(|part| ["limit=1", "limit=500"].contains(&part));
            request["verb"] == "list" && !query.is_empty() && !is_probe && !query.contains("continue=")
        };
        anyhow::Ok(world.plane.audit(&world.name)?.iter().filter(is_whole).count())
    };
    let (before, started) = (whole_lists()?, Instant::now());
    for number in 0..DELETES {
        delete_one(world, key, &format!("{name}-turn-{number}")).await?;
    }
    Ok((started.elapsed() / DELETES, whole_lists()? - before))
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
        let whole = || proxy.seen(&["limit=10000"]).len() + proxy.seen(&["resourceVersion=0"]).len();
        let listed = || whole() - proxy.seen(&["continue="]).len();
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
