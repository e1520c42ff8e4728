//! What the attacher remembers of a VolumeAttachment beyond what the API server holds. Only its volumes outlive a restart.

use std::sync::Arc;

use outrigger_common::storage::CsiVolume;

use crate::{noted_volumes::NotedVolume, records::AttachmentRecord};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Memory {
    /// `ListVolumes` contradicts the status, so the driver is called once whatever the status says.
    pub forced: bool,
    /// The VolumeAttachment left the cache in the middle of an attach, and this stands in for it during the undo.
    pub vanished: Option<Arc<AttachmentRecord>>,
    /// A write of `status.attached` may have succeeded although the cache does not show it, so a pod may use the volume.
    may_be_mounted: bool,
    /// The volumes that may have been published for it, oldest first. It is empty while its PV is enough to tell.
    pub volumes: Vec<CsiVolume>,
    /// How many reconciles of the present attach or detach have failed on a step that upstream does not take.
    pub extra_failures: u32,
    /// The volume has been unpublished, but a write that follows has failed.
    pub is_detach_unrecorded: bool,
}

impl Memory {
    /// Takes up the volumes that an earlier leader has noted on `attachment`.
    pub fn restore_volumes(&mut self, attachment: &AttachmentRecord) {
        if self.volumes.is_empty() {
            self.volumes = attachment.notes.volumes.iter().map(CsiVolume::from).collect();
        }
    }

    /// The volumes, if `attachment` should note them and does not.
    ///
    /// An unfinished attach gets no note, because upstream could take over and publish a new PV's volume unnoted.
    pub fn volumes_to_note(&self, attachment: &AttachmentRecord) -> Option<Vec<NotedVolume>> {
        let volumes: Vec<_> = self.volumes.iter().map(NotedVolume::from).collect();
        let needs_note = attachment.protected && (attachment.attached || attachment.deleting) && !volumes.is_empty();
        (needs_note && volumes != attachment.notes.volumes).then_some(volumes)
    }

    /// Notes a volume that may be published, with the newest settings for its handle.
    pub fn remember(&mut self, volume: &CsiVolume) {
        self.volumes.retain(|known| known.handle != volume.handle);
        self.volumes.push(volume.clone());
    }

    /// Rules out an undo, and calls off one that is due.
    pub fn attach_may_be_reported(&mut self) {
        self.may_be_mounted = true;
        self.vanished = None;
    }

    /// A delete that races with our finalizer can remove a VolumeAttachment in spite of it. If the attach had not been
    /// reported, nothing can have mounted the volume, so it is detached as if the finalizer had held.
    pub fn attachment_vanished(&mut self, attachment: &AttachmentRecord, volume: Option<&CsiVolume>) {
        if !attachment.protected || attachment.deleting || attachment.attached || self.may_be_mounted {
            return;
        }
        self.vanished = Some(AttachmentRecord { deleting: true, protected: false, ..attachment.clone() }.into());
        // Nothing holds the PV any longer, so it may go before the undo is done.
        if let Some(volume) = volume.filter(|_| self.volumes.is_empty()) {
            self.remember(volume);
        }
    }

    /// The PV that described `old` has gone, or now describes `new`.
    pub fn volume_changed(&mut self, attachment: &AttachmentRecord, old: &CsiVolume, new: Option<&CsiVolume>) {
        let is_replaced = new.is_none_or(|new| new.handle != old.handle);
        // Once there is a list, each publish adds to it, so `old` is in it if it was ever published.
        let may_be_published = self.volumes.is_empty() || self.volumes.iter().any(|known| known.handle == old.handle);
        if attachment.protected && is_replaced && may_be_published {
            self.remember(old);
        }
    }
}
