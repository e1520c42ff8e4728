//! The queue of claims to expand, and the executor of their steps.

use std::{collections::HashMap, sync::Arc};

use outrigger_common::{
    cluster::{
        Key,
        events::ObjectReference,
        queue::{Outcome, Queue, SlowRetry},
        store::Change,
    },
    controller::Driver,
    storage::Bytes,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    annotation,
    attempt::{Attempt, Step, Unrecorded},
    plan::{self, RetryState, Settings},
    pods::PodWatches,
};
use crate::{
    context::Context,
    options::{ANNOTATE_FS_RESIZE, Options, RECOVER_EXPANSION_FAILURE},
    profile::{Expansion, Profile},
    reconcile::{LoggedWarnings, MAX_STEPS, PerClaim, Reconcile, TOO_MANY_STEPS},
    records::ClaimRecord,
    step::End,
};

pub struct Expander {
    pub queue: Arc<Queue>,
    context: Context,
    driver: Driver,
    settings: Settings,
    pods: PodWatches,
    states: PerClaim<RetryState>,
    /// By the claim's key: that claim as it was, its PV's name, and the answer that the PV still lacks.
    unrecorded: Mutex<HashMap<Key, (ObjectReference, Key, Unrecorded)>>,
    warnings: LoggedWarnings,
}

impl Expander {
    pub fn new(
        context: &Context,
        driver: &Driver,
        queue: Arc<Queue>,
        options: &Options,
        profile: &Profile,
    ) -> Arc<Self> {
        let gates = &options.common.gates;
        Arc::new(Self {
            settings: Settings {
                driver: driver.name.to_string(),
                recovers: gates.is_on(RECOVER_EXPANSION_FAILURE),
                annotates: gates.is_on(ANNOTATE_FS_RESIZE),
                node_only: profile.expansion == Some(Expansion::NodeOnly),
                single_node_multi_writer: profile.single_node_multi_writer,
                handles_in_use: options.handle_in_use_error,
                slow_retry: options.common.backoff.max,
            },
            context: context.clone(),
            driver: driver.with_timeout(options.resize_timeout),
            pods: PodWatches::new(&context.term, &queue),
            states: PerClaim::default(),
            unrecorded: Mutex::default(),
            warnings: LoggedWarnings::default(),
            queue,
        })
    }

    pub fn start(self: &Arc<Self>) {
        self.context.term.work(&self.queue, self, Self::reconcile);
    }

    /// A new request ends the claim's back-off. A change of its status, which may be our own write, does not.
    pub fn claim_changed(&self, Change { key, old, new }: &Change<Arc<ClaimRecord>>) {
        let (Some(old), Some(new)) = (old, new) else { return self.queue.enqueue_now(key) };
        let is_same_request = old.uid == new.uid
            && old.requested == new.requested
            && old.storage_resizer == new.storage_resizer
            && old.selected_node == new.selected_node;
        if !is_same_request || !new.wants_expansion() {
            self.queue.enqueue_now(key);
        } else if plan::deciding_fields(&old.status) != plan::deciding_fields(&new.status) {
            self.queue.enqueue(key);
        }
    }

    /// Ends the claim's back-off, and its wait after an infeasible size or a volume in use.
    pub fn retry_now(&self, key: &Key) {
        self.states.request_retry(key);
        self.queue.enqueue_now(key);
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Outcome {
        // The annotation of an earlier expansion must go first, or the next one would leave the wrong size in it.
        if self.settings.annotates
            && let Err(error) = annotation::remove_if_obsolete(&self.context, &key).await
        {
            if self.warnings.is_new(&key, &error.to_string()) {
                tracing::warn!(err = %error, "Cannot remove the pre-resize capacity from the PV");
            }
            return Outcome::Retry;
        }
        if let Some(outcome) = self.record_for_lost_claim(&key).await {
            return outcome;
        }
        let is_retry_requested = self.states.take_retry_request(&key);
        let Some(mut reconcile) = Reconcile::begin(&self.context, &key) else {
            self.states.remove(&key);
            self.warnings.forget(&key);
            self.pods.release(&key);
            return Outcome::Idle;
        };
        let mut before = self.states.get(&reconcile.claim_reference);
        if is_retry_requested {
            (before.slow_retry, before.was_in_use) = (SlowRetry::default(), false);
        }
        let mut attempt = Attempt::new(&self.settings, &reconcile.claim_reference.uid, &reconcile.volume_name, before);
        let end = self.execute(&mut attempt, &mut reconcile).await;

        let after = attempt.state_after(&end);
        self.states.set(&reconcile.claim_reference, after);
        if !after.was_in_use {
            self.pods.release(&key);
        } else if !before.was_in_use {
            // The next reconcile starts to watch the pods, so that the end of the last one need not wait for a back-off.
            self.queue.enqueue_now(&key);
        }
        reconcile.finish(end, &self.warnings)
    }

    /// Repeats a failed write to the PV of a claim that has gone since. Gives an outcome only if it fails again.
    async fn record_for_lost_claim(&self, key: &Key) -> Option<Outcome> {
        let (claim, volume_name, unrecorded) = self.unrecorded.lock().get(key).cloned()?;
        if self.context.claims.get(key.as_str()).is_some_and(|current| current.uid == claim.uid) {
            return None;
        }
        self.unrecorded.lock().remove(key);
        let mut attempt = Attempt::new(&self.settings, &claim.uid, &volume_name, RetryState::default());
        attempt.resume(unrecorded);
        let mut reconcile = Reconcile::new(&self.context, claim, volume_name);
        let end = self.execute(&mut attempt, &mut reconcile).await;
        (end.outcome == Outcome::Retry).then(|| reconcile.finish(end, &self.warnings))
    }

    async fn execute(&self, attempt: &mut Attempt<'_>, reconcile: &mut Reconcile<'_>) -> End {
        let end = self.take_steps(attempt, reconcile).await;
        let claim = &reconcile.claim_reference;
        let mut pending = self.unrecorded.lock();
        if let Some(unrecorded) = attempt.take_unrecorded() {
            pending.insert(claim.key.clone(), (claim.clone(), reconcile.volume_name.clone(), unrecorded));
        } else if matches!(end.outcome, Outcome::Done(_)) {
            pending.remove(&claim.key);
        }
        end
    }

    async fn take_steps(&self, attempt: &mut Attempt<'_>, reconcile: &mut Reconcile<'_>) -> End {
        for _ in 0..MAX_STEPS {
            match attempt.next(reconcile.observe()) {
                Step::GetVolume(target) => attempt.got_volume(target, reconcile.get_volume().await),
                Step::SyncPods => {
                    let sync = self.pods.sync(&reconcile.claim_reference.key);
                    let Some(pods) = self.context.term.unless_closing(sync).await else { return End::IDLE };
                    attempt.synced_pods(pods);
                }
                Step::ReadSecret(reference) => attempt.read_secret(reconcile.read_secret(reference, &self.queue).await),
                Step::MarkResizing(status) => attempt.marked_resizing(reconcile.patch_claim(&status).await),
                Step::Call { call, origin, mut request } => {
                    announce(reconcile, call.target);
                    request.secrets = std::mem::take(&mut reconcile.secret).into_request_field();
                    let reply = self.driver.call(origin, *request).await;
                    attempt.called(call, reply, Instant::now());
                }
                Step::SkipCall(call) => {
                    announce(reconcile, call.target);
                    attempt.skipped_call(call, Instant::now());
                }
                Step::MarkFailed(status) => attempt.marked_failed(reconcile.patch_claim(&status).await),
                Step::PatchVolume(patch) => attempt.patched_volume(reconcile.patch_volume(patch).await),
                Step::MarkExpanded(status, expanded) => {
                    attempt.marked_expanded(expanded, reconcile.patch_claim(&status).await);
                }
                Step::Finish(end) => return end,
            }
        }
        attempt.failure(TOO_MANY_STEPS)
    }
}

fn announce(reconcile: &Reconcile, target: Bytes) {
    reconcile.normal_event("Resizing", &format!("Expanding {} to {target}", reconcile.volume_name));
}
