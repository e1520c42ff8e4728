//! etcd is restored from a backup, so that objects go back to earlier states with lower versions.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use outrigger_e2e::{cluster::Backup, driver::Call, proxy::Proxy};

use crate::{fixtures::*, prelude::*};

scenarios! {
    differs: [
        a_volume_that_is_bound_again_after_a_restore_is_kept @ Alone @ EachEtcd,
        an_attachment_that_is_wanted_again_after_a_restore_is_not_detached @ Alone,
        a_claim_that_is_small_again_after_a_restore_is_not_expanded @ Alone,
    ],
}

/// Takes a backup, and then uses up more versions than a restarted control plane soon will.
async fn back_up(w: &mut World) -> Result<Backup> {
    // A starting API server refuses everything for a moment.
    w.expects_refusals = true;
    let backup = w.plane.back_up().await?;
    many(300, async |number| w.api.create("ConfigMap", &format!("c{number}"), json!({})).await).await?;
    Ok(backup)
}

/// Restores etcd between two tries of a call that keeps failing, and then mends the driver. The controller must list
/// `resource` again, and make the call no more.
async fn restore_between_tries<R: Call>(
    w: &World,
    backup: &Backup,
    (sidecar, proxy): &(Sidecar, Proxy),
    resource: &'static str,
    queue: &str,
) -> Result<()> {
    w.driver.call::<R>(2).await?;
    let is_about_storage = |line: &str| line.contains("/persistentvolume") || line.contains("/volumeattachments");
    proxy.judge(
        move |line| {
            if is_about_storage(line) && !line.contains("?watch") { Verdict::HoldRequest } else { Verdict::Pass }
        },
    );
    proxy.until_holding(1).await?;
    let calls = w.driver.count::<R>();
    w.plane.restore(backup).await?;

    let has_listed = Arc::new(AtomicBool::new(false));
    proxy.judge({
        let has_listed = has_listed.clone();
        move |line| {
            has_listed.fetch_or(is_list(line, resource), Ordering::Relaxed);
            Verdict::Pass
        }
    });
    w.driver.release();
    proxy.release();
    let recovered = async {
        wait::until("another list", || has_listed.load(Ordering::Relaxed)).await?;
        sidecar.until_idle(queue).await
    };
    with_at_most::<R, _>(w, calls, recovered).await
}

async fn a_volume_that_is_bound_again_after_a_restore_is_kept(w: &mut World) -> Result<()> {
    let provisioner = w.start_behind_proxy(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    let (claim, volume) = provisioned(w, "data").await?;
    let backup = back_up(w).await?;
    w.driver.script::<Delete>(|_| Act::fail(Code::Internal));
    claim.delete().await?;
    restore_between_tries::<Delete>(w, &backup, &provisioner, "persistentvolumes", "volumes").await?;
    w.until_volumes_reconciled(&provisioner.0).await?;
    assert_eq!((&volume.read().await?["status"]["phase"], w.driver.storage().folders()), (&json!("Bound"), 1));

    claim.delete().await?;
    volume.until_gone().await
}

async fn an_attachment_that_is_wanted_again_after_a_restore_is_not_detached(w: &mut World) -> Result<()> {
    w.csi_node(NODE, &[]).await?;
    let attacher = w.start_behind_proxy(Attacher, QUICK_RETRIES).await?;
    let attachment = attached(w, "data", &w.volume("data", json!({})).await?).await?;
    let backup = back_up(w).await?;
    w.driver.script::<Unpublish>(|_| Act::fail(Code::Internal));
    attachment.delete().await?;
    restore_between_tries::<Unpublish>(w, &backup, &attacher, "volumeattachments", "csi-attacher-va").await?;
    w.until_attachments_reconciled(&attacher.0).await?;
    assert_eq!(w.driver.storage().volumes["id-data"].published_on.len(), 1);

    attachment.delete_and_wait().await
}

async fn a_claim_that_is_small_again_after_a_restore_is_not_expanded(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    let resizer = w.start_behind_proxy(Resizer, QUICK_RETRIES).await?;
    let backup = back_up(w).await?;
    w.driver.script::<Expand>(|_| Act::fail(Code::Internal));
    claim.patch(sized("9Gi")).await?;
    restore_between_tries::<Expand>(w, &backup, &resizer, "persistentvolumeclaims", &resizer_queue(w)).await?;

    expand(&claim, "2Gi").await?;
    assert_eq!(w.driver.storage().volumes["id-data"].bytes, 2 * GIB);
    Ok(())
}
