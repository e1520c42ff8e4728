//! The kinds that the controller works with, and the address of one object.

use outrigger_common::cluster::Key;

use crate::family::Family;

/// A kind, whatever the version at which it is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    Snapshot(Family),
    Content(Family),
    Class(Family),
    Claim,
    Volume,
    Node,
}

impl Resource {
    pub fn object(self, key: &Key) -> Target {
        Target { resource: self, key: key.clone() }
    }
}

/// The address of an object, which need not exist.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub resource: Resource,
    pub key: Key,
}
