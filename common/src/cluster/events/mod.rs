//! Core v1 Events, written in the background with the request budget that other work leaves.

mod correlator;
mod recent;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::future::join_all;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{sync::watch, time::Instant};

use self::correlator::{Correlator, Series};
use super::{
    Key, Kind, Object, Version,
    api::{Api, ApiError, Part, Patch},
};
use crate::text;

const EVENT: Kind = Kind::namespaced("v1", "Event", "events");
const BACKLOG: usize = 1000;
const AT_ONCE: usize = 4;
const MAX_MESSAGE: usize = 8 * 1024;
const TRIES: u32 = 12;
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// The object that an event is about.
#[derive(Clone, Debug)]
pub struct Subject {
    pub kind: Kind,
    pub key: Key,
    pub uid: String,
    pub version: Version,
}

impl Subject {
    pub fn of<O: Object>(object: &O) -> Self {
        let meta = object.meta();
        Self { kind: O::KIND, key: meta.key(), uid: meta.uid.clone(), version: meta.resource_version }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Severity {
    Warning,
    Normal,
}

struct Event {
    component: Arc<str>,
    subject: Subject,
    severity: Severity,
    reason: &'static str,
    message: String,
    time: Timestamp,
}

struct Outbox {
    correlator: Correlator,
    /// By severity, so that warnings go first and are never crowded out.
    waiting: [VecDeque<(Event, Series)>; 2],
}

#[derive(Clone)]
pub struct Recorder {
    component: Arc<str>,
    outbox: Arc<Mutex<Outbox>>,
    busy: watch::Sender<bool>,
}

impl Recorder {
    pub fn start(api: &Api, component: &str) -> Self {
        let outbox = Outbox { correlator: Correlator::new(), waiting: Default::default() };
        let recorder =
            Self { component: component.into(), outbox: Arc::new(Mutex::new(outbox)), busy: watch::Sender::new(false) };
        tokio::spawn(recorder.clone().write_all(api.with_spare_budget().if_forbidden("some events are not recorded")));
        recorder
    }

    /// The same outbox, under another source name.
    #[must_use]
    pub fn as_component(&self, component: &str) -> Self {
        Self { component: component.into(), ..self.clone() }
    }

    pub fn normal(&self, subject: &Subject, reason: &'static str, message: &str) {
        self.record(subject, Severity::Normal, reason, message);
    }

    pub fn warning(&self, subject: &Subject, reason: &'static str, message: &str) {
        self.record(subject, Severity::Warning, reason, message);
    }

    pub fn record(&self, subject: &Subject, severity: Severity, reason: &'static str, message: &str) {
        let message = text::prefix(message, MAX_MESSAGE).into();
        let (component, subject) = (self.component.clone(), subject.clone());
        let event = Event { component, subject, severity, reason, message, time: Timestamp::now() };
        let mut outbox = self.outbox.lock();
        let Some(series) = outbox.correlator.admit(&event, Instant::now()) else { return };
        let waiting = &mut outbox.waiting[severity as usize];
        if waiting.len() < BACKLOG {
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

    /// A repeat goes alone, because the Event that it counts must be there first.
    fn next_batch(&self) -> Option<Vec<(Event, Series)>> {
        let mut outbox = self.outbox.lock();
        let Some(waiting) = outbox.waiting.iter_mut().find(|waiting| !waiting.is_empty()) else {
            outbox.waiting = Default::default();
            self.busy.send_replace(false);
            return None;
        };
        let count = waiting.iter().take(AT_ONCE).take_while(|(_, series)| series.count == 1).count();
        Some(waiting.drain(..count.max(1)).collect())
    }
}

async fn deliver(api: &Api, event: &Event, series: Series) {
    let mut tries = 1..TRIES;
    while let Err(error) = write(api, event, series).await {
        if !matches!(error, ApiError::Unreachable(_)) || tries.next().is_none() {
            return tracing::debug!(object = %event.subject.key, reason = event.reason, err = %error, "Dropping an event");
        }
        tokio::time::sleep(RETRY_INTERVAL.mul_f64(fastrand::f64())).await;
    }
}

async fn write(api: &Api, event: &Event, series: Series) -> Result<(), ApiError> {
    let Subject { kind, key, uid, version } = &event.subject;
    let namespace = if kind.namespaced { key.namespace() } else { "default" };
    // The suffix must fit within a name's 253 characters.
    let name =
        format!("{}.{:x}", text::prefix(key.name(), 236).trim_end_matches(['.', '-']), series.first.as_nanosecond());
    let message =
        if series.combined { &format!("(combined from similar events): {}", event.message) } else { &event.message };
    let (first, last) = (format!("{:.0}", series.first), format!("{:.0}", event.time));

    if series.count > 1 {
        let repeat = Patch::Strategic(json!({"count": series.count, "lastTimestamp": last, "message": message}));
        match api.patch(EVENT, &Key::new(namespace, &name), Part::Object, &repeat).await {
            Err(error) if error.is_not_found() => {}
            outcome => return outcome.map(drop),
        }
    }
    let object = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name},
        "involvedObject": {
            "apiVersion": kind.api_version,
            "kind": kind.name,
            "namespace": key.namespace(),
            "name": key.name(),
            "uid": uid,
            "resourceVersion": version,
        },
        "type": format!("{:?}", event.severity),
        "reason": event.reason,
        "message": message,
        "count": series.count,
        "firstTimestamp": first,
        "lastTimestamp": last,
        "source": {"component": event.component},
        "reportingComponent": event.component,
    });
    api.create(EVENT, namespace, &object).await.map(drop)
}
