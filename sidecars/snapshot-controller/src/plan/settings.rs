//! What the flags and discovery say.

use outrigger_common::{
    cluster::{Kind, Object},
    snapshot::kind,
    storage::{Node, PersistentVolume},
};

use crate::{family::Family, records::RawClaim, resource::Resource};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub records_volume_mode: bool,
    pub is_distributed: bool,
    pub groups: GroupApi,
}

/// Whether the cluster has the group kinds, and at which API version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupApi {
    /// The API server has not said yet.
    Unknown,
    /// The feature gate is off, or the CRDs or the rules are missing.
    Absent,
    /// A group can be asked for by name, but not every kind has been listed.
    Unwatched(&'static str),
    Served(&'static str),
}

impl Settings {
    pub fn serves_groups(&self) -> bool {
        matches!(self.groups, GroupApi::Served(_))
    }

    pub fn families(&self) -> &'static [Family] {
        if self.serves_groups() { &[Family::Single, Family::Group] } else { &[Family::Single] }
    }

    /// The kinds that are cached.
    pub fn watched(&self) -> Vec<Resource> {
        let mut resources = vec![Resource::Claim];
        resources.extend(self.serves_groups().then_some(Resource::Volume));
        resources.extend(self.is_distributed.then_some(Resource::Node));
        for family in self.families() {
            resources.extend([Resource::Class(*family), Resource::Content(*family), Resource::Snapshot(*family)]);
        }
        resources
    }

    pub fn kind(&self, resource: Resource) -> Kind {
        let as_served = |kind: Kind| match self.groups {
            GroupApi::Unwatched(api_version) | GroupApi::Served(api_version) => Kind { api_version, ..kind },
            GroupApi::Unknown | GroupApi::Absent => kind,
        };
        match resource {
            Resource::Snapshot(Family::Single) => kind::SNAPSHOT,
            Resource::Content(Family::Single) => kind::CONTENT,
            Resource::Class(Family::Single) => kind::CLASS,
            Resource::Snapshot(Family::Group) => as_served(kind::GROUP),
            Resource::Content(Family::Group) => as_served(kind::GROUP_CONTENT),
            Resource::Class(Family::Group) => as_served(kind::GROUP_CLASS),
            Resource::Claim => RawClaim::KIND,
            Resource::Volume => PersistentVolume::KIND,
            Resource::Node => Node::KIND,
        }
    }
}
