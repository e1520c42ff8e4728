//! Watches the contents and classes of one family, and queues the contents that need work.

use std::{convert::Infallible, sync::Arc, time::Duration};

use outrigger_common::{
    cluster::{
        Key,
        queue::{Outcome, PerKey, Queue},
        store::Change,
    },
    snapshot::{GroupSwitch, kind, until_groups_are_served},
};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    content::Content,
    executor::Executor,
    family::Family,
    groups::Groups,
    objects::Scope,
    options::Options,
    plan::{Attempt, Memory},
    stores::Stores,
};

/// How often the stores are checked for a kind that is not served. That takes no request.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub struct Controller {
    family: Family,
    scope: Scope,
    executor: Executor,
    queue: Arc<Queue>,
    /// They are replaced when another version of the CRDs is served.
    stores: Mutex<Arc<Stores>>,
    memories: PerKey<Memory>,
    groups: Arc<Groups>,
}

impl Controller {
    /// Returns at once. Work begins when the family's CRDs are there, whether or not the other family's are.
    pub fn start(family: Family, scope: Scope, executor: Executor, groups: Arc<Groups>, options: &Options) {
        let term = executor.term.clone();
        let words = family.words();
        let queue = Queue::new(words.queue, words.create_operation, options.workers, executor.settings.backoff);
        let best = if family == Family::Group { kind::GROUP_CONTENT } else { kind::CONTENT };
        let stores = Mutex::new(Arc::new(Stores::new(family, &scope, best.api_version)));
        let this = Arc::new(Self { family, scope, executor, queue, stores, memories: PerKey::default(), groups });
        term.work(&this.queue, &this, Self::reconcile);
        let queue = this.queue.clone();
        term.every(options.resync_period, move || queue.retry_parked_now());
        match family {
            Family::Snapshot => term.spawn(this.watch_snapshots()),
            Family::Group => term.spawn(this.watch_groups(options.groups)),
        }
    }

    async fn reconcile(self: Arc<Self>, name: Key) -> Outcome {
        let stores = self.stores.lock().clone();
        let memory = self.memories.update(&name, std::mem::take);
        let Some(content) = stores.contents.get(name.as_str()) else {
            if let Some(snapshot) = memory.unrecorded_snapshot() {
                tracing::warn!(snapshot, "The content went or was settled before the driver's answer could be stored");
            }
            self.executor.logged.forget_if_well(&name, Outcome::Idle);
            return Outcome::Idle;
        };
        let mut attempt = Attempt::new(Content::clone(&content), stores.has_foreign_class(&content), memory);
        if let Some(handle) = content.group_handle() {
            attempt.set_group(self.groups.state_of(handle));
        }
        let outcome = self.executor.run(&stores, &self.queue, &mut attempt).await;
        self.memories.set(&name, attempt.into_memory());
        outcome
    }

    async fn watch_snapshots(self: Arc<Self>) -> Infallible {
        let stores = self.stores.lock().clone();
        let report_crds = async {
            stores.classes.ready_or_refused().await;
            loop {
                until(|| stores.lacks_a_kind()).await;
                tracing::warn!("The CRDs of VolumeSnapshots are not installed; those are served as soon as they are");
                until(|| !stores.lacks_a_kind()).await;
                tracing::info!("The CRDs of VolumeSnapshots have been installed");
            }
        };
        tokio::select! {
            never = self.run_informers(&stores) => never,
            never = report_crds => never,
        }
    }

    /// Serves groups whenever the cluster has them, at the version that it has.
    async fn watch_groups(self: Arc<Self>, switch: GroupSwitch) -> Infallible {
        let kinds = [kind::GROUP_CONTENT, kind::GROUP_CLASS];
        loop {
            let version = until_groups_are_served(&self.executor.term.api, &kinds, switch, |_| {}).await;
            let stores = Arc::new(Stores::new(self.family, &self.scope, version));
            *self.stores.lock() = stores.clone();
            self.groups.use_stores(Some(stores.clone()));
            tokio::select! {
                never = self.run_informers(&stores) => match never {},
                () = until(|| stores.lacks_a_kind()) => {}
            }
            self.groups.use_stores(None);
            *self.stores.lock() = Arc::new(Stores::new(self.family, &self.scope, version));
        }
    }

    async fn run_informers(self: &Arc<Self>, stores: &Stores) -> Infallible {
        let api = &self.executor.term.api;
        let for_classes = self.clone();
        let for_contents = self.clone();
        let contents = async {
            // The class can show that a content is another driver's, so no content is queued before that is known.
            stores.classes.ready().await;
            stores.contents.run_informer(api, move |change| for_contents.content_changed(change)).await
        };
        tokio::select! {
            never = stores.classes.run_informer(api, move |change| for_classes.class_changed(&change.key)) => never,
            never = contents => never,
        }
    }

    fn content_changed(&self, Change { key, old, new }: &Change<Arc<Content>>) {
        if let Some(old) = old.as_ref().filter(|_| self.family == Family::Group)
            && new.as_ref().is_none_or(|new| new.handle() != old.handle())
        {
            self.groups.note_departure(old);
        }
        match (old, new) {
            (Some(old), Some(new)) if !new.ends_backoff_since(old) => {
                if new.is_ready() && !old.is_ready() {
                    self.queue.enqueue(key);
                }
            }
            _ => self.queue.enqueue_now(key),
        }
    }

    fn class_changed(&self, class: &Key) {
        let stores = self.stores.lock().clone();
        for content in stores.contents.lookup(class) {
            self.queue.enqueue_now(&content);
        }
    }
}

async fn until(holds: impl Fn() -> bool) {
    while !holds() {
        sleep(CHECK_INTERVAL).await;
    }
}
