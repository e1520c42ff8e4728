//! A queue's gauges.

use std::{sync::Arc, time::Duration};

use metrics::{counter, gauge};
use tokio::time::Instant;

use super::schedule::{Backlog, Schedule};

const INTERVAL: Duration = Duration::from_millis(500);

/// Two queues may have one name, so each adds its own share to a gauge, and takes it back when it ends.
pub struct QueueGauges {
    name: Arc<str>,
    operation: &'static str,
    shown: [f64; 3],
    due: Instant,
}

impl QueueGauges {
    pub fn new(name: Arc<str>, operation: &'static str) -> Self {
        counter!("workqueue_retries_total", "name" => name.clone()).increment(0);
        Self { name, operation, shown: [0.; 3], due: Instant::now() }
    }

    /// Updates the gauges if they are due, and gives the time of the next update. An empty queue needs none.
    pub fn update(&mut self, schedule: &mut Schedule, now: Instant) -> Option<Instant> {
        counter!("workqueue_adds_total", "name" => self.name.clone()).increment(schedule.take_adds());
        if schedule.is_empty() || now >= self.due {
            self.due = now + INTERVAL;
            self.show(&schedule.backlog(now));
        }
        (!schedule.is_empty()).then_some(self.due)
    }

    fn show(&mut self, backlog: &Backlog) {
        let names =
            ["workqueue_depth", "workqueue_unfinished_work_seconds", "workqueue_longest_running_processor_seconds"];
        // A float holds multiples of 1/1024 exactly, so adding a share and taking it back leaves no rounding error.
        let seconds = |time: Duration| (time.as_secs_f64() * 1024.).round() / 1024.;
        let values = [f64::from(backlog.depth), seconds(backlog.running_total), seconds(backlog.running_longest)];
        for ((name, value), shown) in names.into_iter().zip(values).zip(self.shown) {
            gauge!(name, "name" => self.name.clone()).increment(value - shown);
        }
        self.shown = values;
        gauge!("csi_sidecar_oldest_waiting_seconds", "operation" => self.operation).set(backlog.oldest);
        gauge!("csi_sidecar_failing_items", "operation" => self.operation).set(backlog.failing);
    }
}

impl Drop for QueueGauges {
    fn drop(&mut self) {
        self.show(&Backlog::default());
    }
}
