//! A token bucket, for API requests, retries, and the Events of one object.

use std::time::Duration;

use tokio::time::Instant;

/// The bucket is kept as the moment at which it is full again, so it needs no timer.
#[derive(Clone, Copy)]
pub struct TokenBucket {
    full_at: Instant,
}

impl TokenBucket {
    pub fn full(now: Instant) -> Self {
        Self { full_at: now }
    }

    /// Takes a token from a bucket that holds `burst` and gains one each `interval`, or gives the time until it can.
    pub fn take(&mut self, interval: Duration, burst: u32, now: Instant) -> Result<(), Duration> {
        let mut after = *self;
        let wait = after.reserve(interval, burst, now);
        if !wait.is_zero() {
            return Err(wait);
        }
        *self = after;
        Ok(())
    }

    /// Takes the next free token, even one that is still to come, and gives the time until it may be used.
    pub fn reserve(&mut self, interval: Duration, burst: u32, now: Instant) -> Duration {
        let missing = self.full_at.saturating_duration_since(now);
        self.full_at = now + missing + interval;
        missing.saturating_sub(interval.saturating_mul(burst.saturating_sub(1)))
    }
}
