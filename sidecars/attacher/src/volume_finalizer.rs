//! Removes our finalizer from a PV that no longer needs it.

use std::sync::Arc;

use outrigger_common::cluster::{Key, api::Subresource, finalizers, queue::Outcome};

use crate::{context::Context, plan, records::VolumeRecord};

pub async fn reconcile(context: Arc<Context>, key: Key) -> Outcome {
    match remove_finalizer(&context, &key).await {
        Ok(()) => Outcome::Idle,
        Err(error) => {
            tracing::warn!(err = %error, "Cannot remove the PersistentVolume's finalizer");
            Outcome::Retry
        }
    }
}

async fn remove_finalizer(context: &Context, key: &Key) -> anyhow::Result<()> {
    let Some(volume) = context.volumes.get(key.as_str()) else { return Ok(()) };
    // A cached VolumeAttachment enqueues the PV when it goes, so there is no need to sync yet.
    if !plan::awaits_finalizer_removal(&volume) || context.attachments.has_any(key) {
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
