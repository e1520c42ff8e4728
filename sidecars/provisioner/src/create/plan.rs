//! What to do about an unfinished volume, decided without I/O. A leak costs money; a wrong delete costs data.

use jiff::{SignedDuration, Timestamp};
use outrigger_common::driver::{CallError, Code};

use crate::journal::Found;

/// How long a driver that gives only unclear answers is asked about a volume that nobody wants.
const UNCLEAR_PATIENCE: SignedDuration = SignedDuration::from_hours(1);

/// Where the claim stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    /// Unbound, and addressed to this provisioner.
    Here,
    /// Unbound, and now another node's or another provisioner's business.
    Elsewhere,
    /// Bound to a PV of this volume's name.
    Served,
    /// Deleted, or bound to another PV.
    Ended,
}

impl Demand {
    pub fn is_waiting(self) -> bool {
        matches!(self, Self::Here | Self::Elsewhere)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    /// A PV records the volume.
    Clear,
    GiveUp,
    /// Build the request from the claim and the class as they are now.
    Afresh,
    /// Send the very same request.
    Repeat,
}

/// For a claim that has an entry. `has_volume` must come from the API server, not from a cache.
pub fn open(found: &Found, has_volume: bool, demand: Demand, now: Timestamp) -> Opening {
    let is_overdue = |since| !found.is_stored || now.duration_since(since) >= UNCLEAR_PATIENCE;
    match found.entry.unclear {
        _ if has_volume => Opening::Clear,
        true if demand == Demand::Here => Opening::Afresh,
        true if found.entry.abandoned_at.is_some_and(is_overdue) => Opening::GiveUp,
        _ => Opening::Repeat,
    }
}

/// What a failed `CreateVolume` says about the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aftermath {
    MayBeRunning,
    Unclear,
    Absent,
}

/// A refusal speaks for its own call. After an earlier call, it is believed only as the last word on a volume that
/// nobody wants, and never if the driver did not get as far as looking.
pub fn aftermath(error: &CallError, had_earlier_call: bool, demand: Demand) -> Aftermath {
    match error.code {
        _ if error.may_be_running() => Aftermath::MayBeRunning,
        Code::PERMISSION_DENIED | Code::UNAUTHENTICATED | Code::UNIMPLEMENTED if !had_earlier_call => Aftermath::Absent,
        Code::INVALID_ARGUMENT
        | Code::NOT_FOUND
        | Code::RESOURCE_EXHAUSTED
        | Code::FAILED_PRECONDITION
        | Code::OUT_OF_RANGE
            if !had_earlier_call || demand != Demand::Here =>
        {
            Aftermath::Absent
        }
        _ => Aftermath::Unclear,
    }
}

/// What the PV of the volume's name stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Namesake {
    None,
    ThisVolume,
    AnotherVolume,
}

/// What is known once the driver has made the volume.
#[derive(Clone, Copy, Debug)]
pub struct Findings {
    pub namesake: Namesake,
    /// A PV of another name holds the volume.
    pub has_alias: bool,
    /// Such a PV held it at an earlier attempt.
    pub was_imported: bool,
    /// No usable PV can be written for it.
    pub is_useless: bool,
    pub is_stale: bool,
    pub demand: Demand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closing {
    Save,
    /// Save it with the policy `Retain`, because it may have been in use.
    Retain,
    /// It is recorded already.
    Clear,
    /// It is not ours to delete, and no PV can be written for it.
    Leave,
    /// Another PV holds it, while its claim still waits.
    Refuse,
    Discard,
}

pub fn close(Findings { namesake, has_alias, was_imported, is_useless, is_stale, demand }: Findings) -> Closing {
    let may_have_been_used =
        was_imported || (is_stale && !demand.is_waiting()) || (demand == Demand::Served && namesake == Namesake::None);
    match namesake {
        Namesake::ThisVolume => Closing::Clear,
        Namesake::None if has_alias && demand == Demand::Here => Closing::Refuse,
        _ if has_alias => Closing::Leave,
        Namesake::AnotherVolume if may_have_been_used => Closing::Leave,
        Namesake::None if may_have_been_used => Closing::Retain,
        Namesake::None if !is_useless => Closing::Save,
        Namesake::None | Namesake::AnotherVolume => Closing::Discard,
    }
}
