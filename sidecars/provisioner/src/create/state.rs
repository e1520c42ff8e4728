//! What is remembered of one claim's volume from one reconcile to the next.

use std::sync::Arc;

use outrigger_common::{
    cluster::queue::SlowRetry,
    driver::{CallError, Code, Finality},
    storage::PersistentVolume,
};
use outrigger_proto::csi::CreateVolumeResponse;
use tokio::time::Instant;

use crate::{
    intent::{Intent, ProvisionerIdentity, PvOverrides, Rejection},
    journal::Standing,
};

/// How often an open call is repeated after its claim has gone, before its source is freed and a person is told.
pub const TRIES_WITHOUT_CLAIM: u32 = 20;
/// The final errors after which a volume may exist.
const UNCLEAR: [Code; 4] = [Code::INTERNAL, Code::UNKNOWN, Code::DATA_LOSS, Code::ALREADY_EXISTS];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct State {
    pub history: History,
    /// A volume that the driver has returned, and whose PV is not written yet.
    pub created: Option<Arc<Created>>,
    /// After `InvalidArgument`, the driver is spared for a while, or until a new StorageClass or a requested retry.
    pub infeasible: SlowRetry,
    /// The selected node that was found unusable, and since when.
    pub unusable_node: Option<(String, Instant)>,
    /// With `--node-deployment`, when this node next tries to take the claim.
    pub election_turn: Option<Instant>,
    pub election_turns_taken: u32,
    /// Until when the first call waits for the volume of an earlier claim of the same name to be deleted.
    pub namesake_deadline: Option<Instant>,
    /// While another process's entry waited without its claim, a PV of another claim with that name was seen.
    pub has_seen_namesake: bool,
    /// The fingerprint of the last warnings in the log, which are not repeated there.
    pub logged: u64,
    /// The last reported reason why the PV cannot be written.
    pub save_error: Option<String>,
}

/// The calls of `CreateVolume` for the journal entry, as far as this process knows them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct History {
    pub calls: u32,
    /// The last call may still be running, or has made a volume that no PV records.
    pub is_open: bool,
    /// Some call has been open.
    pub was_open: bool,
    /// Some call had a final error that does not say whether a volume was made.
    pub was_unclear: bool,
    /// Upstream, in our place, would go on with this volume after the claim's deletion. It remembers a call that it
    /// made for a waiting claim, until a final answer or until the claim stops waiting for another reason.
    pub is_in_progress: bool,
    /// The last call began while the claim waited, and the StorageClass that its request was built from still existed.
    pub had_its_class: bool,
    /// Another process may have called the driver or written a PV, or a write of ours may have succeeded unseen.
    pub has_unseen_activity: bool,
    /// The calls that followed a final error after the claim had gone.
    pub last_tries: u32,
    /// The reconciles that have failed since the claim has gone.
    pub tries_without_claim: u32,
}

impl History {
    /// An entry that another process wrote counts as open.
    pub fn assume_open_call(&mut self) {
        self.is_open = true;
        self.was_open = true;
        self.note_unseen_activity();
    }

    pub fn note_unseen_activity(&mut self) {
        self.has_unseen_activity = true;
        self.is_in_progress = false;
    }

    /// Notes how a call ended. `None` is a success.
    pub fn note(&mut self, error: Option<&CallError>) {
        self.calls = self.calls.saturating_add(1);
        self.is_open = error.is_none_or(|error| finality(error) == Finality::Open);
        self.was_open |= self.is_open;
        self.is_in_progress &= self.is_open;
        self.was_unclear |= error.is_some_and(|error| UNCLEAR.contains(&error.code));
    }

    pub fn standing(self) -> Standing {
        if self.tries_without_claim >= TRIES_WITHOUT_CLAIM {
            Standing::Reported
        } else if self.was_open {
            Standing::Open
        } else {
            Standing::Refused
        }
    }

    /// Whether nobody has called the driver for this entry yet.
    pub fn has_no_calls(self) -> bool {
        self.calls == 0 && !self.has_unseen_activity
    }

    pub fn is_single_call(self) -> bool {
        self.calls == 1 && !self.has_unseen_activity
    }
}

pub fn finality(error: &CallError) -> Finality {
    error.finality(&[], &[Code::INVALID_ARGUMENT])
}

/// A call of `CreateVolume`, and what else its PV will need.
#[derive(Clone, Debug, PartialEq)]
pub struct Attempt {
    pub intent: Arc<Intent>,
    pub overrides: PvOverrides,
}

/// A volume that the driver has returned.
#[derive(Clone, Debug, PartialEq)]
pub struct Created {
    pub intent: Arc<Intent>,
    pub handle: String,
    /// The PV that its claim would get.
    pub volume: PersistentVolume,
    pub rejection: Option<Rejection>,
}

impl Attempt {
    /// A reply without a volume ID leaves the call open, because the driver may have made something.
    pub fn read_reply(
        self,
        reply: CreateVolumeResponse,
        provisioner: &ProvisionerIdentity,
    ) -> Result<Created, CallError> {
        let Some(reply) = reply.volume.filter(|volume| !volume.volume_id.is_empty()) else {
            return Err(CallError::unanswered(Code::INTERNAL, "the driver's reply to CreateVolume has no volume ID"));
        };
        let handle = reply.volume_id.clone();
        let (volume, rejection) = self.intent.volume(reply, self.overrides, provisioner);
        Ok(Created { intent: self.intent, handle, volume, rejection })
    }
}
