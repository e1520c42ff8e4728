//! The provisioner's comparison of the driver's volumes with the PVs.

use outrigger_proto::csi::ListVolumesRequest;

use crate::{
    fixtures::{provisioned, warnings},
    prelude::*,
};

scenarios! {
    differs: [
        the_audit_names_both_kinds_of_mismatch_once_and_acts_on_neither,
        a_failed_list_shows_no_volume_as_gone,
        the_audit_says_when_the_driver_cannot_list,
    ],
}

const AUDIT: &str = "--audit-volumes-interval=200ms";
const WITHOUT_PV: &str = "csi_sidecar_audit_volumes_without_pv";
const WITHOUT_VOLUME: &str = "csi_sidecar_audit_pvs_without_volume";

async fn three_more_rounds(w: &World) -> Result<()> {
    w.driver.call::<ListVolumesRequest>(w.driver.count::<ListVolumesRequest>() + 3).await.map(drop)
}

async fn the_audit_names_both_kinds_of_mismatch_once_and_acts_on_neither(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ListVolumes]);
    let first = w.start(Provisioner, "").await?;
    w.class(json!({"reclaimPolicy": "Retain"})).await?;
    provisioned(w, "healthy").await?;
    let ((claim, leaked), (_, lost)) = (provisioned(w, "leaked").await?, provisioned(w, "lost").await?);
    claim.delete_and_wait().await?;
    leaked.delete_and_wait().await?;
    w.driver.storage().volumes.remove(&format!("id-{}", lost.name));
    first.terminate().await?;
    assert_eq!(w.driver.count::<ListVolumesRequest>(), 0);

    let provisioner = w.start(Provisioner, AUDIT).await?;
    provisioner.until_metric(WITHOUT_PV, &[], 1).await?;
    provisioner.until_metric(WITHOUT_VOLUME, &[], 1).await?;
    three_more_rounds(w).await?;
    let named = [&leaked.name, &lost.name].map(|name| provisioner.log().matches(name).count());
    assert_eq!((named, warnings(&provisioner).len()), ([1, 1], 2));
    assert_eq!((w.driver.count::<Delete>(), &lost.read().await?["status"]["phase"]), (0, &json!("Bound")));

    crate::keeping::import(w, &leaked).await?;
    provisioner.until_metric(WITHOUT_PV, &[], 0).await
}

async fn a_failed_list_shows_no_volume_as_gone(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ListVolumes]);
    let provisioner = w.start(Provisioner, AUDIT).await?;
    w.class(json!({})).await?;
    provisioned(w, "data").await?;
    three_more_rounds(w).await?;
    w.driver.script::<ListVolumesRequest>(|_| Act::fail(Code::Internal));
    three_more_rounds(w).await?;
    provisioner.until_logged("Dropping a round of the audit").await?;
    assert_eq!([WITHOUT_PV, WITHOUT_VOLUME].map(|name| provisioner.metric(name, &[])), [Some(0.); 2]);
    Ok(())
}

async fn the_audit_says_when_the_driver_cannot_list(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, AUDIT).await?;
    provisioner.until_logged("lacks the capability LIST_VOLUMES").await?;
    w.class(json!({})).await?;
    provisioned(w, "data").await.map(drop)
}
