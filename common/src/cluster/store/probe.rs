//! Proves the stores of an informer current.
//!
//! A consistent list shows every write that finished before it began, and gives that state's version. A watch delivers
//! one kind's changes in order. So a store that has applied that version lacks none of those writes. The timers here
//! choose how the version is reached, and never whether it was.
//!
//! A *probe* is the first page of such a list, which is enough to learn the version.

use std::time::Duration;

use kube::core::params::ListParams;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{feed::Feed, progress::Status};
use crate::{
    cluster::{
        ResourceVersion,
        api::{Api, ApiError, Encoded, Page},
    },
    retry::Backoff,
};

/// A kind with no more objects than this is read whole by each probe.
const SMALL_KIND_OBJECTS: u32 = 500;
/// How long the open watch has to reach a version before a second watch is opened.
const OPEN_WATCH_WAIT: Duration = Duration::from_millis(100);
/// The API server sends a bookmark two seconds before a watch's timeout, so this is the shortest that gets one.
const CATCH_UP_SECONDS: u32 = 3;
/// After a list, the next one waits for this many times its duration, which bounds the API server's load.
const SPACING: u32 = 4;
/// A list may have been slow only because its connection stalled, and that must not hold up every sync for long.
const MAX_SPACING: Duration = Duration::from_mins(1);
const BACKOFF: Backoff = Backoff { start: Duration::from_millis(100), max: Duration::from_secs(5) };
/// For a missing permission or API, which is often installed moments after the sidecar but may never be.
const REFUSAL_BACKOFF: Backoff = Backoff { max: Duration::from_secs(10), ..BACKOFF };

/// What the latest list or probe showed: whether the kind fits in a probe, and when the next may be sent.
#[derive(Clone, Copy)]
pub(super) struct LastList {
    is_small: bool,
    next_allowed: Instant,
}

impl LastList {
    pub fn none() -> Self {
        Self { is_small: true, next_allowed: Instant::now() }
    }

    /// How long the next list must still wait.
    pub fn remaining_pause(self) -> Duration {
        self.next_allowed.saturating_duration_since(Instant::now())
    }
}

impl From<&Page> for LastList {
    fn from(page: &Page) -> Self {
        let is_small = page.total.is_some_and(|total| total <= SMALL_KIND_OBJECTS as usize);
        Self { is_small, next_allowed: Instant::now() + (page.duration * SPACING).min(MAX_SPACING) }
    }
}

/// What a probe found.
enum Probe {
    /// The store lacks no write that finished before the probe.
    Current,
    /// The store will be current once it has applied this version.
    Behind(ResourceVersion),
    /// The API server's version is lower than one that we have seen, so etcd has been restored.
    Restored,
}

impl Feed {
    /// Answers calls of `sync` while the watch runs. Returns when only a full list can do so, and one is allowed.
    pub(super) async fn answer_syncs(&self, api: &Api, last_list: LastList) {
        let mut last_probe = LastList { next_allowed: Instant::now(), ..last_list };
        let mut failures = 0;
        loop {
            let synced = self.demand.borrow().answered;
            let mut demands = self.demand.subscribe();
            let _ = demands.wait_for(|it| it.tickets > synced || it.needs_probe || it.needs_list || failures > 0).await;
            if last_probe.next_allowed > Instant::now() {
                sleep_until(last_probe.next_allowed).await;
            }
            self.demand.send_modify(|demand| demand.needs_probe = false);
            let demand = *self.demand.borrow();
            if demand.needs_list {
                break;
            }
            let is_current = match self.probe(api, &mut last_probe).await {
                Ok(Probe::Restored) => {
                    tracing::warn!(
                        kind = self.version.kind().name,
                        "The resourceVersion has gone down, so etcd was restored; listing again"
                    );
                    break;
                }
                // No sync is waiting, so the probe only had to rule out a lower version.
                Ok(Probe::Behind(_)) if demand.tickets == synced => true,
                Ok(Probe::Current) => true,
                Ok(Probe::Behind(version)) => {
                    // The watch may break while we wait, so this is checked again afterwards.
                    !self.was_interrupted() && self.catch_up_to(api, version).await && !self.was_interrupted()
                }
                Err(error) => {
                    self.report_failure(&error);
                    failures += 1;
                    sleep(pause_after(failures, Some(&error))).await;
                    continue;
                }
            };
            if !is_current || self.demand.borrow().needs_list {
                break;
            }
            failures = 0;
            self.report_success(demand.tickets);
        }
        sleep_until(last_list.next_allowed).await;
    }

    fn was_interrupted(&self) -> bool {
        self.demand.borrow().was_interrupted
    }

    /// Reads the first page of a consistent list, and applies it if it is the whole kind.
    async fn probe(&self, api: &Api, last_probe: &mut LastList) -> Result<Probe, ApiError> {
        let subscribers = self.fed();
        let newest_seen = subscribers.iter().map(|subscriber| subscriber.newest_seen()).max().unwrap_or_default();
        let params = ListParams::default().limit(if last_probe.is_small { SMALL_KIND_OBJECTS } else { 1 });
        let mut replacements: Vec<_> = subscribers.iter().map(|subscriber| subscriber.begin_replacement()).collect();
        let mut each = |object: &Encoded| replacements.iter_mut().for_each(|replacement| replacement.add(object));
        let page = api.list_page(self.version.kind(), &self.selector, params, &mut each).await?;
        *last_probe = LastList::from(&page);
        if page.version < newest_seen {
            return Ok(Probe::Restored);
        }
        if !page.continue_token.is_empty() || subscribers.iter().any(|subscriber| page.version < subscriber.position())
        {
            return Ok(Probe::Behind(page.version));
        }
        for replacement in replacements {
            replacement.apply(page.version)?;
        }
        Ok(Probe::Current)
    }

    /// Tells whether a watch brings the store up to `version`: the open one, or else a short one that ends in a bookmark.
    async fn catch_up_to(&self, api: &Api, version: ResourceVersion) -> bool {
        if timeout(OPEN_WATCH_WAIT, self.until_applied(version)).await.is_ok() {
            return true;
        }
        let catch_up = async {
            let since = self.complete();
            // Only the API server that answered the probe is sure to have brought its cache up to that version.
            let api = api.watching_where_it_lists();
            let mut watch = api.watch(self.version.kind(), &self.selector, since, CATCH_UP_SECONDS).await?;
            while let Some(event) = watch.next().await? {
                self.apply_event(&event)?;
            }
            Ok::<_, ApiError>(())
        };
        tokio::select! {
            () = self.until_applied(version) => {}
            _ = timeout(Duration::from_secs(CATCH_UP_SECONDS.into()) * 2, catch_up) => {}
        }
        self.complete() >= version
    }

    async fn until_applied(&self, version: ResourceVersion) {
        loop {
            let advanced = self.advanced.notified();
            if self.complete() >= version {
                return;
            }
            advanced.await;
        }
    }
}

/// The pause after so many failed lists or watches. It is partly random, so that sidecars do not retry together.
pub(super) fn pause_after(failures: u32, error: Option<&ApiError>) -> Duration {
    let backoff = if error.and_then(Status::after).is_some() { REFUSAL_BACKOFF } else { BACKOFF };
    backoff.after(failures).mul_f64(1. - fastrand::f64() / 2.)
}
