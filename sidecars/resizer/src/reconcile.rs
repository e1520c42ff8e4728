//! The reads and writes that one reconcile makes for a claim and its PV.

use std::sync::Arc;

use jiff::Timestamp;
use outrigger_common::cluster::{
    Key, ResourceVersion,
    api::{Patch, Subresource},
    events::{ObjectReference, Severity},
    fingerprint,
    queue::{Outcome, PerKey, Queue},
    secrets::{Secret, SecretRef},
    store::{Record, Store, Versioned},
};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    context::Context,
    records::{ClaimRecord, VolumeRecord},
    status::Status,
    step::{End, Event, Observed, Patched, SecretRead},
};

/// A reconcile takes fewer than ten steps, and one more for each conflict.
pub const MAX_STEPS: usize = 40;
pub const TOO_MANY_STEPS: &str = "the claim or its PV keeps changing, or does not keep what is written to it";

pub struct Reconcile<'a> {
    context: &'a Context,
    pub claim_reference: ObjectReference,
    pub volume_name: Key,
    claim: Option<Versioned<Arc<ClaimRecord>>>,
    volume: Option<Versioned<VolumeRecord>>,
    /// The last Secret that was read.
    pub secret: Secret,
}

impl<'a> Reconcile<'a> {
    /// None unless the claim asks for something, and its PV is one that this instance serves.
    pub fn begin(context: &'a Context, key: &Key) -> Option<Self> {
        let (claim_reference, claim, volume) = context.claim_and_volume(key)?;
        context.serves(&claim, &volume).then(|| Self::new(context, claim_reference, claim.volume.clone()))
    }

    /// The claim need not exist any longer.
    pub fn new(context: &'a Context, claim_reference: ObjectReference, volume_name: Key) -> Self {
        Self { context, claim_reference, volume_name, claim: None, volume: None, secret: Secret::default() }
    }

    /// Reads both caches. The next patch is guarded by the versions that are read here.
    pub fn observe(&mut self) -> Observed<'_> {
        let ObjectReference { key, uid, .. } = &self.claim_reference;
        self.volume = self.context.volumes.versioned(self.volume_name.as_str());
        // A read or a conflict may have shown that the claim is a new one, or that another node serves it.
        self.claim = self.context.claims.versioned(key.as_str()).filter(|claim| {
            claim.record.uid == *uid
                && self.volume.as_ref().is_none_or(|volume| self.context.serves(&claim.record, &volume.record))
        });
        Observed {
            claim: self.claim.as_ref().map(|claim| &*claim.record),
            volume: self.volume.as_ref().map(|volume| &volume.record),
            now: Instant::now(),
            timestamp: Timestamp::now(),
        }
    }

    /// Brings the cached PV up to date with a GET.
    pub async fn get_volume(&self) -> Result<(), String> {
        let Context { term, volumes, .. } = self.context;
        volumes.refresh(&term.api, &self.volume_name).await.map_err(|error| format!("cannot read the PV: {error}"))
    }

    /// Brings the cached claim up to date with a GET.
    pub async fn get_claim(&self) -> Result<(), String> {
        let Context { term, claims, .. } = self.context;
        let result = claims.refresh(&term.api, &self.claim_reference.key).await;
        result.map_err(|error| format!("cannot read the claim: {error}"))
    }

    pub async fn read_secret(&mut self, reference: Option<SecretRef>, queue: &Arc<Queue>) -> SecretRead {
        let result = self.context.term.read_secret(reference.as_ref(), queue, &self.claim_reference.key).await;
        SecretRead { reference, result: result.map(|secret| self.secret = secret).map_err(|error| error.to_string()) }
    }

    pub async fn patch_claim(&self, status: &Status) -> Patched {
        let Some(Versioned { version, record }) = &self.claim else { return Patched::Outdated };
        let patch = record.status.patch_to(status);
        self.patch(&self.context.claims, &self.claim_reference.key, Subresource::Status, *version, patch).await
    }

    pub async fn patch_volume(&self, patch: Value) -> Patched {
        let Some(volume) = &self.volume else { return Patched::Outdated };
        self.patch(&self.context.volumes, &self.volume_name, Subresource::None, volume.version, patch).await
    }

    async fn patch<R: Record>(
        &self,
        store: &Store<R>,
        key: &Key,
        subresource: Subresource,
        version: ResourceVersion,
        mut patch: Value,
    ) -> Patched {
        let api = &self.context.term.api;
        patch["metadata"]["resourceVersion"] = json!(version);
        let result = match store.patch(api, key, subresource, &Patch::Strategic(patch)).await {
            Ok(Some(_)) => Ok(Patched::Applied),
            Ok(None) => Ok(Patched::Outdated),
            Err(error) if error.is_conflict() => store.refresh(api, key).await.map(|()| Patched::Outdated),
            Err(error) => Err(error),
        };
        result.unwrap_or_else(|error| Patched::Failed(error.to_string()))
    }

    pub fn normal_event(&self, reason: &'static str, message: &str) {
        self.context.term.events.normal(&self.claim_reference, reason, message);
    }

    /// Logs and records the Event that ends the reconcile, if there is one.
    pub fn finish(&self, End { outcome, event }: End, warnings: &LoggedWarnings) -> Outcome {
        let key = &self.claim_reference.key;
        if matches!(outcome, Outcome::Idle | Outcome::Done(_)) {
            warnings.forget(key);
        }
        if let Some(Event { severity, reason, message }) = event {
            if severity == Severity::Warning && warnings.is_new(key, &message) {
                tracing::warn!(reason, err = message, "The claim's request is not met");
            } else {
                tracing::debug!(reason, "{message}");
            }
            self.context.term.events.record(&self.claim_reference, severity, reason, &message);
        }
        outcome
    }
}

/// The last warning that was logged for each claim, so that one which lasts is logged once.
#[derive(Default)]
pub struct LoggedWarnings(PerKey<u64>);

impl LoggedWarnings {
    /// Remembers `message`, and tells whether it differs from the one before.
    pub fn is_new(&self, key: &Key, message: &str) -> bool {
        let id = fingerprint(message);
        self.0.update(key, |last| std::mem::replace(last, id) != id)
    }

    pub fn forget(&self, key: &Key) {
        self.0.set(key, 0);
    }
}

/// What is remembered of each claim from one reconcile to the next. A new claim of the same name starts afresh.
#[derive(Default)]
pub struct PerClaim<S> {
    states: PerKey<(String, S)>,
    /// These are kept apart, because a reconcile that is running overwrites its claim's state.
    retry_requests: PerKey<bool>,
}

impl<S: Clone + Default + PartialEq> PerClaim<S> {
    pub fn get(&self, claim: &ObjectReference) -> S {
        let (uid, state) = self.states.get(&claim.key);
        if uid == claim.uid { state } else { S::default() }
    }

    pub fn set(&self, claim: &ObjectReference, state: S) {
        if state == S::default() {
            self.remove(&claim.key);
        } else {
            self.states.set(&claim.key, (claim.uid.clone(), state));
        }
    }

    pub fn request_retry(&self, key: &Key) {
        self.retry_requests.set(key, true);
    }

    /// Whether a person has asked for a retry since the last call of this.
    pub fn take_retry_request(&self, key: &Key) -> bool {
        let was_requested = self.retry_requests.get(key);
        self.retry_requests.set(key, false);
        was_requested
    }

    pub fn remove(&self, key: &Key) {
        self.states.set(key, Default::default());
    }
}
