//! What the controller keeps of each object, and how records are found by each other.

mod content;
pub mod index;
mod meta;
mod snapshot;
mod source;

use std::sync::Arc;

use outrigger_common::{
    cluster::{Key, StringMap, decode_json},
    snapshot::{
        SnapshotClass, VolumeGroupSnapshot, VolumeGroupSnapshotClass, VolumeGroupSnapshotContent, VolumeSnapshot,
        VolumeSnapshotContent,
    },
    storage::{Node, PersistentVolume},
};
use serde::Serialize;

pub use self::{
    content::{Content, ContentSource, GroupDetails},
    meta::Meta,
    snapshot::{Membership, Snapshot, Source},
    source::{Claim, RawClaim, Restores, Volume},
};
use crate::{family::Family, resource::Resource};

/// An object of any kind. Clones share it.
#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Snapshot(Arc<Snapshot>),
    Content(Arc<Content>),
    Class(Arc<SnapshotClass>),
    Claim(Arc<Claim>),
    Volume(Arc<Volume>),
    /// A Node's labels.
    Node(Arc<StringMap>),
}

/// The cached records. They may be behind the API server.
pub trait Cache {
    fn get(&self, resource: Resource, key: &Key) -> Option<Record>;

    /// The keys of the records that have `index_key`, in order.
    fn lookup(&self, resource: Resource, index_key: &Key) -> Vec<Key>;
}

/// Defines the conversion from an API object, for each kind.
macro_rules! reduce {
    ($($object:ty => $variant:ident, $reduce:expr;)*) => {$(
        impl From<$object> for Record {
            fn from(object: $object) -> Self {
                Self::$variant(Arc::new($reduce(object)))
            }
        }
    )*};
}

reduce! {
    VolumeSnapshot => Snapshot, Snapshot::from;
    VolumeGroupSnapshot => Snapshot, Snapshot::from;
    VolumeSnapshotContent => Content, Content::from;
    VolumeGroupSnapshotContent => Content, Content::from;
    SnapshotClass => Class, std::convert::identity;
    VolumeGroupSnapshotClass => Class, |class: VolumeGroupSnapshotClass| class.0;
    RawClaim => Claim, Claim::from;
    PersistentVolume => Volume, Volume::from;
    Node => Node, |node: Node| node.metadata.labels;
}

impl Record {
    pub fn decode(resource: Resource, object: &impl Serialize) -> serde_json::Result<Self> {
        let json = &serde_json::to_vec(object)?;
        Ok(match resource {
            Resource::Snapshot(Family::Single) => decode_json::<VolumeSnapshot>(json)?.into(),
            Resource::Snapshot(Family::Group) => decode_json::<VolumeGroupSnapshot>(json)?.into(),
            Resource::Content(Family::Single) => decode_json::<VolumeSnapshotContent>(json)?.into(),
            Resource::Content(Family::Group) => decode_json::<VolumeGroupSnapshotContent>(json)?.into(),
            Resource::Class(_) => decode_json::<SnapshotClass>(json)?.into(),
            Resource::Claim => decode_json::<RawClaim>(json)?.into(),
            Resource::Volume => decode_json::<PersistentVolume>(json)?.into(),
            Resource::Node => decode_json::<Node>(json)?.into(),
        })
    }

    /// What a cache keeps of the record, if anything.
    pub fn for_cache(self, keeps_labels: bool) -> Option<Self> {
        match self {
            Self::Claim(claim) => Arc::unwrap_or_clone(claim).for_cache(keeps_labels).map(Arc::new).map(Self::Claim),
            Self::Volume(volume) => Arc::unwrap_or_clone(volume).for_cache().map(Arc::new).map(Self::Volume),
            other => Some(other),
        }
    }

    /// None for the kinds that the controller never writes.
    pub fn meta(&self) -> Option<&Meta> {
        match self {
            Self::Snapshot(snapshot) => Some(&snapshot.meta),
            Self::Content(content) => Some(&content.meta),
            Self::Claim(claim) => Some(&claim.meta),
            Self::Class(_) | Self::Volume(_) | Self::Node(_) => None,
        }
    }

    pub fn snapshot(self) -> Option<Arc<Snapshot>> {
        if let Self::Snapshot(snapshot) = self { Some(snapshot) } else { None }
    }

    pub fn content(self) -> Option<Arc<Content>> {
        if let Self::Content(content) = self { Some(content) } else { None }
    }

    pub fn class(self) -> Option<Arc<SnapshotClass>> {
        if let Self::Class(class) = self { Some(class) } else { None }
    }

    pub fn claim(self) -> Option<Arc<Claim>> {
        if let Self::Claim(claim) = self { Some(claim) } else { None }
    }

    pub fn volume(self) -> Option<Arc<Volume>> {
        if let Self::Volume(volume) = self { Some(volume) } else { None }
    }

    pub fn node(self) -> Option<Arc<StringMap>> {
        if let Self::Node(labels) = self { Some(labels) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_records_of_a_ready_snapshot_stay_small() {
        let sizes = [size_of::<Snapshot>(), size_of::<Content>()];
        assert!(sizes.iter().all(|size| *size <= 176), "{sizes:?}");
    }
}
