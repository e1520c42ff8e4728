//! The caches of the kinds that are watched.

use std::{collections::BTreeMap, sync::Arc};

use outrigger_common::{
    cluster::{Key, Object, store::Store},
    snapshot::{SnapshotClass, VolumeGroupSnapshot, VolumeGroupSnapshotContent, VolumeSnapshot, VolumeSnapshotContent},
    storage::{Node, PersistentVolume},
};

use crate::{
    family::Family,
    plan::Settings,
    records::{Cache, RawClaim, Record, index},
    resource::Resource,
};

pub struct Stores(BTreeMap<Resource, Arc<Store<Record>>>);

impl Stores {
    pub fn new(settings: &Settings) -> Self {
        let store_of = |resource| {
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
            let store = new(settings.serves_groups()).served_as(settings.kind(resource)).indexed(index::keys_of);
            (resource, Arc::new(store.if_forbidden("no snapshot is taken or deleted")))
        };
        Self(settings.watched().into_iter().map(store_of).collect())
    }

    /// None if the kind is not watched.
    pub fn of(&self, resource: Resource) -> Option<&Arc<Store<Record>>> {
        self.0.get(&resource)
    }

    pub fn all(&self) -> impl Iterator<Item = (Resource, &Arc<Store<Record>>)> {
        self.0.iter().map(|(resource, store)| (*resource, store))
    }

    pub fn keys(&self, resource: Resource) -> Vec<Key> {
        self.of(resource).map(|store| store.collect(|key, _| Some(key.clone()))).unwrap_or_default()
    }
}

fn store<O: Object + Into<Record>>(serves_groups: bool) -> Store<Record> {
    Store::new(move |object: O| object.into().for_cache(serves_groups))
}

impl Cache for Stores {
    fn get(&self, resource: Resource, key: &Key) -> Option<Record> {
        self.of(resource)?.get(key.as_str())
    }

    fn lookup(&self, resource: Resource, index_key: &Key) -> Vec<Key> {
        self.of(resource).map(|store| store.lookup(index_key)).unwrap_or_default()
    }
}
