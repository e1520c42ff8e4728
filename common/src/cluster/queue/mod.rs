//! The work queue: keys in, at most one worker on each, back-off on failure.

mod lanes;
mod schedule;

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::FutureExt;
use metrics::{counter, gauge, histogram};
use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tracing::Instrument;

use self::schedule::Schedule;
pub use self::{
    lanes::{Lane, Side},
    schedule::{Backoff, Outcome, Trigger},
};
use super::Key;

const GAUGE_INTERVAL: Duration = Duration::from_millis(500);

pub struct Queue {
    /// Upstream's name for it, in the `workqueue_*` metrics.
    name: Arc<str>,
    /// What it does, in logs and in our own metrics.
    operation: &'static str,
    schedule: Mutex<Schedule>,
    changed: Notify,
}

impl Queue {
    pub fn new(name: &str, operation: &'static str, workers: usize, backoff: Backoff) -> Arc<Self> {
        Arc::new(Self {
            name: name.into(),
            operation,
            schedule: Mutex::new(Schedule::new(workers, backoff)),
            changed: Notify::new(),
        })
    }

    pub fn wake(&self, key: &Key) {
        self.trigger(key, Trigger::Wake, None);
    }

    pub fn nudge(&self, key: &Key) {
        self.trigger(key, Trigger::Nudge, None);
    }

    pub fn trigger(&self, key: &Key, trigger: Trigger, lane: Option<Lane>) {
        self.schedule.lock().trigger(key, trigger, lane, Instant::now());
        self.changed.notify_one();
    }

    /// For when a cause common to all has gone: ends every pause, and those that running passes are about to begin.
    pub fn wake_all(&self) {
        self.schedule.lock().wake_running();
        self.wake_parked();
    }

    pub fn wake_parked(&self) {
        self.schedule.lock().wake_parked(Instant::now());
        self.changed.notify_one();
    }

    /// Starts `work` on each key as it comes due. Runs until dropped; the passes then in `running` carry on.
    pub(crate) async fn dispatch<F>(self: &Arc<Self>, running: &mut JoinSet<()>, work: &(impl Fn(Key) -> F + Sync))
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let mut report = Report::new(self);
        loop {
            while running.try_join_next().is_some() {}
            let now = Instant::now();
            while let Some((key, waited)) = self.start_next(now) {
                histogram!("workqueue_queue_duration_seconds", "name" => self.name.clone()).record(waited);
                let span = tracing::info_span!("work", operation = self.operation, object = %key);
                running.spawn(self.clone().pass(key.clone(), work(key)).instrument(span));
            }
            let next_report = report.update(now);
            let due = self.schedule.lock().next_due().into_iter().chain(next_report).min();
            tokio::select! {
                () = self.changed.notified() => {}
                () = sleep_until(due.unwrap_or(now)), if due.is_some() => {}
            }
        }
    }

    fn start_next(&self, now: Instant) -> Option<(Key, Duration)> {
        self.schedule.lock().start_next(now)
    }

    async fn pass(self: Arc<Self>, key: Key, work: impl Future<Output = Outcome>) {
        let outcome = AssertUnwindSafe(work).catch_unwind().await.unwrap_or_else(|_| {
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
            Outcome::Retry => counter!("workqueue_retries_total", "name" => self.name.clone()).increment(1),
            Outcome::Idle | Outcome::Wait(_) => {}
        }
    }
}

/// A queue's share of the gauges. Queues may have one name, so each adds its difference and takes it back at the end.
struct Report<'a> {
    queue: &'a Queue,
    shown: [f64; 3],
    due: Instant,
}

impl<'a> Report<'a> {
    fn new(queue: &'a Queue) -> Self {
        counter!("workqueue_retries_total", "name" => queue.name.clone()).increment(0);
        Self { queue, shown: [0.; 3], due: Instant::now() }
    }

    /// Gives when the gauges are next out of date.
    fn update(&mut self, now: Instant) -> Option<Instant> {
        let mut schedule = self.queue.schedule.lock();
        counter!("workqueue_adds_total", "name" => self.queue.name.clone()).increment(schedule.take_adds());
        if schedule.is_empty() || now >= self.due {
            self.due = now + GAUGE_INTERVAL;
            self.show(&schedule.gauges(now));
        }
        (!schedule.is_empty()).then_some(self.due)
    }

    fn show(&mut self, gauges: &schedule::Gauges) {
        let names =
            ["workqueue_depth", "workqueue_unfinished_work_seconds", "workqueue_longest_running_processor_seconds"];
        // Whole 1024ths of a second add up and cancel exactly.
        let seconds = |time: Duration| (time.as_secs_f64() * 1024.).round() / 1024.;
        let values = [f64::from(gauges.depth), seconds(gauges.running_total), seconds(gauges.running_longest)];
        for ((name, value), shown) in names.into_iter().zip(values).zip(&mut self.shown) {
            gauge!(name, "name" => self.queue.name.clone()).increment(value - std::mem::replace(shown, value));
        }
        gauge!("csi_sidecar_oldest_waiting_seconds", "operation" => self.queue.operation).set(gauges.oldest);
    }
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        self.show(&schedule::Gauges::default());
    }
}

#[cfg(test)]
mod tests;
