//! The names and keys that more than one sidecar uses.

use crate::cluster::Key;

/// Annotations that more than one sidecar reads or writes.
pub mod annotation {
    /// On an in-tree PV or its claim: the CSI driver that the control plane has handed it to.
    pub const MIGRATED_TO: &str = "pv.kubernetes.io/migrated-to";
    /// On a PV: the name of the Secret for `ControllerModifyVolume`.
    pub const MODIFY_SECRET_NAME: &str = "volume.kubernetes.io/controller-modify-secret-name";
    /// On a PV: the namespace of that Secret.
    pub const MODIFY_SECRET_NAMESPACE: &str = "volume.kubernetes.io/controller-modify-secret-namespace";
    /// On a PV or a claim: the older form of `spec.storageClassName`, which it overrules.
    pub const BETA_STORAGE_CLASS: &str = "volume.beta.kubernetes.io/storage-class";
    /// On a claim: the node that the scheduler has chosen for its pod.
    pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
    /// On any object that a controller works on: a new value ends its back-off. `kubectl outrigger retry` writes it.
    pub const RETRY_REQUESTED: &str = "retry.outrigger/requested-at";
}

/// Parameters with this prefix are the sidecars' own, so a class cannot pass them to the driver.
pub const RESERVED_PREFIX: &str = "csi.storage.k8s.io/";
/// The parameter of a StorageClass that names the filesystem.
pub const FS_TYPE: &str = "csi.storage.k8s.io/fstype";

/// The parameters that tell a driver which claim and PV a call is for.
pub fn object_names(claim: &Key, volume: &str) -> [(String, String); 3] {
    [("pvc/name", claim.name()), ("pvc/namespace", claim.namespace()), ("pv/name", volume)]
        .map(|(key, value)| (format!("{RESERVED_PREFIX}{key}"), value.to_owned()))
}

/// The name under which the driver is asked for a volume or a snapshot. It has `length` digits of the UID of the object
/// that asks for it, or with a negative `length` the UID as it is.
pub fn name_from_uid(prefix: &str, uid: &str, length: i32) -> String {
    match usize::try_from(length) {
        Ok(length) => format!("{prefix}-{}", uid.chars().filter(|c| *c != '-').take(length).collect::<String>()),
        Err(_) => format!("{prefix}-{uid}"),
    }
}
