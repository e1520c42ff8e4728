//! Writes volumes as they would settle, so that a large cluster needs no controller to fill it.

use anyhow::Result;
use outrigger_e2e::{
    api::{Object, merged},
    world::World,
};
use serde_json::{Value, json};

const VOLUMES_PER_NODE: usize = 10;
const OTHER_DRIVER: &str = "other.outrigger.test";

pub async fn add_node(world: &World, key: &str, number: usize) -> Result<()> {
    let (name, host) = (format!("n{number}"), world.own(&format!("n{number}")));
    let labels =
        json!({key: name, "kubernetes.io/hostname": host, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"});
    world.api.create("Node", &host, json!({"metadata": {"labels": labels}})).await?;
    world.csi_node(&name, &[key]).await.map(drop)
}

/// A bound PV and its claim. Gives both.
pub async fn add_pair(world: &World, key: &str, name: &str, driver: &str, node: &str) -> Result<(Object, Object)> {
    let (api, volume_name) = (&world.api, format!("pvc-{:036x}", fastrand::u128(..)));
    let marks = json!({"pv.kubernetes.io/bind-completed": "yes", "volume.kubernetes.io/storage-provisioner": driver});
    let spec = json!({"storageClassName": world.own("class"), "accessModes": ["ReadWriteOnce"]});
    let claim = json!({"metadata": {"annotations": marks}, "spec": {"volumeName": volume_name}});
    let claim = world.claim(name, claim).await?;
    let stored = claim
        .patch_status(json!({"phase": "Bound", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}}))
        .await?;

    let finalizers = [
        "external-provisioner.volume.kubernetes.io/finalizer".into(),
        format!("external-attacher/{}", driver.replace('.', "-")),
    ];
    let affinity = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": [node]}]}]}});
    let own = json!({
        "capacity": {"storage": "1Gi"},
        "claimRef": {"kind": "PersistentVolumeClaim", "namespace": world.name, "name": name, "uid": stored["metadata"]["uid"]},
        "csi": {"driver": driver, "volumeHandle": format!("id-{volume_name}"), "fsType": "ext4", "volumeAttributes": {"pool": "main"}},
        "nodeAffinity": affinity,
        "persistentVolumeReclaimPolicy": "Delete",
    });
    let metadata = json!({"annotations": {"pv.kubernetes.io/provisioned-by": driver}, "finalizers": finalizers});
    let volume =
        api.create("PersistentVolume", &volume_name, json!({"metadata": metadata, "spec": merged(spec, own)})).await?;
    volume.patch_status(json!({"phase": "Bound"})).await?;
    Ok((claim, volume))
}

/// Adds a PV with its claim, its attachment and its pod. Every tenth also gets a new node.
pub async fn add_volume(world: &World, key: &str, number: usize) -> Result<()> {
    let (name, node) = (format!("data-{number}"), format!("n{}", number / VOLUMES_PER_NODE));
    let driver = if number.is_multiple_of(2) { world.driver_name() } else { OTHER_DRIVER.into() };
    if number > 0 && number.is_multiple_of(VOLUMES_PER_NODE) {
        add_node(world, key, number / VOLUMES_PER_NODE).await?;
    }
    let (_, volume) = add_pair(world, key, &name, &driver, &node).await?;
    let metadata = json!({
        "annotations": {"csi.alpha.kubernetes.io/node-id": format!("id-{node}")},
        "finalizers": [format!("external-attacher/{}", driver.replace('.', "-"))],
    });
    let spec =
        json!({"attacher": driver, "nodeName": world.own(&node), "source": {"persistentVolumeName": volume.name}});
    let attachment = world
        .api
        .create("VolumeAttachment", &format!("csi-{number:064x}"), json!({"metadata": metadata, "spec": spec}))
        .await?;
    attachment.patch_status(json!({"attached": true, "attachmentMetadata": {"devicePath": "/dev/sdb"}})).await?;
    let container = json!({"name": "main", "image": "app:1", "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
    let pod = json!({"spec": {"nodeName": world.own(&node), "containers": [container], "volumes": volumes}});
    world.api.create("Pod", &name, pod).await.map(drop)
}

pub async fn pending_claim(world: &World, name: &str, special: Value) -> Result<Object> {
    let addressed =
        json!({"metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": world.driver_name()}}});
    world.future_volume(&world.claim(name, merged(addressed, special)).await?).await
}
