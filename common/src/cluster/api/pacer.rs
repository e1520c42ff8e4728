//! Decides when a request may leave.

use std::time::Duration;

use anyhow::ensure;
use parking_lot::Mutex;
use tokio::{
    sync::{Mutex as Turnstile, Notify},
    time::{Instant, sleep_until},
};

const MAX_IN_FLIGHT: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    interval: Duration,
    burst: u32,
}

impl Rate {
    /// As client-go reads the two flags: a negative rate is none, and zero is its default of five.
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
    /// Goes only when no normal request is waiting, and leaves most of the burst to those that may come.
    Spare,
}

struct State {
    /// When the token bucket is full again.
    refilled: Instant,
    paused_until: Instant,
    in_flight: u32,
    /// Halved by a 429, and won back one request at a time.
    window: u32,
}

pub struct Pacer {
    rate: Option<Rate>,
    state: Mutex<State>,
    /// Normal requests wait here, in order of arrival.
    line: Turnstile<()>,
    changed: Notify,
}

/// A place among the requests in flight.
pub struct Permit<'a>(&'a Pacer);

impl Pacer {
    pub fn new(rate: Option<Rate>) -> Self {
        let now = Instant::now();
        let state = State { refilled: now, paused_until: now, in_flight: 0, window: MAX_IN_FLIGHT };
        Self { rate, state: Mutex::new(state), line: Turnstile::new(()), changed: Notify::new() }
    }

    pub async fn admit(&self, priority: Priority) -> Permit<'_> {
        let _head_of_line = match priority {
            Priority::Normal => Some(self.line.lock().await),
            Priority::Spare => None,
        };
        loop {
            let changed = self.changed.notified();
            let yields = priority == Priority::Spare && self.line.try_lock().is_err();
            match if yields { Err(None) } else { self.try_admit(priority, Instant::now()) } {
                Ok(()) => return Permit(self),
                Err(Some(later)) => sleep_until(later).await,
                // The limit covers a normal request that gave up waiting, and so never made way.
                Err(None) => drop(tokio::time::timeout(Duration::from_secs(1), changed).await),
            }
        }
    }

    /// On refusal, when to ask again; or none, if that is when another request ends.
    fn try_admit(&self, priority: Priority, now: Instant) -> Result<(), Option<Instant>> {
        let mut state = self.state.lock();
        if now < state.paused_until {
            return Err(Some(state.paused_until));
        }
        if state.in_flight >= state.window {
            return Err(None);
        }
        if let Some(Rate { interval, burst }) = self.rate {
            let owed = state.refilled.saturating_duration_since(now);
            let credit = if priority == Priority::Spare { burst / 8 } else { burst - 1 };
            let wait = owed.saturating_sub(interval.saturating_mul(credit));
            if !wait.is_zero() {
                return Err(Some(now + wait));
            }
            state.refilled = now + owed + interval;
        }
        state.in_flight += 1;
        Ok(())
    }

    /// Watches take no token, but they too keep quiet after a 429.
    pub async fn unpaused(&self) {
        let until = self.state.lock().paused_until;
        if until > Instant::now() {
            sleep_until(until).await;
        }
    }

    pub fn slow_down(&self, pause: Duration) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        // Requests that were in flight together count as one refusal.
        if now >= state.paused_until {
            state.window = (state.window / 2).max(1);
        }
        state.paused_until = state.paused_until.max(now + pause);
    }

    pub fn speed_up(&self) {
        let mut state = self.state.lock();
        state.window = (state.window + 1).min(MAX_IN_FLIGHT);
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.0.state.lock().in_flight -= 1;
        self.0.changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::{FutureExt, future::join_all};

    use super::{Priority::*, *};

    async fn admission_millis(pacer: &Pacer, requests: &[Priority]) -> Vec<u128> {
        let start = Instant::now();
        join_all(requests.iter().map(|priority| pacer.admit(*priority).map(|_| start.elapsed().as_millis()))).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_burst_leaves_at_once_and_the_rest_at_the_rate() {
        let pacer = Pacer::new(Rate::from_flags(5., 2).unwrap());
        assert_eq!(admission_millis(&pacer, &[Normal; 4]).await, [0, 0, 200, 400]);
        tokio::time::sleep(Duration::from_mins(1)).await;
        assert_eq!(admission_millis(&pacer, &[Normal; 3]).await, [0, 0, 200], "idle time earns one burst, no more");
    }

    #[tokio::test(start_paused = true)]
    async fn spare_requests_take_what_is_left() {
        let pacer = Pacer::new(Rate::from_flags(10., 1).unwrap());
        assert_eq!(admission_millis(&pacer, &[Normal, Spare, Normal, Normal]).await, [0, 300, 100, 200]);

        let pacer = Pacer::new(Rate::from_flags(10., 8).unwrap());
        let requests = [&[Spare; 3][..], &[Normal; 6]].concat();
        assert_eq!(admission_millis(&pacer, &requests).await, [0, 0, 700, 0, 0, 0, 0, 0, 0]);
    }

    #[tokio::test(start_paused = true)]
    async fn without_a_rate_only_the_number_in_flight_is_bounded_and_a_429_halves_it() {
        let pacer = Pacer::new(None);
        let admitted = || std::iter::from_fn(|| pacer.admit(Normal).now_or_never()).collect::<Vec<_>>().len();
        assert_eq!(admitted(), 32);
        pacer.slow_down(Duration::from_secs(3));
        pacer.slow_down(Duration::from_secs(1));
        assert_eq!(admission_millis(&pacer, &[Normal]).await, [3000]);
        assert_eq!(admitted(), 16);
    }

    #[test]
    fn flags_are_read_as_client_go_reads_them() {
        assert_eq!(Rate::from_flags(-1., -1).unwrap(), None);
        assert_eq!(Rate::from_flags(0., 0).unwrap(), Rate::from_flags(5., 10).unwrap());
        assert!(Rate::from_flags(5., 0).is_err());
    }
}
