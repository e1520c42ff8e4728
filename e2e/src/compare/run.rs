//! Plays a batch on both makes, and replays what differs to tell it from a race.

use std::{
    collections::BTreeMap,
    fmt::{self, Display, Formatter},
};

use anyhow::Result;

use super::{
    clauses::{Difference, differences},
    crew::Makes,
    history::History,
    play::{Outcome, play},
};
use crate::{cluster::Plane, world::World};

/// A difference counts if it shows in this many plays in a row.
pub(super) const PLAYS: usize = 3;

pub struct Finding {
    pub history: History,
    pub differences: Vec<Difference>,
    pub upstream_trace: String,
    pub our_trace: String,
}

impl Display for Finding {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}", self.history)?;
        self.differences.iter().try_for_each(|difference| write!(f, "\n   {difference}"))
    }
}

#[derive(Default)]
pub struct Report {
    pub findings: Vec<Finding>,
    /// Differences that a replay did not show again.
    pub races: Vec<Finding>,
    /// For each intended difference, the seeds that showed it.
    pub intended: BTreeMap<&'static str, Vec<u64>>,
}

/// The histories must be of one batch.
pub async fn compare(makes: &Makes, histories: Vec<History>) -> Result<Report> {
    let mut report = Report::default();
    for mut suspect in play_both(makes, histories).await? {
        for what in suspect.differences.iter().filter_map(|difference| difference.intended) {
            let seeds = report.intended.entry(what).or_default();
            seeds.push(suspect.history.seed);
            seeds.dedup();
        }
        suspect.differences.retain(|difference| difference.intended.is_none());
        if !suspect.differences.is_empty() {
            report.findings.push(suspect);
        }
    }
    for _ in 1..PLAYS {
        let suspects = std::mem::take(&mut report.findings);
        let replays = play_both(makes, suspects.iter().map(|suspect| suspect.history.clone()).collect()).await?;
        for (suspect, mut replay) in suspects.into_iter().zip(replays) {
            replay.differences.retain(|difference| difference.intended.is_none());
            replay
                .differences
                .retain(|new| suspect.differences.iter().any(|old| (old.kind, &old.name) == (new.kind, &new.name)));
            if replay.differences.is_empty() {
                report.races.push(suspect);
            } else {
                report.findings.push(replay);
            }
        }
    }
    Ok(report)
}

/// Gives one entry for each history, in their order.
async fn play_both(makes: &Makes, histories: Vec<History>) -> Result<Vec<Finding>> {
    if histories.is_empty() {
        return Ok(Vec::new());
    }
    let reference = Makes::only(&makes.upstream);
    let (upstream, ours) = tokio::try_join!(play_afresh(&reference, &histories), play_afresh(makes, &histories))?;
    let finding = |history: History| {
        let upstream = &upstream[&history.seed];
        let ours = &ours[&history.seed];
        Finding {
            differences: differences(&history, &upstream.end, &ours.end),
            history,
            upstream_trace: upstream.trace.clone(),
            our_trace: ours.trace.clone(),
        }
    };
    Ok(histories.into_iter().map(finding).collect())
}

/// Plays on a control plane of its own, because a cluster has room for one snapshot controller.
pub(super) async fn play_afresh(makes: &Makes, histories: &[History]) -> Result<BTreeMap<u64, Outcome>> {
    let world = World::new(Plane::on_loopback().await?.into(), &makes.ours).await?;
    let outcomes = play(&world, makes, histories).await;
    let folders = [world.folder.clone(), world.plane.folder.clone()];
    drop(world);
    // They may be in memory, and a long run has hundreds.
    folders.iter().try_for_each(std::fs::remove_dir_all)?;
    outcomes
}
