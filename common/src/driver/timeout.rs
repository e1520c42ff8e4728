//! How long one call may take.

use std::time::Duration;

use super::{CallError, Code};

/// The deadline of one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeout {
    /// How long the call may take.
    pub duration: Duration,
    /// The flag that sets it, without its dashes. None if it is fixed.
    pub flag: Option<&'static str>,
}

impl Timeout {
    /// The text begins as Go's does, because people search events for it.
    pub(super) fn expired(self) -> CallError {
        let remedy = self.flag.map(|flag| format!(", the limit set by --{flag}")).unwrap_or_default();
        let message = format!("context deadline exceeded: no answer within {:.1?}{remedy}", self.duration);
        CallError::unanswered(Code::DEADLINE_EXCEEDED, message)
    }
}
