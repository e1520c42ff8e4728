//! Plays histories of one batch side by side, in rounds, on a control plane that has nothing else to do.

use std::{collections::BTreeMap, fs, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde_json::json;

use super::{
    backend::{self, Storages},
    crew::{Crew, Makes, ROLES},
    end::End,
    history::History,
    mirror::Mirror,
    player::Player,
    schedule::{ROUNDS, Schedule},
};
use crate::{api::text, world::World};

const TICK: Duration = Duration::from_millis(100);
/// A round is over after this many ticks without news, which outlast two retries.
const QUIET: usize = 12;
/// The last two rounds outlast the PV controller's resync, and the sidecars' bounded waits.
const LAST_QUIET: usize = 60;
const MOST_TICKS: usize = 3000;
const HISTORIES_AT_ONCE: usize = 8;

pub struct Outcome {
    pub end: End,
    /// Every change and every call, once for each round.
    pub trace: String,
}

/// Gives the outcomes by seed.
pub async fn play(world: &World, makes: &Makes, histories: &[History]) -> Result<BTreeMap<u64, Outcome>> {
    let schedule = &histories.first().context("there is no history to play")?.schedule;
    ensure!(histories.iter().all(|history| history.schedule == *schedule), "the histories are of several batches");
    world.api.define_snapshots().await?;
    world.api.define_group_snapshots().await?;
    for role in ROLES {
        world.grant(role, "secrets", "get").await?;
    }
    let driver = world.driver_name();
    let players = histories.iter().map(|history| Player::new(history.clone(), &world.api, &driver)).collect();
    let mirror = Arc::new(Mirror::default());
    let mut stage = Stage { world, mirror: mirror.clone(), players };
    tokio::select! {
        played = stage.play(makes, schedule) => played?,
        failed = mirror.follow(&world.api) => failed?,
    }
    let warnings = warnings(world).await?;
    let mut outcomes = BTreeMap::new();
    for player in &mut stage.players {
        player.view = mirror.view(&player.api.namespace);
        let trace = player.stable(&mirror.trace(&player.api.namespace));
        outcomes.insert(player.history.seed, Outcome { end: player.end(&warnings), trace });
    }
    Ok(outcomes)
}

struct Stage<'a> {
    world: &'a World,
    mirror: Arc<Mirror>,
    players: Vec<Player>,
}

impl Stage<'_> {
    async fn play(&mut self, makes: &Makes, schedule: &Schedule) -> Result<()> {
        let storages: Storages = self.players.iter().map(|it| (it.api.namespace.clone(), it.storage.clone())).collect();
        backend::install(&self.world.driver, &storages, &self.mirror);
        each(self.players.iter_mut(), async |player| player.prepare().await).await?;
        let mut crew = Crew::start(self.world, makes, schedule.first, schedule.expires_orphans).await?;
        self.settle(QUIET).await?;
        for round in 0..ROUNDS + 2 {
            self.mirror.begin(round);
            if let Some(restart) = schedule.restart_at(round) {
                crew.stop(restart.is_crash, &storages).await?;
                self.act(round).await?;
                self.settle(QUIET / 2).await?;
                crew = Crew::start(self.world, makes, restart.next, schedule.expires_orphans).await?;
                self.settle(QUIET).await?;
            } else {
                self.act(round).await?;
            }
            self.settle(if round < ROUNDS { QUIET } else { LAST_QUIET }).await?;
            crew.ensure_running()?;
        }
        Ok(())
    }

    async fn act(&mut self, round: usize) -> Result<()> {
        let act = async |player: &mut Player| {
            player.view = self.mirror.view(&player.api.namespace);
            player.write_data();
            for action in player.history.rounds[round].clone() {
                self.mirror.note(&player.api.namespace, format!("> {action} [{}]", player.api.namespace));
                player.act(action).await.with_context(|| format!("seed {}: {action}", player.history.seed))?;
            }
            player.react().await
        };
        each(self.players.iter_mut(), act).await
    }

    /// Each tick includes a write to the API server, so that a busy machine gets more time.
    async fn settle(&mut self, quiet: usize) -> Result<()> {
        let mut news = self.mirror.news();
        let mut last_news = 0;
        for tick in 1..MOST_TICKS {
            tokio::time::sleep(TICK).await;
            let annotations = json!({"metadata": {"annotations": {"tick": tick.to_string()}}});
            self.world.api.object("ServiceAccount", ROLES[0].program()).patch(annotations).await?;
            let changed = self.mirror.take_changed();
            let react = async |player: &mut Player| {
                player.view = self.mirror.view(&player.api.namespace);
                player.react().await
            };
            each(self.players.iter_mut().filter(|player| changed.contains(&player.api.namespace)), react).await?;
            if self.mirror.news() != news {
                news = self.mirror.news();
                last_news = tick;
            }
            if tick - last_news >= quiet {
                return Ok(());
            }
        }
        bail!("the cluster does not settle")
    }
}

async fn each<'a>(
    players: impl Iterator<Item = &'a mut Player>,
    step: impl AsyncFn(&mut Player) -> Result<()>,
) -> Result<()> {
    stream::iter(players).map(|player| step(player)).buffer_unordered(HISTORIES_AT_ONCE).try_collect().await
}

/// The warnings in the logs, and in the events that still exist.
async fn warnings(world: &World) -> Result<String> {
    let mut warnings = Vec::new();
    for log in world.logs() {
        let text = String::from_utf8_lossy(&fs::read(&log)?).into_owned();
        ensure!(!text.contains("panicked"), "a sidecar panicked:\n{}", crate::process::tail(&log));
        warnings.extend(text.lines().filter(|line| line.starts_with('W')).map(String::from));
    }
    let events = world.api.call(Method::GET, "/api/v1/events?fieldSelector=type=Warning", None).await?;
    warnings.extend(events["items"].as_array().into_iter().flatten().map(|event| text(&event["message"]).into()));
    Ok(warnings.join("\n"))
}
