//! Runs the soak against release builds, and exits 1 on any violation.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use outrigger_e2e::{
    binaries::Binaries,
    cluster::Plane,
    soak::{self, Plan, Tally},
    world::World,
};

#[tokio::main]
async fn main() -> Result<()> {
    let mut plan = Plan { seed: 1, duration: Duration::from_mins(20), lives: 5000, faults: 500, has_leases: true };
    for argument in std::env::args().skip(1) {
        match argument.split_once('=').unwrap_or((&argument, "")) {
            ("--seed", seed) => plan.seed = seed.parse()?,
            ("--seconds", seconds) => plan.duration = Duration::from_secs(seconds.parse()?),
            ("--without-leases", "") => plan.has_leases = false,
            _ => bail!("usage: soak [--seed=N] [--seconds=N] [--without-leases]"),
        }
    }
    let binaries = Binaries::build_to_ship()?;
    let mut world = World::new(Plane::on_loopback().await?.into(), &binaries).await?;
    let started = Instant::now();
    let line = |tally: &Tally| {
        let Tally { lives, faults, api_restarts, spoilt_replies, violations, .. } = tally;
        format!(
            "{} s: {lives} lives, {faults} faults ({api_restarts} API server restarts), {spoilt_replies} spoilt replies, {} violations",
            started.elapsed().as_secs(),
            violations.len()
        )
    };
    let progress = |tally: &Tally| {
        if tally.faults.is_multiple_of(25) {
            eprintln!("{}", line(tally));
        }
    };
    let tally = soak::run(&mut world, plan, progress).await?;
    tally.violations.iter().for_each(|violation| println!("{violation}"));
    let Tally { terms, upstream_calls, reused_names, imports, restored_leases, orphans, warned, .. } = tally;
    println!("{}, in {terms} terms, with {upstream_calls} calls by upstream", line(&tally));
    println!("{reused_names} reused names, {imports} imports, {restored_leases} restored Leases");
    println!("{} snapshots, and {} restores", tally.snapshots, tally.restores);
    println!("{orphans} orphans, and {warned} volumes that only a warning names");
    ensure!(tally.violations.is_empty(), "the soak with seed {} found violations", plan.seed);
    world.check_conduct()
}
