//! The steps for a content itself, whatever has become of its snapshot.

use std::ops::ControlFlow::Continue;

use outrigger_common::{
    cluster::queue::Outcome,
    snapshot::{DeletionPolicy, names::MARK},
};
use serde_json::json;

use super::{
    step::{Event, Report, Request, Step},
    view::{Flow, IDLE, View},
};
use crate::{
    family::DELETE_PENDING,
    records::{Content, Record},
    resource::Resource,
};

pub fn next(view: &View, content: &Content) -> Flow<Step> {
    let (words, meta) = (content.family.words(), &content.meta);
    if !content.has_one_source() {
        let warning = Event::warning(words.reasons.content_invalid, "spec.source must have exactly one field".into());
        return Continue(Step::End(Outcome::Idle, Some(warning)));
    }
    if content.snapshot_uid.is_empty() {
        return Continue(IDLE);
    }
    if !meta.is_deleting && !content.is_protected() {
        let request = Request::finalizers(meta, &meta.finalizers_with(&[words.content.finalizer]));
        return Continue(Step::write(content.target(), request, Report::event(words.reasons.finalizer_refused)));
    }
    let is_retained = content.policy == DeletionPolicy::Retain;
    if content.is_marked || !content.is_protected() || !meta.is_deleting && (is_retained || content.is_in_group()) {
        return Continue(IDLE);
    }

    // While its snapshot lives, a content stays even if somebody has deleted it.
    let target = Resource::Snapshot(content.family).object(&content.snapshot);
    let is_its_snapshot = |found: Option<Record>| found.and_then(Record::snapshot).is_some_and(|it| content.names(&it));
    if is_its_snapshot(view.known(&target)) || is_its_snapshot(view.fresh(&target)?) {
        return Continue(IDLE);
    }
    if !meta.is_deleting {
        return Continue(Step::End(Outcome::Idle, Some(left_behind(content))));
    }
    if is_retained {
        return Continue(mark(content));
    }
    let message = format!(
        "The {} {} is gone, and the content may be a copy from another cluster, so its snapshot is not deleted. Set \
         deletionPolicy to Retain to keep the snapshot, or add the annotation {}={MARK} to delete it",
        words.kind, content.snapshot, words.content.being_deleted
    );
    Continue(Step::End(Outcome::Idle, Some(Event::warning(DELETE_PENDING, message))))
}

/// The API server can remove a snapshot that gets its first finalizer while the delete is being served. Its content
/// cannot be told from a copy that came from another cluster, so it is only reported.
fn left_behind(content: &Content) -> Event {
    let words = content.family.words();
    let stored = match &content.handle {
        Some(handle) => format!("the snapshot {handle:?}"),
        None => "any snapshot that is taken for it".into(),
    };
    let message = format!(
        "The {} {} with the UID {} is gone, and has not released the content {}. The storage keeps {stored}; to delete \
         that, add the annotation {}={MARK} to the content, and delete the content",
        words.kind, content.snapshot, content.snapshot_uid, content.meta.key, words.content.being_deleted
    );
    Event::warning(words.reasons.content_left, message)
}

pub fn unmark(content: &Content) -> Step {
    let words = content.family.words();
    let patch = json!({"metadata": {"annotations": {words.content.being_deleted: null}}});
    Step::write(content.target(), Request::patch(&content.meta, patch), Report::event(words.reasons.bind_failed))
}

/// Adds the annotation that lets csi-snapshotter release the content once it is deleted.
pub fn mark(content: &Content) -> Step {
    let (words, meta) = (content.family.words(), &content.meta);
    let mut patch = json!({"metadata": {"annotations": {words.content.being_deleted: MARK}}});
    // Without the finalizer a delete would remove the content before csi-snapshotter has seen it. That is right only if
    // its source is invalid: csi-snapshotter would never remove the finalizer, or would guess which snapshot to delete.
    if !meta.is_deleting && content.has_one_source() {
        patch["metadata"]["finalizers"] = json!(meta.finalizers_with(&[words.content.finalizer]));
    }
    Step::write(content.target(), Request::patch(meta, patch), Report::event(words.reasons.delete_refused))
}
