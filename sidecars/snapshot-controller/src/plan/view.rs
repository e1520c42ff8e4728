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
    step::{Access, Event, Step, SyncPoint},
};
use crate::{
    family::DELETE_PENDING,
    records::{Cache, Record},
    resource::{Resource, Target},
};

/// `Break` has a step that must come first, and `?` passes it up to the executor. `Continue` has the value, once the
/// attempt has what is needed. A function that "goes on once" something holds gives `Break` until then.
pub type Flow<T = ()> = ControlFlow<Step, T>;

/// A watch event ends every wait. This limit is for an event that was missed between two lists.
const LONGEST_WAIT: Duration = Duration::from_mins(15);

pub const IDLE: Step = Step::End(Outcome::Idle, None);

/// Ends the reconcile until something changes. With an Event the object is blocked; without one it awaits the sidecar.
pub fn wait(event: Option<Event>) -> Step {
    Step::End(if event.is_some() { Outcome::Wait(LONGEST_WAIT) } else { Outcome::InProgress(LONGEST_WAIT) }, event)
}

/// Ends the reconcile of a deletion that `cause` holds up.
pub fn delete_pending(cause: String) -> Step {
    wait(Some(Event::warning(DELETE_PENDING, cause)))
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

    /// The records that have `index_key`, as they are last known.
    pub fn by_index(&self, resource: Resource, index_key: &Key) -> std::vec::IntoIter<Record> {
        let keys = self.cache.lookup(resource, index_key);
        let records: Vec<_> = keys.into_iter().filter_map(|key| self.known(&Target { resource, key })).collect();
        records.into_iter()
    }

    /// Goes on once the cache of this kind has been proved current.
    pub fn sync(&self, resource: Resource) -> Flow {
        self.sync_after(resource, SyncPoint::Requested)
    }

    pub fn sync_after(&self, resource: Resource, point: SyncPoint) -> Flow {
        if self.attempt.synced.contains(&(resource, point)) { Continue(()) } else { Break(Step::Sync(resource, point)) }
    }

    pub fn lock(&self, claim: &Key, access: Access) -> Flow {
        if self.attempt.locked.contains(claim) { Continue(()) } else { Break(Step::Lock(claim.clone(), access)) }
    }

    /// Ends a reconcile that finds `operation` complete. It counts in the metrics only if it had a part in that.
    pub fn done(&self, operation: &'static str) -> Step {
        if self.attempt.has_written_subject { Step::End(Outcome::Done(operation), None) } else { IDLE }
    }
}
