//! The objects that scenarios begin with. Each takes a JSON merge patch of what is special about it.

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    api::{Object, merged, text},
    driver::PluginService,
    roles::Role,
    world::World,
};

impl World {
    /// The class that claims use unless they name another.
    pub async fn class(&self, special: Value) -> Result<Object> {
        self.named_class("class", special).await
    }

    pub async fn named_class(&self, name: &str, special: Value) -> Result<Object> {
        let class = json!({"provisioner": self.driver_name(), "allowVolumeExpansion": true});
        self.api.create("StorageClass", &self.own(name), merged(class, special)).await
    }

    pub async fn attributes_class(&self, name: &str, parameters: Value) -> Result<Object> {
        self.api
            .create(
                "VolumeAttributesClass",
                &self.own(name),
                merged(json!({"driverName": self.driver_name()}), json!({"parameters": parameters})),
            )
            .await
    }

    pub async fn claim(&self, name: &str, special: Value) -> Result<Object> {
        let spec = json!({"storageClassName": self.own("class"), "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        self.api.create("PersistentVolumeClaim", name, merged(json!({"spec": spec}), special)).await
    }

    /// Waits until the claim is bound, and gives its PV.
    pub async fn bound(&self, claim: &Object) -> Result<Object> {
        Ok(self.api.object(
            "PersistentVolume",
            text(&claim.until_field("/status/phase", "Bound").await?["spec"]["volumeName"]),
        ))
    }

    /// The PV that the claim would get.
    pub async fn future_volume(&self, claim: &Object) -> Result<Object> {
        Ok(self.api.object("PersistentVolume", &format!("pvc-{}", claim.uid().await?)))
    }

    /// A volume in the storage with the ID `id-NAME`, and a PV for it that no provisioner made.
    pub async fn volume(&self, name: &str, special: Value) -> Result<Object> {
        let spec = json!({"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "csi": {"driver": self.driver_name(), "volumeHandle": format!("id-{name}")}});
        let mut volume = merged(json!({"spec": spec}), special);
        if ["awsElasticBlockStore", "rbd"].iter().any(|source| volume["spec"][source].is_object()) {
            volume["spec"]["csi"].take();
        }
        if let Some(handle) = volume["spec"]["csi"]["volumeHandle"].as_str() {
            self.driver.storage().add(handle, 1 << 30)?;
        }
        self.api.create("PersistentVolume", &self.own(name), volume).await
    }

    /// A claim that is bound to such a volume. `special` is for the PV.
    pub async fn bound_claim(&self, name: &str, special: Value) -> Result<(Object, Object)> {
        let spec = json!({"storageClassName": self.own("class"), "claimRef": {"namespace": self.name, "name": name}});
        let volume = self.volume(name, merged(json!({"spec": spec}), special)).await?;
        let claim = self.claim(name, json!({"spec": {"volumeName": volume.name}})).await?;
        self.bound(&claim).await?;
        Ok((claim, volume))
    }

    pub async fn attachment(&self, name: &str, volume: &Object, node: &str) -> Result<Object> {
        self.attachment_of(name, json!({"persistentVolumeName": volume.name}), node).await
    }

    pub async fn attachment_of(&self, name: &str, source: Value, node: &str) -> Result<Object> {
        let spec =
            merged(json!({"attacher": self.driver_name(), "nodeName": self.own(node)}), json!({"source": source}));
        self.api.create("VolumeAttachment", &self.own(name), json!({"spec": spec})).await
    }

    /// A CSINode on which the driver has the node ID `id-NAME`.
    pub async fn csi_node(&self, name: &str, keys: &[&str]) -> Result<Object> {
        let drivers = json!([{"name": self.driver_name(), "nodeID": format!("id-{name}"), "topologyKeys": keys}]);
        self.api.create("CSINode", &self.own(name), json!({"spec": {"drivers": drivers}})).await
    }

    /// Has the driver report topology, and gives a topology key that no other scenario uses.
    pub fn enable_topology(&self) -> String {
        self.driver.storage().services.insert(PluginService::VolumeAccessibilityConstraints);
        format!("{}.outrigger.test/zone", self.name)
    }

    /// A Node with one topology label, and its CSINode.
    pub async fn node(&self, name: &str, key: &str, zone: &str) -> Result<[Object; 2]> {
        let node = self.api.create("Node", &self.own(name), json!({"metadata": {"labels": {key: zone}}})).await?;
        Ok([node, self.csi_node(name, &[key]).await?])
    }

    /// A Secret whose one key is `key`, which the controllers may read.
    pub async fn secret(&self, name: &str, value: &str) -> Result<Object> {
        for role in Role::ALL.into_iter().chain([Role::Snapshotter]) {
            self.grant(role, "secrets", "get").await?;
        }
        self.api.create("Secret", name, json!({"stringData": {"key": value}})).await
    }

    /// A pod with one volume, mounted at `/data`.
    pub async fn pod(&self, name: &str, volume: Value, arguments: &[&str], special: Value) -> Result<Object> {
        self.api.object("ServiceAccount", "default").until("the default account", |_| true).await?;
        let container = json!({"name": "main", "image": crate::cluster::IMAGE, "args": arguments, "volumeMounts": [{"name": "data", "mountPath": "/data"}]});
        let spec = json!({
            "containers": [container],
            "volumes": [merged(json!({"name": "data"}), volume)],
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "automountServiceAccountToken": false,
        });
        self.api.create("Pod", name, merged(json!({"spec": spec}), special)).await
    }
}
