//! etcd: every state that the objects have had, with UIDs, versions, finalizers and deletion timestamps.

use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use super::object::{Kind, NAMESPACE, Object, State};

/// One write, or a restore. Its index in the log is its position.
pub struct Change {
    pub state: State,
    /// The store's version. It goes back at some restores, which a position never does.
    pub version: u64,
    /// What was written. A restore has none.
    pub object: Option<Arc<Object>>,
    /// The write has removed the object.
    pub is_removal: bool,
}

pub struct Store {
    pub log: Vec<Change>,
    /// The position of the latest restore. No list or watch reaches back beyond it.
    pub restored_at: usize,
    uids: u32,
}

impl Store {
    pub fn new() -> Self {
        let start = Change { state: State::default(), version: 1, object: None, is_removal: false };
        Self { log: vec![start], restored_at: 0, uids: 0 }
    }

    pub fn position(&self) -> usize {
        self.log.len() - 1
    }

    pub fn version(&self) -> u64 {
        self.log[self.position()].version
    }

    pub fn now(&self) -> &State {
        &self.log[self.position()].state
    }

    /// Whether `holds` was true at any moment from `position` until now.
    pub fn ever_since(&self, position: usize, holds: impl Fn(&State) -> bool) -> bool {
        self.log[position..].iter().rev().any(|change| holds(&change.state))
    }

    /// Every version of every object, oldest first.
    pub fn written(&self) -> impl DoubleEndedIterator<Item = &Arc<Object>> {
        self.log.iter().filter_map(|change| change.object.as_ref())
    }

    pub fn get(&self, kind: Kind, name: &str) -> Option<Arc<Object>> {
        self.now().get(kind, name).cloned()
    }

    pub fn all(&self, kind: Kind) -> Vec<Arc<Object>> {
        self.now().all(kind).cloned().collect()
    }

    /// None if the name is taken. A later object has a greater UID.
    pub fn create(&mut self, kind: Kind, name: &str, mut value: Value) -> Option<Arc<Object>> {
        if self.now().get(kind, name).is_some() {
            return None;
        }
        self.uids += 1;
        drop_nulls(&mut value);
        value["apiVersion"] = kind.names().api_version.into();
        value["kind"] = kind.names().name.into();
        let metadata = &mut value["metadata"];
        metadata["name"] = name.into();
        metadata["uid"] = format!("{:08}-0000-0000-0000-000000000000", self.uids).into();
        metadata["creationTimestamp"] = timestamp();
        if kind.is_namespaced() {
            metadata["namespace"] = NAMESPACE.into();
        }
        Some(self.write(kind, value, None))
    }

    /// Changes an object with no precondition. None if it does not exist.
    pub fn edit(&mut self, kind: Kind, name: &str, change: impl FnOnce(&mut Value)) -> Option<Arc<Object>> {
        let old = self.get(kind, name)?;
        let mut value = old.value.clone();
        change(&mut value);
        Some(self.replace(old, value))
    }

    pub fn merge(&mut self, kind: Kind, name: &str, patch: &Value) {
        self.edit(kind, name, |value| json_patch::merge(value, patch));
    }

    pub fn set_finalizer(&mut self, kind: Kind, name: &str, finalizer: &str, is_present: bool) {
        let Some(object) = self.get(kind, name).filter(|it| it.has_finalizer(finalizer) != is_present) else { return };
        let others = object.finalizers().filter(|other| *other != finalizer);
        let finalizers: Vec<_> = others.chain(is_present.then_some(finalizer)).collect();
        self.merge(kind, name, &json!({"metadata": {"finalizers": finalizers}}));
    }

    /// The object stays for as long as it has a finalizer.
    pub fn delete(&mut self, kind: Kind, name: &str) -> Option<Arc<Object>> {
        self.edit(kind, name, |value| {
            if value["metadata"]["deletionTimestamp"].is_null() {
                value["metadata"]["deletionTimestamp"] = timestamp();
            }
        })
    }

    /// Deletes the object, and strips its finalizers.
    pub fn force_away(&mut self, kind: Kind, name: &str) {
        self.merge(kind, name, &json!({"metadata": {"finalizers": null, "deletionTimestamp": timestamp()}}));
    }

    /// Brings back the state at `position`. The version goes back with it, unless it is bumped as etcd's manual advises.
    pub fn restore(&mut self, position: usize, bumps_version: bool) {
        let backup = &self.log[position];
        let newest = self.log.iter().map(|change| change.version).max().unwrap_or_default();
        let version = if bumps_version { newest + 100 } else { backup.version };
        self.log.push(Change { state: backup.state.clone(), version, object: None, is_removal: false });
        self.restored_at = self.position();
    }

    /// A write that changes nothing keeps the version.
    pub(super) fn replace(&mut self, old: Arc<Object>, mut value: Value) -> Arc<Object> {
        drop_nulls(&mut value);
        let metadata = value["metadata"].as_object_mut().unwrap();
        metadata.retain(|_, field| match field {
            Value::Array(items) => !items.is_empty(),
            Value::Object(entries) => !entries.is_empty(),
            _ => true,
        });
        if value == old.value { old } else { self.write(old.kind, value, Some(old)) }
    }

    fn write(&mut self, kind: Kind, mut value: Value, previous: Option<Arc<Object>>) -> Arc<Object> {
        let version = self.version() + 1;
        value["metadata"]["resourceVersion"] = version.to_string().into();
        let text = |field: &str| value["metadata"][field].as_str().unwrap().to_owned();
        let name = text("name");
        let uid = text("uid");
        let object = Arc::new(Object { kind, name, uid, value, previous, encoded: OnceLock::new() });
        let is_removal = object.is_deleting() && object.finalizers().next().is_none();
        let mut state = self.now().clone();
        if is_removal {
            state.remove(kind, &object.name);
        } else {
            state.put(object.clone());
        }
        self.log.push(Change { state, version, object: Some(object.clone()), is_removal });
        object
    }
}

fn drop_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        fields.values_mut().for_each(drop_nulls);
    }
}

/// The API server's times have whole seconds.
fn timestamp() -> Value {
    format!("{:.0}", jiff::Timestamp::now()).into()
}
