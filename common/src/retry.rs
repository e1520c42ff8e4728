//! What every loop that tries again needs: a growing pause, and a log that does not repeat itself.

use std::{fmt::Display, time::Duration};

/// An exponential back-off.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The pause after the first failure.
    pub start: Duration,
    /// The longest pause.
    pub max: Duration,
}

impl Backoff {
    /// Returns the pause after the given number of failures in a row.
    pub fn after(self, failures: u32) -> Duration {
        let doubled = self.start.saturating_mul(2_u32.saturating_pow(failures.saturating_sub(1)));
        // A zero interval must not turn a failure into a busy loop.
        doubled.min(self.max).max(Duration::from_millis(1))
    }
}

/// Remembers the last error of a loop, so that an error is logged once for as long as it lasts.
#[derive(Debug, Default)]
pub struct LastError(Option<String>);

impl LastError {
    /// Remembers `error`, and tells whether its text differs from that of the one before.
    pub fn is_new(&mut self, error: &impl Display) -> bool {
        let text = Some(error.to_string());
        let is_new = self.0 != text;
        self.0 = text;
        is_new
    }

    /// Forgets the last error. Call it after a success.
    pub fn clear(&mut self) {
        self.0 = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_doubles_up_to_its_maximum_and_is_never_zero() {
        let backoff = Backoff { start: Duration::from_secs(1), max: Duration::from_secs(5) };
        assert_eq!([1, 2, 3, 4, u32::MAX].map(|failures| backoff.after(failures).as_secs()), [1, 2, 4, 5, 5]);
        assert!(!Backoff { start: Duration::ZERO, max: Duration::ZERO }.after(1).is_zero());
    }

    #[test]
    fn an_error_is_new_when_it_changes_or_follows_a_success() {
        let mut last = LastError::default();
        assert_eq!(["a", "a", "b", "a"].map(|error| last.is_new(&error)), [true, false, true, true]);
        last.clear();
        assert!(last.is_new(&"a"));
    }
}
