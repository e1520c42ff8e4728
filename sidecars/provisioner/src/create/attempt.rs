//! One attempt to create a volume, and what its failure means for the claim.

use std::sync::Arc;

use anyhow::anyhow;
use metrics::{Label, counter, histogram};
use outrigger_common::{
    cluster::{Object, events::Subject, queue::Outcome, secrets::Secret},
    driver::Code,
    storage::Claim,
    text,
};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    Pass, RESYNC, Setback,
    conclude::Made,
    plan::{self, Aftermath, Demand},
    prepare::Order,
};
use crate::{
    intent::Trim,
    journal::{self, Entry, Found, Recorded},
    records::{SELECTED_NODE, class_name, scheduled_node, selected_node},
};

/// A call that is about to be made.
pub struct Attempt {
    pub entry: Entry,
    pub is_trusted: bool,
    /// The entry of an earlier call.
    pub before: Option<Found>,
    pub trim: Trim,
    pub secret: Secret,
    pub demand: Demand,
}

impl Pass<'_> {
    /// Builds the request from the claim and the class as they are now.
    pub(super) async fn afresh(&mut self, before: Option<Found>) -> Result<Outcome, Setback> {
        let Self { creator, shared, .. } = *self;
        let Some(claim) = self.claim.clone() else { return Ok(Outcome::Idle) };
        let Some(class) = shared.classes.get(class_name(&claim)) else {
            tracing::info!(class = class_name(&claim), "Waiting for the StorageClass");
            self.count_failure();
            return Ok(Outcome::Wait(RESYNC));
        };
        if !shared.scope.is_our_name(&class.provisioner) {
            tracing::info!(provisioner = class.provisioner, "The claim's StorageClass is another provisioner's");
            self.count_failure();
            return Ok(Outcome::Idle);
        }
        if scheduled_node(&claim).is_none() && class.waits_for_consumer() {
            return Ok(Outcome::Idle);
        }
        // A changed flag must not give an unfinished volume a second name.
        let known_name = before.as_ref().map(|found| Ok(found.entry.intent.name.clone()));
        let name = known_name.unwrap_or_else(|| creator.settings.naming.name(&claim.metadata.uid))?;
        match shared.volumes.get(&name) {
            Some(volume) if volume.is_for(&claim.metadata.uid) => {
                self.memory.has_had_volume = true;
                return Ok(Outcome::Wait(RESYNC));
            }
            Some(_) => return Err(anyhow!("the PV {name} exists already, and is not this claim's").into()),
            // Asking again could bring back a volume that was retained, under a policy that deletes it.
            None if (self.memory.has_had_volume || shared.claims.lags())
                && self.demand(&name).await?.0 != Demand::Here =>
            {
                return Ok(Outcome::Idle);
            }
            None => {}
        }
        let order = Order {
            claim: &claim,
            class: &class,
            name: &name,
            node: selected_node(&claim),
            has_begun: before.is_some(),
        };
        if let (Some(local), Some(contest), None) = (&shared.scope.local, creator.contest, scheduled_node(&claim)) {
            return self.compete(order, local, contest).await;
        }
        if let Some((until, _)) =
            self.memory.held.as_ref().filter(|(until, uid)| self.started < *until && *uid == class.metadata.uid)
        {
            return Ok(Outcome::Wait(*until - self.started));
        }

        self.announce();
        let intent = Arc::new(creator.prepare(order).await?);
        let secret = Secret::read(&shared.term.api, intent.secrets.provisioner.as_ref()).await?;
        let entry = Entry {
            proof: intent.secrets.provisioner.as_ref().map(|_| journal::proof(&intent, secret.uid())),
            stale: before.as_ref().is_some_and(|found| found.entry.stale),
            imported: before.as_ref().is_some_and(|found| found.entry.imported),
            unguarded: !shared.can_patch_volumes(),
            intent,
            ..Entry::default()
        };
        self.create(Attempt {
            trim: entry.intent.trim(),
            entry,
            is_trusted: true,
            before,
            secret,
            demand: Demand::Here,
        })
        .await
    }

    pub(super) async fn create(&mut self, attempt: Attempt) -> Result<Outcome, Setback> {
        let Attempt { entry, is_trusted, before, trim, secret, demand } = attempt;
        let Self { creator, shared, key, .. } = *self;
        let intent = entry.intent.clone();
        match shared.journal.record(entry, is_trusted, before.as_ref()).await {
            Recorded::Durably => {}
            // Without the compare-and-swap, another's entry may be one that has been settled since.
            Recorded::InMemory if is_trusted || demand.is_waiting() => {}
            Recorded::InMemory | Recorded::Superseded => {
                tracing::debug!("The journal entry could not be taken over");
                return Ok(Outcome::Retry);
            }
        }
        let Some(recorded) = shared.journal.find(key) else { return Ok(Outcome::Retry) };

        let request = intent.request(secret.clone().into_request_field())?;
        let (aftermath, setback) = match shared.term.driver.call(intent.origin(), request).await {
            Ok(reply) => match reply.volume.filter(|volume| !volume.volume_id.is_empty()) {
                Some(volume) => {
                    self.memory.has_had_volume = true;
                    if let Some(found) = shared.journal.find(key).filter(|found| found.entry.unclear) {
                        shared.journal.note(Entry { unclear: false, ..found.entry.clone() }, is_trusted, Some(&found));
                    }
                    let made = Made::new(&intent, volume, trim, &creator.author, before.is_some());
                    return self.finish(made, demand).await;
                }
                None => (Aftermath::Unclear, anyhow!("the driver's reply to CreateVolume has no volume ID").into()),
            },
            Err(error) => {
                let aftermath = plan::aftermath(&error, before.is_some(), demand);
                let setback = match error.code {
                    _ if aftermath == Aftermath::MayBeRunning || demand != Demand::Here => error.into(),
                    Code::RESOURCE_EXHAUSTED if creator.author.has_topology => Setback::Full(error.into()),
                    Code::INVALID_ARGUMENT => {
                        Setback::Infeasible { error: error.into(), class_uid: intent.class_uid.clone() }
                    }
                    _ => error.into(),
                };
                (aftermath, setback)
            }
        };
        shared.refresh_capacity(&intent.class, &[]);
        if aftermath == Aftermath::Absent {
            shared.settle_entry(&recorded);
        } else {
            let entry = Entry { unclear: aftermath == Aftermath::Unclear, ..recorded.entry.clone() };
            shared.journal.note(entry, is_trusted, Some(&recorded));
        }
        Err(setback)
    }

    pub(super) fn announce(&self) {
        if let Some(claim) = &self.claim {
            let message = format!("Creating a volume for the claim \"{}\"", claim.metadata.key());
            self.shared.term.events.normal(&Subject::of(&**claim), "Provisioning", &message);
        }
    }

    pub(super) async fn report(&mut self, setback: Setback) -> Outcome {
        let backoff = self.creator.backoff;
        self.count_failure();
        if matches!(setback, Setback::Awaits(_) | Setback::NoCsiNode { .. }) {
            self.creator.awaiting_nodes.lock().insert(self.key.clone());
        }
        let (error, outcome) = match setback {
            Setback::Failed(error) => (error, Outcome::Retry),
            Setback::Awaits(error) => (error, Outcome::Wait(backoff.max.max(backoff.after(1)))),
            Setback::Full(error) => (error, self.reschedule().await),
            Setback::NoCsiNode { node, exists } => {
                // A new node's CSINode follows it within moments, so such a node gets one pause of grace.
                let deadline = *self.memory.csi_node_missed.get_or_insert(self.started) + backoff.start;
                let outcome =
                    match deadline.checked_duration_since(self.started).filter(|left| exists && !left.is_zero()) {
                        Some(left) => Outcome::Wait(left),
                        None => self.reschedule().await,
                    };
                (anyhow!("the selected node {node:?} has no CSINode"), outcome)
            }
            Setback::Infeasible { error, class_uid } => {
                let hold = backoff.max.max(backoff.after(1));
                self.memory.held = Some((Instant::now() + hold, class_uid));
                (
                    error.context(format!("the request is infeasible, so retries will be slower, every {hold:?}")),
                    Outcome::Wait(hold),
                )
            }
            Setback::Populator(kind) => {
                if let Some(claim) = &self.claim {
                    let message = format!("Leaving the claim to a populator that can fill it from a {kind}");
                    self.shared.term.events.as_component("external-provisioner").normal(
                        &Subject::of(&**claim),
                        "Provisioning",
                        &message,
                    );
                }
                return Outcome::Idle;
            }
        };
        self.warn(&error);
        outcome
    }

    pub(super) fn warn(&self, error: &anyhow::Error) {
        let cause = text::with_causes(&**error);
        tracing::warn!(err = cause, "Cannot provision");
        if let Some(claim) = &self.claim {
            let message = format!("cannot provision a volume of the StorageClass {:?}: {cause}", class_name(claim));
            self.shared.term.events.warning(&Subject::of(&**claim), "ProvisioningFailed", &message);
        }
    }

    /// Has the scheduler choose a node again.
    async fn reschedule(&mut self) -> Outcome {
        let Some((claim, node)) = self.claim.as_deref().and_then(|claim| Some((claim, scheduled_node(claim)?))) else {
            return Outcome::Retry;
        };
        self.memory.csi_node_missed = None;
        let unselect = |annotations: &mut serde_json::Map<_, _>| {
            annotations.remove(SELECTED_NODE).is_some_and(|selected| selected == node)
        };
        match self.annotate(claim, unselect).await {
            Ok(()) => Outcome::Idle,
            Err(error) => {
                tracing::warn!(err = %error, "Cannot remove the selected node");
                Outcome::Retry
            }
        }
    }

    /// Updates the claim if it is still the same one, still unbound, and `change` says so.
    pub(super) async fn annotate(
        &self,
        claim: &Claim,
        change: impl Fn(&mut serde_json::Map<String, Value>) -> bool,
    ) -> anyhow::Result<()> {
        let edit = |raw: &mut Value| {
            let is_same = raw["metadata"]["uid"] == claim.metadata.uid && raw["spec"]["volumeName"].is_null();
            is_same && raw.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut).is_some_and(&change)
        };
        if let Some(reply) = self.shared.term.api.edit(Claim::KIND, &claim.metadata.key(), edit).await? {
            self.shared.claims.absorb(&reply);
        }
        Ok(())
    }

    fn count_failure(&self) {
        counter!("controller_persistentvolumeclaim_provision_failed_total", self.metric_labels()).increment(1);
    }

    pub(super) fn count_success(&self) {
        counter!("controller_persistentvolumeclaim_provision_total", self.metric_labels()).increment(1);
        histogram!("controller_persistentvolumeclaim_provision_duration_seconds", self.metric_labels())
            .record(self.started.elapsed());
    }

    fn metric_labels(&self) -> Vec<Label> {
        let (class, source) = match (&self.claim, &self.intent) {
            (Some(claim), _) => {
                (claim.spec.storage_class_name.clone(), claim.spec.data_source.as_ref().map(|it| it.kind.clone()))
            }
            (None, Some(intent)) => {
                (Some(intent.class.clone()), intent.source.as_ref().map(|it| it.kind.object().name.into()))
            }
            (None, None) => (None, None),
        };
        vec![Label::new("class", class.unwrap_or_default()), Label::new("source", source.unwrap_or_default())]
    }
}
