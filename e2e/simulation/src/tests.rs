//! Plays the histories.

use std::{
    collections::BTreeMap,
    num::NonZero,
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use parking_lot::Mutex;

use crate::{
    attacher,
    endings::Ending,
    history::{self, Theme},
    provisioner, resizer, snapshots, together,
    world::Verdict,
};

/// Enough to reach each ending.
const HISTORIES: u64 = 1_000;

/// The provisioner has the most rules, and the snapshots the longest histories.
fn theme_of(seed: u64) -> &'static Theme {
    match seed % 20 {
        0 => &together::THEME,
        1..4 => &snapshots::THEME,
        4..6 => &attacher::THEME,
        6..8 => &resizer::THEME,
        _ => &provisioner::THEME,
    }
}

fn play(seed: u64, is_told: bool) -> Verdict {
    history::warm_up();
    history::play(theme_of(seed), seed, is_told)
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

#[test]
fn no_history_breaks_a_rule() {
    let first = variable("OUTRIGGER_SEED").unwrap_or(0);
    let count = variable("OUTRIGGER_HISTORIES").unwrap_or(HISTORIES);
    let next = AtomicU64::new(first);
    let reached = Mutex::new(BTreeMap::<Ending, u64>::new());
    let failures = Mutex::new(BTreeMap::new());
    let work = || {
        while failures.lock().is_empty() {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= first + count {
                return;
            }
            let verdict = play(seed, false);
            failures.lock().extend(verdict.violation.map(|violation| (seed, violation)));
            for ending in verdict.endings {
                *reached.lock().entry(ending).or_default() += 1;
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, NonZero::get) {
            scope.spawn(work);
        }
    });
    let reached = reached.into_inner();
    println!("Of {count} histories, so many reached each ending: {reached:#?}");
    if let Some((seed, violation)) = failures.into_inner().pop_first() {
        let story = play(seed, true).story.unwrap_or_default().join("\n");
        panic!("{story}\n\nWith OUTRIGGER_SEED={seed} ({}): {violation}", theme_of(seed).name);
    }
    let missed: Vec<_> = Ending::ALL.iter().filter(|ending| !reached.contains_key(ending)).collect();
    assert!(missed.is_empty() || count < HISTORIES, "no history reached {missed:?}");
}

#[test]
fn a_seed_gives_the_same_history_whatever_came_before() {
    let seeds = 0..20;
    let forwards: Vec<_> = seeds.clone().map(|seed| play(seed, true).story.unwrap()).collect();
    for (seed, story) in seeds.rev().zip(forwards.iter().rev()) {
        assert_eq!(*story, play(seed, true).story.unwrap(), "the seed {seed}");
        assert_eq!(forwards.iter().filter(|other| *other == story).count(), 1, "the seed {seed} has no effect");
    }
}
