//! The steps for a snapshot that has been deleted. None of them needs its class.

use std::{
    ops::ControlFlow::{Break, Continue},
    sync::Arc,
};

use outrigger_common::snapshot::{DeletionPolicy, names::finalizer};

use super::{
    content::mark,
    step::{Event, Report, Request, Step, SyncPoint},
    view::{Flow, View, wait},
};
use crate::{
    family::{DELETE_PENDING, Family},
    records::{Content, Record, Snapshot, index},
    resource::Resource,
};

/// The provisioner has this on a VolumeSnapshot while the driver may be filling a volume from it.
const RESTORE_FINALIZER: &str = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";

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
    let Some(content) = content else { return Continue(remove(snapshot, words.finalizers)) };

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
    Continue(remove(snapshot, words.finalizers))
}

/// Goes on once neither a restore nor a group needs the VolumeSnapshot.
fn wait_until_unused(view: &View, snapshot: &Snapshot, content: Option<&Content>) -> Flow {
    if let Some(content) = content.filter(|content| !content.is_released()) {
        // On a content that is not deleted, the mark alone deletes nothing.
        if !content.is_marked && !content.meta.is_deleting {
            return Break(mark(content));
        }
        wait_for_restores(view, &[snapshot], SyncPoint::Requested)?;
    }
    let Some(membership) = snapshot.membership.as_ref().filter(|_| view.settings.serves_groups()) else {
        return Continue(());
    };
    let target = Resource::Snapshot(Family::Group).object(&membership.group);
    let is_its_group = |found: Option<Record>| found.and_then(Record::snapshot).is_some_and(|it| membership.is_of(&it));
    if is_its_group(view.known(&target)) || is_its_group(view.fresh(&target)?) {
        return Break(pending(format!("It belongs to the VolumeGroupSnapshot {}, and goes with that", target.key)));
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
        wait_for_restores(view, &members.iter().map(Arc::as_ref).collect::<Vec<_>>(), point)?;
    }
    let Some(member) = living else { return Continue(()) };
    view.fresh(&group.target())?;
    Break(Step::write(member.target(), Request::delete(&member.meta), Report::event("SnapshotDeleteError")))
}

fn wait_for_restores(view: &View, snapshots: &[&Snapshot], point: SyncPoint) -> Flow {
    for Snapshot { meta, .. } in snapshots {
        if let Some(claim) = view.cache.lookup(Resource::Claim, &index::restoring(&meta.key)).first() {
            return Break(pending(format!("The pending claim {claim} is to be filled from {}", meta.key)));
        }
        if meta.has(RESTORE_FINALIZER) {
            let message =
                format!("A volume is being filled from {}, which has the finalizer {RESTORE_FINALIZER}", meta.key);
            return Break(pending(message));
        }
    }
    view.sync_after(Resource::Claim, point)
}

fn pending(message: String) -> Step {
    wait(Some(Event::warning(DELETE_PENDING, message)))
}

fn remove(snapshot: &Snapshot, finalizers: &[&str]) -> Step {
    let request = Request::finalizers(&snapshot.meta, &snapshot.meta.finalizers_without(finalizers));
    Step::write(snapshot.target(), request, Report::event(snapshot.words().reasons.finalizer_refused))
}
