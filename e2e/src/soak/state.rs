//! What a soak is asked to do, and what it has counted so far.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use serde_json::Value;

use super::books::Books;
use crate::{api::text, world::World};

#[derive(Clone, Copy)]
pub struct Plan {
    pub seed: u64,
    /// No life begins after this, nor once both counts are reached.
    pub duration: Duration,
    pub lives: usize,
    pub faults: usize,
    /// Without Leases there is no election and no journal, so leaks are to be expected.
    pub has_leases: bool,
}

#[derive(Debug, Default)]
pub struct Tally {
    pub lives: usize,
    /// Kills, restarts, cuts and restores. Spoilt replies are counted apart.
    pub faults: usize,
    /// Those of the faults that restarted the API server.
    pub api_restarts: usize,
    /// Those of the faults that brought back a journal Lease from a backup.
    pub restored_leases: usize,
    pub spoilt_replies: usize,
    pub reused_names: usize,
    pub imports: usize,
    /// The lives of snapshots, which `lives` leaves out.
    pub snapshots: usize,
    pub restores: usize,
    pub terms: usize,
    /// The calls for a volume that upstream's replicas made.
    pub upstream_calls: usize,
    /// The orphan PVs at the end.
    pub orphans: usize,
    /// The volumes that no PV names at the end, but a warning does.
    pub warned: usize,
    pub violations: Vec<String>,
}

pub struct Soak<'a> {
    pub world: &'a World,
    pub plan: Plan,
    pub started: Instant,
    pub tally: Mutex<Tally>,
    pub books: Arc<Mutex<Books>>,
}

impl Soak<'_> {
    pub fn is_over(&self) -> bool {
        let tally = self.tally.lock();
        self.started.elapsed() >= self.plan.duration
            || (tally.lives >= self.plan.lives && tally.faults >= self.plan.faults)
    }

    /// Upstream's replicas can take turns with ours only through a Lease.
    pub fn has_upstream(&self) -> bool {
        self.plan.has_leases && self.world.binaries.upstreams().is_some()
    }

    /// The journal's Leases.
    pub async fn journal(&self) -> Result<Vec<Value>> {
        let mut leases = self.world.api.list("Lease").await?;
        leases.retain(|lease| text(&lease["metadata"]["name"]).contains("-journal-"));
        Ok(leases)
    }
}

pub fn is_orphan(volume: &Value) -> bool {
    volume["metadata"]["labels"]["journal.outrigger/orphan"] == "true"
        && volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
        && volume["status"]["phase"] == "Released"
}
