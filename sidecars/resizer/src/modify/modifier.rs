//! The queue of claims to modify, and the executor of their steps.

use std::sync::Arc;

use outrigger_common::{
    cluster::{
        Key, StringMap,
        queue::{Outcome, Queue, SlowRetry},
        store::{Change, Informer, Store},
    },
    controller::Driver,
    driver::Origin,
    storage::VolumeAttributesClass,
};
use tokio::time::Instant;

use super::{
    attempt::{Attempt, Settings, Step},
    plan::{PENDING, RetryState},
};
use crate::{
    context::Context,
    options::Options,
    reconcile::{LoggedWarnings, MAX_STEPS, PerClaim, Reconcile, TOO_MANY_STEPS},
    records::{ClaimRecord, class_index_key},
    step::End,
};

pub struct Modifier {
    pub queue: Arc<Queue>,
    context: Context,
    driver: Driver,
    settings: Settings,
    /// The parameters of each VolumeAttributesClass.
    classes: Arc<Store<Arc<StringMap>>>,
    states: PerClaim<RetryState>,
    warnings: LoggedWarnings,
}

impl Modifier {
    pub fn new(context: &Context, driver: &Driver, queue: Arc<Queue>, options: &Options) -> Arc<Self> {
        let classes = Informer::all()
            .served_as(&VolumeAttributesClass::VERSIONS)
            .subscribe(|class: VolumeAttributesClass| Some(Arc::new(class.parameters)));
        Arc::new(Self {
            queue,
            context: context.clone(),
            driver: driver.with_timeout(options.modify_timeout),
            settings: Settings {
                extra_metadata: options.extra_modify_metadata,
                slow_retry: options.common.backoff.max,
            },
            classes: classes.into(),
            states: PerClaim::default(),
            warnings: LoggedWarnings::default(),
        })
    }

    pub fn start(self: &Arc<Self>) {
        let term = &self.context.term;
        term.watch(&self.classes, self, Self::class_changed);
        term.retry_on_recovery(&self.classes, &self.queue);
        term.work(&self.queue, self, Self::reconcile);
    }

    fn class_changed(&self, change: &Change<Arc<StringMap>>) {
        if change.new.is_some() {
            for claim in self.context.claims.lookup(&class_index_key(change.key.as_str())) {
                self.queue.enqueue_now(&claim);
            }
        }
    }

    /// Only a new request ends the claim's back-off. A change of its status may be our own write.
    pub fn claim_changed(&self, Change { key, old, new }: &Change<Arc<ClaimRecord>>) {
        let [old, new] = [old, new].map(|claim| claim.as_ref().filter(|claim| claim.wants_modification()));
        let [old_request, new_request] =
            [old, new].map(|claim| claim.map(|claim| (&claim.uid, &claim.wanted_class, &claim.selected_node)));
        if old_request != new_request {
            self.queue.enqueue_now(key);
            return;
        }
        // After one modification the claim may name yet another class. A pending one waits for its class instead.
        let [old, new] = [old, new].map(|claim| claim.and_then(|claim| claim.status.modification.as_ref()));
        if old != new && new.is_none_or(|new| new.status != PENDING) {
            self.queue.enqueue(key);
        }
    }

    /// Ends the claim's back-off, and its wait after an infeasible class.
    pub fn retry_now(&self, key: &Key) {
        self.states.request_retry(key);
        self.queue.enqueue_now(key);
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Outcome {
        let is_retry_requested = self.states.take_retry_request(&key);
        let Some(mut reconcile) = Reconcile::begin(&self.context, &key) else {
            self.states.remove(&key);
            self.warnings.forget(&key);
            return Outcome::Idle;
        };
        let mut state = self.states.get(&reconcile.claim_reference);
        if is_retry_requested {
            state.slow_retry = SlowRetry::default();
        }
        let mut attempt = Attempt::new(&self.settings, &key, &reconcile.volume_name, state);
        let end = self.execute(&mut attempt, &mut reconcile).await;
        self.states.set(&reconcile.claim_reference, attempt.state_after(&end));
        reconcile.finish(end, &self.warnings)
    }

    async fn execute(&self, attempt: &mut Attempt<'_>, reconcile: &mut Reconcile<'_>) -> End {
        for _ in 0..MAX_STEPS {
            match attempt.next(reconcile.observe()) {
                Step::SyncClass(target) => {
                    let sync = self.classes.sync_object(&target, |class| class);
                    let Some(result) = self.context.term.unless_closing(sync).await else { return End::IDLE };
                    attempt.synced_class(target, result.map_err(|error| error.to_string()));
                }
                Step::GetVolume => attempt.got_volume(reconcile.get_volume().await),
                Step::ReadSecret(reference) => attempt.read_secret(reconcile.read_secret(reference, &self.queue).await),
                Step::GetClaim => attempt.got_claim(reconcile.get_claim().await),
                Step::MarkModifying(status) => attempt.marked_modifying(reconcile.patch_claim(&status).await),
                Step::Call { target, is_resumed, mut request } => {
                    if !is_resumed {
                        let message = format!("Changing {} to the class {target}", reconcile.volume_name);
                        reconcile.normal_event("VolumeModify", &message);
                    }
                    request.secrets = std::mem::take(&mut reconcile.secret).into_request_field();
                    let handle = request.volume_id.clone();
                    let reply = self.driver.call(Origin::Native, request).await;
                    attempt.called(target, handle, reply.map(drop), Instant::now());
                }
                Step::PatchVolume(patch) => attempt.patched_volume(reconcile.patch_volume(patch).await),
                Step::MarkAndFinish(status, end) => {
                    attempt.marked_and_finished(end, reconcile.patch_claim(&status).await);
                }
                Step::Finish(end) => return end,
            }
        }
        attempt.failure(TOO_MANY_STEPS)
    }
}
