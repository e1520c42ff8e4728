use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use outrigger_common::{
    cluster::{
        queue::{Outcome, SlowRetry},
        store::Synced,
    },
    driver::{CallError, Code},
};
use serde_json::json;
use tokio::time::Instant;

use super::{
    attempt::{Attempt, Settings, Step},
    plan::*,
};
use crate::{
    records::{ClaimRecord, fixtures},
    status::Status,
    testing::{Cluster, Fate},
};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;

fn claim(wanted: &str, recorded: Option<(&str, &str)>) -> ClaimRecord {
    let recorded =
        recorded.map(|(status, target)| json!({"status": status, "targetVolumeAttributesClassName": target}));
    let status = json!({"currentVolumeAttributesClassName": "old", "modifyVolumeStatus": recorded});
    ClaimRecord { wanted_class: wanted.into(), ..fixtures::claim(0, status) }
}

#[test]
fn the_plan_follows_from_the_wanted_class_the_status_and_the_last_error() {
    let (now, second) = (Instant::now(), Duration::from_secs(1));
    let (unsure, sure) = (RetryState::default(), RetryState { no_call_is_open: true, ..RetryState::default() });
    let infeasible_until = |until| RetryState { slow_retry: SlowRetry::new("a", until), ..sure };
    let (start, resume) = (|name: &str| Plan::Start(name.into()), |name: &str| Plan::Resume(name.into()));
    let rows = [
        ("a", Some((INFEASIBLE, "a")), infeasible_until(now + second), Plan::Wait(second)),
        ("a", Some((INFEASIBLE, "a")), infeasible_until(now), start("a")),
        ("a", Some((INFEASIBLE, "a")), unsure, start("a")),
        ("old", Some((INFEASIBLE, "a")), infeasible_until(now + second), start("old")),
        ("old", None, unsure, Plan::Nothing),
        ("", None, unsure, Plan::Nothing),
        ("", Some((PENDING, "")), sure, Plan::Nothing),
        ("", Some((IN_PROGRESS, "a")), sure, resume("a")),
        ("b", Some((IN_PROGRESS, "a")), unsure, resume("a")),
        ("b", Some((IN_PROGRESS, "a")), sure, start("b")),
        ("a", Some((PENDING, "")), unsure, start("a")),
        ("a", None, unsure, start("a")),
    ];
    for (wanted, recorded, state, expected) in rows {
        assert_eq!(plan(&claim(wanted, recorded), state, now), expected, "{wanted:?} {recorded:?}");
    }
}

#[test]
fn emptying_the_class_cancels_once_and_keeps_the_error() {
    let mut claim = claim("", None);
    claim.status = failed(claim.status, "a", &CallError::answer(Code::INVALID_ARGUMENT, "no"), NOW);
    assert_eq!(plan(&claim, RetryState::default(), Instant::now()), Plan::Cancel);
    claim.status = cancelled(claim.status);
    assert_eq!(plan(&claim, RetryState::default(), Instant::now()), Plan::Nothing);
    assert!(claim.status.condition(ERROR).is_some() && claim.status.modification.is_some());
}

#[test]
fn an_errors_code_decides_the_status_and_the_next_attempt() {
    for (code, stage, no_call_is_open, retries_slowly) in [
        (Code::INVALID_ARGUMENT, INFEASIBLE, true, true),
        (Code::NOT_FOUND, IN_PROGRESS, true, false),
        (Code::OUT_OF_RANGE, IN_PROGRESS, true, false),
        (Code::RESOURCE_EXHAUSTED, IN_PROGRESS, false, false),
        (Code::DEADLINE_EXCEEDED, IN_PROGRESS, false, false),
    ] {
        let error = CallError::answer(code, "why");
        let status = failed(claim("a", None).status, "a", &error, NOW);
        let state = RetryState::after(&error, "a", Instant::now());
        let shown = status.condition(ERROR).unwrap().clone();
        assert_eq!((shown.reason, shown.message), (Some(code.to_string()), Some("why".into())));
        assert_eq!(
            (&*status.modification.unwrap().status, state.no_call_is_open, state.slow_retry != SlowRetry::default()),
            (stage, no_call_is_open, retries_slowly)
        );
    }
}

#[test]
fn a_conditions_transition_time_moves_only_with_its_reason() {
    let at = |second| Timestamp::from_second(second).unwrap();
    let fail = |status, code, second| failed(status, "a", &CallError::answer(code, ""), at(second));
    let status = fail(fail(started(claim("a", None).status, "a", at(1)), Code::INTERNAL, 2), Code::INTERNAL, 3);
    let times = |status: &Status, type_| {
        let found = status.condition(type_).unwrap().clone();
        [found.last_transition_time, found.last_probe_time].map(|time| time.unwrap().0.as_second())
    };
    assert_eq!([times(&status, MODIFYING), times(&status, ERROR)], [[1, 3], [2, 3]]);
    assert_eq!(times(&fail(status, Code::ABORTED, 4), ERROR), [4, 4]);
}

#[test]
fn a_pending_modification_keeps_its_earlier_target() {
    let status = pending(claim("b", Some((INFEASIBLE, "a"))).status);
    assert_eq!(status, claim("b", Some((PENDING, "a"))).status);
}

/// Takes the steps of a new process with requests that succeed, up to the call or the end, and gives their names.
fn steps(mut cluster: Cluster) -> Vec<&'static str> {
    let (settings, fate) = (Settings::default(), Fate::Succeeds);
    let mut attempt = Attempt::new(&settings, &"ns/claim".into(), &"pv".into(), RetryState::default());
    let mut names = Vec::new();
    loop {
        let (name, ()) = match attempt.next(cluster.observe()) {
            Step::SyncClass(target) => {
                let class = Synced::assume((target != "absent").then(Arc::default));
                ("class", attempt.synced_class(target, Ok(class)))
            }
            Step::GetVolume => ("PV", attempt.got_volume(cluster.volume.get(fate))),
            Step::ReadSecret(reference) => ("Secret", attempt.read_secret(fate.of_secret(reference))),
            Step::GetClaim => ("get claim", attempt.got_claim(cluster.claim.get(fate))),
            Step::MarkModifying(status) => {
                ("patch claim", attempt.marked_modifying(cluster.patch_claim(fate, &status)))
            }
            Step::MarkAndFinish(status, end) => {
                ("patch claim", attempt.marked_and_finished(end, cluster.patch_claim(fate, &status)))
            }
            Step::Call { .. } => return [names, vec!["call"]].concat(),
            Step::Finish(end) if end.outcome == Outcome::Idle => return names,
            Step::Finish(_) => return [names, vec!["warn"]].concat(),
            Step::PatchVolume(_) => panic!("the PV is patched only after a call"),
        };
        names.push(name);
    }
}

#[test]
fn neither_a_call_nor_a_warning_rests_on_a_cached_claim() {
    let settled = || Some(claim("old", None));
    let rows: [(_, _, &[&str]); 8] = [
        (claim("a", None), None, &["class", "PV", "Secret", "patch claim", "call"]),
        (claim("a", None), settled(), &["class", "PV", "Secret", "patch claim"]),
        (claim("a", Some((IN_PROGRESS, "a"))), None, &["class", "PV", "Secret", "get claim", "call"]),
        (claim("a", Some((IN_PROGRESS, "a"))), settled(), &["class", "PV", "Secret", "get claim"]),
        (claim("absent", None), None, &["class", "patch claim", "warn"]),
        (claim("absent", None), settled(), &["class", "patch claim"]),
        (claim("a", Some((IN_PROGRESS, "absent"))), None, &["class", "get claim", "warn"]),
        (claim("a", Some((IN_PROGRESS, "absent"))), settled(), &["class", "get claim"]),
    ];
    for (row, (cached, live, expected)) in rows.into_iter().enumerate() {
        let mut cluster = Cluster::new(cached, fixtures::volume(0));
        if let Some(live) = live {
            cluster.claim.edit(|claim| *claim = live);
        }
        assert_eq!(steps(cluster), expected, "row {row}");
    }
}

#[test]
fn a_pv_whose_name_has_passed_to_another_claims_volume_is_not_modified() {
    for recorded in [None, Some((IN_PROGRESS, "a"))] {
        let mut cluster = Cluster::new(claim("a", recorded), fixtures::volume(0));
        cluster.volume.edit(|volume| *volume = fixtures::volume_of("another claim", 0));
        assert_eq!(steps(cluster), ["class", "PV"], "{recorded:?}");
    }
}

#[test]
fn the_new_class_is_written_only_to_a_pv_with_the_handle_that_was_modified() {
    let (settings, cluster) = (Settings::default(), Cluster::new(claim("a", None), fixtures::volume(0)));
    for (handle, is_patched) in [("h", true), ("replaced", false)] {
        let mut attempt = Attempt::new(&settings, &"ns/claim".into(), &"pv".into(), RetryState::default());
        attempt.called("a".into(), handle.into(), Ok(()), Instant::now());
        assert_eq!(matches!(attempt.next(cluster.observe()), Step::PatchVolume(_)), is_patched, "{handle}");
    }
}
