use outrigger_common::{driver::Code, snapshot::names::GROUP_HANDLE};
use outrigger_proto::csi;
use serde_json::{Value, json};

use super::{testing::Case, *};
use crate::family::Family;

fn both_families() -> [Case; 2] {
    [Family::Snapshot, Family::Group].map(Case::new)
}

fn error(case: &Case) -> &str {
    case.object["status"]["error"]["message"].as_str().unwrap_or_default()
}

#[test]
fn the_handle_is_stored_between_the_mark_and_its_removal_and_a_delete_follows_a_read() {
    for mut case in both_families() {
        assert_eq!(case.with_secret("s").served(true), "class secret mark CREATE status unmark done");
        assert!(case.content().unwrap().is_settled() && case.memory == Memory::default());
        assert_eq!(case.released().served(true), "secret get DELETE unfinalize done");
    }
}

#[test]
fn what_a_failed_create_does_to_the_mark_depends_on_its_code_and_on_an_open_call() {
    for (code, first, after_open_call) in [
        (Code::DEADLINE_EXCEEDED, true, true),
        (Code::CANCELED, true, true),
        (Code::UNAVAILABLE, true, true),
        (Code::ABORTED, true, true),
        (Code::RESOURCE_EXHAUSTED, true, true),
        (Code::INTERNAL, false, true),
        (Code::UNKNOWN, false, true),
        (Code::DATA_LOSS, false, true),
        (Code::ALREADY_EXISTS, false, true),
        (Code::NOT_FOUND, false, true),
        (Code::INVALID_ARGUMENT, false, true),
        (Code(99), false, true),
    ] {
        for (was_marked, stays) in [(false, first), (true, after_open_call)] {
            for mut case in both_families() {
                assert!(case.being_created(was_marked).failed(code).ends_with("status! retry"));
                assert_eq!(case.content().unwrap().is_being_created, stays, "{code} {was_marked}");
            }
        }
    }
}

#[test]
fn an_open_call_still_counts_when_another_program_has_dropped_the_mark() {
    for code in [Code::INTERNAL, Code::NOT_FOUND] {
        for mut case in both_families() {
            case.failed(Code::DEADLINE_EXCEEDED);
            assert!(case.being_created(false).failed(code).starts_with("mark CREATE"));
            assert!(case.content().unwrap().is_being_created, "{code}");
        }
    }
}

#[test]
fn an_error_is_told_once_and_any_answer_clears_it() {
    let mut case = Case::new(Family::Snapshot);
    assert_eq!(case.failed(Code::ABORTED), "class mark CREATE status! retry");
    assert_eq!(case.failed(Code::ABORTED), "get CREATE retry");
    assert_eq!(case.failed(Code::UNAVAILABLE), "get CREATE status! retry");
    let reasons: Vec<_> = case.warnings.iter().map(|warning| warning.reason).collect();
    assert_eq!(reasons, ["SnapshotCreationFailed", "SnapshotContentCheckandUpdateFailed"]);
    assert_eq!(case.served(false), "get CREATE status unmark wait-1s");
    assert_eq!(case.object["status"]["error"], Value::Null);
}

#[test]
fn a_poll_writes_nothing_and_pauses_for_a_tenth_of_the_age() {
    for mut case in both_families() {
        case.served(false);
        for (age, pause) in [(-50, 1), (5, 1), (120, 12), (9000, 30)] {
            case.age = age;
            assert_eq!(case.served(false), format!("get CREATE wait-{pause}s"));
        }
        case.settings.backoff.max = std::time::Duration::from_secs(7);
        assert_eq!(case.served(false), "get CREATE wait-7s");
        assert_eq!(case.served(true), "get CREATE status done");
    }
}

#[test]
fn a_released_content_with_an_open_call_is_created_and_then_deleted() {
    for mut case in both_families() {
        case.being_created(true).released();
        assert_eq!(case.served(false), "class get CREATE status unmark DELETE unfinalize done");
    }
}

#[test]
fn unclear_answers_after_the_release_get_three_tries_and_then_a_warning_with_the_name() {
    for mut case in both_families() {
        case.failed(Code::DEADLINE_EXCEEDED);
        for _ in 0..5 {
            assert!(case.failed(Code::INTERNAL).ends_with("retry"));
        }
        assert_eq!(case.released().failed(Code::INTERNAL), "get CREATE wait-1s");
        assert_eq!(case.failed(Code::INTERNAL), "get CREATE wait-2s");
        assert_eq!(case.failed(Code::INTERNAL), "get CREATE unmark! unfinalize done");
        assert!(case.warnings.pop().unwrap().message.contains("\"cut-ab-cd\""));
    }
}

#[test]
fn a_refused_create_lets_the_content_go_in_silence_and_a_removed_mark_with_a_warning() {
    let mut case = Case::new(Family::Snapshot);
    case.failed(Code::NOT_FOUND);
    assert_eq!(case.released().served(true), "unfinalize done");

    let mut case = Case::new(Family::Snapshot);
    case.failed(Code::RESOURCE_EXHAUSTED);
    assert_eq!(case.released().being_created(false).served(true), "unfinalize! done");
}

#[test]
fn what_upstream_would_not_wait_for_is_bounded_even_after_a_restart() {
    for mut case in both_families() {
        case.failed(Code::DEADLINE_EXCEEDED);
        assert_eq!(case.failed(Code::NOT_FOUND), "get CREATE ended status! retry");
        case.released().memory = Memory::default();
        let pauses = [(); 6].map(|()| case.failed(Code::UNAVAILABLE).rsplit(' ').next().unwrap().to_owned());
        assert_eq!(pauses, ["wait-1s", "wait-2s", "wait-4s", "wait-8s", "wait-16s", "wait-32s"]);
        assert_eq!(case.failed(Code::UNAVAILABLE), "unmark! unfinalize done");
    }
    // Upstream too waits for as long as the last answer was no final one.
    let mut case = Case::new(Family::Snapshot);
    for code in [Code::DEADLINE_EXCEEDED, Code::NOT_FOUND, Code::UNAVAILABLE] {
        case.failed(code);
    }
    case.released();
    assert!((0..20).all(|_| case.failed(Code::UNAVAILABLE) == "get CREATE retry"));
}

#[test]
fn an_incomplete_request_sets_no_mark_and_names_its_cause() {
    type Spoiler = fn(&mut Case);
    let spoilers: [(Spoiler, &str); 6] = [
        (|case| case.class = None, "Class gold not found"),
        (|case| _ = case.patch(&json!({"spec": {"volumeSnapshotClassName": null}})), "names no"),
        (|case| _ = case.patch(&json!({"spec": {"volumeSnapshotRef": {"uid": null}}})), "not bound"),
        (|case| _ = case.with_secret(""), "is empty"),
        (|case| case.with_secret("s").secret = Err(SecretFailure { message: "gone".into(), is_lasting: true }), "gone"),
        (|case| case.class.as_mut().unwrap().parameters = [("csi.storage.k8s.io/x".into(), "y".into())].into(), "io/x"),
    ];
    for (spoil, cause) in spoilers {
        let mut case = Case::new(Family::Snapshot);
        spoil(&mut case);
        let steps = case.served(true);
        assert!(!steps.contains("mark") && case.calls.is_empty() && error(&case).contains(cause), "{cause}: {steps}");
        assert_eq!(case.released().served(true), "unfinalize done");
    }
}

#[test]
fn nothing_is_done_without_the_finalizer_or_with_another_drivers_class() {
    for mut case in both_families() {
        case.class.as_mut().unwrap().is_ours = false;
        assert_eq!(case.served(true), "idle");
        case.class.as_mut().unwrap().is_ours = true;
        assert_eq!(case.patch(&json!({"metadata": {"finalizers": null}})).served(true), "idle");
    }
}

#[test]
fn an_open_or_uploading_request_is_repeated_whatever_becomes_of_the_class() {
    for mut case in both_families() {
        case.class.as_mut().unwrap().parameters.insert("tier".into(), "cold".into());
        case.failed(Code::DEADLINE_EXCEEDED);
        case.class = None;
        case.served(false);
        case.class = Some(Class { is_ours: false, parameters: [].into() });
        assert_eq!(case.served(true), "get CREATE status done");
        assert_eq!(case.calls, vec![case.calls[0].clone(); 3]);
    }
}

#[test]
fn a_failed_write_never_reaches_the_status_and_repeats_no_call() {
    let mut case = Case::new(Family::Snapshot);
    case.outage = Some("status");
    assert_eq!(case.served(true), "class mark CREATE status retry");
    case.outage = Some("unmark");
    assert_eq!(case.served(true), "status unmark retry");
    case.meanwhile = Some(("unmark", json!({"metadata": {"annotations": {"backup": "daily"}}})));
    assert_eq!(case.served(true), "unmark get unmark done");
    assert_eq!(case.object["metadata"]["annotations"], json!({"backup": "daily"}));
    case.released().outage = Some("unfinalize");
    assert_eq!(case.served(true), "get DELETE unfinalize retry");
    assert_eq!((&*case.served(true), case.warnings.len()), ("unfinalize done", 0));
}

#[test]
fn the_policy_that_counts_is_the_one_that_the_api_server_shows_last() {
    for mut case in both_families() {
        case.with_secret("s").served(true);
        case.released().meanwhile = Some(("secret", json!({"spec": {"deletionPolicy": "Retain"}})));
        assert_eq!(case.served(true), "secret get unfinalize done");
    }
}

#[test]
fn a_deletion_needs_the_controllers_annotation_unless_the_content_is_an_unbound_import() {
    let deleted = json!({"metadata": {"deletionTimestamp": "2024-01-01T00:00:00Z"}});
    let mut case = Case::new(Family::Snapshot);
    assert_eq!(case.imported().patch(&deleted).served(true), "class LOOKUP status done");
    assert_eq!(case.served(true), "idle");
    case.patch(&json!({"spec": {"volumeSnapshotRef": {"uid": null}}}));
    assert_eq!(case.served(true), "get DELETE unfinalize done");
}

#[test]
fn a_failed_delete_leaves_the_status_and_another_finalizer_sees_it_cleared() {
    let mut case = Case::new(Family::Snapshot);
    case.served(true);
    case.object["metadata"]["finalizers"].as_array_mut().unwrap().push("backup".into());
    assert_eq!(case.released().failed(Code::NOT_FOUND), "get DELETE retry!");
    assert_eq!(case.served(true), "get DELETE status unfinalize done");
    assert_eq!([&case.object["status"], &case.object["metadata"]["finalizers"]], [&json!({}), &json!(["backup"])]);
    case.memory = Memory::default();
    assert_eq!(case.served(true), "idle");
}

#[test]
fn an_unbound_import_that_was_never_looked_up_is_deleted_only_if_the_driver_has_it_alone() {
    let released = || {
        let mut case = Case::new(Family::Snapshot);
        case.imported().released().patch(&json!({"spec": {"volumeSnapshotRef": {"uid": null}}}));
        case
    };
    let member = csi::Snapshot { snapshot_id: "id".into(), group_snapshot_id: "group".into(), ..Default::default() };
    assert_eq!(released().served(true), "class LOOKUP status DELETE unfinalize done");
    assert_eq!(released().with_secret("s").served(true), "secret LOOKUP status DELETE unfinalize done");
    assert_eq!(released().answered(&Answer::Snapshot(None)), "class LOOKUP unfinalize! done");
    assert_eq!(released().answered(&released().answer("other", true)), "class LOOKUP unfinalize! done");
    assert_eq!(released().answered(&Answer::Snapshot(Some(member))), "class LOOKUP status unfinalize done");
    assert_eq!(released().failed(Code::UNAVAILABLE), "class LOOKUP wait-1s!");
    assert_eq!(released().patch(&json!({"spec": {"deletionPolicy": "Retain"}})).served(true), "unfinalize done");
    let mut case = released();
    let endings = [(); 3].map(|()| case.failed(Code::INTERNAL));
    assert_eq!(endings, ["class LOOKUP wait-1s!", "class LOOKUP wait-2s!", "class LOOKUP unfinalize! done"]);
}

#[test]
fn a_bound_import_that_never_worked_is_let_go_with_no_call() {
    for mut case in both_families() {
        assert_eq!(case.imported().released().served(true), "unfinalize! done");
        assert!(case.warnings[0].message.contains("\"id\""));
    }
}

#[test]
fn without_list_snapshots_an_import_is_trusted_and_a_member_is_not() {
    let mut case = Case::new(Family::Snapshot);
    case.imported().settings.lists_snapshots = false;
    assert_eq!(case.served(false), "class status done");

    let mut case = Case::new(Family::Snapshot);
    assert_eq!(case.patch(&json!({"metadata": {"annotations": {GROUP_HANDLE: "group"}}})).served(true), "idle");
    case.patch(&json!({"status": {"snapshotHandle": "id", "volumeGroupSnapshotHandle": "group"}}));
    case.settings.lists_snapshots = false;
    assert_eq!(case.served(true), "wait-1s");
    case.group = GroupState::Dropped;
    assert_eq!(case.failed(Code::UNIMPLEMENTED), "members LOOKUP status! retry");
    case.group = GroupState::Deleted;
    case.settings.lists_snapshots = true;
    assert_eq!(case.served(true), "LOOKUP status done");
    assert_eq!(case.released().served(true), "unfinalize done");
}

#[test]
fn an_answer_with_another_id_or_with_none_is_an_error() {
    for mut case in both_families() {
        assert_eq!(case.answered(&case.answer("", true)), "class mark CREATE status! retry");
        case.served(false);
        assert_eq!(case.answered(&case.answer("other", true)), "get CREATE status! retry");
        assert!(error(&case).contains("\"id\"") && error(&case).contains("\"other\""));
        assert_eq!(case.object["status"]["readyToUse"], false);
    }
}

#[test]
fn a_time_or_a_size_that_no_status_can_hold_is_left_out() {
    let now = 1_700_000_000_000_000_000_i64;
    for (seconds, nanos, expected) in
        [(5, 7, 5_000_000_007), (0, 0, now), (-62_135_596_800, 0, now), (i64::MAX, 0, now), (5, i32::MAX, now)]
    {
        let creation_time = Some(csi::Timestamp { seconds, nanos });
        let snapshot = csi::Snapshot { snapshot_id: "id".into(), size_bytes: -1, creation_time, ..Default::default() };
        let mut case = Case::new(Family::Snapshot);
        case.answered(&Answer::Snapshot(Some(snapshot)));
        assert_eq!(
            case.object["status"],
            json!({"snapshotHandle": "id", "readyToUse": false, "creationTime": expected})
        );
    }
}

#[test]
fn each_answer_refreshes_a_groups_list() {
    let mut case = Case::new(Family::Group);
    for is_ready in [false, true] {
        case.served(is_ready);
        let entry = json!({"volumeHandle": "", "snapshotHandle": "member", "readyToUse": is_ready});
        assert_eq!(case.object["status"]["volumeSnapshotInfoList"], json!([entry]));
        assert_eq!(case.object["status"]["creationTime"], "2023-11-14T22:13:20Z");
    }
}

#[test]
fn only_what_others_write_ends_a_back_off() {
    let mut case = Case::new(Family::Snapshot);
    let old = case.content().unwrap();
    case.failed(Code::ABORTED);
    assert!(!case.content().unwrap().ends_backoff_since(&old));
    assert!(case.patch(&json!({"metadata": {"labels": {"retry": "now"}}})).content().unwrap().ends_backoff_since(&old));
}
