//! Whole lives of snapshots, with the snapshot controller, csi-snapshotter and the driver together.

use std::fs;

use outrigger_e2e::roles::Role::{SnapshotController, Snapshotter};
use outrigger_proto::csi::{CreateSnapshotRequest, DeleteSnapshotRequest};

use crate::{election::BRISK, prelude::*, snapshot_fixtures::*};

scenarios! {
    same: [
        a_file_is_restored_from_a_snapshot_and_the_storage_ends_empty @ Alone,
        a_group_is_taken_and_deleted_as_one @ Alone,
    ],
    differs: [
        one_life_takes_at_most_25_requests_and_2_calls @ Alone,
        a_snapshot_lives_under_roles_that_may_only_update_a_status @ Alone,
        each_pair_of_ours_and_upstreams_takes_over_from_the_last @ Alone @ WithUpstream,
    ],
}

async fn start_both(w: &World, flags: &str) -> Result<[Sidecar; 2]> {
    enable(w, &[ControllerRpc::CreateDeleteSnapshot]);
    Ok([set_up(w, flags).await?.0, w.start(Snapshotter, flags).await?])
}

async fn a_file_is_restored_from_a_snapshot_and_the_storage_ends_empty(w: &mut World) -> Result<()> {
    let _programs = (start_both(w, QUICK_RETRIES).await?, w.start(Provisioner, QUICK_RETRIES).await?);
    w.class(json!({})).await?;
    let file_of = |volume: &Object| w.driver.storage().folder_of(&format!("id-{}", volume.name)).join("file");
    let source = w.claim("source", json!({})).await?;
    let file = file_of(&w.bound(&source).await?);
    fs::write(&file, "before")?;
    let snapshot = w.snapshot("snap", "source", json!({})).await?;
    snapshot.until_field("/status/readyToUse", true).await?;
    fs::write(&file, "after")?;
    source.delete_and_wait().await?;

    let restored = restore(w, &snapshot).await?;
    assert_eq!(fs::read_to_string(file_of(&w.bound(&restored).await?))?, "before");
    snapshot.delete_and_wait().await?;
    restored.delete().await?;
    wait::until("only the volume of the set-up to remain", || w.driver.storage().folders() == 1).await
}

async fn a_snapshot_lives_under_roles_that_may_only_update_a_status(w: &mut World) -> Result<()> {
    for role in [Snapshotter, SnapshotController] {
        w.restrict(role, |resource, verb| resource.ends_with("/status") && verb == "patch").await?;
    }
    let _programs = start_both(w, NO_RETRIES).await?;
    w.bound_claim("source", json!({})).await?;
    let snapshot = w.snapshot("snap", "source", json!({})).await?;
    snapshot.until_field("/status/readyToUse", true).await?;
    snapshot.delete_and_wait().await?;
    wait::until("the snapshot to be deleted", || w.driver.storage().snapshots.is_empty()).await
}

/// Each pair takes a snapshot, and deletes the one that the pair before it took.
async fn each_pair_of_ours_and_upstreams_takes_over_from_the_last(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::CreateDeleteSnapshot]);
    prepare(w).await?;
    let start = async |role, host: &str| {
        let binaries = if host == "go" { w.binaries.upstreams().unwrap() } else { w.binaries.clone() };
        let flags = format!("--leader-election {BRISK} {QUICK_RETRIES}");
        w.launch(role).await?.instead(&binaries).on_host(host).flags(&flags).start().await
    };
    let roles = [SnapshotController, Snapshotter];
    let snapshotters_lease = format!("external-snapshotter-leader-{}", w.driver_name().replace('.', "-"));
    let leases = ["snapshot-controller-leader", &snapshotters_lease].map(|name| w.api.object("Lease", name));
    let mut leaders = [start(roles[0], "go").await?, start(roles[1], "go").await?];
    let mut previous = w.snapshot("first", "data", json!({})).await?;
    previous.until_field("/status/readyToUse", true).await?;

    for (turn, (index, host)) in [(0, "rust"), (1, "rust"), (0, "go"), (1, "go")].into_iter().enumerate() {
        let standby = start(roles[index], host).await?;
        assert_ne!(leases[index].read().await?["spec"]["holderIdentity"], host);
        std::mem::replace(&mut leaders[index], standby).terminate().await?;
        leases[index].until_field("/spec/holderIdentity", host).await?;
        let snapshot = w.snapshot(&format!("turn-{turn}"), "data", json!({})).await?;
        snapshot.until_field("/status/readyToUse", true).await?;
        std::mem::replace(&mut previous, snapshot).delete_and_wait().await?;
        wait::until("only the newest snapshot to remain", || w.driver.storage().snapshots.len() == 1).await?;
    }
    Ok(())
}

async fn a_group_is_taken_and_deleted_as_one(w: &mut World) -> Result<()> {
    w.api.define_group_snapshots().await?;
    w.group_class(json!({})).await?;
    let _programs = start_both(w, &format!("{GROUPS} {QUICK_RETRIES}")).await?;
    for name in ["a", "b"] {
        w.bound_claim(name, json!({})).await?.0.patch(json!({"metadata": {"labels": {"group": "db"}}})).await?;
    }
    let group = w.group_snapshot("db", json!({})).await?;
    group.until_field("/status/readyToUse", true).await?;
    let are_ready = |all: &[Value]| all.len() == 2 && all.iter().all(|it| it["status"]["readyToUse"] == true);
    w.api.until_listed("VolumeSnapshot", "two ready members", are_ready).await?;
    assert_eq!(w.driver.storage().snapshots.len(), 2);

    group.delete_and_wait().await?;
    for kind in ["VolumeSnapshot", "VolumeSnapshotContent", "VolumeGroupSnapshotContent"] {
        w.api.until_listed(kind, "all to go", <[Value]>::is_empty).await?;
    }
    assert!(w.driver.storage().snapshots.is_empty());
    assert_eq!((w.driver.count::<CreateSnapshotRequest>(), w.driver.count::<DeleteSnapshotRequest>()), (0, 0));
    Ok(())
}

async fn one_life_takes_at_most_25_requests_and_2_calls(w: &mut World) -> Result<()> {
    const LIVES: usize = 5;
    // With groups on, the requests that look for their CRDs would be counted too.
    let _programs = start_both(w, &format!("{NO_RETRIES} --feature-gates=CSIVolumeGroupSnapshot=false")).await?;
    let live = async |name: &str| {
        let snapshot = w.snapshot(name, "data", json!({})).await?;
        snapshot.event("SnapshotReady", name).await?;
        until_held(&w.api.object("PersistentVolumeClaim", "data"), false).await?;
        snapshot.delete_and_wait().await?;
        anyhow::Ok(w.plane.audit(&w.name)?.iter().filter(|request| request["verb"] != "watch").count())
    };
    let before = live("first").await?;
    let mut requests = 0;
    for number in 0..LIVES {
        requests = live(&format!("snap-{number}")).await? - before;
    }
    println!("{requests} requests in {LIVES} lives");
    assert!(requests <= 25 * LIVES, "{requests} requests in {LIVES} lives");
    assert_eq!([w.driver.count::<CreateSnapshotRequest>(), w.driver.count::<DeleteSnapshotRequest>()], [LIVES + 1; 2]);
    Ok(())
}
