//! What the planner asks of the executor, and what it is told in return.

use outrigger_common::{
    cluster::{
        api::{ApiError, Subresource},
        queue::Outcome,
        secrets::{SecretError, SecretRef},
    },
    driver::CallError,
    snapshot::names::MARK,
};
use serde_json::{Value, json};

use super::{
    call::{Answer, Call},
    request::Class,
};
use crate::{
    content::{CALL_ENDED, Content},
    status::Status,
};

/// One piece of I/O.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Reads the content from the API server.
    GetContent,
    /// Reads this class from the API server.
    GetClass(String),
    /// Lists the VolumeSnapshotContents, for the IDs of the snapshots in the group snapshot of this ID.
    ListMembers(String),
    /// Reads this Secret. Its data stays with the executor.
    ReadSecret(SecretRef),
    /// Patches the content, guarded by the version that the attempt has seen. The warning is recorded if that works.
    Write(Write, Option<Warning>),
    /// Calls the driver, with the data of this Secret, which is the last that was read.
    Call(Call, Option<SecretRef>),
    End(Outcome, Option<Warning>),
}

/// A change to the content.
#[derive(Clone, Debug, PartialEq)]
pub enum Write {
    /// Adds or removes the annotation that says that a create call may be unanswered.
    BeingCreated(bool),
    /// Notes in that annotation that the driver has given a final answer since. Upstream removes it at this point.
    CallEnded,
    Status(Status),
    RemoveFinalizer,
}

/// A line in the log, and usually an Event of the type `Warning` on the content.
#[derive(Clone, Debug, PartialEq)]
pub struct Warning {
    pub reason: &'static str,
    pub message: String,
    pub is_event: bool,
}

impl Warning {
    pub(super) fn event(reason: &'static str, message: String) -> Self {
        Self { reason, message, is_event: true }
    }
}

/// How the [`Step`] of the same name ended.
#[derive(Clone, Debug)]
pub enum Reply {
    /// None if the content is gone, or is no longer this driver's.
    Content(Option<Content>),
    /// None if the class does not exist.
    Class(Option<Class>),
    Members(Vec<String>),
    Secret(Result<(), SecretFailure>),
    Write(Written),
    Call(Result<Answer, CallError>),
    /// The API server gave no usable answer to a read or a write. That is retried, and never reaches the status.
    ApiFailure,
}

/// What the API server made of a [`Write`].
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "it lives for one step, and nearly always has a content")]
pub enum Written {
    /// It gives the content as it now stands. None if that is gone.
    Applied(Option<Content>),
    /// The content has changed since it was read.
    Conflict,
}

/// Why a Secret cannot be had.
#[derive(Clone, Debug, PartialEq)]
pub struct SecretFailure {
    pub message: String,
    /// Whether somebody must mend it. If not, the API server has only failed to answer.
    pub is_lasting: bool,
}

impl From<SecretError> for SecretFailure {
    fn from(error: SecretError) -> Self {
        let is_lasting = match &error {
            SecretError::Missing(_) | SecretError::Unusable(..) => true,
            SecretError::Unreadable(_, cause) => cause.is_forbidden() || matches!(cause, ApiError::BadRequest(_)),
        };
        Self { message: error.to_string(), is_lasting }
    }
}

impl Write {
    /// The JSON merge patch for `content`. It touches only our own annotation and finalizer.
    pub fn patch(&self, content: &Content) -> (Subresource, Value) {
        let (family, names) = (content.family(), content.words().names);
        let mut patch = json!({"metadata": {"uid": content.uid, "resourceVersion": content.version}});
        match self {
            Self::BeingCreated(is_set) => {
                patch["metadata"]["annotations"] = json!({names.being_created: is_set.then_some(MARK)});
            }
            Self::CallEnded => patch["metadata"]["annotations"] = json!({names.being_created: CALL_ENDED}),
            Self::RemoveFinalizer => {
                let others = content.finalizers.iter().filter(|name| *name != names.finalizer);
                patch["metadata"]["finalizers"] = others.map(String::as_str).collect();
            }
            Self::Status(status) => {
                patch["status"] = content.status.clone().unwrap_or_default().patch_to(status, family);
                return (Subresource::Status, patch);
            }
        }
        (Subresource::None, patch)
    }
}
