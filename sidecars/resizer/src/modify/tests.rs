use std::time::Duration;

use outrigger_common::{
    driver::{CallError, Code},
    testing::seeded,
};
use proptest::prelude::*;
use serde_json::json;
use tokio::time::Instant;

use super::plan::*;
use crate::records::{ClaimRecord, fixtures};

fn claim(wanted: &str, recorded: Option<(&str, &str)>) -> ClaimRecord {
    let status = json!({
        "currentVolumeAttributesClassName": "old",
        "modifyVolumeStatus": recorded.map(|(status, target)| json!({"status": status, "targetVolumeAttributesClassName": target})),
    });
    ClaimRecord { wanted_class: wanted.into(), ..fixtures::claim(1, status) }
}

#[test]
fn the_first_rule_that_matches_decides() {
    let now = Instant::now();
    let until = now + Duration::from_secs(1);
    let (unsure, sure) = (RetryState::default(), RetryState { is_certain: true, held_until: None });
    let held = RetryState { held_until: Some(until), ..sure };
    let (start, resume) = (|name: &str| Plan::Start(name.into()), |name: &str| Plan::Resume(name.into()));
    let rows = [
        ("a", Some((INFEASIBLE, "a")), held, Plan::Hold(until)),
        ("a", Some((INFEASIBLE, "a")), RetryState { held_until: Some(now), ..sure }, start("a")),
        ("a", Some((INFEASIBLE, "a")), unsure, start("a")),
        ("old", Some((INFEASIBLE, "a")), held, start("old")),
        ("old", None, unsure, Plan::Nothing),
        ("", None, unsure, Plan::Nothing),
        ("", Some((PENDING, "")), sure, Plan::Nothing),
        ("", Some((IN_PROGRESS, "a")), sure, resume("a")),
        ("b", Some((IN_PROGRESS, "a")), unsure, resume("a")),
        ("b", Some((IN_PROGRESS, "a")), sure, start("b")),
        ("absent", None, unsure, Plan::AwaitClass("absent".into())),
        ("a", Some((PENDING, "")), unsure, start("a")),
        ("a", None, unsure, start("a")),
    ];
    for (wanted, recorded, state, expected) in rows {
        assert_eq!(
            plan(&claim(wanted, recorded), |name| name != "absent", state, now),
            expected,
            "{wanted:?} {recorded:?}"
        );
    }
}

#[test]
fn emptying_the_class_cancels_once_and_keeps_the_error() {
    let mut claim = claim("", None);
    claim.status = refused(claim.status, "a", &CallError::answer(Code::INVALID_ARGUMENT, "no"), "now");
    assert_eq!(plan(&claim, |_| true, RetryState::default(), Instant::now()), Plan::Cancel);
    claim.status = cancelled(claim.status);
    assert_eq!(plan(&claim, |_| true, RetryState::default(), Instant::now()), Plan::Nothing);
    assert!(claim.status.condition(ERROR).is_some() && claim.status.modification.is_some());
}

#[test]
fn each_class_of_error_leaves_its_own_state() {
    for (code, resize_status, is_certain, holds) in [
        (Code::INVALID_ARGUMENT, INFEASIBLE, true, true),
        (Code::NOT_FOUND, IN_PROGRESS, true, false),
        (Code::OUT_OF_RANGE, IN_PROGRESS, true, false),
        (Code::RESOURCE_EXHAUSTED, IN_PROGRESS, false, false),
        (Code::DEADLINE_EXCEEDED, IN_PROGRESS, false, false),
    ] {
        let error = CallError::answer(code, "why");
        let (status, state) =
            (refused(claim("a", None).status, "a", &error, "now"), RetryState::after(&error, Instant::now()));
        let shown = status.condition(ERROR).unwrap();
        assert_eq!((&shown.reason, &*shown.message), (&code.to_string(), "why"));
        assert_eq!(
            (&*status.modification.unwrap().status, state.is_certain, state.held_until.is_some()),
            (resize_status, is_certain, holds)
        );
    }
}

#[test]
fn a_transition_time_moves_only_with_the_reason_and_waiting_keeps_the_target() {
    let fail = |status, code, now| refused(status, "a", &CallError::answer(code, ""), now);
    let status = fail(fail(started(claim("a", None).status, "a", "1"), Code::INTERNAL, "2"), Code::INTERNAL, "3");
    let times = |status: &crate::status::Status, kind| {
        let found = status.condition(kind).unwrap().clone();
        [found.last_transition_time.unwrap(), found.last_probe_time.unwrap()].join(" ")
    };
    assert_eq!([times(&status, MODIFYING), times(&status, ERROR)], ["1 3", "2 3"]);
    assert_eq!(times(&fail(status.clone(), Code::ABORTED, "4"), ERROR), "4 4");
    assert_eq!(pending(status).modification, claim("", Some((PENDING, "a"))).status.modification);
}

struct Run {
    claim: ClaimRecord,
    state: RetryState,
    on_disk: String,
    on_volume: String,
    /// A call that got no answer, and takes effect at some later time.
    straggler: Option<String>,
}

impl Run {
    /// None if the process crashes.
    fn pass(&mut self, steps: usize, times_out: bool) -> Option<()> {
        let mut steps = 0..steps;
        let target = match plan(&self.claim, |_| true, self.state, Instant::now()) {
            Plan::Resume(target) => target,
            Plan::Start(target) => {
                steps.next()?;
                self.claim.status = started(self.claim.status.clone(), &target, "now");
                self.state.is_certain = true;
                target
            }
            _ => return Some(()),
        };
        steps.next()?;
        assert!(self.straggler.as_ref().is_none_or(|running| *running == target), "two targets race in the driver");
        self.straggler = Some(target.clone());
        steps.next()?;
        if times_out {
            self.state = RetryState::after(&CallError::unanswered(Code::DEADLINE_EXCEEDED, ""), Instant::now());
            return Some(());
        }
        self.on_disk = self.straggler.take()?;
        steps.next()?;
        self.on_volume.clone_from(&target);
        steps.next()?;
        self.claim.status = finished(self.claim.status.clone(), &target);
        Some(())
    }
}

proptest! {
    #![proptest_config(seeded(1024))]

    #[test]
    fn after_any_crashes_disk_volume_and_claim_agree_on_the_last_class(
        passes in prop::collection::vec((prop::sample::select(&["old", "a", "b"][..]), 0..7_usize, any::<bool>()), 0..10),
    ) {
        let mut run =
            Run { claim: claim("old", None), state: RetryState::default(), on_disk: "old".into(), on_volume: "old".into(), straggler: None };
        for (wanted, steps, times_out) in passes {
            run.claim.wanted_class = wanted.into();
            if run.pass(steps, times_out).is_none() {
                run.state = RetryState::default();
            }
        }
        run.pass(5, false).and_then(|()| run.pass(5, false)).unwrap();
        let Run { claim, on_disk, on_volume, straggler, .. } = run;
        prop_assert_eq!([&on_disk, &on_volume, &claim.status.current_class], [&claim.wanted_class; 3]);
        prop_assert_eq!((straggler, claim.status.modification, claim.status.conditions), (None, None, Vec::new()));
    }
}
