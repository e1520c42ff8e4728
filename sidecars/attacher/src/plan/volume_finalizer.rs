//! When a PV loses our finalizer.

use outrigger_common::cluster::store::Synced;

use crate::records::VolumeRecord;

/// Whether the finalizer should go once no VolumeAttachment names the PV.
pub fn awaits_finalizer_removal(volume: &VolumeRecord) -> bool {
    volume.protected && (volume.deleting || volume.rolled_back)
}

pub fn may_remove_finalizer(volume: &VolumeRecord, has_attachments: &Synced<bool>) -> bool {
    awaits_finalizer_removal(volume) && !**has_attachments
}
