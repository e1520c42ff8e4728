//! Carries out expansions.

mod plan;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use outrigger_common::{
    cluster::{
        Key,
        api::{ApiError, Subresource},
        events::ObjectReference,
        queue::{Outcome, Queue},
        secrets::{Secret, SecretError},
        store::{Change, Versioned},
    },
    migration::SourceError,
    storage::{AccessError, Bytes},
};
use outrigger_proto::csi::{CapacityRange, ControllerExpandVolumeRequest};
use serde_json::{Value, json};
use tokio::time::Instant;

use self::plan::{Finality, Grown, Plan, Refusal, RetryState, Settings};
use crate::{
    ANNOTATE, Expansion, Options, Profile, RECOVERY,
    records::{ClaimRecord, PRE_RESIZE_CAPACITY, VolumeRecord},
    resizer::{Memories, Shared},
    status::now,
    users::Users,
};

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Source(#[from] SourceError),
    #[error(transparent)]
    Access(#[from] AccessError),
    #[error(transparent)]
    Secret(#[from] SecretError),
    #[error("cannot record the new size: {0}")]
    Unrecorded(#[from] ApiError),
}

pub struct Expander {
    pub queue: Arc<Queue>,
    shared: Shared,
    settings: Settings,
    single_node_multi_writer: bool,
    annotates: bool,
    hold: Duration,
    users: Option<Users>,
    memories: Memories<RetryState>,
}

struct Reconciliation<'a> {
    expander: &'a Expander,
    claim: &'a ClaimRecord,
    volume: VolumeRecord,
    subject: ObjectReference,
    state: RetryState,
}

impl Expander {
    pub fn new(shared: &Shared, queue: Arc<Queue>, options: &Options, profile: &Profile) -> Arc<Self> {
        let gates = &options.common.gates;
        Arc::new(Self {
            settings: Settings {
                driver: shared.driver.name.to_string(),
                recovers: gates.is_on(RECOVERY),
                node_only: profile.expansion == Some(Expansion::NodeOnly),
            },
            single_node_multi_writer: profile.single_node_multi_writer,
            annotates: gates.is_on(ANNOTATE),
            hold: options.common.backoff.max,
            users: options.handles_in_use.then(|| Users::new(&shared.term, &queue)),
            memories: Memories::new(),
            shared: shared.clone(),
            queue,
        })
    }

    pub fn start(self: &Arc<Self>) {
        self.shared.term.work(&self.queue, self, Self::settle);
    }

    pub fn claim_changed(&self, Change { key, old, new }: &Change<Arc<ClaimRecord>>) {
        let (Some(old), Some(new)) = (old, new) else { return self.queue.enqueue_now(key) };
        if (&old.uid, old.requested, &old.resizer) != (&new.uid, new.requested, &new.resizer) || !new.wants_growth() {
            self.queue.enqueue_now(key);
        } else if plan::progress(&old.status) != plan::progress(&new.status) {
            self.queue.enqueue(key);
        }
    }

    async fn settle(self: Arc<Self>, key: Key) -> Outcome {
        let known = self.shared.claims.versioned(key.as_str());
        let state = self.memories.take(&key, known.as_ref().map(|known| &*known.record));
        let volume = known.as_ref().and_then(|known| self.shared.volumes.get(known.record.volume.as_str()));
        let outcome = match known.zip(volume) {
            Some((Versioned { version, record: claim }, volume)) => {
                let mut pass = Reconciliation {
                    expander: &self,
                    claim: &claim,
                    volume,
                    subject: claim.subject(&key, version),
                    state,
                };
                let outcome = pass.run().await;
                self.memories.keep(&key, &claim, pass.state);
                outcome
            }
            None => Outcome::Idle,
        };
        if let (Some(users), Outcome::Idle | Outcome::Done(_)) = (&self.users, outcome) {
            users.forget(&key);
        }
        outcome
    }
}

impl Reconciliation<'_> {
    async fn run(&mut self) -> Outcome {
        let Expander { shared, users, hold, .. } = self.expander;
        let attempt = match self.plan(self.claim) {
            Plan::Nothing => {
                self.state = RetryState::default();
                return self.remove_pre_resize_capacity().await;
            }
            Plan::Hold(until) => return Outcome::Wait(until.saturating_duration_since(Instant::now())),
            Plan::Record(grown) => self.record(grown).await,
            Plan::Grow(target) => {
                if let Some(outcome) = self.begin(target).await {
                    return outcome;
                }
                if users.as_ref().is_some_and(|users| users.has_any(&self.subject.key)) {
                    self.warn("the driver cannot expand the volume while it is in use; waiting for its pods to end");
                    return Outcome::Wait(*hold);
                }
                shared.term.events.normal(
                    &self.subject,
                    "Resizing",
                    &format!("Expanding {} to {target}", self.claim.volume),
                );
                match self.grow(target).await {
                    Ok(grown) => self.record(grown).await,
                    Err(failure) => Err(self.note(failure).await),
                }
            }
        };
        match attempt {
            Ok(()) => Outcome::Done("expand"),
            Err(failure) => {
                self.warn(&format!("cannot expand {}: {failure}", self.claim.volume));
                Outcome::Retry
            }
        }
    }

    fn plan(&self, claim: &ClaimRecord) -> Plan {
        plan::plan(claim, &self.volume, &self.state, &self.expander.settings, Instant::now())
    }

    /// Records the target before the driver hears of it. Gives an outcome if the pass ends here.
    async fn begin(&self, target: Bytes) -> Option<Outcome> {
        let Expander { shared, settings, queue, .. } = self.expander;
        let start = |claim: &ClaimRecord| {
            (self.plan(claim) == Plan::Grow(target))
                .then(|| plan::started(claim.status.clone(), target, settings, &now()))
        };
        match shared.write_status(&self.subject.key, &self.claim.uid, start).await {
            Ok(true) => None,
            Ok(false) => {
                queue.enqueue(&self.subject.key);
                Some(Outcome::Idle)
            }
            Err(error) => {
                tracing::warn!(err = %error, "Cannot mark the claim as resizing");
                Some(Outcome::Retry)
            }
        }
    }

    async fn grow(&self, target: Bytes) -> Result<Grown, Failure> {
        let Expander { shared: Shared { term, driver, .. }, settings, single_node_multi_writer, .. } = self.expander;
        if settings.node_only {
            return Ok(Grown { size: target, needs_node: true });
        }
        let volume = self.volume.target()?;
        let request = ControllerExpandVolumeRequest {
            volume_id: volume.handle.to_string(),
            capacity_range: Some(CapacityRange { required_bytes: target.0, limit_bytes: 0 }),
            secrets: Secret::read(&term.api, volume.traits.expand_secret.as_ref()).await?.into_request_field(),
            volume_capability: Some(volume.traits.usage.capability(*single_node_multi_writer)?),
        };
        let reply = driver.call(self.volume.form.unwrap_or_default(), request).await.map_err(Refusal::from)?;
        Ok(plan::judge(target, reply)?)
    }

    /// Remembers a failed attempt, and shows it on the claim.
    async fn note(&mut self, failure: Failure) -> Failure {
        let Expander { shared, settings, users, hold, .. } = self.expander;
        let refusal = if let Failure::Refused(refusal) = &failure { Some(refusal) } else { None };
        self.state =
            RetryState::after(refusal.map_or(Finality::Open, Refusal::finality), Instant::now() + *hold, settings);
        match users {
            Some(users) if refusal.is_some_and(Refusal::means_in_use) => users.follow(&self.subject.key),
            Some(users) => users.forget(&self.subject.key),
            None => {}
        }
        let show = |claim: &ClaimRecord| plan::refused(claim.status.clone(), refusal?, settings, &now());
        if let Err(error) = shared.write_status(&self.subject.key, &self.claim.uid, show).await {
            tracing::warn!(err = %error, "Cannot record the error");
            self.state.held_until = None;
        }
        failure
    }

    async fn record(&mut self, grown: Grown) -> Result<(), Failure> {
        let Expander { shared, settings, annotates, .. } = self.expander;
        self.state = RetryState { grown: Some(grown), ..RetryState::default() };
        let enlarge = |volume: &VolumeRecord| {
            let mut patch = Value::Null;
            if volume.capacity < grown.size {
                patch["spec"]["capacity"]["storage"] = json!(grown.size.to_string());
            }
            if *annotates && grown.needs_node && !volume.has_pre_resize_capacity {
                patch["metadata"]["annotations"][PRE_RESIZE_CAPACITY] = json!(self.claim.status.capacity.to_string());
            }
            (volume.is_bound_to(self.claim) && !patch.is_null()).then_some(patch)
        };
        shared.volumes.patch_with_retry(&shared.term.api, &self.claim.volume, Subresource::None, enlarge).await?;
        // A kubelet that saw the larger PV may have finished already.
        let finish = |claim: &ClaimRecord| {
            (claim.status.capacity < grown.size || !grown.needs_node)
                .then(|| plan::finished(claim.status.clone(), grown, settings, &now()))
        };
        shared.write_status(&self.subject.key, &self.claim.uid, finish).await?;
        self.state.grown = None;

        let (reason, rest) = if grown.needs_node {
            ("FileSystemResizeRequired", "; the node must follow")
        } else {
            ("VolumeResizeSuccessful", "")
        };
        tracing::debug!(size = %grown.size, grown.needs_node, "Expanded the volume");
        shared.term.events.normal(
            &self.subject,
            reason,
            &format!("Expanded {} to {}{rest}", self.claim.volume, grown.size),
        );
        Ok(())
    }

    async fn remove_pre_resize_capacity(&self) -> Outcome {
        let Expander { shared, annotates, .. } = self.expander;
        let remove = |volume: &VolumeRecord| {
            let done = *annotates && volume.has_pre_resize_capacity && self.claim.status.capacity >= volume.capacity;
            done.then(|| json!({"metadata": {"annotations": {PRE_RESIZE_CAPACITY: null}}}))
        };
        match shared.volumes.patch_with_retry(&shared.term.api, &self.claim.volume, Subresource::None, remove).await {
            Ok(_) => Outcome::Idle,
            Err(error) => {
                tracing::warn!(err = %error, "Cannot remove the earlier size from the PV");
                Outcome::Retry
            }
        }
    }

    fn warn(&self, message: &str) {
        tracing::warn!(err = message, "The volume was not expanded");
        self.expander.shared.term.events.warning(&self.subject, "VolumeResizeFailed", message);
    }
}
