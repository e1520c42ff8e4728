//! What the stores of one informer share: where the objects come from, who gets them, and what is asked for.
//!
//! A store gets nothing until a list begins after it has joined. From then on it gets every list and event, so all the
//! stores that are fed have missed nothing, and one proof holds for them all.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce, watch};

use super::{
    progress::{Demand, Progress, Status},
    subscriber::Subscriber,
};
use crate::cluster::{
    Accept, ResourceVersion,
    api::{ApiError, Consistency, Event, Selector, ServedVersion, Share},
};

#[derive(Default)]
struct Subscribers {
    fed: Vec<Arc<dyn Subscriber>>,
    /// They wait for the next list.
    joining: Vec<Arc<dyn Subscriber>>,
}

pub struct Feed {
    pub version: ServedVersion,
    pub accept: Accept,
    pub selector: Selector,
    /// Only the first list may come from a cache: a later one could take the stores back in time.
    pub next_list: Mutex<Consistency>,
    /// The share of the API client that the lists have.
    pub lists: SetOnce<Arc<Share>>,
    pub demand: watch::Sender<Demand>,
    /// Notified after each watch event, which may have moved the tables' position.
    pub advanced: Notify,
    /// Held by the store whose task sends the requests for all.
    pub turn: tokio::sync::Mutex<()>,
    subscribers: Mutex<Subscribers>,
}

/// A store is fed until this is dropped.
pub struct Subscription {
    pub feed: Arc<Feed>,
    subscriber: Arc<dyn Subscriber>,
}

impl Feed {
    pub fn new(version: ServedVersion, accept: Accept, selector: Selector, first_list: Consistency) -> Self {
        Self {
            version,
            accept,
            selector,
            next_list: Mutex::new(first_list),
            lists: SetOnce::new(),
            demand: watch::Sender::default(),
            advanced: Notify::new(),
            turn: tokio::sync::Mutex::default(),
            subscribers: Mutex::default(),
        }
    }

    pub fn join(self: &Arc<Self>, subscriber: Arc<dyn Subscriber>) -> Subscription {
        self.subscribers.lock().joining.push(subscriber.clone());
        self.demand.send_modify(|demand| demand.needs_list = true);
        Subscription { feed: self.clone(), subscriber }
    }

    /// Feeds the stores that have joined too, and gives the last ticket that the list will answer.
    pub fn begin_list(&self) -> u64 {
        let Demand { tickets, answered, .. } = *self.demand.borrow();
        self.demand.send_replace(Demand { tickets, answered, ..Demand::default() });
        let Subscribers { fed, joining } = &mut *self.subscribers.lock();
        fed.append(joining);
        fed.iter().for_each(|subscriber| subscriber.begin_list());
        tickets
    }

    /// It is a copy, because a listener may start or stop another store.
    pub fn fed(&self) -> Vec<Arc<dyn Subscriber>> {
        self.subscribers.lock().fed.clone()
    }

    /// The version up to which no store lacks a change.
    pub fn complete(&self) -> ResourceVersion {
        self.fed().iter().map(|subscriber| subscriber.complete()).min().unwrap_or_default()
    }

    pub fn apply_event(&self, event: &Event) -> Result<(), ApiError> {
        for subscriber in self.fed() {
            subscriber.apply_event(event)?;
        }
        self.advanced.notify_waiters();
        Ok(())
    }

    /// Notes that a list has succeeded, and lets the calls of `sync` up to number `ticket` return.
    pub fn report_success(&self, ticket: u64) {
        self.demand.send_modify(|demand| demand.answered = demand.answered.max(ticket));
        for subscriber in self.fed() {
            subscriber.report(&|progress| {
                let synced_ticket = progress.synced_ticket.max(ticket);
                *progress = Progress { status: Status::Ready, synced_ticket, failure: None };
            });
        }
    }

    /// Notes that a list has failed. Every call of `sync` fails until one succeeds.
    pub fn report_failure(&self, error: &ApiError) {
        let status = Status::after(error);
        if status == Some(Status::NotServed) {
            self.version.forget();
        }
        let Subscribers { fed, joining } = &*self.subscribers.lock();
        for subscriber in fed.iter().chain(joining) {
            subscriber.report(&|progress| {
                progress.status = status.unwrap_or(progress.status);
                progress.failure = Some(error.clone());
            });
        }
    }
}

/// Drops the listener too. It usually holds an `Arc` of the controller that owns the store, which is a reference cycle.
impl Drop for Subscription {
    fn drop(&mut self) {
        let mut subscribers = self.feed.subscribers.lock();
        subscribers.fed.retain(|other| !Arc::ptr_eq(other, &self.subscriber));
        subscribers.joining.retain(|other| !Arc::ptr_eq(other, &self.subscriber));
        drop(subscribers);
        self.subscriber.drop_listener();
    }
}
