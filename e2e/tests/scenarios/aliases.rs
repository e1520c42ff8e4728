//! Several PVs name one volume. It is deleted only when none of them holds it any longer.

use crate::{fixtures::deletable, prelude::*, topology::start_on_node};

scenarios! {
    same: [
        two_released_pvs_of_one_volume_do_not_hold_each_other,
        another_drivers_pv_with_the_same_handle_holds_nothing,
        another_nodes_pv_with_the_same_handle_holds_nothing,
    ],
    differs: [
        a_bound_pv_holds_its_volume_until_it_is_gone,
        a_bound_pv_holds_its_volume_until_it_is_to_be_deleted_too,
        a_third_pv_holds_the_volume_after_the_second_has_gone,
        an_attachment_through_the_other_pv_holds_the_volume,
        a_stalled_watch_cannot_hide_the_other_pv,
        a_pv_on_the_same_node_holds_the_volume,
    ],
}

fn shared() -> Value {
    json!({"spec": {"csi": {"volumeHandle": "id-shared"}}})
}

/// A PV of the shared volume that has the policy `Delete`, and whose claim is gone.
async fn released(w: &World, name: &str, special: Value) -> Result<Object> {
    let claim = json!({"spec": {"claimRef": {"namespace": w.name, "name": "gone", "uid": "gone"}}});
    w.volume(name, [deletable(w), shared(), claim, special].into_iter().reduce(merged).unwrap()).await
}

async fn until_held(w: &World, volume: &Object, holder: &str) -> Result<()> {
    assert_eq!(volume.event("VolumeFailedDelete", holder).await?["type"], "Warning");
    assert_eq!(w.driver.count::<Delete>(), 0);
    Ok(())
}

async fn until_deleted(w: &World, volumes: &[&Object]) -> Result<()> {
    for volume in volumes {
        volume.until_gone().await?;
    }
    assert_eq!(w.driver.storage().folders(), 0);
    Ok(())
}

/// Makes the driver that of the node `here`, and gives what makes a PV one of that node and one of another.
fn two_nodes(w: &World) -> [Value; 2] {
    let key = w.enable_topology();
    w.driver.storage().node_topology = [(key.clone(), "here".into())].into();
    ["here", "there"].map(|node| in_zone(&key, node))
}

/// What gives a PV a node affinity.
pub fn in_zone(key: &str, zone: &str) -> Value {
    let term = json!({"matchExpressions": [{"key": key, "operator": "In", "values": [zone]}]});
    json!({"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}})
}

async fn a_bound_pv_holds_its_volume_until_it_is_gone(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let (claim, holder) = w.bound_claim("data", shared()).await?;
    let second = released(w, "second", json!({})).await?;
    until_held(w, &second, &holder.name).await?;

    claim.delete().await?;
    holder.until_field("/status/phase", "Released").await?;
    w.until_volumes_reconciled(&provisioner).await?;
    assert_eq!(w.driver.count::<Delete>(), 0);
    holder.delete().await?;
    until_deleted(w, &[&second]).await
}

async fn a_bound_pv_holds_its_volume_until_it_is_to_be_deleted_too(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let (claim, holder) = w.bound_claim("data", merged(deletable(w), shared())).await?;
    let second = released(w, "second", json!({})).await?;
    until_held(w, &second, &holder.name).await?;
    claim.delete().await?;
    until_deleted(w, &[&holder, &second]).await
}

async fn a_third_pv_holds_the_volume_after_the_second_has_gone(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let second = w.volume("second", shared()).await?;
    let first = released(w, "first", json!({})).await?;
    until_held(w, &first, &second.name).await?;
    let third = w.volume("third", shared()).await?;
    second.delete_and_wait().await?;
    until_held(w, &first, &third.name).await?;
    third.delete().await?;
    until_deleted(w, &[&first]).await
}

async fn two_released_pvs_of_one_volume_do_not_hold_each_other(w: &mut World) -> Result<()> {
    let [first, second] = [released(w, "first", json!({})).await?, released(w, "second", json!({})).await?];
    for volume in [&first, &second] {
        volume.until_field("/status/phase", "Released").await?;
    }
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    until_deleted(w, &[&first, &second]).await
}

async fn an_attachment_through_the_other_pv_holds_the_volume(w: &mut World) -> Result<()> {
    let [first, second] = [released(w, "first", json!({})).await?, released(w, "second", json!({})).await?];
    let attachment = w.attachment("second", &second, "node").await?;
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    for volume in [&first, &second] {
        until_held(w, volume, &format!("attached to node {}", w.own("node"))).await?;
    }
    attachment.delete().await?;
    until_deleted(w, &[&first, &second]).await
}

async fn a_stalled_watch_cannot_hide_the_other_pv(w: &mut World) -> Result<()> {
    let first = released(w, "first", json!({})).await?;
    let attachment = w.attachment("first", &first, "node").await?;
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    until_held(w, &first, "attached").await?;
    proxy.stall_watches("persistentvolumes").await?;
    let second = w.volume("second", shared()).await?;
    attachment.delete().await?;
    until_held(w, &first, &second.name).await
}

async fn another_drivers_pv_with_the_same_handle_holds_nothing(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.volume("theirs", merged(shared(), json!({"spec": {"csi": {"driver": "other.outrigger.test"}}}))).await?;
    until_deleted(w, &[&released(w, "ours", json!({})).await?]).await
}

async fn another_nodes_pv_with_the_same_handle_holds_nothing(w: &mut World) -> Result<()> {
    let [here, there] = two_nodes(w);
    let _provisioner = start_on_node(w, "here", NO_RETRIES).await?;
    w.bound_claim("data", merged(shared(), there)).await?;
    until_deleted(w, &[&released(w, "ours", here).await?]).await
}

async fn a_pv_on_the_same_node_holds_the_volume(w: &mut World) -> Result<()> {
    let [here, _] = two_nodes(w);
    let _provisioner = start_on_node(w, "here", NO_RETRIES).await?;
    let (_, holder) = w.bound_claim("data", merged(shared(), here.clone())).await?;
    until_held(w, &released(w, "second", here).await?, &holder.name).await
}
