//! The records that have been read, and which reads they came from.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;
use k8s_openapi::api::{core::v1 as core, storage::v1 as storage};
use outrigger_common::{
    cluster::{
        Key, ObjectMeta,
        api::{ApiError, Encoded},
        fingerprint,
    },
    storage::{CsiNode, StorageClass},
};
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    pod::Pod,
    records::{Attachment, Capacity, Claim, Content, Failure, Lease, Node, Shared, Snapshot, Text, Volume},
};
use crate::name::{Name, Resource};

/// One request for objects. An empty namespace stands for all.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Read {
    Object(Name),
    List(Resource, String),
    /// Lists all pods, and keeps those that [`Pod::may_be_stuck`].
    TroubledPods(String),
}

impl Read {
    pub fn resource(&self) -> Resource {
        match self {
            Self::Object(Name { resource, .. }) | Self::List(resource, _) => *resource,
            Self::TroubledPods(_) => Resource::Pod,
        }
    }

    pub fn namespace(&self) -> &str {
        match self {
            Self::Object(name) => name.key.namespace(),
            Self::List(_, namespace) | Self::TroubledPods(namespace) => namespace,
        }
    }
}

/// An object as it arrives: from the API server, or from a test.
pub trait Decode {
    fn decode<T: DeserializeOwned>(&self) -> Result<T, ApiError>;
}

impl Decode for Encoded<'_> {
    fn decode<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        Encoded::decode(self)
    }
}

impl Decode for serde_json::Value {
    fn decode<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        Ok(outrigger_common::cluster::decode_json(self.to_string().as_bytes())?)
    }
}

/// The records are boxed, because half of a tree's slots are empty.
pub type Table<R> = BTreeMap<Key, Box<R>>;

pub trait Record: Sized {
    const RESOURCE: Resource;

    fn table(cluster: &Cluster) -> &Table<Self>;
}

macro_rules! records {
    ($($record:ty: $resource:ident in $table:ident,)*) => {$(
        impl Record for $record {
            const RESOURCE: Resource = Resource::$resource;

            fn table(cluster: &Cluster) -> &Table<Self> {
                &cluster.$table
            }
        }
    )*};
}

records! {
    Pod: Pod in pods,
    Claim: Claim in claims,
    Volume: Volume in volumes,
    Attachment: Attachment in attachments,
    Snapshot: Snapshot in snapshots,
    Content: Content in contents,
    StorageClass: Class in classes,
    Capacity: Capacity in capacities,
    Node: Node in nodes,
    Lease: Lease in leases,
}

#[derive(Default)]
pub struct Cluster {
    pods: Table<Pod>,
    claims: Table<Claim>,
    volumes: Table<Volume>,
    attachments: Table<Attachment>,
    snapshots: Table<Snapshot>,
    contents: Table<Content>,
    classes: Table<StorageClass>,
    capacities: Table<Capacity>,
    nodes: Table<Node>,
    leases: Table<Lease>,
    /// The objects of which only the existence matters.
    others: BTreeSet<Name>,
    /// For finding the objects that refer to a key: their kind, that key, and their own.
    references: BTreeSet<(Resource, Key, Key)>,
    /// The last warning of each reason, by the fingerprint of its object's UID.
    unfinished_volumes: BTreeMap<Key, Failure>,
    warnings: HashMap<u64, Vec<(Text, Failure)>>,
    /// Each read that has been made, with its error if it failed.
    reads: BTreeMap<Read, Option<String>>,
    shared: Shared,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WithStatus<S> {
    status: S,
}

#[derive(Deserialize)]
struct WithMetadata {
    metadata: ObjectMeta,
}

impl Cluster {
    /// Keeps the record of an object. One that does not decode counts as a failed read of it.
    pub fn insert(&mut self, resource: Resource, object: &impl Decode) {
        let metadata = object.decode::<WithMetadata>().map(|it| it.metadata);
        let key = metadata.as_ref().map(ObjectMeta::key).unwrap_or_default();
        if let Err(error) = metadata.and_then(|metadata| self.reduce(resource, &key, &metadata, object)) {
            self.record(Read::Object(resource.named(&key)), Some(error.to_string()));
        }
    }

    /// Like [`Self::insert`], but passes over a pod that cannot be stuck.
    pub fn insert_if_troubled(&mut self, pod: &impl Decode) {
        if !pod.decode().is_ok_and(|pod| !Pod::of(pod, &self.shared).may_be_stuck()) {
            self.insert(Resource::Pod, pod);
        }
    }

    /// Notes that an object exists without decoding it, which is all that is done with a Secret.
    pub fn insert_name(&mut self, name: Name) {
        self.others.insert(name);
    }

    fn reduce(
        &mut self,
        resource: Resource,
        key: &Key,
        meta: &ObjectMeta,
        object: &impl Decode,
    ) -> Result<(), ApiError> {
        fn put<R>(table: &mut Table<R>, key: &Key, record: R) {
            table.insert(key.clone(), record.into());
        }
        let shared = &self.shared;
        let mut refers_to = |target: &Key| {
            self.references.insert((resource, target.clone(), key.clone()));
        };
        match resource {
            Resource::Pod => {
                let pod = Pod::of(object.decode()?, shared);
                pod.claims.iter().for_each(refers_to);
                put(&mut self.pods, key, pod);
            }
            Resource::Claim => {
                let claim = Claim::of(object.decode()?, shared);
                claim.source().into_iter().for_each(|source| refers_to(&source.key));
                put(&mut self.claims, key, claim);
            }
            Resource::Volume => {
                let volume = Volume::of(object.decode()?, &object.decode::<WithStatus<_>>()?.status, shared);
                put(&mut self.volumes, key, volume);
            }
            Resource::Attachment => {
                let attachment = Attachment::of(meta, object.decode()?, shared);
                attachment.volume.iter().for_each(refers_to);
                put(&mut self.attachments, key, attachment);
            }
            Resource::Snapshot => {
                let snapshot = Snapshot::of(object.decode()?, shared);
                snapshot.claim.iter().for_each(refers_to);
                put(&mut self.snapshots, key, snapshot);
            }
            Resource::Content => put(&mut self.contents, key, Content::of(object.decode()?, shared)),
            Resource::Class => put(&mut self.classes, key, object.decode()?),
            Resource::Capacity => {
                let capacity: storage::CSIStorageCapacity = object.decode()?;
                refers_to(&capacity.storage_class_name.as_str().into());
                put(&mut self.capacities, key, Capacity::of(capacity));
            }
            Resource::Node => {
                put(&mut self.nodes, key, Node::of(meta, object.decode::<WithStatus<_>>()?.status, shared));
            }
            Resource::CsiNode => {
                let drivers = object.decode::<CsiNode>()?.spec.drivers;
                drivers.iter().for_each(|driver| refers_to(&driver.name.as_str().into()));
                self.others.insert(resource.named(key));
            }
            Resource::Lease if meta.namespace == "kube-node-lease" => {}
            Resource::Lease => {
                refers_to(&key.name().into());
                put(&mut self.leases, key, Lease::of(object.decode()?));
            }
            Resource::Event => self.keep_warning(object.decode()?),
            Resource::SnapshotClass | Resource::AttributesClass | Resource::Driver | Resource::Secret => {
                self.others.insert(resource.named(key));
            }
        }
        Ok(())
    }

    fn keep_warning(&mut self, event: core::Event) {
        let repeated = event.series.and_then(|series| series.last_observed_time);
        let time: Option<Timestamp> =
            event.last_timestamp.map(|it| it.0).or(repeated.or(event.event_time).map(|it| it.0));
        let [reason, message] = [event.reason, event.message].map(|text| self.shared.text(&text.unwrap_or_default()));
        if *reason == "UnfinishedVolume" {
            let (name, failure) =
                (event.involved_object.name.unwrap_or_default(), Failure { message: message.clone(), time });
            let kept = self.unfinished_volumes.entry(name.as_str().into()).or_insert_with(|| failure.clone());
            if kept.time < time {
                *kept = failure;
            }
        }
        let kept = self.warnings.entry(fingerprint(event.involved_object.uid.unwrap_or_default())).or_default();
        if !kept.iter().any(|(known, failure)| *known == reason && failure.time > time) {
            kept.retain(|(known, _)| *known != reason);
            kept.reserve_exact(1);
            kept.push((reason, Failure { message, time }));
        }
    }

    pub fn record(&mut self, read: Read, error: Option<String>) {
        self.reads.insert(read, error);
    }

    /// The read that answers `read`, with its error if it failed. None if no such read has been made.
    pub fn outcome(&self, read: &Read) -> Option<(&Read, Option<&str>)> {
        let lists = [read.namespace(), ""].map(|namespace| Read::List(read.resource(), namespace.into()));
        let (made, error) = std::iter::once(read).chain(&lists).find_map(|read| self.reads.get_key_value(read))?;
        Some((made, error.as_deref()))
    }

    /// The objects that were listed and did not decode, and any other failed read of one object.
    pub fn failed_objects(&self) -> impl Iterator<Item = &Read> {
        self.reads.iter().filter(|(read, error)| matches!(read, Read::Object(_)) && error.is_some()).map(|it| it.0)
    }

    pub fn all<R: Record>(&self) -> &Table<R> {
        R::table(self)
    }

    pub fn has(&self, name: &Name) -> bool {
        self.others.contains(name)
    }

    /// The names that are known of a kind for which only existence matters.
    pub fn names(&self, resource: Resource) -> impl Iterator<Item = &Key> {
        let from = self.others.range(resource.named(&Key::default())..);
        from.take_while(move |name| name.resource == resource).map(|name| &name.key)
    }

    pub fn referring(&self, resource: Resource, target: &Key) -> impl Iterator<Item = &Key> + use<'_> {
        let (from, target) = (self.references.range((resource, target.clone(), Key::default())..), target.clone());
        from.take_while(move |it| (it.0, &it.1) == (resource, &target)).map(|it| &it.2)
    }

    pub fn refers(&self, referrer: &Name, target: &Key) -> bool {
        self.references.contains(&(referrer.resource, target.clone(), referrer.key.clone()))
    }

    /// The latest warning `UnfinishedVolume` for each name of a PV.
    pub fn unfinished_volumes(&self) -> &BTreeMap<Key, Failure> {
        &self.unfinished_volumes
    }

    pub fn warnings(&self, uid: u64) -> &[(Text, Failure)] {
        self.warnings.get(&uid).map_or(&[], Vec::as_slice)
    }
}
