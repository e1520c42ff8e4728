//! What one process of ours holds in memory: its stores, its journal state and its queue of claims.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
};

use outrigger_common::{cluster::Key, storage::PersistentVolumeClaim};

use super::{
    cluster::{Cluster, Pv},
    world::World,
};
use crate::{
    intent::work_key,
    journal::testing::{JournalState, Leases},
    records::{ClaimName, VolumeRecord},
};

/// A store: as far as its watch has come, and further for the objects that a reply has brought.
#[derive(Default)]
pub struct View {
    pub position: usize,
    ahead: BTreeMap<Key, usize>,
}

impl View {
    pub fn position_of(&self, key: &Key) -> usize {
        self.ahead.get(key).map_or(self.position, |ahead| self.position.max(*ahead))
    }

    pub fn fetch(&mut self, cluster: &Cluster, key: &Key) {
        self.ahead.insert(key.clone(), cluster.position());
    }
}

pub struct Memory {
    pub claims: View,
    pub volumes: View,
    pub class_position: usize,
    pub journal: JournalState,
    /// The Leases as the journal last saw them.
    leases: Leases,
    /// The work keys that are enqueued, or wait for a retry.
    pub due: BTreeSet<Key>,
    /// The waiting claims and the StorageClass's UID, as they were when work was last enqueued.
    waiting: Vec<Arc<PersistentVolumeClaim>>,
    class_uid: Option<String>,
    /// The records of the PVs, as they were then.
    records: BTreeMap<Key, VolumeRecord>,
}

impl Memory {
    /// The first lists of claims and PVs come from the API server's cache, which may be `lag` changes behind.
    pub fn new(world: &mut World, lag: usize) -> Self {
        let (owner, now) = (world.cluster.tick().to_string(), world.cluster.position());
        let mut view = || View { position: now.saturating_sub(world.random.usize(..=lag)), ..View::default() };
        let mut memory = Self {
            claims: view(),
            volumes: view(),
            class_position: now,
            journal: Leases::default().open(&owner),
            leases: Leases::default(),
            due: BTreeSet::new(),
            waiting: Vec::new(),
            class_uid: None,
            records: BTreeMap::new(),
        };
        memory.read_leases(&world.cluster);
        memory.enqueue_changes(&world.cluster);
        memory
    }

    pub fn waiting_claim(&self, cluster: &Cluster, key: &Key) -> Option<Arc<PersistentVolumeClaim>> {
        cluster.at(self.claims.position_of(key)).claims.get(key)?.record.as_ref()?.waiting.clone()
    }

    pub fn volume<'a>(&self, cluster: &'a Cluster, name: &Key) -> Option<&'a Rc<Pv>> {
        cluster.at(self.volumes.position_of(name)).volumes.get(name)
    }

    pub fn all_volumes<'a>(&self, cluster: &'a Cluster) -> BTreeMap<Key, &'a Rc<Pv>> {
        let names = cluster.at(self.volumes.position).volumes.keys().chain(self.volumes.ahead.keys());
        names.filter_map(|name| Some((name.clone(), self.volume(cluster, name)?))).collect()
    }

    /// Lets one watch deliver some or all of what it owes.
    pub fn advance_a_watch(&mut self, world: &mut World) {
        let now = world.cluster.position();
        let (kind, position) = match world.random.u8(..4) {
            0 => ("claims", &mut self.claims.position),
            1 => ("PVs", &mut self.volumes.position),
            2 => ("classes", &mut self.class_position),
            _ => return self.read_leases(&world.cluster),
        };
        *position = if world.random.bool() { now } else { world.random.usize(*position..=now) };
        world.tell(|| format!("the watch on {kind} is {} behind", now - *position));
        self.enqueue_changes(&world.cluster);
    }

    pub fn catch_up(&mut self, cluster: &Cluster) {
        let now = cluster.position();
        (self.claims.position, self.volumes.position, self.class_position) = (now, now, now);
        self.read_leases(cluster);
        self.enqueue_changes(cluster);
    }

    pub fn enqueue_changes(&mut self, cluster: &Cluster) {
        let names: BTreeSet<_> =
            cluster.at(self.claims.position).claims.keys().chain(self.claims.ahead.keys()).collect();
        let waiting: Vec<_> = names.into_iter().filter_map(|key| self.waiting_claim(cluster, key)).collect();
        let class_uid = cluster.at(self.class_position).class.as_ref().map(|class| &class.metadata.uid);
        let is_new_class = class_uid != self.class_uid.as_ref();
        let has = |claims: &[Arc<_>], claim| claims.iter().any(|known| Arc::ptr_eq(known, claim));
        let gone = self.waiting.iter().filter(|claim| !has(&waiting, claim));
        for claim in gone.chain(waiting.iter().filter(|claim| is_new_class || !has(&self.waiting, claim))) {
            self.due.insert(work_key(&claim.metadata.key(), &claim.metadata.uid));
        }
        (self.waiting, self.class_uid) = (waiting, class_uid.cloned());

        let volumes = self.all_volumes(cluster).into_iter();
        let records: BTreeMap<_, _> = volumes.filter_map(|(name, it)| Some((name, it.record.clone()?))).collect();
        let has_same_claim = |all: &BTreeMap<Key, VolumeRecord>, name: &Key, record: &VolumeRecord| {
            all.get(name).is_some_and(|it| it.has_same_claim(record))
        };
        for (_, new) in records.iter().filter(|(name, new)| !has_same_claim(&self.records, name, new)) {
            self.journal.mark_name_reused(new.claim_name);
        }
        for (_, old) in self.records.iter().filter(|(name, old)| !has_same_claim(&records, name, old)) {
            let claims = self.waiting.iter().map(|claim| &claim.metadata);
            let woken = claims.filter(|claim| ClaimName::of(&claim.key()) == old.claim_name);
            self.due.extend(woken.map(|claim| work_key(&claim.key(), &claim.uid)));
        }
        self.records = records;
    }

    fn read_leases(&mut self, cluster: &Cluster) {
        if self.leases.0 == cluster.leases.0 {
            return;
        }
        let before = std::mem::replace(&mut self.leases, cluster.leases.clone());
        for name in before.0.keys().chain(self.leases.0.keys()).collect::<BTreeSet<_>>() {
            self.due.extend(self.journal.observe(name, self.leases.shard(name).map(Arc::new)).added);
        }
    }

    /// Writes the journal. A write is guarded by the Lease's version, so one from a stale view only leads to a read.
    pub fn commit(&mut self, cluster: &mut Cluster, loses_reply: bool) {
        self.read_leases(cluster);
        for write in self.journal.writes() {
            match write.annotations {
                Some(annotations) => cluster.leases.0.insert(write.shard, annotations),
                None => cluster.leases.0.remove(&write.shard),
            };
        }
        if !loses_reply {
            self.read_leases(cluster);
        }
    }
}
