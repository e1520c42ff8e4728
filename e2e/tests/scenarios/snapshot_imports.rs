//! An imported snapshot is somebody's backup. It is deleted only when that is meant, and not while it is being read.

use outrigger_proto::csi::{self, GetVolumeGroupSnapshotRequest as GetGroup, list_snapshots_response::Entry};

use crate::{
    contents::{
        self, DeleteSnapshot, ListSnapshots, READY, SNAPSHOTTER, VOLUME, importing, stored_snapshots, until_error,
    },
    prelude::*,
    snapshot_fixtures::*,
};

scenarios! {
    same: [an_import_that_only_showed_an_error_keeps_its_snapshot @ Alone],
    differs: [
        a_deleted_content_that_retains_does_not_wait_for_a_restore @ Alone,
        a_bound_import_that_never_worked_is_let_go_with_a_warning_and_no_call,
        a_look_up_that_is_answered_after_the_deletion_deletes_nothing,
        only_the_entry_with_the_id_counts,
        a_group_of_another_id_is_not_the_imported_one,
        the_old_mark_goes_when_a_retained_import_is_pointed_at_a_new_snapshot @ Alone,
        a_group_waits_for_a_restore_from_an_import_in_another_namespace @ Alone,
        a_snapshot_waits_for_a_restore_from_an_import_in_another_namespace @ Alone,
    ],
}

const LET_GO: &str = "SnapshotDeleteError";
const PENDING: &str = "SnapshotDeletePending";

fn of_handle(handle: &str) -> Value {
    json!({"spec": {"source": {"snapshotHandle": handle}}})
}

async fn an_import_that_only_showed_an_error_keeps_its_snapshot(w: &mut World) -> Result<()> {
    let (_controller, _) = set_up(w, QUICK_RETRIES).await?;
    contents::prepare_driver(w)?;
    for (name, can_list) in [("listed", true), ("trusted", false)] {
        if !can_list {
            w.driver.storage().controller.remove(&ControllerRpc::ListSnapshots);
        }
        let _snapshotter = w.start(SNAPSHOTTER, QUICK_RETRIES).await?;
        let handle = w.driver.storage().take_snapshot(name, VOLUME, "")?.snapshot_id;
        let content = w.imported_content(name, merged(of_handle(&handle), of_class(w, "absent"))).await?;
        let snapshot = w.imported_snapshot(name, json!({})).await?;
        until_error(&snapshot, "absent").await?;
        snapshot.delete_and_wait().await?;
        content.until_gone().await?;
    }

    // This time it is the VolumeSnapshot that names the class, and its content has its UID from the start.
    let snapshot = w.imported_snapshot("bound", of_class(w, "absent")).await?;
    let reference = json!({"spec": {"volumeSnapshotRef": {"uid": snapshot.uid().await?}}});
    let content = w.imported_content("bound", reference).await?;
    content.until("its finalizer", |it| holds(it, PROTECTED)).await?;
    until_error(&snapshot, "absent").await?;
    snapshot.delete_and_wait().await?;
    assert!(!is_deleting(&content.read().await?));
    assert_eq!((stored_snapshots(w).len(), w.driver.count::<DeleteSnapshot>()), (2, 0));
    Ok(())
}

async fn a_bound_import_that_never_worked_is_let_go_with_a_warning_and_no_call(w: &mut World) -> Result<()> {
    contents::prepare(w, json!({})).await?;
    w.driver.storage().take_snapshot("backup", VOLUME, "")?;
    let unseen = contents::content(w, "unseen", importing("cut-backup")).await?;
    contents::release(&unseen).await?;
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    unseen.until_gone().await?;
    assert_eq!(unseen.event(LET_GO, "cut-backup").await?["type"], "Warning");

    w.driver.play::<ListSnapshots>(vec![Act::fail(Code::Unavailable)]);
    let failed = contents::content(w, "failed", importing("cut-backup")).await?;
    until_error(&failed, "Unavailable").await?;
    contents::release_and_wait(&failed).await?;
    failed.event(LET_GO, "cut-backup").await?;
    assert_eq!((w.driver.count::<ListSnapshots>(), w.driver.count::<DeleteSnapshot>()), (1, 0));
    Ok(())
}

async fn a_look_up_that_is_answered_after_the_deletion_deletes_nothing(w: &mut World) -> Result<()> {
    contents::prepare(w, json!({})).await?;
    w.driver.storage().take_snapshot("backup", VOLUME, "")?;
    w.driver.script::<ListSnapshots>(|_| Act::Hold);
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let content = contents::content(w, "slow", importing("cut-backup")).await?;
    w.driver.call::<ListSnapshots>(1).await?;
    contents::release(&content).await?;
    w.driver.release();
    content.until_gone().await?;
    content.event(LET_GO, "cut-backup").await?;
    assert_eq!(stored_snapshots(w), ["cut-backup"]);
    Ok(())
}

async fn only_the_entry_with_the_id_counts(w: &mut World) -> Result<()> {
    fn entry(id: &str, size_bytes: i64) -> Entry {
        let snapshot = csi::Snapshot { snapshot_id: id.into(), size_bytes, ready_to_use: true, ..Default::default() };
        Entry { snapshot: Some(snapshot) }
    }
    contents::prepare(w, json!({})).await?;
    w.driver.script::<ListSnapshots>(|request| {
        if request.starting_token.is_empty() {
            Act::<ListSnapshots>::Alter(|reply| {
                reply.entries = vec![entry("first", 1), entry("second", 2)];
                reply.next_token = "more".into();
            })
        } else {
            Act::<ListSnapshots>::Alter(|reply| reply.entries = vec![entry("third", 3)])
        }
    });
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let absent = contents::content(w, "absent", importing("absent")).await?;
    assert_eq!(until_error(&absent, "does not show").await?["status"]["readyToUse"], false);
    for (id, size) in [("second", 2), ("third", 3)] {
        let content = contents::content(w, id, importing(id)).await?;
        assert_eq!(content.until_field(READY, true).await?["status"]["restoreSize"], size);
    }
    Ok(())
}

async fn a_group_of_another_id_is_not_the_imported_one(w: &mut World) -> Result<()> {
    contents::prepare(w, json!({})).await?;
    w.api.define_group_snapshots().await?;
    w.driver.storage().take_snapshot("member", VOLUME, "wanted")?;
    w.driver.script::<GetGroup>(|_| {
        Act::<GetGroup>::Alter(|reply| reply.group_snapshot.as_mut().unwrap().group_snapshot_id = "other".into())
    });
    let _snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    let handles = json!({"volumeGroupSnapshotHandle": "wanted", "volumeSnapshotHandles": ["cut-member"]});
    let spec = json!({
        "driver": w.driver_name(),
        "deletionPolicy": "Delete",
        "source": {"groupSnapshotHandles": handles},
        "volumeGroupSnapshotRef": {"namespace": w.name, "name": "db", "uid": "uid-db"},
    });
    let body = json!({"metadata": {"finalizers": [GROUP_PROTECTED]}, "spec": spec});
    let content = w.api.create("VolumeGroupSnapshotContent", &w.own("db"), body).await?;
    until_error(&content, "does not show").await?;
    content.patch(contents::annotated(GROUP_MARK, "yes")).await?;
    content.delete_and_wait().await?;
    content.event("GroupSnapshotDeleteError", "wanted").await?;
    assert_eq!(stored_snapshots(w), ["cut-member"]);
    Ok(())
}

async fn the_old_mark_goes_when_a_retained_import_is_pointed_at_a_new_snapshot(w: &mut World) -> Result<()> {
    let (_controller, _) = set_up(w, "").await?;
    contents::prepare_driver(w)?;
    let snapshotter = w.start(SNAPSHOTTER, NO_RETRIES).await?;
    w.driver.storage().take_snapshot("backup", VOLUME, "")?;
    let retained = merged(of_handle("cut-backup"), json!({"spec": {"deletionPolicy": "Retain"}}));
    let content = w.imported_content("backup", retained).await?;
    let first = w.imported_snapshot("backup", json!({})).await?;
    first.until_field(READY, true).await?;
    first.delete_and_wait().await?;
    assert!(is_marked(&content.read().await?));

    let second = w.imported_snapshot("backup", json!({})).await?;
    let spec = json!({"deletionPolicy": "Delete", "volumeSnapshotRef": {"uid": second.uid().await?}});
    content.patch(json!({"spec": spec})).await?;
    second.until_field(READY, true).await?;
    content.delete().await?;
    contents::until_reconciled(w, &snapshotter, json!({})).await?;
    assert!(!is_marked(&content.read().await?));
    assert_eq!(stored_snapshots(w), ["cut-backup"]);
    Ok(())
}

/// Imports the snapshot `handle` into the namespace `default`, and gives a claim there that waits to be filled from it.
async fn restore_elsewhere(w: &World, handle: &str) -> Result<Object> {
    let spec = json!({"deletionPolicy": "Retain", "volumeSnapshotRef": {"namespace": "default"}});
    let content = w.imported_content("copy", merged(of_handle(handle), json!({"spec": spec}))).await?;
    let elsewhere = w.api.within("default");
    let source = json!({"spec": {"source": {"volumeSnapshotContentName": content.name}}});
    elsewhere.create("VolumeSnapshot", "copy", source).await?.until_field(READY, true).await?;
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
        "dataSource": {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "copy"},
    });
    elsewhere.create("PersistentVolumeClaim", "restored", json!({"spec": spec})).await
}

async fn a_group_waits_for_a_restore_from_an_import_in_another_namespace(w: &mut World) -> Result<()> {
    let _programs = start_with_group_of_two(w, NO_RETRIES).await?;
    let group = w.group_snapshot("db", json!({})).await?;
    group.until_field(READY, true).await?;
    let restored = restore_elsewhere(w, &stored_snapshots(w)[0]).await?;
    group.delete().await?;
    group.event(PENDING, "default/restored").await?;
    assert!(!is_deleting(&w.content_of(&group).await?.read().await?));
    restored.delete().await?;
    group.until_gone().await?;
    assert_eq!(stored_snapshots(w).len(), 0);
    Ok(())
}

async fn a_snapshot_waits_for_a_restore_from_an_import_in_another_namespace(w: &mut World) -> Result<()> {
    let _programs = start_with_group_of_two(w, NO_RETRIES).await?;
    let snapshot = w.snapshot("snap", "a", json!({})).await?;
    snapshot.until_field(READY, true).await?;
    let restored = restore_elsewhere(w, &stored_snapshots(w)[0]).await?;
    snapshot.delete().await?;
    snapshot.event(PENDING, "default/restored").await?;
    assert!(!is_deleting(&w.content_of(&snapshot).await?.read().await?));
    restored.delete().await?;
    snapshot.until_gone().await?;
    assert_eq!(stored_snapshots(w).len(), 0);
    Ok(())
}

async fn a_deleted_content_that_retains_does_not_wait_for_a_restore(w: &mut World) -> Result<()> {
    let _programs = start_with_group_of_two(w, NO_RETRIES).await?;
    let snapshot = w.snapshot("snap", "a", json!({})).await?;
    snapshot.until_field(READY, true).await?;
    let content = w.content_of(&snapshot).await?;
    content.patch(json!({"spec": {"deletionPolicy": "Retain"}})).await?;
    content.delete().await?;
    restore(w, &snapshot).await?;
    snapshot.delete().await?;
    content.until_gone().await?;
    assert_eq!(stored_snapshots(w).len(), 1);
    Ok(())
}
