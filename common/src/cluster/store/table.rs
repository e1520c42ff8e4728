//! The records of one kind, kept right while lists, watch events and replies to our requests arrive in any order.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::cluster::{Key, ResourceVersion};

/// What a store keeps of an object. A change that leaves it equal wakes nobody.
pub trait Record: Clone + PartialEq + Send + 'static {}

impl<R: Clone + PartialEq + Send + 'static> Record for R {}

/// Gives the index keys under which a record can be looked up.
pub type Indexer<R> = fn(&R) -> Vec<Key>;

/// A record, with the version of the object that it was made from.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Versioned<R> {
    pub version: ResourceVersion,
    pub record: R,
}

/// A record that has come, changed or gone.
#[derive(Debug, PartialEq)]
#[expect(missing_docs, reason = "the names say it all")]
pub struct Change<R> {
    pub key: Key,
    pub old: Option<R>,
    pub new: Option<R>,
}

/// An object at one version.
pub struct Observation<R> {
    pub key: Key,
    pub version: ResourceVersion,
    pub content: Content<R>,
}

/// What there is to keep of an object.
pub enum Content<R> {
    Record(R),
    /// The object is gone, or of no interest.
    Nothing,
    /// The object exists, but does not decode for this reason.
    Undecodable(String),
}

impl<R> Observation<R> {
    pub fn gone(key: Key, version: ResourceVersion) -> Self {
        Self { key, version, content: Content::Nothing }
    }
}

/// What the table knew of one object when a request for it was sent.
#[derive(Clone, Copy)]
pub struct Baseline {
    /// The object's version, if the table had the object.
    pub known: Option<ResourceVersion>,
    /// The table's position.
    position: ResourceVersion,
}

impl Baseline {
    /// Whether only a restored etcd explains a reply at `version`. Either it is older than the cached object, or it is
    /// a change that the watch should have delivered by then.
    pub fn is_contradicted_by(self, version: ResourceVersion) -> bool {
        self.known.is_some_and(|known| version < known || (known < version && version <= self.position))
    }
}

struct Row<R> {
    version: ResourceVersion,
    record: R,
    /// Whether the latest list named it.
    listed: bool,
}

/// The records of one kind, with their index.
pub struct Table<R> {
    rows: HashMap<Key, Row<R>>,
    /// The objects that do not decode, each with the reason.
    undecodable: BTreeMap<Key, Row<String>>,
    indexer: Indexer<R>,
    /// Pairs of an index key and an object's key.
    index: BTreeSet<(Key, Key)>,
    /// The resourceVersion that lists and watches have reached. Zero during a list.
    position: ResourceVersion,
    /// Every change up to this version has been applied. It is behind the position after a deletion, because all the
    /// objects that etcd deletes in one request get one version.
    complete: ResourceVersion,
    /// The version of each reply that is ahead of the watch. Events and lists up to it must not undo the reply.
    ahead: HashMap<Key, ResourceVersion>,
}

impl<R: Record> Table<R> {
    pub fn new(indexer: Indexer<R>) -> Self {
        Self {
            rows: HashMap::new(),
            undecodable: BTreeMap::new(),
            indexer,
            index: BTreeSet::new(),
            position: ResourceVersion(0),
            complete: ResourceVersion(0),
            ahead: HashMap::new(),
        }
    }

    pub fn get(&self, key: &str) -> Option<Versioned<R>> {
        self.rows.get(key).map(|row| Versioned { version: row.version, record: row.record.clone() })
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Key, &R)> {
        self.rows.iter().map(|(key, row)| (key, &row.record))
    }

    pub fn lookup(&self, index_key: &Key) -> impl Iterator<Item = &Key> {
        let matches = self.index.range((index_key.clone(), Key::default())..);
        matches.take_while(move |(found, _)| found == index_key).map(|(_, key)| key)
    }

    pub fn first_undecodable(&self) -> Option<(&Key, &str)> {
        self.undecodable.first_key_value().map(|(key, row)| (key, row.record.as_str()))
    }

    pub fn decode_error(&self, key: &str) -> Option<&str> {
        self.undecodable.get(key).map(|row| row.record.as_str())
    }

    pub fn position(&self) -> ResourceVersion {
        self.position
    }

    /// The version up to which no change is missing, and from which a watch resumes.
    pub fn complete(&self) -> ResourceVersion {
        self.complete
    }

    /// The highest version that any list, event or reply has shown.
    pub fn newest_seen(&self) -> ResourceVersion {
        self.ahead.values().copied().fold(self.position, Ord::max)
    }

    pub fn baseline(&self, key: &Key) -> Baseline {
        Baseline { known: self.version_of(key), position: self.position }
    }

    /// Forgets the position. A consistent list overrules all that came before it, even if its versions are lower, as
    /// they are after an etcd restore.
    pub fn begin_list(&mut self) {
        self.position = ResourceVersion(0);
        self.complete = ResourceVersion(0);
        self.ahead.clear();
        self.mark_all_unlisted();
    }

    /// Applies one item of a list, and marks it so that [`Self::end_list`] keeps it.
    pub fn apply_list_item(&mut self, observation: Observation<R>) -> Option<Change<R>> {
        let key = observation.key.clone();
        let change = if self.is_superseded_by_reply(&observation) { None } else { self.overwrite(observation) };
        if let Some(row) = self.rows.get_mut(&key) {
            row.listed = true;
        } else if let Some(row) = self.undecodable.get_mut(&key) {
            row.listed = true;
        }
        change
    }

    /// Drops what the list did not name, unless we saw it after the list's `version`.
    pub fn end_list(&mut self, version: ResourceVersion) -> Vec<Change<R>> {
        self.advance(version);
        self.undecodable.retain(|key, row| row.listed || self.ahead.contains_key(key));
        let unlisted = self.rows.iter().filter(|(key, row)| !row.listed && !self.ahead.contains_key(*key));
        let gone: Vec<Key> = unlisted.map(|(key, _)| key.clone()).collect();
        gone.into_iter().filter_map(|key| self.overwrite(Observation::gone(key, version))).collect()
    }

    /// Applies a whole list at once, while the watch stays open. Its `version` must not be below the position.
    pub fn replace(&mut self, objects: Vec<Observation<R>>, version: ResourceVersion) -> Vec<Change<R>> {
        self.advance(version);
        self.mark_all_unlisted();
        let mut changes: Vec<_> = objects.into_iter().filter_map(|object| self.apply_list_item(object)).collect();
        changes.extend(self.end_list(version));
        changes
    }

    /// Applies a watch event, unless a list, a second watch or a reply has shown that version or a newer one.
    pub fn apply_event(&mut self, observation: Observation<R>) -> Option<Change<R>> {
        if observation.version <= self.position {
            return None;
        }
        self.position = observation.version;
        self.complete = observation.version;
        self.apply_unless_superseded(observation)
    }

    /// The same for a deletion, whose version other deletions may share.
    pub fn apply_deletion(&mut self, key: Key, version: ResourceVersion) -> Option<Change<R>> {
        if version < self.position || version <= self.complete {
            return None;
        }
        if version > self.position {
            self.complete = self.position;
            self.position = version;
        }
        self.apply_unless_superseded(Observation::gone(key, version))
    }

    fn apply_unless_superseded(&mut self, observation: Observation<R>) -> Option<Change<R>> {
        if self.is_superseded_by_reply(&observation) {
            return None;
        }
        self.ahead.remove(&observation.key);
        self.overwrite(observation)
    }

    /// Notes that every change up to `version` has been applied, as a bookmark or the end of a list says.
    pub fn advance(&mut self, version: ResourceVersion) {
        self.position = self.position.max(version);
        self.complete = self.complete.max(version);
        self.ahead.retain(|_, seen| *seen > self.position);
        self.ahead.shrink_to_fit();
    }

    /// Applies the reply to a read or write of our own, unless something newer has come meanwhile.
    pub fn apply_reply(&mut self, observation: Observation<R>) -> Option<Change<R>> {
        let is_ahead = observation.version > self.position;
        let is_current = match self.version_of(&observation.key) {
            // An equal version counts: the write that removes a last finalizer is answered without a new one.
            Some(known) => observation.version >= known,
            None => is_ahead && !self.is_superseded_by_reply(&observation),
        };
        if !is_current {
            return None;
        }
        if is_ahead {
            self.ahead.insert(observation.key.clone(), observation.version);
        }
        self.overwrite(observation)
    }

    /// Drops an object that the API server says is gone, unless it has changed since we knew it at version `known`.
    ///
    /// That answer has no version of its own, and after an etcd restore `known` may be one that is still to come. So it
    /// does not count as a reply that is ahead of the watch, which would hide a new object of the same name.
    pub fn apply_not_found(&mut self, key: &Key, known: ResourceVersion) -> Option<Change<R>> {
        if self.version_of(key) != Some(known) {
            return None;
        }
        self.overwrite(Observation::gone(key.clone(), known))
    }

    /// Takes the observation as true, whatever its version.
    pub fn overwrite(&mut self, Observation { key, version, content }: Observation<R>) -> Option<Change<R>> {
        let undecodable = self.undecodable.remove(&key);
        let listed =
            self.rows.get(&key).is_some_and(|row| row.listed) || undecodable.as_ref().is_some_and(|row| row.listed);
        let new = match content {
            Content::Record(record) => Some(record),
            Content::Nothing => None,
            Content::Undecodable(problem) => {
                if undecodable.is_none() {
                    tracing::warn!(object = %key, err = problem, "An object does not decode");
                }
                self.undecodable.insert(key.clone(), Row { version, record: problem, listed });
                None
            }
        };
        if let Some(row) = self.rows.get_mut(&key).filter(|row| Some(&row.record) == new.as_ref()) {
            row.version = version;
            return None;
        }
        // The key that the table has is shared with queues and the index, so it is the one to keep.
        let (key, old) = self.rows.remove_entry(&key).map_or((key, None), |(shared, row)| (shared, Some(row)));
        let old = old.map(|row| row.record);
        for index_key in old.iter().flat_map(self.indexer) {
            self.index.remove(&(index_key, key.clone()));
        }
        if let Some(record) = &new {
            self.index.extend((self.indexer)(record).into_iter().map(|index_key| (index_key, key.clone())));
            self.rows.insert(key.clone(), Row { version, record: record.clone(), listed });
        } else if self.rows.len() * 4 < self.rows.capacity() {
            self.rows.shrink_to(self.rows.len() * 2);
        }
        (old != new).then_some(Change { key, old, new })
    }

    fn version_of(&self, key: &Key) -> Option<ResourceVersion> {
        self.rows.get(key).map(|row| row.version).or_else(|| self.undecodable.get(key).map(|row| row.version))
    }

    fn mark_all_unlisted(&mut self) {
        self.rows.values_mut().for_each(|row| row.listed = false);
        self.undecodable.values_mut().for_each(|row| row.listed = false);
    }

    fn is_superseded_by_reply(&self, observation: &Observation<R>) -> bool {
        self.ahead.get(&observation.key).is_some_and(|version| *version >= observation.version)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn table() -> Table<u64> {
        Table::new(|record| vec![(record % 2).to_string().as_str().into()])
    }

    fn seen(key: &str, version: u64, record: Option<u64>) -> Observation<u64> {
        let content = record.map_or(Content::Nothing, Content::Record);
        Observation { key: key.into(), version: ResourceVersion(version), content }
    }

    fn record(table: &Table<u64>, key: &str) -> Option<u64> {
        table.get(key).map(|found| found.record)
    }

    #[test]
    fn a_relist_reports_only_differences_and_keeps_what_we_wrote_meanwhile() {
        let mut table = table();
        table.apply_event(seen("same", 1, Some(1)));
        table.apply_event(seen("gone", 2, Some(3)));
        table.begin_list();
        table.apply_reply(seen("written", 11, Some(5)));
        assert_eq!(table.apply_list_item(seen("same", 9, Some(1))), None);
        assert_eq!(table.end_list(ResourceVersion(10)), [Change { key: "gone".into(), old: Some(3), new: None }]);
        assert_eq!(table.lookup(&"1".into()).map(Key::as_str).collect::<Vec<_>>(), ["same", "written"]);
        assert_eq!(table.get("same").unwrap().version, ResourceVersion(9));
    }

    #[test]
    fn a_list_with_lower_versions_wins() {
        let mut table = table();
        table.apply_reply(seen("a", 100, Some(1)));
        table.begin_list();
        table.apply_list_item(seen("a", 5, Some(2)));
        table.end_list(ResourceVersion(5));
        table.apply_event(seen("a", 6, Some(3)));
        assert_eq!(record(&table, "a"), Some(3));
    }

    #[test]
    fn late_events_do_not_revive_an_object_whose_last_finalizer_we_removed() {
        let mut table = table();
        table.apply_event(seen("a", 1, Some(1)));
        table.apply_reply(seen("a", 3, Some(2)));
        table.apply_reply(seen("a", 3, None));
        assert_eq!(table.apply_event(seen("a", 2, Some(7))), None);
        assert_eq!(table.apply_event(seen("a", 3, Some(2))), None);
        assert_eq!(record(&table, "a"), None);
    }

    #[test]
    fn deletions_that_share_a_version_are_all_applied_and_a_watch_resumes_before_them() {
        let mut table = table();
        for (key, version) in [("a", 1), ("b", 2), ("c", 3)] {
            table.apply_event(seen(key, version, Some(version)));
        }
        for key in ["a", "b"] {
            assert!(table.apply_deletion(key.into(), ResourceVersion(7)).is_some());
            assert_eq!(table.complete(), ResourceVersion(3));
        }
        table.apply_deletion("c".into(), ResourceVersion(9));
        assert_eq!((table.iter().count(), table.complete()), (0, ResourceVersion(7)));

        table.apply_event(seen("a", 10, Some(1)));
        assert_eq!(table.apply_deletion("a".into(), ResourceVersion(7)), None, "a second watch repeats it");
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
                if reply.is_some() { table.apply_reply(at(index)) } else { table.apply_event(at(index)) };
                newest = newest.max(Some(index));
                prop_assert_eq!(record(&table, "a"), newest.and_then(|index| exists[index].then_some(index as u64 + 1)));
                prop_assert_eq!(table.index.len(), table.rows.len());
            }
        }
    }
}
