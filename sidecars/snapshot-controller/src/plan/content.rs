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
    if !meta.is_deleting || !content.is_protected() || content.is_marked {
        return Continue(IDLE);
    }

    // Somebody has deleted the content. While its snapshot lives, it stays.
    let target = Resource::Snapshot(content.family).object(&content.snapshot);
    let is_its_snapshot = |found: Option<Record>| found.and_then(Record::snapshot).is_some_and(|it| content.names(&it));
    if is_its_snapshot(view.known(&target)) || is_its_snapshot(view.fresh(&target)?) {
        return Continue(IDLE);
    }
    if content.policy == DeletionPolicy::Retain {
        return Continue(mark(content));
    }
    let message = format!(
        "The {} {} is gone, and the content may be a copy from another cluster, so its snapshot is not deleted. Set \
         deletionPolicy to Retain to keep the snapshot, or add the annotation {}={MARK} to delete it",
        words.kind, content.snapshot, words.content.being_deleted
    );
    Continue(Step::End(Outcome::Idle, Some(Event::warning(DELETE_PENDING, message))))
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
