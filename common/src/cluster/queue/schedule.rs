//! When each key is worked on. Time comes in as an argument.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tokio::time::Instant;

use super::lanes::{Lane, Lanes};
use crate::{
    cluster::{Key, token_bucket::TokenBucket},
    retry::Backoff,
};

/// client-go's bound on all the retries of one queue: ten a second, after a burst of a hundred.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_BURST: u32 = 100;

/// How a reconcile ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// There was nothing to do.
    Idle,
    /// The named operation is complete.
    Done(&'static str),
    /// It failed, and is tried again after a back-off.
    Retry,
    /// The same, and all such retries of the queue share one rate. It is for a write that the API server refuses.
    RetryRateLimited,
    /// It is blocked until a change enqueues it, and is reconciled again after this long at the latest.
    Wait(Duration),
    /// The same, for work that is going well and takes time. It does not count as failing.
    InProgress(Duration),
    /// Nothing is wrong, and nothing is due before this time or a change. Meanwhile it is not a part of the backlog.
    Later(Duration),
}

/// Why a key is enqueued, from the weakest reason to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trigger {
    /// A periodic resync, which goes behind new work and ends no pause.
    Resync,
    /// The object changed, perhaps by our own write. A back-off stands.
    Enqueue,
    /// The request changed, or the cause of a failure went away. A back-off ends.
    ResetBackoff,
}

enum State {
    /// It waits for a worker. `ticket` names its entry in [`Schedule::ready`].
    Ready { since: Instant, ticket: u64 },
    /// `trigger` is the strongest that has come since the reconcile began.
    Running { since: Instant, lane: Option<Lane>, trigger: Option<Trigger> },
    /// It is in a back-off or a wait, which a trigger at least as strong as `ends_on` ends early.
    Parked { until: Instant, ends_on: Trigger },
}

struct Item {
    state: State,
    lane: Option<Lane>,
    failures: u32,
    /// Its last reconcile failed, or found it blocked.
    is_failing: bool,
    /// None while no work is due.
    requested: Option<Instant>,
}

#[derive(Default)]
pub struct Backlog {
    pub depth: u32,
    pub failing: u32,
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
    retries: TokenBucket,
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
            retries: TokenBucket::full(Instant::now()),
            tickets: 0,
            tickets_counted: 0,
        }
    }

    pub fn trigger(&mut self, key: &Key, trigger: Trigger, lane: Option<Lane>, now: Instant) {
        let Some(item) = self.items.get_mut(key) else {
            let state = State::Ready { since: now, ticket: 0 };
            self.items.insert(key.clone(), Item { state, lane, failures: 0, is_failing: false, requested: Some(now) });
            return self.make_ready(key, trigger == Trigger::Resync, now);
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

    /// Puts a key that is not queued into its first back-off. One that is queued is only enqueued again.
    pub fn park_failed(&mut self, key: &Key, now: Instant) {
        if self.items.contains_key(key) {
            return self.trigger(key, Trigger::Enqueue, None, now);
        }
        let until = now + self.backoff.after(1).max(self.retries.reserve(RETRY_INTERVAL, RETRY_BURST, now));
        let state = State::Parked { until, ends_on: Trigger::ResetBackoff };
        self.items.insert(key.clone(), Item { state, lane: None, failures: 1, is_failing: true, requested: Some(now) });
        self.parked.insert((until, key.clone()));
    }

    /// Ends one key's back-off, if it has or is about to have one. It keeps its lane, and goes behind new work.
    pub fn retry_now(&mut self, key: &Key, now: Instant) {
        match self.items.get_mut(key).map(|item| &mut item.state) {
            Some(State::Running { trigger, .. }) => *trigger = Some(Trigger::ResetBackoff),
            Some(State::Parked { until, .. }) => {
                self.parked.remove(&(*until, key.clone()));
                self.make_ready(key, true, now);
            }
            Some(State::Ready { .. }) | None => {}
        }
    }

    /// Ends every back-off and wait.
    pub fn retry_parked_now(&mut self, now: Instant) {
        for (_, key) in std::mem::take(&mut self.parked) {
            self.make_ready(&key, true, now);
        }
    }

    /// Has each running reconcile followed at once by another, however it ends.
    pub fn retry_running_now(&mut self) {
        for item in self.items.values_mut() {
            if let State::Running { trigger, .. } = &mut item.state {
                *trigger = Some(Trigger::ResetBackoff);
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

    /// Gives how long the reconcile took, and how long ago the work was first requested.
    pub fn finish(&mut self, key: &Key, outcome: Outcome, now: Instant) -> Option<(Duration, Duration)> {
        let item = self.items.get_mut(key)?;
        let State::Running { since, lane, trigger } = &item.state else { return None };
        self.ready.finished(lane.as_ref());
        let (times, trigger) = ((now - *since, now - item.requested.unwrap_or(now)), *trigger);
        item.is_failing = matches!(outcome, Outcome::Retry | Outcome::RetryRateLimited | Outcome::Wait(_));
        let pause = match outcome {
            Outcome::Idle | Outcome::Done(_) => {
                (item.failures, item.requested) = (0, None);
                None
            }
            Outcome::Retry => {
                item.failures = item.failures.saturating_add(1);
                Some((self.backoff.after(item.failures), Trigger::ResetBackoff))
            }
            Outcome::RetryRateLimited => {
                item.failures = item.failures.saturating_add(1);
                let turn = self.retries.reserve(RETRY_INTERVAL, RETRY_BURST, now);
                Some((self.backoff.after(item.failures).max(turn), Trigger::ResetBackoff))
            }
            Outcome::Wait(longest) | Outcome::InProgress(longest) => Some((longest, Trigger::Enqueue)),
            Outcome::Later(pause) => {
                (item.failures, item.requested) = (0, None);
                Some((pause, Trigger::Enqueue))
            }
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
            _ => self.make_ready(key, trigger == Some(Trigger::Resync), now),
        }
        Some(times)
    }

    /// Whether a key waits for a worker.
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.parked.first().map(|(due, _)| *due)
    }

    /// How many times an item has become ready since this was last asked.
    pub fn take_adds(&mut self) -> u64 {
        let adds = self.tickets - self.tickets_counted;
        self.tickets_counted = self.tickets;
        adds
    }

    pub fn contains(&self, key: &Key) -> bool {
        self.items.contains_key(key)
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn backlog(&self, now: Instant) -> Backlog {
        let mut backlog = Backlog::default();
        for item in self.items.values() {
            backlog.oldest = backlog.oldest.max(now - item.requested.unwrap_or(now));
            backlog.failing += u32::from(item.is_failing);
            match item.state {
                State::Ready { .. } => backlog.depth += 1,
                State::Running { since, .. } => {
                    backlog.running_total += now - since;
                    backlog.running_longest = backlog.running_longest.max(now - since);
                }
                State::Parked { .. } => {}
            }
        }
        backlog
    }

    fn make_ready(&mut self, key: &Key, is_retry: bool, now: Instant) {
        if let Some(item) = self.items.get_mut(key) {
            self.tickets += 1;
            item.requested.get_or_insert(now);
            item.state = State::Ready { since: now, ticket: self.tickets };
            self.ready.push((key.clone(), self.tickets), item.lane.as_ref(), is_retry);
        }
    }
}
