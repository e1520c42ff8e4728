//! Looks objects up without I/O. What has not been read is unknown, never absent, and is noted as wanted.

use std::collections::BTreeSet;

use jiff::Timestamp;
use outrigger_common::cluster::Key;

use super::{
    records::{Failure, Meta},
    store::{Cluster, Read, Record},
};
use crate::name::{Name, Resource};

#[derive(Clone, Copy)]
pub enum Lookup<T> {
    Found(T),
    Absent,
    Unknown,
}

impl<T> Lookup<T> {
    pub fn found(self) -> Option<T> {
        if let Self::Found(record) = self { Some(record) } else { None }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }
}

pub struct View<'a> {
    pub cluster: &'a Cluster,
    pub now: Timestamp,
    /// The reads that have not been made yet, and those that have failed.
    pub wanted: BTreeSet<Read>,
}

impl<'a> View<'a> {
    pub fn new(cluster: &'a Cluster, now: Timestamp) -> Self {
        Self { cluster, now, wanted: BTreeSet::new() }
    }

    /// Whether `read` has been answered. If not, it is wanted.
    pub fn has_read(&mut self, read: Read) -> bool {
        match self.cluster.outcome(&read) {
            Some((_, None)) => return true,
            Some((failed, Some(_))) => self.wanted.insert(failed.clone()),
            None => self.wanted.insert(read),
        };
        false
    }

    pub fn has_listed(&mut self, resource: Resource, namespace: &str) -> bool {
        self.has_read(Read::List(resource, namespace.into()))
    }

    pub fn get<R: Record>(&mut self, key: &Key) -> Lookup<&'a R> {
        match self.cluster.all::<R>().get(key) {
            Some(record) => Lookup::Found(record),
            None => self.missing(R::RESOURCE.named(key)),
        }
    }

    /// For the kinds that have no record.
    pub fn exists(&mut self, name: Name) -> Lookup<()> {
        if self.cluster.has(&name) { Lookup::Found(()) } else { self.missing(name) }
    }

    fn missing<T>(&mut self, name: Name) -> Lookup<T> {
        if self.has_read(Read::Object(name)) { Lookup::Absent } else { Lookup::Unknown }
    }

    /// The objects in `namespace` that refer to `target`. None if they are unknown.
    pub fn referring<R: Record>(&mut self, target: &Key, namespace: &str) -> Option<Vec<(&'a Key, &'a R)>> {
        let cluster = self.cluster;
        let record = |key: &'a Key| Some((key, &**cluster.all::<R>().get(key)?));
        self.has_listed(R::RESOURCE, namespace)
            .then(|| cluster.referring(R::RESOURCE, target).filter_map(record).collect())
    }

    /// The object's latest warning with one of `reasons`.
    pub fn warning(&mut self, object: &Name, meta: &Meta, reasons: &[&str]) -> Option<&'a Failure> {
        let namespace = if object.resource.kind().namespaced { object.key.namespace() } else { "default" };
        self.has_listed(Resource::Event, namespace);
        let warnings = self.cluster.warnings(meta.uid).iter().filter(|(reason, _)| reasons.contains(&reason.as_str()));
        warnings.map(|(_, failure)| failure).max_by_key(|failure| failure.time)
    }
}
