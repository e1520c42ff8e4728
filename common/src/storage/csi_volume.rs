//! What a sidecar caches of a volume in order to call its driver.

use std::sync::Arc;

use super::access::Usage;
use crate::{
    cluster::{Interner, StringMap, secrets::SecretRef},
    driver::Origin,
};

/// A volume as its driver knows it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CsiVolume {
    /// The `volume_id` of CSI requests.
    pub handle: Arc<str>,
    /// Shared with every volume that has equal settings.
    pub settings: Arc<VolumeSettings>,
}

impl CsiVolume {
    /// Keeps the copy of `settings` that `interner` shares.
    pub fn new(handle: &str, settings: VolumeSettings, interner: &Interner<VolumeSettings>) -> Self {
        Self { handle: handle.into(), settings: interner.share(settings) }
    }
}

/// What the volumes of one StorageClass usually have in common. A sidecar fills in only the fields that it reads,
/// because any other that differs from volume to volume would prevent the sharing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct VolumeSettings {
    /// The driver that the volume names.
    pub driver: String,
    /// Whether the volume was translated from an in-tree plugin.
    pub origin: Origin,
    /// What its `VolumeCapability` is made from.
    pub usage: Usage,
    /// The CSI source's `readOnly`.
    pub read_only: bool,
    /// The CSI source's `volumeAttributes`.
    pub attributes: StringMap,
    /// The Secret for `ControllerPublishVolume` and `ControllerUnpublishVolume`.
    pub publish_secret: Option<SecretRef>,
    /// The Secret for `ControllerExpandVolume`.
    pub expand_secret: Option<SecretRef>,
    /// The Secret for `ControllerModifyVolume`.
    pub modify_secret: Option<SecretRef>,
}
