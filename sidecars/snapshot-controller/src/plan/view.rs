//! How a decision reads the cluster. A read that the attempt has not made yet breaks off with the step that makes it.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    time::Duration,
};

use jiff::Timestamp;
use outrigger_common::cluster::{Key, queue::Outcome};

use super::{
    attempt::Attempt,
    settings::Settings,
    step::{Access, Event, Moment, Step},
};
use crate::{
    records::{Cache, Record},
    resource::{Resource, Target},
};

/// Either the step that must come first, or the value with which the decision goes on.
pub type Flow<T = ()> = ControlFlow<Step, T>;

/// Every wait ends by a watch event. This only bounds the harm of one that a relist has hidden.
const LONGEST_WAIT: Duration = Duration::from_mins(15);

pub const IDLE: Step = Step::End(Outcome::Idle, None);

/// Without an Event that names an obstacle, the object only waits for the sidecar.
pub fn wait(event: Option<Event>) -> Step {
    Step::End(if event.is_some() { Outcome::Wait(LONGEST_WAIT) } else { Outcome::InProgress(LONGEST_WAIT) }, event)
}

pub struct View<'a> {
    pub settings: &'a Settings,
    pub cache: &'a dyn Cache,
    pub attempt: &'a Attempt,
    pub now: Timestamp,
}

impl View<'_> {
    /// The object as it is last known, which may be stale.
    pub fn known(&self, target: &Target) -> Option<Record> {
        self.attempt.latest(self.cache, target)
    }

    /// The object as the API server has shown it in this reconcile.
    pub fn fresh(&self, target: &Target) -> Flow<Option<Record>> {
        self.attempt.answers.get(target).cloned().map_or_else(|| Break(Step::Get(target.clone())), Continue)
    }

    /// The object as it is last known. Only the API server can say that it does not exist.
    pub fn known_or_fresh(&self, target: &Target) -> Flow<Option<Record>> {
        self.known(target).map_or_else(|| self.fresh(target), |record| Continue(Some(record)))
    }

    /// The records that are filed under `index_key`, as they are last known.
    pub fn filed(&self, resource: Resource, index_key: &Key) -> std::vec::IntoIter<Record> {
        let keys = self.cache.lookup(resource, index_key);
        let records: Vec<_> = keys.into_iter().filter_map(|key| self.known(&Target { resource, key })).collect();
        records.into_iter()
    }

    /// Goes on once the cache of this kind has been proved current.
    pub fn sync(&self, resource: Resource) -> Flow {
        self.sync_after(resource, Moment::Requested)
    }

    pub fn sync_after(&self, resource: Resource, moment: Moment) -> Flow {
        if self.attempt.synced.contains(&(resource, moment)) {
            Continue(())
        } else {
            Break(Step::Sync(resource, moment))
        }
    }

    pub fn lock(&self, claim: &Key, access: Access) -> Flow {
        if self.attempt.locked.contains(claim) { Continue(()) } else { Break(Step::Lock(claim.clone(), access)) }
    }

    /// Ends a reconcile that finds `operation` complete. It counts in the metrics only if it had a part in that.
    pub fn done(&self, operation: &'static str) -> Step {
        if self.attempt.has_written_subject { Step::End(Outcome::Done(operation), None) } else { IDLE }
    }
}
