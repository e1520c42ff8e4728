//! Carries out one history's actions in its own namespace.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Result, ensure};
use http::{Method, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    action::{Action, NODES, Name, Node, Source},
    end::Kind,
    history::History,
    mirror::View,
    storage::Storage,
};
use crate::api::{Api, describe, merged, text};

pub(super) struct Player {
    pub history: History,
    pub api: Api,
    pub driver: String,
    pub storage: Arc<Mutex<Storage>>,
    /// The history's objects, as of the last look.
    pub view: View,
    /// Of the claims, snapshots and groups that have been created.
    pub uids: BTreeMap<Name, String>,
    /// The PVs and contents that a person wrote, or gave to another claim or snapshot.
    pub given: BTreeMap<Name, String>,
    /// Objects whose name is still taken. They are created as soon as it is free, as by a StatefulSet.
    pub queued: BTreeMap<Name, (Kind, Value)>,
    /// The node of each claim's pod.
    pub pods: BTreeMap<Name, Node>,
    pub attachments: BTreeSet<String>,
    /// The unbound contents that a backup tool is about to delete.
    pub expiries: BTreeSet<String>,
    /// The ID of the machine that has each node's name.
    pub machines: BTreeMap<Node, String>,
}

impl Player {
    pub fn new(history: History, api: &Api, driver: &str) -> Self {
        let api = api.within(&format!("h{}", history.seed));
        Self {
            storage: Arc::new(Storage::new(&api.namespace, history.setting).into()),
            history,
            api,
            driver: driver.into(),
            view: View::default(),
            uids: BTreeMap::new(),
            given: BTreeMap::new(),
            queued: BTreeMap::new(),
            pods: BTreeMap::new(),
            attachments: BTreeSet::new(),
            expiries: BTreeSet::new(),
            machines: BTreeMap::new(),
        }
    }

    /// Makes the namespace, and those of the classes and nodes that the history needs.
    pub async fn prepare(&mut self) -> Result<()> {
        let setting = self.history.setting;
        self.create("Namespace", &self.api.namespace, json!({})).await?;
        self.replace_class(setting.volume_policy).await?;
        if setting.has_secret {
            self.create("Secret", "secret", json!({"stringData": {"key": "value"}})).await?;
        }
        let takes_snapshots = |it| matches!(it, Action::Snapshot { .. } | Action::Import { .. } | Action::Group(_));
        if self.history.actions().any(takes_snapshots) {
            self.replace_snapshot_classes(setting.snapshot_policy).await?;
        }
        if self.history.actions().any(|it| matches!(it, Action::Select(..) | Action::StartPod(..))) {
            for node in NODES {
                self.add_node(node).await?;
            }
        }
        Ok(())
    }

    /// An action whose object does not exist does nothing.
    pub async fn act(&mut self, action: Action) -> Result<()> {
        match action {
            Action::Claim(claim, source) => self.claim(claim, source).await,
            Action::DeleteClaim(claim) => self.delete_own(Kind::PersistentVolumeClaim, claim).await,
            Action::Select(claim, node) => self.select(claim, node).await,
            Action::Expand(claim) => self.expand(claim).await,
            Action::Class(policy) => self.replace_class(policy).await,
            Action::DeleteClass => self.delete("StorageClass", &self.api.namespace).await,
            Action::VolumePolicy(claim, policy) => {
                self.patch_volume(claim, json!({"spec": {"persistentVolumeReclaimPolicy": policy.to_string()}})).await
            }
            Action::DeleteVolume(claim) => self.delete_volume(claim).await,
            Action::ForceVolume(claim) => {
                self.delete_volume(claim).await?;
                self.patch_volume(claim, json!({"metadata": {"finalizers": null}})).await
            }
            Action::GrowVolume(claim) => self.grow_volume(claim).await,
            Action::Rebind { claim, of } => self.rebind(claim, of).await,
            Action::ImportVolume { claim, of } => self.import_volume(claim, of).await,
            Action::StartPod(claim, node) => self.start_pod(claim, node).await,
            Action::StopPod(claim) => self.stop_pod(claim).await,
            Action::RemoveNode(node) => self.remove_node(node).await,
            Action::ReplaceNode(node) => {
                self.remove_node(node).await?;
                self.add_node(node).await
            }
            Action::Snapshot { snapshot, of } => self.snapshot(snapshot, of).await,
            Action::DeleteSnapshot(snapshot) => self.delete_own(Kind::VolumeSnapshot, snapshot).await,
            Action::SnapshotClass(policy) => self.replace_snapshot_classes(policy).await,
            Action::DeleteSnapshotClass => self.delete_snapshot_classes().await,
            Action::ContentPolicy(snapshot, policy) => self.set_content_policy(snapshot, policy).await,
            Action::DeleteContent(snapshot) => self.delete_content(snapshot).await,
            Action::Import { snapshot, of, policy, class } => self.import(snapshot, of, policy, class).await,
            Action::Expire { content, of } => self.expire(content, of).await,
            Action::Repoint { snapshot, of } => self.repoint(snapshot, of).await,
            Action::Group(group) => self.group(group).await,
            Action::DeleteGroup(group) => self.delete_own(Kind::VolumeGroupSnapshot, group).await,
            Action::DeleteMember(group) => self.delete_member(group).await,
            Action::DeleteSecret => self.delete("Secret", "secret").await,
            Action::DeleteEverything => self.delete_everything().await,
            Action::DeleteNamespace => {
                // Kubernetes' own controller begins only after five seconds, in the middle of another round.
                self.delete("Namespace", &self.api.namespace).await?;
                self.delete("Secret", "secret").await?;
                self.delete_everything().await
            }
            Action::Fault(call, fault) => {
                self.storage.lock().faults.insert(call, fault);
                Ok(())
            }
            Action::Heal => {
                self.storage.lock().heal();
                Ok(())
            }
        }
    }

    async fn claim(&mut self, claim: Name, source: Source) -> Result<()> {
        let snapshot = |name| json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": name});
        let source = match source {
            Source::Empty => Value::Null,
            Source::Claim(source) => json!({"kind": "PersistentVolumeClaim", "name": source.in_cluster()}),
            Source::Snapshot(source) => snapshot(source.in_cluster()),
            Source::Member(group) => snapshot(self.member_of(group).unwrap_or("absent".into())),
        };
        self.queue_claim(claim, json!({"dataSource": source})).await
    }

    async fn delete_everything(&mut self) -> Result<()> {
        self.queued.clear();
        for claim in self.pods.clone().into_keys() {
            self.stop_pod(claim).await?;
        }
        for kind in [Kind::VolumeGroupSnapshot, Kind::VolumeSnapshot, Kind::PersistentVolumeClaim] {
            if self.view.all(kind).next().is_some() {
                self.send(Method::DELETE, &self.api.collection(&kind.to_string()), &json!({})).await?;
            }
        }
        Ok(())
    }

    pub async fn queue(&mut self, kind: Kind, name: Name, body: Value) -> Result<()> {
        self.queued.insert(name, (kind, body));
        self.create_queued().await
    }

    pub async fn create_queued(&mut self) -> Result<()> {
        for (name, (kind, body)) in self.queued.clone() {
            if self.view.get(kind, &name.in_cluster()).is_none()
                && let Some(created) = self.create(&kind.to_string(), &name.in_cluster(), body).await?
            {
                self.uids.insert(name, text(&created["metadata"]["uid"]).into());
                self.queued.remove(&name);
            }
        }
        Ok(())
    }

    /// The claim, snapshot or group, unless it is gone or another has its name.
    pub fn own(&self, kind: Kind, name: Name) -> Option<&Value> {
        self.view.with_uid(kind, self.uids.get(&name)?)
    }

    async fn delete_own(&mut self, kind: Kind, name: Name) -> Result<()> {
        self.queued.remove(&name);
        let Some(uid) = self.uids.get(&name) else { return Ok(()) };
        let path = self.api.object(&kind.to_string(), &name.in_cluster()).path;
        self.send(Method::DELETE, &path, &json!({"preconditions": {"uid": uid}})).await.map(drop)
    }

    /// The name of one of the history's cluster-wide objects.
    pub fn qualified(&self, name: impl std::fmt::Display) -> String {
        format!("{}.{name}", self.api.namespace)
    }

    pub async fn create(&self, kind: &str, name: &str, body: Value) -> Result<Option<Value>> {
        let body = merged(json!({"apiVersion": describe(kind).0, "kind": kind, "metadata": {"name": name}}), body);
        self.send(Method::POST, &self.api.collection(kind), &body).await
    }

    pub async fn patch(&self, kind: &str, name: &str, patch: Value) -> Result<()> {
        self.send(Method::PATCH, &self.api.object(kind, name).path, &patch).await.map(drop)
    }

    pub async fn delete(&self, kind: &str, name: &str) -> Result<()> {
        self.send(Method::DELETE, &self.api.object(kind, name).path, &json!({"gracePeriodSeconds": 0})).await.map(drop)
    }

    /// Gives nothing if the state of the cluster rules the request out, which is part of the history.
    async fn send(&self, method: Method, path: &str, body: &Value) -> Result<Option<Value>> {
        let (status, reply) = self.api.send(method.clone(), path, Some(body)).await?;
        let is_ruled_out = [StatusCode::NOT_FOUND, StatusCode::CONFLICT, StatusCode::FORBIDDEN].contains(&status);
        ensure!(status.is_success() || is_ruled_out, "{method} {path}: {status}: {}", reply["message"]);
        Ok(status.is_success().then_some(reply))
    }
}
