//! Scenarios on a node with a real kubelet.

use std::{os::unix::fs::MetadataExt, path::Path};

use futures_util::FutureExt;
use outrigger_e2e::{
    cluster::node::{KUBELET_FOLDER, NAME},
    driver_pod,
    life_cycle::Narrator,
};
use outrigger_proto::csi::{NodeGetInfoRequest, ProbeRequest};
use tokio::net::UnixListener;

use crate::{prelude::*, runner::NODE};

scenarios! {
    same: [a_volume_lives_its_whole_life_in_pods @ Node],
    differs: [the_driver_stays_registered_through_updates_and_restarts @ Node],
}

async fn a_volume_lives_its_whole_life_in_pods(w: &mut World) -> Result<()> {
    driver_pod::serve_one_life(w, &mut Narrator::new(|_, _| {})).await.map(drop)
}

/// These cases share one scenario, because a node takes long to start.
async fn the_driver_stays_registered_through_updates_and_restarts(w: &mut World) -> Result<()> {
    const ACCEPTED: &str = "The kubelet has registered the driver";
    let node = NODE.get().unwrap();
    let registry = Path::new(KUBELET_FOLDER).join("plugins_registry");
    let socket = registry.join(format!("{}-reg.sock", w.driver_name()));
    let launch = w.program("csi-node-driver-registrar").path("--plugin-registration-path", &registry);
    let launch = launch.path("--kubelet-registration-path", &w.driver.socket);
    let csi_node = w.api.object("CSINode", NAME);
    let accepted = async |registrar: &Sidecar, times| {
        wait::until(ACCEPTED, || registrar.log().matches(ACCEPTED).count() >= times).await
    };
    let inode = || socket.metadata().map(|file| file.ino()).ok();

    // The kubelet has not called yet.
    node.stop_kubelet();
    let old = launch.start().await?;
    assert_eq!([old.get("/healthz")?, old.get("/readyz")?], [(200, "ok".into()), (503, "not registered".into())]);
    old.until_metric("csi_sidecar_registered", &[], 0).await?;
    node.start_kubelet()?;
    old.until_status("/readyz", 200).await?;
    old.until_metric("csi_sidecar_registered", &[], 1).await?;

    // The old registrar leaves a successor's socket alone. It must connect to tell that the socket is alive, so the
    // scenario plays the successor and counts those checks.
    let unwatched = Path::new(KUBELET_FOLDER).join("successor.sock");
    let successor = UnixListener::bind(&unwatched)?;
    let successors_inode = unwatched.metadata()?.ino();
    std::fs::rename(unwatched, &socket)?;
    let mut checks = 0;
    let is_checked_thrice = async || {
        if let Some(connection) = successor.accept().now_or_never() {
            checks += u32::from(connection?.0.peer_cred()?.pid() == old.id().try_into().ok());
        }
        assert_eq!(inode(), Some(successors_inode));
        Ok((checks >= 3).then_some(()))
    };
    wait::find("the old registrar to check the socket", is_checked_thrice).await?;

    // In a rolling update, the old registrar exits without removing the new one's socket.
    let new = launch.start().await?;
    drop(successor);
    accepted(&new, 1).await?;
    let owned = inode();
    assert_eq!(old.terminate().await?, Some(0));
    assert_eq!(new.get("/healthz")?.0, 200);
    assert_eq!((inode(), new.log().contains("socket again")), (owned, false));
    assert_eq!(csi_node.read().await?["spec"]["drivers"][0]["nodeID"], "id-node");

    // Someone removes the socket; then the kubelet restarts.
    std::fs::remove_file(&socket)?;
    accepted(&new, 2).await?;
    node.stop_kubelet();
    node.start_kubelet()?;
    accepted(&new, 3).await?;
    csi_node.until_field("/spec/drivers/0/nodeID", "id-node").await?;

    // The driver restarts as it was, and then with another ID that it shows only once it is ready.
    let (owned, asked) = (inode(), w.driver.count::<NodeGetInfoRequest>());
    w.driver.listen()?;
    w.driver.call::<NodeGetInfoRequest>(asked + 1).await?;
    w.driver.storage().is_ready = false;
    w.driver.storage().node_id = "id-new".into();
    w.driver.listen()?;
    w.driver.call::<ProbeRequest>(w.driver.count::<ProbeRequest>() + 2).await?;
    assert_eq!(inode(), owned);
    w.driver.storage().is_ready = true;
    csi_node.until_field("/spec/drivers/0/nodeID", "id-new").await?;

    // The driver gains a topology key, and then restarts with another value for it.
    let zone = format!("{}/zone", w.driver_name());
    let label = format!("/metadata/labels/{}", zone.replace('/', "~1"));
    let node_object = w.api.object("Node", NAME);
    w.driver.storage().node_topology.insert(zone.clone(), "a".into());
    w.driver.listen()?;
    accepted(&new, 5).await?;
    node_object.until_field(&label, "a").await?;
    let owned = inode();
    w.driver.storage().node_topology.insert(zone.clone(), "b".into());
    w.driver.listen()?;
    new.until_metric("csi_sidecar_topology_conflict", &[&zone], 1).await?;
    assert_eq!((inode(), new.get("/readyz")?.0), (owned, 200));
    assert_eq!(csi_node.read().await?["spec"]["drivers"][0]["topologyKeys"], json!([zone]));

    // A new registrar cannot keep the old registration, so it names the remedy, which works.
    assert_eq!(new.terminate().await?, Some(0));
    let refused = launch.spawn()?;
    assert_eq!((refused.exit_code().await?, refused.log().contains("remove the Node's label")), (Some(1), true));
    node_object.patch(json!({"metadata": {"labels": {&zone: null}}})).await?;
    let new = launch.start().await?;
    accepted(&new, 1).await?;
    node_object.until_field(&label, "b").await?;

    // The kubelet refuses the registration, and the registrar exits with its reason.
    w.driver.script::<NodeGetInfoRequest>(|_| Act::Fail(Code::Internal, "the metadata service is down".into()));
    std::fs::remove_file(&socket)?;
    assert_eq!(new.exit_code().await?, Some(1));
    new.until_logged("the metadata service is down").await
}
