//! What the sidecar keeps of a VolumeSnapshotContent or a VolumeGroupSnapshotContent.

use std::time::Duration;

use jiff::Timestamp;
use outrigger_common::{
    cluster::{Key, ResourceVersion, secrets::SecretRef},
    snapshot::SnapshotRef,
};

use crate::{
    family::{Family, Words},
    status::Status,
};

/// The value of the annotation `being-created` once an unanswered call has been followed by a final answer.
pub const CALL_ENDED: &str = "unclear";

/// A content of either kind. The two have the same lifecycle.
#[derive(Clone, Debug, PartialEq)]
pub struct Content {
    pub name: Key,
    pub uid: String,
    pub version: ResourceVersion,
    pub created: Timestamp,
    pub has_deletion_timestamp: bool,
    pub finalizers: Vec<String>,
    /// The annotation that says that a create call may be unanswered.
    pub is_being_created: bool,
    /// Whether that annotation's value says that the driver has given a final answer since.
    pub has_call_ended: bool,
    /// The annotation by which the snapshot controller allows the deletion.
    pub is_being_deleted: bool,
    /// What the secret annotations name. Either half may be empty.
    pub secret: Option<SecretRef>,
    /// A hash of the labels and of the annotations that others write. A change to them ends a back-off.
    pub metadata_fingerprint: u64,
    pub source: Source,
    /// The VolumeSnapshot or VolumeGroupSnapshot that it belongs to.
    pub owner: SnapshotRef,
    pub class: Option<String>,
    /// Whether `spec.deletionPolicy` is `Delete`.
    pub deletes_snapshot: bool,
    pub status: Option<Status>,
}

/// A content's `spec.source`.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// A snapshot is to be taken of this volume.
    Volume(String),
    /// The snapshot is taken by its group's call, and the snapshot controller fills in the status.
    GroupMember,
    /// This snapshot exists already.
    Snapshot(String),
    /// A group snapshot is to be taken of these volumes.
    Volumes(Vec<String>),
    /// This group snapshot exists already.
    GroupSnapshot { handle: String, members: Vec<String> },
}

impl Source {
    pub fn family(&self) -> Family {
        match self {
            Self::Volume(_) | Self::GroupMember | Self::Snapshot(_) => Family::Snapshot,
            Self::Volumes(_) | Self::GroupSnapshot { .. } => Family::Group,
        }
    }
}

impl Content {
    pub fn family(&self) -> Family {
        self.source.family()
    }

    pub fn words(&self) -> &'static Words {
        self.family().words()
    }

    pub fn age(&self, now: Timestamp) -> Duration {
        Duration::try_from(now.duration_since(self.created)).unwrap_or_default()
    }

    /// Whether the sidecar takes the snapshot for this content.
    pub fn is_dynamic(&self) -> bool {
        matches!(self.source, Source::Volume(_) | Source::Volumes(_))
    }

    /// The handle in the source, if the content is imported.
    pub fn imported_handle(&self) -> Option<&str> {
        match &self.source {
            Source::Snapshot(handle) | Source::GroupSnapshot { handle, .. } => Some(handle),
            Source::Volume(_) | Source::GroupMember | Source::Volumes(_) => None,
        }
    }

    /// The handle in the status.
    pub fn handle(&self) -> Option<&str> {
        self.status.as_ref()?.handle.as_deref()
    }

    /// The group snapshot that the status of a VolumeSnapshotContent names.
    pub fn group_handle(&self) -> Option<&str> {
        self.status.as_ref()?.group_handle.as_deref()
    }

    pub fn is_in_group(&self) -> bool {
        self.group_handle().is_some()
    }

    pub fn is_unbound_import(&self) -> bool {
        self.imported_handle().is_some() && self.owner.uid.is_empty()
    }

    /// Whether it is a bound import whose status has no handle. Whoever deletes that means to try again.
    pub fn has_never_worked(&self) -> bool {
        self.imported_handle().is_some() && !self.is_unbound_import() && self.handle().is_none()
    }

    pub fn is_ready(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.ready_to_use == Some(true))
    }

    /// Whether it has the finalizer that the snapshot controller adds and the sidecar removes.
    pub fn is_protected(&self) -> bool {
        self.finalizers.iter().any(|finalizer| finalizer == self.words().names.finalizer)
    }

    /// Whether it has been deleted, and no VolumeSnapshot or VolumeGroupSnapshot needs it any more.
    pub fn is_released(&self) -> bool {
        self.has_deletion_timestamp && (self.is_being_deleted || self.is_unbound_import())
    }

    /// Whether it is released, and its snapshot is to go with it.
    pub fn is_deleting_snapshot(&self) -> bool {
        self.is_released() && self.deletes_snapshot
    }

    /// Whether there is nothing to do until it changes.
    pub fn is_settled(&self) -> bool {
        self.is_ready() && !self.is_being_created && !self.is_released()
    }

    /// Whether the change from `old` ends a back-off. None of the sidecar's own writes does.
    ///
    /// Nor does `being-deleted` on its own. A look-up just before the deletion could give a handle to an import that has
    /// never worked, and its snapshot would then be deleted.
    pub fn ends_backoff_since(&self, old: &Self) -> bool {
        let without_own_writes = Self {
            version: old.version,
            finalizers: old.finalizers.clone(),
            is_being_created: old.is_being_created,
            has_call_ended: old.has_call_ended,
            is_being_deleted: if self.has_deletion_timestamp { self.is_being_deleted } else { old.is_being_deleted },
            status: old.status.clone(),
            ..self.clone()
        };
        let is_filled_member =
            |it: &Self| it.source == Source::GroupMember && it.handle().is_some() && it.is_in_group();
        without_own_writes != *old
            || self.is_protected() && !old.is_protected()
            || is_filled_member(self) && !is_filled_member(old)
    }
}
