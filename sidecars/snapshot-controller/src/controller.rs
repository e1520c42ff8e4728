//! Starts the informers and the workers of one term.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use outrigger_common::{
    cluster::{
        Key,
        queue::{Outcome, Queue, Trigger},
        store::Change,
    },
    controller::Term,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    executor::Executor,
    family::Family,
    operations::Operations,
    options::Options,
    plan::{self, Settings},
    records::{Cache, Record},
    resource::{Resource, Target},
};

/// The kinds that are reconciled, each with its queue's labels `name` and `operation`.
const QUEUES: [(Resource, &str, &str); 5] = [
    (Resource::Snapshot(Family::Single), "snapshot-controller-snapshot", "volume-snapshot"),
    (Resource::Content(Family::Single), "snapshot-controller-content", "protect-content"),
    (Resource::Snapshot(Family::Group), "snapshot-controller-group-snapshot", "volume-group-snapshot"),
    (Resource::Content(Family::Group), "snapshot-controller-group-content", "protect-group-content"),
    (Resource::Claim, "snapshot-controller-claim", plan::RELEASE_CLAIM),
];

pub struct Controller {
    executor: Executor,
    queues: BTreeMap<Resource, Arc<Queue>>,
    operations: Mutex<Operations>,
    /// Changes are ignored until every store has its first list. A scan of the stores then finds the work that is due.
    has_started: AtomicBool,
}

/// The controller, as the informer and the queue of one kind see it.
struct OfKind(Arc<Controller>, Resource);

impl Controller {
    pub async fn start(term: &Term, options: &Options, settings: Settings) {
        let executor = Executor::new(term, settings);
        let queues = QUEUES.into_iter().filter(|(resource, ..)| executor.stores.of(*resource).is_some());
        let queues = queues
            .map(|(resource, name, operation)| {
                (resource, Queue::new(name, operation, options.workers, options.common.backoff))
            })
            .collect();
        let this = Arc::new(Self { executor, queues, operations: Mutex::default(), has_started: false.into() });
        let stores = &this.executor.stores;
        for (resource, store) in stores.all() {
            term.watch(store, &Arc::new(OfKind(this.clone(), resource)), OfKind::changed);
        }
        for (_, store) in stores.all() {
            store.ready().await;
        }

        this.has_started.store(true, Ordering::Relaxed);
        for resource in settings.families().iter().copied().map(Resource::Snapshot) {
            for key in stores.keys(resource) {
                this.time_operations(resource, &key);
            }
        }
        this.enqueue_due(Trigger::Enqueue);
        for (resource, queue) in &this.queues {
            term.work(queue, &Arc::new(OfKind(this.clone(), *resource)), OfKind::reconcile);
            for (_, store) in stores.all() {
                term.retry_on_recovery(store, queue);
            }
        }
        term.every(options.resync_period, move || {
            this.enqueue_due(Trigger::Resync);
            this.queues.values().for_each(|queue| queue.retry_parked_now());
        });
    }

    /// Leaves settled objects out, so that they take no room in a queue.
    fn enqueue_due(&self, trigger: Trigger) {
        let Executor { settings, stores, .. } = &self.executor;
        for (resource, queue) in &self.queues {
            for key in stores.keys(*resource) {
                if plan::is_due(settings, stores, &resource.object(&key)) {
                    queue.trigger(&key, trigger, None);
                }
            }
        }
    }

    fn time_operations(&self, resource: Resource, key: &Key) {
        let stores = &self.executor.stores;
        let snapshot = stores.get(resource, key).and_then(Record::snapshot);
        let mut operations = self.operations.lock();
        let finished = operations.observe(stores, &resource.object(key), snapshot.as_deref(), Instant::now());
        operations.publish(&finished);
    }
}

impl OfKind {
    fn changed(&self, change: &Change<Record>) {
        let Self(controller, resource) = self;
        if !controller.has_started.load(Ordering::Relaxed) {
            return;
        }
        if matches!(resource, Resource::Snapshot(_)) {
            controller.time_operations(*resource, &change.key);
        }
        for (Target { resource, key }, trigger) in plan::wake(&controller.executor.stores, *resource, change) {
            if let Some(queue) = controller.queues.get(&resource) {
                queue.trigger(&key, trigger, None);
            }
        }
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Outcome {
        let Self(controller, resource) = &*self;
        controller.executor.reconcile(Target { resource: *resource, key }).await
    }
}
