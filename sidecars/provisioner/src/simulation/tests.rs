//! Plays the histories.

use std::collections::BTreeMap;

use super::{fixtures, history::play, world::Reached};

/// Enough to reach each ending.
const HISTORIES: u64 = 3000;

/// Rare histories that a long run has found: a claim's cache that hides a move, a restored entry that displaces another
/// request, and a PV that becomes due again after its holders were looked for.
const RARE_SEEDS: [u64; 7] = [29_189, 58_396, 96_531, 165_230, 112_272, 173_715, 113_043];

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} is not a number")))
}

#[test]
fn no_history_deletes_wanted_data_or_loses_a_volume_from_sight() {
    let (first, count) =
        (variable("OUTRIGGER_SEED").unwrap_or(0), variable("OUTRIGGER_HISTORIES").unwrap_or(HISTORIES));
    let (settings, mut reached) = (fixtures::settings(), BTreeMap::<Reached, u64>::new());
    for seed in (first..first + count).chain(RARE_SEEDS) {
        let world = play(&settings, seed, false);
        if let Some(violation) = world.violation {
            let story = play(&settings, seed, true).story.unwrap_or_default().join("\n");
            panic!("{story}\n\nWith OUTRIGGER_SEED={seed}: {violation}");
        }
        world.reached.into_iter().for_each(|ending| *reached.entry(ending).or_default() += 1);
    }
    println!("Of {count} histories, so many reached each ending: {reached:#?}");
    let missed: Vec<_> = Reached::ALL.iter().filter(|ending| !reached.contains_key(ending)).collect();
    assert!(missed.is_empty() || count < HISTORIES, "no history reached {missed:?}");
}
