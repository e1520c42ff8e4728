//! What the driver is told of a claim's labels, annotations and VolumeAttributesClass.

use http::Method;

use crate::prelude::*;

scenarios! {
    differs: [
        only_the_chosen_labels_and_annotations_reach_the_driver,
        a_claim_cannot_overrule_a_parameter_of_its_class,
        too_many_bytes_of_labels_and_annotations_are_refused_with_an_event,
        an_open_call_is_repeated_with_the_labels_that_it_first_had,
        an_attributes_class_is_read_where_only_v1beta1_serves_it
            @ Kubernetes("1.33.4")
            @ Flags("--feature-gates=VolumeAttributesClass=true --runtime-config=storage.k8s.io/v1beta1=true"),
    ],
}

const TEAM: &str = "csi.storage.k8s.io/pvc/label/team";

fn of_team(team: &str) -> Value {
    json!({"metadata": {"labels": {"team": team}}})
}

async fn only_the_chosen_labels_and_annotations_reach_the_driver(w: &mut World) -> Result<()> {
    w.class(json!({})).await?;
    let metadata = json!({"metadata": {
        "labels": {"team": "blue", "teams": "no", "cost.test/unit": "7", "cost.test/empty": "", "note": "no"},
        "annotations": {"note": "two\nlines", "team": "no", "cost.test/unit": "no"},
    }});
    let provisioner = w.start(Provisioner, "").await?;
    w.bound(&w.claim("plain", metadata.clone()).await?).await?;
    assert_eq!(json!(w.driver.call::<Create>(1).await?.parameters), json!({}));
    provisioner.terminate().await?;

    let _provisioner = w.start(Provisioner, "--claim-labels=team,cost.test/*,absent --claim-annotations=no*").await?;
    w.bound(&w.claim("tagged", metadata).await?).await?;
    let expected = json!({
        TEAM: "blue",
        "csi.storage.k8s.io/pvc/label/cost.test/unit": "7",
        "csi.storage.k8s.io/pvc/label/cost.test/empty": "",
        "csi.storage.k8s.io/pvc/annotation/note": "two\nlines",
    });
    assert_eq!(json!(w.driver.calls::<Create>().pop().unwrap().parameters), expected);
    Ok(())
}

async fn a_claim_cannot_overrule_a_parameter_of_its_class(w: &mut World) -> Result<()> {
    let _provisioner = w.start(Provisioner, "--claim-labels=* --claim-annotations=* --extra-create-metadata").await?;
    w.class(json!({"parameters": {"tier": "cheap", "csi.storage.k8s.io/fstype": "xfs"}})).await?;
    let pairs = json!({"tier": "gold", "name": "other", "csi.storage.k8s.io/fstype": "ext4"});
    let claim = w.claim("data", json!({"metadata": {"labels": pairs, "annotations": pairs}})).await?;
    assert_eq!(w.bound(&claim).await?.read().await?["spec"]["csi"]["fsType"], "xfs");
    let parameters = w.driver.call::<Create>(1).await?.parameters;
    assert_eq!([&parameters["tier"], &parameters["csi.storage.k8s.io/pvc/name"]], ["cheap", "data"]);
    for kind in ["label", "annotation"] {
        assert_eq!(parameters[&format!("csi.storage.k8s.io/pvc/{kind}/tier")], "gold");
    }

    let class = w.named_class("reserved", json!({"parameters": {TEAM: "red"}})).await?;
    let claim = w.claim("clash", merged(of_team("blue"), json!({"spec": {"storageClassName": class.name}}))).await?;
    claim.event("ProvisioningFailed", "reserved namespace").await?;
    assert_eq!(w.driver.count::<Create>(), 1);
    Ok(())
}

async fn too_many_bytes_of_labels_and_annotations_are_refused_with_an_event(w: &mut World) -> Result<()> {
    const ROOM: usize =
        4096 - TEAM.len() - "blue".len() - "csi.storage.k8s.io/pvc/annotation/note".len() - "tiercheap".len();
    let _provisioner =
        w.start(Provisioner, &format!("--claim-labels=team --claim-annotations=note {NO_RETRIES}")).await?;
    w.class(json!({"parameters": {"tier": "cheap"}})).await?;
    let note = |length| json!({"metadata": {"annotations": {"note": "x".repeat(length), "unsent": "x".repeat(ROOM)}}});
    let claim = w.claim("data", merged(of_team("blue"), note(ROOM + 1))).await?;
    let cause = "have 4097 bytes, and CSI allows 4096; the largest is \"note\"";
    assert_eq!(claim.event("ProvisioningFailed", cause).await?["type"], "Warning");
    assert_eq!(w.driver.count::<Create>(), 0);

    claim.patch(note(ROOM)).await?;
    w.bound(&claim).await?;
    assert_eq!(w.driver.call::<Create>(1).await?.parameters["csi.storage.k8s.io/pvc/annotation/note"].len(), ROOM);
    Ok(())
}

async fn an_open_call_is_repeated_with_the_labels_that_it_first_had(w: &mut World) -> Result<()> {
    let flags = format!("--claim-labels=team {QUICK_RETRIES}");
    let provisioner = w.start(Provisioner, &flags).await?;
    w.class(json!({})).await?;
    w.driver.script::<Create>(|_| Act::ServeThenFail(Code::Aborted));
    let claim = w.claim("data", of_team("blue")).await?;
    let first = w.driver.call::<Create>(1).await?;
    assert_eq!(first.parameters[TEAM], "blue");

    let two_more_calls = async || w.driver.call::<Create>(w.driver.count::<Create>() + 2).await;
    claim.patch(of_team("red")).await?;
    w.until_claims_reconciled(&provisioner).await?;
    two_more_calls().await?;
    provisioner.kill();
    let provisioner = w.start(Provisioner, &flags).await?;
    two_more_calls().await?;

    // The journal has the values, so not even the flag is needed.
    provisioner.kill();
    w.driver.release();
    let _provisioner = w.start(Provisioner, "").await?;
    w.bound(&claim).await?;
    assert!(w.driver.calls::<Create>().iter().all(|call| *call == first));
    Ok(())
}

async fn an_attributes_class_is_read_where_only_v1beta1_serves_it(w: &mut World) -> Result<()> {
    let path = |version| format!("/apis/storage.k8s.io/{version}/volumeattributesclasses");
    assert_eq!(w.api.send(Method::GET, &path("v1"), None).await?.0, 404);
    let class = json!({"metadata": {"name": "fast"}, "driverName": w.driver_name(), "parameters": {"iops": "9"}});
    w.api.call(Method::POST, &path("v1beta1"), Some(&class)).await?;
    enable(w, &[ControllerRpc::ModifyVolume]);
    w.class(json!({})).await?;
    w.grant(Provisioner, "volumeattributesclasses.storage.k8s.io", "get").await?;
    for (name, flags) in [("default", ""), ("gated", "--feature-gates=VolumeAttributesClass=true")] {
        let _provisioner = w.start(Provisioner, flags).await?;
        // The controller manager lacks the gate, so it neither binds the claim nor, once a PV exists, annotates it.
        let metadata = json!({"annotations": {"volume.kubernetes.io/storage-provisioner": w.driver_name()}});
        let claim = w.claim(name, json!({"metadata": metadata, "spec": {"volumeAttributesClassName": "fast"}})).await?;
        w.future_volume(&claim).await?.until_field("/spec/volumeAttributesClassName", "fast").await?;
        assert_eq!(json!(w.driver.calls::<Create>().pop().unwrap().mutable_parameters), json!({"iops": "9"}));
    }
    Ok(())
}
