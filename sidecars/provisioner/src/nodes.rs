//! The topology of the cluster's nodes, kept so that no claim has to scan them.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::{Context, bail, ensure};
use outrigger_common::{
    cluster::{
        Interner, Key, StringMap,
        store::{Change, Status, Store, SyncError, Synced},
    },
    storage::{CsiNode, Node},
};
use parking_lot::Mutex;

use crate::intent::topology::{Segment, Segments};

/// The one node that a provisioner with `--node-deployment` knows.
#[derive(Clone, Debug, PartialEq)]
pub struct LocalNode {
    pub name: String,
    pub segment: Option<Segment>,
}

/// Most labels are the same on many nodes.
pub type NodeLabels = Arc<[Arc<(String, String)>]>;
type Keys = Arc<Vec<String>>;
/// None if the CSINode does not list the driver.
pub type NodeKeys = Option<Keys>;

/// Shows that an absence of a Node or a CSINode is real. With `--node-deployment` there are no stores to prove.
pub type SyncedNodes = Option<(Synced<()>, Synced<()>)>;

pub struct Nodes {
    pub labels: Arc<Store<NodeLabels>>,
    pub keys: Arc<Store<NodeKeys>>,
    local: Option<LocalNode>,
    /// How many nodes have registered each set of keys.
    census: Mutex<BTreeMap<Keys, usize>>,
    /// The cluster's segments by set of keys, until a node's labels change.
    clusters: Mutex<HashMap<Vec<String>, Arc<Segments>>>,
}

impl Nodes {
    pub fn new(driver: Arc<str>, local: Option<LocalNode>) -> Self {
        let (pairs, sets) = (Interner::default(), Interner::default());
        let labels = Store::new(move |node: Node| {
            Some(node.metadata.labels.into_iter().map(|pair| pairs.share(pair)).collect())
        });
        let keys = Store::new(move |node: CsiNode| {
            Some(node.into_driver(&driver).map(|mut driver| {
                driver.topology_keys.sort_unstable();
                sets.share(driver.topology_keys)
            }))
        });
        let (labels, keys) = (labels.starting_from_cache().into(), keys.starting_from_cache().into());
        Self { labels, keys, local, census: Mutex::default(), clusters: Mutex::default() }
    }

    pub async fn sync(&self) -> Result<SyncedNodes, SyncError> {
        if self.local.is_some() {
            return Ok(None);
        }
        tokio::try_join!(self.labels.sync(|_| ()), self.keys.sync(|_| ())).map(Some)
    }

    pub fn labels_changed(&self) {
        self.clusters.lock().clear();
    }

    pub fn keys_changed(&self, Change { old, new, .. }: &Change<NodeKeys>) {
        let [old, new] = [old, new].map(|keys| keys.clone().flatten().filter(|keys| !keys.is_empty()));
        let mut census = self.census.lock();
        if let Some((keys, count @ 2..)) = old.and_then(|old| census.remove_entry(&old)) {
            census.insert(keys, count - 1);
        }
        if let Some(keys) = new {
            *census.entry(keys).or_default() += 1;
        }
    }

    /// The nodes that have the driver, or may have.
    pub fn names(&self) -> Vec<Key> {
        self.local
            .as_ref()
            .map_or_else(|| self.keys.collect(|name, _| Some(name.clone())), |local| vec![local.name.as_str().into()])
    }

    /// Whether a node is known to have no CSINode, and if so whether its Node exists.
    pub fn lacks_csi_node(&self, name: &str) -> Option<bool> {
        (self.local.is_none() && self.check_access().is_ok() && self.keys.get(name).is_none())
            .then(|| self.labels.get(name).is_some())
    }

    /// Empty for a node on which the driver has registered no keys.
    pub fn segment(&self, name: &str) -> anyhow::Result<Segment> {
        if let Some(local) = &self.local {
            return Ok(local.segment.clone().unwrap_or_default());
        }
        self.check_access()?;
        let keys = self.keys.get(name).flatten().with_context(|| format!("no CSINode {name:?} lists the driver"))?;
        let labels = self.labels.get(name).with_context(|| format!("the Node {name:?} does not exist"))?;
        pick(&labels, &keys).map_err(|key| anyhow::anyhow!("the Node {name:?} lacks the topology label {key}"))
    }

    /// The values of the selected node's keys, or else of the most common keys, on every node that has them all.
    pub fn cluster(&self, selected: Option<&Segment>) -> anyhow::Result<Arc<Segments>> {
        if let Some(local) = &self.local {
            return Ok(Segments::new(local.segment.iter().cloned().collect()));
        }
        self.check_access()?;
        let most_common = || self.census.lock().iter().max_by_key(|(_, count)| **count).map(|(keys, _)| keys.to_vec());
        let Some(keys) = selected.map(Segment::keys).or_else(most_common) else {
            bail!("no CSINode lists topology keys for the driver")
        };
        let gather = |keys: &Vec<String>| Segments::new(self.labels.collect(|_, labels| pick(labels, keys).ok()));
        Ok(self.clusters.lock().entry(keys).or_insert_with_key(gather).clone())
    }

    fn check_access(&self) -> anyhow::Result<()> {
        ensure!(
            [self.labels.status(), self.keys.status()] == [Status::Ready; 2],
            "the provisioner cannot list Nodes and CSINodes"
        );
        Ok(())
    }
}

/// Fails with the key that is missing.
fn pick<'a>(labels: &NodeLabels, keys: &'a [String]) -> Result<Segment, &'a String> {
    let pair = |key: &'a String| labels.iter().find(|pair| pair.0 == *key).map(|pair| (**pair).clone()).ok_or(key);
    keys.iter().map(pair).collect::<Result<StringMap, _>>().map(Segment::from)
}
