//! Translation between in-tree volumes and their CSI drivers. It is pure: stored objects keep their in-tree form.

mod aws_ebs;
mod azure_disk;
mod azure_file;
mod cinder;
mod class;
mod gce_pd;
mod portworx;
mod topology;
mod vsphere;

use crate::{
    cluster::{Labels, fingerprint},
    driver::Origin,
    storage::{AccessMode, CsiSource, StorageClass, Usage, Volume, VolumeSpec},
};

pub const PLUGINS: [&dyn Plugin; 7] = [
    &aws_ebs::AwsEbs,
    &gce_pd::GcePd,
    &cinder::Cinder,
    &azure_disk::AzureDisks,
    &azure_file::AzureFiles,
    &vsphere::Vsphere,
    &portworx::Portworx,
];

#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{field} {value:?} {problem}")]
pub struct TranslationError {
    pub field: &'static str,
    value: String,
    problem: &'static str,
}

type Result<T> = std::result::Result<T, TranslationError>;

fn bad(field: &'static str, value: &str, problem: &'static str) -> TranslationError {
    TranslationError { field, value: value.into(), problem }
}

pub trait Plugin: Send + Sync {
    fn in_tree_name(&self) -> &'static str;

    fn driver(&self) -> &'static str;

    /// Whether the volume's source is this plugin's.
    fn owns(&self, spec: &VolumeSpec) -> bool;

    fn class_to_csi(&self, class: &mut StorageClass) -> Result<()>;

    /// Takes the in-tree source out of a volume that this plugin owns, and gives the CSI source, less its driver.
    fn take_source(&self, volume: &mut Volume) -> Result<CsiSource>;

    /// Puts an in-tree source made from `csi` into the volume.
    fn put_source(&self, volume: &mut Volume, csi: CsiSource) -> Result<()>;

    /// The name and access mode that the control plane gives a pod's inline volume.
    fn inline_identity(&self, _in_tree: &VolumeSpec, csi: &CsiSource) -> (String, AccessMode) {
        (format!("{}-{}", self.driver(), csi.volume_handle), AccessMode::ReadWriteOnce)
    }

    /// Fills in what an in-tree volume could not say, so that its handle compares with the driver's.
    fn repair_handle(&self, handle: &str, _node_id: &str) -> Result<String> {
        Ok(handle.into())
    }

    /// The part of a handle that survives the in-tree form.
    fn lasting_part<'a>(&self, handle: &'a str) -> &'a str {
        handle
    }
}

pub fn for_driver(driver: &str) -> Option<&'static dyn Plugin> {
    PLUGINS.into_iter().find(|plugin| plugin.driver() == driver)
}

pub fn for_in_tree_name(name: &str) -> Option<&'static dyn Plugin> {
    PLUGINS.into_iter().find(|plugin| plugin.in_tree_name() == name)
}

pub fn for_volume(spec: &VolumeSpec) -> Option<&'static dyn Plugin> {
    PLUGINS.into_iter().find(|plugin| plugin.owns(spec))
}

/// Gives an in-tree volume a CSI source, and tells whether it was one. Others are left as they are.
pub fn volume_to_csi(volume: &mut Volume) -> Result<bool> {
    let Some(plugin) = for_volume(&volume.spec) else { return Ok(false) };
    volume.spec.csi = Some(CsiSource { driver: plugin.driver().into(), ..plugin.take_source(volume)? });
    Ok(true)
}

/// Equal for any two handles that may name one volume. It errs towards equal: Azure, for one, ignores case.
pub fn handle_identity(plugin: Option<&dyn Plugin>, handle: &str) -> u64 {
    plugin.map_or_else(|| fingerprint(handle), |plugin| fingerprint(plugin.lasting_part(handle).to_lowercase()))
}

/// Why a driver cannot be called for a volume.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum SourceError {
    #[error("the volume has neither a CSI source nor an in-tree one that migrates")]
    NotCsi,
    #[error("the volume's handle is empty")]
    NoHandle,
    #[error("cannot translate the in-tree volume: {0}")]
    Untranslatable(#[from] TranslationError),
}

/// A volume as its driver knows it, whichever form it is stored in.
pub struct Resolved {
    pub csi: CsiSource,
    pub usage: Usage,
    pub origin: Origin,
}

pub fn resolve(mut volume: Volume) -> std::result::Result<Resolved, SourceError> {
    let origin = if volume_to_csi(&mut volume)? { Origin::Migrated } else { Origin::Native };
    let usage = volume.spec.usage();
    match volume.spec.csi {
        Some(csi) if csi.volume_handle.is_empty() => Err(SourceError::NoHandle),
        Some(csi) => Ok(Resolved { csi, usage, origin }),
        None => Err(SourceError::NotCsi),
    }
}

pub fn volume_to_in_tree(plugin: &dyn Plugin, volume: &mut Volume) -> Result<()> {
    let csi = volume.spec.csi.take().ok_or_else(|| bad("csi", "", "is missing"))?;
    plugin.put_source(volume, csi)
}

/// What the control plane makes of the volume `name` of a pod in `namespace`. `None` if it has no migration.
pub fn inline_to_csi(source: &VolumeSpec, name: &str, namespace: &str) -> Result<Option<Volume>> {
    let Some(plugin) = for_volume(source) else { return Ok(None) };
    let mut volume = Volume { spec: source.clone(), ..Volume::default() };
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

/// The value of `key`, which is in lower case, however the map spells it.
fn any_case<'a>(labels: &'a Labels, key: &str) -> Option<&'a String> {
    labels.iter().find(|(found, _)| found.eq_ignore_ascii_case(key)).map(|(_, value)| value)
}

fn partition(text: &str) -> Result<i32> {
    text.parse().map_err(|_| bad("volumeAttributes.partition", text, "is not a number"))
}

#[cfg(test)]
mod tests;
