//! When each key is worked on. Time comes in as an argument.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tokio::time::Instant;

use super::lanes::{Lane, Lanes};
use crate::cluster::Key;
pub use crate::retry::Backoff;

/// How a pass over one key ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// There was nothing to do.
    Idle,
    /// The named operation is complete.
    Done(&'static str),
    /// It failed: back off.
    Retry,
    /// It waits for something whose arrival will nudge it; look again after this long at the latest.
    Wait(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trigger {
    /// A routine look, which goes behind new work and ends no pause.
    Revisit,
    /// Something changed, perhaps by our own hand. A back-off stands.
    Nudge,
    /// The request changed, or the cause of a failure went away. A back-off ends.
    Wake,
}

enum State {
    Ready { since: Instant, ticket: u64 },
    Running { since: Instant, lane: Option<Lane>, trigger: Option<Trigger> },
    Parked { until: Instant, ends_on: Trigger },
}

struct Item {
    state: State,
    lane: Option<Lane>,
    failures: u32,
    requested: Instant,
}

#[derive(Default)]
pub struct Gauges {
    pub depth: u32,
    pub running_total: Duration,
    pub running_longest: Duration,
    pub oldest: Duration,
}

pub struct Schedule {
    backoff: Backoff,
    items: HashMap<Key, Item>,
    /// An entry counts only while its ticket is the item's, so that an item can change lanes.
    ready: Lanes<(Key, u64)>,
    parked: BTreeSet<(Instant, Key)>,
    tickets: u64,
    tickets_counted: u64,
}

impl Schedule {
    pub fn new(workers: usize, backoff: Backoff) -> Self {
        Self {
            backoff,
            items: HashMap::new(),
            ready: Lanes::new(workers),
            parked: BTreeSet::new(),
            tickets: 0,
            tickets_counted: 0,
        }
    }

    pub fn trigger(&mut self, key: &Key, trigger: Trigger, lane: Option<Lane>, now: Instant) {
        let Some(item) = self.items.get_mut(key) else {
            let state = State::Ready { since: now, ticket: 0 };
            self.items.insert(key.clone(), Item { state, lane, failures: 0, requested: now });
            return self.make_ready(key, trigger == Trigger::Revisit, now);
        };
        let moved = std::mem::replace(&mut item.lane, lane) != item.lane;
        match &mut item.state {
            State::Running { trigger: pending, .. } => *pending = (*pending).max(Some(trigger)),
            State::Ready { .. } if moved => self.make_ready(key, false, now),
            State::Parked { until, ends_on } if trigger >= *ends_on => {
                self.parked.remove(&(*until, key.clone()));
                self.make_ready(key, false, now);
            }
            State::Ready { .. } | State::Parked { .. } => {}
        }
    }

    /// Ends every pause.
    pub fn wake_parked(&mut self, now: Instant) {
        for (_, key) in std::mem::take(&mut self.parked) {
            self.make_ready(&key, true, now);
        }
    }

    /// Has each running pass followed by another, should it fail or wait.
    pub fn wake_running(&mut self) {
        for item in self.items.values_mut() {
            if let State::Running { trigger, .. } = &mut item.state {
                *trigger = Some(Trigger::Wake);
            }
        }
    }

    /// The next key to work on, with how long it waited for a worker.
    pub fn start_next(&mut self, now: Instant) -> Option<(Key, Duration)> {
        while self.next_due().is_some_and(|due| due <= now) {
            let (_, key) = self.parked.pop_first()?;
            self.make_ready(&key, true, now);
        }
        loop {
            let (key, held) = self.ready.pop()?;
            if let Some(item) = self.items.get_mut(&key)
                && let State::Ready { since, ticket } = item.state
                && ticket == held
            {
                self.ready.started(item.lane.as_ref());
                item.state = State::Running { since: now, lane: item.lane.clone(), trigger: None };
                return Some((key, now - since));
            }
        }
    }

    /// Gives how long the pass took, and how long ago the work was first requested.
    pub fn finish(&mut self, key: &Key, outcome: Outcome, now: Instant) -> Option<(Duration, Duration)> {
        let item = self.items.get_mut(key)?;
        let State::Running { since, lane, trigger } = &item.state else { return None };
        self.ready.finished(lane.as_ref());
        let (times, trigger) = ((now - *since, now - item.requested), *trigger);
        let pause = match outcome {
            Outcome::Idle | Outcome::Done(_) => {
                (item.failures, item.requested) = (0, now);
                None
            }
            Outcome::Retry => {
                item.failures = item.failures.saturating_add(1);
                Some((self.backoff.after(item.failures), Trigger::Wake))
            }
            Outcome::Wait(longest) => Some((longest, Trigger::Nudge)),
        };
        match pause {
            Some((pause, ends_on)) if trigger < Some(ends_on) => {
                item.state = State::Parked { until: now + pause, ends_on };
                self.parked.insert((now + pause, key.clone()));
            }
            None if trigger.is_none() => {
                self.items.remove(key);
                if self.items.is_empty() {
                    self.items.shrink_to_fit();
                }
            }
            _ => self.make_ready(key, trigger == Some(Trigger::Revisit), now),
        }
        Some(times)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.parked.first().map(|(due, _)| *due)
    }

    /// How many times an item has become ready since this was last asked.
    pub fn take_adds(&mut self) -> u64 {
        self.tickets - std::mem::replace(&mut self.tickets_counted, self.tickets)
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn gauges(&self, now: Instant) -> Gauges {
        let mut gauges = Gauges::default();
        for item in self.items.values() {
            gauges.oldest = gauges.oldest.max(now - item.requested);
            match item.state {
                State::Ready { .. } => gauges.depth += 1,
                State::Running { since, .. } => {
                    gauges.running_total += now - since;
                    gauges.running_longest = gauges.running_longest.max(now - since);
                }
                State::Parked { .. } => {}
            }
        }
        gauges
    }

    fn make_ready(&mut self, key: &Key, is_retry: bool, now: Instant) {
        if let Some(item) = self.items.get_mut(key) {
            self.tickets += 1;
            item.state = State::Ready { since: now, ticket: self.tickets };
            self.ready.push((key.clone(), self.tickets), item.lane.as_ref(), is_retry);
        }
    }
}
