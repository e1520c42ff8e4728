//! What one reconcile has learnt so far. Only its [`Memory`] is kept for the next.

use std::collections::{BTreeMap, BTreeSet};

use outrigger_common::cluster::{Key, ObjectMeta};

use super::step::{Reply, Report, Step, SyncPoint, Write};
use crate::{
    family::Family,
    records::{Cache, Record, Snapshot, index},
    resource::{Resource, Target},
};

/// An object needs at most four writes in one reconcile, and one more for each conflict.
const MAX_WRITES_TO_ONE_OBJECT: u32 = 14;

/// What the process knows of a deleted snapshot from earlier reconciles. A new process does without it.
///
/// Kubernetes' times are whole seconds, so they do not always show whether a claim came before or after the deletion.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// The snapshot's UID, and the UIDs of the pending claims that named it at the first sync after its deletion.
    pub(super) early_claims: Option<(Box<str>, Vec<Box<str>>)>,
}

#[derive(Clone, Debug)]
pub struct Attempt {
    pub(super) memory: Memory,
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
            memory: Memory::default(),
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

    /// Begins with what the subject's last reconcile has left.
    pub fn resume(subject: Target, memory: Memory) -> Self {
        Self { memory, ..Self::new(subject) }
    }

    /// Ends the reconcile, and gives what the next one needs to know.
    pub fn into_memory(self, cache: &dyn Cache) -> Memory {
        let subject = self.latest(cache, &self.subject).and_then(Record::snapshot);
        let Some(snapshot) = subject.filter(|it| it.family == Family::Single && it.meta.is_deleting) else {
            return Memory::default();
        };
        let is_synced = self.synced.contains(&(Resource::Claim, SyncPoint::deletion_of(&snapshot)));
        if self.early_claims(&snapshot).is_some() || !is_synced {
            return self.memory;
        }
        let keys = cache.lookup(Resource::Claim, &index::restoring(&snapshot.meta.key));
        let claims = keys.iter().filter_map(|key| cache.get(Resource::Claim, key)?.claim());
        Memory { early_claims: Some((snapshot.meta.uid.clone(), claims.map(|claim| claim.meta.uid.clone()).collect())) }
    }

    /// No other claim can have named `snapshot` before its deletion. None if that is not known.
    pub(super) fn early_claims(&self, snapshot: &Snapshot) -> Option<&[Box<str>]> {
        self.memory.early_claims.as_ref().filter(|(uid, _)| *uid == snapshot.meta.uid).map(|(_, claims)| &claims[..])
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
