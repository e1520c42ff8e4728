//! Upstream's ends of a few histories, kept in a file so that they can be compared without its binaries.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{
    crew::Makes,
    end::End,
    history::History,
    run::{PLAYS, play_afresh},
};
use crate::binaries::Binaries;

#[derive(Serialize, Deserialize)]
pub struct Recording {
    seed: u64,
    /// In words, which shows when a seed no longer makes the history that was recorded.
    history: String,
    pub upstream: End,
}

impl Recording {
    /// Gives one line of JSON for each history that ended the same way in every play.
    pub async fn make(upstream: &Binaries, histories: &[History]) -> Result<String> {
        ensure!(!histories.iter().any(|it| it.schedule.has_hand_over()), "a hand-over needs upstream's binaries");
        let mut ends: BTreeMap<u64, BTreeSet<String>> = BTreeMap::new();
        for _ in 0..PLAYS {
            for (seed, outcome) in play_afresh(&Makes::only(upstream), histories).await? {
                let recording = Self { seed, history: History::of(seed).to_string(), upstream: outcome.end };
                ends.entry(seed).or_default().insert(serde_json::to_string(&recording)? + "\n");
            }
        }
        Ok(ends.into_values().filter(|lines| lines.len() == 1).flatten().collect())
    }

    pub fn read(lines: &str) -> Result<Vec<Self>> {
        lines.lines().map(|line| serde_json::from_str(line).context("a recording does not decode")).collect()
    }

    pub fn history(&self) -> Result<History> {
        let history = History::of(self.seed);
        ensure!(history.to_string() == self.history, "seed {} now makes another history: record it again", self.seed);
        Ok(history)
    }
}
