//! Folds repeated events together and limits noisy objects, by client-go's rules.

use std::{
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::Instant;

use super::{Event, Severity, recent::Recent};

const BURST: u32 = 25;
const REFILL: Duration = Duration::from_mins(5);
const DISTINCT_MESSAGES: usize = 10;
const SIMILARITY_GAP: Duration = Duration::from_mins(10);

/// The Event object that an occurrence belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Series {
    pub first: Timestamp,
    pub count: u32,
    pub combined: bool,
}

/// Keyed by hashes, because a collision costs no more than a folded event.
pub struct Correlator {
    hasher: RandomState,
    /// When each object's allowance is whole again.
    allowances: Recent<Instant>,
    /// When the last similar event came, and the distinct messages so far. Zero is a free place.
    similar: Recent<(Instant, [u32; DISTINCT_MESSAGES - 1])>,
    series: Recent<Series>,
}

impl Correlator {
    pub fn new() -> Self {
        Self { hasher: RandomState::new(), allowances: Recent::new(), similar: Recent::new(), series: Recent::new() }
    }

    /// `None` drops the occurrence, which still counts in the next one written.
    pub fn admit(&mut self, event: &Event, now: Instant) -> Option<Series> {
        let source: (&str, &str, &str, Severity) =
            (&event.component, event.subject.key.as_str(), &event.subject.uid, event.severity);
        let group = self.hasher.hash_one((source, event.reason));
        let exact = self.hasher.hash_one((group, &event.message));

        let (last, messages) = self.similar.get_or_insert(group, (now, Default::default()));
        if now - std::mem::replace(last, now) > SIMILARITY_GAP {
            messages.fill(0);
        }
        let message = ((exact >> 32) as u32).max(1);
        let place = messages.iter_mut().find(|known| [0, message].contains(known));
        let combined = place.map(|place| *place = message).is_none();

        let fresh = Series { first: event.time, count: 0, combined };
        let series = self.series.get_or_insert(if combined { group } else { exact }, fresh);
        series.count = series.count.saturating_add(1);

        let whole = self.allowances.get_or_insert(self.hasher.hash_one(source), now);
        let owed = whole.saturating_duration_since(now);
        (owed <= REFILL * (BURST - 1)).then(|| {
            *whole = now + owed + REFILL;
            *series
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{Version, events::Subject};

    fn event(severity: Severity, message: &str) -> Event {
        let subject =
            Subject { kind: crate::cluster::events::EVENT, key: "ns/a".into(), uid: "u".into(), version: Version(1) };
        Event { component: "c".into(), subject, severity, reason: "R", message: message.into(), time: Timestamp::now() }
    }

    #[test]
    fn repeats_are_counted_and_limited_for_each_severity() {
        let (mut correlator, now) = (Correlator::new(), Instant::now());
        let mut count = |severity, now| correlator.admit(&event(severity, "m"), now).map(|series| series.count);
        for expected in 1..=25 {
            assert_eq!(count(Severity::Normal, now), Some(expected));
        }
        assert_eq!(count(Severity::Normal, now), None);
        assert_eq!(count(Severity::Warning, now), Some(1));
        assert_eq!(count(Severity::Normal, now + REFILL), Some(27));
        assert_eq!(count(Severity::Normal, now + REFILL), None);
    }

    #[test]
    fn the_tenth_distinct_message_starts_a_combined_event_until_a_gap() {
        let (mut correlator, now) = (Correlator::new(), Instant::now());
        let mut admit = |n: u32, now| {
            correlator.admit(&event(Severity::Warning, &n.to_string()), now).map(|s| (s.combined, s.count))
        };
        (1..=9).for_each(|n| assert_eq!(admit(n, now), Some((false, 1))));
        assert_eq!([admit(10, now), admit(11, now)], [Some((true, 1)), Some((true, 2))]);
        assert_eq!(admit(12, now + SIMILARITY_GAP * 2), Some((false, 1)));
    }
}
