//! A book and its Leases, with no API server between them.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use outrigger_common::cluster::{Key, Labels};
use serde_json::{from_value, json};

pub use super::book::Book;
use super::{Entry, Shard, format::Lease};

#[derive(Clone, Default)]
pub struct Leases(pub BTreeMap<Key, (Labels, Timestamp)>);

impl Leases {
    /// A new process, which has read the Leases.
    pub fn open(&self, owner: &str) -> Book {
        let mut book = Book::new(owner.into(), "ns/journal".into());
        self.0.keys().for_each(|name| self.show(name, &mut book));
        book
    }

    pub fn show(&self, name: &Key, book: &mut Book) {
        book.observe(name, self.shard(name).map(Arc::new));
    }

    pub fn shard(&self, name: &Key) -> Option<Shard> {
        let (annotations, renewed) = self.0.get(name)?;
        Some(
            from_value::<Lease>(json!({"metadata": {"annotations": annotations}, "spec": {"renewTime": renewed}}))
                .unwrap()
                .into(),
        )
    }

    /// Gives the number of writes.
    pub fn commit(&mut self, book: &mut Book, now: Timestamp) -> usize {
        let writes = book.writes(now);
        for write in &writes {
            match &write.annotations {
                Some(annotations) => self.0.insert(write.shard.clone(), (annotations.clone(), now)),
                None => self.0.remove(&write.shard),
            };
            self.show(&write.shard, book);
        }
        writes.len()
    }
}

pub fn entry(namespace: &str, number: usize) -> Entry {
    let claim = json!({"namespace": namespace, "name": "claim", "uid": format!("{namespace}{number}")});
    from_value(json!({"intent": {"name": format!("pvc-{number}"), "claim": claim, "policy": "Delete"}})).unwrap()
}
