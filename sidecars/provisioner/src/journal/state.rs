//! What the Leases hold, what this process wants them to hold, and the writes between the two. No I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use outrigger_common::cluster::{Key, StringMap};

use super::format::{Draft, Entry, Shard};
use crate::intent::Intent;

pub const MAX_ENTRIES: usize = 2048;
pub const MAX_PER_NAMESPACE: usize = 512;
const MAX_SHARDS: usize = 64;

/// An entry as a reconcile finds it.
#[derive(Clone, Debug, PartialEq)]
pub struct EntryView {
    pub entry: Entry,
    /// This process built the intent. Any other is input from whoever can write Leases.
    pub is_trusted: bool,
    /// Another process wrote it last, and may have a call open.
    pub is_foreign: bool,
    /// Our own, different request for the claim, whose place this entry has taken, as after a restore of the Leases.
    pub displaced: Option<Arc<Intent>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recorded {
    Durably,
    InMemory,
    /// Another process changed the entry first.
    Superseded,
}

/// No annotations means that the shard is to go.
pub struct Write {
    pub shard: Key,
    pub annotations: Option<StringMap>,
}

impl Write {
    /// The size of the Lease's annotations.
    pub fn bytes(&self) -> f64 {
        let bytes: usize = self.annotations.iter().flatten().map(|(key, value)| key.len() + value.len()).sum();
        u32::try_from(bytes).unwrap_or(u32::MAX).into()
    }
}

/// What a change of the Leases means for the work.
#[derive(Default)]
pub struct Diff {
    /// The keys of other processes' new entries.
    pub added: Vec<Key>,
    pub removed: Vec<Arc<Intent>>,
}

struct Own {
    entry: Entry,
    is_trusted: bool,
    wants_storing: bool,
}

struct Stored {
    shard: Key,
    entry: Entry,
}

#[derive(Default)]
pub struct JournalState {
    owner: String,
    /// The common prefix of the Leases' names.
    stem: Key,
    shards: BTreeMap<Key, Arc<Shard>>,
    stored: HashMap<Key, Stored>,
    own: HashMap<Key, Own>,
    /// Others' entries that we mean to replace or clear, provided that they still have this owner.
    takeovers: HashMap<Key, String>,
    /// The entries that the writes now in flight remove.
    removing: HashSet<Key>,
    /// The last entry found no room.
    pub is_full: bool,
}

impl JournalState {
    pub fn new(owner: String, stem: Key) -> Self {
        Self { owner, stem, ..Self::default() }
    }

    pub fn find(&self, key: &Key) -> Option<EntryView> {
        let own = self.own.get(key);
        let foreign = self.stored.get(key).filter(|stored| !self.may_change(key, stored));
        let entry = foreign.map(|stored| &stored.entry).or(own.map(|own| &own.entry))?.clone();
        let is_trusted = own.is_some_and(|own| own.is_trusted && own.entry.intent == entry.intent);
        let displaced = own.filter(|_| foreign.is_some()).map(|own| own.entry.intent.clone());
        let displaced = displaced.filter(|intent| !intent.has_same_request(&entry.intent));
        Some(EntryView { entry, is_trusted, is_foreign: foreign.is_some(), displaced })
    }

    /// `seen` is the owner of the entry that the reconcile found, which is the only other owner that may be replaced.
    pub fn put(&mut self, entry: Entry, is_trusted: bool, seen: Option<&str>, may_store: bool) {
        let (key, entry) =
            (entry.intent.key(), Entry { owner: self.owner.clone(), retain_after_rollback: true, ..entry });
        self.take_over(&key, seen);
        let has_place = self.stored.contains_key(&key) || self.own.get(&key).is_some_and(|own| own.wants_storing);
        if may_store && !has_place {
            self.is_full = !self.has_room(&entry.intent.claim.namespace);
        }
        self.own.insert(key, Own { entry, is_trusted, wants_storing: has_place || (may_store && !self.is_full) });
    }

    pub fn clear(&mut self, key: &Key, seen: Option<&str>) {
        self.own.remove(key);
        self.take_over(key, seen);
    }

    /// None while a write is due.
    pub fn recorded(&self, key: &Key) -> Option<Recorded> {
        match (self.own.get(key), self.stored.get(key)) {
            (None, _) => Some(Recorded::Superseded),
            _ if self.removing.contains(key) => None,
            (_, Some(stored)) if !self.may_change(key, stored) => Some(Recorded::Superseded),
            (Some(own), Some(stored)) if own.entry == stored.entry => Some(Recorded::Durably),
            (Some(own), _) => (!own.wants_storing).then_some(Recorded::InMemory),
        }
    }

    pub fn has_clearing_due(&self) -> bool {
        self.stored.iter().any(|(key, stored)| self.may_change(key, stored) && !self.own.contains_key(key))
    }

    /// The intents that may have a volume and no PV.
    pub fn unsettled(&self) -> impl Iterator<Item = &Intent> {
        let foreign =
            self.stored.iter().filter(|(key, stored)| !self.own.contains_key(*key) && !self.may_change(key, stored));
        self.own
            .values()
            .map(|own| &own.entry)
            .chain(foreign.map(|(_, stored)| &stored.entry))
            .map(|entry| &*entry.intent)
    }

    /// Applies a change of one Lease. An own entry that another process has cleared is stored again.
    pub fn observe(&mut self, name: &Key, shard: Option<Arc<Shard>>) -> Diff {
        match shard {
            Some(shard) => self.shards.insert(name.clone(), shard),
            None => self.shards.remove(name),
        };
        let all =
            self.shards.iter().rev().flat_map(|(name, shard)| shard.entries.iter().map(move |entry| (name, entry)));
        let stored =
            all.map(|(name, entry)| (entry.intent.key(), Stored { shard: name.clone(), entry: entry.clone() }));
        let before = std::mem::replace(&mut self.stored, stored.collect());
        self.takeovers.retain(|key, owner| self.stored.get(key).is_some_and(|stored| stored.entry.owner == *owner));

        let mut diff = Diff::default();
        for (key, stored) in &self.stored {
            // While we have an entry of our own for the claim, its key is in the queue already.
            let has_new_owner = |old: &Stored| old.entry.owner != stored.entry.owner && !self.own.contains_key(key);
            if stored.entry.owner != self.owner && before.get(key).is_none_or(has_new_owner) {
                diff.added.push(key.clone());
            }
        }
        for (key, gone) in before.into_iter().filter(|(key, _)| !self.stored.contains_key(key)) {
            self.removing.remove(&key);
            diff.removed.push(gone.entry.intent);
        }
        diff
    }

    /// The writes that make the Leases hold what this process wants.
    pub fn writes(&mut self) -> Vec<Write> {
        let shard = |name: &Key| self.shards.get(name).map(|shard| &**shard);
        let (mut drafts, mut unplaced) = (BTreeMap::new(), Vec::new());
        self.removing.clear();

        for (key, stored) in &self.stored {
            let own = self.own.get(key);
            if !self.may_change(key, stored) || own.is_some_and(|own| !own.wants_storing || own.entry == stored.entry) {
                continue;
            }
            let draft = drafts.entry(stored.shard.clone()).or_insert_with(|| Draft::of(shard(&stored.shard)));
            match own {
                Some(own) if draft.put(&own.entry) => {}
                Some(_) => unplaced.push(key.clone()),
                None => {
                    draft.remove(&stored.entry);
                    self.removing.insert(key.clone());
                }
            }
        }
        // Filling the first shard that has room makes one write of a burst.
        for (key, own) in self.own.iter().filter(|(key, own)| own.wants_storing && !self.stored.contains_key(*key)) {
            let mut names = (0..MAX_SHARDS).map(|number| Key::from(&*format!("{}-{number}", self.stem)));
            let is_placed = names.any(|name| {
                shard(&name).is_none_or(|shard| shard.is_writable)
                    && drafts.entry(name).or_insert_with_key(|name| Draft::of(shard(name))).put(&own.entry)
            });
            if !is_placed {
                unplaced.push(key.clone());
            }
        }

        let writes = drafts.into_iter().map(|(shard, draft)| Write { shard, annotations: draft.finish() });
        let changes = |write: &Write| write.annotations.as_ref() != shard(&write.shard).map(|it| &it.meta.annotations);
        let writes = writes.filter(changes).collect();
        for key in unplaced {
            self.is_full = true;
            self.own.entry(key).and_modify(|own| own.wants_storing = false);
        }
        self.is_full &= self.own.values().any(|own| !own.wants_storing);
        writes
    }

    fn may_change(&self, key: &Key, stored: &Stored) -> bool {
        stored.entry.owner == self.owner || self.takeovers.contains_key(key)
    }

    fn take_over(&mut self, key: &Key, seen: Option<&str>) {
        if let Some(stored) = self.stored.get(key).filter(|stored| seen == Some(&stored.entry.owner)) {
            self.takeovers.insert(key.clone(), stored.entry.owner.clone());
        }
    }

    fn has_room(&self, namespace: &str) -> bool {
        let waiting = self
            .own
            .iter()
            .filter(|(key, own)| own.wants_storing && !self.stored.contains_key(*key))
            .map(|(key, _)| key);
        let kept = self
            .stored
            .iter()
            .filter(|(key, stored)| self.own.contains_key(*key) || !self.may_change(key, stored))
            .map(|(key, _)| key);
        let (all, here) = waiting
            .chain(kept)
            .fold((0, 0), |(all, here), key| (all + 1, here + usize::from(key.namespace() == namespace)));
        all < MAX_ENTRIES && here < MAX_PER_NAMESPACE
    }
}
