//! The VolumeAttributesClasses, at whichever version the API server serves them.

use std::{convert::Infallible, sync::Arc, time::Duration};

use outrigger_common::{
    cluster::{
        Key, Kind, Object, StringMap,
        api::Api,
        queue::Queue,
        store::{Change, Status, Store, SyncError},
    },
    controller::Term,
    storage::VolumeAttributesClass,
};
use tokio::{sync::watch, time::sleep};

use super::attempt::Class;

/// How often discovery is asked again while the version in use is not served, as happens after an upgrade.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(30);

type ClassStore = Store<Arc<StringMap>>;

#[derive(Default)]
pub struct Classes {
    /// None until discovery has been asked.
    store: watch::Sender<Option<Arc<ClassStore>>>,
}

impl Classes {
    /// Reads one class, as it is after every write that finished before this call.
    pub async fn sync(&self, name: &str) -> Result<Class, SyncError> {
        let mut stores = self.store.subscribe();
        loop {
            let current = stores.borrow_and_update().clone();
            let Some(store) = current else {
                let _ = stores.changed().await;
                continue;
            };
            tokio::select! {
                result = store.sync_object(name, |class| class) => return result,
                _ = stores.changed() => {}
            }
        }
    }

    /// Keeps the classes current, and gives the name of each new one to `created`. The back-offs of `queue` end
    /// whenever the classes can be read again.
    pub async fn run(
        &self,
        term: &Term,
        queue: &Arc<Queue>,
        created: impl Fn(&Key) + Clone + Send + Sync + 'static,
    ) -> Infallible {
        let mut kind = served_kind(&term.api).await.unwrap_or(VolumeAttributesClass::KIND);
        loop {
            let store = Store::new(|class: VolumeAttributesClass| Some(Arc::new(class.parameters)));
            let store = Arc::new(store.served_as(kind));
            term.retry_on_recovery(&store, queue);
            if self.store.send_replace(Some(store.clone())).is_some() {
                queue.retry_all_now();
            }
            let created = created.clone();
            let listener = move |change: &Change<Arc<StringMap>>| {
                if change.new.is_some() {
                    created(&change.key);
                }
            };
            kind = tokio::select! {
                never = store.run_informer(&term.api, listener) => return never,
                other = other_served_kind(&term.api, &store, kind) => other,
            };
            tracing::info!(version = kind.api_version, "Reading VolumeAttributesClasses at another version");
        }
    }
}

/// None also if discovery fails. The informer then reports what is wrong with the version that it tries.
async fn served_kind(api: &Api) -> Option<Kind> {
    api.first_served(&VolumeAttributesClass::VERSIONS).await.ok().flatten()
}

async fn other_served_kind(api: &Api, store: &ClassStore, current: Kind) -> Kind {
    loop {
        sleep(DISCOVERY_INTERVAL).await;
        if store.status() == Status::NotServed
            && let Some(kind) = served_kind(api).await
            && kind != current
        {
            return kind;
        }
    }
}
