//! A process's cache. The watch on each kind lags by its own amount, and replies are ahead of it.

use std::collections::BTreeMap;

use serde_json::Value;
use snapshot_controller::resource::{Resource, Target};

use crate::api::{Api, is_finalized, version};

/// A record before and after a change.
pub type Changed<R> = (Target, Option<R>, Option<R>);

type Reducer<R> = fn(Resource, &Value) -> Option<R>;

pub struct Mirror<R> {
    reduce: Reducer<R>,
    pub records: BTreeMap<Target, R>,
    versions: BTreeMap<Target, usize>,
    /// How much of the API server's log each watch has delivered.
    positions: BTreeMap<Resource, usize>,
}

impl<R: Clone> Mirror<R> {
    pub fn list(api: &Api, resources: &[Resource], reduce: Reducer<R>) -> Self {
        let positions = resources.iter().map(|resource| (*resource, api.log.len())).collect();
        let mut mirror = Self { reduce, records: BTreeMap::new(), versions: BTreeMap::new(), positions };
        for (target, object) in &api.objects {
            mirror.observe(target, Some(object));
        }
        mirror
    }

    /// Delivers the next watch event of a kind. None if there is none.
    pub fn advance(&mut self, api: &Api, resource: Resource) -> Option<Changed<R>> {
        let position = self.positions.get_mut(&resource)?;
        let found = api.log[*position..].iter().position(|change| change.target.resource == resource);
        *position = found.map_or(api.log.len(), |offset| *position + offset + 1);
        let change = found.map(|_| &api.log[*position - 1])?;
        Some(self.observe(&change.target, Some(&change.object)))
    }

    /// Takes an object, unless a newer version is known. None says that it was not found.
    pub fn observe(&mut self, target: &Target, object: Option<&Value>) -> Changed<R> {
        let (old, known) = (self.records.get(target).cloned(), self.versions.entry(target.clone()).or_default());
        if !self.positions.contains_key(&target.resource) || object.is_some_and(|object| version(object) <= *known) {
            return (target.clone(), old.clone(), old);
        }
        *known = object.map_or(*known, version);
        let new = object.filter(|object| !is_finalized(object)).and_then(|it| (self.reduce)(target.resource, it));
        match &new {
            Some(record) => self.records.insert(target.clone(), record.clone()),
            None => self.records.remove(target),
        };
        (target.clone(), old, new)
    }
}
