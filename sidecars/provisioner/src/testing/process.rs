//! What one process of ours holds in memory: its stores and its journal state.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
};

use outrigger_common::{cluster::Key, storage::PersistentVolumeClaim};

use super::cluster::{Cluster, Pv};
use crate::{
    journal::testing::{JournalState, Leases},
    records::VolumeRecord,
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
    /// The records of the PVs, as they were when their changes were last noted.
    records: BTreeMap<Key, VolumeRecord>,
}

impl Memory {
    pub fn new(cluster: &mut Cluster) -> Self {
        let owner = cluster.tick().to_string();
        let now = cluster.position();
        let view = || View { position: now, ..View::default() };
        let mut memory = Self {
            claims: view(),
            volumes: view(),
            class_position: now,
            journal: Leases::default().open(&owner),
            leases: Leases::default(),
            records: BTreeMap::new(),
        };
        memory.read_leases(cluster);
        memory.note_changes(cluster);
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

    pub fn catch_up(&mut self, cluster: &Cluster) {
        let now = cluster.position();
        (self.claims.position, self.volumes.position, self.class_position) = (now, now, now);
        self.read_leases(cluster);
        self.note_changes(cluster);
    }

    pub fn note_changes(&mut self, cluster: &Cluster) {
        let volumes = self.all_volumes(cluster).into_iter();
        let records: BTreeMap<_, _> = volumes.filter_map(|(name, it)| Some((name, it.record.clone()?))).collect();
        let has_same_claim = |all: &BTreeMap<Key, VolumeRecord>, name: &Key, record: &VolumeRecord| {
            all.get(name).is_some_and(|it| it.has_same_claim(record))
        };
        for (_, new) in records.iter().filter(|(name, new)| !has_same_claim(&self.records, name, new)) {
            self.journal.mark_name_reused(new.claim_name);
        }
        self.records = records;
    }

    fn read_leases(&mut self, cluster: &Cluster) {
        if self.leases.0 == cluster.leases.0 {
            return;
        }
        let before = std::mem::replace(&mut self.leases, cluster.leases.clone());
        for name in before.0.keys().chain(self.leases.0.keys()).collect::<BTreeSet<_>>() {
            self.leases.show(name, &mut self.journal);
        }
    }

    /// Writes the journal. A write is guarded by the Lease's version, so one from a stale view only leads to a read.
    pub fn commit(&mut self, cluster: &mut Cluster) {
        self.read_leases(cluster);
        for write in self.journal.writes() {
            match write.annotations {
                Some(annotations) => cluster.leases.0.insert(write.shard, annotations),
                None => cluster.leases.0.remove(&write.shard),
            };
        }
        self.read_leases(cluster);
    }
}
