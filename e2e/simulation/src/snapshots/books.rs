//! The records by which snapshots are judged, and how their objects are read.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use outrigger_common::snapshot::names::{CONTENT, GROUP_CONTENT, GROUP_HANDLE};

use crate::{
    api::{Kind, Object, State},
    world::World,
};

/// The storage has this snapshot from the start, with no content.
pub const OLD_SNAPSHOT: &str = "snapshot-old";

/// A volume that the driver is filling.
pub struct Restore {
    /// The name of the VolumeSnapshot.
    pub snapshot: String,
    /// The ID of its snapshot, or of its group.
    pub id: String,
}

#[derive(Default)]
pub struct Books {
    /// By the name of the claim that is being filled.
    pub(super) restores: BTreeMap<String, Restore>,
    /// Whether the provisioner puts its finalizer on the source of a restore, as old releases do not.
    pub(super) provisioner_protects: bool,
    /// The UIDs of the objects that a person has deleted.
    pub(super) deleted: BTreeSet<String>,
    /// The UIDs of the contents whose policy a person has changed.
    pub(super) policy_changed: BTreeSet<String>,
    /// The UIDs of the snapshots that a person has removed by force, or whose content.
    pub(super) forced: BTreeSet<String>,
    /// The Events that say that a content is let go.
    pub(super) warnings: Vec<String>,
    /// Whether the controller's back-off outlasts the history.
    pub(super) never_retries: bool,
    /// The position at which a controller that had come to rest was replaced.
    pub(super) rested_at: Option<usize>,
}

pub fn is_ready(snapshot: &Object) -> bool {
    snapshot.at("status.readyToUse") == true
}

/// The UID in the reference of a content of either kind.
pub fn owner_uid(content: &Object) -> &str {
    let is_single = content.kind == Kind::Content;
    content.text(if is_single { "spec.volumeSnapshotRef.uid" } else { "spec.volumeGroupSnapshotRef.uid" })
}

/// The VolumeSnapshot or VolumeGroupSnapshot that has this UID.
pub fn snapshot_with<'a>(state: &'a State, uid: &str) -> Option<&'a Arc<Object>> {
    state.with_uid(Kind::Snapshot, uid).or_else(|| state.with_uid(Kind::Group, uid))
}

pub fn contents(state: &State) -> impl Iterator<Item = &Arc<Object>> {
    state.all(Kind::Content).chain(state.all(Kind::GroupContent))
}

pub fn is_marked(content: &Object) -> bool {
    [CONTENT, GROUP_CONTENT].iter().any(|names| content.annotation(names.being_deleted).is_some())
}

pub fn is_released(content: &Object) -> bool {
    content.is_deleting() && is_marked(content)
}

pub fn is_member(content: &Object) -> bool {
    content.annotation(GROUP_HANDLE).is_some()
}

pub fn is_import(content: &Object) -> bool {
    content.at("spec.source.snapshotHandle").is_string()
}

/// The ID that a content has, or would get. A member has none of its own.
pub fn id_of(content: &Object) -> Option<String> {
    match content.kind {
        Kind::Content if is_import(content) => Some(content.text("spec.source.snapshotHandle").into()),
        Kind::Content if !is_member(content) => Some(format!("snapshot-{}", owner_uid(content))),
        Kind::GroupContent => Some(format!("groupsnapshot-{}", owner_uid(content))),
        _ => None,
    }
}

pub fn is_named(state: &State, id: &str) -> bool {
    contents(state).any(|content| id_of(content).as_deref() == Some(id))
}

/// The last version of each content that has gone, in order, with its ID.
pub fn gone_contents(world: &World) -> impl Iterator<Item = (String, &Arc<Object>)> {
    let gone = world.store.log.iter().filter(|change| change.is_removal).filter_map(|change| change.object.as_ref());
    gone.filter_map(|content| Some((id_of(content)?, content)))
}

/// The IDs that never had a content, or whose last one has gone under `Retain` or unbound.
pub fn given_up(world: &World) -> BTreeSet<String> {
    let mut ids = BTreeSet::from([OLD_SNAPSHOT.to_owned()]);
    for (id, content) in gone_contents(world) {
        let owner = owner_uid(content);
        if content.policy() == "Retain" && !world.snapshots.forced.contains(owner) || owner.is_empty() {
            ids.insert(id);
        } else {
            ids.remove(&id);
        }
    }
    ids
}
