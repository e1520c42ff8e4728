//! Carries out the planner's steps.

use std::sync::Arc;

use jiff::Timestamp;
use outrigger_common::{
    cluster::{
        StringMap,
        api::{ApiError, Patch, Subresource},
        events::ObjectReference,
        queue::{Outcome, Queue},
        secrets::Secret,
    },
    controller::{Driver, Term},
    driver::{CallError, Origin},
};
use outrigger_proto::csi;

use crate::{
    content::Content,
    plan::{self, Answer, Attempt, Call, Reply, SecretFailure, Settings, Step, Warning, Write, Written},
    stores::Stores,
};

/// A reconcile takes fewer than fifteen steps, and two more for each conflict.
const MAX_STEPS: usize = 40;

pub struct Executor {
    pub term: Term,
    pub driver: Driver,
    pub settings: Settings,
}

impl Executor {
    /// Takes steps until the planner ends the reconcile.
    pub async fn run(&self, stores: &Stores, queue: &Arc<Queue>, attempt: &mut Attempt) -> Outcome {
        let api = &self.term.api;
        let mut secret = Secret::default();
        for _ in 0..MAX_STEPS {
            let (step, content) = (plan::next(&self.settings, attempt, Timestamp::now()), attempt.content());
            let reply = match &step {
                Step::GetContent => stores.get_content(api, &content.name).await.map(Reply::Content),
                Step::GetClass(name) => stores.get_class(api, name).await.map(Reply::Class),
                Step::ReadSecret(reference) => {
                    let outcome = self.term.read_secret(Some(reference), queue, &content.name).await;
                    let outcome = outcome.map(|read| secret = read).map_err(SecretFailure::from);
                    // A lasting failure is logged with its Event.
                    if let Err(SecretFailure { message, is_lasting: false }) = &outcome {
                        tracing::warn!(err = message, "Cannot read the Secret; trying again");
                    }
                    Ok(Reply::Secret(outcome))
                }
                Step::Write(write, warning) => {
                    self.write(stores, content, write, warning.as_ref()).await.map(Reply::Write)
                }
                Step::Call(call, reference) => {
                    let secrets = reference.as_ref().map(|_| secret.clone().into_request_field());
                    Ok(Reply::Call(self.call(call.clone(), secrets.unwrap_or_default()).await))
                }
                Step::End(outcome, warning) => {
                    self.warn(stores, content, warning.as_ref());
                    if let Outcome::Done(operation) = outcome {
                        tracing::debug!(operation, handle = content.handle(), "The content's request is met");
                    }
                    return *outcome;
                }
            };
            let reply = reply.unwrap_or_else(|error| {
                tracing::warn!(err = %error, "A request to the API server has failed; trying again");
                Reply::ApiFailure
            });
            attempt.record(step, reply);
        }
        tracing::warn!("The content keeps changing, or does not keep what is written to it; trying again");
        Outcome::RetryRateLimited
    }

    async fn write(
        &self,
        stores: &Stores,
        content: &Content,
        write: &Write,
        warning: Option<&Warning>,
    ) -> Result<Written, ApiError> {
        let (subresource, patch) = write.patch(content);
        // A write to the metadata may remove the content and lose its reply, so its warning is recorded first.
        let (before, after) = if subresource == Subresource::Status { (None, warning) } else { (warning, None) };
        self.warn(stores, content, before);
        match stores.patch_content(&self.term.api, &content.name, subresource, &Patch::Merge(patch)).await {
            Ok(written) => {
                self.warn(stores, content, after);
                Ok(Written::Applied(written))
            }
            Err(error) if error.is_conflict() => Ok(Written::Conflict),
            Err(error) => Err(error),
        }
    }

    async fn call(&self, call: Call, secrets: StringMap) -> Result<Answer, CallError> {
        let (driver, origin) = (&self.driver, Origin::Native);
        Ok(match call {
            Call::CreateSnapshot(request) => {
                Answer::Snapshot(driver.call(origin, csi::CreateSnapshotRequest { secrets, ..request }).await?.snapshot)
            }
            Call::ListSnapshots(request) => {
                let reply = driver.call(origin, csi::ListSnapshotsRequest { secrets, ..request }).await?;
                Answer::Snapshot(reply.entries.into_iter().next().and_then(|entry| entry.snapshot))
            }
            Call::DeleteSnapshot(request) => {
                driver.call(origin, csi::DeleteSnapshotRequest { secrets, ..request }).await?;
                Answer::Deleted
            }
            Call::CreateGroup(request) => {
                let request = csi::CreateVolumeGroupSnapshotRequest { secrets, ..request };
                Answer::Group(driver.call(origin, request).await?.group_snapshot)
            }
            Call::GetGroup(request) => {
                let request = csi::GetVolumeGroupSnapshotRequest { secrets, ..request };
                Answer::Group(driver.call(origin, request).await?.group_snapshot)
            }
            Call::DeleteGroup(request) => {
                driver.call(origin, csi::DeleteVolumeGroupSnapshotRequest { secrets, ..request }).await?;
                Answer::Deleted
            }
        })
    }

    fn warn(&self, stores: &Stores, content: &Content, warning: Option<&Warning>) {
        let Some(Warning { reason, message }) = warning else { return };
        tracing::warn!(reason, err = message, "The content's request is not met");
        let (key, uid) = (content.name.clone(), content.uid.clone());
        let reference = ObjectReference { kind: stores.kind, key, uid, version: content.version };
        self.term.events.warning(&reference, reason, message);
    }
}
