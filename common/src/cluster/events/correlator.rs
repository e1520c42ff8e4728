//! Folds repeated events together and limits noisy objects, by client-go's rules.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZero,
    time::Duration,
};

use jiff::Timestamp;
use lru::LruCache;
use tokio::time::Instant;

use super::occurrence::Occurrence;
use crate::cluster::token_bucket::TokenBucket;

const CACHE_SIZE: NonZero<usize> = NonZero::new(4096).unwrap();
/// client-go's spam filter: one object gets this many Events of one type at once, and then one in each `REFILL`.
const BURST: u32 = 25;
const REFILL: Duration = Duration::from_mins(5);
/// Repeats only raise an Event's count, so those of all objects share one rate.
const REPEAT_INTERVAL: Duration = Duration::from_millis(200);
const REPEAT_BURST: u32 = 200;
/// With this many distinct messages for one object and reason, further ones are combined into one Event.
const DISTINCT_MESSAGES: usize = 9;
const SIMILARITY_GAP: Duration = Duration::from_mins(10);

/// The Event object that an occurrence belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Series {
    pub first: Timestamp,
    pub count: i32,
    pub combined: bool,
}

/// The recent occurrences for one object and reason.
struct Similar {
    last: Instant,
    messages: Vec<u64>,
}

/// Keyed by hashes, because a collision costs no more than a folded Event.
pub struct Correlator {
    hasher: RandomState,
    spam_filters: LruCache<u64, TokenBucket>,
    similar: LruCache<u64, Similar>,
    series: LruCache<u64, Series>,
    repeats: TokenBucket,
}

impl Correlator {
    pub fn new() -> Self {
        let repeats = TokenBucket::full(Instant::now());
        Self { hasher: RandomState::new(), spam_filters: cache(), similar: cache(), series: cache(), repeats }
    }

    /// Gives the Event to write. `None` drops the occurrence, which still raises the `count` of the next one written.
    pub fn admit(&mut self, occurrence: &Occurrence, now: Instant) -> Option<Series> {
        let Occurrence { component, object, severity, reason, message, time } = occurrence;
        let source = self.hasher.hash_one((component, &object.key, &object.uid, severity));
        let group = self.hasher.hash_one((source, reason));
        let exact = self.hasher.hash_one((group, message));

        let similar = self.similar.get_or_insert_mut(group, || Similar { last: now, messages: Vec::new() });
        if now - similar.last > SIMILARITY_GAP {
            similar.messages.clear();
        }
        similar.last = now;
        if !similar.messages.contains(&exact) && similar.messages.len() < DISTINCT_MESSAGES {
            similar.messages.push(exact);
        }
        let combined = !similar.messages.contains(&exact);

        let fresh = || Series { first: *time, count: 0, combined };
        let series = self.series.get_or_insert_mut(if combined { group } else { exact }, fresh);
        series.count = series.count.saturating_add(1);

        let spam_filter = self.spam_filters.get_or_insert_mut(source, || TokenBucket::full(now));
        let is_within_repeat_rate = series.count == 1 || self.repeats.take(REPEAT_INTERVAL, REPEAT_BURST, now).is_ok();
        (is_within_repeat_rate && spam_filter.take(REFILL, BURST, now).is_ok()).then_some(*series)
    }
}

/// `LruCache::new` would take the memory of a full cache at once.
fn cache<V>() -> LruCache<u64, V> {
    let mut cache = LruCache::unbounded();
    cache.resize(CACHE_SIZE);
    cache
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::{
        Lease,
        events::{ObjectReference, Severity},
    };

    fn event(severity: Severity, message: &str) -> Occurrence {
        let (component, object) = ("c".into(), ObjectReference::of(&Lease::default()));
        Occurrence { component, object, severity, reason: "R", message: message.into(), time: Timestamp::now() }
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
    fn the_repeats_of_all_objects_share_one_rate() {
        let (mut correlator, now) = (Correlator::new(), Instant::now());
        let admitted_in_each_round = [(); 3].map(|()| {
            let occurrences =
                (0..1000).map(|n| Occurrence { component: n.to_string().into(), ..event(Severity::Warning, "") });
            occurrences.filter_map(|occurrence| correlator.admit(&occurrence, now)).count()
        });
        assert_eq!(admitted_in_each_round, [1000, 200, 0]);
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
