use std::time::Duration;

use jiff::Timestamp;
use outrigger_common::{
    cluster::{
        queue::{Outcome, SlowRetry},
        store::Synced,
    },
    driver::{CallError, Code, Finality, Origin},
    storage::Bytes,
};
use outrigger_proto::csi::ControllerExpandVolumeResponse;
use serde_json::json;
use tokio::time::Instant;

use super::{
    annotation::is_obsolete,
    attempt::{Attempt, PodUse, Step},
    plan::*,
};
use crate::{
    records::{ClaimRecord, PRE_RESIZE_CAPACITY, VolumeRecord, fixtures},
    status::{Status, condition},
    step::Observed,
    testing::{Cluster, Fate},
};

const NOW: Timestamp = Timestamp::UNIX_EPOCH;
const REQUESTED: i64 = 30;
const ALLOCATED: i64 = 20;

fn settings(recovers: bool) -> Settings {
    Settings { driver: "d".into(), recovers, slow_retry: Duration::from_mins(1), ..Settings::default() }
}

fn claim(resize_stage: &str, allocated: Option<i64>, conditions: &[&str]) -> ClaimRecord {
    let mut claim = fixtures::claim(REQUESTED, json!({"capacity": {"storage": "10"}}));
    (claim.status.resize_stage, claim.status.allocated) = (resize_stage.into(), allocated.map(Bytes));
    claim.status.conditions = conditions.iter().map(|kind| condition(kind, "", NOW)).collect();
    claim
}

fn target(claim: &ClaimRecord, volume: &VolumeRecord, state: RetryState, settings: &Settings) -> Option<i64> {
    match plan(claim, volume, &state, settings, Instant::now()) {
        Plan::Expand(size) => Some(size.0),
        Plan::Nothing => None,
        other => panic!("{other:?}"),
    }
}

fn kinds(status: &Status) -> Vec<&str> {
    status.conditions.iter().map(|condition| condition.type_.as_str()).collect()
}

fn error(code: Code) -> ExpandError {
    CallError::answer(code, "no").into()
}

#[test]
fn the_target_depends_on_the_stage_and_on_whether_the_volume_has_grown() {
    let (r, a) = (Some(REQUESTED), Some(ALLOCATED));
    // Targets with a PV of the old size, of the allocated size, and of the requested size.
    let rows: [(&str, _, &[&str], _); 12] = [
        ("", None, &[], [r, r, r]),
        ("", None, &[FILESYSTEM_PENDING], [r, r, None]),
        ("", a, &[FILESYSTEM_PENDING], [r, r, r]),
        (IN_PROGRESS, a, &[], [a, a, a]),
        (IN_PROGRESS, None, &[], [r, r, r]),
        (INFEASIBLE, a, &[], [r, r, r]),
        (NODE_PENDING, a, &[], [a, None, None]),
        (NODE_IN_PROGRESS, a, &[], [a, None, None]),
        (NODE_PENDING, None, &[], [r, r, None]),
        (NODE_INFEASIBLE, a, &[], [a, a, r]),
        ("Newer", a, &[], [r, r, r]),
        ("Newer", a, &[FILESYSTEM_PENDING], [r, r, None]),
    ];
    let volumes = [10, ALLOCATED, REQUESTED].map(fixtures::volume);
    let targets =
        |claim: ClaimRecord, state, settings| volumes.each_ref().map(|volume| target(&claim, volume, state, &settings));
    for (resize_stage, allocated, conditions, expected) in rows {
        let claim = claim(resize_stage, allocated, conditions);
        assert_eq!(
            targets(claim.clone(), RetryState::default(), settings(true)),
            expected,
            "{resize_stage:?} {allocated:?} {conditions:?}"
        );
        let without_recovery = [r, r, r.filter(|_| conditions.is_empty())];
        assert_eq!(
            targets(claim, RetryState::default(), settings(false)),
            without_recovery,
            "{resize_stage:?} {conditions:?}"
        );
    }
    let after_final_error = RetryState { last_error_was_final: true, ..RetryState::default() };
    assert_eq!(targets(claim(IN_PROGRESS, a, &[]), after_final_error, settings(true)), [r, r, r]);
    let lowered_too_late = claim(INFEASIBLE, Some(40), &[]);
    assert_eq!(target(&lowered_too_late, &fixtures::volume(40), RetryState::default(), &settings(true)), Some(40));
    let node_only = Settings { node_only: true, ..settings(true) };
    assert_eq!(targets(claim(NODE_INFEASIBLE, a, &[]), RetryState::default(), node_only), [a, a, r]);
}

#[test]
fn only_a_bound_volume_that_is_too_small_and_handed_to_this_driver_is_expanded() {
    type Change = fn(&mut ClaimRecord, &mut VolumeRecord);
    let rows: [(Change, bool); 6] = [
        (|_, _| {}, true),
        (|claim, _| claim.status.capacity = claim.requested, false),
        (|claim, _| claim.uid = "successor".into(), false),
        (|_, volume| volume.origin = Origin::Migrated, false),
        (|claim, volume| (claim.storage_resizer, volume.origin) = (Some("d".into()), Origin::Migrated), true),
        (|claim, volume| (claim.storage_resizer, volume.origin) = (Some("in-tree".into()), Origin::Migrated), false),
    ];
    for (row, (change, grows)) in rows.into_iter().enumerate() {
        let (mut claim, mut volume) = (claim("", None, &[]), fixtures::volume(10));
        change(&mut claim, &mut volume);
        assert_eq!(target(&claim, &volume, RetryState::default(), &settings(true)).is_some(), grows, "row {row}");
    }
}

#[test]
fn an_errors_code_makes_the_expansion_open_final_or_infeasible() {
    let class = |finality| {
        (1..=16)
            .filter(|code| error(Code(*code)).finality() == finality)
            .map(|code| Code(code).to_string())
            .collect::<Vec<_>>()
    };
    assert_eq!(class(Finality::Open), ["Canceled", "DeadlineExceeded", "ResourceExhausted", "Aborted", "Unavailable"]);
    assert_eq!(class(Finality::Infeasible), ["InvalidArgument", "NotFound", "OutOfRange"]);
}

#[test]
fn an_infeasible_size_waits_but_a_changed_request_does_not() {
    let (now, volume, settings) = (Instant::now(), fixtures::volume(10), settings(true));
    let until = now + Duration::from_mins(1);
    let state = RetryState::after(&error(Code::OUT_OF_RANGE), Bytes(REQUESTED), &settings, now);
    let same = claim(INFEASIBLE, Some(REQUESTED), &[]);
    assert_eq!(plan(&same, &volume, &state, &settings, now), Plan::Wait(until - now));
    assert_eq!(plan(&same, &volume, &state, &settings, until), Plan::Expand(Bytes(REQUESTED)));
    let smaller = ClaimRecord { requested: Bytes(ALLOCATED), ..same };
    assert_eq!(plan(&smaller, &volume, &state, &settings, now), Plan::Expand(Bytes(ALLOCATED)));
    assert_eq!(
        RetryState::after(&error(Code::INTERNAL), Bytes(REQUESTED), &settings, now).slow_retry,
        SlowRetry::default()
    );
}

#[test]
fn with_recovery_each_status_patch_changes_only_its_own_fields() {
    let settings = settings(true);
    let old = claim(INFEASIBLE, Some(ALLOCATED), &["Other", CONTROLLER_ERROR]).status;
    let repeat = started(old.clone(), Bytes(ALLOCATED), &settings, NOW);
    assert_eq!((&*repeat.resize_stage, kinds(&repeat)), (INFEASIBLE, vec!["Other", CONTROLLER_ERROR, RESIZING]));
    let fresh = started(old, Bytes(REQUESTED), &settings, NOW);
    assert_eq!(
        (&*fresh.resize_stage, fresh.allocated, kinds(&fresh)),
        (IN_PROGRESS, Some(Bytes(REQUESTED)), vec!["Other", RESIZING])
    );

    let for_node = finished(
        repeat.clone(),
        Expanded { from: Bytes(10), size: Bytes(32), node_expansion_required: true },
        &settings,
        NOW,
    );
    assert_eq!(
        (&*for_node.resize_stage, for_node.capacity, for_node.node_expansion_not_required),
        (NODE_PENDING, Bytes(10), false)
    );
    assert_eq!(kinds(&for_node), ["Other", CONTROLLER_ERROR, RESIZING, FILESYSTEM_PENDING]);
    let done =
        finished(repeat, Expanded { from: Bytes(10), size: Bytes(32), node_expansion_required: false }, &settings, NOW);
    assert_eq!(
        (&*done.resize_stage, done.capacity, done.allocated, done.node_expansion_not_required),
        ("", Bytes(32), Some(Bytes(ALLOCATED)), true)
    );
    assert_eq!(kinds(&done), ["Other"]);

    let stage_after = |code| failed(fresh.clone(), &error(code), &settings, NOW).map(|status| status.resize_stage);
    let stages = [Code::OUT_OF_RANGE, Code::INTERNAL, Code::ABORTED].map(stage_after);
    assert_eq!(stages, [Some(INFEASIBLE.into()), Some(IN_PROGRESS.into()), None]);
}

#[test]
fn without_recovery_only_conditions_and_capacity_are_written() {
    let settings = settings(false);
    let begun = started(claim("", None, &["Other", FILESYSTEM_PENDING]).status, Bytes(REQUESTED), &settings, NOW);
    assert_eq!(kinds(&begun), ["Other", RESIZING]);
    assert_eq!(failed(begun.clone(), &error(Code::OUT_OF_RANGE), &settings, NOW), None);
    for (node_expansion_required, capacity, conditions) in
        [(true, 10, vec!["Other", FILESYSTEM_PENDING]), (false, 32, vec!["Other"])]
    {
        let end = finished(
            begun.clone(),
            Expanded { from: Bytes(10), size: Bytes(32), node_expansion_required },
            &settings,
            NOW,
        );
        assert_eq!(
            (end.capacity.0, kinds(&end), end.allocated, &*end.resize_stage, end.node_expansion_not_required),
            (capacity, conditions, None, "", false)
        );
    }
}

#[test]
fn a_reply_below_the_target_is_a_final_error_that_gives_both_sizes() {
    for capacity_bytes in [-1, 1, 29] {
        let error = check_reply(
            &Call::new(Bytes(30), &claim("", None, &[]), &fixtures::volume(10)),
            ControllerExpandVolumeResponse { capacity_bytes, node_expansion_required: true },
        )
        .unwrap_err();
        assert_eq!(error.finality(), Finality::Final);
        assert!(error.to_string().contains(&format!("{capacity_bytes} bytes, less than the 30")));
    }
}

#[test]
fn a_node_step_that_the_pv_or_the_claim_records_outlasts_an_answer_without_one() {
    let rows: [(&str, &[&str], _, _, _); 5] = [
        ("", &[], true, REQUESTED, true),
        ("", &[], true, 10, false),
        ("", &[], false, REQUESTED, false),
        ("", &[FILESYSTEM_PENDING], false, REQUESTED, true),
        (NODE_INFEASIBLE, &[], false, REQUESTED, true),
    ];
    for (row, (stage, conditions, is_annotated, capacity, expected)) in rows.into_iter().enumerate() {
        let mut volume = fixtures::volume(capacity);
        volume.has_pre_resize_capacity = is_annotated;
        let call = Call::new(Bytes(REQUESTED), &claim(stage, None, conditions), &volume);
        let reply = ControllerExpandVolumeResponse { capacity_bytes: REQUESTED, node_expansion_required: false };
        assert_eq!(check_reply(&call, reply).unwrap().node_expansion_required, expected, "row {row}");
    }
}

#[test]
fn an_answer_is_recorded_again_unless_the_kubelet_has_overtaken_it() {
    let expanded = Expanded { from: Bytes(10), size: Bytes(ALLOCATED), node_expansion_required: true };
    let (mut claim, volume) = (claim("", Some(ALLOCATED), &[]), fixtures::volume(ALLOCATED));
    let next = |claim: &ClaimRecord| {
        plan(
            claim,
            &volume,
            &RetryState { expanded: Some(expanded), ..RetryState::default() },
            &settings(true),
            Instant::now(),
        )
    };
    assert_eq!(next(&claim), Plan::Record(expanded));
    claim.status.capacity = expanded.size;
    assert_eq!(next(&claim), Plan::Expand(Bytes(REQUESTED)));
}

/// Takes the steps before the call with requests that succeed. Gives their names, and the step that follows them.
fn prepare(attempt: &mut Attempt, cluster: &mut Cluster, is_used: bool, secret: Fate) -> (Vec<&'static str>, Step) {
    let mut names = Vec::new();
    loop {
        match attempt.next(cluster.observe()) {
            Step::GetVolume(target) => {
                attempt.got_volume(target, cluster.volume.get(Fate::Succeeds));
                names.push("PV");
            }
            Step::SyncPods => {
                attempt.synced_pods(PodUse::Known(Synced::assume(is_used)));
                names.push("pods");
            }
            Step::ReadSecret(reference) => {
                attempt.read_secret(secret.of_secret(reference));
                names.push("Secret");
            }
            Step::MarkResizing(status) => {
                attempt.marked_resizing(cluster.patch_claim(Fate::Succeeds, &status));
                names.push("claim");
            }
            other => return (names, other),
        }
    }
}

#[test]
fn the_claim_is_patched_last_before_a_call_and_even_if_no_call_can_follow() {
    let (settings, wait) = (settings(true), Outcome::Wait(Duration::from_mins(1)));
    let rows: [(_, _, _, &[&str], _); 4] = [
        (false, false, Fate::Succeeds, &["PV", "Secret", "claim"], None),
        (false, false, Fate::Fails, &["PV", "Secret", "claim"], Some(Outcome::Retry)),
        (true, false, Fate::Succeeds, &["PV", "pods", "Secret", "claim"], None),
        (true, true, Fate::Succeeds, &["PV", "pods", "claim"], Some(wait)),
    ];
    for (was_in_use, is_used, secret, expected, instead_of_call) in rows {
        let mut attempt =
            Attempt::new(&settings, "u", &"pv".into(), RetryState { was_in_use, ..RetryState::default() });
        let mut cluster = Cluster::new(claim("", None, &[]), fixtures::volume(10));
        let (names, last) = prepare(&mut attempt, &mut cluster, is_used, secret);
        let outcome = match last {
            Step::Call { .. } => None,
            Step::Finish(end) => Some(end.outcome),
            other => panic!("{other:?}"),
        };
        assert_eq!((names.as_slice(), outcome), (expected, instead_of_call));
    }
}

#[test]
fn the_pv_gets_its_size_and_its_annotation_although_the_claim_is_deleted_during_the_call() {
    let settings = Settings { annotates: true, ..settings(true) };
    let mut attempt = Attempt::new(&settings, "u", &"pv".into(), RetryState::default());
    let mut cluster = Cluster::new(claim("", None, &[]), fixtures::volume(10));
    let (_, Step::Call { call, .. }) = prepare(&mut attempt, &mut cluster, false, Fate::Succeeds) else { panic!() };
    let reply = ControllerExpandVolumeResponse { capacity_bytes: 32, node_expansion_required: true };
    attempt.called(call, Ok(reply), Instant::now());
    let Step::PatchVolume(patch) = attempt.next(Observed { claim: None, ..cluster.observe() }) else { panic!() };
    assert_eq!(patch["spec"], json!({"capacity": {"storage": "32"}}));
    assert_eq!(patch["metadata"], json!({"annotations": {PRE_RESIZE_CAPACITY: "10"}}));
}

#[test]
fn the_annotation_is_obsolete_once_the_pvs_own_claim_has_its_size() {
    for (is_annotated, uid, capacity, expected) in
        [(true, "u", 20, true), (true, "u", 10, false), (true, "other", 20, false), (false, "u", 20, false)]
    {
        let (mut claim, mut volume) = (claim("", None, &[]), fixtures::volume(20));
        (claim.uid, claim.status.capacity) = (uid.into(), Bytes(capacity));
        volume.pre_resize_claim = is_annotated.then(|| Box::new("ns/claim".into()));
        assert_eq!(is_obsolete(&claim, &volume), expected, "{is_annotated} {uid} {capacity}");
    }
}
