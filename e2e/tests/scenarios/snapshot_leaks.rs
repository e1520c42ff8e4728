//! Whatever the storage may keep after its objects have gone is deleted, or named in a warning.

use outrigger_proto::csi::CreateVolumeGroupSnapshotRequest as CreateGroup;

use crate::{
    contents::*,
    fixtures::warnings,
    prelude::*,
    snapshot_fixtures::{self as controller, SnapshotController},
};

scenarios! {
    differs: [
        a_refusal_after_a_lost_reply_ends_in_a_warning_with_the_name,
        a_group_that_is_refused_after_a_lost_reply_is_named_too @ Alone,
        a_secret_that_went_with_the_namespace_holds_up_no_refused_snapshot,
        a_mended_class_is_used_after_a_lost_reply_and_a_refusal,
        a_driver_that_only_failed_inside_leaves_one_line_with_the_name,
        the_look_up_of_an_expired_import_has_the_deletions_secret,
        an_expired_import_that_cannot_be_looked_up_goes_with_a_warning,
        members_that_expire_without_their_group_are_named,
        a_secret_that_cannot_be_read_for_a_while_is_not_left_out_of_a_delete,
        a_lasting_failure_to_delete_is_logged_once,
        a_content_that_its_snapshot_never_released_is_named @ Alone,
    ],
}

const LET_GO: &str = "SnapshotDeleteError";

fn lines_with(sidecar: &Sidecar, part: &str) -> usize {
    warnings(sidecar).iter().filter(|line| line.contains(part)).count()
}

/// Deletes an unbound import of the snapshot `cut-NAME`, as backup tools do to expire it.
async fn expire(w: &World, name: &str, special: Value) -> Result<Object> {
    let unbound = merged(importing(&format!("cut-{name}")), json!({"spec": {"volumeSnapshotRef": {"uid": ""}}}));
    let content = content(w, name, merged(unbound, special)).await?;
    content.delete().await?;
    Ok(content)
}

fn lost_and_then<R: outrigger_proto::Rpc>(code: Code) -> impl FnMut(&R) -> Act<R> {
    let mut is_first = true;
    move |_| if std::mem::take(&mut is_first) { Act::ServeThenFail(Code::DeadlineExceeded) } else { Act::fail(code) }
}

async fn a_refusal_after_a_lost_reply_ends_in_a_warning_with_the_name(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    for (name, code) in [("gone", Code::NotFound), ("denied", Code::PermissionDenied)] {
        w.driver.script::<CreateSnapshot>(lost_and_then(code));
        let snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
        let content = content(w, name, json!({})).await?;
        until_error(&content, &format!("{code:?}")).await?;
        drop(snapshotter);
        release(&content).await?;
        let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
        content.until_gone().await?;
        content.event(LET_GO, &format!("snapshot-uid-{name}")).await?;
    }
    assert_eq!(stored_snapshots(w).len(), 2);
    Ok(())
}

async fn a_group_that_is_refused_after_a_lost_reply_is_named_too(w: &mut World) -> Result<()> {
    w.driver.script::<CreateGroup>(lost_and_then(Code::NotFound));
    let _programs = controller::start_with_group_of_two(w, QUICK_RETRIES).await?;
    let group = w.group_snapshot("db", json!({})).await?;
    until_error(&group, "NotFound").await?;
    let content = w.content_of(&group).await?;
    let name = format!("groupsnapshot-{}", group.uid().await?);
    group.delete_and_wait().await?;
    content.event("GroupSnapshotDeleteError", &name).await.map(drop)
}

async fn a_secret_that_went_with_the_namespace_holds_up_no_refused_snapshot(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let secret = w.secret("account", "hunter2").await?;
    w.driver.script::<CreateSnapshot>(lost_and_then(Code::Internal));
    let snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    let content = content(w, "snap", naming_secret(w, "snapshot", "account")).await?;
    until_error(&content, "Internal").await?;
    secret.delete().await?;
    until_error(&content, "account").await?;
    drop(snapshotter);
    release(&content).await?;
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    content.until_gone().await?;
    content.event(LET_GO, "snapshot-uid-snap").await.map(drop)
}

async fn a_mended_class_is_used_after_a_lost_reply_and_a_refusal(w: &mut World) -> Result<()> {
    let _snapshotter = {
        prepare(w, json!({})).await?;
        w.start(SNAPSHOTTER, QUICK_RETRIES).await?
    };
    for (name, code) in [("refused", Code::InvalidArgument), ("unanswered", Code::Unavailable)] {
        let mut wrong = lost_and_then(code);
        w.driver
            .script::<CreateSnapshot>(move |call| if call.parameters.is_empty() { wrong(call) } else { Act::Serve });
        let class = w.named_snapshot_class(name, json!({})).await?;
        let content = content(w, name, controller::of_class(w, name)).await?;
        until_error(&content, &format!("{code:?}")).await?;
        class.patch(json!({"parameters": {"pool": "right"}})).await?;
        content.until_field(READY, true).await?;
    }
    Ok(())
}

async fn a_driver_that_only_failed_inside_leaves_one_line_with_the_name(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    for (name, code, lines) in
        [("internal", Code::Internal, 1), ("unknown", Code::Unknown, 1), ("invalid", Code::InvalidArgument, 0)]
    {
        w.driver.script::<CreateSnapshot>(move |_| Act::fail(code));
        let snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
        let content = content(w, name, json!({})).await?;
        until_error(&content, &format!("{code:?}")).await?;
        drop(snapshotter);
        release(&content).await?;
        let snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
        content.until_gone().await?;
        assert_eq!(lines_with(&snapshotter, &format!("snapshot-uid-{name}")), lines, "{}", snapshotter.log());
    }
    assert_eq!(w.driver.count::<CreateSnapshot>(), 3);
    Ok(())
}

async fn the_look_up_of_an_expired_import_has_the_deletions_secret(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.secret("account", "hunter2").await?;
    w.driver.script::<ListSnapshots>(|call| {
        if call.secrets == secret_data("hunter2") { Act::Serve } else { Act::fail(Code::InvalidArgument) }
    });
    let secret = naming_secret(w, "snapshot", "account");
    let mut contents = Vec::new();
    for (name, special) in [("classless", secret.clone()), ("classy", merged(secret, controller::of_class(w, "class")))]
    {
        w.driver.storage().take_snapshot(name, VOLUME, "")?;
        contents.push(expire(w, name, special).await?);
    }
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    for content in contents {
        content.until_gone().await?;
    }
    assert_eq!(stored_snapshots(w).len(), 0);
    Ok(())
}

async fn an_expired_import_that_cannot_be_looked_up_goes_with_a_warning(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.grant(SNAPSHOTTER, "secrets", "get").await?;
    w.driver.script::<ListSnapshots>(|call| match call.snapshot_id.as_str() {
        "cut-refused" => Act::fail(Code::InvalidArgument),
        "cut-unanswered" => Act::fail(Code::Unavailable),
        _ => Act::Serve,
    });
    let mut contents = vec![expire(w, "secretless", naming_secret(w, "snapshot", "absent")).await?];
    let names = ["secretless", "refused", "unanswered", "unlisted"];
    for name in &names[1..] {
        contents.push(expire(w, name, json!({})).await?);
    }
    let _snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    for (content, name) in contents.iter().zip(names) {
        content.until_gone().await?;
        content.event(LET_GO, &format!("\"cut-{name}\". The content is let go")).await?;
    }
    assert_eq!(w.driver.count::<DeleteSnapshot>(), 0);
    Ok(())
}

async fn members_that_expire_without_their_group_are_named(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    for name in ["first", "second"] {
        w.driver.storage().take_snapshot(name, VOLUME, "id-nightly")?;
        let content = expire(w, name, json!({})).await?;
        content.until_gone().await?;
        let event = content.event(LET_GO, &format!("cut-{name}")).await?;
        assert!(text(&event["message"]).contains("id-nightly"), "{event}");
    }
    assert_eq!(w.driver.count::<DeleteSnapshot>(), 0);
    Ok(())
}

async fn a_secret_that_cannot_be_read_for_a_while_is_not_left_out_of_a_delete(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.secret("account", "hunter2").await?;
    let (snapshotter, proxy) = w.start_behind_proxy(SNAPSHOTTER, QUICK_RETRIES).await?;
    let content = ready_content(w, "snap", naming_secret(w, "snapshot", "account")).await?;
    proxy.judge(|request| if request.contains("/secrets/") { Verdict::Refuse(500) } else { Verdict::Pass });
    release(&content).await?;
    proxy.until_seen(&["/secrets/account"], 1 + 2 * MARKER_CALLS).await?;
    proxy.judge(|_| Verdict::Pass);
    content.until_gone().await?;
    let secrets: Vec<_> = w.driver.calls::<DeleteSnapshot>().into_iter().map(|call| call.secrets).collect();
    assert_eq!(secrets, [secret_data("hunter2")]);
    assert_eq!(lines_with(&snapshotter, "Cannot read the Secret"), 1, "{}", snapshotter.log());
    Ok(())
}

async fn a_lasting_failure_to_delete_is_logged_once(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.driver.script::<DeleteSnapshot>(|_| Act::Fail(Code::FailedPrecondition, "a clone needs it".into()));
    let snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
    release(&ready_content(w, "snap", json!({})).await?).await?;
    w.driver.call::<DeleteSnapshot>(MARKER_CALLS).await?;
    assert_eq!(lines_with(&snapshotter, "a clone needs it"), 1, "{}", snapshotter.log());
    Ok(())
}

async fn a_content_that_its_snapshot_never_released_is_named(w: &mut World) -> Result<()> {
    let claim = controller::prepare(w).await?;
    let (_controller, proxy) = w.start_behind_proxy(SnapshotController, NO_RETRIES).await?;
    proxy.judge_once(&["POST", "/volumesnapshotcontents"], Verdict::HoldRequest);
    let snapshot = w.snapshot("snap", "data", json!({})).await?;
    let content = w.api.object("VolumeSnapshotContent", &format!("snapcontent-{}", snapshot.uid().await?));
    proxy.until_holding(1).await?;
    // The API server does the same when it has read the object for a delete before the finalizer was stored.
    snapshot.purge().await?;
    proxy.release();
    content.until("it to exist", |_| true).await?;
    controller::report(&content, true).await?;
    let event = content.event("SnapshotContentLeftBehind", &format!("id-{}", content.name)).await?;
    assert_eq!(event["type"], "Warning");
    controller::until_held(&claim, false).await
}
