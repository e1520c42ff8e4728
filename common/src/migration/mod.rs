//! Translation between in-tree volumes and their CSI drivers. It is pure: stored objects keep their in-tree form.

mod attributes;
mod aws_ebs;
mod azure_disk;
mod azure_file;
mod cinder;
mod class;
mod error;
mod gce_pd;
mod identity;
mod plugin;
mod portworx;
mod registry;
#[cfg(test)]
mod tests;
mod topology;
mod volume;
mod vsphere;

pub use self::{
    error::TranslationError,
    identity::VolumeIdentity,
    plugin::{HandleParts, Plugin},
    registry::{PLUGINS, for_driver, for_in_tree_name, for_volume},
    volume::{Resolved, SourceError, inline_to_csi, resolve, volume_to_csi, volume_to_in_tree},
};
