//! The caches of the kinds that are watched.

use std::{collections::BTreeMap, sync::Arc};

use outrigger_common::{
    cluster::{
        Key, Kind, Object,
        store::{Informer, Store},
    },
    snapshot::{SnapshotClass, VolumeGroupSnapshot, VolumeGroupSnapshotContent, VolumeSnapshot, VolumeSnapshotContent},
    storage::{Node, PersistentVolume},
};

use crate::{
    family::Family,
    plan::{GroupApi, Settings},
    records::{Cache, RawClaim, Record, index},
    resource::Resource,
};

/// The stores, with the settings that say which there are. Both are replaced when groups come or go.
pub struct Stores {
    pub settings: Settings,
    /// Whether a claim's labels are kept, which only groups need.
    keeps_labels: bool,
    by_kind: BTreeMap<Resource, Arc<Store<Record>>>,
}

impl Stores {
    pub fn new(settings: Settings) -> Self {
        let keeps_labels = settings.groups != GroupApi::Absent;
        Self { settings, keeps_labels, by_kind: BTreeMap::new() }.with_groups(settings.groups)
    }

    /// The stores for another state of groups. Those that both states have are shared, and the others are empty.
    pub fn with_groups(&self, groups: GroupApi) -> Self {
        let settings = Settings { groups, ..self.settings };
        let mut by_kind = BTreeMap::new();
        for resource in settings.watched() {
            let store = self.of(resource).cloned().unwrap_or_else(|| self.new_store(resource, &settings));
            by_kind.insert(resource, store);
        }
        Self { settings, keeps_labels: self.keeps_labels, by_kind }
    }

    fn new_store(&self, resource: Resource, settings: &Settings) -> Arc<Store<Record>> {
        let new = match resource {
            Resource::Snapshot(Family::Single) => store::<VolumeSnapshot>,
            Resource::Snapshot(Family::Group) => store::<VolumeGroupSnapshot>,
            Resource::Content(Family::Single) => store::<VolumeSnapshotContent>,
            Resource::Content(Family::Group) => store::<VolumeGroupSnapshotContent>,
            Resource::Class(_) => store::<SnapshotClass>,
            Resource::Claim => store::<RawClaim>,
            Resource::Volume => store::<PersistentVolume>,
            Resource::Node => store::<Node>,
        };
        Arc::new(new(settings.kind(resource), self.keeps_labels).indexed(index::keys_of))
    }

    /// None if the kind is not watched.
    pub fn of(&self, resource: Resource) -> Option<&Arc<Store<Record>>> {
        self.by_kind.get(&resource)
    }

    pub fn all(&self) -> impl Iterator<Item = (Resource, &Arc<Store<Record>>)> {
        self.by_kind.iter().map(|(resource, store)| (*resource, store))
    }

    pub fn keys(&self, resource: Resource) -> Vec<Key> {
        self.of(resource).map(|store| store.collect(|key, _| Some(key.clone()))).unwrap_or_default()
    }
}

fn store<O: Object + Into<Record>>(kind: Kind, keeps_labels: bool) -> Store<Record> {
    Informer::all().served_as(&[kind]).subscribe(move |object: O| object.into().for_cache(keeps_labels))
}

impl Cache for Stores {
    fn get(&self, resource: Resource, key: &Key) -> Option<Record> {
        self.of(resource)?.get(key.as_str())
    }

    fn lookup(&self, resource: Resource, index_key: &Key) -> Vec<Key> {
        self.of(resource).map(|store| store.lookup(index_key)).unwrap_or_default()
    }
}
