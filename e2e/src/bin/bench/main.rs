//! Measures release builds on a real control plane, beside upstream's if `OUTRIGGER_UPSTREAM` names their folder.

mod burst;
mod figures;
mod footprint;
mod lists;
mod node;
mod replay;
mod snapshots;
mod volumes;
mod watch;

use std::path::PathBuf;

use anyhow::{Result, bail};
use outrigger_e2e::binaries::Binaries;

use self::figures::{Figures, Side};

const USAGE: &str = "usage: bench [--only=node,alone,burst,churn,footprint,snapshots] [--volumes=5000,10000,50000] \
    [--snapshots=2000,5000,20000] [--output=FOLDER]";

#[tokio::main]
async fn main() -> Result<()> {
    let (mut parts, mut counts) = ("node,alone,burst,churn,footprint,snapshots".to_owned(), vec![5000, 10_000, 50_000]);
    let mut snapshot_counts = vec![2000, 5000, 20_000];
    let mut output = PathBuf::from("target/bench");
    for argument in std::env::args().skip(1) {
        match argument.split_once('=') {
            Some(("--only", list)) => parts = list.into(),
            Some(("--volumes", list)) => counts = list.split(',').map(str::parse).collect::<Result<_, _>>()?,
            Some(("--snapshots", list)) => {
                snapshot_counts = list.split(',').map(str::parse).collect::<Result<_, _>>()?;
            }
            Some(("--output", folder)) => output = folder.into(),
            _ => bail!(USAGE),
        }
    }
    let ours = Binaries::build_to_ship()?;
    let sides: Vec<_> = ours
        .upstreams()
        .map(|theirs| (Side::Upstream, theirs))
        .into_iter()
        .chain([(Side::Ours, ours.clone())])
        .collect();
    let mut figures = Figures::new(output);
    for part in parts.split(',') {
        match part {
            "node" => node::measure(&sides, &mut figures).await?,
            "alone" => burst::one_at_a_time(&sides, &mut figures).await?,
            "burst" => burst::measure(&sides, &mut figures).await?,
            "churn" => burst::churn(&ours, &mut figures).await?,
            "footprint" => footprint::measure(&sides, &counts, &mut figures).await?,
            "snapshots" => snapshots::measure(&sides, &snapshot_counts, &mut figures).await?,
            _ => bail!(USAGE),
        }
    }
    println!("\n{}", figures.table());
    Ok(())
}
