//! What a decision about a VolumeAttachment rests on.

use outrigger_common::storage::CsiVolume;

use super::step::Problem;
use crate::records::{AttachmentRecord, Source, VolumeRecord};

/// What the flags and the driver's capabilities say.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// The driver has `PUBLISH_UNPUBLISH_VOLUME`.
    pub publishes: bool,
    /// The driver has `PUBLISH_READONLY`.
    pub honours_read_only: bool,
    pub single_node_multi_writer: bool,
    pub default_fs_type: String,
}

#[derive(Clone, Copy)]
pub struct Observed<'a> {
    pub attachment: &'a AttachmentRecord,
    /// The PV that the VolumeAttachment names.
    pub volume: Option<&'a VolumeRecord>,
    /// See [`Memory::volumes`](crate::memory::Memory::volumes).
    pub remembered: &'a [CsiVolume],
    /// The driver's ID for the node, from its CSINode.
    pub node_id: Option<&'a str>,
    /// The driver is to be called whatever the status says.
    pub forced: bool,
}

impl<'a> Observed<'a> {
    /// The volume that the VolumeAttachment names now.
    pub fn csi_volume(&self) -> Result<&'a CsiVolume, Problem> {
        match &self.attachment.source {
            Source::Volume(name) => {
                let volume = self.volume.ok_or_else(|| Problem::NoVolume(name.clone()))?;
                volume.csi.as_ref().map_err(|error| (**error).clone().into())
            }
            Source::Inline(volume) => (**volume).as_ref().map_err(|error| error.clone().into()),
            Source::Ambiguous => Err(Problem::AmbiguousSource),
        }
    }

    /// The volumes that may have been published, oldest first. A new PV with a remembered handle supplies the Secret.
    pub fn published_volumes(&self) -> Result<Vec<&'a CsiVolume>, Problem> {
        if self.remembered.is_empty() {
            return Ok(vec![self.csi_volume()?]);
        }
        let current = self.csi_volume().ok();
        Ok(self.remembered.iter().map(|old| current.filter(|new| new.handle == old.handle).unwrap_or(old)).collect())
    }

    pub fn noted_node_ids(&self) -> Result<&'a [String], Problem> {
        Ok(self.attachment.noted_node_ids.as_deref().map_err(|error| *error)?)
    }

    /// The CSINode's ID, or without one the ID that was noted last.
    pub fn latest_node_id(&self) -> Option<&'a str> {
        self.node_id.or_else(|| Some(self.noted_node_ids().ok()?.last()?.as_str()))
    }
}

/// The node IDs on which `other` relies, if it is a second VolumeAttachment of the same volume as `attachment`.
pub fn node_ids_in_use<'a>(attachment: &AttachmentRecord, other: &'a AttachmentRecord) -> &'a [String] {
    let handle = |source: &Result<CsiVolume, _>| source.as_ref().ok().map(|volume| volume.handle.clone());
    let is_same_volume = match (&attachment.source, &other.source) {
        (Source::Inline(ours), Source::Inline(theirs)) => handle(ours) == handle(theirs),
        (ours, theirs) => ours == theirs,
    };
    if is_same_volume && other.uid != attachment.uid && other.protected && !other.deleting {
        other.noted_node_ids.as_deref().unwrap_or_default()
    } else {
        &[]
    }
}
