//! Proof that a controller has reconciled every change so far, for a scenario that checks that nothing came of them.
//!
//! A watch delivers the changes of one kind in order. So each method makes a new object of that kind, the marker, and
//! waits until the controller has acted on it and the workqueue is idle. No marker causes a call to the driver.

use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    api::{Object, has, merged, text},
    sidecar::Sidecar,
    world::World,
};

impl World {
    /// Waits until the provisioner has reconciled every earlier change to a claim.
    pub async fn until_claims_reconciled(&self, provisioner: &Sidecar) -> Result<()> {
        let name = marker_name();
        let class = self.named_class(&name, json!({})).await?;
        // The provisioner refuses a claim that has a selector.
        let marker = json!({
            "metadata": {"annotations": {"volume.kubernetes.io/storage-provisioner": self.driver_name()}},
            "spec": {"storageClassName": class.name, "selector": {"matchLabels": {"marker": name}}},
        });
        let claim = self.claim(&name, marker).await?;
        claim.event("ProvisioningFailed", "elector").await?;
        claim.delete().await?;
        provisioner.until_idle("claims").await
    }

    /// Waits until the provisioner has reconciled every earlier change to a PersistentVolume.
    pub async fn until_volumes_reconciled(&self, provisioner: &Sidecar) -> Result<()> {
        const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
        // The provisioner removes its finalizer from a PV whose policy is `Retain`.
        let annotations = json!({"pv.kubernetes.io/provisioned-by": self.driver_name()});
        let volume =
            self.marker_volume(json!({"metadata": {"annotations": annotations, "finalizers": [FINALIZER]}})).await?;
        volume.until("the finalizer to go", |volume| !has(&volume["metadata"]["finalizers"], FINALIZER)).await?;
        volume.delete().await?;
        provisioner.until_idle("volumes").await
    }

    /// Waits until the attacher has reconciled every earlier change to a VolumeAttachment or a PersistentVolume.
    pub async fn until_attachments_reconciled(&self, attacher: &Sidecar) -> Result<()> {
        const NODE: &str = "unregistered";
        // The attacher finds the PV, and then reports that the node has no CSINode.
        let volume = self.marker_volume(json!({})).await?;
        let attachment = self.attachment(&marker_name(), &volume, NODE).await?;
        attachment.until("the error", |it| text(&it["status"]["attachError"]["message"]).contains(NODE)).await?;
        attachment.delete().await?;
        volume.delete().await?;
        attacher.until_idle("csi-attacher-va").await?;
        attacher.until_idle("csi-attacher-pv").await
    }

    /// A PV that no claim can bind to, and that has no volume in the storage.
    async fn marker_volume(&self, special: Value) -> Result<Object> {
        let name = self.own(&marker_name());
        let spec = json!({
            "storageClassName": name,
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "persistentVolumeReclaimPolicy": "Retain",
            "csi": {"driver": self.driver_name(), "volumeHandle": name},
        });
        self.api.create("PersistentVolume", &name, merged(json!({"spec": spec}), special)).await
    }
}

fn marker_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(1);
    format!("marker-{}", COUNT.fetch_add(1, Ordering::Relaxed))
}
