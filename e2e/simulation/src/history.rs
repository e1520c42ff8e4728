//! One history: a storm of random events, and then calm, in which everything that is due must come to pass.

use std::{
    cell::Cell,
    iter::repeat_n,
    ops::Range,
    sync::{Arc, Once},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    determinism,
    driver::Fate,
    network::Faults,
    process,
    script::{Move, Script},
    together,
    world::{Shared, Verdict, World},
};

/// Longer than any wait that a controller means to make here, and shorter than those that make up for a missed wake-up.
const PATIENCE: Duration = Duration::from_mins(2);
/// Longer than the pauses of a sync and of the journal, and shorter than the first back-off.
pub const REST: Duration = Duration::from_millis(300);
/// Longer than the longest back-off.
pub const RETRY: Duration = Duration::from_secs(9);
/// No calm needs so many steps, unless a controller spins.
const MAX_CALM_STEPS: u32 = 5_000;

pub type Deed = fn(&mut World);

/// A kind of history.
pub struct Theme {
    pub name: &'static str,
    /// Makes the first objects, and deploys the programs.
    pub prepare: Deed,
    /// Each history begins with one of these, so that the storm soon meets the states that take many steps to reach.
    pub openings: &'static [&'static [Move]],
    /// What people do. Each history draws a weight for each deed, and leaves out those that get none above zero.
    pub deeds: &'static [(Deed, Range<i8>)],
    /// The other controllers of the cluster.
    pub controllers: &'static [Deed],
    /// How many events the storm has.
    pub length: Range<usize>,
    pub calms: &'static [Calm],
}

/// A time without faults.
#[derive(Clone, Copy)]
pub struct Calm {
    /// What people do at its start.
    begin: Deed,
    /// Names something that is still due, if anything is.
    due: fn(&mut World) -> Option<String>,
    shortest: Duration,
}

impl Calm {
    /// It ends once nothing is due.
    pub const fn new(begin: Deed, due: fn(&mut World) -> Option<String>) -> Self {
        Self { begin, due, shortest: Duration::ZERO }
    }

    pub const fn lasting(self, shortest: Duration) -> Self {
        Self { shortest, ..self }
    }
}

#[derive(Clone, Copy)]
enum Event {
    /// The controllers take a few steps.
    Work,
    TimePasses,
    Deed(Deed),
    OtherController,
}

pub struct History {
    pub world: Shared,
    theme: &'static Theme,
    /// The latest position at which the other controllers had nothing to do.
    settled_at: Cell<usize>,
}

/// A static map in a controller draws its hash keys from the first history that uses it, and so changes that history.
pub fn warm_up() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| drop(play(&together::THEME, 0, false)));
}

pub fn play(theme: &'static Theme, seed: u64, is_told: bool) -> Verdict {
    determinism::run(seed, async || {
        let mut world = World::new(seed, is_told);
        world.faults = choose_faults(&mut world);
        world.act(theme.prepare);
        let opening = world.pick(theme.openings);
        let history = History::new(world, theme);
        Script::new(&history).play(opening).await;
        history.storm().await;
        history.calm_down().await
    })
}

fn choose_faults(world: &mut World) -> Faults {
    let mut fates: Vec<_> = Fate::FAULTS.into_iter().filter(|_| world.chance(40)).collect();
    // Open calls make the longest histories.
    fates.extend(world.chance(50).then_some(Fate::LosesReply));
    Faults {
        requests: world.pick(&[0, 5, 20]),
        calls: world.pick(&[20, 50, 80]),
        watches: world.pick(&[0, 50, 100]),
        new_volumes: world.pick(&[0, 0, 70]),
        fates,
        cache_lag: world.pick(&[0, 6]),
        has_small_pages: world.chance(20),
    }
}

/// Each history has its own mix, in which many events are missing, so that the others can form long chains.
fn choose_events(theme: &Theme, random: &mut fastrand::Rng) -> Vec<Event> {
    let mut weights = vec![(Event::Work, 6..20), (Event::TimePasses, 0..3), (Event::OtherController, 2..8)];
    let faults: [(Deed, _); 5] =
        [(advance_a_watch, 1..6), (catch_up, 0..3), (break_a_watch, -2..2), (crash, -1..3), (stop, -2..2)];
    weights.extend(faults.iter().chain(theme.deeds).map(|(deed, weight)| (Event::Deed(*deed), weight.clone())));
    let mut events = Vec::new();
    for (event, weight) in weights {
        events.extend(repeat_n(event, usize::try_from(random.i8(weight)).unwrap_or(0)));
    }
    events
}

fn advance_a_watch(world: &mut World) {
    let Some(index) = world.random.choice(0..world.network.watches.len()) else { return };
    let now = world.store.position();
    let part = world.random.usize(world.network.watches[index].watch.position..=now);
    let position = world.pick(&[part, now]);
    world.advance_watch(index, position);
}

fn catch_up(world: &mut World) {
    for index in 0..world.network.watches.len() {
        world.advance_watch(index, world.store.position());
    }
}

fn break_a_watch(world: &mut World) {
    let Some(index) = world.random.choice(0..world.network.watches.len()) else { return };
    let kind = world.network.watches.remove(index).watch.request.kind;
    world.tell(|| format!("a watch on {kind:?} breaks"));
}

fn crash(world: &mut World) {
    if let Some(program) = world.random.choice(world.processes.keys()).copied() {
        world.crash(program);
    }
}

fn stop(world: &mut World) {
    if let Some(program) = world.random.choice(world.processes.keys()).copied() {
        world.stop(program);
    }
}

impl History {
    pub fn new(world: World, theme: &'static Theme) -> Self {
        Self { world: Arc::new(Mutex::new(world)), theme, settled_at: Cell::new(0) }
    }

    /// Lets the controllers run until each of their tasks waits. The paused clock moves on only then.
    pub async fn run_controllers(&self) {
        process::start_missing(&self.world);
        self.world.lock().advance_prompt_watches();
        sleep(Duration::from_millis(1)).await;
    }

    /// Lets time pass until a controller sends something, or for `limit`.
    pub async fn wait_for_activity(&self, limit: Duration) {
        let activity = self.world.lock().network.activity.clone();
        drop(timeout(limit, activity.notified()).await);
    }

    pub fn has_failed(&self) -> bool {
        self.world.lock().verdict.violation.is_some()
    }

    async fn storm(&self) {
        let events = choose_events(self.theme, &mut self.world.lock().random);
        let length = self.world.lock().random.usize(self.theme.length.clone());
        // In some histories people are quick and the controllers slow, and in others the reverse.
        let pace = self.world.lock().pick(&[2, 5, 8]);
        for _ in 0..length {
            self.run_controllers().await;
            if self.has_failed() {
                return;
            }
            let event = self.world.lock().pick(&events);
            match event {
                Event::Work => self.work_a_little(pace).await,
                Event::Deed(deed) => self.world.lock().act(deed),
                Event::OtherController => {
                    let world = &mut *self.world.lock();
                    let controller = world.pick(self.theme.controllers);
                    world.act(controller);
                }
                Event::TimePasses => {
                    let pause = self.world.lock().random.u64(100..2_000);
                    self.pass_time(Duration::from_millis(pause)).await;
                }
            }
        }
    }

    async fn pass_time(&self, pause: Duration) {
        sleep(pause).await;
        while self.world.lock().network.is_overdue() {
            self.world.lock().finish_exchange(0);
            self.run_controllers().await;
        }
    }

    /// Takes a few exchanges further, in any order. If there is none, it waits for a back-off to end.
    async fn work_a_little(&self, pace: u8) {
        let steps = self.world.lock().random.u8(1..=pace);
        let deadline = Instant::now() + Duration::from_secs(4);
        while self.world.lock().network.waiting.is_empty() && Instant::now() < deadline {
            self.wait_for_activity(deadline - Instant::now()).await;
            self.run_controllers().await;
        }
        for _ in 0..steps {
            {
                let world = &mut *self.world.lock();
                let Some(index) = world.random.choice(0..world.network.waiting.len()) else { return };
                if world.chance(70) { world.finish_exchange(index) } else { world.advance_exchange(index, None) }
            }
            self.run_controllers().await;
        }
    }

    /// Ends the faults, and goes through the theme's calms.
    pub async fn calm_down(&self) -> Verdict {
        {
            let world = &mut *self.world.lock();
            world.faults = Faults::default();
            world.network.watches.iter_mut().for_each(|open| open.lags = false);
        }
        for calm in self.theme.calms {
            self.world.lock().tell(|| "CALM".into());
            self.world.lock().act(calm.begin);
            self.settle(*calm).await;
        }
        self.settle(self.theme.calms.last().unwrap().lasting(RETRY)).await;
        let world = &mut *self.world.lock();
        if determinism::has_panicked() {
            world.violate("a controller has panicked".into());
        }
        std::mem::take(&mut world.verdict)
    }

    /// Serves everything in order, until the calm ends.
    async fn settle(&self, calm: Calm) {
        let began = Instant::now();
        let mut last_served = began;
        for _ in 0..MAX_CALM_STEPS {
            if self.has_failed() {
                return;
            }
            self.run_other_controllers();
            self.run_controllers().await;
            if !self.world.lock().network.waiting.is_empty() {
                self.world.lock().finish_exchange(0);
                self.run_controllers().await;
                last_served = Instant::now();
                continue;
            }
            let due = (calm.due)(&mut self.world.lock());
            match due {
                Some(due) if began.elapsed() > PATIENCE => return self.world.lock().violate(due),
                None if last_served.elapsed() < REST => self.wait_for_activity(REST).await,
                None if began.elapsed() >= calm.shortest && self.world.lock().is_fully_up() => return,
                _ => self.wait_for_activity(Duration::from_secs(3)).await,
            }
        }
        self.world.lock().violate("the cluster does not settle".into());
    }

    /// Runs them until they write nothing more.
    pub fn run_other_controllers(&self) {
        let world = &mut *self.world.lock();
        while self.settled_at.replace(world.store.position()) != world.store.position() {
            self.theme.controllers.iter().for_each(|controller| world.act(controller));
        }
    }
}
