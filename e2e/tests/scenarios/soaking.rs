//! A short soak, and the proof that its checks can fail.

use outrigger_e2e::soak::{self, Plan};

use crate::prelude::*;

scenarios! {
    differs: [a_minute_of_faults_breaks_no_promise @ Heavy, without_leases_the_same_faults_leak_volumes @ Heavy],
}

const PLAN: Plan =
    Plan { seed: 1, duration: Duration::from_mins(1), lives: usize::MAX, faults: usize::MAX, has_leases: true };

async fn a_minute_of_faults_breaks_no_promise(w: &mut World) -> Result<()> {
    let tally = soak::run(w, PLAN, |_| {}).await?;
    assert!(tally.violations.is_empty() && tally.faults > 0 && tally.spoilt_replies > 0, "{:#?}", tally.violations);
    Ok(())
}

async fn without_leases_the_same_faults_leak_volumes(w: &mut World) -> Result<()> {
    let violations = soak::run(w, Plan { has_leases: false, ..PLAN }, |_| {}).await?.violations;
    assert!(
        !violations.is_empty() && violations.iter().all(|violation| violation.ends_with("is leaked")),
        "{violations:#?}"
    );
    Ok(())
}
