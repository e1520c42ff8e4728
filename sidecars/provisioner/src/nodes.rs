//! The topology of the cluster's nodes, from their Node and CSINode objects.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
};

use outrigger_common::{
    cluster::{
        Interner, Key, StringMap,
        store::{Informer, Record, Status, Store, SyncError, Synced},
    },
    storage::{CsiNode, Node},
};
use parking_lot::Mutex;

use crate::{
    intent::topology::{Segment, Segments},
    segment_index::{SegmentChange, SegmentIndex},
};

/// The one node that a provisioner with `--node-deployment` knows.
#[derive(Clone, Debug, PartialEq)]
pub struct LocalNode {
    pub name: String,
    pub segment: Option<Segment>,
}

/// A Node's labels. Most are the same on many Nodes, so they are shared.
type NodeLabels = Arc<[Arc<(String, String)>]>;
/// The driver's topology keys in a CSINode, or None if it does not list the driver.
type NodeKeys = Option<Arc<Vec<String>>>;

/// Proves that the stores of Nodes and CSINodes are current. With `--node-deployment` there are no such stores.
pub type SyncedNodes = Option<(Synced<()>, Synced<()>)>;

/// Why a node is in no segment.
#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error("the provisioner cannot list Nodes and CSINodes")]
    NotListed,
    #[error(transparent)]
    Undecodable(#[from] SyncError),
    #[error("the node {node:?} has no CSINode")]
    NoCsiNode { node: String, node_exists: bool },
    #[error("no CSINode {0:?} lists the driver")]
    NoDriver(String),
    #[error("the Node {0:?} does not exist")]
    NoNode(String),
    #[error("the Node {node:?} lacks the topology label {key}")]
    NoLabel { node: String, key: String },
}

pub struct Nodes {
    /// The store of Nodes.
    pub labels: Arc<Store<NodeLabels>>,
    /// The store of CSINodes.
    pub keys: Arc<Store<NodeKeys>>,
    local: Option<LocalNode>,
    index: Mutex<SegmentIndex>,
}

impl Nodes {
    pub fn new(driver: Arc<str>, local: Option<LocalNode>) -> Self {
        let (pairs, key_sets) = (Interner::default(), Interner::default());
        let labels = Informer::all().starting_from_cache().subscribe(move |node: Node| {
            Some(node.metadata.labels.into_iter().map(|pair| pairs.share(pair)).collect())
        });
        let keys = Informer::all().starting_from_cache().subscribe(move |node: CsiNode| {
            Some(node.into_driver(&driver).map(|mut driver| {
                driver.topology_keys.sort_unstable();
                key_sets.share(driver.topology_keys)
            }))
        });
        let mut index = SegmentIndex::default();
        if let Some(local) = &local {
            index.set(&local.name.as_str().into(), Some(local.segment.clone().unwrap_or_default()));
        }
        Self { labels: labels.into(), keys: keys.into(), local, index: index.into() }
    }

    /// Must be called after each change to a Node or a CSINode.
    pub fn reindex(&self, name: &Key) -> SegmentChange {
        let segment = self.cached_segment_of(name.as_str()).ok();
        self.index.lock().set(name, segment)
    }

    /// The segment with this [`Segment::id`], if a node is in it.
    pub fn segment(&self, id: &str) -> Option<Arc<Segment>> {
        self.index.lock().get(id)
    }

    pub fn segment_ids(&self) -> Vec<Key> {
        self.index.lock().ids()
    }

    /// It is empty for a node on which the driver has registered no keys.
    pub fn segment_of(&self, name: &str) -> Result<Segment, NodeError> {
        if let Some(local) = &self.local {
            return Ok(local.segment.clone().unwrap_or_default());
        }
        self.check_listed()?;
        self.keys.check_decodes(name)?;
        self.labels.check_decodes(name)?;
        self.cached_segment_of(name)
    }

    /// The cluster's segments, as [`SegmentIndex::requisite`] gives them for the `selected` node's segment.
    pub fn requisite(&self, selected: Option<&Segment>) -> Result<Arc<Segments>, NodeError> {
        self.check_listed()?;
        Ok(self.index.lock().requisite(selected.map(Segment::keys)))
    }

    /// Proves what the stores hold of one node. Another node that does not decode is no obstacle.
    pub async fn sync_node(&self, name: &str) -> Result<SyncedNodes, SyncError> {
        if self.local.is_some() {
            return Ok(None);
        }
        tokio::try_join!(self.labels.sync_object(name, drop), self.keys.sync_object(name, drop)).map(Some)
    }

    /// Proves which segments have nodes. It fails while a Node or a CSINode does not decode, since that may be in any.
    pub async fn sync_segments(&self) -> Result<SyncedSegments, SyncError> {
        if self.local.is_some() {
            return Ok(SyncedSegments(self.segment_ids().into_iter().collect()));
        }
        let (labels, keys) = tokio::try_join!(self.labels.sync(snapshot), self.keys.sync(snapshot))?;
        Ok(SyncedSegments::new(&labels, &keys))
    }

    fn cached_segment_of(&self, name: &str) -> Result<Segment, NodeError> {
        segment_of(name, self.labels.get(name).as_ref(), self.keys.get(name).as_ref())
    }

    fn check_listed(&self) -> Result<(), NodeError> {
        let is_listed = self.labels.status() == Status::Ready && self.keys.status() == Status::Ready;
        if is_listed || self.local.is_some() { Ok(()) } else { Err(NodeError::NotListed) }
    }
}

/// The IDs of all segments that have nodes. Only [`Nodes::sync_segments`] makes one.
pub struct SyncedSegments(HashSet<Key>);

impl SyncedSegments {
    fn new(labels: &Synced<HashMap<Key, NodeLabels>>, keys: &Synced<HashMap<Key, NodeKeys>>) -> Self {
        let mut ids = HashSet::new();
        for (name, keys) in keys.iter() {
            if let Ok(segment) = segment_of(name.as_str(), labels.get(name), Some(keys)) {
                ids.insert(segment.id());
            }
        }
        Self(ids)
    }

    #[cfg(test)]
    pub fn assume(id: &str) -> Self {
        Self([id.into()].into())
    }

    pub fn contains(&self, id: &str) -> bool {
        self.0.contains(id)
    }
}

fn snapshot<R: Record>(store: &Store<R>) -> HashMap<Key, R> {
    store.collect(|name, record| Some((name.clone(), record.clone()))).into_iter().collect()
}

/// Gives the keys in a node's CSINode the values of its Node's labels.
fn segment_of(name: &str, labels: Option<&NodeLabels>, keys: Option<&NodeKeys>) -> Result<Segment, NodeError> {
    let keys = keys.ok_or_else(|| NodeError::NoCsiNode { node: name.into(), node_exists: labels.is_some() })?;
    let keys = keys.as_ref().ok_or_else(|| NodeError::NoDriver(name.into()))?;
    let labels = labels.ok_or_else(|| NodeError::NoNode(name.into()))?;
    let mut segment = StringMap::new();
    for key in keys.iter() {
        let Some(label) = labels.iter().find(|label| label.0 == *key) else {
            return Err(NodeError::NoLabel { node: name.into(), key: key.clone() });
        };
        segment.insert(key.clone(), label.1.clone());
    }
    Ok(segment.into())
}
