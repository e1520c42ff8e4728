//! Groups finish where upstream's do, and their members follow them.

use outrigger_proto::csi::{
    CreateVolumeGroupSnapshotRequest as CreateGroup, DeleteVolumeGroupSnapshotRequest as DeleteGroup,
    GetVolumeGroupSnapshotRequest as GetGroup,
};

use crate::{
    contents::{READY, stored_snapshots, until_error},
    fixtures::warnings,
    prelude::*,
    snapshot_fixtures::*,
};

scenarios! {
    same: [
        a_group_is_taken_while_one_of_its_claims_is_being_deleted @ Alone,
        the_claims_of_a_refused_group_can_be_deleted_without_its_controller @ Alone,
    ],
    differs: [
        members_take_the_readiness_and_the_time_of_their_group @ Alone,
        members_that_are_freed_during_the_upload_follow_the_retained_content @ Alone,
        members_that_outlive_the_groups_content_say_why_they_wait_and_become_ready @ Alone,
        a_member_that_is_forced_away_is_bound_again @ Alone,
        a_group_without_a_list_of_members_is_deleted @ Alone,
        a_group_that_is_deleted_as_usual_causes_no_warning @ Alone,
    ],
}

fn is_cut(snapshot: &Value) -> bool {
    snapshot["status"]["creationTime"].is_string()
}

async fn a_group_is_taken_while_one_of_its_claims_is_being_deleted(w: &mut World) -> Result<()> {
    let [claim, _] = prepare_group_of_two(w).await?;
    claim.patch(json!({"metadata": {"finalizers": ["example.test/in-use"]}})).await?;
    claim.delete().await?;
    let _programs = start_pair(w, &format!("{GROUPS} {QUICK_RETRIES}")).await?;
    w.group_snapshot("db", json!({})).await?.until_field(READY, true).await?;
    assert_eq!(stored_snapshots(w).len(), 2);
    Ok(())
}

async fn the_claims_of_a_refused_group_can_be_deleted_without_its_controller(w: &mut World) -> Result<()> {
    let claims = prepare_group_of_two(w).await?;
    w.driver.script::<CreateGroup>(|_| Act::fail(Code::InvalidArgument));
    let programs = start_pair(w, &format!("{GROUPS} {QUICK_RETRIES}")).await?;
    until_error(&w.group_snapshot("db", json!({})).await?, "InvalidArgument").await?;
    drop(programs);
    for claim in claims {
        assert!(!holds(&claim.read().await?, HELD));
        claim.delete_and_wait().await?;
    }
    Ok(())
}

async fn members_take_the_readiness_and_the_time_of_their_group(w: &mut World) -> Result<()> {
    w.driver.script::<CreateGroup>(|_| {
        Act::<CreateGroup>::Alter(|reply| {
            for snapshot in &mut reply.group_snapshot.as_mut().unwrap().snapshots {
                snapshot.ready_to_use = false;
                snapshot.creation_time = None;
            }
        })
    });
    let _programs = start_with_group_of_two(w, NO_RETRIES).await?;
    let group = w.group_snapshot("db", json!({})).await?.until_field(READY, true).await?;
    for member in two_members(w, "two ready members", is_ready).await? {
        assert_eq!(member.read().await?["status"]["creationTime"], group["status"]["creationTime"]);
    }
    Ok(())
}

/// Does what backup tools do once a group is cut: frees its members, and deletes it under `Retain`. Gives its content.
async fn free_members_of_an_uploading_group(w: &World) -> Result<Object> {
    w.driver.storage().is_uploading = true;
    let group = w.group_snapshot("db", json!({})).await?;
    for member in two_members(w, "two members that are cut", is_cut).await? {
        member.patch(json!({"metadata": {"ownerReferences": null}})).await?;
    }
    let content = w.content_of(&group).await?;
    content.patch(json!({"spec": {"deletionPolicy": "Retain"}})).await?;
    group.delete_and_wait().await?;
    assert_eq!(group.events("GroupSnapshotContentCreationFailed").await?.len(), 0);
    Ok(content)
}

async fn members_that_are_freed_during_the_upload_follow_the_retained_content(w: &mut World) -> Result<()> {
    let [claim, _] = prepare_group_of_two(w).await?;
    let _programs = start_pair(w, QUICK_RETRIES).await?;
    free_members_of_an_uploading_group(w).await?;
    // An earlier release held a group's claims.
    claim.patch(json!({"metadata": {"finalizers": [HELD]}})).await?;
    claim.delete_and_wait().await?;
    w.driver.storage().is_uploading = false;
    two_members(w, "two ready members", is_ready).await?;
    assert_eq!(w.driver.count::<GetGroup>(), 0);
    Ok(())
}

async fn members_that_outlive_the_groups_content_say_why_they_wait_and_become_ready(w: &mut World) -> Result<()> {
    w.driver.script::<GetGroup>(|_| Act::Fail(Code::Internal, "the array is busy".into()));
    let _programs = start_with_group_of_two(w, QUICK_RETRIES).await?;
    free_members_of_an_uploading_group(w).await?.delete_and_wait().await?;
    two_members(w, "the cause", |it| text(&it["status"]["error"]["message"]).contains("the array is busy")).await?;
    w.driver.release();
    two_members(w, "the cause to go", |it| it["status"]["error"].is_null() && !is_ready(it)).await?;
    w.driver.storage().is_uploading = false;
    two_members(w, "two ready members", is_ready).await?;
    assert_eq!(w.driver.call::<GetGroup>(1).await?.snapshot_ids, stored_snapshots(w));
    Ok(())
}

async fn a_member_that_is_forced_away_is_bound_again(w: &mut World) -> Result<()> {
    w.driver.storage().is_uploading = true;
    let _programs = start_with_group_of_two(w, QUICK_RETRIES).await?;
    let group = w.group_snapshot("db", json!({})).await?;
    let member = two_members(w, "two members that are cut", is_cut).await?.remove(0);
    let content = w.content_of(&member).await?;
    // Once during the upload, and once after it.
    for _ in 0..2 {
        let lost = member.uid().await?;
        member.delete().await?;
        content.until("the mark", is_marked).await?;
        member.patch(json!({"metadata": {"finalizers": null}})).await?;
        member.until("its return", |it| it["metadata"]["uid"] != lost && is_cut(it)).await?;
        let bound = content.read().await?;
        assert!(!is_marked(&bound) && bound["spec"]["volumeSnapshotRef"]["uid"] == member.uid().await?, "{bound}");
        w.driver.storage().is_uploading = false;
        group.until_field(READY, true).await?;
        two_members(w, "two ready members", is_ready).await?;
    }
    group.delete_and_wait().await?;
    w.api.until_listed("VolumeSnapshotContent", "all to go", <[Value]>::is_empty).await?;
    assert_eq!(stored_snapshots(w).len(), 0);
    Ok(())
}

async fn a_group_without_a_list_of_members_is_deleted(w: &mut World) -> Result<()> {
    let _programs = start_with_group_of_two(w, NO_RETRIES).await?;
    // The second group has lost a member's content too, so the driver is asked.
    for (number, loses_a_member) in [(1, false), (2, true)] {
        let group = w.group_snapshot("db", json!({})).await?;
        group.until_field(READY, true).await?;
        let members = two_members(w, "two ready members", is_ready).await?;
        let handles = stored_snapshots(w);
        // Today's CRDs drop the field in which release 8.2 kept the list.
        w.content_of(&group).await?.patch_status(json!({"volumeSnapshotInfoList": null})).await?;
        if loses_a_member {
            w.content_of(&members[0]).await?.purge().await?;
        }
        group.delete_and_wait().await?;
        assert_eq!(w.driver.call::<DeleteGroup>(number).await?.snapshot_ids, handles);
        assert_eq!(w.driver.count::<GetGroup>(), usize::from(loses_a_member));
        w.api.until_listed("VolumeSnapshot", "the members to go", <[Value]>::is_empty).await?;
        w.api.until_listed("VolumeSnapshotContent", "their contents to go", <[Value]>::is_empty).await?;
    }
    assert_eq!(stored_snapshots(w).len(), 0);
    Ok(())
}

async fn a_group_that_is_deleted_as_usual_causes_no_warning(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ListSnapshots]);
    let programs = start_with_group_of_two(w, QUICK_RETRIES).await?;
    let group = w.group_snapshot("db", json!({})).await?;
    group.until_field(READY, true).await?;
    two_members(w, "two ready members", is_ready).await?;
    group.delete_and_wait().await?;
    w.api.until_listed("VolumeSnapshotContent", "all to go", <[Value]>::is_empty).await?;
    assert_eq!(programs.iter().flat_map(warnings).collect::<Vec<_>>(), [""; 0]);
    Ok(())
}
