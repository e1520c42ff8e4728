//! What the planner asks of the executor, and what it is told in return.

use outrigger_common::cluster::{
    Key, ObjectMeta, ResourceVersion, events::Severity, fingerprint, queue::Outcome, store::Synced,
};
use serde_json::{Value, json};

use crate::{
    records::{Meta, Record, Snapshot},
    resource::{Resource, Target},
};

/// One piece of I/O.
#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// Reads an object from the API server.
    Get(Target),
    /// Lists the claims that match a label selector, from the API server.
    ListClaims {
        namespace: String,
        selector: String,
    },
    /// Waits until the cache of this kind shows every earlier write.
    Sync(Resource, SyncPoint),
    /// Takes this process's lock on a claim's finalizer, until the reconcile ends.
    Lock(Key, Access),
    Write(Write),
    End(Outcome, Option<Event>),
}

/// The point after which a cache must be synced. One reconcile syncs a kind at most once for each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SyncPoint {
    /// The change that began this reconcile.
    Requested,
    /// The deletion of a group's last member.
    MembersDeleted,
    /// The deletion of the VolumeSnapshot whose UID has this fingerprint.
    Deletion(u64),
}

impl SyncPoint {
    pub(super) fn deletion_of(snapshot: &Snapshot) -> Self {
        Self::Deletion(fingerprint(&snapshot.meta.uid))
    }
}

/// Creating a content takes a claim's lock as `Shared`, and removing the claim's finalizer takes it as `Exclusive`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Shared,
    Exclusive,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub target: Target,
    pub request: Request,
    /// They are recorded if the write works.
    pub events: Vec<Event>,
    pub(super) if_refused: Report,
}

/// Each request that changes an object is guarded by its UID and version.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Create(Value),
    Update(Value),
    /// A JSON merge patch.
    Patch(Value),
    PatchStatus(Value),
    Delete {
        uid: String,
        version: ResourceVersion,
    },
}

/// How a failure is reported, by the reasons of its Events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Report {
    /// The failure is written to the snapshot's `status.error`, with one Event of this reason for each new message.
    pub in_status: Option<&'static str>,
    /// An Event of this reason is recorded at each attempt.
    pub in_event: Option<&'static str>,
}

/// An Event on the object that is being reconciled.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
}

/// How a [`Step`] ended.
#[derive(Clone, Debug)]
pub enum Reply {
    /// The object as it stands after a read or a write. None if it does not exist.
    Object(Option<Record>),
    Claims(Vec<ObjectMeta>),
    Synced(Synced<()>),
    Locked,
    /// The object has changed since it was seen, or its name is taken.
    Conflict,
    /// The API server would say the same again: the request is invalid or forbidden.
    Refused(String),
    /// There was no usable answer. That is retried, and never reaches a status.
    Failed,
}

impl Report {
    pub const fn status(reason: &'static str) -> Self {
        Self { in_status: Some(reason), in_event: None }
    }

    pub const fn event(reason: &'static str) -> Self {
        Self { in_status: None, in_event: Some(reason) }
    }

    pub const fn and_event(self, reason: &'static str) -> Self {
        Self { in_event: Some(reason), ..self }
    }
}

impl Event {
    pub(super) fn normal(reason: &'static str, message: String) -> Self {
        Self { severity: Severity::Normal, reason, message }
    }

    pub(super) fn warning(reason: &'static str, message: String) -> Self {
        Self { severity: Severity::Warning, reason, message }
    }
}

impl Request {
    pub(super) fn patch(meta: &Meta, patch: Value) -> Self {
        Self::Patch(guarded(meta, patch))
    }

    pub(super) fn finalizers(meta: &Meta, finalizers: &[&str]) -> Self {
        Self::patch(meta, json!({"metadata": {"finalizers": finalizers}}))
    }

    pub(super) fn status(meta: &Meta, status: &Value) -> Self {
        Self::PatchStatus(guarded(meta, json!({"status": status})))
    }

    pub(super) fn delete(meta: &Meta) -> Self {
        Self::Delete { uid: meta.uid.to_string(), version: meta.version }
    }
}

fn guarded(meta: &Meta, mut patch: Value) -> Value {
    patch["metadata"]["uid"] = json!(meta.uid);
    patch["metadata"]["resourceVersion"] = json!(meta.version);
    patch
}

impl Step {
    pub(super) fn write(target: Target, request: Request, if_refused: Report) -> Self {
        Self::Write(Write { target, request, events: Vec::new(), if_refused })
    }

    /// Adds Events to a write.
    pub(super) fn with_events(mut self, events: impl IntoIterator<Item = Event>) -> Self {
        if let Self::Write(write) = &mut self {
            write.events.extend(events);
        }
        self
    }
}
