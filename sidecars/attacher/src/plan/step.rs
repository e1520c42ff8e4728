//! The steps of one VolumeAttachment's reconcile, and what they have achieved.

use outrigger_common::{
    cluster::{Key, StringMap, secrets::SecretRef, store::Synced},
    driver::CallError,
    migration::SourceError,
    storage::{AccessError, CsiVolume},
};
use outrigger_proto::csi::ControllerPublishVolumeRequest;

use crate::node_ids::{FORMER_NODE_IDS, MAX_NODE_IDS, UnreadableNodeIds};

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Read the PV from the API server.
    FetchVolume(Key),
    /// Add our finalizer to the PV.
    ProtectVolume(Key),
    /// Sync the VolumeAttachments, so that the cache lacks none that needs what we would unpublish.
    SyncAttachments,
    ReadSecret(SecretRef),
    /// Read the VolumeAttachment from the API server.
    FetchAttachment,
    /// Add our finalizer to the VolumeAttachment and note these node IDs, guarded by its version.
    ProtectAttachment(Vec<String>),
    /// The request lacks only its secrets.
    Publish(CsiVolume, Box<ControllerPublishVolumeRequest>),
    Unpublish(Publication),
    /// Warn that the work goes on without unpublishing these, because their tries are used up.
    GiveUp(Vec<Publication>),
    /// Warn that the VolumeAttachment goes without a call, because the driver no longer publishes volumes.
    SkipUnpublish,
    /// Remove our finalizer from the VolumeAttachment.
    RemoveFinalizer,
    /// Write the status with this `attachmentMetadata`, and finish.
    RecordAttached(StringMap),
    /// Write the status, and finish.
    RecordDetached,
    Fail(Problem),
    /// There is nothing to do.
    Stop,
}

/// A volume on a node.
#[derive(Clone, Debug, PartialEq)]
pub struct Publication {
    pub volume: CsiVolume,
    pub node_id: String,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Problem {
    #[error("the attachment must name exactly one of persistentVolumeName and inlineVolumeSpec")]
    AmbiguousSource,
    #[error("PersistentVolume \"{0}\" not found")]
    NoVolume(Key),
    #[error("PersistentVolume \"{0}\" is marked for deletion")]
    VolumeDeleting(Key),
    #[error("CSINode \"{0}\" does not exist or does not list the driver")]
    NoNodeId(Key),
    #[error("the volume may be published on {MAX_NODE_IDS} node IDs already; see the annotation {FORMER_NODE_IDS}")]
    TooManyNodeIds,
    #[error("the finalizer and the node ID are not stored, because something else keeps changing the attachment")]
    Contended,
    #[error(transparent)]
    UnreadableNodeIds(#[from] UnreadableNodeIds),
    #[error(transparent)]
    Source(#[from] SourceError),
    #[error(transparent)]
    Access(#[from] AccessError),
    #[error(transparent)]
    Unpublish(CallError),
    #[error("cannot unpublish the volume {:?} from the node ID {:?}: {}", .0.volume.handle, .0.node_id, .1)]
    UnpublishFormer(Publication, CallError),
}

/// What the steps of one reconcile have achieved so far.
#[derive(Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "each stands for a step of its own")]
pub struct Progress {
    /// The PV at hand is the API server's answer, and not the cache's.
    pub volume_is_fresh: bool,
    pub volume_was_patched: bool,
    /// The result of [`Step::SyncAttachments`].
    pub attachments_synced: Option<Synced<()>>,
    /// The Secret at hand.
    pub secret: Option<SecretRef>,
    /// The API server has shown the VolumeAttachment, or that it is gone, and no other step has come since.
    pub attachment_is_fresh: bool,
    pub attachment_patches: u32,
    /// Each `ControllerUnpublishVolume` that was made, with its result.
    pub unpublished: Vec<(Publication, Result<(), CallError>)>,
    pub publish_context: Option<StringMap>,
    /// A warning has named what stays published.
    pub has_warned: bool,
    pub finalizer_was_removed: bool,
}

impl Progress {
    /// Notes that `step` has been carried out. The caller stores any result that it has.
    pub fn completed(&mut self, step: &Step) {
        self.attachment_is_fresh = matches!(step, Step::FetchAttachment | Step::ProtectAttachment(_));
        match step {
            Step::FetchVolume(_) => self.volume_is_fresh = true,
            Step::ProtectVolume(_) => (self.volume_is_fresh, self.volume_was_patched) = (true, true),
            Step::ReadSecret(reference) => self.secret = Some(reference.clone()),
            Step::ProtectAttachment(_) => self.attachment_patches += 1,
            Step::GiveUp(_) | Step::SkipUnpublish => self.has_warned = true,
            Step::RemoveFinalizer => self.finalizer_was_removed = true,
            _ => {}
        }
    }

    /// The driver's answer to the unpublish of `publication`, if that has been tried.
    pub fn unpublish_result(&self, publication: &Publication) -> Option<&Result<(), CallError>> {
        self.unpublished.iter().find(|(tried, _)| tried == publication).map(|(_, result)| result)
    }
}
