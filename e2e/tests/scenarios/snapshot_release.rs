//! How the snapshot controller orders the deletion of a VolumeSnapshot and its content.

use crate::{fixtures::warnings, prelude::*, snapshot_fixtures::*, sources::SNAPSHOT_FINALIZER};

scenarios! {
    same: [the_policy_of_the_content_at_deletion_decides @ Alone],
    differs: [
        a_deletion_waits_for_a_restore_and_ends_with_it @ Alone,
        a_claim_that_came_after_the_deletion_does_not_hold_the_snapshot @ Alone,
        a_claim_that_does_not_decode_holds_up_only_what_it_may_restore @ Alone,
        a_lagging_watch_hides_neither_a_restore_nor_a_policy @ Alone,
        a_content_is_found_without_a_status_and_need_not_exist @ Alone,
        a_deleted_content_whose_snapshot_is_gone_is_released_only_if_retained @ Alone,
    ],
}

const PENDING: &str = "SnapshotDeletePending";

fn policy(name: &str) -> Value {
    json!({"spec": {"deletionPolicy": name}})
}

async fn the_policy_of_the_content_at_deletion_decides(w: &mut World) -> Result<()> {
    let _controller = set_up(w, QUICK_RETRIES).await?;
    w.named_snapshot_class("kept", json!({"deletionPolicy": "Retain"})).await?;
    let (snapshot, content) = ready_snapshot(w, "deleted", of_class(w, "kept")).await?;
    assert_eq!(snapshot.read().await?["metadata"]["finalizers"], json!([SOURCE]));
    content.patch(policy("Delete")).await?;
    snapshot.until_field("/metadata/finalizers", json!([SOURCE, BOUND])).await?;
    snapshot.patch(json!({"metadata": {"finalizers": [SOURCE, "example.test/other", BOUND]}})).await?;
    snapshot.delete().await?;
    assert!(is_marked(&content.until("its deletion", is_deleting).await?));
    snapshot.until_field("/metadata/finalizers", json!(["example.test/other", BOUND])).await?;
    release(&content).await?;
    snapshot.until_field("/metadata/finalizers", json!(["example.test/other"])).await?;

    let (snapshot, content) = ready_snapshot(w, "retained", json!({})).await?;
    let reference = content.patch(policy("Retain")).await?["spec"]["volumeSnapshotRef"].take();
    snapshot.delete_and_wait().await?;
    let kept = content.read().await?;
    assert!(!is_deleting(&kept) && is_marked(&kept) && holds(&kept, PROTECTED), "{kept}");
    assert_eq!(kept["spec"]["volumeSnapshotRef"], reference);
    Ok(())
}

async fn a_deletion_waits_for_a_restore_and_ends_with_it(w: &mut World) -> Result<()> {
    let (controller, _) = set_up(w, "").await?;
    let (snapshot, content) = ready_snapshot(w, "snap", json!({})).await?;
    let restored = restore(w, &snapshot).await?;
    snapshot.patch(json!({"metadata": {"finalizers": [SOURCE, BOUND, SNAPSHOT_FINALIZER]}})).await?;
    snapshot.delete().await?;
    snapshot.event(PENDING, "restored").await?;
    let waiting = content.read().await?;
    assert!(is_marked(&waiting) && !is_deleting(&waiting), "{waiting}");
    // The provisioner keeps its finalizer for as long as the driver may still be filling the volume.
    restored.delete_and_wait().await?;
    snapshot.event(PENDING, SNAPSHOT_FINALIZER).await?;
    assert!(!is_deleting(&content.read().await?));
    snapshot.patch(json!({"metadata": {"finalizers": [SOURCE, BOUND]}})).await?;
    release(&content).await?;
    snapshot.until_gone().await?;

    // On a content that somebody has deleted already, the mark would be enough for csi-snapshotter.
    let (snapshot, content) = ready_snapshot(w, "hasty", json!({})).await?;
    let restored = restore(w, &snapshot).await?;
    content.delete().await?;
    snapshot.delete().await?;
    snapshot.event(PENDING, "restored").await?;
    w.until_snapshots_reconciled(&controller).await?;
    assert!(!is_marked(&content.read().await?));
    restored.patch_status(json!({"phase": "Bound"})).await?;
    restored.delete().await?;
    release(&content).await?;
    snapshot.until_gone().await
}

async fn a_claim_that_came_after_the_deletion_does_not_hold_the_snapshot(w: &mut World) -> Result<()> {
    let (controller, _) = set_up(w, "").await?;
    let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "snap"});
    let (snapshot, content) = ready_snapshot(w, "snap", json!({})).await?;
    let early = restore(w, &snapshot).await?;
    snapshot.delete().await?;
    snapshot.event(PENDING, "restored").await?;
    // This usually falls into the second of the deletion.
    w.claim("late", json!({"spec": {"dataSource": source}})).await?;
    snapshot.patch(json!({"metadata": {"labels": {"look": "again"}}})).await?;
    w.until_snapshots_reconciled(&controller).await?;
    assert_eq!(warnings(&controller).iter().filter(|line| line.contains(PENDING)).count(), 1);
    early.delete().await?;
    release(&content).await?;
    snapshot.until_gone().await?;

    let (snapshot, content) = ready_snapshot(w, "unseen", json!({})).await?;
    drop(controller);
    snapshot.delete().await?;
    let deleted_at: jiff::Timestamp = text(&snapshot.read().await?["metadata"]["deletionTimestamp"]).parse()?;
    wait::until("the next second", || jiff::Timestamp::now().as_second() > deleted_at.as_second()).await?;
    w.claim("later", json!({"spec": {"dataSource": merged(source, json!({"name": "unseen"}))}})).await?;
    let _controller = w.start(SnapshotController, NO_RETRIES).await?;
    release(&content).await?;
    snapshot.until_gone().await
}

async fn a_claim_that_does_not_decode_holds_up_only_what_it_may_restore(w: &mut World) -> Result<()> {
    fn spoil(claim: &mut Value) {
        match claim["metadata"]["name"].as_str() {
            Some("labels" | "restored") => claim["metadata"]["labels"] = json!(7),
            Some("spec") => claim["spec"] = json!(7),
            _ => claim.get_mut("items").and_then(Value::as_array_mut).into_iter().flatten().for_each(spoil),
        }
    }
    fn spoil_reply(reply: &mut Value) {
        match reply.get_mut("object") {
            Some(claim) => spoil(claim),
            None => spoil(reply),
        }
    }
    prepare(w).await?;
    w.claim("labels", json!({})).await?;
    let spec = w.claim("pattern", json!({})).await?.read().await?["spec"].take();
    w.api.within("default").create("PersistentVolumeClaim", "spec", json!({"spec": spec})).await?;
    let proxy = w.proxy(SnapshotController).await?;
    proxy.judge(
        |it| if it.contains("/persistentvolumeclaims?") { Verdict::rewrite(spoil_reply) } else { Verdict::Pass },
    );
    let controller = w.start_through(&proxy, SnapshotController, NO_RETRIES).await?;
    controller.until_logged("default/spec").await?;
    let (snapshot, content) = ready_snapshot(w, "free", json!({})).await?;
    snapshot.delete().await?;
    release(&content).await?;

    let (snapshot, content) = ready_snapshot(w, "held", json!({})).await?;
    let restored = restore(w, &snapshot).await?;
    let unknown = w.claim("spec", json!({})).await?;
    snapshot.delete().await?;
    snapshot.event(PENDING, "restored").await?;
    restored.delete().await?;
    snapshot.event(PENDING, "does not decode").await?;
    unknown.delete().await?;
    release(&content).await
}

async fn a_lagging_watch_hides_neither_a_restore_nor_a_policy(w: &mut World) -> Result<()> {
    prepare(w).await?;
    let (_controller, proxy) = w.start_behind_proxy(SnapshotController, NO_RETRIES).await?;
    let (snapshot, content) = ready_snapshot(w, "restored", json!({})).await?;
    proxy.stall_watches("persistentvolumeclaims").await?;
    restore(w, &snapshot).await?;
    snapshot.delete().await?;
    snapshot.event(PENDING, "restored").await?;
    assert!(!is_deleting(&content.read().await?));

    let (snapshot, content) = ready_snapshot(w, "retained", json!({})).await?;
    proxy.stall_watches("volumesnapshotcontents").await?;
    proxy.judge_once(&["DELETE", &content.name], Verdict::HoldRequest);
    snapshot.delete().await?;
    proxy.until_holding(1).await?;
    content.patch(policy("Retain")).await?;
    proxy.release();
    snapshot.until_gone().await?;
    assert!(!is_deleting(&content.read().await?));
    Ok(())
}

async fn a_content_is_found_without_a_status_and_need_not_exist(w: &mut World) -> Result<()> {
    prepare(w).await?;
    // An earlier controller has bound an import, and stopped before it wrote the status.
    let finalizers = |names: &[&str]| json!({"metadata": {"finalizers": names}});
    let imported = w.imported_snapshot("imported", finalizers(&[SOURCE])).await?;
    let bound = json!({"spec": {"volumeSnapshotRef": {"uid": imported.uid().await?}}});
    let content = w.imported_content("imported", bound).await?;
    let bare = w.snapshot("bare", "data", finalizers(&[SOURCE, BOUND])).await?;
    let member = w.snapshot("member", "data", finalizers(&[IN_GROUP])).await?;
    for snapshot in [&imported, &bare, &member] {
        snapshot.delete().await?;
    }
    let (controller, proxy) = w.start_behind_proxy(SnapshotController, NO_RETRIES).await?;
    assert!(holds(&content.until("its deletion", is_deleting).await?, PROTECTED));
    release(&content).await?;
    for snapshot in [&imported, &bare, &member] {
        snapshot.until_gone().await?;
    }

    let (snapshot, content) = ready_snapshot(w, "raced", json!({})).await?;
    proxy.judge_once(&["DELETE", &content.name], Verdict::HoldRequest);
    snapshot.delete().await?;
    proxy.until_holding(1).await?;
    content.purge().await?;
    proxy.release();
    snapshot.until_gone().await?;
    assert!(!controller.log().lines().any(|line| line.starts_with('W')), "{}", controller.log());
    Ok(())
}

async fn a_deleted_content_whose_snapshot_is_gone_is_released_only_if_retained(w: &mut World) -> Result<()> {
    let (controller, _) = set_up(w, "").await?;
    let copy = json!({"spec": {"volumeSnapshotRef": {"uid": "from-another-cluster"}}});
    let content = w.imported_content("copy", copy).await?;
    content.until("its finalizer", |it| holds(it, PROTECTED)).await?;
    let (_, in_use) = ready_snapshot(w, "copy", json!({})).await?;
    in_use.patch(policy("Retain")).await?;
    in_use.delete().await?;
    content.delete().await?;
    content.event(PENDING, MARK).await?;
    controller.until_idle("snapshot-controller-content").await?;
    assert!(!is_marked(&content.read().await?) && !is_marked(&in_use.read().await?));
    content.patch(policy("Retain")).await?;
    release(&content).await
}
