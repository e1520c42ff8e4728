//! The finalizer that keeps a claim until its snapshots are ready. A group's claims get none, because upstream would
//! never remove it if the group failed.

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
    records::{Claim, Record, Snapshot, index},
    resource::Resource,
};

/// The label `operation` of the request metrics.
pub const RELEASE_CLAIM: &str = "release-snapshot-source";

pub fn next(view: &View, claim: &Claim) -> Flow<Step> {
    release_unless_needed(view, claim)?;
    Continue(if claim.is_held() { IDLE } else { view.done(RELEASE_CLAIM) })
}

/// Goes on once the claim lacks the finalizer, or a snapshot needs it.
///
/// The caches need no sync to show that. Only the leader makes contents, it does so under the claim's lock, and the
/// snapshots of earlier leaders are in its first list.
pub fn release_unless_needed(view: &View, claim: &Claim) -> Flow {
    if !claim.is_held() {
        return Continue(());
    }
    let key = &claim.meta.key;
    let snapshots = view.by_index(Resource::Snapshot(Family::Single), &index::taken_of(key));
    let unready: Vec<_> = snapshots.filter_map(Record::snapshot).filter(|it| !it.meta.is_deleting).collect();
    if unready.iter().any(|snapshot| needs_its_claim(view, snapshot)) {
        return Continue(());
    }
    view.lock(key, Access::Exclusive)?;
    // A create request that had no answer may have made a content that the cache does not show yet.
    for snapshot in &unready {
        view.known_or_fresh(&snapshot.content_target())?;
    }
    set_finalizer(claim, false, Report::event(CLAIM_FINALIZER_REFUSED))
}

/// Whether an unready snapshot has a content that is taken from its claim, or is about to get one. A snapshot that was
/// freed from a group has been taken by that group's call.
fn needs_its_claim(view: &View, snapshot: &Snapshot) -> bool {
    match view.known(&snapshot.content_target()).and_then(Record::content) {
        Some(content) => content.names(snapshot) && !content.is_in_group(),
        None => snapshot.error.is_none() && !snapshot.is_cut(),
    }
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
