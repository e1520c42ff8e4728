//! Folds repeated events together and limits noisy objects, by client-go's rules.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
    time::Duration,
};

use jiff::Timestamp;
use lru::LruCache;
use tokio::time::Instant;

use super::{Event, Severity};

const REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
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
    allowances: LruCache<u64, Instant>,
    similar: LruCache<u64, (Instant, Vec<u64>)>,
    series: LruCache<u64, Series>,
}

impl Correlator {
    pub fn new() -> Self {
        let (allowances, similar, series) =
            (LruCache::sparse(REMEMBERED), LruCache::sparse(REMEMBERED), LruCache::sparse(REMEMBERED));
        Self { hasher: RandomState::new(), allowances, similar, series }
    }

    /// `None` drops the occurrence, which still counts in the next one written.
    pub fn admit(&mut self, event: &Event, now: Instant) -> Option<Series> {
        let source: (&str, &str, &str, Severity) =
            (&event.component, event.subject.key.as_str(), &event.subject.uid, event.severity);
        let group = self.hasher.hash_one((source, event.reason));
        let exact = self.hasher.hash_one((group, &event.message));

        let (last, messages) = self.similar.get_or_insert_mut(group, || (now, Vec::new()));
        if now - std::mem::replace(last, now) > SIMILARITY_GAP {
            messages.clear();
        }
        if !messages.contains(&exact) {
            messages.push(exact);
        }
        let combined = messages.len() >= DISTINCT_MESSAGES;
        messages.truncate(DISTINCT_MESSAGES - 1);

        let fresh = || Series { first: event.time, count: 0, combined };
        let series = self.series.get_or_insert_mut(if combined { group } else { exact }, fresh);
        series.count = series.count.saturating_add(1);

        let whole = self.allowances.get_or_insert_mut(self.hasher.hash_one(source), || now);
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
