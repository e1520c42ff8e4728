//! Random volume lives under random faults, checked against the driver's own books.

mod faults;
mod lives;
mod terms;

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde_json::{Value, json};

use self::{faults::Crew, terms::Terms};
use crate::{api::text, roles::Role, world::World};

const LIVES_AT_ONCE: u64 = 40;
const SETTLING: Duration = Duration::from_secs(45);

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
    /// Kills, restarts and cuts. Spoilt replies are counted apart.
    pub faults: usize,
    /// Those of the faults that restarted the API server.
    pub api_restarts: usize,
    pub spoilt_replies: usize,
    pub terms: usize,
    pub violations: Vec<String>,
    /// The IDs of the volumes that are bound, or were retained.
    wanted: BTreeSet<String>,
    /// The IDs of those with an attachment that nobody has deleted, published yet or not.
    attached: BTreeSet<String>,
}

struct Soak<'a> {
    world: &'a World,
    plan: Plan,
    started: Instant,
    tally: Arc<Mutex<Tally>>,
}

/// `progress` is told of the tally now and then.
pub async fn run(world: &mut World, plan: Plan, progress: impl Fn(&Tally)) -> Result<Tally> {
    for role in Role::ALL {
        world.restrict(role, |resource, _| !plan.has_leases && resource == "leases").await?;
    }
    world.class(json!({})).await?;
    world.named_class("kept", json!({"reclaimPolicy": "Retain"})).await?;
    for node in 0..lives::NODES {
        world.csi_node(&format!("n{node}"), &[]).await?;
    }
    let soak = Soak { world, plan, started: Instant::now(), tally: Arc::default() };
    let (mut crew, mut terms) = (Crew::start(world, plan.has_leases).await?, Terms::default());
    soak.spoil_replies();

    let storm = async {
        let (_, disturbed) =
            tokio::join!(join_all((0..LIVES_AT_ONCE).map(|slot| soak.live(slot))), soak.disturb(&mut crew, &progress));
        disturbed?;
        soak.check_the_end().await
    };
    tokio::select! {
        outcome = storm => outcome?,
        never = terms.follow(world) => match never {},
    }
    let mut tally = std::mem::take(&mut *soak.tally.lock());
    tally.terms = terms.count();
    tally.violations.extend(terms.usurpers(world, &crew.hosts));
    let describe = |id: &String| format!("{id} was deleted while published: {}", world.driver.history(id).join(", "));
    tally.violations.extend(world.driver.storage().deleted_while_published.iter().map(describe));
    Ok(tally)
}

impl Soak<'_> {
    fn is_over(&self) -> bool {
        let tally = self.tally.lock();
        self.started.elapsed() >= self.plan.duration
            || (tally.lives >= self.plan.lives && tally.faults >= self.plan.faults)
    }

    /// With the faults over, only the retained volumes may remain.
    async fn check_the_end(&self) -> Result<()> {
        let calm_since = Instant::now();
        loop {
            let remains = self.remains().await?;
            if remains.is_empty() || calm_since.elapsed() > SETTLING {
                self.tally.lock().violations.extend(remains);
                return Ok(());
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn remains(&self) -> Result<Vec<String>> {
        let mut remains = Vec::new();
        for kind in ["PersistentVolume", "PersistentVolumeClaim", "VolumeAttachment", "Lease"] {
            let objects = self.world.api.list(kind).await?;
            let is_left = |object: &&Value| kind != "Lease" || text(&object["metadata"]["name"]).contains("-journal-");
            let describe = |object: &Value| {
                format!(
                    "the {kind} {} remains, with the finalizers {}",
                    object["metadata"]["name"], object["metadata"]["finalizers"]
                )
            };
            remains.extend(objects.iter().filter(is_left).map(describe));
        }
        let (storage, tally) = (self.world.driver.storage(), self.tally.lock());
        for (id, volume) in &storage.volumes {
            remains.extend((!tally.wanted.contains(id)).then(|| format!("{id} is leaked")));
            remains
                .extend((!volume.published_on.is_empty()).then(|| format!("{id} is published without an attachment")));
        }
        remains.extend(
            tally
                .wanted
                .iter()
                .filter(|id| !storage.volumes.contains_key(*id))
                .map(|id| format!("{id} was retained, and is gone")),
        );
        Ok(remains)
    }
}
