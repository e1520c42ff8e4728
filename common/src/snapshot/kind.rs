//! Where the API server serves the snapshot kinds.

use crate::cluster::Kind;

const API: &str = "snapshot.storage.k8s.io/v1";
const GROUP_API: &str = "groupsnapshot.storage.k8s.io/v1";
/// The CRDs of releases 8.4 and 8.5 serve no `v1`. This version has the same schema.
const GROUP_BETA_API: &str = "groupsnapshot.storage.k8s.io/v1beta2";

/// VolumeSnapshots.
pub const SNAPSHOT: Kind = Kind::namespaced(API, "VolumeSnapshot", "volumesnapshots");
/// VolumeSnapshotContents.
pub const CONTENT: Kind = Kind::cluster_scoped(API, "VolumeSnapshotContent", "volumesnapshotcontents");
/// VolumeSnapshotClasses.
pub const CLASS: Kind = Kind::cluster_scoped(API, "VolumeSnapshotClass", "volumesnapshotclasses");
/// VolumeGroupSnapshots.
pub const GROUP: Kind = Kind::namespaced(GROUP_API, "VolumeGroupSnapshot", "volumegroupsnapshots");
/// VolumeGroupSnapshotContents.
pub const GROUP_CONTENT: Kind =
    Kind::cluster_scoped(GROUP_API, "VolumeGroupSnapshotContent", "volumegroupsnapshotcontents");
/// VolumeGroupSnapshotClasses.
pub const GROUP_CLASS: Kind = Kind::cluster_scoped(GROUP_API, "VolumeGroupSnapshotClass", "volumegroupsnapshotclasses");

/// The API versions at which the group kinds can be used, best first.
pub(super) const GROUP_VERSIONS: [&str; 2] = [GROUP_API, GROUP_BETA_API];
