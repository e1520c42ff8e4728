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
    snapshot::LoggedWarnings,
};
use outrigger_proto::csi;

use crate::{
    content::Content,
    plan::{self, Answer, Attempt, Call, Reply, SecretFailure, Settings, Step, Warning, Write, Written},
    stores::Stores,
};

/// A reconcile takes fewer than fifteen steps, and two more for each conflict.
const MAX_STEPS: usize = 40;
/// A driver that ignores the ID in `ListSnapshots` may also give tokens without end.
const MAX_PAGES: usize = 1000;

pub struct Executor {
    pub term: Term,
    pub driver: Driver,
    pub settings: Settings,
    pub logged: LoggedWarnings,
}

impl Executor {
    pub fn new(term: &Term, driver: &Driver, settings: Settings) -> Self {
        Self { term: term.clone(), driver: driver.clone(), settings, logged: LoggedWarnings::default() }
    }

    /// Takes steps until the planner ends the reconcile.
    pub async fn run(&self, stores: &Stores, queue: &Arc<Queue>, attempt: &mut Attempt) -> Outcome {
        let api = &self.term.api;
        let mut secret = Secret::default();
        for _ in 0..MAX_STEPS {
            let (step, content) = (plan::next(&self.settings, attempt, Timestamp::now()), attempt.content());
            let reply = match &step {
                Step::GetContent => stores.get_content(api, &content.name).await.map(Reply::Content),
                Step::GetClass(name) => stores.get_class(api, name).await.map(Reply::Class),
                Step::ListMembers(group) => stores.list_members(api, group).await.map(Reply::Members),
                Step::ReadSecret(reference) => {
                    let outcome = self.term.read_secret(Some(reference), queue, &content.name).await;
                    let outcome = outcome.map(|read| secret = read).map_err(SecretFailure::from);
                    // A lasting failure is logged with its Event.
                    if let Err(SecretFailure { message, is_lasting: false }) = &outcome
                        && self.logged.is_new(&content.name, message)
                    {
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
                    if warning.is_none() {
                        self.logged.forget_if_well(&content.name, *outcome);
                    }
                    if let Outcome::Done(operation) = outcome {
                        tracing::debug!(operation, handle = content.handle(), "The content's request is met");
                    }
                    return *outcome;
                }
            };
            let reply = reply.unwrap_or_else(|error| {
                if self.logged.is_new(&content.name, error.to_string()) {
                    tracing::warn!(err = %error, "A request to the API server has failed; trying again");
                }
                Reply::ApiFailure
            });
            attempt.record(step, reply);
        }
        if self.logged.is_new(&attempt.content().name, MAX_STEPS) {
            tracing::warn!("The content keeps changing, or does not keep what is written to it; trying again");
        }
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
                Answer::Snapshot(self.find_snapshot(csi::ListSnapshotsRequest { secrets, ..request }).await?)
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

    /// Some drivers ignore the ID and list every snapshot, in pages.
    async fn find_snapshot(&self, mut request: csi::ListSnapshotsRequest) -> Result<Option<csi::Snapshot>, CallError> {
        for _ in 0..MAX_PAGES {
            let reply = self.driver.call(Origin::Native, request.clone()).await?;
            let mut snapshots = reply.entries.into_iter().filter_map(|entry| entry.snapshot);
            let found = snapshots.find(|snapshot| snapshot.snapshot_id == request.snapshot_id);
            if found.is_some() || reply.next_token.is_empty() || reply.next_token == request.starting_token {
                return Ok(found);
            }
            request.starting_token = reply.next_token;
        }
        Ok(None)
    }

    fn warn(&self, stores: &Stores, content: &Content, warning: Option<&Warning>) {
        let Some(Warning { reason, message, is_event }) = warning else { return };
        if self.logged.is_new(&content.name, (&content.uid, message)) {
            tracing::warn!(reason, err = message, "The content's request is not met");
        }
        if !is_event {
            return;
        }
        let (key, uid) = (content.name.clone(), content.uid.clone());
        let reference = ObjectReference { kind: stores.contents.kind(), key, uid, version: content.version };
        self.term.events.warning(&reference, reason, message);
    }
}
