//! A short soak, and the proof that its checks can fail.

use outrigger_e2e::soak::{self, Plan};

use crate::prelude::*;

scenarios! {
    differs: [a_minute_of_faults_violates_no_invariant @ Heavy, the_soak_finds_a_leak_without_the_journal @ Alone],
}

const PLAN: Plan =
    Plan { seed: 1, duration: Duration::from_mins(1), lives: usize::MAX, faults: usize::MAX, has_leases: true };

async fn a_minute_of_faults_violates_no_invariant(w: &mut World) -> Result<()> {
    let tally = soak::run(w, PLAN, |_| {}).await?;
    println!("{tally:?}");
    assert!(tally.violations.is_empty(), "{tally:#?}");
    assert!(tally.faults > 0 && tally.spoilt_replies > 0 && tally.reused_names > 0 && tally.orphans > 0, "{tally:#?}");
    assert!(tally.snapshots > 0 && tally.restores > 0, "{tally:#?}");
    Ok(())
}

/// Every soak begins by abandoning one volume, so this one needs no lives and no random faults.
async fn the_soak_finds_a_leak_without_the_journal(w: &mut World) -> Result<()> {
    let violations =
        soak::run(w, Plan { has_leases: false, duration: Duration::ZERO, ..PLAN }, |_| {}).await?.violations;
    assert_eq!(violations, [format!("id-{} is leaked", w.driver.calls::<Create>()[0].name)]);
    Ok(())
}
