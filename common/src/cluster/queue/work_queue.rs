//! Runs a reconcile for each key as it comes due.

use std::{
    hash::{Hash, Hasher},
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::FutureExt;
use metrics::{counter, histogram};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tracing::Instrument;

use super::{
    gauges::QueueGauges,
    lanes::Lane,
    schedule::{Outcome, Schedule, Trigger},
};
use crate::{cluster::Key, retry::Backoff};

/// The keys that are to be reconciled.
pub struct Queue {
    /// Upstream's name for it, in the `workqueue_*` metrics.
    name: Arc<str>,
    /// What it does, in logs and in our own metrics.
    pub(crate) operation: &'static str,
    schedule: Mutex<Schedule>,
    changed: Notify,
    workers: usize,
    /// Each reconcile that waits for a resource which the API server holds up has a receiver. They are told whenever a
    /// key finds no worker.
    short_of_workers: watch::Sender<()>,
}

tokio::task_local! {
    static RECONCILE: Reconcile;
}

/// The work on one key of one queue, as the API client sees it.
#[derive(Clone)]
pub(crate) struct Reconcile {
    queue: Weak<Queue>,
    key: Key,
}

impl Queue {
    /// `name` is upstream's for the queue, and `operation` says what it does. Both are metric labels.
    pub fn new(name: &str, operation: &'static str, workers: usize, backoff: Backoff) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            operation,
            schedule: Mutex::new(Schedule::new(workers, backoff)),
            changed: Notify::new(),
            workers,
            short_of_workers: watch::Sender::new(()),
        })
    }

    /// Has the key reconciled, and ends its back-off.
    pub fn enqueue_now(&self, key: &Key) {
        self.trigger(key, Trigger::ResetBackoff, None);
    }

    /// Has the key reconciled, after any back-off that it is in.
    pub fn enqueue(&self, key: &Key) {
        self.trigger(key, Trigger::Enqueue, None);
    }

    /// Takes over a key whose write has just failed elsewhere, as if it had ended in [`Outcome::RetryRateLimited`].
    pub fn enqueue_later(&self, key: &Key) {
        self.schedule.lock().park_failed(key, Instant::now());
        self.changed.notify_one();
    }

    /// The general form of [`Self::enqueue`].
    pub fn trigger(&self, key: &Key, trigger: Trigger, lane: Option<Lane>) {
        self.schedule.lock().trigger(key, trigger, lane, Instant::now());
        self.changed.notify_one();
    }

    /// Ends every back-off and wait, and repeats the reconciles that are running. Call it when a cause of failure that all
    /// keys share has gone.
    pub fn retry_all_now(&self) {
        self.schedule.lock().retry_running_now();
        self.retry_parked_now();
    }

    /// Ends every back-off and wait.
    pub fn retry_parked_now(&self) {
        self.schedule.lock().retry_parked_now(Instant::now());
        self.changed.notify_one();
    }

    /// Whether the key is ready, running or waiting.
    pub(crate) fn contains(&self, key: &Key) -> bool {
        self.schedule.lock().contains(key)
    }

    /// Starts `reconcile` on each key as it comes due. Runs until dropped; the tasks then in `running` carry on.
    pub(crate) async fn dispatch<F>(self: &Arc<Self>, running: &mut JoinSet<()>, reconcile: &(impl Fn(Key) -> F + Sync))
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let mut gauges = QueueGauges::new(self.name.clone(), self.operation);
        loop {
            while running.try_join_next().is_some() {}
            let now = Instant::now();
            while let Some((key, waited)) = self.start_next(now) {
                histogram!("workqueue_queue_duration_seconds", "name" => self.name.clone()).record(waited);
                let span = tracing::info_span!("work", operation = self.operation, object = %key);
                let current = Reconcile { queue: Arc::downgrade(self), key: key.clone() };
                let work = self.clone().run_one(key.clone(), reconcile(key));
                running.spawn(RECONCILE.scope(current, work).instrument(span));
            }
            if self.schedule.lock().has_ready() {
                self.short_of_workers.send_replace(());
            }
            let next_update = gauges.update(&mut self.schedule.lock(), now);
            let due = self.schedule.lock().next_due().into_iter().chain(next_update).min();
            tokio::select! {
                () = self.changed.notified() => {}
                () = sleep_until(due.unwrap_or(now)), if due.is_some() => {}
            }
        }
    }

    fn start_next(&self, now: Instant) -> Option<(Key, Duration)> {
        self.schedule.lock().start_next(now)
    }

    async fn run_one(self: Arc<Self>, key: Key, reconcile: impl Future<Output = Outcome>) {
        let outcome = AssertUnwindSafe(reconcile).catch_unwind().await.unwrap_or_else(|_| {
            tracing::error!("A bug stopped the work on this object; it will be tried again");
            Outcome::Retry
        });
        let times = self.schedule.lock().finish(&key, outcome, Instant::now());
        self.changed.notify_one();
        let Some((worked, since_request)) = times else { return };
        histogram!("workqueue_work_duration_seconds", "name" => self.name.clone()).record(worked);
        match outcome {
            Outcome::Done(operation) => {
                histogram!("csi_sidecar_request_duration_seconds", "operation" => operation).record(since_request);
            }
            Outcome::Retry | Outcome::RetryRateLimited => {
                counter!("workqueue_retries_total", "name" => self.name.clone()).increment(1);
            }
            Outcome::Idle | Outcome::Wait(_) | Outcome::InProgress(_) | Outcome::Later(_) => {}
        }
    }
}

impl Reconcile {
    /// The one that this task runs, if any.
    pub fn current() -> Option<Self> {
        RECONCILE.try_with(Self::clone).ok()
    }

    /// For a reconcile that is held up. Returns when a key finds no worker, and more than half of them are held up. The
    /// others wait on, so a resource that is only slow still gets its work done.
    pub async fn until_worker_is_needed(&self) {
        let Some(queue) = self.queue.upgrade() else { return };
        let mut shortage = queue.short_of_workers.subscribe();
        queue.changed.notify_one();
        while shortage.changed().await.is_ok() && queue.short_of_workers.receiver_count() <= queue.workers / 2 {}
    }

    /// Ends the key's back-off.
    pub fn retry_now(&self) {
        if let Some(queue) = self.queue.upgrade() {
            queue.schedule.lock().retry_now(&self.key, Instant::now());
            queue.changed.notify_one();
        }
    }
}

impl PartialEq for Reconcile {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key && self.queue.ptr_eq(&other.queue)
    }
}

impl Eq for Reconcile {}

impl Hash for Reconcile {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.key.hash(hasher);
    }
}
