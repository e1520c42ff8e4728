//! What is kept of a VolumeSnapshot or a VolumeGroupSnapshot.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference};
use outrigger_common::{
    cluster::{Key, ObjectMeta, fingerprint},
    snapshot::{SnapshotError, VolumeGroupSnapshot, VolumeSnapshot, kind},
    storage::annotation,
};

use super::meta::{Meta, share};
use crate::{
    family::{Family, Words},
    resource::{Resource, Target},
};

/// A snapshot of either family. The two have the same lifecycle.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub family: Family,
    pub meta: Meta,
    /// In whole seconds since 1970.
    pub deleted_at: Option<i64>,
    pub source: Source,
    pub class: Option<Arc<String>>,
    /// The content that the status names.
    pub bound: Option<Key>,
    pub ready_to_use: Option<bool>,
    pub has_creation_time: bool,
    /// None without a `restoreSize`, and false if that is zero.
    pub has_size: Option<bool>,
    pub error: Option<Box<SnapshotError>>,
    /// Only for a VolumeSnapshot whose status or owner names a group.
    pub membership: Option<Box<Membership>>,
    /// A fingerprint of the annotation by which a person asks for a retry.
    pub retry_request: u64,
}

/// Where a snapshot comes from.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// A snapshot is to be taken of this claim.
    Claim(Key),
    /// A group snapshot is to be taken of the claims that match.
    Selector(Box<LabelSelector>),
    /// This content is imported.
    Content(Key),
    /// The snapshot was made for a dynamic group, which also makes its content.
    Member,
    /// The spec has both sources, or neither.
    Invalid,
}

/// What ties a VolumeSnapshot to a VolumeGroupSnapshot.
#[derive(Clone, Debug, PartialEq)]
pub struct Membership {
    pub group: Key,
    /// Whether the status has `volumeGroupSnapshotName`.
    pub is_in_status: bool,
    /// The UID in the owner reference to the group, if there is one.
    pub owner_uid: Option<String>,
    /// The owner references, while the group is not among them. A patch that adds it must repeat them.
    pub other_owners: Vec<OwnerReference>,
}

impl From<VolumeSnapshot> for Snapshot {
    fn from(VolumeSnapshot { mut metadata, spec, status }: VolumeSnapshot) -> Self {
        let membership = Membership::of(&mut metadata, status.volume_group_snapshot_name.as_deref());
        let is_owned = membership.as_ref().is_some_and(|membership| membership.owner_uid.is_some());
        let source = match (spec.source.persistent_volume_claim_name, spec.source.volume_snapshot_content_name) {
            (_, None) if is_owned => Source::Member,
            (Some(claim), None) => Source::Claim(Key::new(&metadata.namespace, &claim)),
            (None, Some(content)) => Source::Content(content.as_str().into()),
            _ => Source::Invalid,
        };
        Self {
            family: Family::Single,
            retry_request: fingerprint(metadata.annotation(annotation::RETRY_REQUESTED)),
            deleted_at: metadata.deletion_timestamp.map(Timestamp::as_second),
            meta: metadata.into(),
            source,
            class: spec.volume_snapshot_class_name.map(share),
            bound: content_key(status.bound_volume_snapshot_content_name.as_deref()),
            ready_to_use: status.ready_to_use,
            has_creation_time: status.creation_time.is_some(),
            has_size: status.restore_size.map(|size| size.0 != "0"),
            error: status.error.map(Box::new),
            membership: membership.map(Box::new),
        }
    }
}

impl From<VolumeGroupSnapshot> for Snapshot {
    fn from(VolumeGroupSnapshot { metadata, spec, status }: VolumeGroupSnapshot) -> Self {
        let source = match (spec.source.selector, spec.source.volume_group_snapshot_content_name) {
            (Some(selector), None) => Source::Selector(Box::new(selector)),
            (None, Some(content)) => Source::Content(content.as_str().into()),
            _ => Source::Invalid,
        };
        Self {
            family: Family::Group,
            retry_request: fingerprint(metadata.annotation(annotation::RETRY_REQUESTED)),
            deleted_at: metadata.deletion_timestamp.map(Timestamp::as_second),
            meta: metadata.into(),
            source,
            class: spec.volume_group_snapshot_class_name.map(share),
            bound: content_key(status.bound_volume_group_snapshot_content_name.as_deref()),
            ready_to_use: status.ready_to_use,
            has_creation_time: status.creation_time.is_some(),
            has_size: None,
            error: status.error.map(Box::new),
            membership: None,
        }
    }
}

fn content_key(name: Option<&str>) -> Option<Key> {
    name.filter(|name| !name.is_empty()).map(Key::from)
}

impl Membership {
    fn of(metadata: &mut ObjectMeta, name_in_status: Option<&str>) -> Option<Self> {
        // An owner reference may have a beta version of the group API, so only its API group counts.
        let owner = metadata.owner_references.iter().find(|owner| {
            owner.kind == kind::GROUP.name && owner.api_version.split('/').next() == Some(kind::GROUP.group())
        });
        let name_in_status = name_in_status.filter(|name| !name.is_empty());
        let name = owner.map(|owner| owner.name.as_str()).or(name_in_status)?;
        let (group, owner_uid) = (Key::new(&metadata.namespace, name), owner.map(|owner| owner.uid.clone()));
        let other_owners = if owner.is_none() { std::mem::take(&mut metadata.owner_references) } else { Vec::new() };
        Some(Self { group, is_in_status: name_in_status.is_some(), owner_uid, other_owners })
    }

    /// Whether `group` is the one that is meant, and not a later one of the same name.
    pub fn is_of(&self, group: &Snapshot) -> bool {
        self.group == group.meta.key && self.owner_uid.as_deref().is_none_or(|uid| uid == &*group.meta.uid)
    }
}

impl Snapshot {
    pub fn words(&self) -> &'static Words {
        self.family.words()
    }

    pub fn target(&self) -> Target {
        Resource::Snapshot(self.family).object(&self.meta.key)
    }

    pub fn is_ready(&self) -> bool {
        self.ready_to_use == Some(true)
    }

    /// Whether the storage has taken the snapshot, even if it is not ready.
    pub fn is_cut(&self) -> bool {
        self.has_creation_time || self.is_ready()
    }

    /// Whether the controller makes a content for it from claims.
    pub fn is_dynamic(&self) -> bool {
        matches!(self.source, Source::Claim(_) | Source::Selector(_))
    }

    pub fn is_imported(&self) -> bool {
        matches!(self.source, Source::Content(_))
    }

    /// Whether an owner reference names `group`.
    pub fn is_owned_by(&self, group: &Self) -> bool {
        self.membership.as_ref().is_some_and(|membership| membership.owner_uid.is_some() && membership.is_of(group))
    }

    /// The content that it has or is to have. Only the content's own reference shows that the two belong together.
    pub fn content_target(&self) -> Target {
        let prefix = self.words().content_prefix;
        let key = match (&self.bound, &self.source) {
            (Some(name), _) | (None, Source::Content(name)) => name.clone(),
            (None, Source::Member) => Key::from(&*self.meta.key.name().replacen("snapshot-", prefix, 1)),
            (None, _) => Key::from(&*format!("{prefix}{}", self.meta.uid)),
        };
        Target { resource: Resource::Content(self.family), key }
    }
}
