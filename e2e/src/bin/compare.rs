//! Plays seeded histories on upstream's sidecars and on ours, and exits 1 if ours end worse.

use std::{collections::BTreeMap, fs, path::PathBuf, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};
use outrigger_e2e::{
    binaries::Binaries,
    compare::{self, BATCH, Finding, History, Makes, Recording},
};

const USAGE: &str = "usage: compare [--seeds=N,FIRST-LAST,...] [--jobs=N] [--traces=FOLDER] [--print | --record=FILE]";

struct Options {
    seeds: Vec<u64>,
    /// How many batches are played at once.
    jobs: usize,
    traces: Option<PathBuf>,
    record: Option<PathBuf>,
    only_prints: bool,
}

impl Options {
    fn parse() -> Result<Self> {
        let mut options = Self { seeds: (0..1000).collect(), jobs: 2, traces: None, record: None, only_prints: false };
        for argument in std::env::args().skip(1) {
            match argument.split_once('=').unwrap_or((&argument, "")) {
                ("--seeds", seeds) => options.seeds = parse_seeds(seeds).context(USAGE)?,
                ("--jobs", jobs) => options.jobs = jobs.parse::<usize>().context(USAGE)?.max(1),
                ("--traces", folder) => options.traces = Some(folder.into()),
                ("--record", file) => options.record = Some(file.into()),
                ("--print", "") => options.only_prints = true,
                _ => bail!(USAGE),
            }
        }
        Ok(options)
    }

    fn write_traces(&self, finding: &Finding) -> Result<()> {
        let Some(folder) = &self.traces else { return Ok(()) };
        let text = format!("{finding}\n\nUpstream:\n{}\n\nOurs:\n{}\n", finding.upstream_trace, finding.our_trace);
        fs::create_dir_all(folder)?;
        Ok(fs::write(folder.join(format!("{}.txt", finding.history.seed)), text)?)
    }
}

fn parse_seeds(list: &str) -> Result<Vec<u64>> {
    let mut seeds = Vec::new();
    for part in list.split(',') {
        let (from, to) = part.split_once('-').unwrap_or((part, part));
        seeds.extend(from.parse::<u64>()?..=to.parse()?);
    }
    seeds.sort_unstable();
    seeds.dedup();
    Ok(seeds)
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse()?;
    let histories: Vec<_> = options.seeds.iter().copied().map(History::of).collect();
    if options.only_prints {
        histories.iter().for_each(|history| println!("{history}\n"));
        return Ok(());
    }
    let ours = Binaries::build_unless_given()?;
    let upstream = ours.upstreams().context("OUTRIGGER_UPSTREAM must name a folder of upstream's sidecars")?;
    if let Some(file) = &options.record {
        return Ok(fs::write(file, Recording::make(&upstream, &histories).await?)?);
    }
    run(&options, &Makes { upstream, ours }, &histories).await
}

async fn run(options: &Options, makes: &Makes, histories: &[History]) -> Result<()> {
    let started = Instant::now();
    let batches = histories.chunk_by(|one, next| one.seed / BATCH == next.seed / BATCH);
    let mut reports =
        stream::iter(batches).map(|batch| compare::compare(makes, batch.to_vec())).buffer_unordered(options.jobs);
    let mut findings = 0;
    let mut races = 0;
    let mut intended = BTreeMap::<_, Vec<u64>>::new();
    while let Some(report) = reports.next().await {
        let report = report?;
        for (label, list) in [("DIFFERENT", &report.findings), ("A race", &report.races)] {
            for finding in list {
                println!("{label}, {finding}\n");
                options.write_traces(finding)?;
            }
        }
        findings += report.findings.len();
        races += report.races.len();
        for (what, seeds) in report.intended {
            intended.entry(what).or_default().extend(seeds);
        }
    }
    for (what, seeds) in intended {
        println!("Intended, in {} histories such as {:?}: {what}", seeds.len(), &seeds[..seeds.len().min(3)]);
    }
    println!(
        "{} histories in {} s: {findings} differ, and {races} raced",
        histories.len(),
        started.elapsed().as_secs()
    );
    ensure!(findings == 0, "ours end worse than upstream's");
    Ok(())
}
