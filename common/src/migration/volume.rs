//! Translates a whole volume, whichever plugin it belongs to.

use super::{
    error::{Result, TranslationError, invalid},
    plugin::Plugin,
    registry::for_volume,
};
use crate::{
    driver::Origin,
    storage::{CsiSource, PersistentVolume, PersistentVolumeSpec, Usage},
};

/// Gives an in-tree volume a CSI source, and tells whether it was one. Others are left as they are.
pub fn volume_to_csi(volume: &mut PersistentVolume) -> Result<bool> {
    let Some(plugin) = for_volume(&volume.spec) else { return Ok(false) };
    volume.spec.csi = Some(CsiSource { driver: plugin.driver().into(), ..plugin.take_source(volume)? });
    Ok(true)
}

/// Why a driver cannot be called for a volume.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum SourceError {
    /// The volume is not a CSI driver's.
    #[error("the volume has neither a CSI source nor an in-tree one that migrates")]
    NotCsi,
    /// There is no `volume_id` to call the driver with.
    #[error("the volume's handle is empty")]
    NoHandle,
    /// The in-tree source has a value that does not translate.
    #[error("cannot translate the in-tree volume: {0}")]
    Untranslatable(#[from] TranslationError),
}

/// A volume as its driver knows it, whichever form it is stored in.
pub struct Resolved {
    /// The PV's own CSI source, or the translation of its in-tree one.
    pub csi: CsiSource,
    /// The access modes and mount settings, after translation.
    pub usage: Usage,
    /// Whether the volume was translated.
    pub origin: Origin,
}

/// What a driver call needs of a PV, which is translated if it is in-tree.
pub fn resolve(mut volume: PersistentVolume) -> std::result::Result<Resolved, SourceError> {
    let origin = if volume_to_csi(&mut volume)? { Origin::Migrated } else { Origin::Native };
    let usage = volume.spec.usage();
    match volume.spec.csi {
        Some(csi) if csi.volume_handle.is_empty() => Err(SourceError::NoHandle),
        Some(csi) => Ok(Resolved { csi, usage, origin }),
        None => Err(SourceError::NotCsi),
    }
}

/// Replaces a new PV's CSI source with `plugin`'s in-tree one, which is the form that is stored.
pub fn volume_to_in_tree(plugin: &dyn Plugin, volume: &mut PersistentVolume) -> Result<()> {
    let csi = volume.spec.csi.take().ok_or_else(|| invalid("csi", "", "is missing"))?;
    plugin.put_source(volume, csi)
}

/// What the control plane makes of the volume `name` of a pod in `namespace`. `None` if it has no migration.
pub fn inline_to_csi(source: &PersistentVolumeSpec, name: &str, namespace: &str) -> Result<Option<PersistentVolume>> {
    let Some(plugin) = for_volume(source) else { return Ok(None) };
    let mut volume = PersistentVolume { spec: source.clone(), ..PersistentVolume::default() };
    volume.metadata.name = name.into();
    if let Some(file) = &mut volume.spec.azure_file {
        file.secret_namespace = Some(if namespace.is_empty() { "default" } else { namespace }.into());
    }
    if let Some(disk) = &mut volume.spec.azure_disk {
        disk.caching_mode.take_if(|mode| mode.is_empty());
    }
    volume_to_csi(&mut volume)?;
    if let Some(csi) = &volume.spec.csi {
        let (name, mode) = plugin.inline_identity(source, csi);
        (volume.metadata.name, volume.spec.access_modes) = (name, vec![mode]);
    }
    Ok(Some(volume))
}
