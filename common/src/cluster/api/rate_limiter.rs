//! Decides when an API request may leave.

use std::time::Duration;

use anyhow::ensure;
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout},
};

use crate::cluster::token_bucket::TokenBucket;

const MAX_IN_FLIGHT: u32 = 32;

/// A fixed rate of API requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    interval: Duration,
    burst: u32,
}

impl Rate {
    /// Reads the two flags as client-go does: a negative rate is none, and zero is its default of five.
    pub fn from_flags(per_second: f64, burst: i32) -> anyhow::Result<Option<Self>> {
        if per_second < 0. {
            return Ok(None);
        }
        ensure!(burst > 0 || per_second == 0., "the API burst must be positive when a rate is set, not {burst}");
        let per_second = if per_second == 0. { 5. } else { per_second.max(1e-6) };
        let burst = u32::try_from(burst).ok().filter(|burst| *burst > 0).unwrap_or(10);
        Ok(Some(Self { interval: Duration::from_secs_f64(1. / per_second), burst }))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    Normal,
    /// For Events. They go only while no normal request waits, and leave most of the burst to those that may come.
    Background,
}

struct State {
    tokens: TokenBucket,
    paused_until: Instant,
    /// A quota on Events answers 429 too, and says nothing of the API server's load.
    background_paused_until: Instant,
    in_flight: u32,
    /// How many requests may be in flight. A 429 halves it, and each success adds one.
    window: u32,
}

enum Admission {
    Now,
    NotBefore(Instant),
    AfterAnotherRequest,
}

pub struct RateLimiter {
    rate: Option<Rate>,
    state: Mutex<State>,
    /// The normal request that has waited longest holds this lock, so they are admitted in order of arrival.
    line: tokio::sync::Mutex<()>,
    request_ended: Notify,
}

/// Counts as one request in flight until it is dropped.
pub struct Permit<'a>(&'a RateLimiter);

impl RateLimiter {
    pub fn new(rate: Option<Rate>) -> Self {
        let now = Instant::now();
        let state = State {
            tokens: TokenBucket::full(now),
            paused_until: now,
            background_paused_until: now,
            in_flight: 0,
            window: MAX_IN_FLIGHT,
        };
        Self { rate, state: Mutex::new(state), line: tokio::sync::Mutex::new(()), request_ended: Notify::new() }
    }

    pub async fn admit(&self, priority: Priority) -> Permit<'_> {
        let _head_of_line = match priority {
            Priority::Normal => Some(self.line.lock().await),
            Priority::Background => None,
        };
        loop {
            let request_ended = self.request_ended.notified();
            match self.try_admit(priority, Instant::now()) {
                Admission::Now => return Permit(self),
                Admission::NotBefore(later) => sleep_until(later).await,
                // A normal request that is cancelled while it waits tells nobody, so look again after a second.
                Admission::AfterAnotherRequest => drop(timeout(Duration::from_secs(1), request_ended).await),
            }
        }
    }

    fn try_admit(&self, priority: Priority, now: Instant) -> Admission {
        let mut state = self.state.lock();
        let is_background = priority == Priority::Background;
        if is_background && now < state.background_paused_until {
            return Admission::NotBefore(state.background_paused_until);
        }
        if now < state.paused_until {
            return Admission::NotBefore(state.paused_until);
        }
        if state.in_flight >= state.window || (is_background && self.line.try_lock().is_err()) {
            return Admission::AfterAnotherRequest;
        }
        if let Some(Rate { interval, burst }) = self.rate {
            let usable = if is_background { burst / 8 + 1 } else { burst };
            if let Err(wait) = state.tokens.take(interval, usable, now) {
                return Admission::NotBefore(now + wait);
            }
        }
        state.in_flight += 1;
        Admission::Now
    }

    /// Obeys a 429 that a request of this `priority` got.
    pub fn slow_down(&self, priority: Priority, pause: Duration) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if priority == Priority::Background {
            state.background_paused_until = state.background_paused_until.max(now + pause);
            return;
        }
        // Requests that were in flight together count as one refusal.
        if now >= state.paused_until {
            state.window = (state.window / 2).max(1);
        }
        state.paused_until = state.paused_until.max(now + pause);
    }

    /// Allows one more request in flight, after a reply that asked for no pause.
    pub fn speed_up(&self) {
        let mut state = self.state.lock();
        state.window = (state.window + 1).min(MAX_IN_FLIGHT);
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.state.lock().in_flight -= 1;
        self.0.request_ended.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, future::join_all};

    use super::{Priority::*, *};

    async fn admission_millis(limiter: &RateLimiter, requests: &[Priority]) -> Vec<u128> {
        let start = Instant::now();
        join_all(requests.iter().map(|priority| limiter.admit(*priority).map(|_| start.elapsed().as_millis()))).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_leaves_at_once_and_the_rest_at_the_rate() {
        let limiter = RateLimiter::new(Rate::from_flags(5., 2).unwrap());
        assert_eq!(admission_millis(&limiter, &[Normal; 4]).await, [0, 0, 200, 400]);
        tokio::time::sleep(Duration::from_mins(1)).await;
        assert_eq!(admission_millis(&limiter, &[Normal; 3]).await, [0, 0, 200], "idle time earns one burst, no more");
    }

    #[tokio::test(start_paused = true)]
    async fn background_requests_take_what_is_left() {
        let limiter = RateLimiter::new(Rate::from_flags(10., 1).unwrap());
        assert_eq!(admission_millis(&limiter, &[Normal, Background, Normal, Normal]).await, [0, 300, 100, 200]);

        let limiter = RateLimiter::new(Rate::from_flags(10., 8).unwrap());
        let requests = [&[Background; 3][..], &[Normal; 6]].concat();
        assert_eq!(admission_millis(&limiter, &requests).await, [0, 0, 700, 0, 0, 0, 0, 0, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn without_a_rate_only_the_number_in_flight_is_bounded_and_a_429_halves_it() {
        let limiter = RateLimiter::new(None);
        let admitted = || std::iter::from_fn(|| limiter.admit(Normal).now_or_never()).collect::<Vec<_>>().len();
        assert_eq!(admitted(), 32);
        limiter.slow_down(Normal, Duration::from_secs(3));
        limiter.slow_down(Normal, Duration::from_secs(1));
        assert_eq!(admission_millis(&limiter, &[Normal]).await, [3000]);
        assert_eq!(admitted(), 16);
    }

    #[tokio::test(start_paused = true)]
    async fn a_429_for_a_background_request_pauses_only_those() {
        let limiter = RateLimiter::new(None);
        limiter.slow_down(Background, Duration::from_secs(3));
        assert_eq!(admission_millis(&limiter, &[Background, Normal]).await, [3000, 0]);
    }

    #[test]
    fn flags_are_read_as_client_go_reads_them() {
        assert_eq!(Rate::from_flags(-1., -1).unwrap(), None);
        assert_eq!(Rate::from_flags(0., 0).unwrap(), Rate::from_flags(5., 10).unwrap());
        assert!(Rate::from_flags(5., 0).is_err());
    }
}
