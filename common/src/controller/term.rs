//! A term: the time in which one process leads and its driver's capabilities stay the same.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;
use outrigger_proto::Rpc;
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinSet};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    cluster::{
        Key,
        api::Api,
        election::Authority,
        events::Recorder,
        queue::{Outcome, Queue},
        store::{Change, Store},
    },
    driver::{CallError, Code, Connection, Origin},
    migration::Plugin,
    storage::VolumeSpec,
};

/// Everything started through a term ends with it, so a new term begins as a new process would.
#[derive(Clone)]
pub struct Term {
    pub api: Api,
    pub driver: Driver,
    pub events: Recorder,
    /// Stops the queues from starting more work.
    pub(super) closing: CancellationToken,
    /// Stops everything, at once.
    pub(super) over: CancellationToken,
    pub(super) workers: TaskTracker,
    pub(super) last_words: Arc<Mutex<Vec<BoxFuture<'static, ()>>>>,
}

impl Term {
    pub fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) {
        tokio::spawn(self.over.clone().run_until_cancelled_owned(task));
    }

    /// Runs `task` when the term ends in good order, after the last pass. It gets only a moment.
    pub fn after_draining(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.last_words.lock().push(Box::pin(task));
    }

    /// For a pass that waits on a store before it acts, which must not hold up a shutdown while the API server is away.
    pub async fn unless_closing<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        self.closing.run_until_cancelled(wait).await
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

    /// Keeps `store` current, and tells `owner` of each change through `listener`.
    pub fn watch<R, T>(&self, store: &Arc<Store<R>>, owner: &Arc<T>, listener: fn(&T, &Change<R>))
    where
        R: Clone + PartialEq + Send + 'static,
        T: Send + Sync + 'static,
    {
        let (store, owner, api) = (store.clone(), owner.clone(), self.api.clone());
        self.spawn(async move { store.follow(&api, move |change| listener(&owner, change)).await });
    }

    /// Works on `queue` while the driver is there. Passes that are running at a shutdown may finish.
    pub fn work<T, F>(&self, queue: &Arc<Queue>, owner: &Arc<T>, pass: fn(Arc<T>, Key) -> F)
    where
        T: Send + Sync + 'static,
        F: Future<Output = Outcome> + Send + 'static,
    {
        let (queue, closing, mut link) = (queue.clone(), self.closing.clone(), self.driver.connection.clone());
        let owner = owner.clone();
        let pass = move |key| pass(owner.clone(), key);
        self.spawn(self.workers.track_future(async move {
            let mut running = JoinSet::new();
            let dispatch = async {
                loop {
                    let connected = link.borrow_and_update().is_some();
                    tokio::select! {
                        biased;
                        changed = link.changed() => if changed.is_err() { return },
                        () = queue.dispatch(&mut running, &pass), if connected => {}
                    }
                    // What failed for want of the driver need not sit out its back-off.
                    queue.wake_all();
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
}

/// The driver as workers see it: whichever connection is current, for as long as this process leads.
#[derive(Clone)]
pub struct Driver {
    pub name: Arc<str>,
    /// The in-tree plugin that this driver replaces.
    pub replaces: Option<&'static dyn Plugin>,
    pub(super) connection: watch::Receiver<Option<Connection>>,
    pub(super) authority: Option<Authority>,
}

impl Driver {
    /// Whether the volume's source is this driver's, in CSI form or in-tree.
    pub fn serves(&self, spec: &VolumeSpec) -> bool {
        spec.is_served_by(&self.name) || self.replaces.is_some_and(|plugin| plugin.owns(spec))
    }

    pub async fn call<R: Rpc>(&self, origin: Origin, request: R) -> Result<R::Reply, CallError> {
        if self.authority.as_ref().is_some_and(|authority| !authority.is_valid()) {
            // The term is about to be ended; an error would only lead to further writes.
            return std::future::pending().await;
        }
        let connection = self.connection.borrow().clone();
        let absent = || CallError::unanswered(Code::UNAVAILABLE, "the CSI driver is not connected");
        connection.ok_or_else(absent)?.call_for(origin, request).await
    }
}
