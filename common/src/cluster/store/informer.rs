//! Keeps a store current: list, then watch, whatever the connection does.

use std::{convert::Infallible, pin::pin, sync::Arc, time::Duration};

use http::StatusCode;
use tokio::time::{Instant, sleep};

use super::{
    cache::Store,
    progress::{Demand, Status},
    sync::{LastList, pause_after},
    table::{Change, Record},
};
use crate::{
    cluster::api::{Api, ApiError, Consistency, Encoded, Watch},
    retry::LastError,
};

/// The range of a watch's timeout. It is random, so that watches do not all end together.
const WATCH_SECONDS: std::ops::Range<u32> = 180..290;
/// A watch that lasted this long counts as a success, however it ended.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);

/// What the informer does next. In every state but `List`, calls of [`Store::sync`] are answered beside it.
enum State {
    /// After `pause`, replace the records with a list.
    List { pause: Duration, consistency: Consistency },
    /// After `pause`, open a watch from the store's position.
    Open { pause: Duration },
    /// Apply the watch's events until it ends.
    Watch { watch: Watch, opened: Instant, timeout: Duration },
    /// No watch can go on from the store's position, or the kind cannot be watched at all. List it again after `pause`.
    WaitToRelist { pause: Duration },
}

impl State {
    /// Only the first list may come from a cache: a later one could take the store back in time.
    fn relist(pause: Duration) -> Self {
        Self::List { pause, consistency: Consistency::MostRecent }
    }
}

struct Informer<'a, R> {
    store: &'a Store<R>,
    api: &'a Api,
    /// Failures since the last healthy watch.
    failures: u32,
    last_error: LastError,
    last_list: LastList,
}

impl<R: Record> Store<R> {
    /// Runs until dropped, telling `listener` of each record that comes, changes or goes.
    pub async fn run_informer(&self, api: &Api, listener: impl Fn(&Change<R>) + Send + Sync + 'static) -> Infallible {
        *self.listener.lock() = Some(Arc::new(listener));
        let api = &api.accepting(self.accept);
        let _ = self.lists.set(api.share_of_lists(self.kind));
        let mut informer =
            Informer { store: self, api, failures: 0, last_error: LastError::default(), last_list: LastList::none() };
        let mut state = State::List { pause: Duration::ZERO, consistency: self.first_list };
        loop {
            while matches!(state, State::List { .. }) {
                state = informer.step(state).await;
            }
            let mut list_is_needed = pin!(self.answer_syncs(api, informer.last_list));
            while !matches!(state, State::List { .. }) {
                state = tokio::select! {
                    next = informer.step(state) => next,
                    () = &mut list_is_needed => State::relist(Duration::ZERO),
                };
            }
        }
    }
}

impl<R: Record> Informer<'_, R> {
    async fn step(&mut self, state: State) -> State {
        match state {
            State::List { pause, consistency } => {
                wait(pause).await;
                match self.list(consistency).await {
                    Ok(()) => State::Open { pause: Duration::ZERO },
                    Err(error) => {
                        self.store.report_failure(&error);
                        State::relist(self.count_failure(&error))
                    }
                }
            }
            State::Open { pause } => {
                wait(pause).await;
                let since = self.store.table.lock().complete();
                let seconds = fastrand::u32(WATCH_SECONDS);
                let (opened, timeout) = (Instant::now(), Duration::from_secs(seconds.into()));
                match self.api.watch(self.store.kind, &self.store.selector, since, seconds).await {
                    Ok(watch) => State::Watch { watch, opened, timeout },
                    Err(error) => self.after_failed_watch(&error),
                }
            }
            State::Watch { mut watch, opened, timeout } => {
                let outcome = self.apply_events(&mut watch).await;
                let was_healthy = opened.elapsed() >= HEALTHY_AFTER;
                if was_healthy {
                    self.failures = 0;
                }
                if outcome.is_ok() && watch.is_inside_event() {
                    return self.after_failed_watch(&ApiError::Unreachable("the watch ended inside an event".into()));
                }
                if was_healthy {
                    self.last_error.clear();
                }
                match outcome {
                    // API servers restart, and load balancers drop connections. It is trouble if the next watch fails.
                    Err(error @ ApiError::Unreachable(_)) if was_healthy => {
                        tracing::info!(kind = self.store.kind.name, err = %error, "The watch broke; opening it again");
                        self.failures = 1;
                        self.reopen(pause_after(self.failures, None))
                    }
                    Ok(()) if opened.elapsed() >= timeout => State::Open { pause: Duration::ZERO },
                    Ok(()) => {
                        self.failures = self.failures.saturating_add(1);
                        self.reopen(pause_after(self.failures, None))
                    }
                    Err(error) => self.after_failed_watch(&error),
                }
            }
            State::WaitToRelist { pause } => {
                wait(pause).await;
                State::relist(Duration::ZERO)
            }
        }
    }

    async fn list(&mut self, consistency: Consistency) -> Result<(), ApiError> {
        let store = self.store;
        let tickets = store.demand.borrow().tickets;
        store.demand.send_replace(Demand { tickets, ..Demand::default() });
        store.table.lock().begin_list();
        let mut unidentified = None;
        let mut each = |object: &Encoded| match store.observe(object) {
            Ok(observation) => store.change(|table| table.apply_list_item(observation)),
            Err(error) => unidentified = Some(error),
        };
        let list = self.api.list_all(store.kind, &store.selector, consistency, &mut each).await?;
        if let Some(error) = unidentified {
            return Err(error);
        }
        store.change(|table| table.end_list(list.version));
        store.report_success(if consistency == Consistency::MostRecent { tickets } else { 0 });
        self.last_list = LastList::from(&list);
        Ok(())
    }

    async fn apply_events(&self, watch: &mut Watch) -> Result<(), ApiError> {
        while let Some(event) = watch.next().await? {
            self.store.apply_event(&event)?;
        }
        Ok(())
    }

    fn after_failed_watch(&mut self, error: &ApiError) -> State {
        let pause = self.count_failure(error);
        if Status::after(error).is_some() || needs_list(error) {
            self.store.demand.send_modify(|demand| demand.was_interrupted = true);
            // Every watch may fail in this way, so these lists are spaced as those for a sync are.
            State::WaitToRelist { pause: pause.max(self.last_list.remaining_pause()) }
        } else {
            self.reopen(pause)
        }
    }

    /// Resumes a broken watch, and asks for a probe: the API server may have restarted on a restored etcd.
    fn reopen(&self, pause: Duration) -> State {
        self.store.demand.send_modify(|demand| (demand.needs_probe, demand.was_interrupted) = (true, true));
        State::Open { pause }
    }

    /// Logs a new kind of failure, and gives the pause before the next attempt.
    fn count_failure(&mut self, error: &ApiError) -> Duration {
        let kind = self.store.kind.name;
        if error.code() == Some(StatusCode::GONE) || Status::after(error).is_some() && !is_denial(error) {
            tracing::debug!(kind, err = %error, "Listing again");
        } else if self.last_error.is_new(error) {
            tracing::warn!(kind, err = %error, "Cannot watch; trying again");
        }
        self.failures = self.failures.saturating_add(1);
        pause_after(self.failures, Some(error))
    }
}

/// Drops the listener. It usually holds an `Arc` of the controller that owns the store, which is a reference cycle.
impl<R> Drop for Informer<'_, R> {
    fn drop(&mut self) {
        self.store.listener.lock().take();
    }
}

async fn wait(pause: Duration) {
    if !pause.is_zero() {
        sleep(pause).await;
    }
}

/// Whether something other than RBAC refused. The owner of the permissions reports a missing one.
fn is_denial(error: &ApiError) -> bool {
    error.is_forbidden() && !error.lacks_permission()
}

/// Whether another watch from the same version cannot help: it has expired, or the API server has never reached it.
fn needs_list(error: &ApiError) -> bool {
    matches!(error, ApiError::Undecodable(_))
        || matches!(
            error.code(),
            Some(StatusCode::GONE | StatusCode::GATEWAY_TIMEOUT | StatusCode::INTERNAL_SERVER_ERROR)
        )
}
