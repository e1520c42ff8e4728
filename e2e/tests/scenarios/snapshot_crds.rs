//! Groups are served while their CRDs and rules are there, and single snapshots never depend on them.

use outrigger_e2e::{roles::Role::Snapshotter, snapshots::GROUP_KINDS};

use crate::{
    contents::{READY, stored_snapshots},
    fixtures::warnings,
    prelude::*,
    snapshot_fixtures::*,
};

scenarios! {
    differs: [
        groups_are_on_by_default_and_begin_when_their_crds_come @ Alone,
        groups_begin_when_their_rules_come @ Alone,
        single_snapshots_outlive_the_group_crds @ Alone,
        single_snapshots_are_served_beside_the_group_crds_of_8_2 @ Alone,
        single_snapshots_are_served_while_the_groups_webhook_is_down @ Alone,
    ],
}

const OFF: &str = "Group snapshots are off";

fn group_crd(w: &World, kind: &str) -> Object {
    let plural = outrigger_e2e::api::describe(kind).2;
    w.api.object("CustomResourceDefinition", &format!("{plural}.groupsnapshot.storage.k8s.io"))
}

async fn take_and_delete_a_snapshot(w: &World) -> Result<()> {
    let before = stored_snapshots(w);
    let snapshot = w.snapshot("single", "data", json!({})).await?;
    snapshot.until_field(READY, true).await?;
    snapshot.delete_and_wait().await?;
    assert_eq!(stored_snapshots(w), before);
    Ok(())
}

/// A ready import whose status names a group, as a member's does after the group's CRDs have gone.
async fn former_member(w: &World, name: &str) -> Result<Object> {
    w.imported_content(name, json!({"spec": {"deletionPolicy": "Retain"}})).await?;
    let snapshot = w.imported_snapshot(name, json!({})).await?;
    snapshot.until_field(READY, true).await?;
    snapshot.patch_status(json!({"volumeGroupSnapshotName": "earlier"})).await?;
    Ok(snapshot)
}

async fn until_off_in_one_line(programs: &[Sidecar; 2], cause: &str) -> Result<()> {
    for program in programs {
        program.until_logged(cause).await?;
        assert_eq!((program.log().matches(OFF).count(), warnings(program)), (1, Vec::new()));
    }
    Ok(())
}

async fn groups_are_on_by_default_and_begin_when_their_crds_come(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::CreateDeleteSnapshot]);
    let claim = prepare(w).await?;
    let programs = start_pair(w, NO_RETRIES).await?;
    take_and_delete_a_snapshot(w).await?;
    until_off_in_one_line(&programs, "not installed").await?;

    w.api.define_group_snapshots().await?;
    w.group_class(json!({})).await?;
    claim.patch(json!({"metadata": {"labels": {"group": "db"}}})).await?;
    w.group_snapshot("db", json!({})).await?.until_field(READY, true).await?;
    until_off_in_one_line(&programs, "Group snapshots are on").await
}

async fn groups_begin_when_their_rules_come(w: &mut World) -> Result<()> {
    for role in [SnapshotController, Snapshotter] {
        w.restrict(role, |resource, _| resource.starts_with("volumegroup")).await?;
    }
    let programs = start_with_group_of_two(w, NO_RETRIES).await?;
    let group = w.group_snapshot("db", json!({})).await?;
    take_and_delete_a_snapshot(w).await?;
    until_off_in_one_line(&programs, "may not list").await?;

    let resources = ["s", "s/status", "contents", "contents/status", "classes"]
        .map(|ending| format!("volumegroupsnapshot{ending}.groupsnapshot.storage.k8s.io"));
    for role in [SnapshotController, Snapshotter] {
        w.grant(role, &resources.join(" "), "get list watch create patch delete").await?;
    }
    group.until_field(READY, true).await.map(drop)
}

async fn single_snapshots_outlive_the_group_crds(w: &mut World) -> Result<()> {
    let programs = start_with_group_of_two(w, &format!("{GROUPS} {NO_RETRIES}")).await?;
    let group = w.group_snapshot("db", json!({})).await?;
    group.until_field(READY, true).await?;
    group.delete_and_wait().await?;
    let members = [former_member(w, "first").await?, former_member(w, "second").await?];
    for kind in GROUP_KINDS {
        group_crd(w, kind).delete_and_wait().await?;
    }
    members[0].delete_and_wait().await?;
    take_and_delete_a_snapshot(w).await?;

    drop(programs);
    let _programs = start_pair(w, &format!("{GROUPS} {NO_RETRIES}")).await?;
    members[1].delete_and_wait().await?;
    take_and_delete_a_snapshot(w).await
}

async fn single_snapshots_are_served_beside_the_group_crds_of_8_2(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::CreateDeleteSnapshot]);
    prepare(w).await?;
    w.api.define_group_snapshots_at("v1beta1").await?;
    let programs = start_pair(w, &format!("{GROUPS} {NO_RETRIES}")).await?;
    take_and_delete_a_snapshot(w).await?;
    former_member(w, "member").await?.delete_and_wait().await?;
    for program in &programs {
        let warnings = warnings(program);
        assert!(warnings.len() == 1 && warnings[0].contains("release 8.4"), "{warnings:?}");
    }
    Ok(())
}

async fn single_snapshots_are_served_while_the_groups_webhook_is_down(w: &mut World) -> Result<()> {
    let programs = start_with_group_of_two(w, NO_RETRIES).await?;
    let group = w.group_snapshot("db", json!({})).await?;
    group.until_field(READY, true).await?;
    let member = two_members(w, "two ready members", is_ready).await?.remove(0);
    let former_member = former_member(w, "former").await?;
    drop(programs);

    // This is the API server's answer while it cannot reach the conversion webhook.
    let flags = format!("{GROUPS} {NO_RETRIES}");
    let mut programs = Vec::new();
    for role in [SnapshotController, Snapshotter] {
        let proxy = w.proxy(role).await?;
        proxy.judge(|request| {
            if request.contains("/volumegroupsnapshotcontents") { Verdict::Refuse(500) } else { Verdict::Pass }
        });
        programs.push((w.start_through(&proxy, role, &flags).await?, proxy));
    }
    take_and_delete_a_snapshot(w).await?;
    former_member.delete_and_wait().await?;
    member.delete().await?;
    member.event("SnapshotDeletePending", "VolumeGroupSnapshot").await?;

    for (_, proxy) in &programs {
        proxy.judge(|_| Verdict::Pass);
    }
    group.delete_and_wait().await?;
    member.until_gone().await?;
    assert_eq!(stored_snapshots(w).len(), 0);
    Ok(())
}
