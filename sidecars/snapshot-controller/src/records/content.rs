//! What is kept of a VolumeSnapshotContent or a VolumeGroupSnapshotContent.

use std::sync::Arc;

use jiff::Timestamp;
use outrigger_common::{
    cluster::{Key, secrets::SecretRef},
    snapshot::{DeletionPolicy, MemberInfo, SnapshotError, VolumeGroupSnapshotContent, VolumeSnapshotContent, names},
};

use super::{
    meta::{Meta, share},
    snapshot::Snapshot,
};
use crate::{
    family::Family,
    resource::{Resource, Target},
};

/// A content of either family.
#[derive(Clone, Debug, PartialEq)]
pub struct Content {
    pub family: Family,
    pub meta: Meta,
    /// Whether it has the `being-deleted` annotation (the mark), without which csi-snapshotter keeps its finalizer.
    pub is_marked: bool,
    pub driver: Arc<String>,
    pub policy: DeletionPolicy,
    pub source: ContentSource,
    pub has_class: bool,
    /// The snapshot that the reference names.
    pub snapshot: Key,
    /// Empty until an import is bound.
    pub snapshot_uid: Box<str>,
    /// The ID in the status.
    pub handle: Option<Box<str>>,
    pub ready_to_use: Option<bool>,
    /// In whole seconds since 1970.
    pub creation_time: Option<i64>,
    pub restore_size: Option<i64>,
    pub error: Option<Box<SnapshotError>>,
    /// The group snapshot that it is, or that it belongs to.
    pub group: Option<Box<GroupDetails>>,
}

/// Which fields a content's `spec.source` has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ContentSource {
    Dynamic,
    Imported,
    Both,
    Neither,
}

/// A VolumeSnapshotContent has only the handle.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct GroupDetails {
    pub handle: Option<String>,
    /// The IDs of an imported group's snapshots.
    pub imported_members: Vec<String>,
    pub members: Vec<MemberInfo>,
    pub secret: Option<SecretRef>,
}

impl ContentSource {
    fn new(has_volume: bool, has_snapshot: bool) -> Self {
        match (has_volume, has_snapshot) {
            (true, false) => Self::Dynamic,
            (false, true) => Self::Imported,
            (true, true) => Self::Both,
            (false, false) => Self::Neither,
        }
    }
}

impl From<VolumeSnapshotContent> for Content {
    fn from(VolumeSnapshotContent { metadata, spec, status }: VolumeSnapshotContent) -> Self {
        let status = status.unwrap_or_default();
        let in_group = |handle| Box::new(GroupDetails { handle: Some(handle), ..GroupDetails::default() });
        Self {
            family: Family::Single,
            is_marked: metadata.annotation(names::CONTENT.being_deleted).is_some(),
            meta: metadata.into(),
            driver: share(spec.driver),
            policy: spec.deletion_policy,
            source: ContentSource::new(spec.source.volume_handle.is_some(), spec.source.snapshot_handle.is_some()),
            has_class: spec.volume_snapshot_class_name.is_some(),
            snapshot: spec.volume_snapshot_ref.key(),
            snapshot_uid: spec.volume_snapshot_ref.uid.into(),
            handle: status.snapshot_handle.map(Box::from),
            ready_to_use: status.ready_to_use,
            creation_time: status.creation_time.map(|nanoseconds| nanoseconds.div_euclid(1_000_000_000)),
            restore_size: status.restore_size,
            error: status.error.map(Box::new),
            group: status.volume_group_snapshot_handle.map(in_group),
        }
    }
}

impl From<VolumeGroupSnapshotContent> for Content {
    fn from(VolumeGroupSnapshotContent { metadata, spec, status }: VolumeGroupSnapshotContent) -> Self {
        let status = status.unwrap_or_default();
        let imported = spec.source.group_snapshot_handles;
        let source = ContentSource::new(!spec.source.volume_handles.is_empty(), imported.is_some());
        let group = GroupDetails {
            handle: status.volume_group_snapshot_handle,
            imported_members: imported.map(|handles| handles.volume_snapshot_handles).unwrap_or_default(),
            members: status.volume_snapshot_info_list,
            secret: names::GROUP_CONTENT.secret(&metadata),
        };
        Self {
            family: Family::Group,
            is_marked: metadata.annotation(names::GROUP_CONTENT.being_deleted).is_some(),
            meta: metadata.into(),
            driver: share(spec.driver),
            policy: spec.deletion_policy,
            source,
            has_class: spec.volume_group_snapshot_class_name.is_some(),
            snapshot: spec.volume_group_snapshot_ref.key(),
            snapshot_uid: spec.volume_group_snapshot_ref.uid.into(),
            handle: group.handle.as_deref().map(Box::from),
            ready_to_use: status.ready_to_use,
            creation_time: status.creation_time.map(Timestamp::as_second),
            restore_size: None,
            error: status.error.map(Box::new),
            group: Some(Box::new(group)),
        }
    }
}

impl Content {
    pub fn target(&self) -> Target {
        Resource::Content(self.family).object(&self.meta.key)
    }

    /// Whether its reference has the snapshot's namespace, name and UID.
    pub fn names(&self, snapshot: &Snapshot) -> bool {
        self.snapshot == snapshot.meta.key && self.snapshot_uid == snapshot.meta.uid
    }

    /// Whether it waits to be bound to this snapshot.
    pub fn is_meant_for(&self, snapshot: &Snapshot) -> bool {
        self.snapshot == snapshot.meta.key && self.snapshot_uid.is_empty()
    }

    pub fn has_one_source(&self) -> bool {
        matches!(self.source, ContentSource::Dynamic | ContentSource::Imported)
    }

    /// Whether it has the finalizer that csi-snapshotter removes.
    pub fn is_protected(&self) -> bool {
        self.meta.has(self.family.words().content.finalizer)
    }

    /// Whether it is both deleted and marked, so that csi-snapshotter may already be deleting its snapshot.
    pub fn is_released(&self) -> bool {
        self.meta.is_deleting && self.is_marked
    }

    /// The IDs of the single snapshots that it stands for: its own, or those that a group's content lists.
    pub fn snapshot_handles(&self) -> Vec<&str> {
        let Some(group) = self.group.as_deref().filter(|_| self.family == Family::Group) else {
            return self.handle.as_deref().into_iter().collect();
        };
        let reported = group.members.iter().map(|member| &member.snapshot_handle);
        reported.chain(&group.imported_members).map(String::as_str).collect()
    }

    /// Whether it is a VolumeSnapshotContent whose snapshot is a part of a group snapshot.
    pub fn is_in_group(&self) -> bool {
        self.family == Family::Single && self.group.is_some()
    }

    pub fn group_handle(&self) -> Option<&str> {
        self.group.as_ref()?.handle.as_deref()
    }
}
