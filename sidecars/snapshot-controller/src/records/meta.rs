//! The metadata of an object that the controller writes.

use std::sync::{Arc, LazyLock};

use outrigger_common::cluster::{Interner, Key, ObjectMeta, ResourceVersion};

static FINALIZERS: LazyLock<Interner<Vec<String>>> = LazyLock::new(Interner::default);
static NAMES: LazyLock<Interner<String>> = LazyLock::new(Interner::default);

/// Shares the name of a driver or a class among the records that have it.
pub fn share(name: String) -> Arc<String> {
    NAMES.share(name)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Meta {
    pub key: Key,
    pub uid: Box<str>,
    pub version: ResourceVersion,
    pub is_deleting: bool,
    pub finalizers: Arc<Vec<String>>,
}

impl From<ObjectMeta> for Meta {
    fn from(metadata: ObjectMeta) -> Self {
        Self {
            key: metadata.key(),
            version: metadata.resource_version,
            is_deleting: metadata.is_deleting(),
            uid: metadata.uid.into(),
            finalizers: FINALIZERS.share(metadata.finalizers),
        }
    }
}

impl Meta {
    pub fn has(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|name| name == finalizer)
    }

    pub fn has_any(&self, finalizers: &[&str]) -> bool {
        finalizers.iter().any(|finalizer| self.has(finalizer))
    }

    /// The object's finalizers, followed by those of `added` that it lacks.
    pub fn finalizers_with<'a>(&'a self, added: &[&'a str]) -> Vec<&'a str> {
        let missing = added.iter().copied().filter(|finalizer| !self.has(finalizer));
        self.finalizers.iter().map(String::as_str).chain(missing).collect()
    }

    pub fn finalizers_without(&self, removed: &[&str]) -> Vec<&str> {
        self.finalizers.iter().map(String::as_str).filter(|finalizer| !removed.contains(finalizer)).collect()
    }
}
