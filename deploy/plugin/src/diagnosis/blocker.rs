//! The one thing that blocks an object.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::cause::{Cause, Nature};
use crate::{cluster::Failure, name::Name};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Blocker {
    #[serde(flatten)]
    pub cause: &'static Cause,
    /// The object at which the cause lies, which may be another than the one that was asked about.
    pub at: Name,
    pub detail: String,
    /// None if no object records it.
    pub since: Option<Timestamp>,
    pub last_error: Option<String>,
    pub last_error_time: Option<Timestamp>,
    /// A command that is part of the remedy.
    pub command: Option<String>,
}

impl Cause {
    pub fn at(&'static self, object: &Name, since: impl Into<Option<Timestamp>>, detail: String) -> Blocker {
        let (at, since) = (object.clone(), since.into());
        Blocker { cause: self, at, detail, since, last_error: None, last_error_time: None, command: None }
    }
}

impl Blocker {
    pub fn with_error(self, failure: Option<&Failure>) -> Self {
        let last_error = failure.map(|failure| failure.message.to_string());
        Self { last_error, last_error_time: failure.and_then(|failure| failure.time), ..self }
    }

    pub fn with_command(self, command: String) -> Self {
        Self { command: Some(command), ..self }
    }

    pub fn with_command_flags(self, flags: &str) -> Self {
        Self { command: self.command.map(|command| command + flags), ..self }
    }

    /// A wait counts once it has lasted for `patience`, and one of unknown length at once.
    pub fn is_stuck(&self, now: Timestamp, patience: Duration) -> bool {
        match self.cause.nature {
            Nature::Failure => true,
            Nature::Wait => self
                .since
                .is_none_or(|since| Duration::try_from(now.duration_since(since)).unwrap_or_default() >= patience),
            Nature::Intended => false,
        }
    }
}

/// A failure goes before a wait, and the oldest first.
pub fn worst(blockers: impl IntoIterator<Item = Blocker>) -> Option<Blocker> {
    blockers.into_iter().min_by_key(|blocker| (blocker.cause.nature, blocker.since))
}

impl Failure {
    /// Whether the message quotes this gRPC code.
    pub fn has_code(&self, code: &str) -> bool {
        self.message.contains(&format!("code = {code}"))
    }

    /// Whether the message quotes any gRPC code, which shows that the driver was called.
    pub fn is_from_driver(&self) -> bool {
        self.message.contains("code = ")
    }
}

/// The end of a sentence that offers the known name nearest to a misspelt one.
pub fn suggestion<'a>(wrong: &str, known: impl Iterator<Item = &'a str>) -> String {
    let likeness = known.map(|name| (strsim::normalized_damerau_levenshtein(wrong, name), name));
    let nearest = likeness.filter(|(likeness, _)| *likeness >= 0.6).max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.map_or(".".into(), |(_, name)| format!("; did you mean {name}?"))
}
