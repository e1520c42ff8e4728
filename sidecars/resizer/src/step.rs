//! What the planners of expansion and modification take and give.

use jiff::Timestamp;
use outrigger_common::cluster::{events::Severity, queue::Outcome, secrets::SecretRef};
use tokio::time::Instant;

use crate::records::{ClaimRecord, VolumeRecord};

/// The cached claim and its PV. The caches hold the answer to each of our reads and writes.
#[derive(Clone, Copy)]
pub struct Observed<'a> {
    /// None if the claim has been deleted, asks for nothing, or has become another node's.
    pub claim: Option<&'a ClaimRecord>,
    pub volume: Option<&'a VolumeRecord>,
    pub now: Instant,
    /// For the times in conditions.
    pub timestamp: Timestamp,
}

/// How a patch ended. Each is guarded by the version of the object that it was planned on.
#[derive(Clone, Debug, PartialEq)]
pub enum Patched {
    Applied,
    /// The object had changed or gone, and the cache now shows that.
    Outdated,
    Failed(String),
}

/// A reconcile's attempt to read the Secret for its call. The content stays with the executor.
pub struct SecretRead {
    pub reference: Option<SecretRef>,
    pub result: Result<(), String>,
}

/// How a reconcile ends.
#[derive(Clone, Debug, PartialEq)]
pub struct End {
    pub outcome: Outcome,
    pub event: Option<Event>,
}

/// An Event on the claim.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
}

impl End {
    pub const IDLE: Self = Self::silent(Outcome::Idle);

    pub const fn silent(outcome: Outcome) -> Self {
        Self { outcome, event: None }
    }

    pub fn normal(outcome: Outcome, reason: &'static str, message: String) -> Self {
        Self { outcome, event: Some(Event { severity: Severity::Normal, reason, message }) }
    }

    pub fn warning(outcome: Outcome, reason: &'static str, message: String) -> Self {
        Self { outcome, event: Some(Event { severity: Severity::Warning, reason, message }) }
    }
}

pub const RESIZE_FAILED: &str = "VolumeResizeFailed";
pub const MODIFY_FAILED: &str = "VolumeModifyFailed";
