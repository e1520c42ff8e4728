//! Takes, renews and releases the Lease.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{self as coordination, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use metrics::{counter, gauge};
use serde_json::{Map, Value, json};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until, timeout_at},
};

use super::{
    options::Options,
    rules::{self, Observer, Timing},
    validity::LeaseValidity,
};
use crate::{
    cluster::{
        Key, Lease, Object, StringMap,
        api::{Api, ApiError, Encoded, Selector, Subresource},
        events::{ObjectReference, Recorder},
        non_empty,
        store::Informer,
    },
    retry::LastError,
    text::sanitize,
};

/// The Lease as last read or written. Updates are built on the raw form, so that others' annotations and owners survive.
struct ObservedLease {
    raw: Map<String, Value>,
    lease: Lease,
}

impl ObservedLease {
    fn decode(reply: &Encoded) -> Result<Self, ApiError> {
        Ok(Self { raw: reply.decode()?, lease: reply.decode()? })
    }
}

enum Attempt {
    Won,
    /// Another replica holds the Lease, which expires then unless it is renewed.
    HeldUntil(Instant),
}

/// One replica's part in the election.
pub struct Elector {
    api: Api,
    events: Option<Recorder>,
    key: Key,
    identity: String,
    timing: Timing,
    labels: StringMap,
    observer: Observer,
    known: Option<ObservedLease>,
    validity: LeaseValidity,
}

impl Elector {
    /// Contends for the Lease `name` as `host`, and keeps `validity` up to date.
    pub fn new(
        api: &Api,
        events: Option<&Recorder>,
        options: &Options,
        name: &str,
        host: &str,
        validity: LeaseValidity,
    ) -> Self {
        gauge!("leader_election_master_status", "name" => "").set(0);
        Self {
            api: api.for_election(),
            events: events.map(|events| events.as_component(&format!("{name}/{host}"))),
            key: options.lease_key(name),
            identity: sanitize(host),
            timing: options.timing,
            labels: options.labels.clone(),
            observer: Observer::default(),
            known: None,
            validity,
        }
    }

    /// Returns once this replica is the leader.
    pub async fn campaign(&mut self) {
        tracing::info!(lease = %self.key, identity = self.identity, "Standing by for the Lease");
        // The watch only hastens the next attempt, so a role without it still works.
        let fields = Some(format!("metadata.name={}", self.key.name()));
        let selector = Selector { namespace: self.key.namespace().into(), fields, labels: None };
        let store = Informer::selecting(selector).subscribe(|lease: Lease| Some(lease.spec));
        let changed = Arc::new(Notify::new());
        let announce = changed.clone();
        let informer = store.run_informer(&self.api, move |_| announce.notify_one());
        tokio::select! {
            () = self.try_until_won(&changed) => {}
            never = informer => match never {},
        }
        self.report(true);
    }

    async fn try_until_won(&mut self, changed: &Notify) {
        let mut last_error = LastError::default();
        loop {
            let attempt = before(Instant::now() + self.timing.validity(), self.read_and_acquire()).await;
            let mut next_attempt = Instant::now() + self.timing.retry.mul_f64(1. + fastrand::f64() * 1.2);
            match attempt {
                Ok(Attempt::Won) => return,
                Ok(Attempt::HeldUntil(expiry)) => {
                    last_error.clear();
                    next_attempt = next_attempt.min(expiry);
                }
                Err(error) if error.is_conflict() || error.lacks_permission() || !last_error.is_new(&error) => {}
                Err(error) => tracing::warn!(lease = %self.key, err = %error, "Cannot acquire the Lease; trying again"),
            }
            let _ = timeout_at(next_attempt, changed.notified()).await;
        }
    }

    /// Renews the Lease, and returns once it is lost. The caller must then stop its work and call [`Self::step_down`].
    pub async fn hold(&mut self) {
        let mut pause = self.timing.renewal_interval();
        let mut last_error = LastError::default();
        while let Some(until) = self.validity.until() {
            sleep_until(until.min(Instant::now() + pause)).await;
            if !self.validity.is_valid() {
                break;
            }
            pause = match timeout_at(until, self.renew()).await {
                // A worker may have seen the Lease lapse, so a late success does not undo that.
                _ if Instant::now() >= until => break,
                Ok(Ok(Attempt::Won)) => {
                    last_error.clear();
                    self.timing.renewal_interval()
                }
                Ok(Ok(Attempt::HeldUntil(_))) | Err(_) => break,
                Ok(Err(error)) => {
                    if last_error.is_new(&error) {
                        tracing::warn!(lease = %self.key, err = %error, "Cannot renew the Lease; trying again");
                    }
                    self.timing.renewal_interval().min(Duration::from_secs(1))
                }
            };
        }
    }

    /// Gives up leadership here, and leaves the Lease to expire.
    pub fn step_down(&mut self) {
        if self.validity.until().is_some() {
            self.validity.set(None);
            self.report(false);
        }
    }

    /// Steps down, and empties the Lease if it is still ours and `deadline` allows.
    pub async fn release(&mut self, deadline: Instant) {
        self.step_down();
        let release = async {
            self.read().await?;
            match self.spec() {
                Some(spec) if rules::holder(spec) == self.identity => {
                    self.write(rules::released(spec, Timestamp::now())).await
                }
                _ => Ok(()),
            }
        };
        if let Err(error) = before(deadline, release).await {
            tracing::warn!(lease = %self.key, err = %error, "Cannot release the Lease; it will expire");
        }
    }

    async fn renew(&mut self) -> Result<Attempt, ApiError> {
        if let Ok(won) = self.acquire().await {
            return Ok(won);
        }
        counter!("leader_election_slowpath_total", "name" => "").increment(1);
        self.read_and_acquire().await
    }

    async fn read_and_acquire(&mut self) -> Result<Attempt, ApiError> {
        self.read().await?;
        if let Some(known) = &self.known
            && let Some(expiry) = self.observer.held_until(&known.lease.spec, &self.identity, Instant::now())
        {
            return Ok(Attempt::HeldUntil(expiry));
        }
        self.acquire().await
    }

    async fn acquire(&mut self) -> Result<Attempt, ApiError> {
        let sent = Instant::now();
        self.write(rules::acquired(self.spec(), &self.identity, self.timing, Timestamp::now())).await?;
        self.validity.set(Some(sent + self.timing.validity()));
        Ok(Attempt::Won)
    }

    fn spec(&self) -> Option<&LeaseSpec> {
        self.known.as_ref().map(|known| &known.lease.spec)
    }

    async fn read(&mut self) -> Result<(), ApiError> {
        self.known = self.api.get_raw(Lease::KIND, &self.key).await?.as_ref().map(ObservedLease::decode).transpose()?;
        Ok(())
    }

    async fn write(&mut self, spec: LeaseSpec) -> Result<(), ApiError> {
        let reply = if let Some(ObservedLease { raw, lease }) = &self.known {
            let (mut object, mut labels) = (Value::Object(raw.clone()), lease.metadata.labels.clone());
            labels.extend(self.labels.clone());
            object["metadata"]["labels"] = json!(labels);
            object["spec"] = json!(spec);
            self.api.update(Lease::KIND, &self.key, Subresource::None, &object).await?
        } else {
            let (name, labels) = (Some(self.key.name().into()), non_empty(self.labels.clone()));
            let metadata = ObjectMeta { name, labels, ..Default::default() };
            self.api.create(self.key.namespace(), &coordination::Lease { metadata, spec: Some(spec) }).await?
        };
        self.known = Some(ObservedLease::decode(&reply)?);
        Ok(())
    }

    fn report(&self, leading: bool) {
        gauge!("leader_election_master_status", "name" => "").set(u8::from(leading));
        tracing::info!(lease = %self.key, "{}", if leading { "Became leader" } else { "Stopped leading" });
        if let (Some(events), Some(known)) = (&self.events, &self.known) {
            let news = if leading { "became leader" } else { "stopped leading" };
            events.normal(&ObjectReference::of(&known.lease), "LeaderElection", &format!("{} {news}", self.identity));
        }
    }
}

async fn before<T>(deadline: Instant, requests: impl Future<Output = Result<T, ApiError>>) -> Result<T, ApiError> {
    timeout_at(deadline, requests).await.map_err(|elapsed| ApiError::unreachable(&elapsed))?
}
