//! The claims and volumes of which the snapshot controller has snapshots taken.

use crate::{prelude::*, snapshot_fixtures::*};

scenarios! {
    differs: [
        an_unusable_source_is_reported_and_its_binding_wakes_the_snapshot @ Alone,
        only_a_snapshot_that_has_begun_holds_its_claim @ Alone,
        a_snapshot_that_starts_during_a_release_still_holds_its_claim @ Alone,
        a_distributed_content_names_the_first_node_that_reaches_its_volume @ Alone,
    ],
}

const FAILED: &str = "SnapshotContentCreationFailed";

async fn an_unusable_source_is_reported_and_its_binding_wakes_the_snapshot(w: &mut World) -> Result<()> {
    let (_controller, claim) = set_up(w, "").await?;
    let snapshot = w.snapshot("early", "late", json!({})).await?;
    let failed = until_failed(&snapshot, FAILED, "late does not exist").await?;
    assert!(failed["status"]["readyToUse"] == false && failed["metadata"]["finalizers"] == json!([SOURCE]), "{failed}");
    let late = w.claim("late", json!({"spec": {"volumeName": w.own("late")}})).await?;
    until_failed(&snapshot, FAILED, "late is not bound").await?;
    assert!(!holds(&late.read().await?, HELD));
    // The binder looks at a pending claim every 15 s, and at once when the claim changes.
    w.volume("late", json!({"spec": {"storageClassName": w.own("class")}})).await?;
    late.patch(json!({"metadata": {"annotations": {"look": "again"}}})).await?;
    make_ready(w, &snapshot).await?;

    let in_tree = json!({"spec": {"rbd": {"monitors": ["ceph.test"], "image": "disk"}}});
    w.bound_claim("in-tree", in_tree).await?;
    until_failed(&w.snapshot("in-tree", "in-tree", json!({})).await?, FAILED, "not a CSI volume").await?;
    claim.patch(json!({"metadata": {"finalizers": ["example.test/other"]}})).await?;
    claim.delete().await?;
    until_failed(&w.snapshot("doomed", "data", json!({})).await?, FAILED, "is being deleted").await?;

    let (_, volume) = w.bound_claim("taken", json!({})).await?;
    w.plane.stop_controllers();
    volume.patch(json!({"spec": {"claimRef": {"uid": "another"}}})).await?;
    until_failed(&w.snapshot("taken", "taken", json!({})).await?, FAILED, "is not bound to the claim").await?;
    assert_eq!(w.api.list("VolumeSnapshotContent").await?.len(), 1);
    Ok(())
}

async fn only_a_snapshot_that_has_begun_holds_its_claim(w: &mut World) -> Result<()> {
    // An earlier controller has left its finalizer on a claim that has no snapshot.
    let (stranded, _) = w.bound_claim("stranded", json!({})).await?;
    stranded.patch(json!({"metadata": {"finalizers": [HELD]}})).await?;
    stranded.delete().await?;
    let (controller, claim) = set_up(w, "").await?;
    stranded.until_gone().await?;

    until_failed(&w.snapshot("stuck", "data", of_class(w, "absent")).await?, "GetSnapshotClassFailed", "absent")
        .await?;
    let (first, second) =
        (w.snapshot("first", "data", json!({})).await?, w.snapshot("second", "data", json!({})).await?);
    w.content_of(&second).await?;
    w.content_of(&first).await?;
    claim.delete().await?;
    make_ready(w, &first).await?;
    controller.until_idle("snapshot-controller-claim").await?;
    assert!(holds(&claim.read().await?, HELD));
    make_ready(w, &second).await?;
    claim.until_gone().await?;

    let (other, _) = w.bound_claim("other", json!({})).await?;
    let unready = many(3, async |number| w.snapshot(&format!("unready-{number}"), "other", json!({})).await).await?;
    many(3, async |number| w.content_of(&unready[number]).await).await?;
    other.delete().await?;
    many(3, async |number| unready[number].delete().await).await?;
    other.until_gone().await
}

async fn a_snapshot_that_starts_during_a_release_still_holds_its_claim(w: &mut World) -> Result<()> {
    let claim = prepare(w).await?;
    let (controller, proxy) = w.start_behind_proxy(SnapshotController, NO_RETRIES).await?;
    let first = w.snapshot("first", "data", json!({})).await?;
    w.content_of(&first).await?;
    proxy.judge_once(&["PUT", "/persistentvolumeclaims/data"], Verdict::HoldRequest);
    make_ready(w, &first).await?;
    proxy.until_holding(1).await?;

    let second = w.snapshot("second", "data", json!({})).await?;
    proxy.until_seen(&["GET", "/volumesnapshotclasses/"], 2).await?;
    // This one goes through more requests than the second would need to pass the claim.
    w.bound_claim("other", json!({})).await?;
    make_ready(w, &w.snapshot("other", "other", json!({})).await?).await?;
    proxy.release();
    w.content_of(&second).await?;
    controller.until_idle("snapshot-controller-claim").await?;
    assert!(holds(&claim.read().await?, HELD));
    Ok(())
}

async fn a_distributed_content_names_the_first_node_that_reaches_its_volume(w: &mut World) -> Result<()> {
    const LABEL: &str = "snapshot.storage.kubernetes.io/managed-by";
    w.grant(SnapshotController, "nodes", "get list watch").await?;
    let _controller = set_up(w, "--enable-distributed-snapshotting").await?;
    for (node, zone) in [("c", "east"), ("a", "west"), ("b", "east")] {
        w.node(node, "zone", zone).await?;
    }
    let label_in = async |zone: &str| {
        let term = json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]});
        w.bound_claim(zone, json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}})).await?;
        let content = w.content_of(&w.snapshot(zone, zone, json!({})).await?).await?;
        anyhow::Ok(content.read().await?["metadata"]["labels"][LABEL].take())
    };
    assert_eq!(label_in("east").await?, w.own("b"));
    assert_eq!(label_in("north").await?, Value::Null);
    w.api.object("VolumeSnapshot", "north").event("SnapshotNodeNotFound", LABEL).await?;
    let anywhere = w.content_of(&w.snapshot("anywhere", "data", json!({})).await?).await?;
    assert!(anywhere.read().await?["metadata"]["labels"].is_null());
    Ok(())
}
