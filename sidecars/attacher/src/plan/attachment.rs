//! Chooses the next step for a VolumeAttachment. It is asked again after each step, with what that step has learnt.

use outrigger_common::{
    cluster::StringMap,
    driver::{CallError, Code, Finality},
    storage::CsiVolume,
};
use outrigger_proto::csi::ControllerPublishVolumeRequest;

use super::{
    observed::{Observed, Settings},
    publications::{Publications, is_essential},
    step::{Problem, Progress, Publication, Step},
};
use crate::{
    node_ids::MAX_NODE_IDS,
    records::{AttachmentRecord, Source},
};

/// How often one reconcile tries to store the VolumeAttachment's finalizer.
const MAX_PATCHES: u32 = 10;

/// Whether the VolumeAttachment waits for an attach or a detach.
pub fn is_due(attachment: &AttachmentRecord, settings: &Settings) -> bool {
    if is_detaching(attachment, settings) { attachment.protected } else { !attachment.attached }
}

/// For a driver that does not publish, a deletion matters only if our finalizer is left from a time when it did.
pub fn is_detaching(attachment: &AttachmentRecord, settings: &Settings) -> bool {
    attachment.deleting && (settings.publishes || attachment.protected)
}

/// Whether the next step rests on the caches of other VolumeAttachments and of PVs. A detach does, and so does an
/// attach with a former node ID.
///
/// An attach whose PV is missing also waits, because the PV's arrival in the first list would not end its back-off.
pub fn needs_first_lists(observed: Observed, progress: &Progress) -> bool {
    let lacks_volume = progress.volume_is_fresh && observed.volume.is_none();
    let is_plain_attach = !observed.attachment.deleting && observed.former_node_ids().is_empty() && !lacks_volume;
    !is_plain_attach && progress.publish_context.is_none()
}

pub fn next(observed: Observed, progress: &Progress, settings: &Settings) -> Step {
    if let Some(publish_context) = &progress.publish_context {
        return Step::RecordAttached(publish_context.clone());
    }
    if progress.finalizer_was_removed || (observed.is_detach_unrecorded && !observed.attachment.protected) {
        return Step::RecordDetached;
    }
    if !is_due(observed.attachment, settings) && !observed.forced {
        return Step::Stop;
    }
    if !settings.publishes {
        return if is_detaching(observed.attachment, settings) {
            release(progress)
        } else {
            Step::RecordAttached(StringMap::new())
        };
    }
    let step =
        if observed.attachment.deleting { detach(observed, progress) } else { attach(observed, progress, settings) };
    step.unwrap_or_else(Step::Fail)
}

/// The VolumeAttachment gets its finalizer last, so that one which never reached the driver can go without a call.
fn attach(observed: Observed, progress: &Progress, settings: &Settings) -> Result<Step, Problem> {
    let attachment = observed.attachment;
    if let Source::Volume(name) = &attachment.source {
        match observed.volume {
            Some(volume) if volume.deleting => return Err(Problem::VolumeDeleting(name.clone())),
            Some(volume) if !volume.protected && !progress.volume_was_patched => {
                return Ok(Step::ProtectVolume(name.clone()));
            }
            _ if !progress.volume_is_fresh => return Ok(Step::FetchVolume(name.clone())),
            _ => {}
        }
    }
    let volume = observed.csi_volume()?;
    let mut request = publish_request(volume, settings)?;
    let node_id = observed.node_id.ok_or_else(|| Problem::NoNodeId((*attachment.node).clone()))?;
    request.node_id = node_id.into();

    let noted = observed.noted_node_ids()?;
    let mut node_ids = noted.to_vec();
    // A pod may be using an attached volume, and a former ID may be another name for the very same machine.
    if !attachment.attached {
        let formers = Publications::of(observed, node_id)?.except_on(node_id).unless_in_use(observed, progress);
        let Some(Publications { due, given_up }) = formers else { return Ok(Step::SyncAttachments) };
        if !given_up.is_empty() && !progress.has_warned {
            return Ok(Step::GiveUp(given_up));
        }
        // Their IDs stay noted, so that the detach tries them again.
        let mut still_published: Vec<_> = given_up.into_iter().map(|former| former.node_id).collect();
        for former in due {
            let Some(result) = progress.unpublish_result(&former) else { return Ok(unpublish(former, progress)) };
            let Err(error) = result else { continue };
            match finality_for_former(error) {
                // If both IDs name one machine, an unpublish that is still running could undo the publish.
                Finality::Open => return Err(Problem::UnpublishFormer(former, error.clone())),
                Finality::Final => still_published.push(former.node_id),
                Finality::Infeasible => {}
            }
        }
        node_ids.retain(|id| still_published.contains(id));
    }
    node_ids.retain(|id| id != node_id);
    node_ids.push(node_id.into());

    if let Some(step) = read_secret(volume, progress) {
        Ok(step)
    } else if node_ids.len() > MAX_NODE_IDS {
        Err(Problem::TooManyNodeIds)
    } else if !attachment.protected || node_ids != noted {
        if progress.attachment_patches >= MAX_PATCHES {
            return Err(Problem::Contended);
        }
        Ok(Step::ProtectAttachment(node_ids))
    } else if !progress.attachment_is_fresh {
        Ok(Step::FetchAttachment)
    } else {
        Ok(Step::Publish(volume.clone(), request.into()))
    }
}

/// The finalizer goes before the status changes, or a crash between the two would unpublish twice.
fn detach(observed: Observed, progress: &Progress) -> Result<Step, Problem> {
    let attachment = observed.attachment;
    if let Source::Volume(name) = &attachment.source
        && observed.volume.is_none()
        && !progress.volume_is_fresh
    {
        return Ok(Step::FetchVolume(name.clone()));
    }
    observed.published_volumes()?;
    observed.noted_node_ids()?;
    let node_id = observed.latest_node_id().ok_or_else(|| Problem::NoNodeId((*attachment.node).clone()))?;
    let publications = Publications::of(observed, node_id)?.unless_in_use(observed, progress);
    let Some(Publications { due, given_up }) = publications else { return Ok(Step::SyncAttachments) };

    // Every publication is tried, so that a failure on a replaced machine does not hold the volume on the present one.
    let mut problem = None;
    for publication in due {
        match progress.unpublish_result(&publication) {
            None => return Ok(unpublish(publication, progress)),
            Some(Err(error)) if is_essential(observed, &publication) => {
                problem = Some(Problem::Unpublish(error.clone()));
            }
            Some(Err(error)) if finality_for_former(error) != Finality::Infeasible => {
                problem.get_or_insert(Problem::UnpublishFormer(publication, error.clone()));
            }
            Some(_) => {}
        }
    }
    match problem {
        Some(problem) => Err(problem),
        None if !given_up.is_empty() && !progress.has_warned => Ok(Step::GiveUp(given_up)),
        // If every publication is left to other VolumeAttachments, nothing has confirmed the deletion yet.
        None if progress.unpublished.is_empty() && !progress.attachment_is_fresh => Ok(Step::FetchAttachment),
        None if attachment.protected => Ok(Step::RemoveFinalizer),
        None => Ok(Step::RecordDetached),
    }
}

/// A driver that no longer publishes cannot be asked to unpublish, and the finalizer would stay for ever.
fn release(progress: &Progress) -> Step {
    if progress.has_warned { Step::RemoveFinalizer } else { Step::SkipUnpublish }
}

/// A driver that no longer knows a former node ID or handle never will, so waiting for it would block for ever.
fn finality_for_former(error: &CallError) -> Finality {
    error.finality(&[], &[Code::NOT_FOUND, Code::INVALID_ARGUMENT])
}

/// The VolumeAttachment is read after the Secret, as the last thing before the call.
fn unpublish(publication: Publication, progress: &Progress) -> Step {
    if let Some(step) = read_secret(&publication.volume, progress) {
        step
    } else if progress.attachment_is_fresh {
        Step::Unpublish(publication)
    } else {
        Step::FetchAttachment
    }
}

/// The step that reads the volume's Secret, unless it has none or that is at hand.
fn read_secret(volume: &CsiVolume, progress: &Progress) -> Option<Step> {
    let reference = volume.settings.publish_secret.as_ref()?;
    (progress.secret.as_ref() != Some(reference)).then(|| Step::ReadSecret(reference.clone()))
}

fn publish_request(volume: &CsiVolume, settings: &Settings) -> Result<ControllerPublishVolumeRequest, Problem> {
    let mut usage = volume.settings.usage.clone();
    if usage.fs_type.is_empty() {
        usage.fs_type.clone_from(&settings.default_fs_type);
    }
    Ok(ControllerPublishVolumeRequest {
        volume_id: volume.handle.to_string(),
        volume_capability: Some(usage.capability(settings.single_node_multi_writer)?),
        readonly: volume.settings.read_only && settings.honours_read_only,
        volume_context: volume.settings.attributes.clone(),
        ..Default::default()
    })
}
