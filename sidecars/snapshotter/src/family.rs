//! What differs between single snapshots and group snapshots, apart from the calls and the fields of the status.

use outrigger_common::snapshot::names::{self, ContentNames};

/// Which of the two kinds of content is meant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Snapshot,
    Group,
}

/// The kind, annotation, Event and metric names of one family.
pub struct Words {
    pub names: ContentNames,
    /// What the storage holds, in messages.
    pub noun: &'static str,
    /// The kind that a content is bound to. The names of its content's and its class's kinds begin with this.
    pub kind: &'static str,
    /// The reason of the Event for a first failure to create.
    pub creation_failed: &'static str,
    /// The reason for any later failure to create, poll or look up.
    pub check_failed: &'static str,
    pub delete_failed: &'static str,
    /// The label `name` of the `workqueue_*` metrics.
    pub queue: &'static str,
    /// The label `operation` of the request metrics, for the queue and for a snapshot that has become ready.
    pub create_operation: &'static str,
    pub delete_operation: &'static str,
}

const SNAPSHOT: Words = Words {
    names: names::CONTENT,
    noun: "snapshot",
    kind: "VolumeSnapshot",
    creation_failed: "SnapshotCreationFailed",
    check_failed: "SnapshotContentCheckandUpdateFailed",
    delete_failed: "SnapshotDeleteError",
    queue: "csi-snapshotter-content",
    create_operation: "snapshot",
    delete_operation: "delete-snapshot",
};

const GROUP: Words = Words {
    names: names::GROUP_CONTENT,
    noun: "group snapshot",
    kind: "VolumeGroupSnapshot",
    creation_failed: "GroupSnapshotCreationFailed",
    check_failed: "GroupSnapshotContentCheckandUpdateFailed",
    delete_failed: "GroupSnapshotDeleteError",
    queue: "csi-snapshotter-groupsnapshotcontent",
    create_operation: "group-snapshot",
    delete_operation: "delete-group-snapshot",
};

impl Family {
    pub fn words(self) -> &'static Words {
        match self {
            Self::Snapshot => &SNAPSHOT,
            Self::Group => &GROUP,
        }
    }
}
