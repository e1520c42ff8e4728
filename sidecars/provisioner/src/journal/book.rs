//! What the Leases hold, what this process wants them to hold, and the writes between the two. No I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};
use outrigger_common::cluster::{Key, Labels};

use super::format::{Draft, Entry, Shard};
use crate::intent::Intent;

pub const STALE_AFTER: SignedDuration = SignedDuration::from_mins(15);
const RENEW_AFTER: SignedDuration = SignedDuration::from_mins(5);
pub const MAX_ENTRIES: usize = 2048;
pub const MAX_PER_NAMESPACE: usize = 512;
const MAX_SHARDS: usize = 64;

/// An entry as a pass finds it.
#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    pub entry: Entry,
    /// This process built the intent. Any other is input from whoever can write Leases.
    pub is_trusted: bool,
    pub is_stored: bool,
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
    pub annotations: Option<Labels>,
}

/// What a change of the Leases means for the work.
#[derive(Default)]
pub struct News {
    pub came: Vec<Key>,
    pub went: Vec<Arc<Intent>>,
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
pub struct Book {
    owner: String,
    /// The shards' names, less their number.
    stem: Key,
    shards: BTreeMap<Key, Arc<Shard>>,
    stored: HashMap<Key, Stored>,
    own: HashMap<Key, Own>,
    /// Others' entries that we mean to replace or clear, provided that they still have this owner.
    takeovers: HashMap<Key, String>,
    stale: HashSet<Key>,
    /// The entries that the writes now in flight remove.
    removing: HashSet<Key>,
    /// We have been working without seeing the Leases, and may have let PVs go that their entries held.
    pub is_blind: bool,
    /// The last entry found no room.
    pub is_full: bool,
}

impl Book {
    pub fn new(owner: String, stem: Key) -> Self {
        Self { owner, stem, ..Self::default() }
    }

    pub fn find(&mut self, key: &Key, now: Timestamp) -> Option<Found> {
        self.note_lapses(now);
        let (own, stored) = (self.own.get(key), self.stored.get(key));
        let foreign = stored.filter(|stored| !self.may_change(key, stored));
        let mut entry = foreign.map(|stored| &stored.entry).or(own.map(|own| &own.entry))?.clone();
        let is_trusted = own.is_some_and(|own| own.is_trusted && own.entry.intent == entry.intent);
        entry.stale |= self.stale.contains(key) || (entry.unguarded && !is_trusted);
        Some(Found { entry, is_trusted, is_stored: stored.is_some() })
    }

    /// `seen` is the owner of the entry that the pass found, which is the only other owner that may be replaced.
    pub fn put(&mut self, mut entry: Entry, is_trusted: bool, seen: Option<&str>, may_store: bool) {
        let key = entry.intent.key();
        entry.owner.clone_from(&self.owner);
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
        if !self.stored.contains_key(key) {
            self.stale.remove(key);
        }
    }

    /// None while a write is due.
    pub fn recorded(&self, key: &Key) -> Option<Recorded> {
        match (self.own.get(key), self.stored.get(key)) {
            (None, _) => Some(Recorded::Superseded),
            _ if self.removing.contains(key) => None,
            (_, Some(stored)) if !self.may_change(key, stored) => Some(Recorded::Superseded),
            (Some(own), Some(stored)) if self.to_store(key, &own.entry) == stored.entry => Some(Recorded::Durably),
            (Some(own), _) => (!own.wants_storing).then_some(Recorded::InMemory),
        }
    }

    /// The stored entry that needs this PV to keep its finalizer. A stale one relies on no finalizer.
    pub fn holder(&mut self, volume: &str, now: Timestamp) -> Option<Key> {
        self.note_lapses(now);
        let holds = |(key, stored): &(&Key, &Stored)| {
            stored.entry.intent.name == volume && !stored.entry.stale && !self.stale.contains(*key)
        };
        self.stored.iter().find(holds).map(|(key, _)| key.clone())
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

    pub fn observe(&mut self, name: &Key, shard: Option<Arc<Shard>>) -> News {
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

        let mut news = News::default();
        for (key, stored) in
            self.stored.iter().filter(|(key, stored)| stored.entry.owner != self.owner && !before.contains_key(*key))
        {
            news.came.push(key.clone());
            if self.is_blind || stored.entry.stale {
                self.stale.insert(key.clone());
            }
        }
        for (key, gone) in before.into_iter().filter(|(key, _)| !self.stored.contains_key(key)) {
            news.went.push(gone.entry.intent);
            if self.removing.remove(&key) {
                self.stale.remove(&key);
                continue;
            }
            // Someone else cleared it, so nothing holds a PV of that name any longer.
            if let Some(own) = self.own.remove(&key).filter(|own| own.is_trusted) {
                self.stale.insert(key.clone());
                self.own.insert(key, Own { wants_storing: false, ..own });
            } else {
                self.stale.remove(&key);
            }
        }
        news
    }

    pub fn writes(&mut self, now: Timestamp) -> Vec<Write> {
        self.note_lapses(now);
        let is_due = |shard: &Shard| shard.is_writable && !shard.entries.is_empty() && age(shard, now) >= RENEW_AFTER;
        let due = self.shards.iter().filter(|(_, shard)| is_due(shard));
        let mut drafts: BTreeMap<Key, Draft> =
            due.map(|(name, shard)| (name.clone(), Draft::of(Some(shard)))).collect();
        let shard = |name: &Key| self.shards.get(name).map(|shard| &**shard);
        let mut homeless = Vec::new();
        self.removing.clear();

        for (key, stored) in &self.stored {
            let wanted = match self.own.get(key) {
                _ if !self.may_change(key, stored) => Some(&stored.entry),
                Some(own) if !own.wants_storing => Some(&stored.entry),
                own => own.map(|own| &own.entry),
            };
            let wanted = wanted.map(|entry| self.to_store(key, entry));
            if wanted.as_ref() != Some(&stored.entry) {
                let draft = drafts.entry(stored.shard.clone()).or_insert_with(|| Draft::of(shard(&stored.shard)));
                if let Some(entry) = wanted {
                    homeless.extend((!draft.put(&entry)).then(|| key.clone()));
                } else {
                    draft.remove(&stored.entry);
                    self.removing.insert(key.clone());
                }
            }
        }
        // Filling the first shard that has room makes one write of a burst.
        for (key, own) in self.own.iter().filter(|(key, own)| own.wants_storing && !self.stored.contains_key(*key)) {
            let entry = self.to_store(key, &own.entry);
            let mut names = (0..MAX_SHARDS).map(|number| Key::from(&*format!("{}-{number}", self.stem)));
            let placed = names.any(|name| {
                shard(&name).is_none_or(|shard| shard.is_writable)
                    && drafts.entry(name).or_insert_with_key(|name| Draft::of(shard(name))).put(&entry)
            });
            homeless.extend((!placed).then(|| key.clone()));
        }

        let writes = drafts.into_iter().map(|(shard, draft)| Write { shard, annotations: draft.finish() });
        let changes = |write: &Write| match shard(&write.shard) {
            Some(shard) => is_due(shard) || write.annotations.as_ref() != Some(&shard.meta.annotations),
            None => write.annotations.is_some(),
        };
        let writes = writes.filter(changes).collect();
        for key in homeless {
            self.is_full = true;
            self.own.entry(key).and_modify(|own| own.wants_storing = false);
        }
        self.is_full &= self.own.values().any(|own| !own.wants_storing);
        writes
    }

    fn to_store(&self, key: &Key, entry: &Entry) -> Entry {
        Entry { stale: entry.stale || self.stale.contains(key), ..entry.clone() }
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

    fn note_lapses(&mut self, now: Timestamp) {
        for shard in self.shards.values().filter(|shard| age(shard, now) >= STALE_AFTER) {
            self.stale.extend(shard.entries.iter().map(|entry| entry.intent.key()));
        }
    }
}

/// A time far in the future is no better than one long past.
fn age(shard: &Shard, now: Timestamp) -> SignedDuration {
    shard.renewed.map_or(SignedDuration::MAX, |renewed| now.duration_since(renewed).abs())
}
