//! The next step for a content.

use std::time::Duration;

use jiff::Timestamp;
use outrigger_common::cluster::queue::Outcome;

use super::{
    attempt::{Attempt, Verdict},
    call::Purpose,
    deletion, inputs, members,
    request::Settings,
    step::{Step, Warning, Write},
};
use crate::content::Content;

/// The longest pause between two polls of a snapshot that is not ready yet.
const MAX_POLL_PAUSE: Duration = Duration::from_secs(30);

/// Decides what the reconcile does next.
pub fn next(settings: &Settings, attempt: &Attempt, now: Timestamp) -> Step {
    let (content, memory) = (&attempt.content, &attempt.memory);
    if attempt.had_api_failure {
        return Step::End(Outcome::RetryRateLimited, None);
    }
    if attempt.is_gone {
        return Step::End(Outcome::Idle, lost_answer(attempt));
    }
    if attempt.had_conflict {
        return Step::GetContent;
    }
    if attempt.has_foreign_class && memory.create.is_none() {
        return Step::End(Outcome::Idle, None);
    }
    if let Some(write) = store_outcome(settings, attempt, now) {
        return write;
    }
    if attempt.is_released() && !content.is_being_created {
        return deletion::next(settings, attempt, now);
    }
    if content.is_ready() {
        return Step::End(attempt.done(content.words().create_operation), None);
    }
    if attempt.failure.is_some() {
        return Step::End(deletion::pause_after_failure(settings, attempt), None);
    }
    if memory.answer.is_some() {
        let is_poll = other_id(attempt).is_none();
        return Step::End(
            if is_poll { Outcome::InProgress(poll_pause(settings, content, now)) } else { Outcome::Retry },
            None,
        );
    }
    ask_driver(settings, attempt, now)
}

/// The writes that follow from a call, or from an annotation that is left over. None when all are made.
fn store_outcome(settings: &Settings, attempt: &Attempt, now: Timestamp) -> Option<Step> {
    let (content, memory) = (&attempt.content, &attempt.memory);
    let other_id = other_id(attempt);
    // With a handle that came after the release, an import that has never worked would lose its snapshot.
    let is_late = attempt.is_released() && content.has_never_worked();
    // The handle must be stored before the annotation goes, or a crash between the two would lose the snapshot.
    if let Some(answer) = memory.answer.as_ref().filter(|_| other_id.is_none() && !content.is_ready() && !is_late) {
        let status = content.status.clone().unwrap_or_default().with_answer(answer, now);
        if content.status.as_ref() != Some(&status) {
            return Some(Step::Write(Write::Status(status), None));
        }
    }
    if content.is_being_created {
        let verdict = attempt.failure_of(Purpose::Create).map(|failure| failure.verdict);
        let is_refused = verdict == Some(Verdict::Absent);
        let is_known = content.handle().is_some() || content.is_ready() || memory.has_deleted_snapshot;
        if is_refused || is_known || !content.is_dynamic() {
            return Some(Step::Write(Write::BeingCreated(false), None));
        }
        // A last try may take the snapshot, which would then be retained with nothing to name it.
        let has_no_use_for_tries = attempt.is_on_last_tries() && !content.deletes_snapshot;
        if attempt.is_released() && (memory.is_out_of_tries() || has_no_use_for_tries) {
            return Some(Step::Write(Write::BeingCreated(false), Some(deletion::giving_up_by_name(settings, content))));
        }
        // Upstream lets a content go at once if the last answer before its release was final, so that is stored.
        match (verdict.filter(|_| !attempt.is_released()), content.has_call_ended) {
            (Some(Verdict::Unclear), false) => return Some(Step::Write(Write::CallEnded, None)),
            (Some(Verdict::Open), true) => return Some(Step::Write(Write::BeingCreated(true), None)),
            _ => {}
        }
    }
    // What fails on the way to a deletion is reported in an Event, and leaves the status alone.
    let failure = attempt.failure.as_ref().filter(|it| it.purpose == Purpose::Create || !attempt.is_released());
    let cause = failure.map(|failure| attempt.describe(failure)).or(other_id)?;
    store_error(content, &cause, now)
}

fn ask_driver(settings: &Settings, attempt: &Attempt, now: Timestamp) -> Step {
    let content = &attempt.content;
    let planned = if content.is_dynamic() {
        // Without the finalizer the content could go during the call, and nothing would record the snapshot's ID.
        content.is_protected().then(|| inputs::create(settings, attempt))
    } else if let Some(imported) = content.imported_handle() {
        Some(inputs::look_up(settings, attempt, content.handle().unwrap_or(imported), now))
    } else {
        members::poll(settings, attempt, now)
    };
    match planned {
        Some(Ok(step)) => step,
        // The class or the Secret has gone, perhaps with the namespace, and upstream would not have needed it.
        Some(Err(_)) if attempt.is_on_last_tries() => {
            Step::Write(Write::BeingCreated(false), Some(deletion::giving_up_by_name(settings, content)))
        }
        Some(Err(cause)) => store_error(content, &cause, now).unwrap_or(Step::End(Outcome::Retry, None)),
        None => Step::End(Outcome::Idle, None),
    }
}

/// None if the status has that error already, or another replica has seen the snapshot ready meanwhile.
fn store_error(content: &Content, cause: &str, now: Timestamp) -> Option<Step> {
    if content.is_ready() {
        return None;
    }
    let words = content.words();
    let is_creation = content.is_dynamic() && content.handle().is_none();
    let message = format!("Failed to {} {}: {cause}", if is_creation { "create" } else { "check" }, words.noun);
    let status = content.status.clone().unwrap_or_default().with_error(&message, now)?;
    let is_first = is_creation && content.status.is_none();
    let reason = if is_first { words.creation_failed } else { words.check_failed };
    Some(Step::Write(Write::Status(status), Some(Warning::event(reason, message))))
}

/// Says so if the driver has answered a repeated create call with another snapshot than before.
fn other_id(attempt: &Attempt) -> Option<String> {
    let (stored, answered) = (attempt.content.handle()?, attempt.memory.answer.as_ref()?.handle.as_deref()?);
    (stored != answered).then(|| format!("the driver answered with the ID {stored:?}, and now with {answered:?}"))
}

/// Somebody has removed the content by force while its create call was running.
fn lost_answer(attempt: &Attempt) -> Option<Warning> {
    let (content, handle) = (&attempt.content, attempt.memory.answer.as_ref()?.handle.as_deref()?);
    let words = content.words();
    let message = format!("The content is gone, and the storage keeps its {} {handle:?}", words.noun);
    (content.is_dynamic() && content.handle() != Some(handle)).then_some(Warning::event(words.creation_failed, message))
}

/// A tenth of the content's age, so that a snapshot is seen to be ready at most a tenth later than it is.
fn poll_pause(settings: &Settings, content: &Content, now: Timestamp) -> Duration {
    (content.age(now) / 10).min(MAX_POLL_PAUSE).min(settings.backoff.max).max(settings.backoff.after(1))
}
