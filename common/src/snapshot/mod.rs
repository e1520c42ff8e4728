//! The snapshot API: its kinds, cut down to the fields in use, and the names by which its two controllers cooperate.
//!
//! Older or hand-made CRDs may check nothing, so every field may be absent or `null`.

mod class;
mod gate;
mod group;
mod group_api;
pub mod kind;
mod logged;
pub mod names;
mod parts;
mod single;
#[cfg(test)]
mod tests;

pub use self::{
    class::{SecretUse, SnapshotClass, VolumeGroupSnapshotClass},
    gate::{GROUPS, GroupSwitch},
    group::{
        GroupContentSource, GroupContentSpec, GroupContentStatus, GroupHandles, GroupSource, GroupSpec, GroupStatus,
        MemberInfo, VolumeGroupSnapshot, VolumeGroupSnapshotContent,
    },
    group_api::{NoGroups, until_groups_are_served},
    logged::LoggedWarnings,
    parts::{DeletionPolicy, SnapshotError, SnapshotRef},
    single::{
        ContentSource, ContentSpec, ContentStatus, SnapshotSource, SnapshotSpec, SnapshotStatus, VolumeSnapshot,
        VolumeSnapshotContent,
    },
};
