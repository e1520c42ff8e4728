//! csi-snapshotter with a driver that is slow or wrong, a class that changes, and an API server that fails.

use outrigger_proto::csi::CreateSnapshotResponse;

use crate::{contents::*, prelude::*};

scenarios! {
    same: [a_restarted_snapshotter_finishes_an_open_call],
    differs: [
        a_snapshot_whose_reply_was_lost_is_deleted_at_once,
        a_mark_that_comes_back_holds_up_no_deletion,
        an_internal_error_after_a_lost_reply_leaks_no_snapshot,
        a_driver_that_never_answers_clearly_gets_three_tries_and_a_warning,
        a_person_who_removes_the_mark_is_told_the_snapshots_name,
        polls_write_nothing_and_outlast_the_class,
        a_misspelt_class_key_sets_no_mark_and_holds_up_no_deletion,
        no_snapshot_is_taken_before_the_finalizer_is_stored,
        an_open_call_is_repeated_unchanged_when_the_class_is_replaced,
        a_class_that_appears_wakes_its_contents,
        an_answer_clears_the_error_before_the_snapshot_is_ready,
        a_failed_write_never_reaches_the_status,
        a_poll_that_names_another_snapshot_is_an_error,
        a_reply_without_a_snapshot_or_a_time_does_no_harm,
        a_content_that_is_forced_away_in_mid_call_leaves_a_warning,
    ],
}

const SHORT_TIMEOUT: &str = "--timeout=3s";

fn alter(change: fn(&mut CreateSnapshotResponse)) -> Act<CreateSnapshot> {
    Act::Alter(change)
}

/// A content whose snapshot the storage has, although the call has timed out.
async fn with_lost_reply(w: &World) -> Result<Object> {
    let content = content(w, "snap", json!({})).await?;
    assert!(is_marked(&until_error(&content, "rpc error").await?));
    assert_eq!(stored_snapshots(w), [id_of("snap")]);
    Ok(content)
}

async fn a_restarted_snapshotter_finishes_an_open_call(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.driver.play::<CreateSnapshot>(vec![Act::LoseReply]);
    let snapshotter = w.start(SNAPSHOTTER, "").await?;
    let content = content(w, "snap", json!({})).await?;
    wait::until("the snapshot", || !stored_snapshots(w).is_empty()).await?;
    snapshotter.kill();
    release(&content).await?;
    let _snapshotter = w.start(SNAPSHOTTER, "--resync-period=5s").await?;
    content.until_gone().await?;
    assert!(stored_snapshots(w).is_empty());
    Ok(())
}

async fn a_snapshot_whose_reply_was_lost_is_deleted_at_once(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.driver.play::<CreateSnapshot>(vec![Act::ServeThenFail(Code::DeadlineExceeded), Act::Hold]);
    let (_snapshotter, proxy) = w.start_behind_proxy(SNAPSHOTTER, NO_RETRIES).await?;
    let content = with_lost_reply(w).await?;
    release(&content).await?;
    w.driver.call::<CreateSnapshot>(2).await?;
    // The delete call must follow even though no watch shows that the mark has come off.
    proxy.stall_watches("volumesnapshotcontents").await?;
    w.driver.release();
    content.until_gone().await?;
    assert!(stored_snapshots(w).is_empty());
    Ok(())
}

async fn a_mark_that_comes_back_holds_up_no_deletion(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = ready_content(w, "snap", json!({})).await?;
    content.delete().await?;
    content.patch(merged(annotated(BEING_CREATED, "yes"), annotated(BEING_DELETED, "yes"))).await?;
    content.until_gone().await?;
    assert_eq!((stored_snapshots(w).len(), w.driver.count::<CreateSnapshot>()), (0, 1));
    Ok(())
}

async fn an_internal_error_after_a_lost_reply_leaks_no_snapshot(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.driver.play::<CreateSnapshot>(vec![Act::LoseReply, Act::fail(Code::Internal), Act::Hold]);
    let _snapshotter = w.start(SNAPSHOTTER, &format!("{NO_RETRIES} {SHORT_TIMEOUT}")).await?;
    let content = with_lost_reply(w).await?;
    content.patch(annotated("retry", "now")).await?;
    assert!(is_marked(&until_error(&content, "Internal").await?));
    w.driver.release();
    release_and_wait(&content).await?;
    assert!(stored_snapshots(w).is_empty());
    Ok(())
}

async fn a_driver_that_never_answers_clearly_gets_three_tries_and_a_warning(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.driver.script::<CreateSnapshot>(|_| Act::fail(Code::Unknown));
    let content = content(w, "snap", annotated(BEING_CREATED, "yes")).await?;
    release(&content).await?;
    let _snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    content.until_gone().await?;
    content.event("SnapshotDeleteError", "snapshot-uid-snap").await?;
    assert_eq!((w.driver.count::<CreateSnapshot>(), w.driver.count::<DeleteSnapshot>()), (3, 0));
    Ok(())
}

async fn a_person_who_removes_the_mark_is_told_the_snapshots_name(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.driver.script::<CreateSnapshot>(|_| Act::fail(Code::ResourceExhausted));
    let _snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    let content = content(w, "snap", json!({})).await?;
    until_error(&content, "ResourceExhausted").await?;
    release(&content).await?;
    w.driver.call::<CreateSnapshot>(w.driver.count::<CreateSnapshot>() + MARKER_CALLS).await?;
    content.patch(json!({"metadata": {"annotations": {BEING_CREATED: null}}})).await?;
    content.until_gone().await?;
    content.event("SnapshotDeleteError", "snapshot-uid-snap").await.map(drop)
}

async fn polls_write_nothing_and_outlast_the_class(w: &mut World) -> Result<()> {
    let class = prepare(w, json!({"parameters": {"tier": "cold"}})).await?;
    w.driver.storage().is_uploading = true;
    let (_snapshotter, proxy) = w.start_behind_proxy(SNAPSHOTTER, QUICK_RETRIES).await?;
    let content = content(w, "snap", json!({})).await?;
    w.driver.call::<CreateSnapshot>(2).await?;
    class.delete().await?;
    let last = w.driver.call::<CreateSnapshot>(w.driver.count::<CreateSnapshot>() + MARKER_CALLS).await?;
    assert_eq!((proxy.seen(&["PATCH "]).len(), json!(last.parameters)), (3, json!({"tier": "cold"})));
    assert!(!is_marked(&content.until_field(READY, false).await?));
    w.driver.storage().is_uploading = false;
    content.until_field(READY, true).await?;
    assert_eq!(w.driver.count::<ListSnapshots>(), 0);
    Ok(())
}

async fn a_misspelt_class_key_sets_no_mark_and_holds_up_no_deletion(w: &mut World) -> Result<()> {
    prepare(w, json!({"parameters": {"csi.storage.k8s.io/snapshoter-secret-name": "s"}})).await?;
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = content(w, "snap", json!({})).await?;
    assert!(!is_marked(&until_error(&content, "snapshoter-secret-name").await?));
    release_and_wait(&content).await?;
    assert_eq!(w.driver.count::<CreateSnapshot>(), 0);
    Ok(())
}

async fn no_snapshot_is_taken_before_the_finalizer_is_stored(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = content(w, "snap", json!({"metadata": {"finalizers": null}})).await?;
    until_reconciled(w, &snapshotter, json!({})).await?;
    assert_eq!(w.driver.count::<CreateSnapshot>(), 0);
    content.patch(json!({"metadata": {"finalizers": [FINALIZER]}})).await?;
    content.until_field(READY, true).await.map(drop)
}

async fn an_open_call_is_repeated_unchanged_when_the_class_is_replaced(w: &mut World) -> Result<()> {
    let class = prepare(w, json!({"parameters": {"tier": "cold"}})).await?;
    w.driver.script::<CreateSnapshot>(|_| Act::ServeThenFail(Code::Aborted));
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = with_lost_reply(w).await?;
    class.delete_and_wait().await?;
    w.snapshot_class(json!({"parameters": {"tier": "hot"}})).await?;
    w.driver.release();
    release_and_wait(&content).await?;
    let calls = w.driver.calls::<CreateSnapshot>();
    assert!(calls.len() > 1 && calls.iter().all(|call| *call == calls[0]) && stored_snapshots(w).is_empty());
    Ok(())
}

async fn a_class_that_appears_wakes_its_contents(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = content(w, "snap", json!({"spec": {"volumeSnapshotClassName": w.own("late")}})).await?;
    until_error(&content, &w.own("late")).await?;
    w.named_snapshot_class("late", json!({})).await?;
    assert_eq!(content.until_field(READY, true).await?["status"]["error"], Value::Null);
    Ok(())
}

async fn an_answer_clears_the_error_before_the_snapshot_is_ready(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let content = content(w, "snap", json!({})).await?;
    // Another program may leave an error that has no message.
    content.patch_status(json!({"error": {"time": "2024-01-01T00:00:00Z"}})).await?;
    w.driver.storage().is_uploading = true;
    w.driver.script::<CreateSnapshot>(|_| Act::fail(Code::Unavailable));
    let _snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    until_error(&content, "Unavailable").await?;
    w.driver.release();
    let status = content.until_field("/status/snapshotHandle", id_of("snap")).await?["status"].take();
    assert_eq!([&status["readyToUse"], &status["error"]], [&json!(false), &Value::Null]);
    Ok(())
}

async fn a_failed_write_never_reaches_the_status(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let (_snapshotter, proxy) = w.start_behind_proxy(SNAPSHOTTER, QUICK_RETRIES).await?;
    let mut refusals = [Some(500), Some(409), None].into_iter().cycle();
    proxy.judge(move |line| {
        let refusal = if line.starts_with("PATCH ") { refusals.next().flatten() } else { None };
        refusal.map_or(Verdict::Pass, Verdict::Refuse)
    });
    let content = ready_content(w, "snap", json!({})).await?;
    // The mark, the status and the mark's removal each take three tries. An error would have been a fourth write.
    assert_eq!((proxy.seen(&["PATCH "]).len(), &content.read().await?["status"]["error"]), (9, &Value::Null));
    release_and_wait(&content).await?;
    assert_eq!((w.driver.count::<CreateSnapshot>(), w.driver.count::<DeleteSnapshot>()), (1, 1));
    assert!(proxy.seen(&["/events"]).is_empty());
    Ok(())
}

async fn a_poll_that_names_another_snapshot_is_an_error(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let mut first = Some(alter(|reply| reply.snapshot.as_mut().unwrap().ready_to_use = false));
    w.driver.script::<CreateSnapshot>(move |_| {
        first.take().unwrap_or(alter(|reply| reply.snapshot.as_mut().unwrap().snapshot_id = "cut-other".into()))
    });
    let _snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    let status = until_error(&content(w, "snap", json!({})).await?, "cut-other").await?["status"].take();
    assert!(text(&status["error"]["message"]).contains(&id_of("snap")), "{status}");
    assert_eq!([&status["snapshotHandle"], &status["readyToUse"]], [&json!(id_of("snap")), &json!(false)]);
    Ok(())
}

async fn a_reply_without_a_snapshot_or_a_time_does_no_harm(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let timeless = alter(|reply| reply.snapshot.as_mut().unwrap().creation_time = None);
    w.driver.play(vec![alter(|reply| reply.snapshot = None), timeless]);
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = content(w, "snap", json!({})).await?;
    assert!(is_marked(&until_error(&content, "names no snapshot").await?));
    let before = jiff::Timestamp::now().as_second();
    content.patch(annotated("retry", "now")).await?;
    let time = content.until_field(READY, true).await?["status"]["creationTime"].as_i64();
    assert!(time >= Some(before * 1_000_000_000), "{time:?}");
    Ok(())
}

async fn a_content_that_is_forced_away_in_mid_call_leaves_a_warning(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.driver.script::<CreateSnapshot>(|_| Act::Hold);
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = content(w, "snap", json!({})).await?;
    w.driver.call::<CreateSnapshot>(1).await?;
    content.purge().await?;
    w.driver.release();
    content.event("SnapshotCreationFailed", &id_of("snap")).await?;
    assert_eq!(stored_snapshots(w), [id_of("snap")]);
    Ok(())
}
