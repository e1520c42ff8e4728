//! The snapshot controller and csi-snapshotter together: one life, a burst, and a cluster that has many snapshots.

use std::time::{Duration, Instant};

use anyhow::Result;
use outrigger_e2e::{
    api::merged, binaries::Binaries, cluster::Plane, driver::ControllerRpc, roles::Role, sidecar::Sidecar, wait::many,
    world::World,
};
use serde_json::json;

use crate::{
    burst::NO_LIMIT,
    figures::{Figures, Side, real},
    volumes::add_pair,
    watch::{DELETED, phase, until_quiet},
};

const BURST: usize = 100;
const LIVES: usize = 20;
const SNAPSHOTS_PER_CLAIM: usize = 10;
/// The start is timed this often, because one garbage collection in the API server can add a second.
const STARTS: usize = 3;
const READY: &str = r#""readyToUse":true"#;

/// No part uses more snapshots than the largest of `counts`.
pub async fn measure(sides: &[(Side, Binaries)], counts: &[usize], figures: &mut Figures) -> Result<()> {
    let most = counts.iter().copied().max().unwrap_or(BURST).max(1);
    for (side, binaries) in sides {
        one_life(*side, binaries, LIVES.min(most), figures).await?;
    }
    // With no limit the machine's own speed sets the pace, and that drifts. So the sides take three turns each.
    for (limit, flags) in [("no limit", NO_LIMIT); 3].into_iter().chain([("default flags", "")]) {
        for (side, binaries) in sides {
            let count = BURST.min(most);
            let time = burst(binaries, count, flags).await?;
            figures.note(*side, &format!("{count} snapshots to ready, {limit}"), time.as_secs_f64(), "s")?;
        }
    }
    footprint(sides, counts, figures).await
}

async fn set_up(binaries: &Binaries) -> Result<World> {
    let world = World::new(Plane::on_loopback().await?.into(), binaries).await?;
    // The claims are written as they would settle, so the controllers would only compete for the machine.
    world.plane.stop_controllers();
    world.driver.storage().controller.insert(ControllerRpc::CreateDeleteSnapshot);
    world.api.define_snapshots().await?;
    world.snapshot_class(json!({})).await?;
    for role in Role::SNAPSHOTS {
        world.kubeconfig(role).await?;
    }
    Ok(world)
}

/// A bound claim whose volume the driver has. Gives the volume's ID.
async fn add_claim(world: &World, name: &str) -> Result<String> {
    let (_, volume) = add_pair(world, "zone", name, &world.driver_name(), "n0").await?;
    let id = format!("id-{}", volume.name);
    world.driver.storage().add(&id, 1 << 30)?;
    Ok(id)
}

/// Starts both programs with one new snapshot waiting. Gives them once that is ready, and how long that took.
async fn start(world: &World, name: &str, flags: &str) -> Result<(Vec<Sidecar>, Duration)> {
    add_claim(world, name).await?;
    let snapshot = world.snapshot(name, name, json!({})).await?;
    let (started, mut programs) = (Instant::now(), Vec::new());
    for role in Role::SNAPSHOTS {
        programs.push(world.launch(role).await?.flags(flags).spawn()?);
    }
    while snapshot.read().await?["status"]["readyToUse"] != true {
        programs.iter().try_for_each(|program| program.ensure_running())?;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok((programs, started.elapsed()))
}

/// The lives follow each other, so that they share no request. Lists count too.
async fn one_life(side: Side, binaries: &Binaries, lives: usize, figures: &mut Figures) -> Result<()> {
    let world = set_up(binaries).await?;
    let _programs = start(&world, "first", NO_LIMIT).await?;
    let so_far = async || {
        until_quiet(&world).await?;
        let requests = world.plane.audit(&world.name)?.iter().filter(|request| request["verb"] != "watch").count();
        anyhow::Ok([requests, world.driver.callers().len()])
    };
    let before = so_far().await?;
    for number in 0..lives {
        let name = format!("life-{number}");
        add_claim(&world, &name).await?;
        let create = async |_| world.snapshot(&name, &name, json!({})).await;
        let (snapshots, _) = phase(&world.api, "VolumeSnapshot", READY, 1, create).await?;
        phase(&world.api, "VolumeSnapshot", DELETED, 1, async |_| snapshots[0].delete().await).await?;
    }
    let after = so_far().await?;
    for (index, name) in ["API requests", "driver calls"].into_iter().enumerate() {
        let each = real(after[index] - before[index]) / real(lives);
        figures.note(side, &format!("One snapshot's life: {name}"), each, "")?;
    }
    Ok(())
}

async fn burst(binaries: &Binaries, count: usize, flags: &str) -> Result<Duration> {
    let (world, name) = (set_up(binaries).await?, |number| format!("data-{number}"));
    many(count, async |number| add_claim(&world, &name(number)).await).await?;
    let _programs = start(&world, "first", flags).await?;
    until_quiet(&world).await?;
    let started = Instant::now();
    let create = async |number| world.snapshot(&name(number), &name(number), json!({})).await;
    phase(&world.api, "VolumeSnapshot", READY, count, create).await?;
    Ok(started.elapsed())
}

async fn footprint(sides: &[(Side, Binaries)], counts: &[usize], figures: &mut Figures) -> Result<()> {
    let (mut world, mut claims) = (set_up(&sides[0].1).await?, 0);
    for size in [0].iter().chain(counts).copied() {
        while claims * SNAPSHOTS_PER_CLAIM < size {
            eprintln!("Loading: {} of {size} snapshots", claims * SNAPSHOTS_PER_CLAIM);
            let batch = (size.div_ceil(SNAPSHOTS_PER_CLAIM) - claims).min(100);
            many(batch, async |offset| add_ready_snapshots(&world, claims + offset).await).await?;
            claims += batch;
        }
        for (side, binaries) in sides {
            world.binaries = binaries.clone();
            let mut note =
                |name: &str, value, unit| figures.note(*side, &format!("{name}, {size} snapshots"), value, unit);
            for round in 0..STARTS {
                let (programs, time) = start(&world, &format!("{side:?}-{size}-{round}").to_lowercase(), "").await?;
                note("Start of both to first result", time.as_secs_f64(), "s")?;
                let peaks = programs.iter().map(|program| program.mebibytes("VmHWM")).collect::<Result<Vec<_>>>()?;
                note("Peak memory of both", peaks.iter().sum(), "MiB")?;
                for (role, peak) in Role::SNAPSHOTS.into_iter().zip(peaks).filter(|_| counts.last() == Some(&size)) {
                    note(&format!("Of that, {}", role.program()), peak, "MiB")?;
                }
            }
        }
    }
    Ok(())
}

/// A claim with its snapshots and their contents, as the two programs would leave them.
async fn add_ready_snapshots(world: &World, number: usize) -> Result<()> {
    const PREFIX: &str = "snapshot.storage.kubernetes.io/volumesnapshot";
    let claim = format!("data-{number}");
    let volume = add_claim(world, &claim).await?;
    for day in 0..SNAPSHOTS_PER_CLAIM {
        let name = format!("{claim}-nightly-{day}");
        let finalizers = [format!("{PREFIX}-as-source-protection"), format!("{PREFIX}-bound-protection")];
        let snapshot = world.snapshot(&name, &claim, json!({"metadata": {"finalizers": finalizers}})).await?;
        let uid = snapshot.uid().await?;
        let reference = json!({"apiVersion": "snapshot.storage.k8s.io/v1", "kind": "VolumeSnapshot", "namespace": world.name, "name": name, "uid": uid});
        let spec = json!({
            "driver": world.driver_name(),
            "deletionPolicy": "Delete",
            "source": {"volumeHandle": volume},
            "sourceVolumeMode": "Filesystem",
            "volumeSnapshotClassName": world.own("class"),
            "volumeSnapshotRef": reference,
        });
        let content = json!({"metadata": {"finalizers": [format!("{PREFIX}content-bound-protection")]}, "spec": spec});
        let content = world.api.create("VolumeSnapshotContent", &format!("snapcontent-{uid}"), content).await?;
        let ready = json!({"readyToUse": true});
        let status = json!({"snapshotHandle": format!("cut-snapshot-{uid}"), "creationTime": 1_700_000_000_000_000_000_u64, "restoreSize": 1 << 30});
        content.patch_status(merged(ready.clone(), status)).await?;
        let status = json!({"boundVolumeSnapshotContentName": content.name, "creationTime": "2023-11-14T22:13:20Z", "restoreSize": "1Gi"});
        snapshot.patch_status(merged(ready, status)).await?;
    }
    Ok(())
}
