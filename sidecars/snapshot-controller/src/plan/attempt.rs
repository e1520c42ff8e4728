//! What one reconcile has learnt so far. Nothing is remembered for the next.

use std::collections::{BTreeMap, BTreeSet};

use outrigger_common::cluster::{Key, ObjectMeta};

use super::step::{Reply, Report, Step, SyncPoint, Write};
use crate::{
    records::{Cache, Record},
    resource::{Resource, Target},
};

/// An object needs at most four writes in one reconcile, and one more for each conflict.
const MAX_WRITES_TO_ONE_OBJECT: u32 = 14;

#[derive(Clone, Debug)]
pub struct Attempt {
    /// The snapshot, content or claim that is being reconciled.
    pub(super) subject: Target,
    /// What the API server has answered. None for an object that does not exist.
    pub(super) answers: BTreeMap<Target, Option<Record>>,
    /// The object whose write has just met a conflict.
    pub(super) conflict: Option<Target>,
    pub(super) synced: BTreeSet<(Resource, SyncPoint)>,
    pub(super) locked: BTreeSet<Key>,
    /// The claims that a group's selector matches, or why the API server refuses the selector.
    pub(super) selected: Option<Result<Vec<ObjectMeta>, String>>,
    pub(super) refusal: Option<(Report, String)>,
    pub(super) has_failed: bool,
    pub(super) has_written_subject: bool,
    writes: BTreeMap<Target, u32>,
}

impl Attempt {
    pub fn new(subject: Target) -> Self {
        Self {
            subject,
            answers: BTreeMap::new(),
            conflict: None,
            synced: BTreeSet::new(),
            locked: BTreeSet::new(),
            selected: None,
            refusal: None,
            has_failed: false,
            has_written_subject: false,
            writes: BTreeMap::new(),
        }
    }

    /// The object as the API server last showed it, or else as it is cached.
    pub fn latest(&self, cache: &dyn Cache, target: &Target) -> Option<Record> {
        self.answers.get(target).cloned().unwrap_or_else(|| cache.get(target.resource, &target.key))
    }

    /// Takes note of how `step` has ended.
    pub fn record(&mut self, step: Step, reply: Reply) {
        match (step, reply) {
            (Step::Get(target), Reply::Object(record)) => {
                self.conflict = None;
                self.answers.insert(target, record);
            }
            (Step::ListClaims { .. }, Reply::Claims(claims)) => self.selected = Some(Ok(claims)),
            (Step::ListClaims { .. }, Reply::Refused(message)) => self.selected = Some(Err(message)),
            (Step::Sync(resource, point), Reply::Synced(_)) => drop(self.synced.insert((resource, point))),
            (Step::Lock(claim, _), Reply::Locked) => drop(self.locked.insert(claim)),
            (Step::Write(write), reply) => self.record_write(write, reply),
            _ => self.has_failed = true,
        }
    }

    /// Whether an object keeps changing under us, or does not keep what is written to it.
    pub(super) fn has_too_many_writes(&self) -> bool {
        self.writes.values().any(|count| *count > MAX_WRITES_TO_ONE_OBJECT)
    }

    fn record_write(&mut self, Write { target, if_refused, .. }: Write, reply: Reply) {
        *self.writes.entry(target.clone()).or_default() += 1;
        match reply {
            Reply::Object(record) => {
                self.has_written_subject |= target == self.subject;
                self.answers.insert(target, record);
            }
            Reply::Conflict => self.conflict = Some(target),
            Reply::Refused(message) => self.refusal = Some((if_refused, message)),
            _ => self.has_failed = true,
        }
    }
}
