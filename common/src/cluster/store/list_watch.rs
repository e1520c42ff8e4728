//! Keeps the stores of an informer current: list, then watch, whatever the connection does.

use std::{convert::Infallible, pin::pin, time::Duration};

use futures_util::future::BoxFuture;
use http::StatusCode;
use tokio::time::{Instant, sleep};

use super::{
    feed::{Feed, Subscription},
    probe::{LastList, pause_after},
    progress::Status,
};
use crate::{
    cluster::api::{Api, ApiError, Consistency, Encoded, Watch},
    retry::LastError,
};

/// The range of a watch's timeout. It is random, so that watches do not all end together.
const WATCH_SECONDS: std::ops::Range<u32> = 180..290;
/// A watch that lasted this long counts as a success, however it ended.
const HEALTHY_AFTER: Duration = Duration::from_secs(10);

/// What the informer does next. In every state but `List`, calls of `sync` are answered beside it.
enum State {
    /// After `pause`, replace the records with a list.
    List { pause: Duration },
    /// After `pause`, open a watch from the store's position.
    Open { pause: Duration },
    /// Apply the watch's events until it ends.
    Watch { watch: Watch, opened: Instant, timeout: Duration },
    /// No watch can go on from the store's position, or the kind cannot be watched at all. List it again after `pause`.
    WaitToRelist { pause: Duration },
}

struct ListWatch<'a> {
    feed: &'a Feed,
    api: &'a Api,
    /// Failures since the last healthy watch.
    failures: u32,
    last_error: LastError,
    last_list: LastList,
}

/// Sends the informer's requests, once no other store's future does.
pub fn run(subscription: Subscription, api: &Api) -> BoxFuture<'static, Infallible> {
    let api = api.accepting(subscription.feed.accept);
    Box::pin(async move {
        let feed = &*subscription.feed;
        let _turn = feed.turn.lock().await;
        let _ = feed.lists.set(api.share_of_lists(feed.version.kind()));
        let last_list = LastList::none();
        ListWatch { feed, api: &api, failures: 0, last_error: LastError::default(), last_list }.run().await
    })
}

impl ListWatch<'_> {
    async fn run(mut self) -> Infallible {
        let mut state = State::List { pause: Duration::ZERO };
        loop {
            while matches!(state, State::List { .. }) {
                state = self.step(state).await;
            }
            let mut list_is_needed = pin!(self.feed.answer_syncs(self.api, self.last_list));
            while !matches!(state, State::List { .. }) {
                state = tokio::select! {
                    next = self.step(state) => next,
                    () = &mut list_is_needed => State::List { pause: Duration::ZERO },
                };
            }
        }
    }

    async fn step(&mut self, state: State) -> State {
        match state {
            State::List { pause } => {
                wait(pause).await;
                match self.list().await {
                    Ok(()) => State::Open { pause: Duration::ZERO },
                    Err(error) => {
                        self.feed.report_failure(&error);
                        State::List { pause: self.count_failure(&error) }
                    }
                }
            }
            State::Open { pause } => {
                wait(pause).await;
                let since = self.feed.complete();
                let seconds = fastrand::u32(WATCH_SECONDS);
                let (opened, timeout) = (Instant::now(), Duration::from_secs(seconds.into()));
                match self.api.watch(self.feed.version.kind(), &self.feed.selector, since, seconds).await {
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
                        tracing::info!(kind = self.feed.version.kind().name, err = %error, "The watch broke; opening it again");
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
                State::List { pause: Duration::ZERO }
            }
        }
    }

    async fn list(&mut self) -> Result<(), ApiError> {
        let feed = self.feed;
        let kind = feed.version.choose(self.api).await;
        let consistency = std::mem::replace(&mut *feed.next_list.lock(), Consistency::MostRecent);
        let tickets = feed.begin_list();
        let subscribers = feed.fed();
        let mut unidentified = None;
        let mut each = |object: &Encoded| {
            for subscriber in &subscribers {
                if let Err(error) = subscriber.apply_list_item(object) {
                    unidentified = Some(error);
                }
            }
        };
        let list = self.api.list_all(kind, &feed.selector, consistency, &mut each).await?;
        if let Some(error) = unidentified {
            return Err(error);
        }
        subscribers.iter().for_each(|subscriber| subscriber.end_list(list.version));
        feed.report_success(if consistency == Consistency::MostRecent { tickets } else { 0 });
        self.last_list = LastList::from(&list);
        Ok(())
    }

    async fn apply_events(&self, watch: &mut Watch) -> Result<(), ApiError> {
        while let Some(event) = watch.next().await? {
            self.feed.apply_event(&event)?;
        }
        Ok(())
    }

    fn after_failed_watch(&mut self, error: &ApiError) -> State {
        let pause = self.count_failure(error);
        if Status::after(error).is_some() || needs_list(error) {
            self.feed.demand.send_modify(|demand| demand.was_interrupted = true);
            // Every watch may fail in this way, so these lists are spaced as those for a sync are.
            State::WaitToRelist { pause: pause.max(self.last_list.remaining_pause()) }
        } else {
            self.reopen(pause)
        }
    }

    /// Resumes a broken watch, and asks for a probe: the API server may have restarted on a restored etcd.
    fn reopen(&self, pause: Duration) -> State {
        self.feed.demand.send_modify(|demand| (demand.needs_probe, demand.was_interrupted) = (true, true));
        State::Open { pause }
    }

    /// Logs a new kind of failure, and gives the pause before the next attempt.
    fn count_failure(&mut self, error: &ApiError) -> Duration {
        let kind = self.feed.version.kind().name;
        if error.code() == Some(StatusCode::GONE) || Status::after(error).is_some() && !is_denial(error) {
            tracing::debug!(kind, err = %error, "Listing again");
        } else if self.last_error.is_new(error) {
            tracing::warn!(kind, err = %error, "Cannot watch; trying again");
        }
        self.failures = self.failures.saturating_add(1);
        pause_after(self.failures, Some(error))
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
