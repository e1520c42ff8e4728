//! What a controller remembers of an object from one reconcile to the next.

use std::{collections::HashMap, hash::Hash, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::cluster::{Key, fingerprint};

/// A state for each key. The default state takes no memory, so a settled object costs nothing.
#[derive(Default)]
pub struct PerKey<S>(Mutex<HashMap<Key, S>>);

impl<S: Clone + Default + PartialEq> PerKey<S> {
    /// A copy of the key's state.
    pub fn get(&self, key: &Key) -> S {
        self.0.lock().get(key).cloned().unwrap_or_default()
    }

    /// Replaces the key's state.
    pub fn set(&self, key: &Key, state: S) {
        self.update(key, |old| *old = state);
    }

    /// Edits the key's state. `edit` must not use this map.
    pub fn update<T>(&self, key: &Key, edit: impl FnOnce(&mut S) -> T) -> T {
        let mut states = self.0.lock();
        let mut state = states.remove(key).unwrap_or_default();
        let result = edit(&mut state);
        if state != S::default() {
            states.insert(key.clone(), state);
        } else if states.is_empty() {
            states.shrink_to_fit();
        }
        result
    }
}

/// Spares the driver a request that it has called infeasible, until some time has passed or the request changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SlowRetry(Option<(u64, Instant)>);

impl SlowRetry {
    /// Holds back `request`, which is any value whose change deserves a new call, until `until`.
    pub fn new(request: impl Hash, until: Instant) -> Self {
        Self(Some((fingerprint(request), until)))
    }

    /// How much longer `request` must wait, if at all.
    pub fn remaining(self, request: impl Hash, now: Instant) -> Option<Duration> {
        let (held, until) = self.0?;
        (held == fingerprint(request) && now < until).then(|| until - now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_default_state_is_not_stored() {
        let (states, key) = (PerKey::<u8>::default(), Key::from("a"));
        states.update(&key, |count| *count += 1);
        assert_eq!(states.get(&key), 1);
        states.set(&key, 0);
        assert!(states.0.lock().is_empty());
    }

    #[test]
    fn a_slow_retry_ends_with_its_time_or_with_another_request() {
        let (now, minute) = (Instant::now(), Duration::from_mins(1));
        let hold = SlowRetry::new("a", now + minute);
        let waits = [hold.remaining("a", now), hold.remaining("b", now), hold.remaining("a", now + minute)];
        assert_eq!(waits, [Some(minute), None, None]);
    }
}
