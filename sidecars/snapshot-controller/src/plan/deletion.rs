//! The steps for a snapshot that has been deleted. None of them needs its class.

use std::{
    ops::ControlFlow::{Break, Continue},
    sync::Arc,
};

use outrigger_common::snapshot::{DeletionPolicy, names::finalizer};

use super::{
    claim,
    content::mark,
    restores,
    settings::GroupApi,
    step::{Report, Request, Step, SyncPoint},
    view::{Flow, View, delete_pending, wait},
};
use crate::{
    family::Family,
    records::{Content, Record, Snapshot, Source, index},
    resource::Resource,
};

pub fn next(view: &View, snapshot: &Snapshot) -> Flow<Step> {
    let (words, meta) = (snapshot.words(), &snapshot.meta);
    if !meta.has_any(words.finalizers) {
        return Continue(view.done(words.delete_operation));
    }
    let target = snapshot.content_target();
    let own = |found: Option<Record>| found.and_then(Record::content).filter(|content| content.names(snapshot));
    let content = match own(view.known(&target)) {
        Some(content) => Some(content),
        None => own(view.fresh(&target)?),
    };
    match snapshot.family {
        Family::Single => wait_until_unused(view, snapshot, content.as_deref())?,
        Family::Group => delete_members(view, snapshot, content.as_deref())?,
    }
    let Some(content) = content else { return let_go(view, snapshot) };

    let awaits_content = content.policy == DeletionPolicy::Delete && meta.has(words.bound_finalizer);
    if awaits_content && content.is_marked && meta.has_any(&[finalizer::SOURCE, finalizer::IN_GROUP]) {
        return Continue(remove(snapshot, &[finalizer::SOURCE, finalizer::IN_GROUP]));
    }
    if !content.is_released() {
        // A restore of etcd can bring back a snapshot that the cache shows as deleted.
        view.fresh(&snapshot.target())?;
    }
    if !content.is_marked {
        return Continue(mark(&content));
    }
    if content.policy == DeletionPolicy::Delete && !content.meta.is_deleting {
        let if_refused = Report::event(words.reasons.delete_refused);
        return Continue(Step::write(target, Request::delete(&content.meta), if_refused));
    }
    if awaits_content {
        return Continue(wait(None));
    }
    // The policy may have changed since the content was cached.
    view.fresh(&target)?;
    let_go(view, snapshot)
}

/// Upstream releases a claim only through a snapshot of it, and may take over at any moment. So the claim goes first.
fn let_go(view: &View, snapshot: &Snapshot) -> Flow<Step> {
    if let Source::Claim(key) = &snapshot.source
        && let Some(source) = view.known(&Resource::Claim.object(key)).and_then(Record::claim)
    {
        claim::release_unless_needed(view, &source)?;
    }
    Continue(remove(snapshot, snapshot.words().finalizers))
}

/// Goes on once neither a restore nor a group needs the VolumeSnapshot.
fn wait_until_unused(view: &View, snapshot: &Snapshot, content: Option<&Content>) -> Flow {
    if let Some(content) = content.filter(|content| !content.is_released()) {
        // The mark deletes no data, unless the content is deleted and its policy says so.
        if !content.is_marked && (!content.meta.is_deleting || content.policy == DeletionPolicy::Retain) {
            return Break(mark(content));
        }
        let point = SyncPoint::deletion_of(snapshot);
        if view.attempt.early_claims(snapshot).is_none() {
            view.sync_after(Resource::Claim, point)?;
        }
        restores::wait_for(view, &[snapshot], Some(content), point)?;
    }
    let Some(membership) = &snapshot.membership else { return Continue(()) };
    match view.settings.groups {
        GroupApi::Absent => return Continue(()),
        GroupApi::Unknown => return Break(wait(None)),
        GroupApi::Unwatched(_) | GroupApi::Served(_) => {}
    }
    let target = Resource::Snapshot(Family::Group).object(&membership.group);
    let its_group = |found: Option<Record>| found.and_then(Record::snapshot).filter(|group| membership.is_of(group));
    // Members always wait for their deleted group, so that is no trouble.
    if its_group(view.known(&target)).is_some_and(|group| group.meta.is_deleting) {
        return Break(wait(None));
    }
    if its_group(view.fresh(&target)?).is_some() {
        return Break(delete_pending(format!(
            "It belongs to the VolumeGroupSnapshot {}, and goes with that",
            target.key
        )));
    }
    Continue(())
}

/// Goes on once every member of the group is deleted, and none is being restored. They stay until the group is gone.
fn delete_members(view: &View, group: &Snapshot, content: Option<&Content>) -> Flow {
    const SNAPSHOTS: Resource = Resource::Snapshot(Family::Single);
    view.sync(SNAPSHOTS)?;
    let members: Vec<Arc<Snapshot>> = view
        .by_index(SNAPSHOTS, &index::member_of(&group.meta.key))
        .filter_map(Record::snapshot)
        .filter(|member| member.membership.as_ref().is_some_and(|membership| membership.is_of(group)))
        .collect();
    let living = members.iter().find(|member| member.is_owned_by(group) && !member.meta.is_deleting);
    // No restore begins from a deleted member, so the check that counts is the one after the last delete.
    let point = if living.is_some() { SyncPoint::Requested } else { SyncPoint::MembersDeleted };
    if !content.is_some_and(Content::is_released) {
        restores::wait_for(view, &members.iter().map(Arc::as_ref).collect::<Vec<_>>(), content, point)?;
    }
    let Some(member) = living else { return Continue(()) };
    view.fresh(&group.target())?;
    Break(Step::write(member.target(), Request::delete(&member.meta), Report::event("SnapshotDeleteError")))
}

fn remove(snapshot: &Snapshot, finalizers: &[&str]) -> Step {
    let request = Request::finalizers(&snapshot.meta, &snapshot.meta.finalizers_without(finalizers));
    Step::write(snapshot.target(), request, Report::event(snapshot.words().reasons.finalizer_refused))
}
