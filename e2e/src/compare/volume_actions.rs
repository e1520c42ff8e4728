//! What people do to claims, PVs and StorageClasses.

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    action::{Name, Policy},
    end::Kind,
    mirror::is_deleted,
    player::Player,
    storage::GIB,
};
use crate::api::{merged, text};

/// Every size in a history is a whole number of GiB.
pub(super) fn gibibytes(quantity: &Value) -> i64 {
    text(quantity).trim_end_matches("Gi").parse().unwrap_or_default()
}

impl Player {
    pub async fn replace_class(&self, policy: Policy) -> Result<()> {
        let mode = if self.history.setting.waits_for_pods { "WaitForFirstConsumer" } else { "Immediate" };
        let class = json!({
            "provisioner": self.driver,
            "reclaimPolicy": policy.to_string(),
            "volumeBindingMode": mode,
            "allowVolumeExpansion": true,
            "parameters": self.secret_parameters(&["provisioner"]),
        });
        self.delete("StorageClass", &self.api.namespace).await?;
        self.create("StorageClass", &self.api.namespace, class).await.map(drop)
    }

    pub fn secret_parameters(&self, uses: &[&str]) -> Value {
        let mut parameters = json!({});
        for usage in uses.iter().filter(|_| self.history.setting.has_secret) {
            parameters[format!("csi.storage.k8s.io/{usage}-secret-name")] = "secret".into();
            parameters[format!("csi.storage.k8s.io/{usage}-secret-namespace")] = json!(self.api.namespace);
        }
        parameters
    }

    pub async fn queue_claim(&mut self, claim: Name, special: Value) -> Result<()> {
        let spec = json!({
            "storageClassName": self.api.namespace,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}},
        });
        let labels = json!({"grouped": (claim.letter != 'c').to_string()});
        let body = json!({"metadata": {"labels": labels}, "spec": merged(spec, special)});
        self.queue(Kind::PersistentVolumeClaim, claim, body).await
    }

    pub async fn expand(&self, name: Name) -> Result<()> {
        let Some(claim) = self.bound_claim(name) else { return Ok(()) };
        let size = format!("{}Gi", gibibytes(&claim["spec"]["resources"]["requests"]["storage"]) + 1);
        let patch = json!({"spec": {"resources": {"requests": {"storage": size}}}});
        self.patch("PersistentVolumeClaim", &name.in_cluster(), patch).await
    }

    pub fn bound_claim(&self, name: Name) -> Option<&Value> {
        self.own(Kind::PersistentVolumeClaim, name).filter(|claim| claim["status"]["phase"] == "Bound")
    }

    /// The PV that was made for the claim, or given to it. People leave orphans alone.
    pub fn volume_of(&self, claim: Name) -> Option<&Value> {
        let name = self.given.get(&claim).cloned().or_else(|| Some(format!("pvc-{}", self.uids.get(&claim)?)))?;
        self.view.get(Kind::PersistentVolume, &name).filter(|volume| !is_orphan(volume))
    }

    pub async fn patch_volume(&self, claim: Name, patch: Value) -> Result<()> {
        let Some(volume) = self.volume_of(claim) else { return Ok(()) };
        self.patch("PersistentVolume", text(&volume["metadata"]["name"]), patch).await
    }

    pub async fn delete_volume(&self, claim: Name) -> Result<()> {
        let Some(volume) = self.volume_of(claim) else { return Ok(()) };
        self.delete("PersistentVolume", text(&volume["metadata"]["name"])).await
    }

    pub async fn grow_volume(&self, claim: Name) -> Result<()> {
        let Some(volume) = self.volume_of(claim) else { return Ok(()) };
        let size = gibibytes(&volume["spec"]["capacity"]["storage"]) + 1;
        if let Ok(stored) = self.storage.lock().volume(handle_of(volume)) {
            stored.bytes = stored.bytes.max(size * GIB);
            stored.file_system_bytes = stored.bytes;
        }
        self.patch_volume(claim, json!({"spec": {"capacity": {"storage": format!("{size}Gi")}}})).await
    }

    pub async fn rebind(&mut self, claim: Name, of: Name) -> Result<()> {
        let is_free = |volume: &&Value| {
            volume["status"]["phase"] == "Released"
                && volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
                && !is_deleted(volume)
        };
        let Some(volume) = self.volume_of(of).filter(is_free).cloned() else { return Ok(()) };
        let reference = json!({"name": claim.in_cluster(), "uid": null, "resourceVersion": null});
        self.patch_volume(of, json!({"spec": {"claimRef": reference}})).await?;
        self.claim_volume(claim, text(&volume["metadata"]["name"]), &volume).await
    }

    pub async fn import_volume(&mut self, claim: Name, of: Name) -> Result<()> {
        let Some(volume) = self.volume_of(of).cloned() else { return Ok(()) };
        let name = self.qualified(format!("imported-{claim}"));
        let reference = json!({"name": claim.in_cluster(), "uid": null, "resourceVersion": null});
        let spec =
            merged(volume["spec"].clone(), json!({"claimRef": reference, "persistentVolumeReclaimPolicy": "Retain"}));
        self.create("PersistentVolume", &name, json!({"spec": spec})).await?;
        self.claim_volume(claim, &name, &volume).await
    }

    async fn claim_volume(&mut self, claim: Name, name: &str, volume: &Value) -> Result<()> {
        self.given.insert(claim, name.into());
        self.queue_claim(claim, json!({"volumeName": name, "resources": {"requests": volume["spec"]["capacity"]}}))
            .await
    }
}

pub(super) fn handle_of(volume: &Value) -> &str {
    text(&volume["spec"]["csi"]["volumeHandle"])
}

pub(super) fn is_orphan(volume: &Value) -> bool {
    volume["metadata"]["labels"]["journal.outrigger/orphan"] == "true"
}
