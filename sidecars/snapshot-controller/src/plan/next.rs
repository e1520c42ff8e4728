//! The next step of a reconcile.

use std::ops::ControlFlow::{Break, Continue};

use jiff::Timestamp;
use outrigger_common::cluster::queue::Outcome;

use super::{
    attempt::Attempt,
    binding, claim, content, deletion,
    settings::Settings,
    status,
    step::{Event, Step},
    view::{IDLE, View},
};
use crate::{
    records::{Cache, Record},
    resource::Target,
};

pub fn next(settings: &Settings, cache: &dyn Cache, attempt: &Attempt, now: Timestamp) -> Step {
    if attempt.has_failed || attempt.has_too_many_writes() {
        return Step::End(Outcome::RetryRateLimited, None);
    }
    if let Some(target) = &attempt.conflict {
        return Step::Get(target.clone());
    }
    let view = View { settings, cache, attempt, now };
    let subject = view.known(&attempt.subject);
    if let Some((report, message)) = &attempt.refusal {
        if let Some(Record::Snapshot(snapshot)) = subject {
            return status::fail(&view, &snapshot, *report, message);
        }
        let warning = report.in_event.map(|reason| Event::warning(reason, message.clone()));
        return Step::End(Outcome::RetryRateLimited, warning);
    }
    let (Break(step) | Continue(step)) = match subject {
        Some(Record::Snapshot(snapshot)) if snapshot.meta.is_deleting => deletion::next(&view, &snapshot),
        Some(Record::Snapshot(snapshot)) => binding::next(&view, &snapshot),
        Some(Record::Content(content)) => content::next(&view, &content),
        Some(Record::Claim(claim)) => claim::next(&view, &claim),
        _ => Continue(IDLE),
    };
    step
}

/// Whether a reconcile of the object would do anything, as far as the cache shows.
pub fn is_due(settings: &Settings, cache: &dyn Cache, target: &Target) -> bool {
    next(settings, cache, &Attempt::new(target.clone()), Timestamp::UNIX_EPOCH) != IDLE
}
