//! Keeps the journal's Leases up to date, and never holds up provisioning for long.

use std::{collections::HashSet, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1 as coordination,
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use metrics::gauge;
use outrigger_common::{
    cluster::{
        Key, Lease, Object,
        api::{Api, ApiError, Selector, Subresource},
        store::{Change, Informer, Status, Store, Versioned},
    },
    storage::PersistentVolume,
    text,
};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    format::{Entry, ID_LABEL, Shard},
    own::Standing,
    state::{Diff, EntryView, JournalState, Recorded, Write},
};
use crate::{digest::digest, intent::Intent, records::ClaimName};

/// What follows when the journal cannot be used.
pub const JOURNAL_OFF: &str = "the journal is off, so a crash can leak the volumes that are being created";
/// How long to wait after a write of a Lease has failed or met a conflict.
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// How long a settled entry may stay in its Lease.
const MAX_CLEAR_DELAY: Duration = Duration::from_secs(1);
/// etcd keeps every version of a Lease until it compacts, so fast writes of a large one could fill its quota.
const MAX_BYTES_PER_SECOND: f64 = 1024. * 1024.;
/// How long the journal may hold up provisioning.
const MAX_WRITE_WAIT: Duration = Duration::from_secs(10);
/// How often a failing journal that has nothing to write tries a write all the same.
const PROBE_PAUSE: Duration = Duration::from_secs(5);
/// A metric's series never go away, so only this many volumes are ever named in one.
const MAX_STUCK_SERIES: usize = 256;

pub struct Journal {
    pub leases: Arc<Store<Arc<Shard>>>,
    api: Api,
    id: String,
    is_enabled: bool,
    state: Mutex<JournalState>,
    urgent: Notify,
    /// Held while Leases are written, because a flush does not wait for the writer's turn.
    writing: tokio::sync::Mutex<()>,
    /// Whether writes are failing. It also signals each change of the state.
    failing: watch::Sender<bool>,
    stuck: Mutex<HashSet<String>>,
    /// The volumes that have a series in the gauge.
    stuck_series: Mutex<HashSet<String>>,
}

enum WriteOutcome {
    Written,
    /// Someone else has created, changed or deleted the Lease, and it has been read again.
    Conflict,
}

impl Journal {
    pub fn new(api: &Api, namespace: &str, driver: &str, node: Option<&str>, is_enabled: bool) -> Self {
        let id = digest(format!("{driver}/{}", node.unwrap_or_default()).as_bytes());
        let readable =
            text::sanitize(&[driver, "journal"].into_iter().chain(node).collect::<Vec<_>>().join("-")).to_lowercase();
        let stem = format!("{}-{}", text::prefix(readable.trim_start_matches('-'), 200), text::prefix(&id, 8));
        let selector =
            Selector { namespace: namespace.into(), labels: Some(format!("{ID_LABEL}={id}")), ..Selector::default() };
        let leases = Informer::selecting(selector).subscribe(|lease: Lease| Some(Arc::new(Shard::from(lease))));
        Self {
            leases: leases.into(),
            api: api.with_own_rate(None),
            id,
            is_enabled,
            state: Mutex::new(JournalState::new(format!("{:016x}", fastrand::u64(..)), Key::new(namespace, &stem))),
            urgent: Notify::new(),
            writing: tokio::sync::Mutex::default(),
            failing: watch::Sender::new(false),
            stuck: Mutex::default(),
            stuck_series: Mutex::default(),
        }
    }

    /// Returns once the stored entries are known, or known to be out of reach.
    pub async fn load(&self) {
        if !self.is_enabled {
            return tracing::warn!("--journal=false: {JOURNAL_OFF}");
        }
        self.within_wait_limit(self.leases.ready_or_refused()).await;
    }

    pub fn find(&self, key: &Key) -> Option<EntryView> {
        self.state.lock().find(key)
    }

    /// Stores the entry, unless it is stored already or the journal is failing. `before` is what the reconcile found.
    pub async fn record(&self, entry: Entry, is_trusted: bool, before: Option<&EntryView>) -> Recorded {
        let (key, may_store) = (entry.intent.key(), self.leases.status() == Status::Ready);
        self.state.lock().put(entry, is_trusted, before.map(|found| &*found.entry.owner), may_store);
        if let Some(recorded) = self.state.lock().recorded(&key) {
            return recorded;
        }
        self.urgent.notify_one();
        let mut changes = self.failing.subscribe();
        let written = changes.wait_for(|failing| *failing || self.state.lock().recorded(&key).is_some());
        if self.within_wait_limit(async { drop(written.await) }).await.is_none() {
            self.fail(&"a write took too long");
        }
        self.state.lock().recorded(&key).unwrap_or(Recorded::InMemory)
    }

    /// Clears the entry soon. `before` is what the reconcile found.
    pub fn clear(&self, intent: &Intent, before: Option<&EntryView>) {
        self.state.lock().clear(&intent.key(), before.map(|found| &*found.entry.owner));
        self.set_stuck(&intent.name, false);
    }

    /// Notes how the reconcile of an entry that stays has ended.
    pub fn set_standing(&self, key: &Key, standing: Standing) {
        let may_store = self.leases.status() == Status::Ready;
        if self.state.lock().set_standing(key, standing, may_store) {
            self.urgent.notify_one();
        }
    }

    /// See [`JournalState::mark_name_reused`].
    pub fn mark_name_reused(&self, name: ClaimName) {
        self.state.lock().mark_name_reused(name);
    }

    pub fn is_name_reused(&self, key: &Key) -> bool {
        self.state.lock().is_name_reused(key)
    }

    /// See [`JournalState::deletable_namesake`].
    pub fn deletable_namesake(&self, key: &Key) -> Option<String> {
        self.state.lock().deletable_namesake(key)
    }

    /// The volume of an entry that matches, and that can still be settled.
    pub fn find_volume(&self, matches: impl Fn(&Intent) -> bool) -> Option<String> {
        let (state, stuck) = (self.state.lock(), self.stuck.lock());
        state.unsettled().find(|intent| matches(intent) && !stuck.contains(&intent.name)).map(|it| it.name.clone())
    }

    /// Notes whether the volume's entry cannot be settled, for want of its Secret or of an answer.
    pub fn set_stuck(&self, volume: &str, is_stuck: bool) {
        let (mut stuck, mut series) = (self.stuck.lock(), self.stuck_series.lock());
        let changed = if is_stuck { stuck.insert(volume.into()) } else { stuck.remove(volume) };
        if changed && (series.contains(volume) || (is_stuck && series.len() < MAX_STUCK_SERIES)) {
            series.insert(volume.into());
            gauge!("csi_sidecar_journal_stuck_volume", "volume" => volume.to_owned()).set(u8::from(is_stuck));
        }
    }

    pub fn observe(&self, Change { key, old, new }: &Change<Arc<Shard>>) -> Diff {
        let is_known = |problem| old.as_ref().is_some_and(|old| old.problems.contains(problem));
        for problem in new.iter().flat_map(|new| &new.problems).filter(|problem| !is_known(problem)) {
            tracing::warn!(lease = %key, err = problem, "Leaving part of the journal as it is, because it cannot be read");
        }
        let diff = self.state.lock().observe(key, new.clone());
        diff.removed.iter().for_each(|intent| self.set_stuck(&intent.name, false));
        self.wake_waiters();
        diff
    }

    /// Ends the term's work, and gives the entries that no successor will find.
    pub fn abandon(&self) -> Vec<(Arc<Intent>, Standing)> {
        let mut state = self.state.lock();
        state.close();
        state.take_unstored()
    }

    /// Removes the settled and the refused entries from the Leases, because a successor would count them as open.
    ///
    /// It is safe once the election is lost, since it changes only entries that no other process has taken over.
    pub async fn flush(&self) {
        self.state.lock().close();
        let clear = async {
            let mut next_allowed = Instant::now();
            while self.leases.status() == Status::Ready && self.state.lock().has_clearing_due() {
                sleep_until(next_allowed).await;
                next_allowed = self.commit().await;
            }
        };
        self.within_wait_limit(Box::pin(clear)).await;
    }

    /// Writes one Lease at a time. The entries that arrive during a write share the next one.
    pub async fn run(self: Arc<Self>) {
        // One series always exists, so that a query can tell "no stuck volume" from a misspelt metric.
        gauge!("csi_sidecar_journal_stuck_volume", "volume" => "").set(0);
        let mut has_said_full = false;
        loop {
            let is_readable = self.leases.status() == Status::Ready;
            let next_allowed = if is_readable { self.commit().await } else { Instant::now() };
            let is_full = is_readable && self.state.lock().is_full();
            if is_full && !has_said_full {
                tracing::warn!("The journal is full; further unfinished volumes are remembered in memory only");
                has_said_full = true;
            }
            let unsettled = self.state.lock().unsettled().count();
            gauge!("csi_sidecar_journal_unsettled_entries").set(u32::try_from(unsettled).unwrap_or(u32::MAX));
            gauge!("csi_sidecar_journal_active").set(u8::from(is_readable && !is_full && !*self.failing.borrow()));
            if next_allowed > Instant::now() {
                sleep_until(next_allowed).await;
            }
            let _ = timeout(MAX_CLEAR_DELAY, self.urgent.notified()).await;
        }
    }

    /// Writes each Lease that has changed, and gives the earliest time for the next writes.
    async fn commit(&self) -> Instant {
        let _writing = self.writing.lock().await;
        let mut writes = self.state.lock().writes();
        let probe = self.state.lock().probe();
        let is_probing = writes.is_empty() && (*self.failing.borrow() || probe.annotations.is_none());
        if is_probing {
            writes.push(probe);
        }
        // The drafts are made from these versions, and the watch may bring newer ones while we write.
        let bases: Vec<_> = writes.iter().map(|write| self.leases.versioned(write.shard.as_str())).collect();
        self.wake_waiters();
        let bytes: f64 = writes.iter().map(Write::bytes).sum();
        let mut next_allowed = Instant::now() + pause_for(bytes);
        for (write, base) in writes.iter().zip(bases) {
            let mut outcome = self.write_or_refresh(write, base.clone()).await;
            // A starting API server may turn down even a good token, so only a repeat counts.
            let is_repeat =
                outcome.as_ref().is_err_and(is_rejection) && self.api.is_serving(PersistentVolume::KIND).await;
            if is_repeat {
                outcome = self.write_or_refresh(write, base).await;
            }
            // After the term's end no listener passes the reply on.
            self.state.lock().observe(&write.shard, self.leases.get(write.shard.as_str()));
            match outcome {
                Ok(WriteOutcome::Written) => continue,
                Ok(WriteOutcome::Conflict) => {}
                Err(error) if error.lacks_permission() => {
                    self.failing.send_replace(true);
                    return Instant::now() + MAX_WRITE_WAIT;
                }
                Err(error) if is_repeat && is_rejection(&error) => {
                    self.fail(&error);
                    return Instant::now() + MAX_WRITE_WAIT;
                }
                Err(error) => tracing::debug!(err = %error, "Cannot write the journal; trying again"),
            }
            next_allowed = next_allowed.max(Instant::now() + if is_probing { PROBE_PAUSE } else { RETRY_PAUSE });
        }
        next_allowed
    }

    async fn write_or_refresh(
        &self,
        write: &Write,
        base: Option<Versioned<Arc<Shard>>>,
    ) -> Result<WriteOutcome, ApiError> {
        match self.write(write, base).await {
            Err(error)
                if error.is_conflict() || error.is_not_found() && self.leases.get(write.shard.as_str()).is_some() =>
            {
                self.urgent.notify_one();
                self.leases.refresh(&self.api, &write.shard).await?;
                Ok(WriteOutcome::Conflict)
            }
            Err(error) => Err(error),
            Ok(()) => {
                self.recover();
                Ok(WriteOutcome::Written)
            }
        }
    }

    async fn write(
        &self,
        Write { shard: key, annotations }: &Write,
        base: Option<Versioned<Arc<Shard>>>,
    ) -> Result<(), ApiError> {
        if let (None, Some(base)) = (annotations, &base) {
            match self.leases.delete(&self.api, key, &base.record.meta.uid, Some(base.version)).await {
                Err(error) if error.lacks_permission() => {}
                outcome => return outcome,
            }
        }
        let mut labels = base.as_ref().map(|base| base.record.meta.labels.clone()).unwrap_or_default();
        labels.insert(ID_LABEL.into(), self.id.clone());
        let metadata = ObjectMeta {
            name: Some(key.name().into()),
            labels: Some(labels),
            annotations: annotations.clone(),
            // Without the UID, an update would bring back a Lease that someone has deleted.
            uid: base.as_ref().map(|base| base.record.meta.uid.clone()),
            resource_version: base.as_ref().map(|base| base.version.to_string()),
            ..ObjectMeta::default()
        };
        let spec = coordination::LeaseSpec { renew_time: Some(MicroTime(Timestamp::now())), ..Default::default() };
        let lease = coordination::Lease { metadata, spec: Some(spec) };
        if base.is_none() {
            return self.leases.create(&self.api, key.namespace(), &lease).await.map(drop);
        }
        let update = async { self.api.update(Lease::KIND, key, Subresource::None, &lease).await.map(Some) };
        self.leases.send(key, update).await.map(drop)
    }

    /// `None` after [`MAX_WRITE_WAIT`]. An outage of the API server does not count, because no PV could be written then.
    async fn within_wait_limit<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        let limit = async {
            let mut halves = 0;
            while halves < 2 {
                sleep(MAX_WRITE_WAIT / 2).await;
                halves = if self.api.is_serving(PersistentVolume::KIND).await { halves + 1 } else { 0 };
            }
        };
        tokio::select! {
            biased;
            outcome = wait => Some(outcome),
            () = limit => None,
        }
    }

    /// Has those who wait for a write look at the state again.
    fn wake_waiters(&self) {
        self.failing.send_modify(|_| {});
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

/// The pause that keeps writes to their rate. It is capped, so that no claim gives up on the journal because of it.
fn pause_for(bytes: f64) -> Duration {
    Duration::from_secs_f64(bytes / MAX_BYTES_PER_SECOND).min(MAX_WRITE_WAIT / 4)
}

/// Whether the API server turned the request itself down, and not for want of a permission.
fn is_rejection(error: &ApiError) -> bool {
    error.code().is_some_and(|code| code.is_client_error()) && !error.lacks_permission()
}

#[cfg(test)]
mod tests {
    use outrigger_common::cluster::api::mock;
    use serde_json::json;

    use super::*;
    use crate::journal::testing::entry;

    /// Records ten entries in turn, each with a parameter of `bytes`. Gives the time on the paused clock.
    async fn time_to_record(bytes: usize) -> Duration {
        let (api, mut server) = mock::pair();
        let journal = Arc::new(Journal::new(&api, "ns", "driver", None, true));
        let observer = journal.clone();
        let serve = async {
            server.expect("GET").await.reply(&json!({"metadata": {"resourceVersion": "1"}, "items": []}));
            let mut watches = Vec::new();
            for version in 2.. {
                let exchange = server.expect("/leases").await;
                if exchange.line.contains("watch=true") {
                    watches.push(exchange.stream());
                    continue;
                }
                let mut lease = exchange.body.clone();
                lease["metadata"]["namespace"] = json!("ns");
                lease["metadata"]["resourceVersion"] = json!(version.to_string());
                exchange.reply(&lease);
            }
        };
        let record = async {
            journal.load().await;
            let started = Instant::now();
            for number in 0..10 {
                let mut entry = entry("ns", number);
                Arc::make_mut(&mut entry.intent).parameters.insert("padding".into(), "x".repeat(bytes));
                assert_eq!(journal.record(entry, true, None).await, Recorded::Durably);
            }
            started.elapsed()
        };
        tokio::select! {
            time = record => time,
            _ = journal.leases.run_informer(&api, move |change| drop(observer.observe(change))) => unreachable!(),
            () = journal.clone().run() => unreachable!(),
            () = serve => unreachable!(),
        }
    }

    #[test]
    fn rewriting_a_full_journal_leaves_a_claim_time_to_wait_for_its_entry() {
        assert!(pause_for(64. * 256. * 1024.) < MAX_WRITE_WAIT / 2);
    }

    #[tokio::test(start_paused = true)]
    async fn only_large_leases_are_written_slowly() {
        assert!(Box::pin(time_to_record(0)).await < Duration::from_millis(50));
        // The tenth write waits for nine Leases, of which each holds at least one entry.
        assert!(Box::pin(time_to_record(20 << 10)).await.as_secs_f64() >= 9. * 20. * 1024. / MAX_BYTES_PER_SECOND);
    }
}
