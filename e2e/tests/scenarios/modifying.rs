//! Claims that name another VolumeAttributesClass.

use crate::{
    fixtures::{set_decodable, undecodable_on_demand},
    prelude::*,
};

scenarios! {
    same: [
        a_volume_takes_the_class_with_its_secret_and_metadata @ Since(34),
        an_infeasible_attributes_class_is_not_retried_and_can_be_withdrawn @ Since(34),
        an_unfinished_modification_completes_before_the_next_begins @ Since(34),
    ],
    differs: [
        modification_starts_when_the_class_appears @ Since(34),
        an_attributes_class_that_does_not_decode_holds_up_only_its_own_claims @ Since(34),
        size_and_attributes_class_change_together_without_a_back_off @ Since(34),
        a_volume_is_modified_by_a_driver_without_a_node_service @ Since(34),
    ],
}

const CURRENT: &str = "/status/currentVolumeAttributesClassName";
const STAGE: &str = "/status/modifyVolumeStatus/status";

async fn start(w: &World, flags: &str) -> Result<Sidecar> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    w.class(json!({})).await?;
    for name in ["fast", "slow"] {
        w.attributes_class(name, json!({"speed": name})).await?;
    }
    w.start(Resizer, flags).await
}

fn naming(w: &World, class: &str) -> Value {
    json!({"spec": {"volumeAttributesClassName": w.own(class)}})
}

/// The number of calls for the volume of the claim `name`.
fn calls_for(w: &World, name: &str) -> usize {
    w.driver.calls::<Modify>().iter().filter(|request| request.volume_id == format!("id-{name}")).count()
}

/// Has a new claim ask for the class `fast`, which the driver must be scripted to fail, and waits for its retries.
async fn until_marker_retried(w: &World) -> Result<()> {
    w.bound_claim("marker", json!({})).await?.0.patch(naming(w, "fast")).await?;
    wait::until("retries of a later claim", || calls_for(w, "marker") >= MARKER_CALLS).await
}

async fn a_volume_takes_the_class_with_its_secret_and_metadata(w: &mut World) -> Result<()> {
    w.secret("modify", "ten").await?;
    w.secret("expand", "eleven").await?;
    let _resizer = start(w, "--extra-modify-metadata").await?;
    let fallback = json!({"spec": {"csi": {"controllerExpandSecretRef": {"name": "expand", "namespace": w.name}}}});
    let own = json!({"volume.kubernetes.io/controller-modify-secret-name": "modify", "volume.kubernetes.io/controller-modify-secret-namespace": w.name});
    for (name, annotations, secret) in [("a", own, "ten"), ("b", json!({}), "eleven")] {
        let (claim, volume) =
            w.bound_claim(name, merged(fallback.clone(), json!({"metadata": {"annotations": annotations}}))).await?;
        claim.patch(naming(w, "fast")).await?;
        let stored = claim.until_field(CURRENT, w.own("fast")).await?;
        assert!(conditions(&stored).is_empty() && stored.pointer(STAGE).is_none());
        assert_eq!(volume.read().await?["spec"]["volumeAttributesClassName"], w.own("fast"));
        let request = w.driver.calls::<Modify>().pop().unwrap();
        let parameters = json!({"speed": "fast", "csi.storage.k8s.io/pv/name": volume.name, "csi.storage.k8s.io/pvc/name": name, "csi.storage.k8s.io/pvc/namespace": w.name});
        assert_eq!((json!(request.mutable_parameters), request.secrets), (parameters, secret_data(secret)));
        claim.event("VolumeModify", "").await?;
        claim.event("VolumeModifySuccessful", "").await?;
    }
    Ok(())
}

async fn an_infeasible_attributes_class_is_not_retried_and_can_be_withdrawn(w: &mut World) -> Result<()> {
    let _resizer = start(w, "--retry-interval-start=50ms").await?;
    w.driver.script(|request: &Modify| {
        Act::fail(if request.volume_id == "id-marker" { Code::Internal } else { Code::InvalidArgument })
    });
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    claim.patch(naming(w, "fast")).await?;
    let stored = claim.until_field(STAGE, "Infeasible").await?;
    let error =
        stored["status"]["conditions"].as_array().unwrap().iter().find(|it| it["type"] == "ModifyVolumeError").unwrap();
    assert_eq!(
        [&error["reason"], &error["message"], &error["status"]],
        ["InvalidArgument", "scripted failure", "True"]
    );
    claim.event("VolumeModifyFailed", "").await?;
    until_marker_retried(w).await?;
    assert_eq!(calls_for(w, "data"), 1);

    claim.patch(json!({"spec": {"volumeAttributesClassName": null}})).await?;
    claim.event("VolumeModifyCanceled", "").await?;
    let stored = claim.until("the cancellation", |claim| conditions(claim) == ["ModifyVolumeError"]).await?;
    assert_eq!(stored.pointer(STAGE).unwrap(), "Infeasible");
    w.driver.release();
    claim.patch(naming(w, "fast")).await?;
    claim.until_field(CURRENT, w.own("fast")).await.map(drop)
}

async fn an_unfinished_modification_completes_before_the_next_begins(w: &mut World) -> Result<()> {
    let _resizer = start(w, QUICK_RETRIES).await?;
    w.driver.script::<Modify>(|_| Act::fail(Code::Unavailable));
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    claim.patch(naming(w, "fast")).await?;
    claim.event("VolumeModifyFailed", "").await?;
    claim.patch(naming(w, "slow")).await?;
    until_marker_retried(w).await?;
    let calls = calls_for(w, "data");
    wait::until("another retry of the first claim", || calls_for(w, "data") > calls).await?;
    assert!(w.driver.calls::<Modify>().iter().all(|request| request.mutable_parameters["speed"] == "fast"));
    w.driver.release();
    claim.until_field(CURRENT, w.own("slow")).await.map(drop)
}

async fn modification_starts_when_the_class_appears(w: &mut World) -> Result<()> {
    let _resizer = start(w, NO_RETRIES).await?;
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    claim.patch(naming(w, "later")).await?;
    claim.until_field(STAGE, "Pending").await?;
    claim.event("VolumeModifyFailed", "later").await?;
    w.attributes_class("later", json!({"speed": "later"})).await?;
    claim.until_field(CURRENT, w.own("later")).await.map(drop)
}

async fn size_and_attributes_class_change_together_without_a_back_off(w: &mut World) -> Result<()> {
    let _resizer = start(w, NO_RETRIES).await?;
    let change = async |number| {
        let (claim, volume) = w.bound_claim(&format!("c{number}"), json!({})).await?;
        claim.patch(merged(naming(w, "fast"), sized("2Gi"))).await?;
        claim.until_field(CURRENT, w.own("fast")).await?;
        let stored = claim.until_field("/status/capacity/storage", "2Gi").await?;
        assert!(conditions(&stored).is_empty() && volume.read().await?["spec"]["capacity"]["storage"] == "2Gi");
        Ok(())
    };
    many(5, change).await?;
    assert_eq!((w.driver.count::<Modify>(), w.driver.count::<Expand>()), (5, 5));
    Ok(())
}

async fn a_volume_is_modified_by_a_driver_without_a_node_service(w: &mut World) -> Result<()> {
    w.driver.storage().controller.remove(&ControllerRpc::ExpandVolume);
    w.driver.script::<outrigger_proto::csi::NodeGetCapabilitiesRequest>(|_| Act::fail(Code::Unimplemented));
    let _resizer = start(w, "").await?;
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    claim.patch(naming(w, "fast")).await?;
    claim.until_field(CURRENT, w.own("fast")).await.map(drop)
}

async fn an_attributes_class_that_does_not_decode_holds_up_only_its_own_claims(w: &mut World) -> Result<()> {
    enable(w, &[ControllerRpc::ModifyVolume]);
    w.class(json!({})).await?;
    w.attributes_class("fast", json!({"speed": "fast"})).await?;
    let odd = w.attributes_class("odd", json!({"speed": "odd"})).await?;
    set_decodable(&odd, false).await?;
    let proxy = w.proxy(Resizer).await?;
    proxy.judge(undecodable_on_demand);
    let _resizer = w.start_through(&proxy, Resizer, NO_RETRIES).await?;

    let (waiting, _) = w.bound_claim("waiting", json!({})).await?;
    waiting.patch(naming(w, "odd")).await?;
    waiting.event("VolumeModifyFailed", "does not decode").await?;
    let (claim, _) = w.bound_claim("data", json!({})).await?;
    claim.patch(naming(w, "fast")).await?;
    claim.until_field(CURRENT, w.own("fast")).await?;
    set_decodable(&odd, true).await?;
    waiting.until_field(CURRENT, odd.name).await.map(drop)
}
