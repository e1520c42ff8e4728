//! One resource's share of the API client. A 429 or a hang stays within it.

use std::{collections::HashSet, future::pending, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use super::error::ApiError;
use crate::cluster::queue::Reconcile;

pub const MAX_IN_FLIGHT: u32 = 16;
/// A resource whose requests have had no answer but 429 for this long is *held up*.
const PATIENCE: Duration = Duration::from_secs(5);
/// Trouble that returns within this time is the same trouble. It is twice the longest back-off of the defaults.
const TROUBLE_MEMORY: Duration = Duration::from_mins(10);

pub struct Share {
    /// Such as `secrets`, or `lists of leases`.
    name: String,
    state: Mutex<State>,
    /// The request that has waited longest holds this lock, so they leave in order of arrival.
    pub(super) line: tokio::sync::Mutex<()>,
    /// Requests that have been refused join the line one at a time, so that new ones need not wait for them all.
    pub(super) retry_line: tokio::sync::Mutex<()>,
}

struct State {
    paused_until: Instant,
    in_flight: u32,
    /// How many requests may be in flight. A 429 halves it, and each success adds one.
    window: u32,
    /// How many requests have been sent and have not ended, counting those that wait to be sent again.
    open: u32,
    /// When the latest answer came, or else when the first of the open requests left.
    last_progress: Instant,
    /// The reconciles that gave their workers up, and that the next answer brings back.
    displaced: HashSet<Reconcile>,
    last_trouble: Option<Instant>,
    has_warned: bool,
}

/// Whether a request may leave.
pub enum Admission {
    Now,
    NotBefore(Instant),
    AfterAnotherRequest,
}

/// Counts as one open request until it is dropped.
pub struct Open<'a>(&'a Share);

impl Share {
    pub(super) fn new(name: String) -> Self {
        let state = State {
            paused_until: Instant::now(),
            in_flight: 0,
            window: MAX_IN_FLIGHT,
            open: 0,
            last_progress: Instant::now(),
            displaced: HashSet::new(),
            last_trouble: None,
            has_warned: false,
        };
        Self {
            name,
            state: Mutex::new(state),
            line: tokio::sync::Mutex::default(),
            retry_line: tokio::sync::Mutex::default(),
        }
    }

    /// A resource never has more requests in flight than the client has `free` places, so it leaves some to others.
    pub(super) fn admission(&self, free: u32) -> Admission {
        let state = self.state.lock();
        if Instant::now() < state.paused_until {
            Admission::NotBefore(state.paused_until)
        } else if state.in_flight >= state.window.min(free) {
            Admission::AfterAnotherRequest
        } else {
            Admission::Now
        }
    }

    pub(super) fn take_place(&self) {
        self.state.lock().in_flight += 1;
    }

    pub(super) fn free_place(&self) {
        self.state.lock().in_flight -= 1;
    }

    pub(super) fn open(&self) -> Open<'_> {
        let mut state = self.state.lock();
        if state.open == 0 {
            state.last_progress = Instant::now();
        }
        state.open += 1;
        Open(self)
    }

    /// Obeys a reply that asked for a pause. Tells whether the resource will be held up by its end.
    pub(super) fn slow_down(&self, pause: Duration) -> bool {
        let now = Instant::now();
        let mut state = self.state.lock();
        // Requests that were in flight together count as one refusal.
        if now >= state.paused_until {
            state.window = (state.window / 2).max(1);
        }
        state.paused_until = state.paused_until.max(now + pause);
        state.paused_until >= state.last_progress + PATIENCE
    }

    /// Notes a reply that asked for no pause, or a piece of its body.
    pub(super) fn note_progress(&self) {
        let mut state = self.state.lock();
        state.window = (state.window + 1).min(MAX_IN_FLIGHT);
        state.last_progress = Instant::now();
        for reconcile in std::mem::take(&mut state.displaced) {
            reconcile.retry_now();
        }
    }

    /// Logs trouble when it begins, and warns of it once if it `is_lasting`.
    pub(super) fn report(&self, cause: &str, is_lasting: bool) {
        let mut state = self.state.lock();
        let is_new = state.last_trouble.replace(Instant::now()).is_none_or(|last| last.elapsed() > TROUBLE_MEMORY);
        state.has_warned &= !is_new;
        if is_lasting && !state.has_warned {
            state.has_warned = true;
            tracing::warn!(resource = self.name, cause, "The API server holds up one resource; other work goes on");
        } else if is_new {
            tracing::info!(resource = self.name, cause, "Pausing the requests for one resource");
        }
    }

    /// Returns when a reconcile that waits for this resource must fail, because it is held up and other keys need the
    /// worker. It never returns outside a reconcile.
    pub(crate) async fn until_displaced(&self) -> ApiError {
        let Some(reconcile) = Reconcile::current() else { return pending().await };
        loop {
            self.until_held_up().await;
            reconcile.until_worker_is_needed().await;
            if self.is_held_up() {
                self.state.lock().displaced.insert(reconcile);
                return ApiError::Unreachable(format!("it holds up {}, so other work goes first", self.name));
            }
        }
    }

    /// The same for a write. It may record the driver's work, and a whole backlog must not be sent to the driver at
    /// once only to fail here, so each waits for a while of its own.
    pub(super) async fn until_write_is_displaced(&self) -> ApiError {
        sleep(PATIENCE).await;
        self.until_displaced().await
    }

    fn is_held_up(&self) -> bool {
        let state = self.state.lock();
        (state.open > 0 || Instant::now() < state.paused_until) && state.last_progress.elapsed() >= PATIENCE
    }

    async fn until_held_up(&self) {
        while !self.is_held_up() {
            let soonest = self.state.lock().last_progress + PATIENCE;
            sleep_until(if soonest > Instant::now() { soonest } else { Instant::now() + PATIENCE }).await;
        }
    }
}

impl Drop for Open<'_> {
    fn drop(&mut self) {
        self.0.state.lock().open -= 1;
    }
}
