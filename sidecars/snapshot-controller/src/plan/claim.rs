//! The finalizer that keeps a claim until its snapshots are ready.

use std::ops::ControlFlow::{Break, Continue};

use outrigger_common::{
    cluster::{finalizers, queue::Outcome},
    snapshot::names::finalizer,
};
use serde_json::Value;

use super::{
    step::{Access, Report, Request, Step},
    view::{Flow, IDLE, View},
};
use crate::{
    family::{CLAIM_FINALIZER_REFUSED, Family},
    records::{Claim, Content, Record, Snapshot, index},
    resource::Resource,
};

/// The label `operation` of the request metrics.
pub const RELEASE_CLAIM: &str = "release-snapshot-source";

/// Removes the finalizer once no snapshot needs it.
///
/// The caches need no sync to show that. Only the leader makes contents, it does so under the claim's lock, and the
/// snapshots of earlier leaders are in its first list.
pub fn next(view: &View, claim: &Claim) -> Flow<Step> {
    if !claim.is_held() {
        return Continue(view.done(RELEASE_CLAIM));
    }
    let key = &claim.meta.key;
    let singles = view.by_index(Resource::Snapshot(Family::Single), &index::taken_of(key));
    let groups = view.by_index(Resource::Snapshot(Family::Group), &index::selecting_in(key.namespace()));
    let unready: Vec<_> =
        singles.chain(groups).filter_map(Record::snapshot).filter(|it| !it.meta.is_deleting).collect();
    if unready.iter().any(|snapshot| needs(view, snapshot, claim)) {
        return Continue(IDLE);
    }
    view.lock(key, Access::Exclusive)?;
    // A create request that had no answer may have made a content that the cache does not show yet.
    for snapshot in &unready {
        view.known_or_fresh(&snapshot.content_target())?;
    }
    set_finalizer(claim, false, Report::event(CLAIM_FINALIZER_REFUSED))?;
    Continue(IDLE)
}

/// Whether an unready snapshot has a content for the claim's volume, or is about to get one.
fn needs(view: &View, snapshot: &Snapshot, claim: &Claim) -> bool {
    match view.known(&snapshot.content_target()).and_then(Record::content) {
        Some(content) => content.names(snapshot) && covers(view, &content, claim),
        None => snapshot.family == Family::Single && snapshot.error.is_none() && !snapshot.is_cut(),
    }
}

/// Whether the content is for the claim's volume. For a group the volume handles decide, because a claim's labels can
/// change. A PV that is not cached may be among them.
fn covers(view: &View, content: &Content, claim: &Claim) -> bool {
    let Some(group) = content.group.as_ref().filter(|_| content.family == Family::Group) else { return true };
    let volume = claim.volume.as_ref().and_then(|name| view.known(&Resource::Volume.object(name)));
    let csi = volume.and_then(Record::volume).and_then(|volume| volume.csi.clone());
    csi.is_none_or(|(driver, handle)| driver == content.driver && group.volume_handles.iter().any(|it| **it == *handle))
}

/// Goes on once the claim has the finalizer, or lacks it. The version in the claim's JSON guards the update.
pub fn set_finalizer(claim: &Claim, is_present: bool, if_refused: Report) -> Flow {
    if claim.is_held() == is_present {
        return Continue(());
    }
    let Ok(mut object) = serde_json::from_str::<Value>(&claim.json) else {
        return Break(Step::End(Outcome::Retry, None));
    };
    finalizers::set_in(&mut object, finalizer::CLAIM, is_present);
    Break(Step::write(Resource::Claim.object(&claim.meta.key), Request::Update(object), if_refused))
}
