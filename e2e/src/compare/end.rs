//! How a history ended, under names that are the same in every play.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::{self, Display, Formatter},
};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    PersistentVolumeClaim,
    PersistentVolume,
    VolumeAttachment,
    VolumeSnapshot,
    VolumeSnapshotContent,
    VolumeGroupSnapshot,
    VolumeGroupSnapshotContent,
    /// This and the rest are in the storage.
    Volume,
    /// What the pod of one claim wrote.
    Data,
    /// A volume on a machine.
    Publication,
    Snapshot,
}

impl Kind {
    pub const OBJECTS: [Self; 7] = [
        Self::PersistentVolumeClaim,
        Self::PersistentVolume,
        Self::VolumeAttachment,
        Self::VolumeSnapshot,
        Self::VolumeSnapshotContent,
        Self::VolumeGroupSnapshot,
        Self::VolumeGroupSnapshotContent,
    ];

    pub fn is_object(self) -> bool {
        Self::OBJECTS.contains(&self)
    }
}

impl Display for Kind {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

/// From the best kept to the worst. What is in the storage stands as the best object that names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Standing {
    /// A living claim, snapshot or attachment has it.
    Wanted,
    /// Nobody uses it, and nobody has asked for its deletion.
    Retained,
    /// A labelled orphan.
    Orphan,
    /// Its deletion is due, and has not ended.
    Stuck,
    /// Only a warning names it.
    Warned,
    /// Nothing names it.
    Leaked,
    Gone,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thing {
    pub standing: Standing,
    /// What has been done for it, such as `bound` or `ready`.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub reached: BTreeSet<String>,
    /// The volume of a PV, or the snapshot of a content.
    #[serde(skip)]
    pub handle: Option<String>,
    /// A call to create this volume was open when its process ended, or was followed by a final answer.
    #[serde(skip)]
    pub was_in_doubt: bool,
    /// This claim was never bound, or this content never had a handle in its status.
    #[serde(skip)]
    pub never_worked: bool,
}

impl From<Standing> for Thing {
    fn from(standing: Standing) -> Self {
        Self { standing, reached: BTreeSet::new(), handle: None, was_in_doubt: false, never_worked: false }
    }
}

impl Display for Thing {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{:?}", self.standing)?;
        self.reached.iter().try_for_each(|goal| write!(f, ", {goal}"))
    }
}

/// All that a history ever had, by kind and name.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct End(BTreeMap<Kind, BTreeMap<String, Thing>>);

impl End {
    pub fn insert(&mut self, kind: Kind, name: &str, thing: impl Into<Thing>) {
        self.0.entry(kind).or_default().insert(name.into(), thing.into());
    }

    pub fn get(&self, kind: Kind, name: &str) -> Option<&Thing> {
        self.0.get(&kind)?.get(name)
    }

    pub fn standing(&self, kind: Kind, name: &str) -> Option<Standing> {
        self.get(kind, name).map(|thing| thing.standing)
    }

    pub fn things(&self) -> impl Iterator<Item = (Kind, &str, &Thing)> {
        self.0.iter().flat_map(|(kind, things)| things.iter().map(|(name, thing)| (*kind, name.as_str(), thing)))
    }
}
