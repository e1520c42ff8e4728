//! Tables of what [`next`](super::next::next) does after each kind of history.

use outrigger_common::storage::ReclaimPolicy::{Delete, Retain};

use crate::testing::script::{
    Fate::{Fails, IsInvalid, IsTooSmall, LosesReply, MakesItAndFails, NeverArrives, Succeeds},
    Move::{
        self, BindToAnotherPv, Call, Class, ClassOfAnotherDriver, ClassWithSecret, DeleteClaim, DeleteClass, Import,
        Kubernetes, NameAnotherSecret, OwnPv, Reconcile, ReconcileLater, RemovePvs, Restart, ReuseName,
        SelectAnotherNode, StallWatches, Wait,
    },
    play,
};

const OPEN: Move = Reconcile(LosesReply);
const FINAL: Move = Reconcile(MakesItAndFails);
const SUCCESS: Move = Reconcile(Succeeds);

const PROVISIONED: &str = r#"Finish Done("provision") ["Provisioned"], clearing the entry"#;
const ORPHANED: &str = r#"Finish Idle ["Orphaned"], clearing the entry"#;
const DROPPED: &str = "Finish Idle [], clearing the entry";
const NAMED: &str = r#"Finish Idle ["UnclearAnswers"], clearing the entry"#;
const RETRY_SOON: &str = r#"Finish Wait(1s) ["Failed"]"#;
const RETRY: &str = r#"Finish Retry ["Failed"]"#;

/// Each row has a history, and the steps of its last reconcile apart from reads and journal writes.
#[track_caller]
fn check(rows: &[(&[Move], &[&str])]) {
    for (moves, expected) in rows {
        let mut steps = play(moves);
        steps.retain(|step| !["Read", "Find", "Record"].iter().any(|start| step.starts_with(start)));
        assert_eq!(steps, *expected, "{moves:?}");
    }
}

#[test]
fn the_entry_is_stored_and_the_claim_read_before_the_first_call() {
    let steps = ["Prepare", "Record", "ReadClassThenClaim", "CreateVolume", "WritePv Usual V Delete", PROVISIONED];
    assert_eq!(play(&[SUCCESS]), steps);
    check(&[
        (&[StallWatches, DeleteClaim, SUCCESS], &["Prepare", DROPPED]),
        (&[StallWatches, BindToAnotherPv, SUCCESS], &["Prepare", DROPPED]),
        (&[StallWatches, Class(Retain, "x"), SUCCESS], &["Prepare", "Finish Retry []"]),
    ]);
}

#[test]
fn an_open_call_is_repeated_unless_the_claim_waits_and_its_class_is_replaced() {
    let repeated: &[_] = &["CreateVolume", RETRY];
    check(&[
        (&[OPEN, OPEN], repeated),
        (&[Reconcile(NeverArrives), OPEN], repeated),
        (&[OPEN, DeleteClass, OPEN], repeated),
        (&[OPEN, DeleteClaim, OPEN], &["CreateVolume", RETRY_SOON]),
        (&[OPEN, BindToAnotherPv, OPEN], &["CreateVolume", RETRY_SOON]),
        (&[OPEN, DeleteClaim, Class(Delete, "y"), OPEN], &["CreateVolume", RETRY_SOON]),
        (&[OPEN, Class(Delete, "y"), OPEN], &["Prepare", "CreateVolume", RETRY]),
    ]);
}

#[test]
fn replacing_an_open_request_by_another_gives_a_warning() {
    let warns = |moves: &[Move]| play(moves).contains(&"Record, with a warning".into());
    assert!(warns(&[OPEN, Class(Delete, "y"), SUCCESS]));
    assert!(warns(&[OPEN, FINAL, Class(Delete, "y"), SUCCESS]));
    assert!(warns(&[ClassWithSecret, OPEN, NameAnotherSecret, SUCCESS]));
    assert!(warns(&[ClassWithSecret, OPEN, FINAL, NameAnotherSecret, SUCCESS]));
    assert!(!warns(&[ClassWithSecret, FINAL, NameAnotherSecret, SUCCESS]));
    assert!(!warns(&[OPEN, Class(Retain, "x"), SUCCESS]));
    assert!(!warns(&[FINAL, Class(Delete, "y"), SUCCESS]));
}

#[test]
fn after_only_final_answers_the_request_is_built_afresh_or_dropped_with_no_call() {
    assert_eq!(play(&[FINAL, FINAL]), ["Prepare", "Record", "CreateVolume", RETRY]);
    check(&[
        (&[FINAL, SUCCESS], &["Prepare", "CreateVolume", "WritePv Usual V Delete", PROVISIONED]),
        (&[FINAL, DeleteClaim, SUCCESS], &[NAMED]),
        (&[FINAL, ReuseName, SUCCESS], &[NAMED]),
        (&[FINAL, BindToAnotherPv, SUCCESS], &[NAMED]),
        (&[Reconcile(IsInvalid), DeleteClaim, SUCCESS], &[DROPPED]),
        (&[Call(Fails), DeleteClaim, SUCCESS], &[r#"Finish Idle ["Failed", "UnclearAnswers"], clearing the entry"#]),
    ]);
}

#[test]
fn an_infeasible_request_waits_until_its_class_is_replaced() {
    check(&[
        (&[Reconcile(IsInvalid), SUCCESS], &["Finish Wait(8s) []"]),
        (
            &[Reconcile(IsInvalid), Class(Delete, "y"), SUCCESS],
            &["Prepare", "CreateVolume", "WritePv Usual V Delete", PROVISIONED],
        ),
    ]);
}

#[test]
fn a_final_answer_after_an_open_call_gets_three_more_tries_once_the_claim_is_gone() {
    let gives_up = r#"Finish Idle ["Failed", "VolumeMayBeLeaked"], clearing the entry"#;
    check(&[
        (&[OPEN, FINAL, FINAL], &["Prepare", "CreateVolume", RETRY]),
        (&[OPEN, FINAL, DeleteClaim, FINAL], &["CreateVolume", r#"Finish Wait(1s) ["Failed"]"#]),
        (&[OPEN, FINAL, DeleteClaim, FINAL, FINAL], &["CreateVolume", r#"Finish Wait(2s) ["Failed"]"#]),
        (&[OPEN, FINAL, DeleteClaim, FINAL, FINAL, FINAL], &["CreateVolume", gives_up]),
        (&[OPEN, BindToAnotherPv, FINAL, FINAL, FINAL, FINAL], &["CreateVolume", gives_up]),
    ]);
}

#[test]
fn another_processs_entry_counts_as_open() {
    check(&[
        (&[FINAL, Restart, SUCCESS], &["CreateVolume", "WritePv Usual V Delete", PROVISIONED]),
        (&[FINAL, Restart, DeleteClaim, OPEN], &["CreateVolume", RETRY_SOON]),
    ]);
}

#[test]
fn a_waiting_claim_gets_the_usual_pv_and_retain_wins() {
    let retained: &[_] = &["Prepare", "CreateVolume", "WritePv Usual V Retain", PROVISIONED];
    check(&[
        (&[OPEN, SUCCESS], &["CreateVolume", "WritePv Usual V Delete", PROVISIONED]),
        (&[OPEN, Class(Retain, "x"), SUCCESS], retained),
        (&[OPEN, Restart, Class(Retain, "x"), SUCCESS], retained),
        (&[OPEN, StallWatches, Class(Retain, "x"), SUCCESS], &retained[1..]),
        (&[Call(Succeeds), Class(Retain, "x"), SUCCESS], &retained[2..]),
        (&[Class(Retain, "x"), OPEN, Class(Delete, "x"), SUCCESS], retained),
        (&[Class(Retain, "x"), OPEN, Class(Delete, "x"), OPEN, Restart, SUCCESS], &retained[1..]),
    ]);
}

#[test]
fn a_deleted_claim_gets_its_classs_policy_where_upstream_would_have_finished() {
    check(&[
        (&[Call(Succeeds), DeleteClaim, SUCCESS], &["WritePv Usual V Delete", PROVISIONED]),
        (&[FINAL, Call(Succeeds), DeleteClaim, DeleteClass, SUCCESS], &["WritePv Usual V Delete", PROVISIONED]),
        (&[OPEN, Restart, Call(Succeeds), DeleteClaim, SUCCESS], &["WritePv Usual V Delete", PROVISIONED]),
        (&[OPEN, Restart, OPEN, DeleteClaim, SUCCESS], &["CreateVolume", "WritePv Usual V Delete", PROVISIONED]),
        (&[FINAL, OPEN, DeleteClaim, SUCCESS], &["CreateVolume", "WritePv Usual V Delete", PROVISIONED]),
        (&[OPEN, DeleteClaim, SUCCESS], &["CreateVolume", "WritePv Usual V Delete", PROVISIONED]),
        (&[OPEN, DeleteClaim, Class(Delete, "x"), SUCCESS], &["CreateVolume", "WritePv Usual V Delete", PROVISIONED]),
        (&[OPEN, DeleteClaim, Class(Retain, "x"), SUCCESS], &["CreateVolume", "WritePv Usual V Retain", PROVISIONED]),
    ]);
}

#[test]
fn a_volume_that_another_pv_names_gets_no_pv() {
    check(&[
        (&[OPEN, DeleteClaim, Import(Retain), SUCCESS], &["CreateVolume", DROPPED]),
        (&[OPEN, DeleteClaim, StallWatches, Import(Retain), SUCCESS], &["CreateVolume", DROPPED]),
        (&[OPEN, OwnPv(Retain, "x"), Kubernetes, Restart, SUCCESS], &[DROPPED]),
        (&[OPEN, Restart, DeleteClaim, StallWatches, OwnPv(Retain, "x"), SUCCESS], &[DROPPED]),
    ]);
}

#[test]
fn a_pv_that_may_not_account_for_an_open_call_ends_the_entry_with_a_warning() {
    let warned = r#"Finish Idle ["VolumeMayBeLeaked"], clearing the entry"#;
    check(&[
        (&[OPEN, Class(Delete, "y"), OwnPv(Delete, "y"), Kubernetes, Restart, SUCCESS], &[warned]),
        (&[OPEN, DeleteClaim, OwnPv(Delete, "x"), Kubernetes, SUCCESS], &[warned]),
        (&[OPEN, DeleteClaim, Import(Delete), Kubernetes, SUCCESS], &["CreateVolume", warned]),
        (&[OPEN, DeleteClaim, OwnPv(Delete, "x"), Kubernetes, Restart, SUCCESS], &[DROPPED]),
    ]);
}

#[test]
fn any_other_volume_becomes_an_orphan() {
    let orphaned: &[_] = &["CreateVolume", "WritePv Orphan V Retain", ORPHANED];
    check(&[
        (&[OPEN, Restart, DeleteClaim, SUCCESS], orphaned),
        (&[OPEN, OwnPv(Retain, "x"), Kubernetes, DeleteClaim, RemovePvs, Restart, SUCCESS], orphaned),
        (
            &[OPEN, OwnPv(Retain, "x"), DeleteClaim, StallWatches, RemovePvs, SUCCESS],
            &["CreateVolume", "WritePv Orphan V Retain for good", ORPHANED],
        ),
        (&[OPEN, FINAL, DeleteClaim, SUCCESS], orphaned),
        (&[OPEN, BindToAnotherPv, SUCCESS], orphaned),
        (&[OPEN, DeleteClaim, DeleteClass, SUCCESS], orphaned),
        // Upstream forgets a claim that is bound, and would ask a replaced class's server for another volume.
        (&[OPEN, BindToAnotherPv, OPEN, DeleteClaim, SUCCESS], orphaned),
        (&[OPEN, DeleteClaim, Class(Delete, "y"), SUCCESS], orphaned),
    ]);
}

#[test]
fn the_loser_of_a_race_for_the_pvs_name_writes_an_orphan_of_another_name() {
    let steps = ["WritePv Usual V Delete", "WritePv Orphan V-orphan Retain for good", ORPHANED];
    check(&[(&[Call(Succeeds), OwnPv(Delete, "y"), SUCCESS], &steps)]);
}

#[test]
fn a_volume_that_is_too_small_is_deleted_only_where_upstream_would_delete_it() {
    let discarded = r#"Finish Retry ["Failed"], clearing the entry"#;
    let small = Reconcile(IsTooSmall);
    check(&[
        (&[small], &["Prepare", "CreateVolume", "DeleteVolume", discarded]),
        (&[Reconcile(NeverArrives), DeleteClaim, small], &["CreateVolume", "DeleteVolume", discarded]),
        (&[Call(IsTooSmall), Import(Retain), SUCCESS], &[discarded]),
        (&[Call(IsTooSmall), Restart, DeleteClaim, SUCCESS], &["CreateVolume", "WritePv Orphan V Retain", ORPHANED]),
        (&[Call(IsTooSmall), ReuseName, SUCCESS], &["DeleteVolume", discarded]),
    ]);
}

#[test]
fn a_class_that_was_missing_when_the_call_began_gives_retain() {
    check(&[
        (&[OPEN, DeleteClass, SUCCESS], &["CreateVolume", "WritePv Usual V Retain", PROVISIONED]),
        (&[FINAL, Call(Succeeds), DeleteClass, SUCCESS], &["WritePv Usual V Delete", PROVISIONED]),
        (&[Call(Succeeds), DeleteClass, SUCCESS], &["WritePv Usual V Delete", PROVISIONED]),
    ]);
}

#[test]
fn a_claim_that_moved_to_another_node_leaves_an_orphan_and_the_pvs_name_free() {
    let orphaned: &[_] = &["CreateVolume", "WritePv Orphan V-orphan Retain", ORPHANED];
    check(&[
        (&[OPEN, SelectAnotherNode, SUCCESS], orphaned),
        (&[OPEN, StallWatches, SelectAnotherNode, SUCCESS], orphaned),
        (&[OPEN, Restart, SelectAnotherNode, SUCCESS], orphaned),
        (&[Call(Succeeds), SelectAnotherNode, SUCCESS], &orphaned[1..]),
        (
            &[OPEN, SelectAnotherNode, OPEN, DeleteClaim, SUCCESS],
            &["CreateVolume", "WritePv Orphan V Retain", ORPHANED],
        ),
        (&[FINAL, SelectAnotherNode, SUCCESS], &[NAMED]),
    ]);
}

#[test]
fn an_open_request_is_built_afresh_when_its_claim_names_another_secret() {
    let afresh: &[_] = &["Prepare", "CreateVolume", RETRY];
    check(&[
        (&[ClassWithSecret, OPEN, NameAnotherSecret, OPEN], afresh),
        (&[ClassWithSecret, OPEN, Restart, NameAnotherSecret, OPEN], afresh),
        (&[ClassWithSecret, OPEN, OPEN], &afresh[1..]),
        (&[OPEN, NameAnotherSecret, OPEN], &afresh[1..]),
    ]);
}

#[test]
fn another_processs_parameters_count_only_if_a_class_of_this_driver_confirms_them() {
    let kept: &[_] = &["CreateVolume", "WritePv Orphan V Retain for good", ORPHANED];
    check(&[
        (&[OPEN, Restart, DeleteClass, SUCCESS], &[r#"Finish Wait(8s) ["Failed"]"#]),
        (&[OPEN, Restart, DeleteClaim, DeleteClass, SUCCESS], kept),
        (&[OPEN, Restart, DeleteClaim, Class(Delete, "y"), SUCCESS], kept),
        (&[OPEN, Restart, DeleteClaim, ClassOfAnotherDriver, SUCCESS], kept),
        (
            &[OPEN, Restart, SelectAnotherNode, DeleteClass, SUCCESS],
            &["CreateVolume", "WritePv Orphan V-orphan Retain for good", ORPHANED],
        ),
        (
            &[OPEN, Restart, DeleteClaim, Class(Delete, "x"), SUCCESS],
            &["CreateVolume", "WritePv Orphan V Retain", ORPHANED],
        ),
    ]);
}

#[test]
fn a_class_of_another_driver_gives_a_deleted_claims_volume_no_policy() {
    let orphaned = ["CreateVolume", "WritePv Orphan V Retain", ORPHANED];
    check(&[(&[OPEN, DeleteClaim, ClassOfAnotherDriver, SUCCESS], &orphaned)]);
}

#[test]
fn a_later_claim_of_the_same_name_waits_until_the_earlier_volume_is_deleted() {
    let discarded: &[_] = &["CreateVolume", "DeleteVolume", r#"Finish Idle ["Discarded"], clearing the entry"#];
    let waits: &[_] = &[r#"Finish InProgress(30s) ["AwaitingNamesake"]"#];
    let goes_ahead: &[_] = &["Prepare", "CreateVolume", "WritePv Usual pvc-999 Delete", PROVISIONED];
    check(&[
        (&[OPEN, ReuseName, ReconcileLater], waits),
        (&[SUCCESS, Kubernetes, ReuseName, ReconcileLater], waits),
        (&[OPEN, ReuseName, ReconcileLater, SUCCESS], discarded),
        (&[OPEN, StallWatches, ReuseName, SUCCESS], discarded),
        (&[OPEN, ReuseName, ReconcileLater, SUCCESS, ReconcileLater], goes_ahead),
        (
            &[Class(Retain, "x"), OPEN, ReuseName, ReconcileLater],
            &["Prepare", "CreateVolume", "WritePv Usual pvc-999 Retain", PROVISIONED],
        ),
        (&[Class(Retain, "x"), OPEN, ReuseName, SUCCESS], &["CreateVolume", "WritePv Usual V Retain", PROVISIONED]),
    ]);
}

#[test]
fn once_the_later_claim_has_had_a_call_the_earlier_volume_is_an_orphan_for_good() {
    let overtaken = [OPEN, ReuseName, ReconcileLater, Wait, ReconcileLater];
    let kept: &[_] = &["CreateVolume", "WritePv Orphan V Retain for good", ORPHANED];
    check(&[
        (&overtaken, &["Prepare", "CreateVolume", "WritePv Usual pvc-999 Delete", PROVISIONED]),
        (&[&overtaken[..], &[SUCCESS]].concat(), kept),
        (&[&overtaken[..], &[DeleteClaim, RemovePvs, SUCCESS]].concat(), kept),
        (&[&overtaken[..], &[DeleteClaim, RemovePvs, Restart, SUCCESS]].concat(), kept),
        (&[OPEN, Restart, ReuseName, SUCCESS], kept),
    ]);
}

#[test]
fn the_twentieth_try_without_a_claim_brings_one_warning_and_the_entry_stays() {
    let ending = |tries| play(&[vec![OPEN, DeleteClaim], vec![OPEN; tries]].concat()).pop().unwrap();
    let quiet = r#"Finish Wait(8s) ["Failed"]"#;
    assert_eq!([19, 20, 21].map(ending), [quiet, r#"Finish Wait(8s) ["Failed", "VolumeMayBeLeaked"]"#, quiet]);
}
