//! What a controller reads at its start, and what it does before it has read it all.

use outrigger_e2e::{proxy::Proxy, roles::Role};

use crate::{
    detaching::{published_on, register},
    fixtures::*,
    prelude::*,
};

scenarios! {
    differs: [
        a_volume_is_attached_and_grown_before_the_first_lists_end,
        all_but_a_plain_attach_waits_for_the_first_lists,
        built_in_kinds_are_read_as_protobuf,
    ],
}

/// A proxy behind which the lists of `resources` have a second page, which never comes.
async fn unfinished_lists(w: &World, role: Role, resources: &'static [&str]) -> Result<Proxy> {
    let proxy = w.proxy(role).await?;
    proxy.judge(move |line| {
        if line.contains("continue=") {
            return Verdict::Swallow;
        }
        if !resources.iter().any(|resource| is_list(line, resource)) {
            return Verdict::Pass;
        }
        Verdict::rewrite(|list| list["metadata"]["continue"] = json!("more"))
    });
    Ok(proxy)
}

async fn a_volume_is_attached_and_grown_before_the_first_lists_end(w: &mut World) -> Result<()> {
    const LARGE: &[&str] = &["persistentvolumes", "persistentvolumeclaims", "volumeattachments"];
    w.class(json!({})).await?;
    w.csi_node(NODE, &[]).await?;
    let (claim, volume) = w.bound_claim("data", json!({})).await?;
    let attachment = w.attachment("data", &volume, NODE).await?;
    claim.patch(sized("2Gi")).await?;

    let mut running = Vec::new();
    for role in [Attacher, Resizer] {
        let proxy = unfinished_lists(w, role, LARGE).await?;
        let sidecar = w.start_through(&proxy, role, NO_RETRIES).await?;
        proxy.until_seen(&["continue="], 2).await?;
        running.push((sidecar, proxy));
    }
    attachment.until_field("/status/attached", true).await?;
    claim.until_field(CAPACITY, "2Gi").await?;
    assert_eq!([w.driver.count::<Publish>(), w.driver.count::<Expand>()], [1, 1]);
    Ok(())
}

/// With its node gone, a detach must tell from the other VolumeAttachments and their PVs what is still in use.
async fn all_but_a_plain_attach_waits_for_the_first_lists(w: &mut World) -> Result<()> {
    let attach = async |name: &str, handle: &str, node: &str| {
        let volume = w.volume(name, json!({"spec": {"csi": {"volumeHandle": handle}}})).await?;
        let attachment = w.attachment(name, &volume, node).await?;
        attachment.until_field("/status/attached", true).await.map(|_| attachment)
    };
    let first = w.start(Attacher, NO_RETRIES).await?;
    register(w, "gone", "id-n").await?;
    register(w, "renamed", "id-n").await?;
    let leaving = [attach("alone", "id-alone", "gone").await?, attach("shared", "id-shared", "gone").await?];
    attach("stays", "id-stays", "gone").await?;
    attach("sharing", "id-shared", "renamed").await?;
    drop(first);
    w.api.object("CSINode", &w.own("gone")).delete_and_wait().await?;
    for attachment in &leaving {
        attachment.delete().await?;
    }
    let lacks_volume = w.attachment("late", &w.api.object("PersistentVolume", &w.own("late")), "renamed").await?;

    let proxy = w.proxy(Attacher).await?;
    proxy.judge_once(&["/persistentvolumes?"], Verdict::HoldRequest);
    let _second = w.start_through(&proxy, Attacher, NO_RETRIES).await?;
    proxy.until_holding(1).await?;
    attach("marker", "id-marker", "renamed").await?;
    w.volume("late", json!({})).await?;
    proxy.release();
    for attachment in &leaving {
        attachment.until_gone().await?;
    }
    lacks_volume.until_field("/status/attached", true).await?;
    assert_eq!(["id-alone", "id-stays", "id-shared"].map(|volume| published_on(w, volume).len()), [0, 1, 1]);
    Ok(())
}

async fn built_in_kinds_are_read_as_protobuf(w: &mut World) -> Result<()> {
    let key = w.enable_topology();
    w.node(NODE, &key, "a").await?;
    w.class(json!({})).await?;
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, "").await?;
    let (_, volume) = provisioned(w, "data").await?;
    assert!(volume.read().await?["spec"]["nodeAffinity"].to_string().contains(&key));

    for resource in ["persistentvolumes", "persistentvolumeclaims", "storageclasses", "csinodes", "nodes"] {
        let answers = proxy.content_types(&format!("/{resource}?"));
        let is_protobuf = |answer: &String| answer.starts_with("application/vnd.kubernetes.protobuf");
        assert!(answers.len() >= 2 && answers.iter().all(is_protobuf), "{resource}: {answers:?}");
    }
    Ok(())
}
