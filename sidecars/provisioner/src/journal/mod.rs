//! The journal: each intent is written to a Lease before the driver hears of it, and cleared once a PV records it.

mod book;
mod format;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::{collections::HashSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use metrics::gauge;
use outrigger_common::{
    cluster::{
        Key, Object,
        api::{Api, ApiError, Selection},
        election::LEASE,
        store::{Access, Change, Store, Versioned},
    },
    storage::Volume,
    text,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use self::{
    book::{Book, Write},
    format::{ID_LABEL, Lease},
};
pub use self::{
    book::{Found, News, Recorded, STALE_AFTER},
    format::{Entry, Shard, digest, proof},
};
use crate::intent::Intent;

const UNPROTECTED: &str = "the journal is off, so a crash can leak the volumes that are being created";
/// Lets a burst gather between two commits. The first entry after a pause does not wait.
const COMMIT_SPACING: Duration = Duration::from_millis(200);
/// How long a change that nobody waits for may stay unwritten.
const LAZY_INTERVAL: Duration = Duration::from_secs(1);
/// How long the journal may hold up provisioning.
const PATIENCE: Duration = Duration::from_secs(10);
/// A metric's series never go away, so only this many volumes are ever named in one.
const MAX_NAMED: usize = 256;

pub struct Journal {
    pub leases: Arc<Store<Arc<Shard>>>,
    api: Api,
    id: String,
    is_enabled: bool,
    book: Mutex<Book>,
    urgent: Notify,
    /// Whether writes are failing. It also signals each change of the book.
    failing: watch::Sender<bool>,
    stuck: Mutex<HashSet<String>>,
    /// The volumes that have a series in the gauge.
    named: Mutex<HashSet<String>>,
}

impl Journal {
    pub fn new(api: &Api, namespace: &str, driver: &str, node: Option<&str>, is_enabled: bool) -> Self {
        let id = digest(format!("{driver}/{}", node.unwrap_or_default()).as_bytes());
        let readable =
            text::sanitize(&[driver, "journal"].into_iter().chain(node).collect::<Vec<_>>().join("-")).to_lowercase();
        let stem = format!("{}-{}", text::prefix(readable.trim_start_matches('-'), 200), text::prefix(&id, 8));
        let selection =
            Selection { namespace: namespace.into(), labels: format!("{ID_LABEL}={id}"), ..Selection::default() };
        let leases = Store::new(|lease: Lease| Some(Arc::new(Shard::from(lease))));
        Self {
            leases: leases.selecting(selection).if_forbidden(UNPROTECTED).into(),
            api: api.with_own_budget(None).if_forbidden(UNPROTECTED),
            id,
            is_enabled,
            book: Mutex::new(Book::new(format!("{:016x}", fastrand::u64(..)), Key::new(namespace, &stem))),
            urgent: Notify::new(),
            failing: watch::Sender::new(false),
            stuck: Mutex::default(),
            named: Mutex::default(),
        }
    }

    /// Returns once the stored entries are known, or known to be out of reach.
    pub async fn load(&self) {
        if !self.is_enabled {
            return tracing::warn!("--journal=false: {UNPROTECTED}");
        }
        let is_blind = self.patiently(self.leases.settled()).await != Some(Access::Ready);
        self.book.lock().is_blind = is_blind;
    }

    pub fn find(&self, key: &Key) -> Option<Found> {
        self.book.lock().find(key, Timestamp::now())
    }

    /// Changes the entry soon. `before` is what the pass found.
    pub fn note(&self, entry: Entry, is_trusted: bool, before: Option<&Found>) {
        let may_store = self.leases.access() == Access::Ready;
        self.book.lock().put(entry, is_trusted, before.map(|found| &*found.entry.owner), may_store);
    }

    /// Changes the entry now, unless the journal is failing.
    pub async fn record(&self, entry: Entry, is_trusted: bool, before: Option<&Found>) -> Recorded {
        let key = entry.intent.key();
        self.note(entry, is_trusted, before);
        self.urgent.notify_one();
        let mut changes = self.failing.subscribe();
        let written = changes.wait_for(|failing| *failing || self.book.lock().recorded(&key).is_some());
        if self.patiently(async { drop(written.await) }).await.is_none() {
            self.fail(&"a write took too long");
        }
        self.book.lock().recorded(&key).unwrap_or(Recorded::InMemory)
    }

    pub fn clear(&self, found: &Found) {
        self.book.lock().clear(&found.entry.intent.key(), Some(&found.entry.owner));
        self.set_stuck(&found.entry.intent.name, false);
    }

    /// The entry for whose sake this PV must keep its finalizer. Asking hastens a clearing that is due.
    pub fn holder(&self, volume: &str) -> Option<Key> {
        self.book.lock().holder(volume, Timestamp::now()).inspect(|_| self.urgent.notify_one())
    }

    /// Whether an entry that can still be settled matches.
    pub fn has_any(&self, matches: impl Fn(&Intent) -> bool) -> bool {
        self.book.lock().unsettled().any(|intent| matches(intent) && !self.stuck.lock().contains(&intent.name))
    }

    pub fn set_stuck(&self, volume: &str, is_stuck: bool) {
        let (mut stuck, mut named) = (self.stuck.lock(), self.named.lock());
        let changed = if is_stuck { stuck.insert(volume.into()) } else { stuck.remove(volume) };
        if changed && (named.contains(volume) || (is_stuck && named.len() < MAX_NAMED)) {
            named.insert(volume.into());
            gauge!("csi_sidecar_journal_stuck_volume", "volume" => volume.to_owned()).set(u8::from(is_stuck));
        }
    }

    pub fn observe(&self, Change { key, old, new }: &Change<Arc<Shard>>) -> News {
        let is_known = |problem| old.as_ref().is_some_and(|old| old.problems.contains(problem));
        for problem in new.iter().flat_map(|new| &new.problems).filter(|problem| !is_known(problem)) {
            tracing::warn!(lease = %key, err = problem, "Leaving part of the journal as it is, because it cannot be read");
        }
        let news = self.book.lock().observe(key, new.clone());
        news.went.iter().for_each(|intent| self.set_stuck(&intent.name, false));
        self.failing.send_modify(|_| {});
        news
    }

    /// Leaves no settled entry behind for a successor that may not know the journal.
    pub async fn flush(self: Arc<Self>) {
        self.urgent.notify_one();
        let _ = self.failing.subscribe().wait_for(|failing| *failing || !self.book.lock().has_clearing_due()).await;
    }

    /// Commits all that has gathered, one write at a time.
    pub async fn run(self: Arc<Self>) {
        // Without it, a query could not tell "none" from a misspelt name.
        gauge!("csi_sidecar_journal_stuck_volume", "volume" => "").set(0);
        let mut has_said_full = false;
        loop {
            let is_readable = self.leases.access() == Access::Ready;
            let pause = if is_readable { self.commit().await } else { None };
            {
                let mut book = self.book.lock();
                book.is_blind &= !is_readable;
                if book.is_full && !std::mem::replace(&mut has_said_full, true) {
                    tracing::warn!("The journal is full; further unfinished volumes are remembered in memory only");
                }
                let unsettled = u32::try_from(book.unsettled().count()).unwrap_or(u32::MAX);
                gauge!("csi_sidecar_journal_unsettled_entries").set(unsettled);
                gauge!("csi_sidecar_journal_active")
                    .set(u8::from(is_readable && !book.is_full && !*self.failing.borrow()));
            }
            if let Some(pause) = pause {
                sleep(pause).await;
            }
            let _ = timeout(LAZY_INTERVAL, self.urgent.notified()).await;
        }
    }

    /// Gives how long to pause, if anything was tried.
    async fn commit(&self) -> Option<Duration> {
        let writes = self.book.lock().writes(Timestamp::now());
        // The drafts are made from these versions, and the watch may bring newer ones while we write.
        let bases: Vec<_> = writes.iter().map(|write| self.leases.versioned(write.shard.as_str())).collect();
        self.failing.send_modify(|_| {});
        let mut pause = None;
        for (write, base) in writes.iter().zip(bases) {
            let mut outcome = self.write_or_refresh(write, base.clone()).await;
            // A starting API server may turn down even a good token, so only a repeat counts.
            let is_repeat = outcome.as_ref().is_err_and(is_rejection) && self.api.is_serving(Volume::KIND).await;
            if is_repeat {
                outcome = self.write_or_refresh(write, base).await;
            }
            pause = Some(COMMIT_SPACING);
            match outcome {
                Ok(()) => {}
                Err(error) if error.lacks_permission() => {
                    self.failing.send_replace(true);
                    return Some(PATIENCE);
                }
                Err(error) if is_repeat && is_rejection(&error) => {
                    self.fail(&error);
                    return Some(PATIENCE);
                }
                Err(error) => tracing::debug!(err = %error, "Cannot write the journal; trying again"),
            }
        }
        pause
    }

    async fn write_or_refresh(&self, write: &Write, base: Option<Versioned<Arc<Shard>>>) -> Result<(), ApiError> {
        match self.write(write, base).await {
            Err(error)
                if error.is_conflict() || error.is_not_found() && self.leases.get(write.shard.as_str()).is_some() =>
            {
                self.urgent.notify_one();
                self.leases.refresh(&self.api, &write.shard).await
            }
            outcome => outcome.inspect(|()| self.recover()),
        }
    }

    async fn write(
        &self,
        Write { shard: key, annotations }: &Write,
        base: Option<Versioned<Arc<Shard>>>,
    ) -> Result<(), ApiError> {
        if let (None, Some(base)) = (annotations, &base) {
            match self
                .api
                .if_forbidden("empty journal Leases stay")
                .delete(LEASE, key, &json!({"resourceVersion": base.version}))
                .await
            {
                Err(error) if error.lacks_permission() => {}
                outcome => return outcome.map(|_| self.leases.forget(key, base.version)),
            }
        }
        let mut lease = json!({
            "apiVersion": LEASE.api_version,
            "kind": LEASE.name,
            "metadata": {"name": key.name(), "annotations": annotations, "labels": base.as_ref().map(|base| &base.record.meta.labels)},
            "spec": {"renewTime": format!("{:.6}", Timestamp::now())},
        });
        lease["metadata"]["labels"][ID_LABEL] = Value::from(&*self.id);
        let reply = match base {
            Some(base) => {
                // Without the UID, an update would bring back a Lease that someone has deleted.
                lease["metadata"]["uid"] = json!(base.record.meta.uid);
                lease["metadata"]["resourceVersion"] = json!(base.version);
                self.api.update(LEASE, key, &lease).await?
            }
            None => self.api.create(LEASE, key.namespace(), &lease).await?,
        };
        self.leases.absorb(&reply);
        Ok(())
    }

    /// `None` once the patience is spent. It lasts while the API server is away, because no PV could be written then.
    async fn patiently<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        let patience = async {
            let mut halves = 0;
            while halves < 2 {
                sleep(PATIENCE / 2).await;
                halves = if self.api.is_serving(Volume::KIND).await { halves + 1 } else { 0 };
            }
        };
        tokio::select! {
            biased;
            outcome = wait => Some(outcome),
            () = patience => None,
        }
    }

    fn fail(&self, cause: &dyn std::fmt::Display) {
        if !self.failing.send_replace(true) {
            tracing::warn!(err = %cause, "Cannot write the journal; unfinished volumes are remembered in memory only");
        }
    }

    fn recover(&self) {
        if self.failing.send_replace(false) {
            tracing::info!("The journal can be written again");
        }
    }
}

/// The request itself was turned down, and not for want of a permission.
fn is_rejection(error: &ApiError) -> bool {
    error.code().is_some_and(|code| code.is_client_error()) && !error.lacks_permission()
}
