//! A term: the time in which one process leads and its driver's capabilities stay the same.

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, join_all},
};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{timeout, timeout_at},
};
use tokio_util::{
    sync::{CancellationToken, DropGuard},
    task::TaskTracker,
};

use super::shutdown::{DRAIN_LIMIT, Stopped};
use crate::cluster::{
    Key,
    api::Api,
    awaited_secrets::AwaitedSecrets,
    election::LeaseValidity,
    events::Recorder,
    queue::{Outcome, Queue},
    secrets::{Secret, SecretError, SecretRef},
    store::{Change, Record, Store},
};

/// Everything started through a term ends with it, so a new term begins as a new process would.
#[derive(Clone)]
pub struct Term {
    /// The API client.
    pub api: Api,
    /// Records Events under the controller's name.
    pub events: Recorder,
    /// None without an election.
    pub(super) validity: Option<LeaseValidity>,
    /// Whether the gate is open, so that queues may run.
    is_open: watch::Receiver<bool>,
    /// Stops the queues from starting more work.
    closing: CancellationToken,
    /// Stops everything, at once.
    ended: CancellationToken,
    /// Cancelled when one of the term's tasks panics.
    panicked: CancellationToken,
    workers: TaskTracker,
    awaited_secrets: Arc<AwaitedSecrets>,
    shutdown_hooks: Arc<Mutex<Vec<BoxFuture<'static, ()>>>>,
}

impl Term {
    /// The term lasts until the guard is dropped.
    pub(super) fn begin(
        api: &Api,
        events: &Recorder,
        validity: Option<LeaseValidity>,
        is_open: watch::Receiver<bool>,
    ) -> (Self, DropGuard) {
        let ended = CancellationToken::new();
        let term = Self {
            api: api.clone(),
            events: events.clone(),
            validity,
            is_open,
            closing: CancellationToken::new(),
            ended: ended.clone(),
            panicked: CancellationToken::new(),
            workers: TaskTracker::new(),
            awaited_secrets: Arc::default(),
            shutdown_hooks: Arc::default(),
        };
        term.spawn(term.awaited_secrets.clone().run(api.clone()));
        (term, ended.drop_guard())
    }

    /// Runs `task` until the term ends. A panic in it ends the process, because a leader that has lost an informer or a
    /// queue would keep the Lease and do no work.
    pub fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) {
        let (task, panicked) = (self.ended.clone().run_until_cancelled_owned(task), self.panicked.clone());
        tokio::spawn(AssertUnwindSafe(task).catch_unwind().map(move |outcome| {
            if outcome.is_err() {
                panicked.cancel();
            }
        }));
    }

    /// Waits until a task of [`Self::spawn`] has panicked.
    pub(super) async fn until_panicked(&self) {
        self.panicked.cancelled().await;
    }

    /// Runs `task` once the term has ended, for whatever reason. Another replica may lead by then, and an exit of the
    /// process does not wait for it.
    pub fn after_end(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.ended.clone().cancelled_owned().then(|()| task));
    }

    /// Runs `hook` when the term has drained, or has given up waiting for that. All hooks together get two seconds.
    pub fn on_shutdown(&self, hook: impl Future<Output = ()> + Send + 'static) {
        self.shutdown_hooks.lock().push(Box::pin(hook));
    }

    /// Gives up `wait` when the term begins to close, so that a reconcile which has changed nothing yet does not hold up
    /// a shutdown while the API server is away.
    pub async fn unless_closing<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        self.closing.run_until_cancelled(wait).await
    }

    /// Reads a Secret for the reconcile of `key`. If it is missing, that key's back-off ends soon after it appears.
    pub async fn read_secret(
        &self,
        reference: Option<&SecretRef>,
        queue: &Arc<Queue>,
        key: &Key,
    ) -> Result<Secret, SecretError> {
        Secret::read(&self.api, reference).await.inspect_err(|error| self.awaited_secrets.note(error, queue, key))
    }

    /// Runs `action` after each `period`, or never if that is zero.
    pub fn every(&self, period: Duration, action: impl Fn() + Send + 'static) {
        self.spawn(async move {
            while !period.is_zero() {
                tokio::time::sleep(period).await;
                action();
            }
        });
    }

    /// Runs the informer of `store`, and tells `owner` of each change through `listener`.
    pub fn watch<R: Record, T>(&self, store: &Arc<Store<R>>, owner: &Arc<T>, listener: fn(&T, &Change<R>))
    where
        T: Send + Sync + 'static,
    {
        let owner = owner.clone();
        self.spawn(store.run_informer(&self.api, move |change| listener(&owner, change)));
    }

    /// Ends the back-offs of `queue` whenever `store` can be synced again after failing.
    pub fn retry_on_recovery<R: Record>(&self, store: &Store<R>, queue: &Arc<Queue>) {
        let (mut recoveries, queue) = (store.recoveries(), queue.clone());
        self.spawn(async move {
            while recoveries.changed().await.is_ok() {
                queue.retry_all_now();
            }
        });
    }

    /// Reconciles the keys of `queue` while the gate is open. Reconciles that are running at a shutdown may finish.
    pub fn work<T, F>(&self, queue: &Arc<Queue>, owner: &Arc<T>, reconcile: fn(Arc<T>, Key) -> F)
    where
        T: Send + Sync + 'static,
        F: Future<Output = Outcome> + Send + 'static,
    {
        let (queue, closing, mut is_open) = (queue.clone(), self.closing.clone(), self.is_open.clone());
        let owner = owner.clone();
        let reconcile = move |key| reconcile(owner.clone(), key);
        self.spawn(self.workers.track_future(async move {
            let mut running = JoinSet::new();
            let dispatch = async {
                loop {
                    let may_run = *is_open.borrow_and_update();
                    tokio::select! {
                        biased;
                        changed = is_open.changed() => if changed.is_err() { return },
                        () = queue.dispatch(&mut running, &reconcile), if may_run => {}
                    }
                    // Reconciles that failed because the driver was disconnected need not wait for their back-off.
                    queue.retry_all_now();
                }
            };
            tokio::select! {
                biased;
                () = closing.cancelled() => {}
                () = dispatch => {}
            }
            running.join_all().await;
        }));
    }

    /// Starts no more reconciles, and waits for those that are running.
    pub(super) async fn drain(&self) -> Stopped {
        self.closing.cancel();
        self.workers.close();
        let stopped = Stopped::now(timeout(DRAIN_LIMIT, self.workers.wait()).await.is_ok());
        if !stopped.is_drained {
            tracing::warn!("Work is still running after {DRAIN_LIMIT:?}; stopping it, and leaving any Lease to expire");
        }
        let hooks = std::mem::take(&mut *self.shutdown_hooks.lock());
        let _ = timeout_at(stopped.deadline_of_hooks(), join_all(hooks)).await;
        stopped
    }
}
