//! A watched kind, reduced to slim records.

mod abreast;
mod follow;
mod stalled;
mod table;
mod write;

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::{Notify, watch};

pub use self::table::{Change, Indexer, Versioned};
use self::{
    abreast::Progress,
    table::{Sighting, Table},
};
use super::{
    Key, Kind, Meta, Object, Version,
    api::{Api, ApiError, Reply, Selection},
};

/// Whether a store can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// No list has ended yet.
    Loading,
    Ready,
    /// The role may not list the kind.
    Forbidden,
    /// The API server does not have the kind.
    Absent,
}

type Reducer<R> = Box<dyn Fn(&[u8]) -> serde_json::Result<(Sighting<R>, bool)> + Send + Sync>;
type Listener<R> = Arc<dyn Fn(&Change<R>) + Send + Sync>;

pub struct Store<R> {
    kind: Kind,
    selection: Selection,
    /// For a store that starts from the cache, the version that it must reach to know all that came before its start.
    horizon: watch::Sender<Option<Version>>,
    /// The watch has been away since the last list, and nothing shows when it has made up for that.
    has_gap: watch::Sender<bool>,
    progress: watch::Sender<Progress>,
    wants_list: Notify,
    /// Of the last list.
    list_failure: watch::Sender<Option<ApiError>>,
    /// What is lost if the role may not list the kind.
    consequence: &'static str,
    /// Also tells whether the object is as good as gone: deleted, with no finalizer left.
    reduce: Reducer<R>,
    table: Mutex<Table<R>>,
    listener: Mutex<Option<Listener<R>>>,
    access: watch::Sender<Access>,
}

impl<R: Clone + PartialEq + Send + 'static> Store<R> {
    /// `reduce` keeps what matters of an object, or nothing.
    pub fn new<O: Object>(reduce: impl Fn(O) -> Option<R> + Send + Sync + 'static) -> Self {
        let reduce = move |json: &[u8]| {
            let object: O = serde_json::from_slice(json)?;
            let meta = object.meta();
            let (key, version, ended) =
                (meta.key(), meta.resource_version, meta.is_deleting() && meta.finalizers.is_empty());
            Ok((Sighting { key, version, record: reduce(object) }, ended))
        };
        Self {
            kind: O::KIND,
            selection: Selection::default(),
            horizon: watch::Sender::new(None),
            has_gap: watch::Sender::new(false),
            progress: watch::Sender::default(),
            wants_list: Notify::new(),
            list_failure: watch::Sender::new(None),
            consequence: "the work that depends on it waits",
            reduce: Box::new(reduce),
            table: Mutex::new(Table::new(|_| Vec::new())),
            listener: Mutex::default(),
            access: watch::Sender::new(Access::Loading),
        }
    }

    #[must_use]
    pub fn indexed(self, indexer: Indexer<R>) -> Self {
        Self { table: Mutex::new(Table::new(indexer)), ..self }
    }

    #[must_use]
    pub fn selecting(self, selection: Selection) -> Self {
        Self { selection, ..self }
    }

    /// For a large kind. While it [`lags`](Self::lags), nothing that cannot be undone may rest on it.
    #[must_use]
    pub fn starting_from_cache(self) -> Self {
        Self { horizon: watch::Sender::new(Some(Version(u64::MAX))), ..self }
    }

    #[must_use]
    pub fn if_forbidden(self, consequence: &'static str) -> Self {
        Self { consequence, ..self }
    }

    /// For a kind that older clusters serve under another version.
    #[must_use]
    pub fn served_as(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub fn get(&self, key: &str) -> Option<R> {
        self.versioned(key).map(|found| found.record)
    }

    pub fn versioned(&self, key: &str) -> Option<Versioned<R>> {
        self.table.lock().get(key)
    }

    /// The keys of the records that the indexer filed under `term`.
    pub fn lookup(&self, term: &Key) -> Vec<Key> {
        self.table.lock().lookup(term).cloned().collect()
    }

    pub fn has_any(&self, term: &Key) -> bool {
        self.table.lock().lookup(term).next().is_some()
    }

    /// Scans every record. `pick` must not use this store.
    pub fn collect<T>(&self, mut pick: impl FnMut(&Key, &R) -> Option<T>) -> Vec<T> {
        self.table.lock().iter().filter_map(|(key, record)| pick(key, record)).collect()
    }

    pub fn access(&self) -> Access {
        *self.access.borrow()
    }

    pub async fn ready(&self) {
        let _ = self.access.subscribe().wait_for(|access| *access == Access::Ready).await;
    }

    /// Waits for the first list or its refusal, for a kind that the sidecar can do without.
    pub async fn settled(&self) -> Access {
        let _ = self.access.subscribe().wait_for(|access| *access != Access::Loading).await;
        self.access()
    }

    /// Whether it may lack changes from before its start. The first new change ends that.
    pub fn lags(&self) -> bool {
        self.horizon.borrow().is_some()
    }

    /// Returns once it no longer lags, which may take a list.
    pub async fn catch_up(&self) {
        if self.lags() {
            self.wants_list.notify_one();
            let _ = self.horizon.subscribe().wait_for(Option::is_none).await;
        }
    }

    /// Catches up, and lists again if the watch has been away. Watches resume apart, so this comes before anything that
    /// cannot be undone and rests on the absence of a record.
    pub async fn close_gaps(&self) {
        self.catch_up().await;
        if *self.has_gap.borrow() {
            self.wants_list.notify_one();
            let _ = self.has_gap.subscribe().wait_for(|has_gap| !has_gap).await;
        }
    }

    /// Gives up when a list is refused, and leaves the caller to judge by [`Self::access`].
    pub async fn close_gaps_if_allowed(&self) {
        self.unless_refused(self.close_gaps()).await;
    }

    async fn unless_refused(&self, wait: impl Future<Output = ()>) {
        let mut access = self.access.subscribe();
        tokio::select! {
            () = wait => {}
            _ = access.wait_for(|access| matches!(access, Access::Forbidden | Access::Absent)) => {}
        }
    }

    /// Takes in the reply to our own read or write. Older watch events are ignored from then on.
    pub fn absorb(&self, reply: &Reply) {
        if let Some((mut sighting, ended)) = self.decode(&reply.0) {
            sighting.record.take_if(|_| ended);
            let change = self.table.lock().absorb(sighting);
            self.announce(change);
        }
    }

    /// Reads one object now, for when a failed precondition shows that the watch is behind.
    pub async fn refresh(&self, api: &Api, key: &Key) -> Result<(), ApiError> {
        let before = self.versioned(key.as_str());
        match api.get_raw(self.kind, key).await? {
            Some(reply) => self.absorb(&reply),
            None => before.into_iter().for_each(|before| self.forget(key, before.version)),
        }
        Ok(())
    }

    /// Notes that the object which we knew at `version` no longer exists.
    pub fn forget(&self, key: &Key, version: Version) {
        let change = self.table.lock().absorb(Sighting { key: key.clone(), version, record: None });
        self.announce(change);
    }

    /// An object that does not decode is reported and counts as absent, so that it cannot stop the others.
    fn decode(&self, json: &[u8]) -> Option<(Sighting<R>, bool)> {
        #[derive(Deserialize)]
        struct Any {
            metadata: Meta,
        }
        (self.reduce)(json).map_or_else(
            |error| {
                let meta = serde_json::from_slice::<Any>(json).ok().map(|any| any.metadata);
                let object = meta.as_ref().map(|meta| meta.key().to_string());
                tracing::warn!(kind = self.kind.name, object, err = %error, "Skipping an object that does not decode");
                meta.map(|meta| (Sighting { key: meta.key(), version: meta.resource_version, record: None }, false))
            },
            Some,
        )
    }

    fn announce(&self, changes: impl IntoIterator<Item = Change<R>>) {
        let listener = self.listener.lock().clone();
        if let Some(listener) = listener {
            changes.into_iter().for_each(|change| listener(&change));
        }
    }
}
