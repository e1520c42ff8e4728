//! Tables of what [`next`] does with a PV.

use std::time::Duration;

use jiff::Timestamp;
use outrigger_common::{
    cluster::store::Synced,
    storage::{PersistentVolume, PersistentVolumeClaim, Phase, ReclaimPolicy},
};

use super::{
    attachments::Attachment,
    next::{Done, Observed, State, Step, next},
};
use crate::{
    orphan,
    records::{Alias, FINALIZER, PvAction},
    testing::fixtures,
};

/// A PV, and the answers that a reconcile of it gets.
struct Case {
    cached: PersistentVolume,
    /// What the API server's PV has that the cached one lacks.
    change: fn(&mut PersistentVolume),
    observed: Observed,
    state: State,
    /// For each other PV of the volume, whether it is to be deleted too.
    aliases: Vec<bool>,
    /// For each attachment, whether it is being deleted.
    attachments: Vec<bool>,
    claim: Option<PersistentVolumeClaim>,
    /// The step that fails.
    fails: &'static str,
}

impl Case {
    fn released() -> Self {
        let mut cached = fixtures::volume("pv", "handle", ReclaimPolicy::Delete, &fixtures::meta("ns", "claim", 1));
        (cached.metadata.finalizers, cached.status.phase) = (vec![FINALIZER.into()], Phase::Released);
        Self {
            cached,
            change: |_| {},
            observed: Observed::default(),
            state: State::default(),
            aliases: Vec::new(),
            attachments: Vec::new(),
            claim: None,
            fails: "",
        }
        .with(|case| (case.observed.may_patch, case.observed.driver_attaches) = (true, true))
    }

    /// It is a minute old, which is the limit.
    fn orphan() -> Self {
        Self::released().with(|case| {
            orphan::mark(&mut case.cached, false);
            case.cached.metadata.finalizers.clear();
            case.cached.metadata.creation_timestamp = Some(Timestamp::UNIX_EPOCH);
            case.observed.now = Timestamp::from_second(60).unwrap();
            case.observed.delete_orphans_after = Some(Duration::from_mins(1));
        })
    }

    fn with(mut self, change: fn(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Gives the names of the steps, and how the reconcile ends.
    fn reconcile(&mut self) -> String {
        let action = |volume: &PersistentVolume| PvAction::of(volume, true).map(Into::into);
        let (observed, mut live, mut steps) = (&mut self.observed, self.cached.clone(), Vec::new());
        (self.change)(&mut live);
        observed.action = action(&self.cached);
        while steps.len() < 10 {
            let step = next(observed, &mut self.state);
            let debug = format!("{step:?}");
            if let Step::Finish(..) = step {
                return steps.into_iter().chain([debug]).collect::<Vec<_>>().join(" ");
            }
            steps.push(debug.split(['(', ' ']).next().unwrap().to_owned());
            match step {
                _ if steps.last().unwrap() == self.fails => observed.failure = Some("no".into()),
                Step::ReadSecret(_) => observed.has_read_secret = true,
                Step::FindHolders { attachments } => {
                    let alias = |&is_to_be_deleted| Alias { name: "other".into(), is_to_be_deleted };
                    let attachment = |&is_deleting| Attachment {
                        volume: "pv".into(),
                        node: std::sync::Arc::new("n".into()),
                        is_deleting,
                    };
                    observed.aliases = Some(Synced::assume(self.aliases.iter().map(alias).collect()));
                    observed.attachments =
                        attachments.then(|| Synced::assume(self.attachments.iter().map(attachment).collect()));
                }
                Step::ReadPv => observed.live_action = Some(action(&live)),
                Step::ReadClaim(_) => observed.claim = Some(self.claim.clone()),
                Step::DeleteVolume(_) => observed.done = Some(Done::DeletedVolume),
                Step::DeletePv(_) => observed.done = Some(Done::DeletedPv),
                _ => observed.done = Some(Done::Patched),
            }
        }
        panic!("the reconcile does not end: {steps:?}");
    }
}

type Row<'a> = (fn(&mut Case), &'a str);

/// Each row changes the `base` case, and gives the steps that follow the `common` ones.
#[track_caller]
fn check(base: fn() -> Case, common: &str, rows: &[Row]) {
    for (number, (change, expected)) in rows.iter().enumerate() {
        assert_eq!(base().with(*change).reconcile(), format!("{common} {expected}").trim(), "row {number}");
    }
}

const IDLE: &str = "Finish(Idle, None)";
const DELETED: &str = r#"Finish(Done("delete"), Some(Deleted))"#;
const CHECKS: &str = "ReadSecret FindHolders ReadPv";

#[test]
fn the_volume_goes_first_then_the_pv_and_then_the_finalizer() {
    let whole = &*format!("DeletePv RemoveFinalizer {DELETED}");
    check(
        Case::released,
        &format!("{CHECKS} DeleteVolume"),
        &[
            (|_| {}, whole),
            (|case| case.aliases = vec![true], whole),
            (|case| (case.attachments, case.observed.driver_attaches) = (vec![false], false), whole),
            (
                |case| {
                    case.cached.metadata.finalizers.clear();
                    case.observed.may_patch = false;
                },
                &format!("DeletePv {DELETED}"),
            ),
            (
                |case| case.cached.metadata.deletion_timestamp = Some(Timestamp::UNIX_EPOCH),
                &format!("RemoveFinalizer {DELETED}"),
            ),
            (|case| case.fails = "DeleteVolume", r#"Finish(Retry, Some(NotDeleted("no")))"#),
        ],
    );
}

#[test]
fn another_pv_or_an_attachment_holds_the_volume() {
    let waits = |report: &str, cause: &str| format!("Finish(Wait(300s), Some({report}({cause:?})))");
    let attached = "persistentvolume pv is still attached to node n";
    check(
        Case::released,
        "ReadSecret FindHolders",
        &[
            (|case| case.aliases = vec![true, false], &waits("Held", "the PV other names the same volume")),
            (
                |case| case.attachments = vec![true, false],
                &format!("Finish(InProgress(15s), Some(Detaching({attached:?})))"),
            ),
            (
                |case| {
                    case.attachments = vec![true, false];
                    case.state.attached_since = Timestamp::from_second(-15).ok();
                },
                &waits("Held", attached),
            ),
            (|case| case.attachments = vec![true], &waits("Detaching", attached)),
            (|case| case.fails = "FindHolders", r#"Finish(Retry, Some(NotDeleted("no")))"#),
        ],
    );
}

#[test]
fn the_api_servers_pv_has_the_last_word() {
    check(
        Case::released,
        CHECKS,
        &[
            (|case| case.change = |pv| pv.spec.persistent_volume_reclaim_policy = ReclaimPolicy::Retain, IDLE),
            (|case| case.change = |pv| pv.status.phase = Phase::Bound, IDLE),
            (|case| case.change = |pv| pv.spec.claim_ref = None, IDLE),
            (|case| case.change = |pv| pv.metadata.uid = "new".into(), IDLE),
            (|case| case.fails = "ReadPv", r#"Finish(Retry, Some(NotDeleted("no")))"#),
        ],
    );
}

#[test]
fn a_failed_write_repeats_no_call_unless_the_pv_is_a_new_one() {
    let mut first = Case::released().with(|case| case.fails = "DeletePv");
    assert!(first.reconcile().ends_with(r#"DeleteVolume DeletePv Finish(RetryRateLimited, Some(WriteFailed("no")))"#));
    let again = |change| Case { state: first.state.clone(), ..Case::released() }.with(change).reconcile();
    assert_eq!(again(|_| {}), format!("DeletePv RemoveFinalizer {DELETED}"));
    assert!(again(|case| case.cached.metadata.uid = "new".into()).starts_with(CHECKS));
}

#[test]
fn the_finalizer_follows_the_policy() {
    let unprotected = || {
        Case::released()
            .with(|case| (case.cached.status.phase, case.cached.metadata.finalizers) = (Phase::Bound, vec![]))
    };
    check(
        unprotected,
        "",
        &[(|_| {}, &format!("AddFinalizer {IDLE}")), (|case| case.observed.may_patch = false, IDLE)],
    );
    let retain: fn(&mut Case) = |case| case.cached.spec.persistent_volume_reclaim_policy = ReclaimPolicy::Retain;
    check(Case::released, "", &[(retain, &format!("RemoveFinalizerIfRetained {IDLE}"))]);
}

#[test]
fn an_orphan_expires_only_by_the_flag_and_while_nobody_may_be_using_it() {
    check(
        Case::orphan,
        "",
        &[
            (|_| {}, "FindHolders ReadClaim ExpireOrphan Finish(Idle, Some(OrphanExpired))"),
            (|case| case.observed.delete_orphans_after = None, IDLE),
            (|case| case.observed.now = Timestamp::from_second(45).unwrap(), "Finish(Later(15s), None)"),
            (|case| case.observed.now = Timestamp::from_second(-5).unwrap(), "Finish(Later(60s), None)"),
            (
                |case| case.claim = Some(fixtures::claim("claim", 2)),
                &format!("FindHolders ReadClaim DisableOrphanExpiry {IDLE}"),
            ),
            (|case| case.cached.metadata.annotations.retain(|key, _| key != orphan::DELETABLE), IDLE),
            (|case| case.aliases = vec![false], &format!("FindHolders DisableOrphanExpiry {IDLE}")),
            (
                |case| (case.observed.is_in_use, case.observed.delete_orphans_after) = (true, None),
                &format!("DisableOrphanExpiry {IDLE}"),
            ),
            (
                |case| case.fails = "ReadClaim",
                r#"FindHolders ReadClaim Finish(RetryRateLimited, Some(WriteFailed("no")))"#,
            ),
            (
                |case| case.cached.spec.persistent_volume_reclaim_policy = ReclaimPolicy::Delete,
                &format!("AddFinalizer {IDLE}"),
            ),
        ],
    );
}

#[test]
fn a_deleted_pv_that_will_never_be_released_is_let_go_with_a_warning() {
    let steps = |change: fn(&mut Case)| {
        let mut case = Case::released();
        case.cached.status.phase = Phase::Other;
        case.cached.metadata.deletion_timestamp = Some(Timestamp::UNIX_EPOCH);
        let steps = case.with(change).reconcile();
        steps.split("(PersistentVolume").next().unwrap().to_owned()
    };
    let let_go = "RemoveFinalizerIfUnreleased Finish(Idle, Some(VolumeLeft";
    assert_eq!(steps(|case| case.cached.status.phase = Phase::Failed), let_go);
    assert_eq!(steps(|case| case.cached.spec.claim_ref = None), let_go);
    assert_eq!(steps(|case| case.claim = Some(fixtures::claim("claim", 1))), format!("ReadClaim {let_go}"));
    let awaits_release = "ReadClaim Finish(Wait(300s), None)";
    assert_eq!(steps(|_| {}), awaits_release);
    assert_eq!(steps(|case| case.claim = Some(fixtures::claim("claim", 2))), awaits_release);
}

#[test]
fn a_pv_that_goes_while_its_delete_fails_is_reported() {
    for (fails, is_reported) in [("DeleteVolume", true), ("DeletePv", false)] {
        let mut case = Case { fails, ..Case::released() };
        case.reconcile();
        let gone = Observed { is_gone: true, ..Observed::default() };
        assert_eq!(format!("{:?}", next(&gone, &mut case.state)).contains("VolumeLeft"), is_reported, "{fails}");
    }
}

#[test]
fn a_pv_that_a_restore_brings_back_gets_another_call() {
    let mut first = Case::released();
    assert!(first.reconcile().ends_with(DELETED));
    assert!(Case { state: first.state, ..Case::released() }.reconcile().starts_with(CHECKS));
}
