//! The store itself: its settings, its records, and the listener that is told of their changes.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce, watch};

use super::{
    progress::{Demand, Progress, Status},
    table::{Change, Content, Indexer, Observation, Record, Table, Versioned},
};
use crate::cluster::{
    Accept, Key, Kind, Object,
    api::{ApiError, Consistency, Encoded, Event, EventType, Selector, Share},
};

type Reducer<R> = Box<dyn Fn(&Encoded) -> Result<Observation<R>, ApiError> + Send + Sync>;
pub type Listener<R> = Arc<dyn Fn(&Change<R>) + Send + Sync>;

/// The records of one kind. [`Store::run_informer`] keeps them current.
pub struct Store<R> {
    pub(super) kind: Kind,
    pub(super) accept: Accept,
    pub(super) selector: Selector,
    pub(super) first_list: Consistency,
    reduce: Reducer<R>,
    pub(super) table: Mutex<Table<R>>,
    pub(super) listener: Mutex<Option<Listener<R>>>,
    /// The share of the API client that the informer's lists have.
    pub(super) lists: SetOnce<Arc<Share>>,
    pub(super) demand: watch::Sender<Demand>,
    pub(super) progress: watch::Sender<Progress>,
    /// Notified after each watch event, which may have moved the table's position.
    pub(super) advanced: Notify,
    /// Changes when a list succeeds after a failure, or the last object that did not decode is mended or deleted.
    recovered: watch::Sender<()>,
}

impl<R: Record> Store<R> {
    /// `reduce` keeps what matters of an object, or nothing.
    pub fn new<O: Object>(reduce: impl Fn(O) -> Option<R> + Send + Sync + 'static) -> Self {
        let reduce = move |encoded: &Encoded| {
            let object: O = encoded.object()?;
            let meta = object.meta();
            let (key, version) = (meta.key(), meta.resource_version);
            let content = reduce(object).map_or(Content::Nothing, Content::Record);
            Ok(Observation { key, version, content })
        };
        Self {
            kind: O::KIND,
            accept: O::ACCEPT,
            selector: Selector::default(),
            first_list: Consistency::MostRecent,
            reduce: Box::new(reduce),
            table: Mutex::new(Table::new(|_| Vec::new())),
            listener: Mutex::default(),
            lists: SetOnce::new(),
            demand: watch::Sender::default(),
            progress: watch::Sender::default(),
            advanced: Notify::new(),
            recovered: watch::Sender::default(),
        }
    }

    /// Files each record under the index keys that `indexer` gives.
    #[must_use]
    pub fn indexed(self, indexer: Indexer<R>) -> Self {
        Self { table: Mutex::new(Table::new(indexer)), ..self }
    }

    /// Covers only the objects that `selector` matches.
    #[must_use]
    pub fn selecting(self, selector: Selector) -> Self {
        Self { selector, ..self }
    }

    /// Takes the first list from the API server's cache, which is cheaper for a large kind and may be of any age.
    #[must_use]
    pub fn starting_from_cache(self) -> Self {
        Self { first_list: Consistency::Any, ..self }
    }

    /// Reads the kind at another API version, such as one that discovery found.
    #[must_use]
    pub fn served_as(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// The cached record of an object.
    pub fn get(&self, key: &str) -> Option<R> {
        self.versioned(key).map(|found| found.record)
    }

    /// The cached record of an object, with the version that can guard a write.
    pub fn versioned(&self, key: &str) -> Option<Versioned<R>> {
        self.table.lock().get(key)
    }

    /// The keys of the cached records that are filed under `index_key`.
    pub fn lookup(&self, index_key: &Key) -> Vec<Key> {
        self.table.lock().lookup(index_key).cloned().collect()
    }

    /// Whether any cached record is filed under `index_key`.
    pub fn has_any(&self, index_key: &Key) -> bool {
        self.table.lock().lookup(index_key).next().is_some()
    }

    /// Scans every cached record. `pick` must not use this store.
    pub fn collect<T>(&self, mut pick: impl FnMut(&Key, &R) -> Option<T>) -> Vec<T> {
        self.table.lock().iter().filter_map(|(key, record)| pick(key, record)).collect()
    }

    /// Whether the store has been filled, or why not.
    pub fn status(&self) -> Status {
        self.progress.borrow().status
    }

    /// Waits until a list has filled the store.
    pub async fn ready(&self) {
        let _ = self.progress.subscribe().wait_for(|progress| progress.status == Status::Ready).await;
    }

    /// Waits for the first list or its refusal, for a kind that the sidecar can do without.
    pub async fn ready_or_refused(&self) -> Status {
        let _ = self.progress.subscribe().wait_for(|progress| progress.status != Status::Loading).await;
        self.status()
    }

    /// Changes whenever a cause of failed syncs goes away.
    pub(crate) fn recoveries(&self) -> watch::Receiver<()> {
        self.recovered.subscribe()
    }

    /// Reduces an object. It fails only if not even the name and version decode.
    pub(super) fn observe(&self, object: &Encoded) -> Result<Observation<R>, ApiError> {
        (self.reduce)(object).or_else(|error| {
            let (key, version) = object.identity()?;
            Ok(Observation { key, version, content: Content::Undecodable(error.to_string()) })
        })
    }

    pub(super) fn apply_event(&self, event: &Event) -> Result<(), ApiError> {
        match event.r#type {
            EventType::Added | EventType::Modified => {
                let observation = self.observe(&event.object())?;
                self.change(|table| table.apply_event(observation));
            }
            EventType::Deleted => {
                let (key, version) = event.object().identity()?;
                self.change(|table| table.apply_deletion(key, version));
            }
            EventType::Bookmark | EventType::Error => {
                let (_, version) = event.object().identity()?;
                self.table.lock().advance(version);
            }
        }
        self.advanced.notify_waiters();
        Ok(())
    }

    /// Edits the table, and then tells the listener, which may read the store.
    pub(super) fn change<C: IntoIterator<Item = Change<R>>>(&self, edit: impl FnOnce(&mut Table<R>) -> C) {
        let mut table = self.table.lock();
        let had_undecodable = table.first_undecodable().is_some();
        let changes = edit(&mut table);
        if had_undecodable && table.first_undecodable().is_none() {
            self.recovered.send_replace(());
        }
        drop(table);
        let listener = self.listener.lock().clone();
        if let Some(listener) = listener {
            changes.into_iter().for_each(|change| listener(&change));
        }
    }

    /// Notes that a list has succeeded, and lets the calls of [`Self::sync`] up to number `ticket` return.
    pub(super) fn report_success(&self, ticket: u64) {
        let synced_ticket = ticket.max(self.progress.borrow().synced_ticket);
        let before = self.progress.send_replace(Progress { status: Status::Ready, synced_ticket, failure: None });
        if before.failure.is_some() {
            self.recovered.send_replace(());
        }
    }

    /// Notes that a list has failed. Every call of [`Self::sync`] fails until one succeeds.
    pub(super) fn report_failure(&self, error: &ApiError) {
        self.progress.send_modify(|progress| {
            progress.status = Status::after(error).unwrap_or(progress.status);
            progress.failure = Some(error.clone());
        });
    }
}
