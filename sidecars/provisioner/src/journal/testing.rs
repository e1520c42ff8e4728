//! A journal's state and its Leases, with no API server between them.

use std::{collections::BTreeMap, sync::Arc};

use outrigger_common::cluster::{Key, Lease, StringMap};
use serde_json::{from_value, json};

pub use super::state::JournalState;
use super::{Entry, Shard};

#[derive(Clone, Default)]
pub struct Leases(pub BTreeMap<Key, StringMap>);

impl Leases {
    /// A new process, which has read the Leases.
    pub fn open(&self, owner: &str) -> JournalState {
        let mut state = JournalState::new(owner.into(), "ns/journal".into());
        self.0.keys().for_each(|name| self.show(name, &mut state));
        state
    }

    pub fn show(&self, name: &Key, state: &mut JournalState) {
        state.observe(name, self.shard(name).map(Arc::new));
    }

    pub fn shard(&self, name: &Key) -> Option<Shard> {
        let annotations = self.0.get(name)?;
        Some(from_value::<Lease>(json!({"metadata": {"annotations": annotations}})).unwrap().into())
    }

    /// Gives the number of writes.
    pub fn commit(&mut self, state: &mut JournalState) -> usize {
        let writes = state.writes();
        for write in &writes {
            match &write.annotations {
                Some(annotations) => self.0.insert(write.shard.clone(), annotations.clone()),
                None => self.0.remove(&write.shard),
            };
            self.show(&write.shard, state);
        }
        writes.len()
    }
}

pub fn entry(namespace: &str, number: usize) -> Entry {
    let claim =
        json!({"namespace": namespace, "name": format!("claim-{number}"), "uid": format!("{namespace}{number}")});
    from_value(json!({"intent": {"name": format!("pvc-{number}"), "claim": claim, "policy": "Delete"}})).unwrap()
}
