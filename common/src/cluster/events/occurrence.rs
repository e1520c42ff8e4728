//! Something that happened to an object, before it is folded into an Event.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;

use crate::cluster::{Key, Kind, Object, ResourceVersion, non_empty};

/// The object that an Event is about.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct ObjectReference {
    pub kind: Kind,
    pub key: Key,
    pub uid: String,
    pub version: ResourceVersion,
}

impl ObjectReference {
    /// Refers to `object` as it stands.
    pub fn of<O: Object>(object: &O) -> Self {
        let meta = object.meta();
        Self { kind: O::KIND, key: meta.key(), uid: meta.uid.clone(), version: meta.resource_version }
    }
}

impl From<&ObjectReference> for core::ObjectReference {
    fn from(ObjectReference { kind, key, uid, version }: &ObjectReference) -> Self {
        Self {
            api_version: Some(kind.api_version.into()),
            kind: Some(kind.name.into()),
            namespace: non_empty(key.namespace().into()),
            name: Some(key.name().into()),
            uid: non_empty(uid.clone()),
            resource_version: non_empty(*version).map(|version| version.to_string()),
            field_path: None,
        }
    }
}

/// An Event's `type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Severity {
    /// Something failed.
    Warning,
    /// Something went as it should.
    Normal,
}

impl Severity {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Warning => "Warning",
            Self::Normal => "Normal",
        }
    }
}

pub struct Occurrence {
    pub component: Arc<str>,
    pub object: ObjectReference,
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
    pub time: Timestamp,
}
