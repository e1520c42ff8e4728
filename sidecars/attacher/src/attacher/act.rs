//! Carries out the planned steps.

use std::{ops::ControlFlow, sync::Arc};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use outrigger_common::{
    cluster::{
        Key, Object, StringMap,
        api::{ApiError, Patch, Subresource, json_patch},
        finalizers,
        queue::Outcome,
        secrets::{Secret, SecretError},
    },
    driver::CallError,
    storage, text,
};
use serde_json::{Value, json};

use super::Attacher;
use crate::{
    plan::{self, Observed, Problem, Step},
    records::{AttachmentRecord, NODE_ID_ANNOTATION, Source, VolumeRecord},
};

/// The API server refuses a longer message.
const MESSAGE_LIMIT: usize = 1024;

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Problem(#[from] Problem),
    #[error(transparent)]
    Secret(#[from] SecretError),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error(transparent)]
    Api(#[from] ApiError),
    /// The error's own write would fare no better.
    #[error("cannot record the result: {0}")]
    Unrecorded(ApiError),
}

/// One pass over one attachment, with what its steps hand on.
struct Reconciliation<'a> {
    attacher: &'a Attacher,
    key: &'a Key,
    attachment: &'a AttachmentRecord,
    volume: Option<Arc<VolumeRecord>>,
    secret: Secret,
    publish_context: StringMap,
}

impl Attacher {
    pub(super) async fn settle_attachment(self: Arc<Self>, key: Key) -> Outcome {
        let current = self.attachment(&key);
        let vanished = self.vanished.lock().remove(&key).filter(|_| current.is_none() && self.settings.publishes);
        let forced = self.forced.lock().remove(&key) || vanished.is_some();
        let is_due = |attachment: &Arc<AttachmentRecord>| forced || plan::is_due(attachment, &self.settings);
        let Some(attachment) = current.or_else(|| vanished.clone()).filter(is_due) else { return Outcome::Idle };
        let operation = if attachment.deleting && self.settings.publishes { "detach" } else { "attach" };
        let mut pass = Reconciliation {
            attacher: &self,
            key: &key,
            attachment: &attachment,
            volume: None,
            secret: Secret::default(),
            publish_context: StringMap::new(),
        };
        match pass.run(forced).await {
            Ok(()) => {
                tracing::debug!(node = %attachment.node, "Finished the {operation}");
                Outcome::Done(operation)
            }
            Err(failure) => {
                tracing::warn!(node = %attachment.node, err = %failure, "Cannot {operation}");
                pass.record_failure(&failure).await;
                let may_pass = !matches!(failure, Failure::Problem(_));
                self.vanished.lock().extend(vanished.filter(|_| may_pass).map(|vanished| (key.clone(), vanished)));
                Outcome::Retry
            }
        }
    }

    pub(super) async fn release_volume(self: Arc<Self>, key: Key) -> Outcome {
        let release = |volume: &Arc<VolumeRecord>| {
            let free = plan::outlives_finalizer(volume) && !self.attachments.has_any(&key);
            free.then(|| finalizers::remove_strategic(&volume.uid, &self.reducer.finalizer))
        };
        let Some(patch) = self.volumes.get(key.as_str()).as_ref().and_then(release) else { return Outcome::Idle };
        match self.volumes.patch(&self.term.api, &key, Subresource::None, &Patch::Strategic(patch)).await {
            Ok(_) => Outcome::Idle,
            Err(error) => {
                tracing::warn!(err = %error, "Cannot remove the finalizer");
                Outcome::Retry
            }
        }
    }

    /// Asks the API server for a PV that the watch may not have shown as it is, or that names another driver.
    async fn volume(&self, name: &Key) -> Result<Option<Arc<VolumeRecord>>, ApiError> {
        if let Some(known) = self.volumes.get(name.as_str()) {
            return Ok(Some(known));
        }
        let reply = self.term.api.get_raw(storage::PersistentVolume::KIND, name).await?;
        reply.map(|reply| Ok(self.reducer.volume(reply.decode()?))).transpose()
    }
}

impl Reconciliation<'_> {
    async fn run(&mut self, forced: bool) -> Result<(), Failure> {
        let Self { attacher, attachment, .. } = *self;
        if let (Source::Volume(name), true) = (&attachment.source, attacher.settings.publishes) {
            self.volume = attacher.volume(name).await?;
        }
        let node_id = attacher.node_ids.get(attachment.node.as_str());
        let observed =
            Observed { attachment, volume: self.volume.as_deref(), node_id: node_id.as_ref().map(Key::as_str), forced };
        for step in plan::steps(observed, &attacher.settings) {
            if self.take(step).await?.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Breaks once the attachment is gone.
    async fn take(&mut self, step: Step) -> Result<ControlFlow<()>, Failure> {
        let Self { attacher, attachment, .. } = *self;
        let (term, finalizer) = (&attacher.term, &attacher.reducer.finalizer);
        match step {
            Step::ProtectVolume => {
                if let (Source::Volume(name), Some(volume)) = (&attachment.source, &self.volume) {
                    let patch = Patch::Strategic(finalizers::add_strategic(&volume.uid, &volume.finalizers, finalizer));
                    let written = attacher.volumes.patch(&term.api, name, Subresource::None, &patch).await?;
                    written.ok_or_else(|| Problem::NoVolume(name.clone()))?;
                }
            }
            Step::ReadSecret(reference) => self.secret = Secret::read(&term.api, Some(&reference)).await?,
            Step::ProtectAttachment { node_id } => {
                let mut patch = finalizers::add_strategic(&attachment.uid, &attachment.finalizers, finalizer);
                patch["metadata"]["annotations"] = json!({NODE_ID_ANNOTATION: node_id});
                return Ok(self.write(Subresource::None, Patch::Strategic(patch)).await?);
            }
            Step::Publish(origin, mut request) => {
                request.secrets = std::mem::take(&mut self.secret).into_request_field();
                self.publish_context = attacher.driver.call(origin, *request).await?.publish_context;
            }
            Step::RecordAttached => {
                let fields = [
                    ("attached", json!(true)),
                    ("attachmentMetadata", json!(self.publish_context)),
                    ("attachError", Value::Null),
                ];
                return self.write_status(fields).await.map_err(Failure::Unrecorded);
            }
            Step::Unpublish(origin, mut request) => {
                request.secrets = std::mem::take(&mut self.secret).into_request_field();
                attacher.driver.call(origin, request).await?;
            }
            Step::ReleaseAttachment => {
                let patch = Patch::Strategic(finalizers::remove_strategic(&attachment.uid, finalizer));
                return Ok(self.write(Subresource::None, patch).await?);
            }
            Step::RecordDetached => {
                let fields =
                    [("attached", json!(false)), ("attachmentMetadata", Value::Null), ("detachError", Value::Null)];
                return Ok(self.write_status(fields).await?);
            }
            Step::Fail(problem) => return Err(problem.into()),
        }
        Ok(ControlFlow::Continue(()))
    }

    async fn record_failure(&self, failure: &Failure) {
        let mut error =
            json!({"time": Time(Timestamp::now()), "message": text::prefix(&failure.to_string(), MESSAGE_LIMIT)});
        let field = match failure {
            Failure::Unrecorded(_) => return,
            _ if self.attachment.deleting => "detachError",
            Failure::Call(call) if self.attacher.records_error_codes && i32::try_from(call.code.0).is_ok() => {
                error["errorCode"] = json!(call.code.0);
                "attachError"
            }
            _ => "attachError",
        };
        if let Err(error) = self.write_status([(field, error)]).await {
            tracing::warn!(err = %error, "Cannot record the error");
        }
    }

    /// A JSON patch replaces each field whole, so no stale key survives in it.
    async fn write_status<const N: usize>(&self, fields: [(&str, Value); N]) -> Result<ControlFlow<()>, ApiError> {
        let guard = json_patch::test(&["metadata", "uid"], &self.attachment.uid);
        let changes = fields.map(|(field, value)| json_patch::set(&["status", field], value));
        self.write(Subresource::Status, Patch::Json(json_patch::Patch(std::iter::once(guard).chain(changes).collect())))
            .await
    }

    async fn write(&self, part: Subresource, patch: Patch) -> Result<ControlFlow<()>, ApiError> {
        let reply = self.attacher.attachments.patch(&self.attacher.term.api, self.key, part, &patch).await?;
        let remains =
            reply.is_some() && self.attacher.attachment(self.key).is_some_and(|now| now.uid == self.attachment.uid);
        Ok(if remains { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    }
}
