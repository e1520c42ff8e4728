//! Reduces the API's contents and classes to what the planner needs.

use std::sync::Arc;

use jiff::Timestamp;
use outrigger_common::{
    cluster::{ObjectMeta, fingerprint},
    snapshot::{
        DeletionPolicy, SnapshotClass, SnapshotRef, VolumeGroupSnapshotContent, VolumeSnapshotContent,
        names::{GROUP_HANDLE, MANAGED_BY},
    },
};

use crate::{
    content::{CALL_ENDED, Content, Source},
    plan::Class,
    status::Status,
};

/// Which contents an instance serves.
#[derive(Clone, Debug)]
pub struct Scope {
    pub driver: Arc<str>,
    /// Only with `--node-deployment`.
    pub node: Option<String>,
}

/// The fields that the specs of both kinds have.
struct Spec {
    driver: String,
    source: Source,
    owner: SnapshotRef,
    class: Option<String>,
    policy: DeletionPolicy,
}

impl Scope {
    /// None if the content is not this instance's, or has no source.
    pub fn content(&self, object: VolumeSnapshotContent) -> Option<Content> {
        let VolumeSnapshotContent { metadata, spec, status } = object;
        let status = status.map(|status| Status {
            handle: status.snapshot_handle,
            ready_to_use: status.ready_to_use,
            creation_time: status.creation_time.and_then(|time| Timestamp::from_nanosecond(time.into()).ok()),
            restore_size: status.restore_size,
            group_handle: status.volume_group_snapshot_handle,
            members: Vec::new(),
            error: status.error,
        });
        // The members that older snapshot controllers made have no annotation.
        let is_member = metadata.annotation(GROUP_HANDLE).is_some()
            || status.as_ref().is_some_and(|status| status.group_handle.is_some());
        let source = match (spec.source.snapshot_handle, spec.source.volume_handle) {
            (Some(handle), _) => Source::Snapshot(handle),
            (None, Some(_)) if is_member => Source::GroupMember,
            (None, volume) => Source::Volume(volume?),
        };
        let (owner, class) = (spec.volume_snapshot_ref, spec.volume_snapshot_class_name);
        self.reduce(metadata, Spec { driver: spec.driver, source, owner, class, policy: spec.deletion_policy }, status)
    }

    /// None if the content is not this instance's, or has no source.
    pub fn group_content(&self, object: VolumeGroupSnapshotContent) -> Option<Content> {
        let VolumeGroupSnapshotContent { metadata, spec, status } = object;
        let status = status.map(|status| Status {
            handle: status.volume_group_snapshot_handle,
            ready_to_use: status.ready_to_use,
            creation_time: status.creation_time,
            members: status.volume_snapshot_info_list,
            error: status.error,
            ..Status::default()
        });
        let source = match spec.source.group_snapshot_handles {
            Some(ids) => {
                Source::GroupSnapshot { handle: ids.volume_group_snapshot_handle, members: ids.volume_snapshot_handles }
            }
            None if spec.source.volume_handles.is_empty() => return None,
            None => Source::Volumes(spec.source.volume_handles),
        };
        let (owner, class) = (spec.volume_group_snapshot_ref, spec.volume_group_snapshot_class_name);
        self.reduce(metadata, Spec { driver: spec.driver, source, owner, class, policy: spec.deletion_policy }, status)
    }

    /// The ID of the content's snapshot, if that belongs to the group snapshot `group`.
    pub fn member_handle(&self, object: VolumeSnapshotContent, group: &str) -> Option<String> {
        let status = object.status?;
        let its_group = status.volume_group_snapshot_handle.as_deref().or(object.metadata.annotation(GROUP_HANDLE));
        let is_member = object.spec.driver == *self.driver && its_group == Some(group);
        status.snapshot_handle.filter(|_| is_member)
    }

    pub fn class(&self, class: SnapshotClass) -> Class {
        Class { is_ours: class.driver == *self.driver, parameters: class.parameters }
    }

    fn reduce(&self, mut metadata: ObjectMeta, spec: Spec, status: Option<Status>) -> Option<Content> {
        let is_on_our_node = self.node.as_ref().is_none_or(|node| metadata.labels.get(MANAGED_BY) == Some(node));
        if spec.driver != *self.driver || !is_on_our_node {
            return None;
        }
        let names = spec.source.family().words().names;
        let being_created = metadata.annotations.remove(names.being_created);
        let being_deleted = metadata.annotations.remove(names.being_deleted);
        Some(Content {
            name: metadata.key(),
            version: metadata.resource_version,
            created: metadata.creation_timestamp.unwrap_or_default(),
            has_deletion_timestamp: metadata.is_deleting(),
            is_being_created: being_created.is_some(),
            has_call_ended: being_created.is_some_and(|value| value == CALL_ENDED),
            is_being_deleted: being_deleted.is_some(),
            secret: names.secret(&metadata),
            metadata_fingerprint: fingerprint((&metadata.labels, &metadata.annotations)),
            uid: metadata.uid,
            finalizers: metadata.finalizers,
            source: spec.source,
            owner: spec.owner,
            class: spec.class,
            deletes_snapshot: spec.policy == DeletionPolicy::Delete,
            status,
        })
    }
}
