//! Brings up a throw-away cluster and takes a volume and a snapshot through their whole lives.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::{Context, Result};
use outrigger_e2e::{
    binaries::Binaries,
    cluster::{
        Plane,
        node::{self, Node},
    },
    driver_pod,
    life_cycle::{self, Narrator},
    process, snapshot_life,
    world::World,
};

const METRIC: &str = "csi_sidecar_duration_seconds";

#[tokio::main]
async fn main() -> Result<ExitCode> {
    let binaries = if node::is_inside() { Binaries::locate()? } else { Binaries::build(&[])? };
    if !node::is_inside() {
        match node::check() {
            Ok(()) => {
                let status = process::spawn_tended(&mut node::enter(&binaries.own("demo"))?)?.wait()?;
                return Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
            }
            Err(reason) => println!("No kubelet and no pods this time: {reason:#}."),
        }
    }

    println!("Starting Kubernetes...");
    let mut narrator =
        Narrator::new(|step, took: std::time::Duration| println!("{:6.2} s  {step}", took.as_secs_f64()));
    let node = if node::is_inside() { Some(Node::start(&binaries).await?) } else { None };
    let plane = match &node {
        Some(node) => node.plane.clone(),
        None => Plane::on_loopback().await?.into(),
    };
    let world = World::new(plane, &binaries).await?;
    narrator.done(if node.is_some() { "The control plane and a node are ready" } else { "The control plane is ready" });
    let live = async {
        if node.is_some() {
            return driver_pod::serve_one_life(&world, &mut narrator).await;
        }
        let mut metrics = life_cycle::on_control_plane(&world, &mut narrator).await?;
        metrics.push(snapshot_life::on_control_plane(&world, &mut narrator).await?);
        Ok(metrics)
    };
    let lived = live.await;
    let metrics =
        lived.with_context(|| world.logs().iter().map(|log| process::tail(log)).collect::<Vec<_>>().join("\n"))?;

    println!("\nThe sidecars' calls, from their /metrics:");
    let series = metrics
        .iter()
        .flat_map(|text| text.lines())
        .filter(|line| line.starts_with(METRIC) && (line.contains("Volume\"") || line.contains("Snapshot\"")));
    let by_call: BTreeMap<_, _> = series
        .filter(|line| !line.contains("_bucket"))
        .map(|line| ((line.split(['{', '}']).nth(1), line), line))
        .collect();
    by_call.values().for_each(|line| println!("{line}"));
    Ok(ExitCode::SUCCESS)
}
