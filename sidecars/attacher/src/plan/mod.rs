//! What to do about an attachment, decided without I/O.

use outrigger_common::{
    cluster::{Key, secrets::SecretRef},
    driver::Origin,
    migration::SourceError,
    storage::{AccessError, CsiVolume},
};
use outrigger_proto::csi::{ControllerPublishVolumeRequest, ControllerUnpublishVolumeRequest};

use crate::records::{AttachmentRecord, Source, VolumeRecord};

#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// False for a driver that has nothing to attach.
    pub publishes: bool,
    pub honours_read_only: bool,
    pub single_node_multi_writer: bool,
    pub default_fs_type: String,
}

#[derive(Clone, Copy)]
pub struct Observed<'a> {
    pub attachment: &'a AttachmentRecord,
    pub volume: Option<&'a VolumeRecord>,
    /// The driver's ID for the node, from its CSINode.
    pub node_id: Option<&'a str>,
    /// The driver's own list contradicts the attachment's status.
    pub forced: bool,
}

/// Steps are carried out in order, until one fails. Requests lack only their secrets.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    ProtectVolume,
    ReadSecret(SecretRef),
    ProtectAttachment { node_id: String },
    Publish(Origin, Box<ControllerPublishVolumeRequest>),
    RecordAttached,
    Unpublish(Origin, ControllerUnpublishVolumeRequest),
    ReleaseAttachment,
    RecordDetached,
    Fail(Problem),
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
    #[error(transparent)]
    Source(#[from] SourceError),
    #[error(transparent)]
    Access(#[from] AccessError),
}

pub fn is_due(attachment: &AttachmentRecord, settings: &Settings) -> bool {
    if settings.publishes && attachment.deleting { attachment.protected } else { !attachment.attached }
}

pub fn steps(observed: Observed, settings: &Settings) -> Vec<Step> {
    if !is_due(observed.attachment, settings) && !observed.forced {
        return Vec::new();
    }
    if !settings.publishes {
        return vec![Step::RecordAttached];
    }
    let mut steps = Vec::new();
    let planned = if observed.attachment.deleting {
        detach(observed, &mut steps)
    } else {
        attach(observed, settings, &mut steps)
    };
    steps.extend(planned.err().map(Step::Fail));
    steps
}

/// The attachment's finalizer comes last, so that one which never reached the driver can go without a call.
fn attach(observed: Observed, settings: &Settings, steps: &mut Vec<Step>) -> Result<(), Problem> {
    let Observed { attachment, volume, .. } = observed;
    if let (Source::Volume(name), Some(volume)) = (&attachment.source, volume) {
        if volume.deleting {
            return Err(Problem::VolumeDeleting(name.clone()));
        }
        steps.extend((!volume.protected).then_some(Step::ProtectVolume));
    }
    let CsiVolume { handle, settings: traits } = observed.target()?;
    let mut usage = traits.usage.clone();
    if usage.fs_type.is_empty() {
        usage.fs_type.clone_from(&settings.default_fs_type);
    }
    let capability = usage.capability(settings.single_node_multi_writer)?;
    steps.extend(traits.publish_secret.clone().map(Step::ReadSecret));
    let node_id = observed.node_id.ok_or_else(|| Problem::NoNodeId(attachment.node.clone()))?;
    if !attachment.protected || attachment.noted_node_id.as_deref() != Some(node_id) {
        steps.push(Step::ProtectAttachment { node_id: node_id.into() });
    }
    let request = ControllerPublishVolumeRequest {
        volume_id: handle.to_string(),
        node_id: node_id.into(),
        volume_capability: Some(capability),
        readonly: traits.read_only && settings.honours_read_only,
        volume_context: traits.attributes.clone(),
        ..Default::default()
    };
    steps.extend([Step::Publish(traits.origin, request.into()), Step::RecordAttached]);
    Ok(())
}

/// The finalizer goes before the status changes, or a crash between the two would unpublish twice.
fn detach(observed: Observed, steps: &mut Vec<Step>) -> Result<(), Problem> {
    let CsiVolume { handle, settings: traits } = observed.target()?;
    steps.extend(traits.publish_secret.clone().map(Step::ReadSecret));
    let node_id = observed.last_node_id().ok_or_else(|| Problem::NoNodeId(observed.attachment.node.clone()))?;
    let request = ControllerUnpublishVolumeRequest {
        volume_id: handle.to_string(),
        node_id: node_id.into(),
        ..Default::default()
    };
    steps.push(Step::Unpublish(traits.origin, request));
    steps.extend(observed.attachment.protected.then_some(Step::ReleaseAttachment));
    steps.push(Step::RecordDetached);
    Ok(())
}

impl<'a> Observed<'a> {
    pub fn target(&self) -> Result<&'a CsiVolume, Problem> {
        match &self.attachment.source {
            Source::Volume(name) => {
                let volume = self.volume.ok_or_else(|| Problem::NoVolume(name.clone()))?;
                volume.target.as_ref().map_err(|error| (**error).clone().into())
            }
            Source::Inline(target) => (**target).as_ref().map_err(|error| error.clone().into()),
            Source::Ambiguous => Err(Problem::AmbiguousSource),
        }
    }

    pub fn last_node_id(&self) -> Option<&'a str> {
        self.node_id.or(self.attachment.noted_node_id.as_deref())
    }
}

/// A delete that races with our finalizer can remove an attachment in spite of it. If the attach had not been reported,
/// nothing can have mounted the volume, and this gives the attachment as it would have been, to detach it.
pub fn undo(vanished: &AttachmentRecord) -> Option<AttachmentRecord> {
    let was_attaching = vanished.protected && !vanished.deleting && !vanished.attached;
    was_attaching.then(|| AttachmentRecord { deleting: true, protected: false, ..vanished.clone() })
}

/// Whether a PV's finalizer should go once no attachment names the PV.
pub fn outlives_finalizer(volume: &VolumeRecord) -> bool {
    volume.protected && (volume.deleting || volume.rolled_back)
}

#[cfg(test)]
mod tests;
