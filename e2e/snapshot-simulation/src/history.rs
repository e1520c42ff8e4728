//! Plays the histories.

use std::collections::BTreeMap;

use snapshot_controller::resource::Resource;

use crate::{
    api::{GROUPS, SNAPSHOTS},
    controller::Controller,
    people, rules,
    sidecar::Sidecar,
    world::{Reached, World},
};

/// Enough to reach each ending.
const HISTORIES: u64 = 400;
const TURNS: usize = 900;
/// An upload, or the sidecar's tries after a release, can pass this many rounds without a write.
const QUIET_ROUNDS: usize = 4;

struct History {
    world: World,
    controller: Controller,
    sidecar: Sidecar,
}

fn play(seed: u64, keeps_trace: bool) -> World {
    let mut world = World::new(seed, keeps_trace);
    people::create_classes_and_claims(&mut world);
    let mut history = History { controller: Controller::start(&world), sidecar: Sidecar::start(&world), world };
    // In some histories people are quick and the programs slow, and in others the reverse.
    let pace = history.world.random.u16(30..200);
    for _ in 0..TURNS {
        history.turn(pace);
    }

    history.world.faults_are_off = true;
    history.as_person(people::finish_restores);
    // A claim that is being deleted goes in the first round, and is made again in the second.
    for _ in 0..2 {
        history.as_person(people::create_classes_and_claims);
        history.settle();
    }
    rules::check_wanted(&mut history.world);
    history.as_person(|world| {
        for (target, object) in world.api.objects.clone() {
            if [SNAPSHOTS, GROUPS, Resource::Claim].contains(&target.resource) {
                people::delete(world, &target, &object);
            }
        }
    });
    history.settle();
    rules::check_the_end(&mut history.world);
    history.world
}

impl History {
    fn turn(&mut self, pace: u16) {
        let world = &mut self.world;
        if world.random.u16(..1000) < pace {
            return self.as_person(people::act);
        }
        match world.random.u16(..1000) {
            0..6 => {
                world.add_to_trace(|| "the controller crashes".into());
                self.controller = Controller::start(world);
            }
            6..12 => {
                world.add_to_trace(|| "the sidecar crashes".into());
                self.sidecar = Sidecar::start(world);
            }
            12..170 => self.controller.watch_some(world),
            170..220 => self.sidecar.catch_up(world),
            220..440 => self.sidecar.work(world),
            _ => drop(self.controller.work(world)),
        }
    }

    fn as_person(&mut self, act: fn(&mut World)) {
        let before = self.world.api.log.len();
        act(&mut self.world);
        if let Some(trace) = self.world.trace.as_mut().filter(|_| self.world.violation.is_none()) {
            trace.extend(self.world.api.log[before..].iter().map(|change| format!("a person: {}", change.object)));
        }
    }

    /// Runs both programs to their end. A new controller must then find nothing to do, or a wake-up was missed.
    fn settle(&mut self) {
        let (world, mut quiet_rounds) = (&mut self.world, 0);
        for _ in 0..100 {
            let before = world.api.log.len();
            self.controller.drain(world);
            self.sidecar.sweep(world);
            quiet_rounds = if world.api.log.len() == before { quiet_rounds + 1 } else { 0 };
            if quiet_rounds == QUIET_ROUNDS {
                world.add_to_trace(|| "all has settled, and a second controller looks".into());
                Controller::start(world).drain(world);
                if let Some(change) = world.api.log.get(before) {
                    world.violate(format!("nothing woke the controller to write {}", change.object));
                }
                return;
            }
        }
        world.violate("the cluster does not settle".into());
    }
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

#[test]
fn no_history_deletes_a_wanted_snapshot_or_loses_one_from_sight() {
    let (first, count) =
        (variable("OUTRIGGER_SEED").unwrap_or(0), variable("OUTRIGGER_HISTORIES").unwrap_or(HISTORIES));
    let mut reached = BTreeMap::<Reached, u64>::new();
    for seed in first..first + count {
        let world = play(seed, false);
        if let Some(violation) = world.violation {
            let trace = play(seed, true).trace.unwrap_or_default().join("\n");
            panic!("{trace}\n\nWith OUTRIGGER_SEED={seed}: {violation}");
        }
        world.reached.into_iter().for_each(|ending| *reached.entry(ending).or_default() += 1);
    }
    println!("Of {count} histories, so many reached each ending: {reached:#?}");
    let missed: Vec<_> = Reached::ALL.iter().filter(|ending| !reached.contains_key(ending)).collect();
    assert!(missed.is_empty() || count < HISTORIES, "no history reached {missed:?}");
}
