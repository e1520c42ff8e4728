//! In-tree StorageClasses and PVs. A plugin fixes its driver's name, so two scenarios for one plugin need two clusters.

use outrigger_proto::csi::ListVolumesRequest;

use crate::{
    journal::{delete_orphan, is_kept_as_orphan},
    prelude::*,
};

scenarios! {
    same: [
        an_in_tree_aws_ebs_volume_lives_its_whole_life,
        an_in_tree_gce_pd_volume_lives_its_whole_life,
        an_in_tree_cinder_volume_lives_its_whole_life,
        an_in_tree_azure_disk_volume_lives_its_whole_life,
        an_in_tree_azure_file_volume_lives_its_whole_life,
        an_in_tree_vsphere_volume_lives_its_whole_life,
        an_in_tree_portworx_volume_lives_its_whole_life @ Since(31),
        pvs_from_before_migration_work_and_a_rollback_removes_their_finalizer @ Alone,
    ],
    differs: [an_untranslatable_volume_is_kept_and_each_call_is_labelled @ Alone],
}

const ZONE: &str = "topology.kubernetes.io/zone";
const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";
const EBS: (&str, &str) = ("kubernetes.io/aws-ebs", "ebs.csi.aws.com");
const GCE: (&str, &str) = ("kubernetes.io/gce-pd", "pd.csi.storage.gke.io");

/// In the expected values, `PV` stands for the PV's name.
struct Life {
    names: (&'static str, &'static str),
    id_of: fn(&str) -> String,
    zone_key: Option<&'static str>,
    class: Value,
    sent: Value,
    stored: Value,
    later_id: &'static str,
}

async fn start_all(w: &World, driver: &str, flags: &str) -> Result<[Sidecar; 3]> {
    w.driver.storage().name = driver.into();
    Ok([w.start(Provisioner, "").await?, w.start(Attacher, flags).await?, w.start(Resizer, "").await?])
}

async fn attach_grow_and_delete(w: &World, claim: &Object, volume: &Object) -> Result<()> {
    let attachment = w.attachment(&claim.name, volume, "n").await?;
    attachment.until_field("/status/attached", true).await?;
    claim.patch(sized("2Gi")).await?;
    claim.until_field("/status/capacity/storage", "2Gi").await?;
    attachment.delete_and_wait().await?;
    let stored = volume.read().await?;
    assert!(stored["spec"]["capacity"]["storage"] == "2Gi" && holds(&stored, PROVISIONER_FINALIZER));
    claim.delete().await?;
    volume.until_gone().await
}

async fn live(w: &World, life: Life) -> Result<()> {
    let (plugin, driver) = life.names;
    w.driver.storage().id_of = life.id_of;
    let allowed = life.zone_key.map(|_| json!([{"matchLabelExpressions": [{"key": ZONE, "values": ["eu-west-1a"]}]}]));
    life.zone_key.inspect(|_| drop(w.enable_topology()));
    let sidecars = start_all(w, driver, "").await?;
    w.csi_node("n", &[]).await?;
    w.class(json!({"provisioner": plugin, "parameters": life.class, "allowedTopologies": allowed})).await?;
    let claim = w.claim("data", json!({})).await?;
    let volume = w.bound(&claim).await?;

    let (request, stored) = (w.driver.call::<Create>(1).await?, volume.read().await?);
    assert_eq!(json!(request.parameters), life.sent);
    assert_eq!(
        shown(&request)["accessibility_requirements"]["requisite"],
        json!(life.zone_key.map(|key| json!([{"segments": {key: "eu-west-1a"}}])))
    );
    let (field, source) = life.stored.as_object().unwrap().iter().next().unwrap();
    assert_eq!(stored["spec"][field].to_string(), source.to_string().replace("PV", &volume.name));
    assert!(
        stored["spec"]["csi"].is_null()
            && stored["metadata"]["annotations"]["pv.kubernetes.io/provisioned-by"] == plugin
    );
    assert_eq!(stored["metadata"]["labels"][ZONE].is_string(), life.zone_key.is_some_and(|key| !key.contains("azure")));

    attach_grow_and_delete(w, &claim, &volume).await?;
    let ids = [
        w.driver.call::<Publish>(1).await?.volume_id,
        w.driver.call::<Expand>(1).await?.volume_id,
        w.driver.call::<Unpublish>(1).await?.volume_id,
        w.driver.call::<Delete>(1).await?.volume_id,
    ];
    assert!(
        ids.iter().all(|id| *id == life.later_id.replace("PV", &volume.name)) && w.driver.storage().folders() == 0,
        "{ids:?}"
    );
    for sidecar in sidecars {
        let count = |labels| sidecar.metric("csi_sidecar_operations_seconds_count", labels);
        assert!(
            count(&["Volume\"", "migrated=\"true\""]).is_some() && count(&["Volume\"", "migrated=\"false\""]).is_none()
        );
        assert!(count(&["unknown-driver"]).is_none());
    }
    Ok(())
}

async fn an_in_tree_aws_ebs_volume_lives_its_whole_life(w: &mut World) -> Result<()> {
    let life = Life {
        names: EBS,
        id_of: |name| format!("vol-{name}"),
        zone_key: Some("topology.ebs.csi.aws.com/zone"),
        class: json!({"iopsPerGB": "5", "fsType": "xfs"}),
        sent: json!({"iopsPerGB": "5", "allowautoiopspergbincrease": "true"}),
        stored: json!({"awsElasticBlockStore": {"volumeID": "vol-PV", "fsType": "xfs"}}),
        later_id: "vol-PV",
    };
    live(w, life).await
}

async fn an_in_tree_gce_pd_volume_lives_its_whole_life(w: &mut World) -> Result<()> {
    let life = Life {
        names: GCE,
        id_of: |name| format!("projects/own/zones/eu-west-1a/disks/{name}"),
        zone_key: Some("topology.gke.io/zone"),
        class: json!({"type": "pd-ssd", "fstype": "xfs"}),
        sent: json!({"type": "pd-ssd"}),
        stored: json!({"gcePersistentDisk": {"pdName": "PV", "fsType": "xfs"}}),
        later_id: "projects/UNSPECIFIED/zones/eu-west-1a/disks/PV",
    };
    live(w, life).await
}

async fn an_in_tree_cinder_volume_lives_its_whole_life(w: &mut World) -> Result<()> {
    let life = Life {
        names: ("kubernetes.io/cinder", "cinder.csi.openstack.org"),
        id_of: |name| format!("id-{name}"),
        zone_key: Some("topology.cinder.csi.openstack.org/zone"),
        class: json!({"availability": "hall"}),
        sent: json!({"availability": "hall"}),
        stored: json!({"cinder": {"volumeID": "id-PV"}}),
        later_id: "id-PV",
    };
    live(w, life).await
}

async fn an_in_tree_azure_disk_volume_lives_its_whole_life(w: &mut World) -> Result<()> {
    const URI: &str = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/PV";
    let life = Life {
        names: ("kubernetes.io/azure-disk", "disk.csi.azure.com"),
        id_of: |name| URI.replace("PV", name),
        zone_key: Some("topology.disk.csi.azure.com/zone"),
        class: json!({"fstype": "xfs"}),
        sent: json!({"fstype": "xfs"}),
        stored: json!({"azureDisk": {"diskName": "PV", "diskURI": URI, "kind": "Managed", "cachingMode": "ReadWrite", "fsType": "xfs", "readOnly": false}}),
        later_id: URI,
    };
    live(w, life).await
}

async fn an_in_tree_azure_file_volume_lives_its_whole_life(w: &mut World) -> Result<()> {
    let life = Life {
        names: ("kubernetes.io/azure-file", "file.csi.azure.com"),
        id_of: |name| format!("group#acc#{name}#"),
        zone_key: None,
        class: json!({"skuName": "x"}),
        sent: json!({"skuName": "x"}),
        stored: json!({"azureFile": {"shareName": "PV", "secretName": "azure-storage-account-acc-secret", "secretNamespace": "default"}}),
        later_id: "group#acc#PV#PV#default",
    };
    live(w, life).await
}

async fn an_in_tree_vsphere_volume_lives_its_whole_life(w: &mut World) -> Result<()> {
    let life = Life {
        names: ("kubernetes.io/vsphere-volume", "csi.vsphere.vmware.com"),
        id_of: |name| format!("[ds] {name}.vmdk"),
        zone_key: Some("topology.csi.vmware.com/zone"),
        class: json!({"DataStore": "ds", "other": "x"}),
        sent: json!({"datastore-migrationparam": "ds", "csimigration": "true"}),
        stored: json!({"vsphereVolume": {"volumePath": "[ds] PV.vmdk"}}),
        later_id: "[ds] PV.vmdk",
    };
    live(w, life).await
}

async fn an_in_tree_portworx_volume_lives_its_whole_life(w: &mut World) -> Result<()> {
    w.secret("token", "twelve").await?;
    let life = Life {
        names: ("kubernetes.io/portworx-volume", "pxd.portworx.com"),
        id_of: |name| format!("id-{name}"),
        zone_key: None,
        class: json!({"repl": "2", "openstorage.io/auth-secret-name": "token", "openstorage.io/auth-secret-namespace": w.name}),
        sent: json!({"repl": "2"}),
        stored: json!({"portworxVolume": {"volumeID": "id-PV"}}),
        later_id: "id-PV",
    };
    live(w, life).await?;
    assert_eq!(
        [w.driver.call::<Create>(1).await?.secrets, w.driver.call::<Delete>(1).await?.secrets],
        [secret_data("twelve"), secret_data("twelve")]
    );
    Ok(())
}

/// Has the control plane attach and detach a pod's inline volume on the node `n`.
async fn use_inline(w: &World, plugin: &str, source: Value) -> Result<()> {
    let managed =
        json!({"metadata": {"annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}}});
    w.api.create("Node", &w.own("n"), managed).await?;
    let migrated = json!({"metadata": {"annotations": {"storage.alpha.kubernetes.io/migrated-plugins": plugin}}});
    w.api.object("CSINode", &w.own("n")).patch(migrated).await?;
    let pod = w.pod("inline", source, &[], json!({"spec": {"nodeName": w.own("n")}})).await?;
    // The attach-detach controller skips the pod until it has seen the Node and the CSINode. An update has it look again.
    let mut updates = 0;
    let is_requested = async || {
        updates += 1;
        pod.patch(json!({"metadata": {"annotations": {"updates": updates.to_string()}}})).await?;
        Ok(w.api.list("VolumeAttachment").await?.pop())
    };
    wait::find("a VolumeAttachment for the pod", is_requested).await?;
    let is_attached = |all: &[Value]| {
        all.iter().any(|it| it["status"]["attached"] == true && it["spec"]["source"]["inlineVolumeSpec"].is_object())
    };
    w.api.until_listed("VolumeAttachment", "the inline attachment", is_attached).await?;
    pod.purge().await?;
    w.api.until_listed("VolumeAttachment", "the detach", <[Value]>::is_empty).await.map(drop)
}

async fn pvs_from_before_migration_work_and_a_rollback_removes_their_finalizer(w: &mut World) -> Result<()> {
    let (plugin, driver) = EBS;
    let [provisioner, attacher, _resizer] = start_all(w, driver, "").await?;
    w.csi_node("n", &[]).await?;
    w.class(json!({"provisioner": plugin})).await?;
    let made_in_tree = |id: &str| {
        w.driver.storage().add(id, GIB).unwrap();
        let spec = json!({"persistentVolumeReclaimPolicy": "Delete", "awsElasticBlockStore": {"volumeID": format!("aws://eu-west-1a/{id}")}});
        json!({"metadata": {"annotations": {"pv.kubernetes.io/provisioned-by": plugin}}, "spec": spec})
    };
    let (claim, volume) = w.bound_claim("old", made_in_tree("vol-old")).await?;
    attach_grow_and_delete(w, &claim, &volume).await?;
    assert_eq!(json!(w.driver.call::<Publish>(1).await?.volume_context), json!({"partition": "0"}));
    assert_eq!(w.driver.storage().folders(), 0);

    w.driver.storage().add("vol-inline", GIB)?;
    use_inline(w, plugin, json!({"awsElasticBlockStore": {"volumeID": "vol-inline"}})).await?;
    assert_eq!(w.driver.calls::<Unpublish>().pop().unwrap().volume_id, "vol-inline");

    let (_, volume) = w.bound_claim("kept", made_in_tree("vol-kept")).await?;
    volume.until("the mark of migration", |volume| volume["metadata"]["annotations"][MIGRATED_TO] == driver).await?;
    let attachment = w.attachment("kept", &volume, "n").await?;
    attachment.until_field("/status/attached", true).await?;
    attachment.delete_and_wait().await?;
    w.until_attachments_reconciled(&attacher).await?;
    assert!(holds(&volume.read().await?, &attacher_finalizer(w)));
    // This kube-controller-manager cannot turn migration off, so the scenario stops it and removes the annotation.
    w.plane.stop_controllers();
    volume.patch(json!({"metadata": {"annotations": {MIGRATED_TO: null}}})).await?;
    volume.until("the finalizer to go", |volume| !holds(volume, &attacher_finalizer(w))).await?;
    let claim = w
        .claim("in-tree", json!({"metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": plugin}}}))
        .await?;
    w.until_claims_reconciled(&provisioner).await?;
    assert_eq!(w.driver.count::<Create>(), 0);
    claim.patch(json!({"metadata": {"annotations": {MIGRATED_TO: driver}}})).await?;
    w.driver.call::<Create>(1).await.map(drop)
}

async fn an_untranslatable_volume_is_kept_and_each_call_is_labelled(w: &mut World) -> Result<()> {
    let (plugin, driver) = GCE;
    enable(w, &[ControllerRpc::ListVolumes, ControllerRpc::ListVolumesPublishedNodes]);
    let [provisioner, attacher, resizer] = start_all(w, driver, "--reconcile-sync=100ms").await?;
    let drivers = json!([{"name": driver, "nodeID": "projects/own/zones/a-b-c/instances/n"}]);
    w.api.create("CSINode", &w.own("n"), json!({"spec": {"drivers": drivers}})).await?;
    w.class(json!({"provisioner": plugin})).await?;
    w.driver.play::<Create>(vec![Act::Serve, Act::Hold]);
    let claim = w.claim("untranslatable", json!({})).await?;
    let orphan = w.future_volume(&claim).await?;
    claim.event("ProvisioningFailed", "no in-tree form").await?;
    assert_eq!(w.driver.call::<Create>(2).await?, w.driver.call(1).await?);
    claim.delete_and_wait().await?;
    w.driver.release();
    is_kept_as_orphan(w, &provisioner, &orphan).await?;
    delete_orphan(&orphan).await?;
    assert_eq!(w.driver.storage().folders(), 0);
    w.driver.storage().id_of = |name| format!("projects/own/zones/a-b-c/disks/{name}");
    let claim = w.claim("migrated", json!({})).await?;

    // ListVolumes names the project, and the PV's handle matches only once its project is filled in from the node ID.
    let volume = w.bound(&claim).await?;
    let attachment = w.attachment("listed", &volume, "n").await?;
    attachment.until_field("/status/attached", true).await?;
    w.driver.call::<ListVolumesRequest>(w.driver.count::<ListVolumesRequest>() + 3).await?;
    assert_eq!(w.driver.count::<Publish>(), 1);
    attachment.delete_and_wait().await?;
    use_inline(w, plugin, json!({"gcePersistentDisk": {"pdName": volume.name}})).await?;
    attach_grow_and_delete(w, &claim, &volume).await?;
    let class = w.named_class("native", json!({})).await?;
    let claim = w.claim("native", json!({"spec": {"storageClassName": class.name}})).await?;
    attach_grow_and_delete(w, &claim, &w.bound(&claim).await?).await?;

    // The counts are of migrated and of native calls, first in our histogram and then in upstream's.
    for (sidecar, method, expected) in [
        (&provisioner, "CreateVolume", [3, 1, 3, 1]),
        (&provisioner, "DeleteVolume", [1, 2, 1, 2]),
        (&attacher, "ControllerPublishVolume", [3, 1, 2, 2]),
        (&attacher, "ControllerUnpublishVolume", [3, 1, 2, 2]),
        (&resizer, "ControllerExpandVolume", [1, 1, 1, 1]),
        (&resizer, "GetPluginInfo", [0, 1, 0, 1]),
    ] {
        let count = |(family, migrated)| {
            sidecar
                .metric(&format!("csi_sidecar_{family}_seconds_count"), &[method, &format!("migrated=\"{migrated}\"")])
        };
        let counts = [("duration", true), ("duration", false), ("operations", true), ("operations", false)].map(count);
        assert_eq!(counts, expected.map(|count: u8| (count > 0).then_some(count.into())), "{method}");
    }
    Ok(())
}
