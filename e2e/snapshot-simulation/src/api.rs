//! The API server: versions, preconditions, finalizers and the `/status` subresource.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use snapshot_controller::{
    family::Family,
    plan::Request,
    resource::{Resource, Target},
};

pub const SNAPSHOTS: Resource = Resource::Snapshot(Family::Single);
pub const GROUPS: Resource = Resource::Snapshot(Family::Group);
pub const CONTENTS: Resource = Resource::Content(Family::Single);
pub const GROUP_CONTENTS: Resource = Resource::Content(Family::Group);

#[derive(Default)]
pub struct Api {
    pub objects: BTreeMap<Target, Value>,
    /// Every change. The resourceVersion of each is its position, from 1.
    pub log: Vec<Change>,
}

pub struct Change {
    pub target: Target,
    pub object: Value,
    pub is_gone: bool,
}

#[derive(Debug)]
pub struct Conflict;

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn uid(object: &Value) -> &str {
    text(&object["metadata"]["uid"])
}

pub fn version(object: &Value) -> usize {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap()
}

pub fn finalizers(object: &Value) -> Vec<&str> {
    object["metadata"]["finalizers"].as_array().into_iter().flatten().map(text).collect()
}

pub fn is_deleting(object: &Value) -> bool {
    object["metadata"]["deletionTimestamp"].is_string()
}

pub fn is_finalized(object: &Value) -> bool {
    is_deleting(object) && finalizers(object).is_empty()
}

pub fn is_ready(object: &Value) -> bool {
    object["status"]["readyToUse"] == true
}

/// The UID in the reference of a content of either kind.
pub fn owner_uid(content: &Value) -> &str {
    let spec = &content["spec"];
    text(&spec.get("volumeSnapshotRef").unwrap_or(&spec["volumeGroupSnapshotRef"])["uid"])
}

impl Api {
    pub fn all(&self, resource: Resource) -> impl Iterator<Item = (&Target, &Value)> {
        self.objects.iter().filter(move |(target, _)| target.resource == resource)
    }

    /// The VolumeSnapshot or VolumeGroupSnapshot that has this UID.
    pub fn snapshot_with(&self, wanted: &str) -> Option<&Value> {
        self.all(SNAPSHOTS).chain(self.all(GROUPS)).map(|(_, object)| object).find(|object| uid(object) == wanted)
    }

    /// Gives the object as the request has left it, or None if there is none.
    pub fn serve(&mut self, target: &Target, request: &Request) -> Result<Option<Value>, Conflict> {
        let Some(old) = self.objects.get(target).cloned() else {
            let Request::Create(object) = request else { return Ok(None) };
            return Ok(self.create(target, object.clone()));
        };
        let mut new = old.clone();
        match request {
            Request::Create(_) => return Err(Conflict),
            Request::Update(object) => new = object.clone(),
            Request::Patch(patch) | Request::PatchStatus(patch) => json_patch::merge(&mut new, patch),
            Request::Delete { uid, version } => {
                let preconditions = json!({"metadata": {"uid": uid, "resourceVersion": version}});
                json_patch::merge(&mut new, &preconditions);
                new["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z".into();
            }
        }
        if (uid(&new), version(&new)) != (uid(&old), version(&old)) {
            return Err(Conflict);
        }
        // The real server would drop half of such a write in silence, or refuse it.
        let is_status = matches!(request, Request::PatchStatus(_));
        assert!(if is_status { new["metadata"] == old["metadata"] } else { new["status"] == old["status"] });
        assert!(!is_deleting(&old) || finalizers(&new).iter().all(|name| finalizers(&old).contains(name)));
        Ok(Some(if new == old { old } else { self.store(target, new) }))
    }

    /// None if the name is taken.
    pub fn create(&mut self, target: &Target, mut object: Value) -> Option<Value> {
        if self.objects.contains_key(target) {
            return None;
        }
        let (key, uid) = (&target.key, format!("u{}", self.log.len() + 1));
        json_patch::merge(
            &mut object["metadata"],
            &json!({"namespace": key.namespace(), "name": key.name(), "uid": uid}),
        );
        Some(self.store(target, object))
    }

    /// A person's merge patch, which has no precondition and may reach the status too.
    pub fn edit(&mut self, target: &Target, patch: &Value) {
        if let Some(mut object) = self.objects.get(target).cloned() {
            json_patch::merge(&mut object, patch);
            if object != self.objects[target] {
                self.store(target, object);
            }
        }
    }

    pub fn delete(&mut self, target: &Target) {
        self.edit(target, &json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}));
    }

    fn store(&mut self, target: &Target, mut object: Value) -> Value {
        object["metadata"]["resourceVersion"] = (self.log.len() + 1).to_string().into();
        let is_gone = is_finalized(&object);
        if is_gone {
            self.objects.remove(target);
        } else {
            self.objects.insert(target.clone(), object.clone());
        }
        self.log.push(Change { target: target.clone(), object: object.clone(), is_gone });
        object
    }
}
