//! The steps for a content that has been released, and has no unanswered create call.

use jiff::Timestamp;
use outrigger_common::cluster::queue::Outcome;

use super::{
    attempt::{Attempt, Failure, GroupState, Verdict},
    call::Purpose,
    inputs, members,
    request::{self, Settings},
    step::{Step, Warning, Write},
};
use crate::{content::Content, family::Family};

pub fn next(settings: &Settings, attempt: &Attempt, now: Timestamp) -> Step {
    let content = &attempt.content;
    let has_deleted_snapshot = attempt.memory.has_deleted_snapshot;
    // The snapshot of a group's member goes with the group's call.
    if content.deletes_snapshot && !content.is_in_group() && !has_deleted_snapshot {
        if let Some(handle) = content.handle() {
            return delete(attempt, handle);
        }
        if let Some(handle) =
            content.imported_handle().filter(|_| content.is_unbound_import() && content.is_protected())
        {
            return find_import(settings, attempt, handle, now);
        }
    }
    // Without another finalizer the object goes with the next write, and nobody could read its status.
    let outlives_us = content.finalizers.len() > usize::from(content.is_protected());
    if has_deleted_snapshot && content.handle().is_some() && outlives_us {
        return Step::Write(Write::Status(content.status.clone().unwrap_or_default().cleared(content.family())), None);
    }
    if content.is_protected() {
        return Step::Write(Write::RemoveFinalizer, what_stays(settings, attempt));
    }
    Step::End(attempt.done(content.words().delete_operation), None)
}

fn delete(attempt: &Attempt, handle: &str) -> Step {
    let content = &attempt.content;
    // The content may be forced away while this lasts, and then only these warnings have the ID.
    let failed = |cause: &str| failed(content, Outcome::Retry, &format!("{cause} (ID {handle:?})"));
    if let Some(failure) = attempt.failure_of(Purpose::Delete) {
        return failed(&failure.error.to_string());
    }
    let planned = match content.family() {
        Family::Snapshot => inputs::delete(attempt, handle, Vec::new()),
        Family::Group => members::delete_group(attempt, handle),
    };
    planned.unwrap_or_else(|cause| failed(&cause))
}

/// Backup tools expire a snapshot by deleting an unbound import of it. It is deleted only if the driver has it.
fn find_import(settings: &Settings, attempt: &Attempt, handle: &str, now: Timestamp) -> Step {
    let content = &attempt.content;
    let identity = format!("ID {handle:?}");
    if attempt.memory.is_out_of_tries() || request::look_up(content, handle).is_err() {
        return Step::Write(Write::RemoveFinalizer, Some(giving_up(content, &identity)));
    }
    let pause = pause_after_failure(settings, attempt);
    match attempt.failure_of(Purpose::LookUp) {
        Some(Failure { verdict: Verdict::Absent, .. }) => {
            let cause = format!("The driver does not show the {} with the {identity}", content.words().noun);
            Step::Write(Write::RemoveFinalizer, Some(letting_go(content, &cause)))
        }
        Some(failure) => failed(content, pause, &failure.error.to_string()),
        None => inputs::look_up(settings, attempt, handle, now).unwrap_or_else(|cause| failed(content, pause, &cause)),
    }
}

/// Names what the storage may keep once the content has gone, unless the content's policy says to keep it.
fn what_stays(settings: &Settings, attempt: &Attempt) -> Option<Warning> {
    let content = &attempt.content;
    if attempt.memory.has_deleted_snapshot {
        return None;
    }
    if content.is_dynamic() && content.handle().is_none() {
        // Somebody else has removed the annotation while a create call is unanswered, as a person does to end the wait.
        if attempt.memory.create.is_some() {
            return Some(giving_up_by_name(settings, content));
        }
        let only_logged = || Warning { is_event: false, ..giving_up_by_name(settings, content) };
        return attempt.had_unclear_refusal().then(only_logged);
    }
    if !content.deletes_snapshot {
        return None;
    }
    if let Some(handle) = content.imported_handle().filter(|_| content.has_never_worked()) {
        let noun = content.words().noun;
        let cause = format!("The import of the {noun} with the ID {handle:?} has never worked, so that is not deleted");
        return Some(letting_go(content, &cause));
    }
    let group =
        content.group_handle().filter(|_| matches!(attempt.group, GroupState::Dropped | GroupState::Unknown))?;
    let handle = content.handle()?;
    let cause = format!(
        "The snapshot with the ID {handle:?} can only be deleted with its group snapshot {group:?}, which no \
         VolumeGroupSnapshotContent names"
    );
    Some(letting_go(content, &cause))
}

/// The last tries for a deleted content start a new back-off, however long the content had been failing before.
pub fn pause_after_failure(settings: &Settings, attempt: &Attempt) -> Outcome {
    if attempt.is_on_last_tries() {
        return Outcome::Wait(settings.backoff.after(attempt.memory.last_tries.saturating_add(1)));
    }
    Outcome::Retry
}

/// The Warning that names a snapshot whose create call has had no clear answer.
pub fn giving_up_by_name(settings: &Settings, content: &Content) -> Warning {
    giving_up(content, &format!("name {:?}", settings.naming.name(content)))
}

/// The Warning that names a snapshot which the storage may still hold. `identity` is its name or its ID.
fn giving_up(content: &Content, identity: &str) -> Warning {
    let noun = content.words().noun;
    letting_go(content, &format!("The driver does not say whether it has the {noun} with the {identity}"))
}

fn letting_go(content: &Content, cause: &str) -> Warning {
    let message = format!("{cause}. The content is let go; if the storage has it and nobody wants it, delete it there");
    Warning::event(content.words().delete_failed, message)
}

fn failed(content: &Content, outcome: Outcome, cause: &str) -> Step {
    let words = content.words();
    Step::End(outcome, Some(Warning::event(words.delete_failed, format!("Failed to delete {}: {cause}", words.noun))))
}
