//! Reconciles one VolumeAttachment, by carrying out the steps that the planner chooses.

use std::sync::Arc;

use outrigger_common::{
    cluster::{
        Key, StringMap,
        api::{ApiError, Patch, Subresource},
        finalizers,
        queue::Outcome,
        secrets::Secret,
        store::Versioned,
    },
    storage::{CsiVolume, PersistentVolume, VolumeAttachment},
};
use outrigger_proto::csi::{ControllerPublishVolumeRequest, ControllerUnpublishVolumeRequest};
use serde_json::json;

use crate::{
    context::Context,
    error::Error,
    memory::Memory,
    node_ids,
    plan::{self, Observed, Progress, Publication, Step},
    records::{AttachmentRecord, VolumeRecord},
    report::{Trouble, Warning},
    status,
};

/// What follows a step.
enum Flow {
    Continue,
    /// The attach or detach is complete.
    Finished,
    /// There is nothing to do, or the VolumeAttachment has changed so that it is enqueued again.
    Stopped,
}

/// One reconcile, with what its steps hand on to each other.
struct Reconciliation<'a> {
    context: &'a Context,
    key: &'a Key,
    /// The VolumeAttachment as the latest step was planned for it.
    attachment: Arc<AttachmentRecord>,
    /// The VolumeAttachment vanished in the middle of an attach, which is to be undone. `attachment` stands in for it.
    is_undo: bool,
    /// See [`Memory::forced`].
    forced: bool,
    volume: Option<Arc<VolumeRecord>>,
    secret: Secret,
    progress: Progress,
    /// What `ControllerPublishVolume` was called for, until the status may have reported it.
    unreported: Option<(Arc<AttachmentRecord>, CsiVolume)>,
}

pub async fn reconcile(context: Arc<Context>, key: Key) -> Outcome {
    let (forced, vanished) =
        context.memory.update(&key, |memory| (std::mem::take(&mut memory.forced), memory.vanished.clone()));
    let is_undo = vanished.is_some();
    let Some(attachment) = vanished.or_else(|| context.attachment(&key)) else { return forget(&context, &key).await };
    let is_detach = plan::is_detaching(&attachment, &context.settings);
    let operation = if is_detach { "detach" } else { "attach" };
    let node = attachment.node.clone();
    let mut reconciliation = Reconciliation {
        context: &context,
        key: &key,
        volume: context.volume_of(&attachment),
        attachment,
        is_undo,
        forced: forced || is_undo,
        secret: Secret::default(),
        progress: Progress::default(),
        unreported: None,
    };
    let result = reconciliation.run().await;
    if !result.as_ref().is_err_and(Error::is_failed_unpublish) {
        reconciliation.warn_of_failed_unpublishes().await;
    }
    let outcome = match result {
        Ok(Flow::Finished) => {
            tracing::debug!(%node, "Finished the {operation}");
            context.memory.update(&key, |memory| memory.extra_failures = 0);
            context.reporter.logged.forget(&key);
            Outcome::Done(operation)
        }
        Ok(Flow::Stopped | Flow::Continue) => Outcome::Idle,
        Err(error) => {
            reconciliation.warn(error.trouble(is_detach), None, &error.to_string()).await;
            reconciliation.record_error(&error).await;
            Outcome::Retry
        }
    };
    // The informer enqueues a VolumeAttachment that was forced away, but cannot tell that a publish was under way.
    if let Some((attachment, volume)) = &reconciliation.unreported
        && context.attachment(&key).is_none()
    {
        context.attachment_vanished(&key, attachment, Some(volume));
    }
    if let Err(error) = context.note_volumes(&key).await {
        warn_once(&context, &key, "Cannot note the volume of a PersistentVolume that has gone", &error);
        return Outcome::Retry;
    }
    outcome
}

/// Drops what is remembered of a VolumeAttachment that has left the cache, unless it exists and does not decode.
async fn forget(context: &Context, key: &Key) -> Outcome {
    if context.memory.get(key) != Memory::default() {
        match context.attachments.fetch::<VolumeAttachment>(context.api(), key).await {
            Ok(None) => context.memory.set(key, Memory::default()),
            Ok(Some(_)) => {}
            Err(error) => {
                warn_once(context, key, "Cannot tell whether the VolumeAttachment is gone", &error);
                return Outcome::Retry;
            }
        }
    }
    context.reporter.logged.forget(key);
    Outcome::Idle
}

fn warn_once(context: &Context, key: &Key, summary: &str, error: &ApiError) {
    if context.reporter.logged.is_new(key, (summary, error.to_string())) {
        tracing::warn!(err = %error, "{summary}");
    }
}

impl Reconciliation<'_> {
    async fn run(&mut self) -> Result<Flow, Error> {
        let context = self.context;
        loop {
            let memory = context.memory.get(self.key);
            let current = if self.is_undo { memory.vanished } else { context.attachment(self.key) };
            // A new VolumeAttachment of this name, or a deletion before the publish, gets a reconcile of its own.
            let is_same_request = |current: &Arc<AttachmentRecord>| {
                current.uid == self.attachment.uid
                    && (current.deleting == self.attachment.deleting || self.progress.publish_context.is_some())
            };
            let Some(current) = current.filter(is_same_request) else {
                return Ok(if self.progress.finalizer_was_removed { Flow::Finished } else { Flow::Stopped });
            };
            self.attachment = current.clone();
            let volume = self.volume.clone();
            let node_id = context.node_ids.get(self.attachment.node.as_str());
            let observed = Observed {
                remembered: &memory.volumes,
                node_id: node_id.as_ref().map(Key::as_str),
                forced: self.forced,
                is_undo: self.is_undo,
                extra_failures: memory.extra_failures,
                is_detach_unrecorded: memory.is_detach_unrecorded,
                ..Observed::of(&current, volume.as_deref())
            };
            if !context.first_lists_done.initialized() && plan::needs_first_lists(observed, &self.progress) {
                if context.term.unless_closing(context.first_lists_done.wait()).await.is_none() {
                    return Ok(Flow::Stopped);
                }
                // What was read of the VolumeAttachment and its PV before the wait is out of date.
                (self.volume, self.progress) = (context.volume_of(&self.attachment), Progress::default());
                continue;
            }
            let used_by_others = &context.used_by_others(observed);
            let step = plan::next(Observed { used_by_others, ..observed }, &self.progress, &context.settings);
            match self.carry_out(step.clone()).await {
                Ok(Flow::Continue) => self.progress.completed(&step),
                Ok(end) => return Ok(end),
                Err(error) => {
                    let after = plan::after_failure(&step, observed, error.is_refusal());
                    context.memory.update(self.key, |memory| {
                        memory.extra_failures = after.extra_failures;
                        memory.is_detach_unrecorded |= matches!(step, Step::RemoveFinalizer | Step::RecordDetached);
                    });
                    if !after.goes_on {
                        return Err(error);
                    }
                    self.progress.attachment_is_fresh = false;
                }
            }
        }
    }

    async fn carry_out(&mut self, step: Step) -> Result<Flow, Error> {
        let (context, attachment) = (self.context, self.attachment.clone());
        match step {
            Step::FetchVolume(name) => {
                let volume = context.volumes.fetch::<PersistentVolume>(context.api(), &name).await?;
                self.volume = volume.map(|volume| context.reducer.volume(volume));
            }
            Step::ProtectVolume(name) => self.protect_volume(&name).await?,
            Step::SyncAttachments => {
                let sync = context.attachments.sync(|_| ());
                let Some(synced) = context.term.unless_closing(sync).await else { return Ok(Flow::Stopped) };
                self.progress.attachments_synced = Some(synced?);
            }
            Step::ReadSecret(reference) => {
                self.secret = context.term.read_secret(Some(&reference), &context.attachment_queue, self.key).await?;
            }
            Step::FetchAttachment => return Ok(self.fetch_attachment().await?),
            Step::ProtectAttachment(node_ids) => return Ok(self.protect_attachment(&node_ids).await?),
            Step::Publish(volume, request) => self.publish(&volume, *request).await?,
            Step::Unpublish(publication) => self.unpublish(publication).await,
            Step::GiveUp(publications) => {
                // Those that this reconcile has tried are done, or get a warning with the driver's error.
                for publication in publications.iter().filter(|it| self.progress.unpublish_result(it).is_none()) {
                    self.warn_of_leftover(publication, "the tries to unpublish it are used up").await;
                }
            }
            Step::SkipUnpublish => {
                let cause = "the volume may still be published, but the driver no longer has PUBLISH_UNPUBLISH_VOLUME";
                self.warn(Trouble::LeftPublished, None, cause).await;
            }
            Step::RemoveFinalizer => {
                let patch = finalizers::remove_strategic(&attachment.uid, &context.reducer.finalizer);
                self.patch(Subresource::None, &Patch::Strategic(patch)).await?;
            }
            Step::RecordAttached(publish_context) => {
                self.record_attached(publish_context).await.map_err(Error::Unrecorded)?;
                return Ok(Flow::Finished);
            }
            Step::RecordDetached => {
                if self.is_undo {
                    self.end_undo();
                } else {
                    self.patch(Subresource::Status, &status::detached(&attachment.uid))
                        .await
                        .map_err(Error::Unrecorded)?;
                    context.memory.update(self.key, |memory| memory.is_detach_unrecorded = false);
                }
                return Ok(Flow::Finished);
            }
            Step::Fail(problem) => return Err(problem.into()),
            Step::Stop => return Ok(Flow::Stopped),
        }
        Ok(Flow::Continue)
    }

    async fn protect_volume(&mut self, name: &Key) -> Result<(), ApiError> {
        let context = self.context;
        let Some(volume) = &self.volume else { return Ok(()) };
        let patch = finalizers::add_strategic(&volume.uid, &volume.finalizers, &context.reducer.finalizer);
        let reply = context.volumes.patch(context.api(), name, Subresource::None, &Patch::Strategic(patch)).await?;
        self.volume = reply.map(|reply| reply.object()).transpose()?.map(|volume| context.reducer.volume(volume));
        Ok(())
    }

    /// The answer goes into the store, from which the next step is planned. An attach or a detach goes on only if the
    /// VolumeAttachment exists, and an undo only if it does not.
    async fn fetch_attachment(&self) -> Result<Flow, ApiError> {
        let context = self.context;
        let exists = context.attachments.fetch::<VolumeAttachment>(context.api(), self.key).await?.is_some();
        if exists && self.is_undo {
            self.end_undo();
        }
        let goes_on = if self.is_undo { !exists } else { exists };
        Ok(if goes_on { Flow::Continue } else { Flow::Stopped })
    }

    async fn protect_attachment(&self, ids: &[String]) -> Result<Flow, ApiError> {
        let Self { context, attachment, .. } = self;
        let Some(Versioned { version, .. }) = context.attachments.versioned(self.key.as_str()) else {
            return Ok(Flow::Stopped);
        };
        let mut patch = finalizers::add_strategic(&attachment.uid, &attachment.finalizers, &context.reducer.finalizer);
        patch["metadata"]["annotations"] = node_ids::patch(ids);
        patch["metadata"]["resourceVersion"] = json!(version);
        match self.patch(Subresource::None, &Patch::Strategic(patch)).await {
            Ok(true) => Ok(Flow::Continue),
            Ok(false) => Ok(Flow::Stopped),
            Err(error) if error.is_conflict() => self.fetch_attachment().await,
            Err(error) => Err(error),
        }
    }

    async fn publish(&mut self, volume: &CsiVolume, request: ControllerPublishVolumeRequest) -> Result<(), Error> {
        let cached = self.context.volume_of(&self.attachment);
        let cached_handle = cached.as_ref().and_then(|cached| Some(&cached.csi.as_ref().ok()?.handle));
        // The PV may have been replaced before an earlier publish, or since this reconcile read it.
        let pv_has_changed = self.volume.is_some() && cached_handle != Some(&volume.handle);
        self.context.memory.update(self.key, |memory| {
            if pv_has_changed || !memory.volumes.is_empty() {
                memory.remember(volume);
            }
        });
        self.context.note_volumes(self.key).await?;
        self.unreported = Some((self.attachment.clone(), volume.clone()));
        let request = ControllerPublishVolumeRequest { secrets: self.secrets_for(volume), ..request };
        let reply = self.context.driver.call(volume.settings.origin, request).await?;
        self.progress.publish_context = Some(reply.publish_context);
        Ok(())
    }

    async fn record_attached(&mut self, publish_context: StringMap) -> Result<(), ApiError> {
        let existed = self.patch(Subresource::Status, &status::attached(&self.attachment.uid, publish_context)).await;
        if !matches!(existed, Ok(false)) {
            self.unreported = None;
            // The cache does not show the status if the reply was lost, or does not decode.
            if !self.context.attachment(self.key).is_some_and(|cached| cached.attached) {
                self.context.memory.update(self.key, Memory::attach_may_be_reported);
            }
        }
        existed.map(drop)
    }

    /// The planner decides what a failure means.
    async fn unpublish(&mut self, publication: Publication) {
        let Publication { volume, node_id } = &publication;
        let request = ControllerUnpublishVolumeRequest {
            volume_id: volume.handle.to_string(),
            node_id: node_id.clone(),
            secrets: self.secrets_for(volume),
        };
        let result = self.context.driver.call(volume.settings.origin, request).await.map(drop);
        self.progress.unpublished.push((publication, result));
    }

    /// The Secret at hand may have been read for another volume, if this one has none.
    fn secrets_for(&self, volume: &CsiVolume) -> StringMap {
        if volume.settings.publish_secret.is_some() {
            self.secret.clone().into_request_field()
        } else {
            StringMap::new()
        }
    }

    /// A failure on a former node ID or handle need not fail the reconcile, and would otherwise leave no trace.
    async fn warn_of_failed_unpublishes(&self) {
        for (publication, result) in &self.progress.unpublished {
            if let Err(error) = result {
                self.warn_of_leftover(publication, &error.to_string()).await;
            }
        }
    }

    async fn warn_of_leftover(&self, Publication { volume, node_id }: &Publication, why: &str) {
        let cause = format!("the volume may still be published on the node ID {node_id}: {why}");
        self.warn(Trouble::LeftPublished, Some(volume), &cause).await;
    }

    fn end_undo(&self) {
        self.context.memory.update(self.key, |memory| {
            if memory.vanished.as_ref() == Some(&self.attachment) {
                *memory = Memory::default();
            }
        });
    }

    /// `volume` is the one that the warning is about, if that may not be the VolumeAttachment's own.
    async fn warn(&self, trouble: Trouble, volume: Option<&CsiVolume>, cause: &str) {
        let Self { context, key, attachment, .. } = self;
        let remembered = context.memory.get(key).volumes;
        let own = Observed::of(attachment, self.volume.as_deref()).csi_volume().ok().or(remembered.last());
        let handle = volume.or(own).map(|volume| &*volume.handle);
        context.reporter.warn(Warning { key, attachment, trouble, handle, cause }).await;
    }

    async fn record_error(&self, error: &Error) {
        if self.is_undo {
            // Nobody can mend a VolumeAttachment that is gone, so a retry would meet the same problem.
            if matches!(error, Error::Problem(_)) && !error.is_failed_unpublish() {
                self.end_undo();
            }
            return;
        }
        if let Some(patch) = error.status_patch(&self.attachment, self.context.records_error_codes)
            && let Err(error) = self.patch(Subresource::Status, &patch).await
        {
            warn_once(self.context, self.key, "Cannot record the error", &error);
        }
    }

    /// Tells whether the VolumeAttachment existed.
    async fn patch(&self, subresource: Subresource, patch: &Patch) -> Result<bool, ApiError> {
        Ok(self.context.attachments.patch(self.context.api(), self.key, subresource, patch).await?.is_some())
    }
}
