//! The steps for a content that has been released, and has no unanswered create call.

use jiff::Timestamp;
use outrigger_common::cluster::queue::Outcome;

use super::{
    attempt::{Attempt, Failure, Verdict},
    call::Purpose,
    inputs,
    request::{self, Settings},
    step::{Step, Warning, Write},
};
use crate::content::Content;

pub fn next(settings: &Settings, attempt: &Attempt, now: Timestamp) -> Step {
    let content = &attempt.content;
    // The snapshot of a group's member goes with the group's call.
    if content.deletes_snapshot && !content.is_in_group() && !attempt.memory.has_deleted_snapshot {
        if let Some(handle) = content.handle() {
            if let Some(failure) = attempt.failure_of(Purpose::Delete) {
                return failed(content, Outcome::Retry, &failure.error.to_string());
            }
            return inputs::delete(attempt, handle).unwrap_or_else(|cause| failed(content, Outcome::Retry, &cause));
        }
        if let Some(handle) = content.imported_handle().filter(|_| content.is_protected()) {
            return find_import(settings, attempt, handle, now);
        }
        // Somebody else has removed the annotation while a create call is unanswered, as a person does to end the wait.
        if attempt.memory.create.is_some() && content.is_protected() {
            return Step::Write(Write::RemoveFinalizer, Some(giving_up_by_name(settings, content)));
        }
    }
    // Without another finalizer the object goes with the next write, and nobody could read its status.
    let outlives_us = content.finalizers.len() > usize::from(content.is_protected());
    if attempt.memory.has_deleted_snapshot && content.handle().is_some() && outlives_us {
        return Step::Write(Write::Status(content.status.clone().unwrap_or_default().cleared(content.family())), None);
    }
    if content.is_protected() {
        return Step::Write(Write::RemoveFinalizer, None);
    }
    Step::End(attempt.done(content.words().delete_operation), None)
}

/// An import that was never looked up has no handle in its status. It is deleted only if the driver has it.
fn find_import(settings: &Settings, attempt: &Attempt, handle: &str, now: Timestamp) -> Step {
    let content = &attempt.content;
    if attempt.memory.is_out_of_tries() || request::look_up(content, handle).is_err() {
        return Step::Write(Write::RemoveFinalizer, Some(giving_up(content, &format!("ID {handle:?}"))));
    }
    match attempt.failure_of(Purpose::LookUp) {
        Some(Failure { verdict: Verdict::Absent, .. }) => Step::Write(Write::RemoveFinalizer, None),
        Some(failure) => failed(content, pause_after(settings, attempt, failure), &failure.error.to_string()),
        None => inputs::look_up(settings, attempt, handle, now)
            .unwrap_or_else(|cause| failed(content, Outcome::Retry, &cause)),
    }
}

/// The last tries for a deleted content start a new back-off, however long the content had been failing before.
pub fn pause_after(settings: &Settings, attempt: &Attempt, failure: &Failure) -> Outcome {
    if failure.verdict == Verdict::Unclear && attempt.is_released() {
        return Outcome::Wait(settings.backoff.after(attempt.memory.unclear_tries));
    }
    Outcome::Retry
}

/// The Warning that names a snapshot whose create call has had no clear answer.
pub fn giving_up_by_name(settings: &Settings, content: &Content) -> Warning {
    giving_up(content, &format!("name {:?}", settings.naming.name(content)))
}

/// The Warning that names a snapshot which the storage may still hold. `identity` is its name or its ID.
fn giving_up(content: &Content, identity: &str) -> Warning {
    let words = content.words();
    let message = format!(
        "The driver does not say whether it has the {} with the {identity}. The content is let go; if the storage has \
         it, delete it there",
        words.noun
    );
    Warning { reason: words.delete_failed, message }
}

fn failed(content: &Content, outcome: Outcome, cause: &str) -> Step {
    let words = content.words();
    let message = format!("Failed to delete {}: {cause}", words.noun);
    Step::End(outcome, Some(Warning { reason: words.delete_failed, message }))
}
