//! What the Leases hold, what this process wants them to hold, and the writes between the two. No I/O.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    sync::Arc,
};

use outrigger_common::{
    cluster::{Key, StringMap},
    storage::ReclaimPolicy,
};

use super::{
    format::{Draft, Entry, Shard},
    own::{Own, Standing},
};
use crate::{
    intent::{Intent, split_work_key},
    records::ClaimName,
};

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
    /// The term is ending, so refused entries leave the Leases.
    is_closing: bool,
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
        let is_foreign = foreign.is_some() || own.is_some_and(|own| own.is_adopted);
        Some(EntryView { entry, is_trusted, is_foreign, displaced })
    }

    /// `seen` is the owner of the entry that the reconcile found, which is the only other owner that may be replaced.
    pub fn put(&mut self, mut entry: Entry, is_trusted: bool, seen: Option<&str>, may_store: bool) {
        let key = entry.intent.key();
        let before = self.own.get(&key);
        let standing = match before.map(|own| own.standing) {
            None | Some(Standing::Open) => Standing::Open,
            Some(Standing::Refused | Standing::Retrying) => Standing::Retrying,
            Some(Standing::Reported) => Standing::Reported,
        };
        entry.is_name_reused |= before.is_some_and(|own| own.entry.is_name_reused);
        let wants_storing = self.has_place(&key);
        let is_new = before.is_none() && !self.stored.contains_key(&key);

        self.take_over(&key, seen);
        let own = Own { is_trusted, standing, wants_storing, ..self.own_from(entry) };
        self.own.insert(key.clone(), own);
        if may_store {
            self.find_place(&key);
        }
        if is_new {
            self.mark_namesakes_of(&key);
        }
    }

    /// Notes how the entry's reconcile has ended. True if a write is now due that should not wait.
    pub fn set_standing(&mut self, key: &Key, standing: Standing, may_store: bool) -> bool {
        let Some(own) = self.own.get_mut(key).filter(|own| !own.is_adopted) else { return false };
        own.standing = standing;
        if standing == Standing::Refused && self.is_closing {
            own.wants_storing = false;
            return true;
        }
        if standing == Standing::Open && may_store {
            self.find_place(key);
        }
        self.recorded(key).is_none()
    }

    /// From now on, the entries that have had only final answers are removed from the Leases.
    pub fn close(&mut self) {
        self.is_closing = true;
        for own in self.own.values_mut().filter(|own| own.standing == Standing::Refused) {
            own.wants_storing = false;
        }
    }

    /// Forgets the entries that a successor will not find, and gives them.
    pub fn take_unstored(&mut self) -> Vec<(Arc<Intent>, Standing)> {
        let is_unstored = |key: &Key, own: &mut Own| own.has_given_way() || !self.stored.contains_key(key);
        self.own.extract_if(is_unstored).map(|(_, own)| (own.entry.intent, own.standing)).collect()
    }

    /// Notes that a PV names a claim of this name, so an unfinished volume of such a claim may share wanted data.
    pub fn mark_name_reused(&mut self, name: ClaimName) {
        for own in self.own.values_mut().filter(|own| own.claim_name == name) {
            own.entry.is_name_reused = true;
        }
    }

    pub fn is_name_reused(&self, key: &Key) -> bool {
        self.own.get(key).is_some_and(|own| own.entry.is_name_reused)
            || self.stored.get(key).is_some_and(|stored| stored.entry.is_name_reused)
    }

    /// The volume of another claim with the name in `key`, if this process may yet delete it.
    pub fn deletable_namesake(&self, key: &Key) -> Option<String> {
        let name = ClaimName::of(&split_work_key(key).0);
        let is_deletable = |own: &Own| own.entry.intent.policy == ReclaimPolicy::Delete && !own.entry.is_name_reused;
        let mut namesakes = self.own.iter().filter(|(other, own)| own.claim_name == name && *other != key);
        namesakes.find(|(_, own)| is_deletable(own)).map(|(_, own)| own.entry.intent.name.clone())
    }

    /// Whether an entry that needs a place has none.
    pub fn is_full(&self) -> bool {
        self.own.values().any(|own| own.standing == Standing::Open && own.lacks_room && !own.wants_storing)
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
            (Some(own), Some(stored)) if own.is_stored_as(&stored.entry) => Some(Recorded::Durably),
            (Some(own), _) => (!own.wants_storing).then_some(Recorded::InMemory),
        }
    }

    pub fn has_clearing_due(&self) -> bool {
        self.stored
            .iter()
            .any(|(key, stored)| self.may_change(key, stored) && self.own.get(key).is_none_or(Own::has_given_way))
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
        if self.shards.get(name).map(Arc::as_ptr) == shard.as_ref().map(Arc::as_ptr) {
            return Diff::default();
        }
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
            let own = self.own.get(key).filter(|own| !own.has_given_way());
            if !self.may_change(key, stored)
                || own.is_some_and(|own| !own.wants_storing || own.is_stored_as(&stored.entry))
            {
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
        let is_open = |key| self.own.get(key).is_some_and(|own| own.standing == Standing::Open);
        if unplaced.iter().any(is_open) && self.own.values().any(Own::can_give_way) {
            for own in self.own.values_mut().filter(|own| own.can_give_way()) {
                own.wants_storing = false;
            }
            return self.writes();
        }
        for key in unplaced {
            self.own.entry(key).and_modify(Own::deny_place);
        }
        writes
    }

    /// A write that changes no entry, to learn whether the Leases can be written again. The next one undoes it.
    pub fn probe(&self) -> Write {
        let shard = Key::from(&*format!("{}-probe", self.stem));
        // A role that may not delete Leases leaves this one empty.
        let is_written = self.shards.get(&shard).is_some_and(|shard| !shard.meta.annotations.is_empty());
        Write { annotations: (!is_written).then(|| Draft::of(None).into_annotations()), shard }
    }

    fn own_from(&self, entry: Entry) -> Own {
        Own {
            claim_name: ClaimName::of(&entry.intent.claim.key()),
            entry: Entry { owner: self.owner.clone(), ..entry },
            is_trusted: false,
            is_adopted: false,
            standing: Standing::Open,
            wants_storing: true,
            lacks_room: false,
        }
    }

    /// Marks the entries of earlier claims that had the name in `key`, those of other processes too.
    fn mark_namesakes_of(&mut self, key: &Key) {
        let (claim, _) = split_work_key(key);
        let is_namesake = |other: &Key, entry: &Entry| {
            other != key && entry.intent.claim.name == claim.name() && entry.intent.claim.namespace == claim.namespace()
        };
        let mut foreign = Vec::new();
        for (other, stored) in &self.stored {
            if is_namesake(other, &stored.entry) && !self.may_change(other, stored) && !self.own.contains_key(other) {
                foreign.push((other.clone(), stored.entry.clone()));
            }
        }
        for (other, entry) in foreign {
            self.take_over(&other, Some(&entry.owner));
            self.own.insert(other, Own { is_adopted: true, ..self.own_from(entry) });
        }
        for (other, own) in &mut self.own {
            own.entry.is_name_reused |= is_namesake(other, &own.entry);
        }
    }

    fn may_change(&self, key: &Key, stored: &Stored) -> bool {
        stored.entry.owner == self.owner || self.takeovers.contains_key(key)
    }

    fn take_over(&mut self, key: &Key, seen: Option<&str>) {
        if let Some(stored) = self.stored.get(key).filter(|stored| seen == Some(&stored.entry.owner)) {
            self.takeovers.insert(key.clone(), stored.entry.owner.clone());
        }
    }

    /// Whether the entry counts towards the journal's limits.
    fn has_place(&self, key: &Key) -> bool {
        match (self.own.get(key), self.stored.get(key)) {
            (Some(own), stored) => own.wants_storing || (stored.is_some() && !own.has_given_way()),
            (None, stored) => stored.is_some(),
        }
    }

    /// Gives an own entry a place if there is room, or if it is open and another can give way.
    fn find_place(&mut self, key: &Key) {
        let Some(may_displace) =
            self.own.get(key).filter(|own| !own.wants_storing).map(|own| own.standing == Standing::Open)
        else {
            return;
        };
        let foreign =
            self.stored.iter().filter(|(other, it)| !self.own.contains_key(*other) && !self.may_change(other, it));
        let mut total = 0;
        let mut in_namespace = 0;
        for other in self.own.keys().chain(foreign.map(|(other, _)| other)) {
            if other != key && self.has_place(other) {
                total += 1;
                in_namespace += usize::from(other.namespace() == key.namespace());
            }
        }
        let is_namespace_full = in_namespace >= MAX_PER_NAMESPACE;
        if is_namespace_full || total >= MAX_ENTRIES {
            let makes_room = |other: &Key| may_displace && (!is_namespace_full || other.namespace() == key.namespace());
            let candidates = self.own.iter_mut().filter(|(other, own)| own.can_give_way() && makes_room(other));
            // A refused entry has less to lose than one whose volume may exist.
            let Some((_, displaced)) = candidates.min_by_key(|(_, own)| own.standing == Standing::Reported) else {
                self.own.entry(key.clone()).and_modify(Own::deny_place);
                return;
            };
            displaced.wants_storing = false;
        }
        self.own.entry(key.clone()).and_modify(|own| own.wants_storing = true);
    }
}
