//! What a snapshot's status is to show: its content's state, or a lasting failure.

use std::ops::ControlFlow::{Break, Continue};

use jiff::Timestamp;
use outrigger_common::{cluster::queue::Outcome, snapshot::SnapshotError, storage::Bytes, text};
use serde_json::{Value, json};

use super::{
    step::{Event, Report, Request, Step},
    view::{Flow, View},
};
use crate::records::{Content, Snapshot};

/// A message may quote a class's template or an admission webhook, which can be of any length.
const MAX_MESSAGE_BYTES: usize = 8 * 1024;

/// Brings the status into line with the content. `group` is the name of the VolumeGroupSnapshot that it belongs to.
pub fn copy(snapshot: &Snapshot, content: &Content, group: Option<&str>) -> Flow {
    let (words, key) = (snapshot.words(), &snapshot.meta.key);
    let (mut status, mut events) = (Value::Null, Vec::new());
    if snapshot.bound.is_none() {
        status[words.bound_field] = content.meta.key.as_str().into();
    }
    if let Some(group) = group.filter(|_| !snapshot.membership.as_ref().is_some_and(|it| it.is_in_status)) {
        status["volumeGroupSnapshotName"] = group.into();
    }
    let is_ready = snapshot.is_ready() || content.ready_to_use == Some(true);
    let error = content.error.as_deref().filter(|_| !is_ready);
    if snapshot.error.as_deref() != error {
        status["error"] = error.map_or(Value::Null, whole);
    }
    let time = content.creation_time.and_then(|seconds| Timestamp::from_second(seconds).ok());
    if let Some(time) = time.filter(|_| !snapshot.has_creation_time) {
        status["creationTime"] = json!(time);
        events.push(Event::normal(words.reasons.created, format!("The driver has taken the snapshot {key}")));
    }
    if !snapshot.is_ready() {
        match (snapshot.has_size, content.restore_size) {
            (None, Some(size @ 0..)) | (Some(false), Some(size @ 1..)) => {
                status["restoreSize"] = Bytes(size).to_string().into();
            }
            _ => {}
        }
        if snapshot.ready_to_use != Some(is_ready) {
            status["readyToUse"] = is_ready.into();
        }
        if is_ready {
            events.push(Event::normal(words.reasons.ready, format!("The snapshot {key} is ready to use")));
        }
    }
    if status.is_null() { Continue(()) } else { Break(write(snapshot, &status).with_events(events)) }
}

/// Reports a lasting failure, and then ends the reconcile with a back-off.
pub fn fail(view: &View, snapshot: &Snapshot, report: Report, message: &str) -> Step {
    let (message, reasons) = (text::prefix(message, MAX_MESSAGE_BYTES), &snapshot.words().reasons);
    if let Some(reason) = report.in_status {
        let keeps_readiness = [reasons.class_missing, reasons.no_default_class].contains(&reason);
        let is_stored = snapshot.error.as_ref().is_some_and(|error| error.message.as_deref() == Some(message));
        if !is_stored || snapshot.is_ready() && !keeps_readiness {
            let mut status = json!({"error": SnapshotError::new(message.into(), view.now)});
            if !keeps_readiness {
                status["readyToUse"] = false.into();
            }
            return write(snapshot, &status).with_events([Event::warning(reason, message.into())]);
        }
    }
    let outcome = if view.attempt.refusal.is_some() { Outcome::RetryRateLimited } else { Outcome::Retry };
    Step::End(outcome, report.in_event.map(|reason| Event::warning(reason, message.into())))
}

fn write(snapshot: &Snapshot, status: &Value) -> Step {
    let if_refused = Report::event(snapshot.words().reasons.status_refused);
    Step::write(snapshot.target(), Request::status(&snapshot.meta, status), if_refused)
}

/// A merge patch would keep the field of an earlier error that this one lacks.
fn whole(error: &SnapshotError) -> Value {
    json!({"time": error.time, "message": error.message})
}
