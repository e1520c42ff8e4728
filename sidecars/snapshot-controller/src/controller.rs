//! Starts the informers and the workers of one term.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::future::select_all;
use outrigger_common::{
    cluster::{
        Key,
        queue::{Outcome, Queue, Trigger},
        store::{Change, Status, Store},
    },
    controller::Term,
    snapshot::{GroupSwitch, NoGroups, kind, until_groups_are_served},
};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    executor::Executor,
    family::Family,
    operations::Operations,
    options::Options,
    plan::{self, GroupApi, Settings},
    records::{Cache, Record},
    resource::{Resource, Target},
    stores::Stores,
};

/// The kinds that are reconciled, each with its queue's labels `name` and `operation`.
const QUEUES: [(Resource, &str, &str); 5] = [
    (Resource::Snapshot(Family::Single), "snapshot-controller-snapshot", "volume-snapshot"),
    (Resource::Content(Family::Single), "snapshot-controller-content", "protect-content"),
    (Resource::Snapshot(Family::Group), "snapshot-controller-group-snapshot", "volume-group-snapshot"),
    (Resource::Content(Family::Group), "snapshot-controller-group-content", "protect-group-content"),
    (Resource::Claim, "snapshot-controller-claim", plan::RELEASE_CLAIM),
];

/// How often the stores of groups are checked for a kind that has gone. That takes no request.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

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
    pub async fn start(term: &Term, options: &Options) {
        let settings = Settings {
            records_volume_mode: options.records_volume_mode,
            is_distributed: options.is_distributed,
            groups: if options.groups.is_on() { GroupApi::Unknown } else { GroupApi::Absent },
        };
        let executor = Executor::new(term, settings);
        let queues = QUEUES.into_iter().filter(|(resource, ..)| options.groups.is_on() || !resource.is_for_groups());
        let queues = queues
            .map(|(resource, name, operation)| {
                (resource, Queue::new(name, operation, options.workers, options.common.backoff))
            })
            .collect();
        let this = Arc::new(Self { executor, queues, operations: Mutex::default(), has_started: false.into() });
        let stores = this.executor.stores();
        for (resource, store) in stores.all() {
            term.watch(store, &Arc::new(OfKind(this.clone(), resource)), OfKind::changed);
        }
        for (_, store) in stores.all() {
            store.ready().await;
        }

        this.has_started.store(true, Ordering::Relaxed);
        this.time_all_operations(&stores, Family::Single);
        this.enqueue_due(Trigger::Enqueue);
        for (resource, queue) in &this.queues {
            term.work(queue, &Arc::new(OfKind(this.clone(), *resource)), OfKind::reconcile);
            for (_, store) in stores.all() {
                term.retry_on_recovery(store, queue);
            }
        }
        if options.groups.is_on() {
            term.spawn(this.clone().follow_groups(options.groups));
        }
        term.every(options.resync_period, move || {
            this.enqueue_due(Trigger::Resync);
            this.queues.values().for_each(|queue| queue.retry_parked_now());
        });
    }

    /// Serves groups whenever the cluster has them. Single snapshots never wait for this.
    async fn follow_groups(self: Arc<Self>, switch: GroupSwitch) -> Infallible {
        let api = &self.executor.term.api;
        let kinds = [kind::GROUP, kind::GROUP_CONTENT, kind::GROUP_CLASS];
        let set = |groups| self.use_stores(Arc::new(self.executor.stores().with_groups(groups)));
        let notice = |obstacle: &NoGroups| match obstacle {
            NoGroups::NotServed | NoGroups::Forbidden(_) => set(GroupApi::Absent),
            NoGroups::Unreadable(kind, _) => set(GroupApi::Unwatched(kind.api_version)),
        };
        loop {
            let version = until_groups_are_served(api, &kinds, switch, notice).await;
            set(GroupApi::Unwatched(version));
            let stores = Arc::new(self.executor.stores().with_groups(GroupApi::Served(version)));
            let mut informers = Vec::new();
            for (resource, store) in stores.all().filter(|(resource, _)| resource.is_for_groups()) {
                let listener = OfKind(self.clone(), resource);
                informers.push(store.run_informer(api, move |change| listener.changed(change)));
            }
            tokio::select! {
                (never, ..) = select_all(informers) => match never {},
                () = self.serve_groups(&stores) => set(GroupApi::Unknown),
            }
            self.time_all_operations(&stores, Family::Group);
        }
    }

    /// Uses `stores` from when they are filled. Returns when a group kind is no longer served or permitted.
    async fn serve_groups(&self, stores: &Arc<Stores>) {
        let is_lost = |(resource, store): (Resource, &Arc<Store<Record>>)| {
            resource.is_for_groups() && resource != Resource::Volume && store.status() != Status::Ready
        };
        for (_, store) in stores.all() {
            store.ready_or_refused().await;
        }
        if stores.all().any(is_lost) {
            return sleep(CHECK_INTERVAL).await;
        }
        self.use_stores(stores.clone());
        self.time_all_operations(stores, Family::Group);
        for (_, store) in stores.all().filter(|(resource, _)| resource.is_for_groups()) {
            self.queues.values().for_each(|queue| self.executor.term.retry_on_recovery(store, queue));
        }
        while !stores.all().any(is_lost) {
            sleep(CHECK_INTERVAL).await;
        }
    }

    fn use_stores(&self, stores: Arc<Stores>) {
        self.executor.use_stores(stores);
        self.enqueue_due(Trigger::ResetBackoff);
    }

    /// Leaves settled objects out, so that they take no room in a queue.
    fn enqueue_due(&self, trigger: Trigger) {
        let stores = self.executor.stores();
        for (resource, queue) in &self.queues {
            for key in stores.keys(*resource) {
                if plan::is_due(&stores.settings, &*stores, &resource.object(&key)) {
                    queue.trigger(&key, trigger, None);
                }
            }
        }
    }

    fn time_all_operations(&self, listed_in: &Stores, family: Family) {
        let resource = Resource::Snapshot(family);
        for key in listed_in.keys(resource) {
            self.time_operations(resource, &key);
        }
    }

    fn time_operations(&self, resource: Resource, key: &Key) {
        let stores = &*self.executor.stores();
        let snapshot = stores.get(resource, key).and_then(Record::snapshot);
        let mut operations = self.operations.lock();
        let finished = operations.observe(stores, &resource.object(key), snapshot.as_deref(), Instant::now());
        operations.publish(&finished);
    }
}

impl OfKind {
    fn changed(&self, change: &Change<Record>) {
        let Self(controller, resource) = self;
        let is_undecodable =
            |record: &Option<Record>| matches!(record, Some(Record::Claim(claim)) if !claim.is_decoded);
        if is_undecodable(&change.new) && !is_undecodable(&change.old) {
            tracing::warn!(object = %change.key, "A claim does not decode");
        }
        let stores = controller.executor.stores();
        if !controller.has_started.load(Ordering::Relaxed) || stores.of(*resource).is_none() {
            return;
        }
        if matches!(resource, Resource::Snapshot(_)) {
            controller.time_operations(*resource, &change.key);
        }
        for (Target { resource, key }, trigger) in plan::wake(&*stores, *resource, change) {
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
