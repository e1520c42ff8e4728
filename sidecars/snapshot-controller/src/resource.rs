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
    /// Whether it is watched only while groups are served.
    pub fn is_for_groups(self) -> bool {
        matches!(
            self,
            Self::Snapshot(Family::Group) | Self::Content(Family::Group) | Self::Class(Family::Group) | Self::Volume
        )
    }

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
