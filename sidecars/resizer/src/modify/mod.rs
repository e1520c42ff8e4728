//! Carries out changes of VolumeAttributesClass.

mod plan;
#[cfg(test)]
mod tests;

use std::{sync::Arc, time::Duration};

use outrigger_common::{
    cluster::{
        Key, StringMap,
        api::Subresource,
        events::ObjectReference,
        queue::{Outcome, Queue},
        secrets::Secret,
        store::{Change, Store, Versioned},
    },
    driver::Origin,
    storage::{VolumeAttributesClass, object_names},
};
use outrigger_proto::csi::ControllerModifyVolumeRequest;
use serde_json::json;
use tokio::time::Instant;

use self::plan::{Plan, RetryState};
use crate::{
    Options,
    records::{ClaimRecord, VolumeRecord, class_term},
    resizer::{Memories, Shared},
    status::{Status, now},
};

const FAILED: &str = "VolumeModifyFailed";
/// For a wait that an event ends.
const INDEFINITELY: Duration = Duration::from_hours(24);

pub struct Modifier {
    pub queue: Arc<Queue>,
    shared: Shared,
    classes: Arc<Store<Arc<StringMap>>>,
    extra_metadata: bool,
    hold: Duration,
    memories: Memories<RetryState>,
}

struct Reconciliation<'a> {
    modifier: &'a Modifier,
    claim: &'a ClaimRecord,
    volume: VolumeRecord,
    subject: ObjectReference,
    state: RetryState,
}

impl Modifier {
    pub fn new(shared: &Shared, queue: Arc<Queue>, options: &Options) -> Arc<Self> {
        let classes = Store::new(|class: VolumeAttributesClass| Some(Arc::new(class.parameters)));
        Arc::new(Self {
            queue,
            shared: shared.clone(),
            classes: classes.if_forbidden("volumes are not modified").into(),
            extra_metadata: options.extra_metadata,
            hold: options.common.backoff.max,
            memories: Memories::new(),
        })
    }

    /// The work begins whenever the classes can be listed, which may be after an upgrade or a grant.
    pub fn start(self: &Arc<Self>) {
        let (this, term) = (self.clone(), &self.shared.term);
        term.watch(&self.classes, self, Self::class_changed);
        term.spawn(async move {
            this.classes.ready().await;
            this.shared.term.work(&this.queue, &this, Self::settle);
        });
    }

    pub fn claim_changed(&self, Change { key, old, new }: &Change<Arc<ClaimRecord>>) {
        let [old, new] = [old, new].map(|claim| {
            claim.as_ref().filter(|claim| claim.wants_change()).map(|claim| (&claim.uid, &claim.wanted_class))
        });
        if old != new {
            self.queue.enqueue_now(key);
        }
    }

    fn class_changed(&self, change: &Change<Arc<StringMap>>) {
        if change.new.is_some() {
            self.shared
                .claims
                .lookup(&class_term(change.key.as_str()))
                .iter()
                .for_each(|claim| self.queue.enqueue_now(claim));
        }
    }

    async fn settle(self: Arc<Self>, key: Key) -> Outcome {
        let known = self.shared.claims.versioned(key.as_str());
        let state = self.memories.take(&key, known.as_ref().map(|known| &*known.record));
        let Some(Versioned { version, record: claim }) = known else { return Outcome::Idle };
        let volume = self.shared.volumes.get(claim.volume.as_str());
        let Some(volume) = volume.filter(|volume| volume.form == Some(Origin::Native)) else { return Outcome::Idle };
        let mut pass =
            Reconciliation { modifier: &self, claim: &claim, volume, subject: claim.subject(&key, version), state };
        let outcome = pass.run().await.unwrap_or_else(|error| {
            tracing::warn!(err = %error, "The volume was not modified");
            Outcome::Retry
        });
        self.memories.keep(&key, &claim, pass.state);
        outcome
    }
}

impl Reconciliation<'_> {
    fn plan(&self, claim: &ClaimRecord) -> Plan {
        plan::plan(claim, |name| self.modifier.classes.get(name).is_some(), self.state, Instant::now())
    }

    async fn run(&mut self) -> anyhow::Result<Outcome> {
        let events = &self.modifier.shared.term.events;
        let plan = self.plan(self.claim);
        self.state.held_until.take_if(|_| !matches!(plan, Plan::Hold(_)));
        match &plan {
            Plan::Nothing => {
                self.state = RetryState::default();
                Ok(Outcome::Idle)
            }
            Plan::Hold(until) => Ok(Outcome::Wait(until.saturating_duration_since(Instant::now()))),
            Plan::Cancel => {
                if self.write_if_still(&plan, plan::cancelled).await? {
                    events.normal(&self.subject, "VolumeModifyCanceled", "The claim no longer names a class");
                }
                Ok(Outcome::Idle)
            }
            Plan::AwaitClass(name) => {
                self.report_missing(name);
                self.write_if_still(&plan, plan::pending).await?;
                Ok(Outcome::Wait(INDEFINITELY))
            }
            Plan::Resume(target) => self.modify(target).await,
            Plan::Start(target) => {
                if !self.write_if_still(&plan, |status| plan::started(status, target, &now())).await? {
                    return Ok(Outcome::Idle);
                }
                self.state = RetryState { is_certain: true, held_until: None };
                events.normal(
                    &self.subject,
                    "VolumeModify",
                    &format!("Changing {} to the class {target}", self.claim.volume),
                );
                self.modify(target).await
            }
        }
    }

    /// Writes unless a fresher claim calls for another plan; the next pass then makes that.
    async fn write_if_still(&self, plan: &Plan, change: impl Fn(Status) -> Status) -> anyhow::Result<bool> {
        let Modifier { shared, queue, .. } = self.modifier;
        let change = |claim: &ClaimRecord| (self.plan(claim) == *plan).then(|| change(claim.status.clone()));
        let written = shared.write_status(&self.subject.key, &self.claim.uid, change).await?;
        if !written {
            queue.enqueue(&self.subject.key);
        }
        Ok(written)
    }

    async fn modify(&mut self, target: &str) -> anyhow::Result<Outcome> {
        let Modifier { shared, classes, queue, extra_metadata, hold, .. } = self.modifier;
        let (term, key, uid) = (&shared.term, &self.subject.key, &self.claim.uid);
        let Some(parameters) = classes.get(target) else {
            self.report_missing(target);
            return Ok(Outcome::Retry);
        };
        let mut mutable_parameters = StringMap::clone(&parameters);
        if *extra_metadata {
            mutable_parameters.extend(object_names(key, self.claim.volume.as_str()));
        }
        let volume = self.volume.target()?;
        let secrets = Secret::read(&term.api, volume.traits.modify_secret.as_ref()).await?.into_request_field();
        let request =
            ControllerModifyVolumeRequest { volume_id: volume.handle.to_string(), secrets, mutable_parameters };

        if let Err(error) = shared.driver.call(Origin::Native, request).await {
            self.state = RetryState::after(&error, Instant::now() + *hold);
            shared
                .write_status(key, uid, |claim| Some(plan::refused(claim.status.clone(), target, &error, &now())))
                .await?;
            term.events.warning(&self.subject, FAILED, &error.to_string());
            return Err(error.into());
        }
        let relabel = |_: &VolumeRecord| Some(json!({"spec": {"volumeAttributesClassName": target}}));
        shared.volumes.patch_with_retry(&term.api, &self.claim.volume, Subresource::None, relabel).await?;
        shared.write_status(key, uid, |claim| Some(plan::finished(claim.status.clone(), target))).await?;
        self.state = RetryState::default();
        term.events.normal(
            &self.subject,
            "VolumeModifySuccessful",
            &format!("Changed {} to the class {target}", self.claim.volume),
        );
        // The claim may name yet another class by now.
        queue.enqueue(key);
        Ok(Outcome::Done("modify"))
    }

    fn report_missing(&self, class: &str) {
        let message = format!("VolumeAttributesClass {class:?} does not exist");
        tracing::warn!(err = message, "The volume was not modified");
        self.modifier.shared.term.events.warning(&self.subject, FAILED, &message);
    }
}
