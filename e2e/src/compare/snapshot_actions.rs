//! What people and backup tools do to snapshots, groups, their contents and their classes.

use anyhow::Result;
use serde_json::{Value, json};

use super::{
    action::{Action, ImportClass, Name, Origin, Policy},
    end::Kind,
    mirror::is_deleted,
    player::Player,
};
use crate::api::text;

const CONTENT: &str = "VolumeSnapshotContent";

impl Player {
    pub async fn replace_snapshot_classes(&self, policy: Policy) -> Result<()> {
        let class = |uses| json!({"driver": self.driver, "deletionPolicy": policy.to_string(), "parameters": self.secret_parameters(uses)});
        self.delete_snapshot_classes().await?;
        self.create("VolumeSnapshotClass", &self.api.namespace, class(&["snapshotter", "snapshotter-list"])).await?;
        if self.history.actions().any(|action| matches!(action, Action::Group(_))) {
            self.create("VolumeGroupSnapshotClass", &self.api.namespace, class(&["group-snapshotter"])).await?;
        }
        Ok(())
    }

    pub async fn delete_snapshot_classes(&self) -> Result<()> {
        self.delete("VolumeSnapshotClass", &self.api.namespace).await?;
        self.delete("VolumeGroupSnapshotClass", &self.api.namespace).await
    }

    pub async fn snapshot(&mut self, snapshot: Name, of: Name) -> Result<()> {
        let source = json!({"persistentVolumeClaimName": of.in_cluster()});
        let spec = json!({"source": source, "volumeSnapshotClassName": self.api.namespace});
        self.queue(Kind::VolumeSnapshot, snapshot, json!({"spec": spec})).await
    }

    pub async fn group(&mut self, group: Name) -> Result<()> {
        let source = json!({"selector": {"matchLabels": {"grouped": "true"}}});
        let spec = json!({"source": source, "volumeGroupSnapshotClassName": self.api.namespace});
        self.queue(Kind::VolumeGroupSnapshot, group, json!({"spec": spec})).await
    }

    /// The name of the content that was made for the snapshot, or given to it.
    fn content_name(&self, snapshot: Name) -> Option<String> {
        self.given.get(&snapshot).cloned().or_else(|| Some(format!("snapcontent-{}", self.uids.get(&snapshot)?)))
    }

    pub async fn set_content_policy(&self, snapshot: Name, policy: Policy) -> Result<()> {
        let Some(name) = self.content_name(snapshot) else { return Ok(()) };
        self.patch(CONTENT, &name, json!({"spec": {"deletionPolicy": policy.to_string()}})).await
    }

    pub async fn delete_content(&self, snapshot: Name) -> Result<()> {
        let Some(name) = self.content_name(snapshot) else { return Ok(()) };
        self.delete(CONTENT, &name).await
    }

    /// The content of the group's member for the claim whose name comes first.
    fn member_content(&self, group: Name) -> Option<&Value> {
        let group = self.uids.get(&group)?;
        self.uids.values().find_map(|claim| {
            let handle = self.qualified(format!("groupsnapshot-{group}/{}", self.qualified(format!("pvc-{claim}"))));
            let mut contents = self.view.all(Kind::VolumeSnapshotContent);
            contents
                .find(|it| it["status"]["snapshotHandle"] == handle && it["spec"]["source"]["volumeHandle"].is_string())
        })
    }

    /// The name of that member.
    pub fn member_of(&self, group: Name) -> Option<String> {
        Some(text(&self.member_content(group)?["spec"]["volumeSnapshotRef"]["name"]).into())
    }

    pub async fn delete_member(&self, group: Name) -> Result<()> {
        let Some(member) = self.member_of(group) else { return Ok(()) };
        self.delete("VolumeSnapshot", &member).await
    }

    /// A person knows a handle only if a content shows it, or once did.
    fn handle(&self, origin: Origin) -> Option<String> {
        let content = match origin {
            Origin::Backup => return Some(self.qualified("backup")),
            Origin::Missing => return Some(self.qualified("missing")),
            Origin::Member(group) => self.member_content(group)?,
            Origin::Snapshot(snapshot) => {
                let name = self.content_name(snapshot)?;
                let removed = self.view.removed.iter().map(|(_, object)| object.as_ref());
                self.view.all(Kind::VolumeSnapshotContent).chain(removed).find(|it| it["metadata"]["name"] == name)?
            }
        };
        snapshot_handle(content).map(String::from)
    }

    async fn import_content(
        &mut self,
        name: Name,
        handle: &str,
        policy: Policy,
        class: Option<&str>,
    ) -> Result<String> {
        let content = self.qualified(format!("imported-{name}"));
        let spec = json!({
            "driver": self.driver,
            "deletionPolicy": policy.to_string(),
            "source": {"snapshotHandle": handle},
            "volumeSnapshotClassName": class,
            "volumeSnapshotRef": {"namespace": self.api.namespace, "name": name.in_cluster()},
        });
        self.create(CONTENT, &content, json!({"spec": spec})).await?;
        self.given.insert(name, content.clone());
        Ok(content)
    }

    pub async fn import(&mut self, snapshot: Name, of: Origin, policy: Policy, class: ImportClass) -> Result<()> {
        let Some(handle) = self.handle(of) else { return Ok(()) };
        let class = match class {
            ImportClass::None => None,
            ImportClass::Usual => Some(self.api.namespace.clone()),
            ImportClass::Absent => Some("absent".into()),
        };
        let content = self.import_content(snapshot, &handle, policy, class.as_deref()).await?;
        let spec = json!({"source": {"volumeSnapshotContentName": content}, "volumeSnapshotClassName": class});
        self.queue(Kind::VolumeSnapshot, snapshot, json!({"spec": spec})).await
    }

    /// The content is deleted once it has its finalizer: see [`Self::react`].
    pub async fn expire(&mut self, name: Name, of: Origin) -> Result<()> {
        let Some(handle) = self.handle(of) else { return Ok(()) };
        let content = self.import_content(name, &handle, Policy::Delete, None).await?;
        self.expiries.insert(content);
        Ok(())
    }

    pub async fn finish_expiries(&mut self) -> Result<()> {
        for name in self.expiries.clone() {
            let content = self.view.get(Kind::VolumeSnapshotContent, &name);
            if content.is_some_and(|content| content["metadata"]["finalizers"].is_array()) {
                self.delete(CONTENT, &name).await?;
                self.expiries.remove(&name);
            }
        }
        Ok(())
    }

    /// Only an import can be given to another snapshot. Its reference gets the new UID too, if that is known.
    pub async fn repoint(&mut self, snapshot: Name, of: Name) -> Result<()> {
        let Some(name) = self.given.get(&of).cloned() else { return Ok(()) };
        let is_free = |content: &Value| {
            !is_deleted(content)
                && self
                    .view
                    .with_uid(Kind::VolumeSnapshot, text(&content["spec"]["volumeSnapshotRef"]["uid"]))
                    .is_none()
        };
        if !self.view.get(Kind::VolumeSnapshotContent, &name).is_some_and(is_free) {
            return Ok(());
        }
        self.given.insert(snapshot, name.clone());
        let spec = json!({"source": {"volumeSnapshotContentName": name}});
        self.queue(Kind::VolumeSnapshot, snapshot, json!({"spec": spec})).await?;
        let reference = json!({"name": snapshot.in_cluster(), "uid": self.uids.get(&snapshot)});
        self.patch(CONTENT, &name, json!({"spec": {"volumeSnapshotRef": reference}})).await
    }
}

pub(super) fn snapshot_handle(content: &Value) -> Option<&str> {
    content["status"]["snapshotHandle"].as_str().or(content["spec"]["source"]["snapshotHandle"].as_str())
}
