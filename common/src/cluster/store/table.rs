//! The records of one kind, kept right while lists, watch events and our own writes arrive in any order.

use std::collections::{BTreeSet, HashMap};

use crate::cluster::{Key, Version};

/// Gives the terms under which a record can be looked up.
pub type Indexer<R> = fn(&R) -> Vec<Key>;

#[derive(Clone, Debug, PartialEq)]
pub struct Versioned<R> {
    pub version: Version,
    pub record: R,
}

#[derive(Debug, PartialEq)]
pub struct Change<R> {
    pub key: Key,
    pub old: Option<R>,
    pub new: Option<R>,
}

/// An object at one version. No record means that it is gone, or of no interest.
pub struct Sighting<R> {
    pub key: Key,
    pub version: Version,
    pub record: Option<R>,
}

struct Row<R> {
    version: Version,
    record: R,
    /// Whether the latest list named it.
    listed: bool,
}

pub struct Table<R> {
    rows: HashMap<Key, Row<R>>,
    indexer: Indexer<R>,
    index: BTreeSet<(Key, Key)>,
    /// How far the watch has come. Zero during a list.
    position: Version,
    /// Objects that we have seen at a version which the watch has not reached.
    ahead: HashMap<Key, Version>,
}

impl<R: Clone + PartialEq> Table<R> {
    pub fn new(indexer: Indexer<R>) -> Self {
        Self { rows: HashMap::new(), indexer, index: BTreeSet::new(), position: Version(0), ahead: HashMap::new() }
    }

    pub fn get(&self, key: &str) -> Option<Versioned<R>> {
        self.rows.get(key).map(|row| Versioned { version: row.version, record: row.record.clone() })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &R)> {
        self.rows.iter().map(|(key, row)| (key, &row.record))
    }

    pub fn lookup(&self, term: &Key) -> impl Iterator<Item = &Key> {
        let matches = self.index.range((term.clone(), Key::from(""))..);
        matches.take_while(move |(found, _)| found == term).map(|(_, key)| key)
    }

    /// A list is at least as new as all that came before it, even if its versions are lower after an etcd restore.
    pub fn begin_list(&mut self) {
        self.position = Version(0);
        self.ahead.clear();
        self.rows.values_mut().for_each(|row| row.listed = false);
    }

    pub fn listed(&mut self, sighting: Sighting<R>) -> Option<Change<R>> {
        let key = sighting.key.clone();
        let change = if self.has_passed(&sighting) { None } else { self.set(sighting) };
        if let Some(row) = self.rows.get_mut(&key) {
            row.listed = true;
        }
        change
    }

    /// Drops what the list did not name, unless we saw it after the list's snapshot.
    pub fn end_list(&mut self, snapshot: Version) -> Vec<Change<R>> {
        self.advance(snapshot);
        let unlisted = self.rows.iter().filter(|(key, row)| !row.listed && !self.ahead.contains_key(*key));
        let gone: Vec<Key> = unlisted.map(|(key, _)| key.clone()).collect();
        gone.into_iter().filter_map(|key| self.set(Sighting { key, version: snapshot, record: None })).collect()
    }

    pub fn watched(&mut self, sighting: Sighting<R>) -> Option<Change<R>> {
        self.position = sighting.version;
        if self.has_passed(&sighting) {
            return None;
        }
        self.ahead.remove(&sighting.key);
        self.set(sighting)
    }

    pub fn advance(&mut self, position: Version) {
        self.position = position;
        self.ahead.retain(|_, version| *version > position);
        self.ahead.shrink_to_fit();
    }

    /// Takes in the reply to a read or write of our own, so that a lagging watch cannot make us repeat work.
    pub fn absorb(&mut self, sighting: Sighting<R>) -> Option<Change<R>> {
        let newer = sighting.version > self.position;
        let is_current = match self.rows.get(&sighting.key) {
            // An equal version counts: the write that removes a last finalizer is answered without a new one.
            Some(row) => sighting.version >= row.version,
            None => newer && !self.has_passed(&sighting),
        };
        if !is_current {
            return None;
        }
        if newer {
            self.ahead.insert(sighting.key.clone(), sighting.version);
        }
        self.set(sighting)
    }

    fn has_passed(&self, sighting: &Sighting<R>) -> bool {
        self.ahead.get(&sighting.key).is_some_and(|version| *version >= sighting.version)
    }

    fn set(&mut self, Sighting { key, version, record: new }: Sighting<R>) -> Option<Change<R>> {
        if let Some(row) = self.rows.get_mut(&key).filter(|row| Some(&row.record) == new.as_ref()) {
            row.version = version;
            return None;
        }
        let (key, old) = self.rows.remove_entry(&key).map_or((key, None), |(shared, row)| (shared, Some(row)));
        let listed = old.as_ref().is_some_and(|row| row.listed);
        let old = old.map(|row| row.record);
        for term in old.iter().flat_map(self.indexer) {
            self.index.remove(&(term, key.clone()));
        }
        if let Some(record) = &new {
            self.index.extend((self.indexer)(record).into_iter().map(|term| (term, key.clone())));
            self.rows.insert(key.clone(), Row { version, record: record.clone(), listed });
        } else if self.rows.len() * 4 < self.rows.capacity() {
            self.rows.shrink_to(self.rows.len() * 2);
        }
        (old != new).then_some(Change { key, old, new })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn table() -> Table<u64> {
        Table::new(|record| vec![(record % 2).to_string().as_str().into()])
    }

    fn seen(key: &str, version: u64, record: Option<u64>) -> Sighting<u64> {
        Sighting { key: key.into(), version: Version(version), record }
    }

    fn record(table: &Table<u64>, key: &str) -> Option<u64> {
        table.get(key).map(|found| found.record)
    }

    #[test]
    fn a_relist_reports_only_differences_and_keeps_what_we_wrote_meanwhile() {
        let mut table = table();
        table.watched(seen("same", 1, Some(1)));
        table.watched(seen("gone", 2, Some(3)));
        table.begin_list();
        table.absorb(seen("written", 11, Some(5)));
        assert_eq!(table.listed(seen("same", 9, Some(1))), None);
        assert_eq!(table.end_list(Version(10)), [Change { key: "gone".into(), old: Some(3), new: None }]);
        assert_eq!(table.lookup(&"1".into()).map(Key::as_str).collect::<Vec<_>>(), ["same", "written"]);
        assert_eq!(table.get("same").unwrap().version, Version(9));
    }

    #[test]
    fn a_list_with_lower_versions_wins() {
        let mut table = table();
        table.absorb(seen("a", 100, Some(1)));
        table.begin_list();
        table.listed(seen("a", 5, Some(2)));
        table.end_list(Version(5));
        table.watched(seen("a", 6, Some(3)));
        assert_eq!(record(&table, "a"), Some(3));
    }

    #[test]
    fn an_object_that_our_write_ended_is_not_revived() {
        let mut table = table();
        table.watched(seen("a", 1, Some(1)));
        table.absorb(seen("a", 3, Some(2)));
        table.absorb(seen("a", 3, None));
        assert_eq!(table.watched(seen("a", 2, Some(7))), None);
        assert_eq!(table.watched(seen("a", 3, Some(2))), None);
        assert_eq!(record(&table, "a"), None);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(512))]

        /// Each version's record is its number, or it is a deletion. Replies race with the watch.
        #[test]
        fn a_record_never_moves_back_and_ends_current(
            exists in prop::collection::vec(any::<bool>(), 1..12),
            replies in prop::collection::vec(prop::option::of(0..12_usize), 0..30),
        ) {
            let at = |index: usize| {
                let version = index as u64 + 1;
                seen("a", version, exists[index].then_some(version))
            };
            let (mut table, mut watch, mut newest) = (table(), 0..exists.len(), None);
            for reply in replies.into_iter().chain(exists.iter().map(|_| None)) {
                let Some(index) = reply.map(|index| index % exists.len()).or_else(|| watch.next()) else { continue };
                if reply.is_some() { table.absorb(at(index)) } else { table.watched(at(index)) };
                newest = newest.max(Some(index));
                prop_assert_eq!(record(&table, "a"), newest.and_then(|index| at(index).record));
                prop_assert_eq!(table.index.len(), table.rows.len());
            }
        }
    }
}
