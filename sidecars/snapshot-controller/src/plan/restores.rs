//! The wait for the volumes that are being filled from a snapshot.

use std::{collections::BTreeMap, ops::ControlFlow::Break, sync::Arc};

use outrigger_common::snapshot::{DeletionPolicy, names::finalizer::RESTORE};

use super::{
    step::SyncPoint,
    view::{Flow, View, delete_pending},
};
use crate::{
    family::Family,
    records::{Claim, Content, Record, Snapshot, index},
    resource::Resource,
};

const CONTENTS: Resource = Resource::Content(Family::Single);

/// Goes on once no restore needs one of `snapshots`, or what the deletion of `content` would take from the storage.
pub fn wait_for(view: &View, snapshots: &[&Snapshot], content: Option<&Content>, point: SyncPoint) -> Flow {
    let others = content.map(|content| showing_the_same_data(view, content)).unwrap_or_default();
    for snapshot in snapshots.iter().copied().chain(others.iter().map(Arc::as_ref)) {
        if let Some(cause) = restore_from(view, snapshot) {
            return Break(delete_pending(cause));
        }
    }
    view.sync_after(Resource::Claim, point)
}

fn restore_from(view: &View, snapshot: &Snapshot) -> Option<String> {
    let key = &snapshot.meta.key;
    let mut claims = view.by_index(Resource::Claim, &index::restoring(key)).filter_map(Record::claim);
    if let Some(claim) = claims.find(|claim| !came_after_deletion(view, claim, snapshot)) {
        return Some(format!("The pending claim {} is to be filled from {key}", claim.meta.key));
    }
    if snapshot.meta.has(RESTORE) {
        return Some(format!("A volume is being filled from {key}, which has the finalizer {RESTORE}"));
    }
    let undecodable = view.cache.lookup(Resource::Claim, &index::undecodable_in(key.namespace()));
    undecodable.first().map(|claim| format!("The claim {claim} does not decode, and may be filled from {key}"))
}

/// No restore begins from a deleted snapshot, so such a claim would hold it for ever.
fn came_after_deletion(view: &View, claim: &Claim, snapshot: &Snapshot) -> bool {
    let Some((created_at, deleted_at)) = claim.created_at.zip(snapshot.deleted_at) else { return false };
    let is_seen_later = view.attempt.early_claims(snapshot).is_some_and(|early| !early.contains(&claim.meta.uid));
    created_at > deleted_at || created_at == deleted_at && is_seen_later
}

/// The VolumeSnapshots, of any namespace, whose data would go with `content`.
///
/// The caches need no sync to show them. A restore begins only from a snapshot that the leader has made ready.
fn showing_the_same_data(view: &View, content: &Content) -> Vec<Arc<Snapshot>> {
    if content.policy != DeletionPolicy::Delete || content.is_in_group() {
        return Vec::new();
    }
    let in_group = content.group_handle().map(|group| view.by_index(CONTENTS, &index::handle(&content.driver, group)));
    let members: Vec<_> = in_group.into_iter().flatten().filter_map(Record::content).collect();
    let mut handles = content.snapshot_handles();
    handles.extend(members.iter().flat_map(|member| member.snapshot_handles()));

    let mut snapshots = BTreeMap::new();
    for handle in handles {
        for other in view.by_index(CONTENTS, &index::with_snapshot(&content.driver, handle)).filter_map(Record::content)
        {
            let found = view.known(&Resource::Snapshot(Family::Single).object(&other.snapshot));
            if let Some(snapshot) = found.and_then(Record::snapshot).filter(|snapshot| other.names(snapshot)) {
                snapshots.insert(other.snapshot.clone(), snapshot);
            }
        }
    }
    snapshots.into_values().collect()
}
