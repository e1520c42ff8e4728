use std::time::Duration;

use outrigger_common::{
    driver::{CallError, Code, Origin},
    storage::Bytes,
    testing::seeded,
};
use outrigger_proto::csi::ControllerExpandVolumeResponse;
use proptest::prelude::*;
use serde_json::json;
use tokio::time::Instant;

use super::plan::*;
use crate::{
    records::{ClaimRecord, VolumeRecord, fixtures},
    status::{Status, condition},
};

const REQUESTED: i64 = 30;
const ALLOCATED: i64 = 20;

fn settings(recovers: bool) -> Settings {
    Settings { driver: "d".into(), recovers, node_only: false }
}

fn claim(resize_status: &str, allocated: Option<i64>, conditions: &[&str]) -> ClaimRecord {
    let mut claim = fixtures::claim(REQUESTED, json!({"capacity": {"storage": "10"}}));
    (claim.status.resize_status, claim.status.allocated) = (resize_status.into(), allocated.map(Bytes));
    claim.status.conditions = conditions.iter().map(|kind| condition(kind, "", "then")).collect();
    claim
}

fn target(claim: &ClaimRecord, volume: &VolumeRecord, state: RetryState, settings: &Settings) -> Option<i64> {
    match plan(claim, volume, &state, settings, Instant::now()) {
        Plan::Grow(size) => Some(size.0),
        Plan::Nothing => None,
        other => panic!("{other:?}"),
    }
}

fn kinds(status: &Status) -> Vec<&str> {
    status.conditions.iter().map(|condition| condition.r#type.as_str()).collect()
}

fn refusal(code: Code) -> Refusal {
    CallError::answer(code, "no").into()
}

#[test]
fn the_target_depends_on_the_stage_and_on_whether_the_volume_has_grown() {
    let (r, a) = (Some(REQUESTED), Some(ALLOCATED));
    // Targets with a PV of the old size, of the allocated size, and of the requested size.
    let rows: [(&str, _, &[&str], _); 12] = [
        ("", None, &[], [r, r, r]),
        ("", None, &[FILESYSTEM_PENDING], [r, r, None]),
        ("", a, &[FILESYSTEM_PENDING], [r, r, a]),
        (IN_PROGRESS, a, &[], [a, a, a]),
        (IN_PROGRESS, None, &[], [r, r, r]),
        (INFEASIBLE, a, &[], [r, r, a]),
        (NODE_PENDING, a, &[], [a, None, None]),
        (NODE_IN_PROGRESS, a, &[], [a, None, None]),
        (NODE_PENDING, None, &[], [r, r, None]),
        (NODE_INFEASIBLE, a, &[], [a, a, a]),
        ("Newer", a, &[], [r, r, r]),
        ("Newer", a, &[FILESYSTEM_PENDING], [r, r, None]),
    ];
    let volumes = [10, ALLOCATED, REQUESTED].map(fixtures::volume);
    let targets =
        |claim: ClaimRecord, state, settings| volumes.each_ref().map(|volume| target(&claim, volume, state, &settings));
    for (resize_status, allocated, conditions, expected) in rows {
        let claim = claim(resize_status, allocated, conditions);
        assert_eq!(
            targets(claim.clone(), RetryState::default(), settings(true)),
            expected,
            "{resize_status:?} {allocated:?} {conditions:?}"
        );
        let without_recovery = [r, r, r.filter(|_| conditions.is_empty())];
        assert_eq!(
            targets(claim, RetryState::default(), settings(false)),
            without_recovery,
            "{resize_status:?} {conditions:?}"
        );
    }
    let failed = RetryState { failed_for_good: true, ..RetryState::default() };
    assert_eq!(targets(claim(IN_PROGRESS, a, &[]), failed, settings(true)), [r, r, a]);
    let node_only = Settings { node_only: true, ..settings(true) };
    assert_eq!(targets(claim(NODE_INFEASIBLE, a, &[]), RetryState::default(), node_only), [a, a, r]);
}

#[test]
fn only_our_own_bound_volumes_that_are_too_small_are_grown() {
    type Change = fn(&mut ClaimRecord, &mut VolumeRecord);
    let rows: [(Change, bool); 6] = [
        (|_, _| {}, true),
        (|claim, _| claim.status.capacity = claim.requested, false),
        (|claim, _| claim.uid = "successor".into(), false),
        (|claim, volume| (claim.resizer, volume.form) = (Some("d".into()), None), false),
        (|claim, volume| (claim.resizer, volume.form) = (Some("d".into()), Some(Origin::Migrated)), true),
        (|claim, volume| (claim.resizer, volume.form) = (Some("in-tree".into()), Some(Origin::Migrated)), false),
    ];
    for (row, (change, grows)) in rows.into_iter().enumerate() {
        let (mut claim, mut volume) = (claim("", None, &[]), fixtures::volume(10));
        change(&mut claim, &mut volume);
        assert_eq!(target(&claim, &volume, RetryState::default(), &settings(true)).is_some(), grows, "row {row}");
    }
}

#[test]
fn codes_fall_into_three_classes() {
    let class = |finality| {
        (1..=16)
            .filter(|code| refusal(Code(*code)).finality() == finality)
            .map(|code| Code(code).to_string())
            .collect::<Vec<_>>()
    };
    assert_eq!(class(Finality::Open), ["Canceled", "DeadlineExceeded", "ResourceExhausted", "Aborted", "Unavailable"]);
    assert_eq!(class(Finality::Infeasible), ["InvalidArgument", "NotFound", "OutOfRange"]);
}

#[test]
fn an_infeasible_target_is_held_but_a_changed_one_is_not() {
    let (now, volume, settings) = (Instant::now(), fixtures::volume(10), settings(true));
    let until = now + Duration::from_mins(1);
    let state = RetryState::after(Finality::Infeasible, until, &settings);
    let same = claim(INFEASIBLE, Some(REQUESTED), &[]);
    assert_eq!(plan(&same, &volume, &state, &settings, now), Plan::Hold(until));
    assert_eq!(plan(&same, &volume, &state, &settings, until), Plan::Grow(Bytes(REQUESTED)));
    assert_eq!(plan(&claim(INFEASIBLE, Some(99), &[]), &volume, &state, &settings, now), Plan::Grow(Bytes(REQUESTED)));
    assert_eq!(RetryState::after(Finality::Final, until, &settings).held_until, None);
}

#[test]
fn with_recovery_each_write_touches_its_own_fields() {
    let settings = settings(true);
    let old = claim(INFEASIBLE, Some(ALLOCATED), &["Other", CONTROLLER_ERROR]).status;
    let repeat = started(old.clone(), Bytes(ALLOCATED), &settings, "now");
    assert_eq!((&*repeat.resize_status, kinds(&repeat)), (INFEASIBLE, vec!["Other", CONTROLLER_ERROR, RESIZING]));
    let fresh = started(old, Bytes(REQUESTED), &settings, "now");
    assert_eq!(
        (&*fresh.resize_status, fresh.allocated, kinds(&fresh)),
        (IN_PROGRESS, Some(Bytes(REQUESTED)), vec!["Other", RESIZING])
    );

    let for_node = finished(repeat.clone(), Grown { size: Bytes(32), needs_node: true }, &settings, "now");
    assert_eq!(
        (&*for_node.resize_status, for_node.capacity, for_node.node_expansion_not_required),
        (NODE_PENDING, Bytes(10), false)
    );
    assert_eq!(kinds(&for_node), ["Other", CONTROLLER_ERROR, RESIZING, FILESYSTEM_PENDING]);
    let done = finished(repeat, Grown { size: Bytes(32), needs_node: false }, &settings, "now");
    assert_eq!(
        (&*done.resize_status, done.capacity, done.allocated, done.node_expansion_not_required),
        ("", Bytes(32), Some(Bytes(ALLOCATED)), true)
    );
    assert_eq!(kinds(&done), ["Other"]);

    let stage_after =
        |code| refused(fresh.clone(), &refusal(code), &settings, "now").map(|status| status.resize_status);
    let stages = [Code::OUT_OF_RANGE, Code::INTERNAL, Code::ABORTED].map(stage_after);
    assert_eq!(stages, [Some(INFEASIBLE.into()), Some(IN_PROGRESS.into()), None]);
}

#[test]
fn without_recovery_only_conditions_and_capacity_are_written() {
    let settings = settings(false);
    let begun = started(claim("", None, &["Other", FILESYSTEM_PENDING]).status, Bytes(REQUESTED), &settings, "now");
    assert_eq!(kinds(&begun), ["Other", RESIZING]);
    assert_eq!(refused(begun.clone(), &refusal(Code::OUT_OF_RANGE), &settings, "now"), None);
    for (needs_node, capacity, conditions) in
        [(true, 10, vec!["Other", FILESYSTEM_PENDING]), (false, 32, vec!["Other"])]
    {
        let end = finished(begun.clone(), Grown { size: Bytes(32), needs_node }, &settings, "now");
        assert_eq!(
            (end.capacity.0, kinds(&end), end.allocated, &*end.resize_status, end.node_expansion_not_required),
            (capacity, conditions, None, "", false)
        );
    }
}

#[test]
fn a_short_answer_is_a_final_error_that_gives_both_sizes() {
    for capacity_bytes in [-1, 0, 29] {
        let error = judge(Bytes(30), ControllerExpandVolumeResponse { capacity_bytes, node_expansion_required: true })
            .unwrap_err();
        assert_eq!(error.finality(), Finality::Final);
        assert!(error.to_string().contains(&format!("{capacity_bytes} bytes, less than the 30")));
    }
}

#[test]
fn an_answer_is_recorded_again_unless_the_kubelet_has_overtaken_it() {
    let grown = Grown { size: Bytes(ALLOCATED), needs_node: true };
    let (mut claim, volume) = (claim("", Some(ALLOCATED), &[]), fixtures::volume(ALLOCATED));
    let next = |claim: &ClaimRecord| {
        plan(
            claim,
            &volume,
            &RetryState { grown: Some(grown), ..RetryState::default() },
            &settings(true),
            Instant::now(),
        )
    };
    assert_eq!(next(&claim), Plan::Record(grown));
    claim.status.capacity = grown.size;
    assert_eq!(next(&claim), Plan::Grow(Bytes(REQUESTED)));
}

#[derive(Clone, Debug)]
enum Event {
    Ask(i64),
    /// A pass that gets through this many steps, and then either fails a write or crashes.
    Reconciliation {
        steps: usize,
        crashes: bool,
        loses_reply: bool,
    },
    Kubelet,
}

struct Run {
    claim: ClaimRecord,
    volume: VolumeRecord,
    state: RetryState,
    settings: Settings,
    needs_node: bool,
    disk: Bytes,
    file_system: Bytes,
}

impl Run {
    fn pass(&mut self, steps: usize, loses_reply: bool) -> Option<()> {
        let mut steps = 0..steps;
        let grown = match plan(&self.claim, &self.volume, &self.state, &self.settings, Instant::now()) {
            Plan::Nothing | Plan::Hold(_) => return None,
            Plan::Record(grown) => grown,
            Plan::Grow(target) => {
                steps.next()?;
                self.claim.status = started(self.claim.status.clone(), target, &self.settings, "now");
                steps.next()?;
                self.disk = self.disk.max(target);
                if loses_reply {
                    self.state = RetryState::after(Finality::Open, Instant::now(), &self.settings);
                    return None;
                }
                Grown { size: self.disk, needs_node: self.needs_node }
            }
        };
        self.state.grown = Some(grown);
        steps.next()?;
        self.volume.capacity = self.volume.capacity.max(grown.size);
        steps.next()?;
        self.claim.status = finished(self.claim.status.clone(), grown, &self.settings, "now");
        self.state.grown = None;
        Some(())
    }

    fn happen(&mut self, event: &Event) {
        match *event {
            Event::Ask(more) => self.claim.requested.0 += more,
            Event::Reconciliation { steps, crashes, loses_reply } => {
                if self.pass(steps, loses_reply).is_none() && crashes {
                    self.state = RetryState::default();
                }
            }
            Event::Kubelet if self.claim.status.condition(FILESYSTEM_PENDING).is_some() => {
                self.file_system = self.volume.capacity;
                let status = &mut self.claim.status;
                (status.capacity, status.resize_status, status.conditions) =
                    (self.file_system, String::new(), Vec::new());
            }
            Event::Kubelet => {}
        }
        let usable = if self.needs_node { self.file_system } else { self.disk };
        assert!(
            self.claim.status.capacity <= usable && self.volume.capacity <= self.disk,
            "a size was promised too early"
        );
    }
}

fn event() -> impl Strategy<Value = Event> {
    let pass = (0..6_usize, any::<bool>(), any::<bool>())
        .prop_map(|(steps, crashes, loses_reply)| Event::Reconciliation { steps, crashes, loses_reply });
    prop_oneof![1 => (1..9_i64).prop_map(Event::Ask), 4 => pass, 1 => Just(Event::Kubelet)]
}

proptest! {
    #![proptest_config(seeded(1024))]

    #[test]
    fn after_any_crashes_the_claim_gets_its_size_and_its_node_step(
        events in prop::collection::vec(event(), 0..16), recovers: bool, needs_node: bool,
    ) {
        let (claim, volume, state) = (claim("", None, &[]), fixtures::volume(10), RetryState::default());
        let mut run = Run { claim, volume, state, settings: settings(recovers), needs_node, disk: Bytes(10), file_system: Bytes(10) };
        let calm = [Event::Reconciliation { steps: 4, crashes: false, loses_reply: false }, Event::Kubelet];
        for event in events.iter().chain(calm.iter().cycle().take(6)) {
            run.happen(event);
        }
        let Run { claim, volume, .. } = run;
        prop_assert_eq!((claim.status.capacity, volume.capacity), (claim.requested, claim.requested));
        prop_assert_eq!((&*claim.status.resize_status, claim.status.conditions), ("", Vec::new()));
    }
}
