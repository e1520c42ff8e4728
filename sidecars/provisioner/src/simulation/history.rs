//! One history: a storm of random events, then calm until nothing changes, and then a look at what remains.

use std::{collections::BTreeSet, time::Duration};

use outrigger_common::cluster::Key;

use super::{
    creating::Creator,
    deleting::Deleter,
    driver::{self, Fate},
    fixtures::SERVER,
    people::{Deed, People},
    process::Memory,
    upstream::Upstream,
    world::{Reached, World},
};
use crate::create::Settings;

const CALM_ROUNDS: usize = 30;

#[derive(Clone, Copy)]
enum Event {
    /// The leader takes a few steps.
    Work,
    Watch,
    CatchUp,
    CommitJournal,
    Kubernetes,
    Crash,
    UpstreamLeads,
    Person(Deed),
}

struct Ours<'a> {
    memory: Memory,
    creator: Creator<'a>,
    deleter: Deleter,
}

struct History<'a> {
    settings: &'a Settings,
    world: World,
    people: People,
    delete_orphans_after: Option<Duration>,
    /// None while upstream leads.
    ours: Option<Ours<'a>>,
    upstream: Upstream,
}

/// Plays the history of this seed, and gives the world at its end.
pub fn play(settings: &Settings, seed: u64, is_told: bool) -> World {
    let mut random = fastrand::Rng::with_seed(seed);
    let events = choose_events(&mut random);
    let people = People::new(random.u8(..4) == 0);
    let delete_orphans_after = (random.u8(..3) == 0).then(|| Duration::from_secs(random.u64(..20)));
    let mut world = World::new(settings.scope.clone(), random, is_told);
    world.driver.shares_folders = world.random.bool();
    world.api_faults = [0, 5, 25][world.random.usize(..3)];
    world.driver_faults = [20, 50, 75][world.random.usize(..3)];
    world.fates = Fate::FAULTS.into_iter().filter(|_| world.random.u8(..5) < 2).collect();
    // Open calls make the longest histories.
    world.fates.extend(world.random.bool().then_some(Fate::LosesReply));
    let mut history =
        History { settings, world, people, delete_orphans_after, ours: None, upstream: Upstream::default() };
    history.people.replace_class(&mut history.world);
    history.people.act(Deed::CreateClaim, &mut history.world);
    history.restart();
    history.happen(Event::CatchUp);
    for _ in 0..history.world.random.usize(10..100) {
        let event = events[history.world.random.usize(..events.len())];
        history.happen(event);
        if history.world.violation.is_some() {
            return history.world;
        }
    }
    history.calm_down();
    history.check_the_end();
    history.world
}

/// Each history has its own mix, in which many events are missing, so that the others can form long chains.
fn choose_events(random: &mut fastrand::Rng) -> Vec<Event> {
    let mut weights = vec![
        (Event::Work, random.usize(6..20)),
        (Event::Watch, random.usize(1..6)),
        (Event::CatchUp, random.usize(..4)),
        (Event::CommitJournal, random.usize(..3)),
        (Event::Kubernetes, random.usize(1..5)),
        (Event::Crash, random.usize(..4).saturating_sub(1)),
        (Event::UpstreamLeads, random.usize(..3).saturating_sub(1)),
        (Event::Person(Deed::CreateClaim), random.usize(1..3)),
        (Event::Person(Deed::DeleteClaim), random.usize(1..4)),
        (Event::Person(Deed::BackUp), 1),
    ];
    weights.extend(Deed::OPTIONAL.map(|deed| (Event::Person(deed), random.usize(..5).saturating_sub(2))));
    weights.into_iter().flat_map(|(event, weight)| std::iter::repeat_n(event, weight)).collect()
}

impl History<'_> {
    fn happen(&mut self, event: Event) {
        let world = &mut self.world;
        world.cluster.tick();
        match (event, &mut self.ours) {
            (Event::Person(deed), _) => self.people.act(deed, world),
            (Event::Kubernetes, _) => {
                world.tell(|| "Kubernetes binds and releases".into());
                world.cluster.bind_and_release();
            }
            (Event::Crash, _) | (Event::UpstreamLeads, None) => self.restart(),
            (Event::UpstreamLeads, Some(_)) => {
                world.tell(|| "UPSTREAM LEADS".into());
                world.end_process();
                (self.ours, self.upstream) = (None, Upstream::default());
            }
            (Event::Work, None) => self.upstream.work(world),
            (Event::Work, Some(ours)) => ours.work_a_little(world),
            (Event::Watch, Some(ours)) => ours.memory.advance_a_watch(world),
            (Event::CatchUp, Some(ours)) => {
                world.tell(|| "the watches catch up".into());
                ours.memory.catch_up(&world.cluster);
            }
            (Event::CommitJournal, Some(ours)) => {
                world.tell(|| "the journal is written".into());
                let loses_reply = world.api_fails();
                ours.memory.commit(&mut world.cluster, loses_reply);
            }
            (Event::Watch | Event::CatchUp | Event::CommitJournal, None) => {}
        }
    }

    fn restart(&mut self) {
        self.world.tell(|| "A NEW PROCESS OF OURS LEADS".into());
        self.world.end_process();
        let lag = if self.world.random.bool() { 0 } else { 6 };
        let memory = Memory::new(&mut self.world, lag);
        let deleter = Deleter::new(self.delete_orphans_after);
        self.ours = Some(Ours { memory, creator: Creator::new(self.settings), deleter });
    }

    fn calm_down(&mut self) {
        self.world.tell(|| "CALM".into());
        if self.ours.is_none() {
            self.restart();
        }
        let (world, ours) = (&mut self.world, self.ours.as_mut().unwrap());
        (world.api_faults, world.driver_faults) = (0, 0);
        world.cluster.change(|objects| objects.attachments.clear());
        let mut quiet_rounds = 0;
        for _ in 0..CALM_ROUNDS {
            let before =
                (world.cluster.position(), world.driver.volumes.len(), ours.memory.journal.unsettled().count());
            world.cluster.clock += 60;
            world.cluster.bind_and_release();
            ours.memory.catch_up(&world.cluster);
            ours.work_through(world);
            ours.memory.commit(&mut world.cluster, false);
            let after = (world.cluster.position(), world.driver.volumes.len(), ours.memory.journal.unsettled().count());
            quiet_rounds = if before == after { quiet_rounds + 1 } else { 0 };
            if quiet_rounds == 2 || world.violation.is_some() {
                return;
            }
        }
        world.violate("the cluster does not settle".into());
    }

    fn check_the_end(&mut self) {
        let (world, memory) = (&mut self.world, &self.ours.as_ref().unwrap().memory);
        let objects = world.cluster.now().clone();
        // The journal still has the volume of a claim that cannot be served, for example for want of its class.
        let unfinished = memory.journal.unsettled().filter(|intent| objects.waits(&intent.claim));
        let unfinished: BTreeSet<_> = unfinished.map(|it| driver::handle(&it.parameters[SERVER], &it.name)).collect();
        let accountable: BTreeSet<_> = world.accountable.keys().cloned().collect();
        for handle in &accountable - &unfinished {
            if objects.volumes_of(&handle).next().is_some() {
                world.reach(Reached::EndsInPv);
            } else if world.warned.contains(&world.driver.volumes[&handle].name) {
                world.reach(Reached::EndsInWarning);
            } else {
                world.violate(format!("{handle} is lost from sight"));
            }
        }
        for intent in memory.journal.unsettled() {
            if !memory.due.contains(&intent.key()) {
                world.violate(format!("the entry of {} stays, and nothing will look at it again", intent.name));
            } else if !objects.waits(&intent.claim) && !world.warned.contains(&intent.name) {
                world.violate(format!("the entry of {} stays, with no warning", intent.name));
            }
        }
        for (name, volume) in &objects.volumes {
            let is_held = objects.volumes_of(volume.handle()).any(|(_, other)| !other.is_released_for_deletion());
            if volume.is_released_for_deletion() && !is_held {
                world.violate(format!("{name} is released, and is never deleted"));
            }
        }
    }
}

impl Ours<'_> {
    fn claims_with_work(&self) -> BTreeSet<Key> {
        self.memory.due.iter().chain(self.creator.running.keys()).cloned().collect()
    }

    fn volumes_with_work(&self, world: &World) -> BTreeSet<Key> {
        Deleter::due(&self.memory, world).into_iter().chain(self.deleter.running.keys().cloned()).collect()
    }

    fn work_a_little(&mut self, world: &mut World) {
        let (claims, volumes) = (self.claims_with_work(), self.volumes_with_work(world));
        let Some(number) = world.random.choice(0..claims.len() + volumes.len()) else { return };
        let key = claims.iter().chain(&volumes).nth(number).unwrap();
        for _ in 0..world.random.usize(1..8) {
            let goes_on = if number < claims.len() {
                self.creator.step(key, &mut self.memory, world)
            } else {
                self.deleter.step(key, &mut self.memory, world)
            };
            if !goes_on {
                return;
            }
        }
    }

    fn work_through(&mut self, world: &mut World) {
        for key in self.claims_with_work() {
            while self.creator.step(&key, &mut self.memory, world) {}
        }
        for key in self.volumes_with_work(world) {
            while self.deleter.step(&key, &mut self.memory, world) {}
        }
    }
}
