//! What goes wrong during a soak.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    books::Fate,
    crew::{Crew, UPSTREAM},
    state::{Soak, Tally},
};
use crate::{api::text, roles::Role, wait};

/// Long enough for the standby to take over.
const LONG_ABSENCE: Duration = Duration::from_secs(6);
/// How many calls for volumes upstream's replicas make before the faults begin.
const UPSTREAMS_FIRST_TURN: usize = 40;

impl Soak<'_> {
    /// Kills the provisioners with a call open, and deletes its claim. Only the journal keeps that volume in sight.
    pub(super) async fn abandon_a_volume(&self, crew: &mut Crew) -> Result<()> {
        const NAME: &str = "abandoned";
        self.books.lock().fates.insert(NAME.into(), Fate::IsNeverAnswered);
        let claim = self.world.claim(NAME, json!({})).await?;
        self.world.driver.until_holding(1).await?;
        for replica in crew.replicas.iter_mut().filter(|replica| matches!(replica.role, Role::Provisioner)) {
            replica.process = Err(Instant::now());
        }
        claim.delete_and_wait().await?;
        self.books.lock().fates.remove(NAME);
        Ok(())
    }

    /// Adds upstream's replicas, and keeps ours away until those have done some work. Later turns come by chance.
    async fn give_upstream_a_turn(&self, crew: &mut Crew) -> Result<()> {
        let never = Instant::now() + Duration::from_hours(1);
        crew.replicas.iter_mut().for_each(|replica| replica.process = Err(never));
        crew.add(self.world, UPSTREAM, true).await?;
        let has_worked = async || {
            crew.revive(Instant::now())?;
            Ok((crew.upstream_calls(&self.world.driver) >= UPSTREAMS_FIRST_TURN).then_some(()))
        };
        wait::find("upstream's replicas to call the driver", has_worked).await?;
        crew.revive(never).map(drop)
    }

    pub(super) async fn disturb(&self, crew: &mut Crew, progress: &impl Fn(&Tally)) -> Result<()> {
        let (mut random, driver) = (fastrand::Rng::with_seed(self.plan.seed), &self.world.driver);
        let mut backups = Vec::new();
        if self.has_upstream() {
            self.give_upstream_a_turn(crew).await?;
        }
        crew.revive(Instant::now())?;
        while !self.is_over() {
            sleep(Duration::from_millis(random.u64(200..1400))).await;
            backups.extend(self.journal().await.unwrap_or_default());
            let victim = random.usize(..crew.replicas.len());
            let replica = &mut crew.replicas[victim];
            match random.u8(..100) {
                0..4 => {
                    self.world.plane.restart_api_server().await?;
                    // Their watches would back off further at each restart, until no claim was bound any more.
                    self.world.plane.restart_controllers()?;
                    self.tally.lock().api_restarts += 1;
                }
                4..15 => {
                    driver.stop();
                    sleep(Duration::from_millis(random.u64(..500))).await;
                    driver.listen()?;
                }
                15..25 => {
                    let Some(backup) = random.choice(&backups) else { continue };
                    let is_restored = self.restore(backup).await.is_ok();
                    self.tally.lock().restored_leases += usize::from(is_restored);
                }
                25..50 => replica.proxy.cut_connections(),
                _ if replica.process.is_err() => continue,
                50..58 => replica.process = Err(Instant::now() + LONG_ABSENCE),
                _ => replica.process = Err(Instant::now()),
            }
            let exits = crew.revive(Instant::now())?;
            let mut tally = self.tally.lock();
            tally.violations.extend(exits);
            tally.faults += 1;
            tally.spoilt_replies = self.books.lock().spoilt_replies;
            progress(&tally);
        }
        // Only our replicas can settle the journal.
        crew.replicas.retain(|replica| replica.host != UPSTREAM);
        self.books.lock().is_calm = true;
        for _ in 0..2 {
            crew.revive(Instant::now() + LONG_ABSENCE)?;
            sleep(Duration::from_secs(1)).await;
        }
        Ok(())
    }

    /// Brings back the entries of an old Lease. The present ones stay, because nothing could make up for their loss.
    async fn restore(&self, backup: &Value) -> Result<()> {
        let (api, meta) = (&self.world.api, &backup["metadata"]);
        let lease = json!({"metadata": {"labels": meta["labels"], "annotations": meta["annotations"]}});
        if api.create("Lease", text(&meta["name"]), lease.clone()).await.is_err() {
            api.object("Lease", text(&meta["name"])).patch(lease).await?;
        }
        Ok(())
    }
}
