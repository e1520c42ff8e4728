//! The finalizers, annotations and labels of snapshots.

use crate::cluster::{ObjectMeta, secrets::SecretRef};

/// The value with which a mark is written. A mark counts whatever its value.
pub const MARK: &str = "yes";
/// On a VolumeSnapshotContent: the label that names the Node whose sidecar serves it.
pub const MANAGED_BY: &str = "snapshot.storage.kubernetes.io/managed-by";
/// On the VolumeSnapshotContent of a dynamic group's member: the annotation that holds the group's handle.
pub const GROUP_HANDLE: &str = "groupsnapshot.storage.k8s.io/volumeGroupSnapshotHandle";

/// The names that a VolumeSnapshotContent and a VolumeGroupSnapshotContent each have in their own spelling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentNames {
    /// The finalizer that the controller adds, and the sidecar removes once the storage has been dealt with.
    pub finalizer: &'static str,
    /// The sidecar's mark for a create call whose answer is not recorded yet.
    pub being_created: &'static str,
    /// The controller's mark, without which the sidecar does not release a bound content.
    pub being_deleted: &'static str,
    /// The annotation that names the Secret for creating and deleting.
    pub secret_name: &'static str,
    /// The annotation that names its namespace.
    pub secret_namespace: &'static str,
}

/// On a VolumeSnapshotContent.
pub const CONTENT: ContentNames = ContentNames {
    finalizer: "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection",
    being_created: "snapshot.storage.kubernetes.io/volumesnapshot-being-created",
    being_deleted: "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted",
    secret_name: "snapshot.storage.kubernetes.io/deletion-secret-name",
    secret_namespace: "snapshot.storage.kubernetes.io/deletion-secret-namespace",
};

/// On a VolumeGroupSnapshotContent.
pub const GROUP_CONTENT: ContentNames = ContentNames {
    finalizer: "groupsnapshot.storage.kubernetes.io/volumegroupsnapshotcontent-bound-protection",
    being_created: "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-created",
    being_deleted: "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-being-deleted",
    secret_name: "groupsnapshot.storage.kubernetes.io/deletion-secret-name",
    secret_namespace: "groupsnapshot.storage.kubernetes.io/deletion-secret-namespace",
};

impl ContentNames {
    /// The Secret that a content's annotations name, if it has both. Either half may be empty.
    pub fn secret(&self, content: &ObjectMeta) -> Option<SecretRef> {
        let (name, namespace) = (content.annotation(self.secret_name)?, content.annotation(self.secret_namespace)?);
        Some(SecretRef { name: name.into(), namespace: namespace.into() })
    }
}

/// The finalizers on snapshots and their claims. The snapshot controller adds and removes all but [`finalizer::RESTORE`].
pub mod finalizer {
    /// On every VolumeSnapshot, so that its deletion can wait for a restore.
    pub const SOURCE: &str = "snapshot.storage.kubernetes.io/volumesnapshot-as-source-protection";
    /// On a VolumeSnapshot whose content has the policy `Delete`, until that content is gone.
    pub const BOUND: &str = "snapshot.storage.kubernetes.io/volumesnapshot-bound-protection";
    /// On a VolumeSnapshot that was made for a group, until the VolumeGroupSnapshot is gone.
    pub const IN_GROUP: &str = "snapshot.storage.kubernetes.io/volumesnapshot-in-group-protection";
    /// The provisioner's, on a VolumeSnapshot while the driver may be filling a volume from it.
    pub const RESTORE: &str = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection";
    /// On a PersistentVolumeClaim, until its snapshots are ready.
    pub const CLAIM: &str = "snapshot.storage.kubernetes.io/pvc-as-source-protection";
    /// On a VolumeGroupSnapshot.
    pub const GROUP: &str = "groupsnapshot.storage.kubernetes.io/volumegroupsnapshot-bound-protection";
}

/// The annotation that makes a VolumeSnapshotClass the default of its driver, if it is exactly `true`.
pub const DEFAULT_CLASS: &str = "snapshot.storage.kubernetes.io/is-default-class";
/// The same for a VolumeGroupSnapshotClass.
pub const DEFAULT_GROUP_CLASS: &str = "groupsnapshot.storage.kubernetes.io/is-default-class";
