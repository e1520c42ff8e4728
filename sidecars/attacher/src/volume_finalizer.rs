//! Removes our finalizer from a PV that no longer needs it, or says why it stays.

use std::sync::Arc;

use outrigger_common::{
    cluster::{Key, Object, api::Subresource, events::Severity, finalizers, queue::Outcome},
    storage::PersistentVolume,
};

use crate::{context::Context, plan, records::VolumeRecord, report};

pub async fn reconcile(context: Arc<Context>, key: Key) -> Outcome {
    let Some(volume) = context.volumes.get(key.as_str()).filter(|volume| plan::awaits_finalizer_removal(volume)) else {
        context.volume_warnings.forget(&key);
        return Outcome::Idle;
    };
    let object = report::reference(PersistentVolume::KIND, &key, &volume.uid);
    let finalizer = &context.reducer.finalizer;
    if let Err(error) = remove_finalizer(&context, &key, &volume).await {
        let message = format!("Cannot remove the finalizer {finalizer}: {error}");
        if context.volume_warnings.is_new(&key, &message) {
            tracing::warn!(err = %error, "Cannot remove the PersistentVolume's finalizer");
        }
        context.reporter.record(&object, Severity::Warning, "FailedRemoveFinalizer", &message).await;
        return Outcome::Retry;
    }
    context.volume_warnings.forget(&key);
    if volume.deleting
        && let Some(attachment) = context.attachments.lookup(&key).first()
    {
        let message = format!("The finalizer {finalizer} stays while the VolumeAttachment {attachment} names the PV");
        context.reporter.record(&object, Severity::Normal, "WaitingForDetach", &message).await;
    }
    Outcome::Idle
}

async fn remove_finalizer(context: &Context, key: &Key, volume: &VolumeRecord) -> anyhow::Result<()> {
    // A cached VolumeAttachment enqueues the PV when it goes, so there is no need to sync yet.
    if context.attachments.has_any(key) {
        return Ok(());
    }
    let sync = context.attachments.sync(|attachments| attachments.has_any(key));
    let Some(has_attachments) = context.term.unless_closing(sync).await.transpose()? else { return Ok(()) };
    let patch = |current: &Arc<VolumeRecord>| {
        let may_remove = current.uid == volume.uid && plan::may_remove_finalizer(current, &has_attachments);
        may_remove.then(|| finalizers::remove_strategic(&current.uid, &context.reducer.finalizer))
    };
    context.volumes.patch_with_retry(context.api(), key, Subresource::None, patch).await?;
    Ok(())
}
