//! Histories that are written out, each with what the provisioner does in its last move. All the rules hold in them too.

use std::time::Duration;

use super::{
    THEME, books,
    moves::{
        BIND_ELSEWHERE, CLASS_DELETES, CLASS_OF_ANOTHER_DRIVER, CLASS_ON_Y, CLASS_RETAINS, CLASS_WITH_SECRET, CRASH,
        CREATE_CLAIM, DELETE_CLAIM, DELETE_CLASS, FINAL, IMPORT_DELETES, IMPORT_RETAINS, KUBERNETES, MOVE_CLAIM,
        NAME_ANOTHER_SECRET, OPEN, OWN_PV_DELETES, OWN_PV_ON_Y, OWN_PV_RETAINS, REMOVE_PVS, RETAIN_PV, SUCCESS,
        UNRETAIN_PV, UNTIL_CLAIM_IS_READ, UNTIL_PV_IS_READ, UNTIL_PVS_ARE_SYNCED, first_volume, is_request,
    },
    people,
    rules::{DELETABLE, ORPHAN_LABEL},
};
use crate::{
    api::{Kind, Object, Verb},
    determinism,
    driver::Fate::{Fails, IsInvalid, IsTooSmall, LosesReply, NeverArrives, Succeeds},
    history::{self, History},
    network::Message,
    objects::{self, NODE},
    script::{
        Move::{self, Call, Do, Reconcile, StallWatches, Until, Wait},
        Script,
    },
    world::World,
};

const PV_DELETE: &str = "CreateVolume, V with Delete";
const PV_RETAIN: &str = "CreateVolume, V with Retain";
const ORPHAN: &str = "CreateVolume, orphan V";
const ORPHAN_FOR_GOOD: &str = "CreateVolume, orphan V for good";
const STILL_OPEN: &str = "CreateVolume, entry stays";
const NOTHING: &str = "";

/// The first lists are made, and the first journal entry is on its way.
const STARTED: Move = Until(|message| is_request(message, Verb::Create, Kind::Lease));
const BACK_UP: Move = Do(people::back_up);
const RESTORE_LEASES: Move = Do(people::restore_leases);

/// Each row has a history that begins with a waiting claim, whose StorageClass says `Delete` and the server `x`.
#[track_caller]
fn check(rows: &[(&[Move], &str)]) {
    history::warm_up();
    let mut failures = Vec::new();
    for (number, (moves, expected)) in rows.iter().enumerate() {
        let (effects, verdict) = determinism::run(0, async || {
            let mut world = World::new(0, true);
            people::deploy(&mut world, 0);
            people::set_class(&mut world, objects::class("Delete", "x"));
            people::create_claim(&mut world, "a");
            let history = History::new(world, &THEME);
            (effects_of_last_move(&history, moves).await, history.calm_down().await)
        });
        if effects != *expected || verdict.violation.is_some() {
            let story = verdict.story.unwrap().join("\n");
            failures
                .push(format!("{story}\nRow {number}: {effects:?}, expected {expected:?}; {:?}", verdict.violation));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

/// The calls, the new PVs, whether the first volume `V` gets its first warning, and whether its entry stays.
async fn effects_of_last_move(history: &History, moves: &[Move]) -> String {
    let (last, earlier) = moves.split_last().unwrap();
    let mut script = Script::new(history);
    script.play(earlier).await;
    script.calls.clear();
    let name = first_volume(&history.world.lock());
    let position = history.world.lock().store.position();
    let was_warned = history.world.lock().provisioner.warned.contains(&name);
    script.play(&[*last]).await;
    let mut effects = script.calls;
    // The journal clears an entry within a second.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let world = &mut *history.world.lock();
    let is_for_lease = |message: &Message| matches!(message, Message::Request(it, _) if it.kind == Kind::Lease);
    if let Some(index) = world.network.waiting.iter().position(|exchange| is_for_lease(&exchange.message)) {
        world.finish_exchange(index);
    }
    let written = world.store.log[position + 1..].iter().filter_map(|change| change.object.as_ref());
    let new_volumes = written.filter(|object| object.kind == Kind::Volume && object.previous.is_none());
    effects.extend(new_volumes.map(|volume| describe(volume, &name)));
    if !was_warned && world.provisioner.warned.contains(&name) {
        effects.push("warning".into());
    }
    if books::entries(world.store.now()).iter().any(|entry| entry.handle.ends_with(&name)) {
        effects.push("entry stays".into());
    }
    effects.join(", ")
}

fn describe(volume: &Object, first: &str) -> String {
    let name = match volume.name.strip_prefix(first) {
        Some("") => "V",
        Some(_) => "V-orphan",
        None => "later V",
    };
    if volume.at("metadata.labels")[ORPHAN_LABEL].is_null() {
        format!("{name} with {}", volume.policy())
    } else if volume.annotation(DELETABLE).is_some() {
        format!("orphan {name}")
    } else {
        format!("orphan {name} for good")
    }
}

#[test]
fn the_first_call_does_not_rest_on_the_cache() {
    check(&[
        (&[SUCCESS], PV_DELETE),
        (&[STARTED, StallWatches, DELETE_CLAIM, SUCCESS], NOTHING),
        (&[STARTED, StallWatches, BIND_ELSEWHERE, SUCCESS], NOTHING),
        (&[STARTED, StallWatches, CLASS_RETAINS, SUCCESS], PV_RETAIN),
    ]);
}

#[test]
fn an_open_call_is_repeated() {
    check(&[
        (&[OPEN, OPEN], STILL_OPEN),
        (&[Reconcile(NeverArrives), OPEN], STILL_OPEN),
        (&[OPEN, DELETE_CLASS, OPEN], STILL_OPEN),
        (&[OPEN, DELETE_CLAIM, OPEN], STILL_OPEN),
        (&[OPEN, BIND_ELSEWHERE, OPEN], STILL_OPEN),
        (&[OPEN, DELETE_CLAIM, CLASS_ON_Y, OPEN], STILL_OPEN),
        (&[OPEN, NAME_ANOTHER_SECRET, OPEN], STILL_OPEN),
        (&[CLASS_WITH_SECRET, OPEN, OPEN], STILL_OPEN),
    ]);
}

#[test]
fn replacing_an_open_request_by_another_gives_a_warning() {
    let warned = "CreateVolume, V with Delete, warning";
    check(&[
        (&[OPEN, CLASS_ON_Y, SUCCESS], warned),
        (&[OPEN, FINAL, CLASS_ON_Y, SUCCESS], warned),
        (&[CLASS_WITH_SECRET, OPEN, NAME_ANOTHER_SECRET, SUCCESS], warned),
        (&[CLASS_WITH_SECRET, OPEN, FINAL, NAME_ANOTHER_SECRET, SUCCESS], warned),
        (&[CLASS_WITH_SECRET, OPEN, CRASH, NAME_ANOTHER_SECRET, SUCCESS], warned),
        (&[CLASS_WITH_SECRET, FINAL, NAME_ANOTHER_SECRET, SUCCESS], PV_DELETE),
        (&[FINAL, CLASS_ON_Y, SUCCESS], PV_DELETE),
    ]);
}

#[test]
fn after_only_final_answers_the_request_is_built_afresh_or_dropped_with_no_call() {
    check(&[
        (&[FINAL, SUCCESS], PV_DELETE),
        (&[FINAL, DELETE_CLAIM, SUCCESS], NOTHING),
        (&[FINAL, DELETE_CLAIM, CREATE_CLAIM, SUCCESS], "CreateVolume, later V with Delete"),
        (&[FINAL, BIND_ELSEWHERE, SUCCESS], NOTHING),
        (&[FINAL, MOVE_CLAIM, SUCCESS], NOTHING),
        (&[Reconcile(IsInvalid), DELETE_CLAIM, SUCCESS], NOTHING),
        (&[Call(Fails), DELETE_CLAIM, SUCCESS], NOTHING),
    ]);
}

#[test]
fn an_infeasible_request_waits_until_its_class_is_replaced() {
    check(&[
        (&[Reconcile(IsInvalid), Wait(5, Succeeds)], "entry stays"),
        (&[Reconcile(IsInvalid), CLASS_ON_Y, Wait(1, Succeeds)], PV_DELETE),
    ]);
}

#[test]
fn a_final_answer_after_an_open_call_gets_three_more_tries_once_the_claim_is_gone() {
    check(&[
        (&[OPEN, FINAL, FINAL, FINAL, FINAL, FINAL], STILL_OPEN),
        (&[OPEN, FINAL, DELETE_CLAIM, FINAL, FINAL], STILL_OPEN),
        (&[OPEN, FINAL, DELETE_CLAIM, FINAL, FINAL, FINAL], "CreateVolume, warning"),
        (&[OPEN, BIND_ELSEWHERE, FINAL, FINAL, FINAL, FINAL], "CreateVolume, warning"),
    ]);
}

#[test]
fn another_processs_entry_counts_as_open() {
    check(&[(&[FINAL, CRASH, SUCCESS], PV_DELETE), (&[FINAL, CRASH, DELETE_CLAIM, OPEN], STILL_OPEN)]);
}

#[test]
fn a_waiting_claim_gets_the_usual_pv_and_retain_wins() {
    check(&[
        (&[OPEN, SUCCESS], PV_DELETE),
        (&[OPEN, CLASS_RETAINS, SUCCESS], PV_RETAIN),
        (&[OPEN, CRASH, CLASS_RETAINS, SUCCESS], PV_RETAIN),
        (&[OPEN, StallWatches, CLASS_RETAINS, SUCCESS], PV_RETAIN),
        (&[Call(Succeeds), CLASS_RETAINS, SUCCESS], "V with Retain"),
        (&[CLASS_RETAINS, OPEN, CLASS_DELETES, SUCCESS], PV_RETAIN),
        (&[CLASS_RETAINS, OPEN, CLASS_DELETES, OPEN, CRASH, SUCCESS], PV_RETAIN),
    ]);
}

#[test]
fn a_class_that_was_missing_when_the_call_began_gives_retain() {
    check(&[
        (&[OPEN, DELETE_CLASS, SUCCESS], PV_RETAIN),
        (&[FINAL, Call(Succeeds), DELETE_CLASS, SUCCESS], "V with Delete"),
        (&[Call(Succeeds), DELETE_CLASS, SUCCESS], "V with Delete"),
    ]);
}

#[test]
fn a_deleted_claim_gets_its_classs_policy_where_upstream_would_have_finished() {
    check(&[
        (&[Call(Succeeds), DELETE_CLAIM, SUCCESS], "V with Delete"),
        (&[FINAL, Call(Succeeds), DELETE_CLAIM, DELETE_CLASS, SUCCESS], "V with Delete"),
        (&[OPEN, CRASH, Call(Succeeds), DELETE_CLAIM, SUCCESS], "V with Delete"),
        (&[OPEN, CRASH, OPEN, DELETE_CLAIM, SUCCESS], PV_DELETE),
        (&[FINAL, OPEN, DELETE_CLAIM, SUCCESS], PV_DELETE),
        (&[OPEN, DELETE_CLAIM, SUCCESS], PV_DELETE),
        (&[OPEN, DELETE_CLAIM, CLASS_DELETES, SUCCESS], PV_DELETE),
        (&[OPEN, DELETE_CLAIM, CLASS_RETAINS, SUCCESS], PV_RETAIN),
    ]);
}

#[test]
fn a_volume_that_another_pv_names_gets_no_pv() {
    check(&[
        (&[OPEN, DELETE_CLAIM, IMPORT_RETAINS, SUCCESS], "CreateVolume"),
        (&[OPEN, DELETE_CLAIM, UNTIL_CLAIM_IS_READ, StallWatches, IMPORT_RETAINS, SUCCESS], "CreateVolume"),
        (&[OPEN, OWN_PV_RETAINS, KUBERNETES, CRASH, SUCCESS], NOTHING),
        (&[OPEN, CRASH, DELETE_CLAIM, UNTIL_PV_IS_READ, StallWatches, OWN_PV_RETAINS, SUCCESS], NOTHING),
    ]);
}

#[test]
fn a_pv_that_may_not_account_for_an_open_call_ends_the_entry_with_a_warning() {
    check(&[
        (&[OPEN, CLASS_ON_Y, OWN_PV_ON_Y, KUBERNETES, CRASH, SUCCESS], "warning"),
        (&[OPEN, DELETE_CLAIM, OWN_PV_DELETES, KUBERNETES, SUCCESS], "DeleteVolume, warning"),
        (&[OPEN, DELETE_CLAIM, OWN_PV_DELETES, KUBERNETES, CRASH, SUCCESS], "DeleteVolume"),
    ]);
}

#[test]
fn a_volume_that_is_made_again_just_after_its_delete_is_named_in_a_warning() {
    let until_pv_is_deleted = Until(|message| is_request(message, Verb::Delete, Kind::Volume));
    let warned = "CreateVolume, warning";
    check(&[(&[OPEN, DELETE_CLAIM, IMPORT_DELETES, KUBERNETES, until_pv_is_deleted, SUCCESS], warned)]);
}

#[test]
fn any_other_volume_becomes_an_orphan() {
    check(&[
        (&[OPEN, CRASH, DELETE_CLAIM, SUCCESS], ORPHAN),
        (&[OPEN, OWN_PV_RETAINS, KUBERNETES, DELETE_CLAIM, REMOVE_PVS, CRASH, SUCCESS], ORPHAN),
        (&[OPEN, OWN_PV_RETAINS, DELETE_CLAIM, UNTIL_PV_IS_READ, StallWatches, REMOVE_PVS, SUCCESS], ORPHAN_FOR_GOOD),
        (&[OPEN, FINAL, DELETE_CLAIM, SUCCESS], ORPHAN),
        (&[OPEN, BIND_ELSEWHERE, SUCCESS], ORPHAN),
        (&[OPEN, DELETE_CLAIM, DELETE_CLASS, SUCCESS], ORPHAN),
        (&[OPEN, DELETE_CLAIM, CLASS_OF_ANOTHER_DRIVER, SUCCESS], ORPHAN),
        // Upstream forgets a claim that is bound, and would ask a replaced class's server for another volume.
        (&[OPEN, BIND_ELSEWHERE, OPEN, DELETE_CLAIM, SUCCESS], ORPHAN),
        (&[OPEN, DELETE_CLAIM, CLASS_ON_Y, SUCCESS], ORPHAN),
        (&[Call(Succeeds), OWN_PV_ON_Y, SUCCESS], "orphan V-orphan for good"),
    ]);
}

#[test]
fn a_volume_that_is_too_small_is_deleted_only_where_upstream_would_delete_it() {
    check(&[
        (&[Reconcile(IsTooSmall)], "CreateVolume, DeleteVolume"),
        (&[Reconcile(NeverArrives), DELETE_CLAIM, Reconcile(IsTooSmall)], "CreateVolume, DeleteVolume"),
        (&[Call(IsTooSmall), IMPORT_RETAINS, SUCCESS], NOTHING),
        (&[Call(IsTooSmall), CRASH, DELETE_CLAIM, SUCCESS], ORPHAN),
        (&[Call(IsTooSmall), CLASS_ON_Y, OWN_PV_DELETES, SUCCESS], NOTHING),
    ]);
}

#[test]
fn a_claim_that_moved_to_another_node_leaves_an_orphan_and_the_pvs_name_free() {
    let orphaned = "CreateVolume, orphan V-orphan";
    check(&[
        (&[OPEN, MOVE_CLAIM, SUCCESS], orphaned),
        (&[OPEN, StallWatches, MOVE_CLAIM, SUCCESS], orphaned),
        (&[OPEN, CRASH, MOVE_CLAIM, SUCCESS], orphaned),
        (&[Call(Succeeds), MOVE_CLAIM, SUCCESS], "orphan V-orphan"),
        (&[OPEN, MOVE_CLAIM, OPEN, DELETE_CLAIM, SUCCESS], ORPHAN),
    ]);
}

#[test]
fn a_cache_that_hides_a_move_would_hide_it_from_upstream_too() {
    check(&[
        (&[OPEN, StallWatches, MOVE_CLAIM, OPEN, OPEN, DELETE_CLAIM, SUCCESS], PV_DELETE),
        (&[OPEN, StallWatches, MOVE_CLAIM, OPEN, DELETE_CLAIM, CREATE_CLAIM, OPEN, DELETE_CLAIM, SUCCESS], PV_DELETE),
        (&[OPEN, StallWatches, BIND_ELSEWHERE, OPEN, DELETE_CLAIM, SUCCESS], PV_DELETE),
    ]);
}

#[test]
fn another_processs_parameters_count_only_if_a_class_of_this_driver_confirms_them() {
    check(&[
        (&[OPEN, CRASH, DELETE_CLASS, Wait(5, Succeeds)], "entry stays"),
        (&[OPEN, CRASH, DELETE_CLAIM, DELETE_CLASS, SUCCESS], ORPHAN_FOR_GOOD),
        (&[OPEN, CRASH, DELETE_CLAIM, CLASS_ON_Y, SUCCESS], ORPHAN_FOR_GOOD),
        (&[OPEN, CRASH, DELETE_CLAIM, CLASS_OF_ANOTHER_DRIVER, SUCCESS], ORPHAN_FOR_GOOD),
        (&[OPEN, CRASH, MOVE_CLAIM, DELETE_CLASS, SUCCESS], "CreateVolume, orphan V-orphan for good"),
        (&[OPEN, CRASH, DELETE_CLAIM, CLASS_DELETES, SUCCESS], ORPHAN),
    ]);
}

#[test]
fn a_request_that_a_restored_entry_displaces_is_named_in_a_warning() {
    let displaced = [FINAL, BACK_UP, CLASS_ON_Y, CRASH, OPEN, DELETE_CLAIM, DELETE_CLASS];
    let forget_warning = Do(|world| world.provisioner.warned.clear());
    let moves = [&displaced[..], &[forget_warning, RESTORE_LEASES, OPEN, Wait(9, Succeeds)]].concat();
    check(&[(&moves[..moves.len() - 1], "CreateVolume, warning, entry stays"), (&moves, ORPHAN_FOR_GOOD)]);
}

#[test]
fn a_later_claim_of_the_same_name_waits_until_the_earlier_volume_is_deleted() {
    let in_order = "CreateVolume, DeleteVolume, CreateVolume, later V with Delete";
    check(&[
        (&[OPEN, DELETE_CLAIM, CREATE_CLAIM, OPEN], STILL_OPEN),
        (&[OPEN, DELETE_CLAIM, CREATE_CLAIM, SUCCESS], in_order),
        (&[OPEN, StallWatches, DELETE_CLAIM, CREATE_CLAIM, SUCCESS], in_order),
        (&[SUCCESS, KUBERNETES, DELETE_CLAIM, CREATE_CLAIM, SUCCESS], NOTHING),
        (
            &[SUCCESS, KUBERNETES, DELETE_CLAIM, CREATE_CLAIM, Wait(2, Succeeds)],
            "DeleteVolume, CreateVolume, later V with Delete",
        ),
        (
            &[CLASS_RETAINS, OPEN, DELETE_CLAIM, CREATE_CLAIM, OPEN],
            "CreateVolume, CreateVolume, later V with Retain, entry stays",
        ),
    ]);
}

#[test]
fn once_the_later_claim_has_had_a_call_the_earlier_volume_is_an_orphan_for_good() {
    let overtaken = [OPEN, DELETE_CLAIM, CREATE_CLAIM, Wait(35, LosesReply)];
    check(&[
        (&[&overtaken[..], &[SUCCESS]].concat(), ORPHAN_FOR_GOOD),
        (&[&overtaken[..], &[DELETE_CLAIM, REMOVE_PVS, SUCCESS]].concat(), ORPHAN_FOR_GOOD),
        (&[&overtaken[..], &[DELETE_CLAIM, REMOVE_PVS, CRASH, SUCCESS]].concat(), ORPHAN_FOR_GOOD),
    ]);
}

#[test]
fn the_twentieth_try_without_a_claim_brings_a_warning_and_the_entry_stays() {
    let tries = |count| [vec![OPEN, DELETE_CLAIM], vec![OPEN; count]].concat();
    check(&[(&tries(19), STILL_OPEN), (&tries(20), "CreateVolume, warning, entry stays")]);
}

#[test]
fn a_released_pvs_volume_is_deleted_only_if_nothing_holds_it_at_the_last_moment() {
    let released = [SUCCESS, KUBERNETES, DELETE_CLAIM, KUBERNETES, UNTIL_PVS_ARE_SYNCED, StallWatches];
    let after = |moves: &[Move]| [&released[..], moves, &[SUCCESS]].concat();
    let attach =
        Do(|world| drop(world.store.create(Kind::Attachment, "a", objects::attachment(&first_volume(world), NODE))));
    let serve_list_of_pvs = Do(|world| {
        let mut waiting = world.network.waiting.iter();
        let list = waiting.position(|exchange| is_request(&exchange.message, Verb::List, Kind::Volume));
        world.finish_exchange(list.unwrap());
    });
    check(&[
        (&after(&[]), "DeleteVolume"),
        (&after(&[IMPORT_RETAINS]), NOTHING),
        (&after(&[attach]), NOTHING),
        (&after(&[UNTIL_PV_IS_READ, RETAIN_PV]), NOTHING),
        // The PV becomes due again after its holders were looked for.
        (&after(&[RETAIN_PV, serve_list_of_pvs, IMPORT_RETAINS, UNRETAIN_PV]), NOTHING),
    ]);
}
