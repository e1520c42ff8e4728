//! Carries out the steps that [`next`] decides on.

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::Context as _;
use k8s_openapi::api::core::v1 as core;
use outrigger_common::{
    cluster::{
        Key, Object,
        api::{ApiError, Subresource},
        queue::{Outcome, PerKey, Queue},
        secrets::Secret,
    },
    driver::Origin,
    retry::Backoff,
    storage::{PersistentVolume, PersistentVolumeClaim, StorageClass},
};
use outrigger_proto::csi::DeleteVolumeRequest;
use parking_lot::Mutex;
use serde_json::{Map, Value};
use tokio::time::Instant;

use super::{
    class_reader::ClassReader,
    namesakes::delays_first_call,
    next::next,
    observed::{Cache, ClaimState, Failure, Live, Observed, PvForm, Settings},
    prepare::{Prepared, Preparer},
    report::{Reporter, fingerprint_of},
    state::{History, State},
    step::{IntentInputs, ReconcileResult, Report, Step},
};
use crate::{
    context::Context,
    intent::{Intent, ProvisionerIdentity, split_work_key},
    journal::Standing,
    options::Options,
    protection::{self, Releasers},
    records::{
        Alias, ClaimName, FINALIZER, SELECTED_NODE, VolumeRecord, class_name, index, scheduled_node, selected_node,
    },
    segment_index::SegmentChange,
};

/// Upstream's settings for the queue of PVs that could not be written.
const SAVE_WORKERS: usize = 4;
const SAVE_BACKOFF_START: Duration = Duration::from_millis(5);

pub struct Creator {
    /// A key is reconciled here instead while its state has a created volume.
    unsaved_queue: Arc<Queue>,
    context: Arc<Context>,
    settings: Settings,
    identity: ProvisionerIdentity,
    preparer: Preparer,
    class_reader: ClassReader<Result<Option<Arc<StorageClass>>, ApiError>>,
    releasers: Releasers,
    states: PerKey<State>,
    /// The claims for which no topology could be chosen, each with its selected node.
    awaiting_nodes: Mutex<HashMap<Key, Option<String>>>,
}

/// One reconcile of one claim.
struct Reconciliation<'a> {
    creator: &'a Creator,
    context: &'a Context,
    key: &'a Key,
    observed: Observed<'a>,
    reporter: Reporter<'a>,
    secret: Secret,
    /// The UID of the PV that has been written.
    written_uid: String,
}

impl Creator {
    pub fn new(context: &Arc<Context>, options: &Options, identity: ProvisionerIdentity, releasers: Releasers) -> Self {
        let (backoff, has_topology) = (options.common.backoff, identity.has_topology);
        let (scope, naming) = (context.scope.clone(), options.volumes.naming.clone());
        let save_backoff = Backoff { start: SAVE_BACKOFF_START, ..backoff };
        Self {
            unsaved_queue: Queue::new("unsavedpvs", "save-volume", SAVE_WORKERS, save_backoff),
            context: context.clone(),
            settings: Settings { scope, naming, backoff, has_topology, node_election: options.node_election },
            identity,
            preparer: Preparer::new(context, options, has_topology),
            class_reader: ClassReader::new(),
            releasers,
            states: PerKey::default(),
            awaiting_nodes: Mutex::default(),
        }
    }

    pub fn start(self: &Arc<Self>) {
        let Context { term, classes, volumes, nodes, .. } = &*self.context;
        term.work(&self.context.claim_queue, self, Self::reconcile_claim);
        term.work(&self.unsaved_queue, self, Self::reconcile_unsaved);
        term.retry_on_recovery(classes, &self.context.claim_queue);
        term.retry_on_recovery(&nodes.labels, &self.context.claim_queue);
        term.retry_on_recovery(&nodes.keys, &self.context.claim_queue);
        term.retry_on_recovery(classes, &self.unsaved_queue);
        term.retry_on_recovery(volumes, &self.unsaved_queue);
    }

    /// Wakes the claims that lack a topology, if they select this node or if it has brought a new segment.
    pub fn node_changed(&self, name: &Key, change: &SegmentChange) {
        for (key, selected) in &*self.awaiting_nodes.lock() {
            if selected.as_ref().map_or(change.added.is_some(), |selected| selected == name.as_str()) {
                self.context.claim_queue.enqueue(key);
            }
        }
    }

    /// Ends the term's work on the journal, and names the volumes that a successor will not know of.
    pub async fn hand_over(self: Arc<Self>) {
        let context = &*self.context;
        let reporter = Reporter { context, claim: None, intent: None, started: Instant::now(), is_repeat: false };
        for (intent, standing) in context.journal.abandon() {
            if standing != Standing::Refused {
                let message = "a call was open when the provisioner stopped, and the journal lacks its entry; if its \
                               claim gets no PV and the volume exists, delete it by hand";
                reporter.report(&Report::VolumeMayBeLeaked(intent, message.into()), "");
            } else if self.states.get(&intent.key()).history.was_unclear {
                reporter.report(&Report::UnclearAnswers(intent), "");
            }
        }
        context.journal.flush().await;
    }

    async fn reconcile_claim(self: Arc<Self>, key: Key) -> Outcome {
        if self.states.get(&key).created.is_some() {
            self.unsaved_queue.enqueue_now(&key);
            return Outcome::Idle;
        }
        let outcome = Box::pin(self.reconcile(&key)).await;
        if self.states.get(&key).created.is_some() {
            self.unsaved_queue.enqueue_later(&key);
            return Outcome::Idle;
        }
        outcome
    }

    async fn reconcile_unsaved(self: Arc<Self>, key: Key) -> Outcome {
        if self.states.get(&key).created.is_none() {
            return Outcome::Idle;
        }
        let outcome = Box::pin(self.reconcile(&key)).await;
        // Only the claims' queue calls the driver again, so a wait in this one would end with nothing done.
        if self.states.get(&key).created.is_none() && !matches!(outcome, Outcome::Idle | Outcome::Done(_)) {
            self.context.claim_queue.enqueue(&key);
            return Outcome::Idle;
        }
        outcome
    }

    async fn reconcile(&self, key: &Key) -> Outcome {
        self.awaiting_nodes.lock().remove(key);
        let (context, mut state, started) = (&*self.context, self.states.get(key), Instant::now());
        let entry = context.journal.find(key);
        let intent = entry.as_ref().map(|found| found.entry.intent.clone());
        let mut cache = self.cache(key, intent.as_deref());
        if intent.is_none() && cache.claim.is_some() {
            cache.namesake = self.namesake(key);
        }
        if cache.claim.is_none() && entry.as_ref().is_some_and(|found| found.is_foreign) {
            state.has_seen_namesake |= self.has_namesakes_pv(key);
        }
        let claim = cache.claim.clone();
        let mut reconciliation = Reconciliation {
            creator: self,
            context,
            key,
            observed: Observed::new(&self.settings, started, fastrand::f64(), entry, cache),
            reporter: Reporter {
                context,
                claim: claim.as_deref(),
                intent: intent.as_deref(),
                started,
                is_repeat: false,
            },
            secret: Secret::default(),
            written_uid: String::new(),
        };
        let outcome = loop {
            reconciliation.observed.is_name_reused = state.has_seen_namesake || context.journal.is_name_reused(key);
            let step = next(&reconciliation.observed, &mut state);
            if let Step::Finish(result) = &step {
                let logged = fingerprint_of(&result.reports);
                reconciliation.reporter.is_repeat = logged == state.logged;
                let is_retried =
                    matches!(result.outcome, Outcome::Retry | Outcome::RetryRateLimited | Outcome::Wait(_));
                state.logged = if is_retried { logged } else { 0 };
            }
            // A shutdown waits for a call to the driver and for its PV, but not for the reads that come before one.
            let is_before_call = state.created.is_none() && !matches!(step, Step::CreateVolume(_) | Step::Finish(_));
            let may_cancel = is_before_call && reconciliation.observed.reply.is_none();
            let work = Box::pin(reconciliation.carry_out(step, state.history));
            let done = if may_cancel {
                context.term.unless_closing(work).await.unwrap_or(Ok(Some(Outcome::Idle)))
            } else {
                work.await
            };
            match done {
                Ok(Some(outcome)) => break outcome,
                Ok(None) => {}
                Err(failure) => reconciliation.observed.failure = Some(failure),
            }
        };
        context.journal.set_standing(key, state.history.standing());
        self.states.set(key, state);
        outcome
    }

    fn cache(&self, key: &Key, intent: Option<&Intent>) -> Cache {
        let (context, (claim_key, uid)) = (&self.context, split_work_key(key));
        let claim = context.claims.get(claim_key.as_str()).and_then(|record| record.waiting);
        let claim = claim.filter(|claim| claim.metadata.uid == uid);
        let class = claim.as_deref().map(class_name).or(intent.map(|intent| &*intent.class));
        let name = intent.map(|intent| intent.name.clone()).or_else(|| self.settings.naming.name(uid).ok());
        let node = claim.as_deref().and_then(selected_node).filter(|_| intent.is_some_and(|it| it.placement.is_some()));
        Cache {
            node_segment: node.and_then(|node| context.nodes.segment_of(node).ok()),
            namesake: None,
            class: class.and_then(|name| context.classes.get(name)),
            volume: name.and_then(|name| context.volumes.get(&name)),
            claim,
        }
    }

    /// Whether a PV names another claim of this name. Nothing tells whether that came before or after the entry.
    fn has_namesakes_pv(&self, key: &Key) -> bool {
        let (claim, uid) = split_work_key(key);
        let name = ClaimName::of(&claim);
        let is_namesake = |volume: &VolumeRecord| volume.claim_name == name && !volume.is_for(uid);
        !self.context.volumes.collect(|_, volume| is_namesake(volume).then_some(())).is_empty()
    }

    /// The volume of an earlier claim of this name that is about to be deleted, whether or not it has a PV yet.
    fn namesake(&self, key: &Key) -> Option<String> {
        let context = &self.context;
        let (claim, uid) = split_work_key(key);
        let name = ClaimName::of(&claim);
        let earlier = |pv: &Key, volume: &VolumeRecord| {
            // Without the permission, an orphan can neither expire nor be spared.
            let is_stalled =
                || context.held_volumes.lock().contains(pv) || (volume.is_orphan() && !context.may_patch_volumes());
            (delays_first_call(volume, name, uid) && !is_stalled()).then(|| pv.to_string())
        };
        context.journal.deletable_namesake(key).or_else(|| context.volumes.collect(earlier).pop())
    }
}

impl Reconciliation<'_> {
    /// Gives the outcome once the reconcile is finished.
    async fn carry_out(&mut self, step: Step, history: History) -> Result<Option<Outcome>, Failure> {
        let Self { creator, context, key, .. } = *self;
        let (api, (claim_key, uid)) = (&context.term.api, split_work_key(key));
        match step {
            Step::ReadClassThenClaim(class) => {
                let name = Key::new("", &class);
                let get = async {
                    match context.classes.fetch(api, &name).await {
                        // A damaged journal entry can hold a name that no StorageClass can have.
                        Err(ApiError::BadRequest(_)) => Ok(None),
                        class => Ok(class?.map(Arc::new)),
                    }
                };
                let class =
                    creator.class_reader.read(&name, Box::pin(get)).await.context("cannot read the StorageClass")?;
                // The claim is read last, because the call to the driver rests on it.
                let claim = context.claims.fetch(api, &claim_key).await.context("cannot read the claim")?;
                self.observed.live = Some(Live { claim: ClaimState::of(claim, uid), class });
            }
            Step::ReadPv(name) => {
                let volume = context.volumes.fetch(api, &name.as_str().into()).await.context("cannot read the PV")?;
                self.observed.existing_pv = Some(volume);
            }
            Step::FindAliases { ids, name } => {
                let alias = |key: &Key, volume: &VolumeRecord| {
                    let is_alias = key.as_str() != name && ids.iter().any(|id| volume.names(*id));
                    is_alias.then(|| Alias { name: key.clone(), is_to_be_deleted: volume.is_released_for_deletion })
                };
                self.observed.aliases = Some(context.volumes.sync(|volumes| volumes.collect(alias)).await?);
            }
            Step::SyncNodes => {
                let claim = self.observed.waiting_claim().or(self.observed.cache.claim.as_ref());
                let node = claim.and_then(|claim| scheduled_node(claim)).unwrap_or_default();
                let proof = context.nodes.sync_node(node).await?;
                self.observed.set_synced_nodes(proof);
            }
            Step::CheckSource(claim, intent) => {
                self.observed.source_matches = Some(creator.preparer.has_source(&claim, &intent).await?);
            }
            // A node that cannot tell competes, so that its attempt shows the error to the claim's owner.
            Step::AskCapacity(inputs) => {
                self.observed.has_room = creator.preparer.has_room(&inputs).await.or(Some(true));
            }
            Step::Prepare(inputs) => self.observed.prepared = Some(self.prepare(&inputs).await?.into()),
            Step::ReadSecret(reference) => {
                let secret = context
                    .term
                    .read_secret(Some(&reference), &context.claim_queue, self.key)
                    .await
                    .map_err(|error| error.to_string());
                self.observed.secret = Some(secret.clone().map(|secret| secret.uid().into()));
                self.secret = secret.unwrap_or_default();
            }
            Step::Record { entry, is_trusted, warnings } => {
                for warning in warnings {
                    self.reporter.report(&warning, "");
                }
                context.journal.set_stuck(&entry.intent.name, history.standing() == Standing::Reported);
                self.observed.recorded =
                    Some(context.journal.record(entry, is_trusted, self.observed.entry.as_ref()).await);
            }
            Step::CreateVolume(attempt) => {
                let intent = attempt.intent.clone();
                if self.observed.prepared.is_none() {
                    self.reporter.announce();
                }
                let request = intent.request(self.secret.clone().into_request_field())?;
                let reply = context.driver.call(intent.origin(), request).await;
                if reply.is_err() {
                    context.refresh_capacity(&intent.class, &[]);
                }
                let reply = reply.and_then(|reply| attempt.read_reply(reply, &creator.identity));
                self.observed.set_reply(reply, creator.cache(key, Some(&intent)), Instant::now());
            }
            Step::WritePv(form, volume) => {
                let outcome = self.write_pv(form, *volume).await;
                self.observed.written.push((form, outcome));
            }
            Step::DeleteVolume(created) => {
                let secrets = self.secret.clone().into_request_field();
                let request = DeleteVolumeRequest { volume_id: created.handle.clone(), secrets };
                let origin = if created.intent.in_tree { Origin::MigratedIndirectly } else { Origin::Native };
                self.observed.delete_results.push(context.driver.call(origin, request).await.map(drop));
            }
            Step::SelectNode(node) => {
                let select = |annotations: &mut Map<_, _>| {
                    annotations.insert(SELECTED_NODE.into(), node.as_str().into()).is_none_or(|winner| winner == "")
                };
                self.observed.node_update = Some(self.annotate_claim(select).await);
            }
            Step::DeselectNode(node) => {
                let deselect =
                    |annotations: &mut Map<_, _>| annotations.remove(SELECTED_NODE).is_some_and(|it| it == node);
                self.observed.node_update = Some(self.annotate_claim(deselect).await);
            }
            Step::Finish(result) => return Ok(Some(self.finish(result, history))),
        }
        Ok(None)
    }

    async fn prepare(&self, inputs: &IntentInputs) -> Result<Intent, Failure> {
        if self.observed.synced_nodes.is_none() {
            self.reporter.announce();
        }
        let prepared = self.creator.preparer.prepare(inputs).await;
        if let Err(Failure::NoTopology(_) | Failure::NoCsiNode { .. }) = prepared {
            self.creator.awaiting_nodes.lock().insert(self.key.clone(), inputs.node.clone());
        }
        let Prepared { intent, source } = prepared?;
        if let Some((source, meta)) = intent.source.as_ref().zip(source) {
            let held = protection::protect(&self.context.term.api, source.kind, &meta).await;
            held.with_context(|| {
                format!("cannot use the {} {} as the source", source.kind.object().name, source.object)
            })?;
        }
        Ok(intent)
    }

    async fn write_pv(&mut self, form: PvForm, mut volume: PersistentVolume) -> Result<(), ApiError> {
        if form == PvForm::Usual && self.context.may_patch_volumes() {
            volume.metadata.finalizers.push(FINALIZER.into());
        }
        let reply =
            self.context.volumes.create(&self.context.term.api, "", &core::PersistentVolume::from(volume)).await?;
        if form != PvForm::Usual {
            self.written_uid = reply.meta()?.uid;
        }
        Ok(())
    }

    /// Updates the claim if it is still the same one, still unbound, and `change` says so.
    async fn annotate_claim(&self, change: impl Fn(&mut Map<String, Value>) -> bool) -> Result<(), String> {
        let (key, uid) = split_work_key(self.key);
        let edit = |raw: &mut Value| {
            let is_same = raw["metadata"]["uid"] == uid && raw["spec"]["volumeName"].is_null();
            is_same && raw.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut).is_some_and(&change)
        };
        let update = self.context.term.api.edit(PersistentVolumeClaim::KIND, &key, Subresource::None, edit);
        self.context.claims.send(&key, update).await.map(drop).map_err(|error| {
            tracing::warn!(err = %error, "Cannot change the claim's selected node");
            error.to_string()
        })
    }

    fn finish(
        &self,
        ReconcileResult { outcome, entry_to_clear, reports }: ReconcileResult,
        history: History,
    ) -> Outcome {
        for report in &reports {
            self.reporter.report(report, &self.written_uid);
        }
        // A volume that cannot be settled must not hold its source, and with it a namespace, for ever.
        let lacks_secret = reports.iter().any(|report| matches!(report, Report::SecretUnavailable(..)));
        if let Some(intent) = self.reporter.intent
            && (lacks_secret || history.standing() == Standing::Reported)
        {
            self.context.journal.set_stuck(&intent.name, true);
            self.creator.releasers.enqueue_source_of(intent);
        }
        if let Some(intent) = entry_to_clear {
            self.context.journal.clear(&intent, self.observed.entry.as_ref());
            self.creator.releasers.enqueue_source_of(&intent);
            for later in self.context.waiting(&index::claim(ClaimName::of(&intent.claim.key()))) {
                if later != *self.key {
                    self.context.claim_queue.enqueue(&later);
                }
            }
            // Another process's entry has taken the place of the one that was found.
            if self.context.journal.find(self.key).is_some() {
                self.context.claim_queue.enqueue(self.key);
            }
        }
        outcome
    }
}
