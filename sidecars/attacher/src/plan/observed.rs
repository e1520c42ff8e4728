//! What a decision about a VolumeAttachment rests on.

use std::sync::Arc;

use outrigger_common::storage::CsiVolume;

use super::step::{Problem, Publication};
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
    /// What other VolumeAttachments need on [`Self::shareable_node_ids`].
    pub used_by_others: &'a [InUse],
    /// The driver is to be called whatever the status says.
    pub forced: bool,
    /// The VolumeAttachment has vanished in the middle of its attach, and `attachment` stands in for it.
    pub is_undo: bool,
    /// See [`Memory::extra_failures`](crate::memory::Memory::extra_failures).
    pub extra_failures: u32,
    /// See [`Memory::is_detach_unrecorded`](crate::memory::Memory::is_detach_unrecorded).
    pub is_detach_unrecorded: bool,
}

impl<'a> Observed<'a> {
    /// A VolumeAttachment and its PV, with nothing else known.
    pub fn of(attachment: &'a AttachmentRecord, volume: Option<&'a VolumeRecord>) -> Self {
        Self {
            attachment,
            volume,
            remembered: &[],
            node_id: None,
            used_by_others: &[],
            forced: false,
            is_undo: false,
            extra_failures: 0,
            is_detach_unrecorded: false,
        }
    }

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
        Ok(self.attachment.notes.node_ids.as_deref().map_err(|error| *error)?)
    }

    /// The CSINode's ID, or without one the ID that was noted last.
    pub fn latest_node_id(&self) -> Option<&'a str> {
        self.node_id.or_else(|| Some(self.noted_node_ids().ok()?.last()?.as_str()))
    }

    /// The noted IDs that the node's CSINode does not give now. Each may have passed to another node.
    pub fn former_node_ids(&self) -> Vec<&'a str> {
        let noted = self.noted_node_ids().unwrap_or_default();
        noted.iter().map(String::as_str).filter(|id| Some(*id) != self.node_id).collect()
    }

    /// The IDs on which another VolumeAttachment may need what this one has published. The CSINode's own is one of them
    /// if this VolumeAttachment or its PV has gone, because others may have been made for the volume in their place.
    pub fn shareable_node_ids(&self) -> Vec<&'a str> {
        let mut ids = self.former_node_ids();
        if self.is_undo || !self.remembered.is_empty() {
            ids.extend(self.node_id);
        }
        ids
    }

    /// What this VolumeAttachment needs to stay published. If its volume is unknown, that is nothing.
    pub fn in_use(&self) -> Vec<InUse> {
        if !self.attachment.protected || self.attachment.deleting {
            return Vec::new();
        }
        let volumes = self.published_volumes().unwrap_or_default();
        let mut in_use = Vec::new();
        for node_id in self.noted_node_ids().unwrap_or_default() {
            in_use
                .extend(volumes.iter().map(|volume| InUse { handle: volume.handle.clone(), node_id: node_id.clone() }));
        }
        in_use
    }
}

/// A volume on a node ID, as a VolumeAttachment needs it. Handles are compared, because two PVs can name one volume.
pub struct InUse {
    handle: Arc<str>,
    node_id: String,
}

impl InUse {
    pub(super) fn is(&self, Publication { volume, node_id }: &Publication) -> bool {
        self.node_id == *node_id && self.handle == volume.handle
    }
}
