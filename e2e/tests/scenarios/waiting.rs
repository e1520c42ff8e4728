//! Waits that are no failure: for a driver that is still starting, and for a detach that has begun.

use outrigger_e2e::{driver::Call, roles::Role};
use outrigger_proto::csi::{ControllerGetCapabilitiesRequest, GetPluginCapabilitiesRequest, GetPluginInfoRequest};

use crate::{
    fixtures::{NODE, attached, deletable, expand, provisioned, warnings},
    prelude::*,
};

scenarios! {
    differs: [
        every_controller_waits_for_a_socket_that_appears_after_forty_seconds,
        every_controller_waits_out_first_calls_that_are_unavailable_or_cut_off,
        a_pv_that_is_being_detached_gets_a_normal_event_and_no_warning,
    ],
}

const CONTROLLERS: [Role; 3] = [Provisioner, Attacher, Resizer];

fn assert_alive_and_not_ready(sidecar: &Sidecar) -> Result<()> {
    assert_eq!([sidecar.get("/healthz")?.0, sidecar.get("/readyz")?.0], [200, 503]);
    Ok(())
}

async fn every_controller_waits_for_a_socket_that_appears_after_forty_seconds(w: &mut World) -> Result<()> {
    w.driver.stop();
    let mut sidecars = Vec::new();
    for role in CONTROLLERS {
        sidecars.push(w.launch(role).await?.spawn()?);
    }
    let socket = w.driver.socket.display().to_string();
    let is_reminder = |line: &&str| line.contains("Still connecting") && line.contains(&socket);
    // A reminder comes every ten seconds, and upstream gives up after thirty.
    for reminders in [1, 5] {
        for sidecar in &sidecars {
            wait::until("a reminder", || sidecar.log().lines().filter(is_reminder).count() >= reminders).await?;
            assert_alive_and_not_ready(sidecar)?;
        }
    }

    w.driver.listen()?;
    for sidecar in &sidecars {
        sidecar.until_status("/readyz", 200).await?;
    }
    w.class(json!({})).await?;
    w.csi_node(NODE, &[]).await?;
    let (claim, volume) = provisioned(w, "data").await?;
    attached(w, "data", &volume).await?;
    expand(&claim, "2Gi").await
}

async fn waits_out<R: Call>(w: &World, role: Role) -> Result<()> {
    let before = w.driver.count::<R>();
    w.driver.play::<R>(vec![Act::fail(Code::Unavailable), Act::LoseReply]);
    let sidecar = w.launch(role).await?.flags("--timeout=10m").spawn()?;
    w.driver.call::<R>(before + 2).await?;
    assert_alive_and_not_ready(&sidecar)?;
    let method = R::PATH.rsplit('/').next().unwrap();
    assert!(warnings(&sidecar).iter().any(|line| line.contains(method) && line.contains("Unavailable")), "{method}");

    // A restart cuts off the call that has no answer.
    w.driver.listen()?;
    sidecar.until_status("/readyz", 200).await
}

async fn every_controller_waits_out_first_calls_that_are_unavailable_or_cut_off(w: &mut World) -> Result<()> {
    for role in CONTROLLERS {
        waits_out::<GetPluginInfoRequest>(w, role).await?;
        waits_out::<GetPluginCapabilitiesRequest>(w, role).await?;
        waits_out::<ControllerGetCapabilitiesRequest>(w, role).await?;
    }
    Ok(())
}

async fn a_pv_that_is_being_detached_gets_a_normal_event_and_no_warning(w: &mut World) -> Result<()> {
    let (claim, volume) = w.bound_claim("data", deletable(w)).await?;
    let attachment = w.attachment("data", &volume, NODE).await?;
    attachment.patch(json!({"metadata": {"finalizers": [attacher_finalizer(w)]}})).await?;
    attachment.delete().await?;
    let provisioner = w.start(Provisioner, NO_RETRIES).await?;
    claim.delete().await?;
    assert_eq!(volume.event("VolumeDelete", &w.own(NODE)).await?["type"], "Normal");
    assert_eq!(w.driver.count::<Delete>(), 0);

    attachment.purge().await?;
    volume.until_gone().await?;
    assert_eq!(provisioner.metric("controller_persistentvolume_delete_failed_total", &[]), None);
    // A shutdown sends the events that are still queued.
    provisioner.terminate().await?;
    assert_eq!(volume.events("VolumeFailedDelete").await?, Vec::<Value>::new());
    assert_eq!((warnings(&provisioner), w.driver.count::<Delete>()), (Vec::new(), 1));
    Ok(())
}
