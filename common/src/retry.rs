//! What every loop that tries again needs: a growing pause, and a log that does not repeat itself.

use std::{
    collections::VecDeque,
    fmt::Display,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use tokio::time::Instant;

const QUIET_PERIOD: Duration = Duration::from_mins(10);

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

/// Remembers the latest errors of a loop, so that each is logged once for as long as the trouble lasts.
///
/// An error that names a request or a time is new each time. So once it has remembered enough, it lets only one more
/// through in ten minutes.
#[derive(Debug)]
pub struct LastError {
    limit: usize,
    hashes: VecDeque<u64>,
    last_new: Option<Instant>,
}

impl Default for LastError {
    fn default() -> Self {
        Self::remembering(5)
    }
}

impl LastError {
    /// Remembers up to `limit` errors.
    pub const fn remembering(limit: usize) -> Self {
        Self { limit, hashes: VecDeque::new(), last_new: None }
    }

    /// Remembers `error`, and tells whether it is to be logged.
    pub fn is_new(&mut self, error: &impl Display) -> bool {
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(error.to_string());
        let is_full = self.hashes.len() >= self.limit;
        if self.hashes.contains(&hash) || (is_full && self.last_new.is_some_and(|at| at.elapsed() < QUIET_PERIOD)) {
            return false;
        }
        if is_full {
            self.hashes.pop_front();
        }
        self.hashes.push_back(hash);
        self.last_new = Some(Instant::now());
        true
    }

    /// Forgets the errors. Call it after a success.
    pub fn clear(&mut self) {
        self.hashes.clear();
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
    fn an_error_is_new_only_once_until_a_success() {
        let mut last = LastError::default();
        assert_eq!(["a", "a", "b", "a"].map(|error| last.is_new(&error)), [true, false, true, false]);
        last.clear();
        assert!(last.is_new(&"a"));
    }

    #[tokio::test(start_paused = true)]
    async fn errors_that_all_differ_are_thinned_out() {
        let mut last = LastError::remembering(3);
        assert_eq!((0..100).filter(|error| last.is_new(error)).count(), 3);
        tokio::time::advance(QUIET_PERIOD).await;
        assert_eq!((100..200).filter(|error| last.is_new(error)).count(), 1);
    }
}
