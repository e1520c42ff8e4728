//! Leader election on a Lease.

mod options;
mod rules;

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use metrics::{counter, gauge};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout, timeout_at},
};

use self::rules::{Observer, Record};
pub use self::{options::Options, rules::Timing};
use super::{
    Key, Kind, Labels, Meta,
    api::{Api, ApiError, Reply, Selection},
    events::{Recorder, Subject},
    store::Store,
};
use crate::text::sanitize;

pub const LEASE: Kind = Kind::namespaced("coordination.k8s.io/v1", "Lease", "leases");

#[derive(Deserialize)]
struct Lease {
    metadata: Meta,
    #[serde(default)]
    spec: Record,
}
crate::object!(Lease, LEASE);

/// A Lease as last read or written. The raw form carries others' labels, annotations and owners back.
struct Known {
    raw: serde_json::Map<String, Value>,
    lease: Lease,
}

impl Known {
    fn from(reply: &Reply) -> Result<Self, ApiError> {
        Ok(Self { raw: reply.decode()?, lease: reply.decode()? })
    }
}

/// Until when this process may act as the leader. It is checked by the clock at each driver call, because a process
/// that was frozen resumes its workers before it learns that the Lease is lost.
#[derive(Clone, Default)]
pub struct Authority(Arc<Mutex<Option<Instant>>>);

impl Authority {
    pub fn is_valid(&self) -> bool {
        self.until().is_some_and(|until| Instant::now() < until)
    }

    /// When it ends or ended; none on a standby.
    pub fn until(&self) -> Option<Instant> {
        *self.0.lock()
    }
}

enum Attempt {
    Won,
    HeldUntil(Instant),
}

pub struct Elector {
    api: Api,
    events: Option<Recorder>,
    key: Key,
    identity: String,
    timing: Timing,
    labels: Labels,
    observer: Observer,
    known: Option<Known>,
    authority: Authority,
}

impl Elector {
    /// `api` should be the election's alone, so that no other work can starve a renewal.
    pub fn new(api: &Api, events: Option<&Recorder>, options: &Options, name: &str, host: &str) -> Self {
        gauge!("leader_election_master_status", "name" => "").set(0);
        Self {
            api: api.if_forbidden("this replica cannot lead, and waits"),
            events: events.map(|events| events.as_component(&format!("{name}/{host}"))),
            key: Key::new(&options.namespace(), &sanitize(name)),
            identity: sanitize(host),
            timing: options.timing,
            labels: options.labels.clone(),
            observer: Observer::default(),
            known: None,
            authority: Authority::default(),
        }
    }

    pub fn authority(&self) -> Authority {
        self.authority.clone()
    }

    pub fn timing(&self) -> Timing {
        self.timing
    }

    /// Returns as the leader.
    pub async fn campaign(&mut self) {
        tracing::info!(lease = %self.key, identity = self.identity, "Standing by for the Lease");
        // The watch only hastens the next look, so a role without it still works.
        let watcher = self.api.clone();
        let fields = format!("metadata.name={}", self.key.name());
        let selection = Selection { namespace: self.key.namespace().into(), fields, ..Selection::default() };
        let store = Store::new(|lease: Lease| Some(lease.spec))
            .selecting(selection)
            .if_forbidden("a standby notices a released Lease later");
        let changed = Arc::new(Notify::new());
        let announce = changed.clone();
        tokio::select! {
            () = self.try_until_won(&changed) => {}
            never = store.follow(&watcher, move |_| announce.notify_one()) => match never {},
        }
        self.report(true);
    }

    async fn try_until_won(&mut self, changed: &Notify) {
        let mut last_error = String::new();
        loop {
            let attempt = timeout(self.timing.authority(), self.read_and_claim()).await;
            let next_look = Instant::now() + self.timing.retry.mul_f64(1. + fastrand::f64() * 1.2);
            let next_look = match attempt.unwrap_or_else(|elapsed| Err(ApiError::unreachable(&elapsed))) {
                Ok(Attempt::Won) => return,
                Ok(Attempt::HeldUntil(expiry)) => next_look.min(expiry),
                Err(error) => {
                    let repeated = std::mem::replace(&mut last_error, error.to_string()) == last_error;
                    if !repeated && !error.is_conflict() && !error.lacks_permission() {
                        tracing::warn!(lease = %self.key, err = %error, "Cannot campaign; trying again");
                    }
                    next_look
                }
            };
            let _ = timeout_at(next_look, changed.notified()).await;
        }
    }

    /// Renews the Lease, and returns once it is lost. The caller must then stop its work and call [`Self::step_down`].
    pub async fn hold(&mut self) {
        let mut pause = self.timing.renewal_interval();
        while let Some(until) = self.authority.until() {
            sleep_until(until.min(Instant::now() + pause)).await;
            if !self.authority.is_valid() {
                break;
            }
            let renewal = timeout_at(until, self.renew()).await;
            pause = match renewal {
                // A worker may have seen the lapse, so a late success does not undo it.
                _ if Instant::now() >= until => break,
                Ok(Ok(Attempt::Won)) => self.timing.renewal_interval(),
                Ok(Ok(Attempt::HeldUntil(_))) | Err(_) => break,
                Ok(Err(error)) => {
                    tracing::warn!(lease = %self.key, err = %error, "Cannot renew the Lease; trying again");
                    self.timing.renewal_interval().min(Duration::from_secs(1))
                }
            };
        }
    }

    /// Gives up leadership here, and leaves the Lease to expire.
    pub fn step_down(&mut self) {
        if self.authority.0.lock().take().is_some() {
            self.report(false);
        }
    }

    /// Steps down, and empties the Lease if it is still ours.
    pub async fn release(&mut self) {
        self.step_down();
        let release = async {
            self.read().await?;
            match self
                .known
                .as_ref()
                .map(|known| &known.lease.spec)
                .filter(|spec| spec.holder_identity == self.identity)
            {
                Some(own) => self.write(&own.released(Timestamp::now())).await,
                None => Ok(()),
            }
        };
        let limit = Duration::from_secs(3);
        if let Err(error) = timeout(limit, release).await.unwrap_or_else(|elapsed| Err(ApiError::unreachable(&elapsed)))
        {
            tracing::warn!(lease = %self.key, err = %error, "Cannot release the Lease; it will expire");
        }
    }

    async fn renew(&mut self) -> Result<Attempt, ApiError> {
        if let Ok(won) = self.claim().await {
            return Ok(won);
        }
        counter!("leader_election_slowpath_total", "name" => "").increment(1);
        self.read_and_claim().await
    }

    async fn read_and_claim(&mut self) -> Result<Attempt, ApiError> {
        self.read().await?;
        let record = self.known.as_ref().map(|known| &known.lease.spec);
        match record.and_then(|record| self.observer.held_until(record, &self.identity, Instant::now())) {
            Some(expiry) => Ok(Attempt::HeldUntil(expiry)),
            None => self.claim().await,
        }
    }

    async fn claim(&mut self) -> Result<Attempt, ApiError> {
        let sent = Instant::now();
        let current = self.known.as_ref().map(|known| &known.lease.spec);
        self.write(&Record::claim(current, &self.identity, self.timing, Timestamp::now())).await?;
        *self.authority.0.lock() = Some(sent + self.timing.authority());
        Ok(Attempt::Won)
    }

    async fn read(&mut self) -> Result<(), ApiError> {
        self.known = self.api.get_raw(LEASE, &self.key).await?.as_ref().map(Known::from).transpose()?;
        Ok(())
    }

    async fn write(&mut self, record: &Record) -> Result<(), ApiError> {
        let blank =
            || json!({"apiVersion": LEASE.api_version, "kind": LEASE.name, "metadata": {"name": self.key.name()}});
        let mut object = self.known.as_ref().map_or_else(blank, |known| known.raw.clone().into());
        let mut labels = self.known.as_ref().map(|known| known.lease.metadata.labels.clone()).unwrap_or_default();
        labels.extend(self.labels.clone());
        object["metadata"]["labels"] = json!(labels);
        object["spec"] = json!(record);
        let reply = match self.known {
            Some(_) => self.api.update(LEASE, &self.key, &object).await?,
            None => self.api.create(LEASE, self.key.namespace(), &object).await?,
        };
        self.known = Some(Known::from(&reply)?);
        Ok(())
    }

    fn report(&self, leading: bool) {
        gauge!("leader_election_master_status", "name" => "").set(u8::from(leading));
        tracing::info!(lease = %self.key, "{}", if leading { "Became leader" } else { "Stopped leading" });
        if let (Some(events), Some(known)) = (&self.events, &self.known) {
            let subject = Subject::of(&known.lease);
            let news = if leading { "became leader" } else { "stopped leading" };
            events.normal(&subject, "LeaderElection", &format!("{} {news}", self.identity));
        }
    }
}
