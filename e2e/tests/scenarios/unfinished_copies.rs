//! The source of a clone or a restore that fails is held for as long as the driver may need it, and no longer.

use outrigger_proto::csi::GetCapacityRequest;

use crate::{
    aliases::in_zone,
    journal::{ACTIVE, until_clear},
    prelude::*,
    sources::{CLONE_FINALIZER, SNAPSHOT_FINALIZER, from_claim, from_snapshot, snapshot},
    topology::start_on_node,
};

scenarios! {
    same: [the_source_of_a_clone_that_always_fails_is_freed_at_once],
    differs: [
        the_source_of_a_restore_that_always_fails_is_freed_at_once,
        a_held_claim_says_why,
        a_held_snapshot_says_why,
        another_drivers_provisioner_does_not_free_a_claim,
        another_drivers_provisioner_does_not_free_a_snapshot,
        another_nodes_provisioner_does_not_free_a_claim,
        another_nodes_provisioner_does_not_free_a_snapshot,
        not_found_for_a_vanished_claim_ends_in_a_warning,
        not_found_for_a_vanished_snapshot_ends_in_a_warning,
        asking_about_capacity_writes_no_finalizer,
    ],
}

/// Snapshots are not watched, so only a sweep finds that one is being deleted.
/// A source is freed after twenty tries, and with these pauses that takes longer than a scenario.
const SLOWING_RETRIES: &str = "--retry-interval-start=50ms --retry-interval-max=4s";
const SWEEPS: &str = "--snapshot-orphan-sweep-interval=200ms";

#[derive(Clone, Copy)]
enum Kind {
    Claim,
    Snapshot,
}

impl Kind {
    fn finalizer(self) -> &'static str {
        match self {
            Self::Claim => CLONE_FINALIZER,
            Self::Snapshot => SNAPSHOT_FINALIZER,
        }
    }

    /// Makes a source, which belongs to `node` if one is given. Gives it, and what makes a claim its copy.
    async fn source(self, w: &World, node: Option<&str>) -> Result<(Object, Value)> {
        if let Self::Claim = self {
            enable(w, &[ControllerRpc::CloneVolume]);
            let special = node.map_or(json!({}), |node| in_zone(&w.enable_topology(), node));
            return Ok((w.bound_claim("source", special).await?.0, from_claim("source")));
        }
        let [snapshot, content] = snapshot(w, &w.name).await?;
        let labels = json!({"snapshot.storage.kubernetes.io/managed-by": node.map(|node| w.own(node))});
        content.patch(json!({"metadata": {"labels": labels}})).await?;
        Ok((snapshot, from_snapshot()))
    }

    /// Waits until the provisioner of the driver in `w`, on `node` if one is given, has reconciled every source that has
    /// been deleted so far. It has one worker for them, and frees two markers of its own, one after the other.
    async fn until_reconciled(self, w: &World, node: Option<&str>) -> Result<()> {
        let held = json!({"metadata": {"finalizers": [self.finalizer()]}});
        for name in ["first-marker", "second-marker"] {
            let marker = if let Self::Claim = self {
                let special = node.map_or(json!({}), |node| in_zone(&w.enable_topology(), node));
                let (claim, _) = w.bound_claim(name, special).await?;
                claim.patch(held.clone()).await?;
                claim
            } else {
                let labels = json!({"snapshot.storage.kubernetes.io/managed-by": node.map(|node| w.own(node))});
                let content = json!({"metadata": {"labels": labels}, "spec": {"driver": w.driver_name()}});
                let content = w.api.create("VolumeSnapshotContent", &w.own(name), content).await?;
                let snapshot = w.api.create("VolumeSnapshot", name, held.clone()).await?;
                snapshot.patch_status(json!({"boundVolumeSnapshotContentName": content.name})).await?;
                snapshot
            };
            marker.delete_and_wait().await?;
        }
        Ok(())
    }
}

/// A copy whose calls time out although they make its volume, and its PV.
async fn timing_out(w: &World, special: Value) -> Result<(Object, Object)> {
    w.driver.script::<Create>(|_| Act::ServeThenFail(Code::DeadlineExceeded));
    let copy = w.claim("copy", special).await?;
    copy.event("ProvisioningFailed", "DeadlineExceeded").await?;
    Ok((copy.clone(), w.future_volume(&copy).await?))
}

/// Lets the driver answer, and waits until the deleted copy's volume is deleted and the source has gone.
async fn finish(w: &World, source: &Object, volume: &Object) -> Result<()> {
    w.driver.release();
    assert_eq!(w.driver.call::<Delete>(1).await?.volume_id, format!("id-{}", volume.name));
    source.until_gone().await
}

async fn is_freed_at_once(w: &World, kind: Kind) -> Result<()> {
    let (source, from_source) = kind.source(w, None).await?;
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::fail(Code::Internal));
    let copy = w.claim("copy", from_source).await?;
    copy.event("ProvisioningFailed", "Internal").await?;
    assert!(holds(&source.read().await?, kind.finalizer()));
    copy.delete_and_wait().await?;
    source.delete_and_wait().await?;
    until_clear(w).await
}

async fn the_source_of_a_clone_that_always_fails_is_freed_at_once(w: &mut World) -> Result<()> {
    is_freed_at_once(w, Kind::Claim).await
}

async fn the_source_of_a_restore_that_always_fails_is_freed_at_once(w: &mut World) -> Result<()> {
    is_freed_at_once(w, Kind::Snapshot).await
}

async fn says_why(w: &World, kind: Kind) -> Result<()> {
    let (source, from_source) = kind.source(w, None).await?;
    let _provisioner = w.start(Provisioner, &format!("{SLOWING_RETRIES} {SWEEPS}")).await?;
    w.class(json!({})).await?;
    let (copy, volume) = timing_out(w, from_source).await?;
    source.delete().await?;
    assert_eq!(source.event("SourceInUse", &format!("{}/copy", w.name)).await?["type"], "Warning");
    copy.delete().await?;
    source.event("SourceInUse", &volume.name).await?;
    finish(w, &source, &volume).await
}

async fn a_held_claim_says_why(w: &mut World) -> Result<()> {
    says_why(w, Kind::Claim).await
}

async fn a_held_snapshot_says_why(w: &mut World) -> Result<()> {
    says_why(w, Kind::Snapshot).await
}

async fn is_not_freed_by_another_driver(w: &World, kind: Kind) -> Result<()> {
    let (source, from_source) = kind.source(w, None).await?;
    let other = World::new(w.plane.clone(), &w.binaries).await?;
    enable(&other, &[ControllerRpc::CloneVolume, ControllerRpc::CreateDeleteSnapshot]);
    let _both = [w.start(Provisioner, SLOWING_RETRIES).await?, other.start(Provisioner, SWEEPS).await?];
    w.class(json!({})).await?;
    let (copy, volume) = timing_out(w, from_source).await?;
    copy.delete_and_wait().await?;
    source.delete().await?;
    kind.until_reconciled(&other, None).await?;
    assert!(holds(&source.read().await?, kind.finalizer()));
    finish(w, &source, &volume).await
}

async fn another_drivers_provisioner_does_not_free_a_claim(w: &mut World) -> Result<()> {
    is_not_freed_by_another_driver(w, Kind::Claim).await
}

async fn another_drivers_provisioner_does_not_free_a_snapshot(w: &mut World) -> Result<()> {
    is_not_freed_by_another_driver(w, Kind::Snapshot).await
}

/// Starts a provisioner on a node that is its own zone. The next one's driver may answer differently only once this one
/// has asked, which its journal's gauge shows.
async fn start_in_zone(w: &World, node: &str, flags: &str) -> Result<Sidecar> {
    let key = w.enable_topology();
    w.driver.storage().node_topology = [(key, node.into())].into();
    let provisioner = start_on_node(w, node, flags).await?;
    provisioner.until_metric(ACTIVE, &[], 1).await?;
    Ok(provisioner)
}

async fn is_not_freed_by_another_node(w: &World, kind: Kind) -> Result<()> {
    let (source, from_source) = kind.source(w, Some("a")).await?;
    let _both = [start_in_zone(w, "a", SLOWING_RETRIES).await?, start_in_zone(w, "b", SWEEPS).await?];
    w.class(json!({"volumeBindingMode": "WaitForFirstConsumer"})).await?;
    let (copy, volume) = timing_out(w, merged(from_source, on_node(w, "a"))).await?;
    copy.delete_and_wait().await?;
    source.delete().await?;
    kind.until_reconciled(w, Some("b")).await?;
    assert!(holds(&source.read().await?, kind.finalizer()));
    finish(w, &source, &volume).await
}

async fn another_nodes_provisioner_does_not_free_a_claim(w: &mut World) -> Result<()> {
    is_not_freed_by_another_node(w, Kind::Claim).await
}

async fn another_nodes_provisioner_does_not_free_a_snapshot(w: &mut World) -> Result<()> {
    is_not_freed_by_another_node(w, Kind::Snapshot).await
}

/// The driver looks for the source before it looks for the volume that it has made already.
async fn not_found_ends_in_a_warning(w: &World, kind: Kind) -> Result<()> {
    let (source, from_source) = kind.source(w, None).await?;
    let _provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let (copy, volume) = timing_out(w, from_source).await?;
    copy.delete_and_wait().await?;
    source.purge().await?;
    w.driver.script::<Create>(|_| Act::fail(Code::NotFound));
    let warning = volume.event("UnfinishedVolume", "delete it by hand").await?;
    assert!(text(&warning["message"]).contains(&volume.name));
    until_clear(w).await?;
    assert_eq!(w.driver.count::<Delete>(), 0);
    Ok(())
}

async fn not_found_for_a_vanished_claim_ends_in_a_warning(w: &mut World) -> Result<()> {
    not_found_ends_in_a_warning(w, Kind::Claim).await
}

async fn not_found_for_a_vanished_snapshot_ends_in_a_warning(w: &mut World) -> Result<()> {
    not_found_ends_in_a_warning(w, Kind::Snapshot).await
}

async fn asking_about_capacity_writes_no_finalizer(w: &mut World) -> Result<()> {
    let sources = [Kind::Claim.source(w, Some("a")).await?, Kind::Snapshot.source(w, Some("a")).await?];
    w.driver.storage().free_bytes = 0;
    let provisioner = start_in_zone(w, "a", "--node-deployment-base-delay=1ms").await?;
    w.class(json!({})).await?;
    for (number, (_, from_source)) in sources.iter().enumerate() {
        let questions = w.driver.count::<GetCapacityRequest>();
        w.claim(&format!("copy{number}"), from_source.clone()).await?;
        w.driver.call::<GetCapacityRequest>(questions + 1).await?;
        provisioner.until_idle("claims").await?;
    }
    for (source, _) in sources {
        let stored = source.read().await?;
        assert!(!holds(&stored, CLONE_FINALIZER) && !holds(&stored, SNAPSHOT_FINALIZER), "{}", source.name);
    }
    assert_eq!(requests(w, "update", "persistentvolumeclaims") + requests(w, "update", "volumesnapshots"), 0);
    Ok(())
}
