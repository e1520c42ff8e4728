//! The topology segments that have nodes. A node's change costs the same in a cluster of any size.

use std::{collections::HashMap, sync::Arc};

use outrigger_common::cluster::Key;

use crate::intent::topology::{Segment, Segments};

#[derive(Default)]
pub struct SegmentIndex {
    /// The ID of each node's segment.
    by_node: HashMap<Key, Key>,
    by_id: HashMap<Key, Entry>,
    /// The answers of [`Self::requisite`], until a segment comes or goes.
    requisites: HashMap<Option<Vec<String>>, Arc<Segments>>,
}

struct Entry {
    segment: Arc<Segment>,
    nodes: usize,
}

/// The IDs of the segment that has got its first node, and of the one that has lost its last.
#[derive(Debug, Default, PartialEq)]
pub struct SegmentChange {
    pub added: Option<Key>,
    pub removed: Option<Key>,
}

impl SegmentIndex {
    /// Moves a node into `segment`, or out of all.
    pub fn set(&mut self, node: &Key, segment: Option<Segment>) -> SegmentChange {
        let mut change = SegmentChange::default();
        let old = self.by_node.remove(node);
        if let Some(segment) = segment {
            let id = segment.id();
            let entry = self.by_id.entry(id.clone()).or_insert_with(|| Entry { segment: segment.into(), nodes: 0 });
            entry.nodes += 1;
            if entry.nodes == 1 {
                change.added = Some(id.clone());
            }
            self.by_node.insert(node.clone(), id);
        }
        if let Some(id) = old
            && let Some(entry) = self.by_id.get_mut(&id)
        {
            entry.nodes -= 1;
            if entry.nodes == 0 {
                self.by_id.remove(&id);
                change.removed = Some(id);
            }
        }
        if change != SegmentChange::default() {
            self.requisites.clear();
        }
        change
    }

    pub fn get(&self, id: &str) -> Option<Arc<Segment>> {
        self.by_id.get(id).map(|entry| entry.segment.clone())
    }

    pub fn ids(&self) -> Vec<Key> {
        self.by_id.keys().cloned().collect()
    }

    /// The segments that `CreateVolume` is offered. Given the selected node's `keys`, they are the values of those keys
    /// on each node that has registered them all. Otherwise each node counts with the keys that it has registered.
    pub fn requisite(&mut self, keys: Option<Vec<String>>) -> Arc<Segments> {
        let segments = self.by_id.values().map(|entry| &*entry.segment).filter(|segment| !segment.is_empty());
        let list = self.requisites.entry(keys).or_insert_with_key(|keys| match keys {
            Some(keys) => Segments::new(segments.filter_map(|segment| segment.narrowed_to(keys)).collect()),
            None => Segments::new(segments.cloned().collect()),
        });
        list.clone()
    }
}

#[cfg(test)]
mod tests {
    use outrigger_common::cluster::StringMap;

    use super::*;

    fn segment(text: &str) -> Segment {
        let pairs = text.split(',').filter_map(|pair| pair.split_once('='));
        pairs.map(|(key, value)| (key.into(), value.into())).collect::<StringMap>().into()
    }

    fn requisite(index: &mut SegmentIndex, keys: Option<&[&str]>) -> String {
        let keys = keys.map(|keys| keys.iter().map(|key| (*key).into()).collect());
        index.requisite(keys).list.iter().map(Segment::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_node_counts_only_for_the_keys_that_it_has_registered() {
        let mut index = SegmentIndex::default();
        for (node, text) in [("a", "r=1,z=a"), ("b", "r=1,z=b"), ("c", "r=1,z=b"), ("d", "r=2"), ("e", "")] {
            index.set(&node.into(), Some(segment(text)));
        }
        assert_eq!(requisite(&mut index, None), "r=2 r=1,z=a r=1,z=b");
        assert_eq!(requisite(&mut index, Some(&["r", "z"])), "r=1,z=a r=1,z=b");
        assert_eq!(requisite(&mut index, Some(&["r"])), "r=1 r=2");
    }

    #[test]
    fn the_list_is_built_again_only_when_a_segment_comes_or_goes() {
        let mut index = SegmentIndex::default();
        for (node, text, added, removed, expected) in [
            ("a", Some("z=a"), Some("z=a"), None, "z=a"),
            ("a", Some("z=a"), None, None, "z=a"),
            ("b", Some("z=a"), None, None, "z=a"),
            ("a", Some("z=b"), Some("z=b"), None, "z=a z=b"),
            ("b", Some("r=1,z=a"), Some("r=1,z=a"), Some("z=a"), "z=b r=1,z=a"),
            ("a", None, None, Some("z=b"), "r=1,z=a"),
            ("a", None, None, None, "r=1,z=a"),
        ] {
            let before = index.requisite(None);
            let change = index.set(&node.into(), text.map(segment));
            assert_eq!(change, SegmentChange { added: added.map(Key::from), removed: removed.map(Key::from) });
            assert_eq!(requisite(&mut index, None), expected);
            assert_eq!(Arc::ptr_eq(&before, &index.requisite(None)), added.or(removed).is_none());
        }
    }
}
