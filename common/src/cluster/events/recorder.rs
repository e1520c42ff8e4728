//! Queues Events, and writes them a few at a time.

use std::{collections::VecDeque, sync::Arc};

use futures_util::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use super::{
    correlator::{Correlator, Series},
    occurrence::{ObjectReference, Occurrence, Severity},
    writer::deliver,
};
use crate::{cluster::api::Api, text};

const MAX_QUEUED: usize = 1000;
const MAX_CONCURRENT_WRITES: usize = 4;
const MAX_MESSAGE: usize = 8 * 1024;

struct Outbox {
    correlator: Correlator,
    /// By severity, so that warnings go first and are never crowded out.
    waiting: [VecDeque<(Occurrence, Series)>; 2],
}

/// Records Events. It never blocks, and drops what it cannot write.
#[derive(Clone)]
pub struct Recorder {
    component: Arc<str>,
    outbox: Arc<Mutex<Outbox>>,
    busy: watch::Sender<bool>,
}

impl Recorder {
    /// Starts the task that writes. `component` is the source that Events name.
    pub fn start(api: &Api, component: &str) -> Self {
        let outbox = Outbox { correlator: Correlator::new(), waiting: Default::default() };
        let recorder =
            Self { component: component.into(), outbox: Arc::new(Mutex::new(outbox)), busy: watch::Sender::new(false) };
        tokio::spawn(recorder.clone().write_all(api.in_background()));
        recorder
    }

    /// The same recorder, under another source name.
    #[must_use]
    pub fn as_component(&self, component: &str) -> Self {
        Self { component: component.into(), ..self.clone() }
    }

    /// Records an Event of the type `Normal`.
    pub fn normal(&self, object: &ObjectReference, reason: &'static str, message: &str) {
        self.record(object, Severity::Normal, reason, message);
    }

    /// Records an Event of the type `Warning`.
    pub fn warning(&self, object: &ObjectReference, reason: &'static str, message: &str) {
        self.record(object, Severity::Warning, reason, message);
    }

    /// Records an Event. A message is cut at 8 KiB.
    pub fn record(&self, object: &ObjectReference, severity: Severity, reason: &'static str, message: &str) {
        let message = text::prefix(message, MAX_MESSAGE).into();
        let (component, object) = (self.component.clone(), object.clone());
        let event = Occurrence { component, object, severity, reason, message, time: Timestamp::now() };
        let mut outbox = self.outbox.lock();
        let Some(series) = outbox.correlator.admit(&event, Instant::now()) else { return };
        let waiting = &mut outbox.waiting[severity as usize];
        if waiting.len() < MAX_QUEUED {
            waiting.push_back((event, series));
            self.busy.send_replace(true);
        }
    }

    /// Waits until nothing is left to write.
    pub async fn flushed(&self) {
        let _ = self.busy.subscribe().wait_for(|busy| !busy).await;
    }

    async fn write_all(self, api: Api) {
        let mut busy = self.busy.subscribe();
        while busy.wait_for(|busy| *busy).await.is_ok() {
            while let Some(batch) = self.next_batch() {
                join_all(batch.iter().map(|(event, series)| deliver(&api, event, *series))).await;
            }
        }
    }

    /// A repeat is written alone, because it patches an Event that an earlier write must have created.
    fn next_batch(&self) -> Option<Vec<(Occurrence, Series)>> {
        let mut outbox = self.outbox.lock();
        let Some(waiting) = outbox.waiting.iter_mut().find(|waiting| !waiting.is_empty()) else {
            outbox.waiting = Default::default();
            self.busy.send_replace(false);
            return None;
        };
        let count = waiting.iter().take(MAX_CONCURRENT_WRITES).take_while(|(_, series)| series.count == 1).count();
        Some(waiting.drain(..count.max(1)).collect())
    }
}
