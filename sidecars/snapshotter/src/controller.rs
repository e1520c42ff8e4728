//! Watches the contents and classes of one family, and queues the contents that need work.

use std::{sync::Arc, time::Duration};

use outrigger_common::cluster::{
    Key, Kind,
    queue::{Outcome, PerKey, Queue},
    store::Change,
};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    content::Content,
    executor::Executor,
    family::Family,
    objects::Scope,
    plan::{Attempt, Memory},
    stores::Stores,
};

/// How often the stores are checked for a kind that is not served. Discovery is asked only while one is not.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(5);

pub struct Controller {
    family: Family,
    scope: Scope,
    executor: Executor,
    queue: Arc<Queue>,
    /// They are replaced when another version of the CRDs is served.
    stores: Mutex<Arc<Stores>>,
    memories: PerKey<Memory>,
}

impl Controller {
    /// Returns at once. Work begins when the family's CRDs are there, whether or not the other family's are.
    pub fn start(family: Family, scope: Scope, executor: Executor, workers: usize, resync_period: Duration) {
        let (term, words) = (executor.term.clone(), family.words());
        let queue = Queue::new(words.queue, words.create_operation, workers, executor.settings.backoff);
        let stores = Mutex::new(Arc::new(Stores::new(family, &scope, None)));
        let this = Arc::new(Self { family, scope, executor, queue, stores, memories: PerKey::default() });
        term.work(&this.queue, &this, Self::reconcile);
        let queue = this.queue.clone();
        term.every(resync_period, move || queue.retry_parked_now());
        term.spawn(this.watch());
    }

    async fn reconcile(self: Arc<Self>, name: Key) -> Outcome {
        let stores = self.stores.lock().clone();
        let memory = self.memories.update(&name, std::mem::take);
        let Some(content) = stores.contents.get(name.as_str()) else {
            if let Some(handle) = memory.unrecorded_handle() {
                tracing::warn!(handle, "The content went or was settled before the driver's answer could be stored");
            }
            return Outcome::Idle;
        };
        let mut attempt = Attempt::new(Content::clone(&content), stores.has_foreign_class(&content), memory);
        let outcome = self.executor.run(&stores, &self.queue, &mut attempt).await;
        self.memories.set(&name, attempt.into_memory());
        outcome
    }

    async fn watch(self: Arc<Self>) {
        let api = &self.executor.term.api;
        loop {
            let stores = self.stores.lock().clone();
            let (for_classes, for_contents) = (self.clone(), self.clone());
            let contents = async {
                // The class can show that a content is another driver's, so no content is queued before that is known.
                stores.classes.ready().await;
                stores.contents.run_informer(api, move |change| for_contents.content_changed(change)).await
            };
            let version = tokio::select! {
                never = stores.classes.run_informer(api, move |it| for_classes.class_changed(&it.key)) => match never {},
                never = contents => match never {},
                version = self.other_served_version(&stores) => version,
            };
            tracing::info!(kind = version.name, version = version.api_version, "Using another version of the CRDs");
            *self.stores.lock() = Arc::new(Stores::new(self.family, &self.scope, Some(version)));
        }
    }

    /// Says once that the CRDs are absent, and returns if they are served at another version. The informers find by
    /// themselves those that appear at the version in use.
    async fn other_served_version(&self, stores: &Stores) -> Kind {
        let (api, kind) = (&self.executor.term.api, self.family.words().kind);
        let mut others = Stores::versions(self.family);
        others.retain(|version| *version != stores.kind);
        let mut is_reported = false;
        stores.classes.ready_or_refused().await;
        loop {
            if stores.lacks_a_kind() {
                match api.first_served(&others).await {
                    // While only some of the CRDs are there, a change of version would not help.
                    Ok(Some(served)) if api.serves(stores.kind).await.is_ok_and(|is_served| !is_served) => {
                        return served;
                    }
                    Ok(_) if !is_reported => {
                        tracing::warn!("The CRDs of {kind}s are not installed; those are served as soon as they are");
                        is_reported = true;
                    }
                    Ok(_) => {}
                    Err(error) => tracing::debug!(err = %error, "Discovery has failed"),
                }
            } else if is_reported {
                tracing::info!("The CRDs of {kind}s have been installed");
                is_reported = false;
            }
            sleep(DISCOVERY_INTERVAL).await;
        }
    }

    fn content_changed(&self, Change { key, old, new }: &Change<Arc<Content>>) {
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
