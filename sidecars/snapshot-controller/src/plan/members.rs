//! The VolumeSnapshots and contents that stand for the snapshots of a group.

use std::{
    ops::ControlFlow::{Break, Continue},
    sync::Arc,
};

use aws_lc_rs::digest::{SHA256, digest};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use outrigger_common::{
    cluster::Key,
    snapshot::{
        MemberInfo, kind,
        names::{self, GROUP_HANDLE, finalizer},
    },
    text::hex,
};
use serde_json::{Value, json};

use super::{
    create::annotate_secret,
    status,
    step::{Report, Request, Step},
    view::{Flow, View},
};
use crate::{
    family::Family,
    records::{Content, ContentSource, Record, Snapshot, Volume, index},
    resource::{Resource, Target},
};

/// Goes on once each snapshot that the driver has reported for a dynamic group has its pair of objects.
pub fn make(view: &View, group: &Snapshot, content: &Content) -> Flow {
    let Some((details, handle)) = content.group.as_deref().zip(content.group_handle()) else { return Continue(()) };
    for info in &details.members {
        Member { view, group, content, handle, info, hash: hash(&group.meta.uid, &info.volume_handle) }.make()?;
    }
    Continue(())
}

/// Goes on once a member's content shows what its group's content does, where [`make`] does not see to that: the
/// VolumeGroupSnapshot has gone, or the group's content has no entry for the member.
pub fn follow_group(view: &View, snapshot: &Snapshot, content: &Content) -> Flow {
    let is_member = content.is_in_group() && content.source == ContentSource::Dynamic;
    let Some(handle) = content.group_handle().filter(|_| is_member) else { return Continue(()) };
    let groups = view.by_index(Resource::Content(Family::Group), &index::handle(&content.driver, handle));
    for group in groups.filter_map(Record::content) {
        let mut entries = group.group.iter().flat_map(|details| &details.members);
        let entry = entries.find(|entry| content.handle.as_deref() == Some(&entry.snapshot_handle));
        let owner = view.known(&Resource::Snapshot(Family::Group).object(&group.snapshot)).and_then(Record::snapshot);
        if entry.is_some() && owner.is_some_and(|owner| group.names(&owner) && !owner.meta.is_deleting) {
            continue;
        }
        let status = missing_status(content, &group, entry.unwrap_or(&MemberInfo::default()));
        if !status.is_null() {
            let if_refused = Report::event(snapshot.words().reasons.status_refused);
            return Break(Step::write(content.target(), Request::status(&content.meta, &status), if_refused));
        }
    }
    Continue(())
}

/// What a group's content, and its entry `info`, add to the status of a member's content. A driver may give the
/// readiness and the time for the group alone. Nothing is taken back that csi-snapshotter has learnt.
fn missing_status(content: &Content, group: &Content, info: &MemberInfo) -> Value {
    let mut status = Value::Null;
    if content.handle.is_none() && !info.snapshot_handle.is_empty() {
        status["snapshotHandle"] = json!(info.snapshot_handle);
    }
    if content.group_handle().is_none() {
        status["volumeGroupSnapshotHandle"] = json!(group.group_handle());
    }
    let time = info.creation_time.or(group.creation_time.and_then(|seconds| seconds.checked_mul(1_000_000_000)));
    if content.creation_time.is_none() && time.is_some() {
        status["creationTime"] = json!(time);
    }
    if content.restore_size.is_none() && info.restore_size.is_some() {
        status["restoreSize"] = json!(info.restore_size);
    }
    let ready_to_use = info.ready_to_use.max(group.ready_to_use);
    if content.ready_to_use < ready_to_use {
        status["readyToUse"] = json!(ready_to_use);
        if ready_to_use == Some(true) && content.error.is_some() {
            status["error"] = Value::Null;
        }
    }
    status
}

/// The VolumeGroupSnapshotContent that has the snapshot of this VolumeSnapshotContent, if it is for the same namespace.
pub fn group_content(view: &View, snapshot: &Snapshot, content: &Content) -> Option<Arc<Content>> {
    let handle = content.group_handle().filter(|_| snapshot.family == Family::Single)?;
    view.by_index(Resource::Content(Family::Group), &index::handle(&content.driver, handle))
        .filter_map(Record::content)
        .filter(|group| group.snapshot.namespace() == snapshot.meta.key.namespace())
        .filter(|group| !has_outlived_its_group(view, group))
        .find(|group| snapshot.membership.as_ref().is_none_or(|membership| membership.group == group.snapshot))
}

/// A retained VolumeGroupSnapshotContent has the same handle as the one that imports the group again. A member that
/// joined the deleted group would be unknown to the new one, whose deletion would then not wait for its restores.
fn has_outlived_its_group(view: &View, content: &Content) -> bool {
    let group = view.known(&Resource::Snapshot(Family::Group).object(&content.snapshot)).and_then(Record::snapshot);
    content.is_marked && !group.is_some_and(|group| content.names(&group))
}

/// Makes the group the owner of an imported member.
pub fn adopt(view: &View, snapshot: &Snapshot, group_content: &Content) -> Flow {
    let Some(membership) = snapshot.membership.as_ref().filter(|it| it.owner_uid.is_none() && snapshot.is_imported())
    else {
        return Continue(());
    };
    let target = Resource::Snapshot(Family::Group).object(&group_content.snapshot);
    let is_bound = |group: &Arc<Snapshot>| group_content.names(group) && !group.meta.is_deleting;
    if !view.known(&target).and_then(Record::snapshot).as_ref().is_some_and(is_bound) {
        return Continue(());
    }
    // The garbage collector deletes a VolumeSnapshot whose owner is gone.
    let Some(group) = view.fresh(&target)?.and_then(Record::snapshot).filter(is_bound) else { return Continue(()) };
    let owners = [&membership.other_owners[..], &[owner(view, &group)]].concat();
    let request = Request::patch(&snapshot.meta, json!({"metadata": {"ownerReferences": owners}}));
    Break(Step::write(snapshot.target(), request, Report::event(snapshot.words().reasons.bind_failed)))
}

fn owner(view: &View, group: &Snapshot) -> OwnerReference {
    let kind = view.settings.kind(Resource::Snapshot(Family::Group));
    OwnerReference {
        api_version: kind.api_version.into(),
        kind: kind.name.into(),
        name: group.meta.key.name().into(),
        uid: group.meta.uid.to_string(),
        ..OwnerReference::default()
    }
}

fn hash(group_uid: &str, volume_handle: &str) -> String {
    hex(digest(&SHA256, format!("{group_uid}{volume_handle}").as_bytes()).as_ref())
}

/// One entry of a group's `volumeSnapshotInfoList`.
struct Member<'a> {
    view: &'a View<'a>,
    group: &'a Snapshot,
    /// The group's content, and the handle in its status.
    content: &'a Content,
    handle: &'a str,
    info: &'a MemberInfo,
    /// The end of the names of both objects.
    hash: String,
}

impl Member<'_> {
    /// The VolumeSnapshot comes first, so that its content is bound and protected from its creation.
    fn make(&self) -> Flow {
        let key = Key::new(self.group.meta.key.namespace(), &format!("snapshot-{}", self.hash));
        let target = Resource::Snapshot(Family::Single).object(&key);
        let name = format!("{}{}", Family::Single.words().content_prefix, self.hash);
        let content_target = Resource::Content(Family::Single).object(&name.as_str().into());
        let content = self.view.known(&content_target).and_then(Record::content);
        // Once the group is ready, one half of a member is made again only for the sake of the other.
        let is_new = !self.group.is_ready();
        let Some(snapshot) = self.view.known(&target).and_then(Record::snapshot) else {
            let is_awaited = content.is_some_and(|content| content.snapshot == key && !content.meta.is_deleting);
            return if is_new || is_awaited { self.create(target, self.new_snapshot(&key)?) } else { Continue(()) };
        };
        // Backup tools free a member by removing its owner. It still follows the group.
        if !snapshot.is_owned_by(self.group) && !content.as_ref().is_some_and(|content| content.names(&snapshot)) {
            return self.fail_if_new(&format!("the VolumeSnapshot {key} exists, and does not belong to the group"));
        }
        let Some(content) = content else {
            if !is_new && (snapshot.meta.is_deleting || snapshot.content_target() != content_target) {
                return Continue(());
            }
            let content = self.new_content(&snapshot, &content_target.key)?;
            return self.create(content_target, content);
        };
        if content.snapshot != key {
            return self.fail_if_new(&format!("the VolumeSnapshotContent {name} is bound to another VolumeSnapshot"));
        }
        // The VolumeSnapshot has been made again, or upstream's controller has stopped before binding the content.
        if !content.names(&snapshot) {
            self.view.fresh(&target)?;
            let patch = json!({"spec": {"volumeSnapshotRef": {"uid": snapshot.meta.uid}}});
            return self.write(content_target, Request::patch(&content.meta, patch));
        }
        let status = missing_status(&content, self.content, self.info);
        if status.is_null() {
            Continue(())
        } else {
            self.write(content_target, Request::status(&content.meta, &status))
        }
    }

    fn new_snapshot(&self, key: &Key) -> Flow<Value> {
        let claim = self.volume()?.and_then(|volume| volume.claim.clone()).unwrap_or_default();
        Continue(json!({
            "apiVersion": kind::SNAPSHOT.api_version,
            "kind": kind::SNAPSHOT.name,
            "metadata": {
                "name": key.name(),
                "namespace": key.namespace(),
                "ownerReferences": [owner(self.view, self.group)],
                "finalizers": [finalizer::IN_GROUP, finalizer::SOURCE],
            },
            "spec": {"source": {"persistentVolumeClaimName": claim.name()}},
        }))
    }

    fn new_content(&self, snapshot: &Snapshot, name: &Key) -> Flow<Value> {
        let (key, uid) = (&snapshot.meta.key, &snapshot.meta.uid);
        let mut content = json!({
            "apiVersion": kind::CONTENT.api_version,
            "kind": kind::CONTENT.name,
            "metadata": {
                "name": name.as_str(),
                "annotations": {GROUP_HANDLE: self.handle},
                "finalizers": [names::CONTENT.finalizer],
            },
            "spec": {
                "driver": self.content.driver,
                "deletionPolicy": self.content.policy,
                "source": {"volumeHandle": self.info.volume_handle},
                "volumeSnapshotRef":
                    {"kind": kind::SNAPSHOT.name, "namespace": key.namespace(), "name": key.name(), "uid": uid},
            },
        });
        if let Some(volume) = self.volume()? {
            content["spec"]["sourceVolumeMode"] = json!(volume.mode);
        }
        let secret = self.content.group.as_ref().and_then(|group| group.secret.as_ref());
        annotate_secret(&mut content, &names::CONTENT, secret);
        Continue(content)
    }

    /// The one PV that has the entry's volume.
    fn volume(&self) -> Flow<Option<Arc<Volume>>> {
        let index_key = index::handle(&self.content.driver, &self.info.volume_handle);
        let mut volumes = self.view.by_index(Resource::Volume, &index_key).filter_map(Record::volume);
        match (volumes.next(), volumes.next()) {
            (Some(volume), None) if volume.claim.is_some() => Continue(Some(volume)),
            (first, second) => {
                self.view.sync(Resource::Volume)?;
                Continue(first.filter(|_| second.is_none()))
            }
        }
    }

    fn create(&self, target: Target, object: Value) -> Flow {
        self.view.fresh(&self.group.target())?;
        self.write(target, Request::Create(object))
    }

    fn write(&self, target: Target, request: Request) -> Flow {
        Break(Step::write(target, request, self.report()))
    }

    fn fail_if_new(&self, cause: &str) -> Flow {
        if self.group.is_ready() {
            return Continue(());
        }
        Break(status::fail(self.view, self.group, self.report(), &format!("Cannot create a member: {cause}")))
    }

    /// Trouble with one member does not take a group's readiness back.
    fn report(&self) -> Report {
        let reason = self.group.words().reasons.creation_failed;
        if self.group.is_ready() { Report::event(reason) } else { Report::status(reason) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_member_is_named_by_the_sha_256_of_the_uid_and_the_volume() {
        assert_eq!(super::hash("a", "bc"), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
    }
}
