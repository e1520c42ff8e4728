//! The names that differ between single snapshots and group snapshots.

use outrigger_common::snapshot::{
    SecretUse,
    names::{self, ContentNames, finalizer},
};

/// Whether VolumeSnapshots or VolumeGroupSnapshots are meant, with their contents and classes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    Single,
    Group,
}

/// The kind, field, finalizer and Event names of one family.
pub struct Words {
    /// The names of the content's and the class's kinds begin with this.
    pub kind: &'static str,
    /// The start of a dynamic content's name.
    pub content_prefix: &'static str,
    pub content: ContentNames,
    pub default_class: &'static str,
    pub secret_use: SecretUse,
    /// The finalizer that stays on a snapshot until its content is gone.
    pub bound_finalizer: &'static str,
    /// Every finalizer that the controller puts on a snapshot.
    pub finalizers: &'static [&'static str],
    /// The fields of a content's spec and a snapshot's status.
    pub ref_field: &'static str,
    pub class_field: &'static str,
    pub bound_field: &'static str,
    /// The label `operation` of the request metrics.
    pub create_operation: &'static str,
    pub delete_operation: &'static str,
    pub reasons: Reasons,
}

/// The reasons of Events.
pub struct Reasons {
    pub creating: &'static str,
    pub created: &'static str,
    pub ready: &'static str,
    pub invalid: &'static str,
    pub class_missing: &'static str,
    pub no_default_class: &'static str,
    pub creation_failed: &'static str,
    pub create_refused: &'static str,
    pub content_missing: &'static str,
    pub content_left: &'static str,
    pub content_mismatch: &'static str,
    pub handle_set: &'static str,
    pub content_misbound: &'static str,
    pub bind_failed: &'static str,
    pub status_refused: &'static str,
    pub finalizer_refused: &'static str,
    pub delete_refused: &'static str,
    pub content_invalid: &'static str,
}

/// These are spelt alike for both families.
pub const DELETE_PENDING: &str = "SnapshotDeletePending";
pub const CLAIM_FINALIZER_REFUSED: &str = "ErrorPVCFinalizer";

macro_rules! reasons {
    ($noun:literal, $content_invalid:literal) => {
        Reasons {
            creating: concat!("Creating", $noun),
            created: concat!($noun, "Created"),
            ready: concat!($noun, "Ready"),
            invalid: concat!($noun, "ValidationError"),
            class_missing: concat!("Get", $noun, "ClassFailed"),
            no_default_class: concat!("SetDefault", $noun, "ClassFailed"),
            creation_failed: concat!($noun, "ContentCreationFailed"),
            create_refused: concat!("Create", $noun, "ContentFailed"),
            content_missing: concat!($noun, "ContentMissing"),
            content_left: concat!($noun, "ContentLeftBehind"),
            content_mismatch: concat!($noun, "ContentMismatch"),
            handle_set: concat!($noun, "HandleSet"),
            content_misbound: concat!($noun, "ContentMisbound"),
            bind_failed: concat!($noun, "BindFailed"),
            status_refused: concat!($noun, "StatusUpdateFailed"),
            finalizer_refused: concat!($noun, "FinalizerError"),
            delete_refused: concat!($noun, "ContentObjectDeleteError"),
            content_invalid: $content_invalid,
        }
    };
}

static SINGLE: Words = Words {
    kind: "VolumeSnapshot",
    content_prefix: "snapcontent-",
    content: names::CONTENT,
    default_class: names::DEFAULT_CLASS,
    secret_use: SecretUse::Snapshot,
    bound_finalizer: finalizer::BOUND,
    finalizers: &[finalizer::SOURCE, finalizer::BOUND, finalizer::IN_GROUP],
    ref_field: "volumeSnapshotRef",
    class_field: "volumeSnapshotClassName",
    bound_field: "boundVolumeSnapshotContentName",
    create_operation: "volume-snapshot",
    delete_operation: "delete-volume-snapshot",
    reasons: reasons!("Snapshot", "ContentValidationError"),
};

static GROUP: Words = Words {
    kind: "VolumeGroupSnapshot",
    content_prefix: "groupsnapcontent-",
    content: names::GROUP_CONTENT,
    default_class: names::DEFAULT_GROUP_CLASS,
    secret_use: SecretUse::Group,
    bound_finalizer: finalizer::GROUP,
    finalizers: &[finalizer::GROUP],
    ref_field: "volumeGroupSnapshotRef",
    class_field: "volumeGroupSnapshotClassName",
    bound_field: "boundVolumeGroupSnapshotContentName",
    create_operation: "volume-group-snapshot",
    delete_operation: "delete-volume-group-snapshot",
    reasons: reasons!("GroupSnapshot", "GroupContentValidationError"),
};

impl Family {
    pub fn words(self) -> &'static Words {
        match self {
            Self::Single => &SINGLE,
            Self::Group => &GROUP,
        }
    }
}
