//! An object changes while a controller reads the Secret for a call, and its watch does not show the change.

use outrigger_e2e::{driver::Call, proxy::Proxy, roles::Role};

use crate::{fixtures::*, prelude::*};

scenarios! {
    differs: [
        a_volume_set_to_retain_while_its_secret_is_read_is_kept,
        a_volume_made_available_while_its_secret_is_read_is_kept,
        a_volume_attached_while_its_secret_is_read_is_kept,
        a_claim_deleted_while_its_secret_is_read_gets_no_volume,
        an_attachment_deleted_while_its_secret_is_read_is_not_published,
        a_claim_deleted_while_its_secret_is_read_is_not_expanded,
        a_claim_deleted_while_its_secret_is_read_is_not_modified @ Since(34),
    ],
}

/// A controller that is waiting for the Secret `login`.
struct Waiting {
    sidecar: Sidecar,
    proxy: Proxy,
}

impl Waiting {
    /// Starts a controller that has work to do already. Its watch on `resource` then stalls.
    async fn start(w: &World, role: Role, resource: &str) -> Result<Self> {
        w.secret("login", "one").await?;
        let proxy = w.proxy(role).await?;
        proxy.judge_once(&["GET", "/secrets/login"], Verdict::HoldAnswer);
        let sidecar = w.start_through(&proxy, role, NO_RETRIES).await?;
        proxy.until_holding(1).await?;
        proxy.stall_watches(resource).await?;
        Ok(Self { sidecar, proxy })
    }

    async fn finishes_without<R: Call>(&self, w: &World, queue: &str) -> Result<()> {
        self.proxy.release();
        with_at_most::<R, _>(w, 0, self.sidecar.until_idle(queue)).await
    }
}

fn with_secret(w: &World, field: &str) -> Value {
    json!({"spec": {"csi": {field: {"name": "login", "namespace": w.name}}}})
}

async fn about_to_delete(w: &World) -> Result<(Waiting, Object)> {
    w.class(json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    let (claim, volume) = w.bound_claim("data", deletable(w)).await?;
    claim.delete().await?;
    Ok((Waiting::start(w, Provisioner, "persistentvolumes").await?, volume))
}

async fn a_volume_set_to_retain_while_its_secret_is_read_is_kept(w: &mut World) -> Result<()> {
    let (provisioner, volume) = about_to_delete(w).await?;
    volume.patch(reclaim("Retain")).await?;
    provisioner.finishes_without::<Delete>(w, "volumes").await
}

async fn a_volume_made_available_while_its_secret_is_read_is_kept(w: &mut World) -> Result<()> {
    let (provisioner, volume) = about_to_delete(w).await?;
    volume.patch(json!({"spec": {"claimRef": null}})).await?;
    volume.until_field("/status/phase", "Available").await?;
    provisioner.finishes_without::<Delete>(w, "volumes").await
}

async fn a_volume_attached_while_its_secret_is_read_is_kept(w: &mut World) -> Result<()> {
    let (provisioner, volume) = about_to_delete(w).await?;
    provisioner.proxy.hold_watches(Some("volumeattachments"));
    w.attachment("data", &volume, NODE).await?;
    provisioner.finishes_without::<Delete>(w, "volumes").await?;
    volume.event("VolumeFailedDelete", "still attached").await.map(drop)
}

async fn a_claim_deleted_while_its_secret_is_read_gets_no_volume(w: &mut World) -> Result<()> {
    w.class(json!({"parameters": secret_parameters(w, "provisioner-secret", "login")})).await?;
    let claim = w.claim("data", json!({})).await?;
    let provisioner = Waiting::start(w, Provisioner, "persistentvolumeclaims").await?;
    claim.delete_and_wait().await?;
    provisioner.finishes_without::<Create>(w, "claims").await
}

/// The attachment has its finalizer already, so no write comes between the Secret and the call.
async fn an_attachment_deleted_while_its_secret_is_read_is_not_published(w: &mut World) -> Result<()> {
    w.csi_node(NODE, &[]).await?;
    let volume = w.volume("data", with_secret(w, "controllerPublishSecretRef")).await?;
    let attachment = w.attachment("data", &volume, NODE).await?;
    attachment.patch(begun_by_attacher(w)).await?;
    let attacher = Waiting::start(w, Attacher, "volumeattachments").await?;
    attachment.delete().await?;
    attacher.finishes_without::<Publish>(w, "csi-attacher-va").await?;
    attacher.proxy.resume_watches("volumeattachments");
    attachment.until_gone().await
}

async fn the_resizer_spares_a_deleted_claim<R: Call>(w: &World, change: Value, queue: &str) -> Result<()> {
    w.class(json!({})).await?;
    let (claim, _) = w.bound_claim("data", with_secret(w, "controllerExpandSecretRef")).await?;
    claim.patch(change).await?;
    let resizer = Waiting::start(w, Resizer, "persistentvolumeclaims").await?;
    claim.delete_and_wait().await?;
    resizer.finishes_without::<R>(w, queue).await
}

async fn a_claim_deleted_while_its_secret_is_read_is_not_expanded(w: &mut World) -> Result<()> {
    the_resizer_spares_a_deleted_claim::<Expand>(w, sized("2Gi"), &resizer_queue(w)).await
}

async fn a_claim_deleted_while_its_secret_is_read_is_not_modified(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    let class = w.attributes_class("fast", json!({"speed": "fast"})).await?;
    let change = json!({"spec": {"volumeAttributesClassName": class.name}});
    the_resizer_spares_a_deleted_claim::<Modify>(w, change, &resizer_queue(w)).await
}
