//! The steps for a snapshot that is not being deleted: get it a content, and follow that until it is ready.

use std::ops::ControlFlow::Continue;

use serde_json::json;

use super::{
    content::unmark,
    create, members, status,
    step::{Report, Request, Step},
    view::{Flow, View, wait},
};
use crate::records::{Content, ContentSource, Record, Snapshot, Source};

pub fn next(view: &View, snapshot: &Snapshot) -> Flow<Step> {
    let words = snapshot.words();
    if snapshot.source == Source::Invalid {
        let message = "spec.source must have exactly one field";
        return Continue(status::fail(view, snapshot, Report::status(words.reasons.invalid), message));
    }
    let content = view.known(&snapshot.content_target()).and_then(Record::content);
    // A retained content has the mark from its last snapshot. With that, deleting the content by hand would delete the
    // data of this one.
    if let Some(content) = content.as_ref().filter(|content| content.names(snapshot) && content.is_marked) {
        view.fresh(&snapshot.target())?;
        return Continue(unmark(content));
    }
    match content {
        Some(content) if content.names(snapshot) && (snapshot.is_ready() || mismatch(snapshot, &content).is_none()) => {
            follow(view, snapshot, &content)
        }
        // A second content would show today's data under the name and the time of the first.
        None if snapshot.is_dynamic() && !snapshot.is_cut() => create::next(view, snapshot),
        _ => without_content(view, snapshot),
    }
}

fn follow(view: &View, snapshot: &Snapshot, content: &Content) -> Flow<Step> {
    check_class_of_import(view, snapshot)?;
    create::set_finalizers_and_class(snapshot, Some(content.policy), None)?;
    if snapshot.is_imported() && !snapshot.is_ready() && !content.has_class && snapshot.class.is_some() {
        return Continue(bind(snapshot, content));
    }
    if matches!(snapshot.source, Source::Selector(_)) {
        members::make(view, snapshot, content)?;
    }
    members::follow_group(view, snapshot, content)?;
    let group = members::group_content(view, snapshot, content);
    status::copy(snapshot, content, group.as_ref().map(|group| group.snapshot.name()))?;
    if !snapshot.is_ready() {
        return Continue(wait(None));
    }
    if let Some(group) = group {
        members::adopt(view, snapshot, &group)?;
    }
    Continue(view.done(snapshot.words().create_operation))
}

/// Binds an import, or says why the snapshot has no content.
fn without_content(view: &View, snapshot: &Snapshot) -> Flow<Step> {
    let (words, target) = (snapshot.words(), snapshot.content_target());
    let content = view.fresh(&target)?.and_then(Record::content);
    let fail = |reason, problem: &str| {
        let message = format!("The {}Content {} {problem}", words.kind, target.key);
        Continue(status::fail(view, snapshot, Report::status(reason), &message))
    };
    check_class_of_import(view, snapshot)?;
    create::set_finalizers_and_class(snapshot, None, None)?;
    let is_new_member = snapshot.source == Source::Member && !snapshot.is_cut();
    let Some(content) = content else {
        return if is_new_member {
            Continue(wait(None))
        } else {
            fail(words.reasons.content_missing, "does not exist")
        };
    };
    if let Some((reason, problem)) = mismatch(snapshot, &content) {
        return fail(reason, problem);
    }
    if is_new_member && content.snapshot == snapshot.meta.key {
        return Continue(wait(None));
    }
    if snapshot.is_imported() && snapshot.is_ready() && content.is_meant_for(snapshot) {
        // The snapshot's readiness came from an earlier content. This takes it back, and then the new content is bound.
        return fail(words.reasons.content_misbound, "is no longer bound");
    }
    if !snapshot.is_imported() || !content.is_meant_for(snapshot) {
        let reason =
            if snapshot.source == Source::Member { "SnapshotMisbound" } else { words.reasons.content_misbound };
        return fail(reason, &format!("is bound to another {}", words.kind));
    }
    // csi-snapshotter may be deleting the snapshot already, because an unbound content needs no annotation for that.
    if content.meta.is_deleting {
        return fail(words.reasons.content_missing, "is being deleted");
    }
    // A group has no finalizer so far, and a deletion must not overlook the content.
    create::set_finalizers_and_class(snapshot, Some(content.policy), None)?;
    view.fresh(&snapshot.target())?;
    Continue(bind(snapshot, &content))
}

/// An import does not begin without the class that it names. It has no finalizer until then, so a user who deletes it
/// to try again keeps the content.
fn check_class_of_import(view: &View, snapshot: &Snapshot) -> Flow {
    if let Some(class) = snapshot.class.as_ref().filter(|_| snapshot.is_imported() && snapshot.bound.is_none()) {
        create::named_class(view, snapshot, class)?;
    }
    Continue(())
}

/// The reason and the cause, if the content's source is dynamic and the snapshot's is not, or the reverse.
fn mismatch(snapshot: &Snapshot, content: &Content) -> Option<(&'static str, &'static str)> {
    let reasons = &snapshot.words().reasons;
    match content.source {
        ContentSource::Both => Some((reasons.handle_set, "has both sources")),
        ContentSource::Neither => Some((reasons.content_mismatch, "has no source")),
        ContentSource::Dynamic if snapshot.is_imported() => {
            Some((reasons.content_mismatch, "is dynamic, and only a pre-provisioned one can be imported"))
        }
        ContentSource::Imported if snapshot.is_dynamic() => {
            Some((reasons.content_mismatch, "is pre-provisioned, and a dynamic one was expected"))
        }
        ContentSource::Dynamic | ContentSource::Imported => None,
    }
}

fn bind(snapshot: &Snapshot, content: &Content) -> Step {
    let words = snapshot.words();
    let mut patch = json!({"spec": {words.ref_field: {"uid": snapshot.meta.uid}}});
    if let Some(class) = &snapshot.class {
        patch["spec"][words.class_field] = json!(class);
    }
    if !content.meta.is_deleting {
        patch["metadata"]["finalizers"] = json!(content.meta.finalizers_with(&[words.content.finalizer]));
        if content.is_marked {
            patch["metadata"]["annotations"] = json!({words.content.being_deleted: null});
        }
    }
    Step::write(content.target(), Request::patch(&content.meta, patch), Report::status(words.reasons.bind_failed))
}
