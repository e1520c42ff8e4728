//! The parts of a cluster that the control plane lacks: nodes, pods, the scheduler, attach-detach and the kubelet.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::json;

use super::{
    action::{Name, Node},
    backend::ZONE,
    end::Kind,
    mirror::is_deleted,
    player::Player,
    volume_actions::handle_of,
};
use crate::api::text;

pub(super) const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

impl Player {
    pub async fn add_node(&mut self, node: Node) -> Result<()> {
        let name = self.qualified(node);
        let earlier = self.storage.lock().old_machines.iter().filter(|id| id.starts_with(&name)).count();
        let machine = format!("{name}{}", earlier + 1);
        let drivers = json!([{"name": self.driver, "nodeID": machine, "topologyKeys": [ZONE]}]);
        self.machines.insert(node, machine);
        self.create("Node", &name, json!({"metadata": {"labels": {ZONE: node}}})).await?;
        self.create("CSINode", &name, json!({"spec": {"drivers": drivers}})).await.map(drop)
    }

    /// Its pods go with it.
    pub async fn remove_node(&mut self, node: Node) -> Result<()> {
        let Some(machine) = self.machines.remove(node) else { return Ok(()) };
        self.storage.lock().old_machines.insert(machine);
        self.delete("Node", &self.qualified(node)).await?;
        self.delete("CSINode", &self.qualified(node)).await?;
        for (claim, _) in self.pods.clone().into_iter().filter(|(_, its)| *its == node) {
            self.stop_pod(claim).await?;
        }
        Ok(())
    }

    /// The scheduler picks only a node that exists, and never changes its choice.
    pub async fn select(&mut self, name: Name, wanted: Node) -> Result<()> {
        let Some(node) =
            [wanted].into_iter().chain(self.machines.keys().copied()).find(|it| self.machines.contains_key(it))
        else {
            return Ok(());
        };
        let annotations = json!({SELECTED_NODE: self.qualified(node)});
        if let Some((_, body)) = self.queued.get_mut(&name) {
            body["metadata"]["annotations"] = annotations;
            return Ok(());
        }
        let claim = self.own(Kind::PersistentVolumeClaim, name);
        if !self.uids.contains_key(&name)
            || claim.is_some_and(|claim| claim["metadata"]["annotations"][SELECTED_NODE].is_string())
        {
            return Ok(());
        }
        self.patch("PersistentVolumeClaim", &name.in_cluster(), json!({"metadata": {"annotations": annotations}})).await
    }

    pub async fn start_pod(&mut self, claim: Name, node: Node) -> Result<()> {
        if !self.machines.contains_key(node) || self.own(Kind::PersistentVolumeClaim, claim).is_none_or(is_deleted) {
            return Ok(());
        }
        let spec = json!({
            "nodeName": self.qualified(node),
            "containers": [{"name": "main", "image": "none"}],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": claim.in_cluster()}}],
            "automountServiceAccountToken": false,
        });
        self.pods.insert(claim, node);
        self.create("Pod", &claim.to_string(), json!({"spec": spec})).await.map(drop)
    }

    pub async fn stop_pod(&mut self, claim: Name) -> Result<()> {
        self.pods.remove(&claim);
        self.delete("Pod", &claim.to_string()).await
    }

    /// Every bound claim's workload writes to its volume.
    pub fn write_data(&self) {
        for claim in self.uids.keys().copied().filter(|claim| self.bound_claim(*claim).is_some()) {
            if let Some(volume) = self.volume_of(claim) {
                self.storage.lock().write(handle_of(volume), claim);
            }
        }
    }

    /// Does what waits for no round, but for a change in the cluster.
    pub async fn react(&mut self) -> Result<()> {
        self.create_queued().await?;
        self.finish_expiries().await?;
        self.attach_and_detach().await?;
        self.grow_file_systems().await
    }

    fn attachment_name(&self, claim: Name, node: Node) -> String {
        self.qualified(format!("{claim}-on-{node}"))
    }

    async fn attach_and_detach(&mut self) -> Result<()> {
        let mut wanted = BTreeMap::new();
        for (claim, node) in &self.pods {
            let name = self.attachment_name(*claim, node);
            if let Some(claim) = self.own(Kind::PersistentVolumeClaim, *claim)
                && claim["status"]["phase"] != "Pending"
            {
                let source = json!({"persistentVolumeName": claim["spec"]["volumeName"]});
                wanted
                    .insert(name, json!({"attacher": self.driver, "nodeName": self.qualified(node), "source": source}));
            }
        }
        for name in self.attachments.clone().iter().filter(|name| !wanted.contains_key(*name)) {
            self.delete("VolumeAttachment", name).await?;
            self.attachments.remove(name);
        }
        for (name, spec) in wanted {
            let is_missing =
                !self.attachments.contains(&name) && self.view.get(Kind::VolumeAttachment, &name).is_none();
            if is_missing && self.create("VolumeAttachment", &name, json!({"spec": spec})).await?.is_some() {
                self.attachments.insert(name);
            }
        }
        Ok(())
    }

    async fn grow_file_systems(&self) -> Result<()> {
        for (name, node) in &self.pods {
            let attachment = self.view.get(Kind::VolumeAttachment, &self.attachment_name(*name, node));
            let Some((claim, volume)) = self.bound_claim(*name).zip(self.volume_of(*name)) else { continue };
            let is_due = claim["status"]["allocatedResourceStatuses"]["storage"] == "NodeResizePending";
            if !is_due || attachment.is_none_or(|attachment| attachment["status"]["attached"] != true) {
                continue;
            }
            if let Ok(stored) = self.storage.lock().volume(handle_of(volume)) {
                stored.file_system_bytes = stored.bytes;
            }
            let status =
                json!({"capacity": volume["spec"]["capacity"], "conditions": null, "allocatedResourceStatuses": null});
            let patch =
                json!({"metadata": {"resourceVersion": claim["metadata"]["resourceVersion"]}, "status": status});
            self.patch("PersistentVolumeClaim", &format!("{}/status", text(&claim["metadata"]["name"])), patch).await?;
        }
        Ok(())
    }
}
