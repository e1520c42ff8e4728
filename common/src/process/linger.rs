//! Lets events gather while the process is busy.
//!
//! In a burst, most CPU goes on waking up for one small message with cold caches. So before the thread waits again it
//! sleeps a moment, which is short beside what the API server takes, and then handles all that has come in one go.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

const LONGEST: Duration = Duration::from_millis(50);
/// A pause is at most this fraction of the API server's recent round trips.
const SHARE: u32 = 2;
const ROUND_TRIP_COUNTS_FOR: Duration = Duration::from_secs(1);
/// Quick wake-ups in a row, not counting those for something urgent. One volume's work needs fewer, and so never pauses.
const BUSY_AFTER: u32 = 32;
/// For an older driver call, a pause is small beside the time that its metrics show.
const URGENT_FOR: Duration = LONGEST.saturating_mul(10);

static PACE: Mutex<Pace> = Mutex::new(Pace::IDLE);

struct Pace {
    /// A running mean, and when it was last fed. None in a process that has no API server.
    round_trip: Option<(Duration, Instant)>,
    waiting_since: Option<Instant>,
    quick_wake_ups: u32,
    urgent: usize,
    urgent_since: Option<Instant>,
}

impl Pace {
    const IDLE: Self = Self { round_trip: None, waiting_since: None, quick_wake_ups: 0, urgent: 0, urgent_since: None };

    #[cfg(any(feature = "cluster", test))]
    fn note_round_trip(&mut self, took: Duration, now: Instant) {
        let recent = self.round_trip.filter(|(_, at)| now - *at < ROUND_TRIP_COUNTS_FOR);
        self.round_trip = Some((recent.map_or(took, |(mean, _)| (mean * 7 + took) / 8), now));
    }

    fn pause(&mut self, now: Instant) -> Duration {
        let is_urgent = self.urgent > 0 && self.urgent_since.is_some_and(|since| now - since < URGENT_FOR);
        let pause = match self.round_trip.filter(|_| self.quick_wake_ups >= BUSY_AFTER && !is_urgent) {
            None => Duration::ZERO,
            Some((mean, at)) if now - at < ROUND_TRIP_COUNTS_FOR => LONGEST.min(mean / SHARE),
            // It is only watching what others do.
            Some(_) => LONGEST,
        };
        self.waiting_since = Some(now + pause);
        pause
    }

    fn woke(&mut self, now: Instant) {
        let was_quick = self.waiting_since.is_some_and(|since| now.saturating_duration_since(since) < LONGEST * 2);
        self.quick_wake_ups = if was_quick { self.quick_wake_ups.saturating_add((self.urgent == 0).into()) } else { 0 };
    }
}

pub(super) fn before_waiting() {
    let pause = PACE.lock().pause(Instant::now());
    if !pause.is_zero() {
        std::thread::sleep(pause);
    }
}

pub(super) fn after_waiting() {
    PACE.lock().woke(Instant::now());
}

#[cfg(feature = "cluster")]
pub(crate) fn note_round_trip(took: Duration) {
    PACE.lock().note_round_trip(took, Instant::now());
}

/// Held while waiting for something that a pause would slow or mismeasure.
pub(crate) struct Urgent(());

impl Urgent {
    pub(crate) fn begin() -> Self {
        let mut pace = PACE.lock();
        pace.urgent += 1;
        pace.urgent_since = Some(Instant::now());
        Self(())
    }
}

impl Drop for Urgent {
    fn drop(&mut self) {
        PACE.lock().urgent -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    fn after_wake_ups(count: u32, round_trip: Option<Duration>, now: Instant) -> Pace {
        let mut pace = Pace::IDLE;
        round_trip.into_iter().for_each(|took| pace.note_round_trip(took, now));
        for _ in 0..count {
            pace.pause(now);
            pace.woke(now);
        }
        pace
    }

    #[test]
    fn only_a_busy_controller_pauses_and_only_for_a_part_of_a_round_trip() {
        let now = Instant::now();
        let pause = |count, round_trip, later| after_wake_ups(count, round_trip, now).pause(now + later);
        assert_eq!(pause(BUSY_AFTER - 1, Some(millis(900)), millis(0)), Duration::ZERO);
        assert_eq!(pause(BUSY_AFTER, None, millis(0)), Duration::ZERO);
        assert_eq!(pause(BUSY_AFTER, Some(millis(2)), millis(0)), millis(1));
        assert_eq!(pause(BUSY_AFTER, Some(millis(900)), millis(0)), LONGEST);
        assert_eq!(pause(BUSY_AFTER, Some(millis(3)), ROUND_TRIP_COUNTS_FOR), LONGEST);
    }

    #[test]
    fn a_young_driver_call_or_a_quiet_moment_ends_the_pauses() {
        let now = Instant::now();
        let mut pace =
            Pace { urgent: 1, urgent_since: Some(now), ..after_wake_ups(BUSY_AFTER, Some(millis(900)), now) };
        assert_eq!([pace.pause(now), pace.pause(now + URGENT_FOR)], [Duration::ZERO, LONGEST]);
        pace.woke(now + millis(900));
        assert_eq!(pace.pause(now + millis(900)), Duration::ZERO);
    }
}
