//! A short soak, and the proof that its checks can fail.

use outrigger_e2e::soak::{self, Plan};

use crate::prelude::*;

scenarios! {
    differs: [a_minute_of_faults_violates_no_invariant @ Heavy, a_minute_of_faults_leaks_volumes_without_the_journal @ Heavy],
}

const PLAN: Plan =
    Plan { seed: 1, duration: Duration::from_mins(1), lives: usize::MAX, faults: usize::MAX, has_leases: true };

async fn a_minute_of_faults_violates_no_invariant(w: &mut World) -> Result<()> {
    let tally = soak::run(w, PLAN, |_| {}).await?;
    assert!(tally.violations.is_empty() && tally.faults > 0 && tally.spoilt_replies > 0, "{:#?}", tally.violations);
    Ok(())
}

async fn a_minute_of_faults_leaks_volumes_without_the_journal(w: &mut World) -> Result<()> {
    let violations = soak::run(w, Plan { has_leases: false, ..PLAN }, |_| {}).await?.violations;
    assert!(
        !violations.is_empty() && violations.iter().all(|violation| violation.ends_with("is leaked")),
        "{violations:#?}"
    );
    Ok(())
}
