//! Which CSIStorageCapacity objects should exist and which do, as far as the caches know.

use std::sync::Arc;

use outrigger_common::{
    cluster::{
        Key,
        store::{Store, SyncError, Synced},
    },
    storage::StorageClass,
};

use super::{
    plan::Cached,
    record::{CapacityRecord, Target},
};
use crate::nodes::Nodes;

/// The StorageClasses whose capacity is published.
#[derive(Clone)]
pub struct PublishedClasses {
    pub store: Arc<Store<Arc<StorageClass>>>,
    pub driver: Arc<str>,
    pub for_immediate_binding: bool,
}

impl PublishedClasses {
    pub fn get(&self, name: &str) -> Option<Arc<StorageClass>> {
        self.store.get(name).filter(|class| self.includes(class))
    }

    pub fn names(&self) -> Vec<Key> {
        self.store.collect(|name, class| self.includes(class).then(|| name.clone()))
    }

    /// Proves whether the StorageClass `name` is one of them.
    pub async fn sync(&self, name: &str) -> Result<Synced<bool>, SyncError> {
        self.store.sync_object(name, |class| class.is_some_and(|class| self.includes(&class))).await
    }

    fn includes(&self, class: &StorageClass) -> bool {
        class.provisioner == *self.driver && (class.waits_for_consumer() || self.for_immediate_binding)
    }
}

pub struct Inventory {
    pub classes: PublishedClasses,
    pub nodes: Arc<Nodes>,
    pub objects: Arc<Store<CapacityRecord>>,
}

impl Inventory {
    pub fn wants(&self, target: &Target) -> bool {
        self.classes.get(target.class()).is_some() && self.nodes.segment(target.segment()).is_some()
    }

    /// The object that stands for a target. Among duplicates it is the first by name.
    pub fn object_for(&self, target: &Target) -> Option<(Key, CapacityRecord)> {
        let key = self.objects.lookup(&target.0).into_iter().next()?;
        let record = self.objects.get(key.as_str())?;
        Some((key, record))
    }

    pub fn look_up<'a>(&self, key: &Key, target: Option<&'a Target>) -> Cached<'a> {
        Cached {
            target,
            is_duplicate: target.is_some_and(|it| self.objects.lookup(&it.0).first().is_some_and(|first| first != key)),
            has_class: target.is_some_and(|it| self.classes.get(it.class()).is_some()),
            has_segment: target.is_some_and(|it| self.nodes.segment(it.segment()).is_some()),
        }
    }

    pub fn survey(&self) -> Survey {
        let mut survey = Survey::default();
        for (key, target) in self.objects.collect(|key, record| Some((key.clone(), record.target.clone()))) {
            if self.look_up(&key, target.as_ref()).is_wanted() {
                survey.wanted += 1;
            } else {
                survey.obsolete.push(key);
            }
        }
        survey
    }
}

/// The cached objects: how many are wanted, and the keys of the others.
#[derive(Default)]
pub struct Survey {
    pub wanted: usize,
    pub obsolete: Vec<Key>,
}
