//! The store as a controller sees it.

use std::{convert::Infallible, sync::Arc};

use futures_util::future::BoxFuture;
use tokio::sync::watch;

use super::{
    cache::Cache,
    feed::Feed,
    list_watch,
    progress::Status,
    table::{Change, Indexer, Record, Table, Versioned},
};
use crate::cluster::{Accept, Key, Kind, api::Api};

/// The records of one kind. [`Store::run_informer`] keeps them current.
pub struct Store<R> {
    pub(super) feed: Arc<Feed>,
    pub(super) cache: Arc<Cache<R>>,
}

impl<R: Record> Store<R> {
    /// Files each record under the index keys that `indexer` gives. It is for a store that is still empty.
    #[must_use]
    pub fn indexed(self, indexer: Indexer<R>) -> Self {
        *self.cache.table.lock() = Table::new(indexer);
        self
    }

    /// Keeps the store current until the future is dropped, and tells `listener` of each record that comes, changes or
    /// goes.
    ///
    /// The store joins its informer in this call, so stores that start together share their first list. One that joins
    /// later costs another list, and so does the end of the one whose future sends the requests.
    pub fn run_informer(
        &self,
        api: &Api,
        listener: impl Fn(&Change<R>) + Send + Sync + 'static,
    ) -> BoxFuture<'static, Infallible> {
        *self.cache.listener.lock() = Some(Arc::new(listener));
        list_watch::run(self.feed.join(self.cache.clone()), api)
    }

    /// The kind, at the version in use.
    pub fn kind(&self) -> Kind {
        self.feed.version.kind()
    }

    /// The form in which the objects are asked for.
    pub fn accept(&self) -> Accept {
        self.feed.accept
    }

    /// The cached record of an object.
    pub fn get(&self, key: &str) -> Option<R> {
        self.versioned(key).map(|found| found.record)
    }

    /// The cached record of an object, with the version that can guard a write.
    pub fn versioned(&self, key: &str) -> Option<Versioned<R>> {
        self.cache.table.lock().get(key)
    }

    /// The keys of the cached records that are filed under `index_key`.
    pub fn lookup(&self, index_key: &Key) -> Vec<Key> {
        self.cache.table.lock().lookup(index_key).cloned().collect()
    }

    /// Whether any cached record is filed under `index_key`.
    pub fn has_any(&self, index_key: &Key) -> bool {
        self.cache.table.lock().lookup(index_key).next().is_some()
    }

    /// Scans every cached record. `pick` must not use this store.
    pub fn collect<T>(&self, mut pick: impl FnMut(&Key, &R) -> Option<T>) -> Vec<T> {
        self.cache.table.lock().iter().filter_map(|(key, record)| pick(key, record)).collect()
    }

    /// Whether the store has been filled, or why not.
    pub fn status(&self) -> Status {
        self.cache.progress.borrow().status
    }

    /// Waits until a list has filled the store.
    pub async fn ready(&self) {
        let _ = self.cache.progress.subscribe().wait_for(|progress| progress.status == Status::Ready).await;
    }

    /// Waits for the first list or its refusal, for a kind that the sidecar can do without.
    pub async fn ready_or_refused(&self) -> Status {
        let _ = self.cache.progress.subscribe().wait_for(|progress| progress.status != Status::Loading).await;
        self.status()
    }

    /// Changes whenever a cause of failed syncs goes away.
    pub(crate) fn recoveries(&self) -> watch::Receiver<()> {
        self.cache.recovered.subscribe()
    }
}
