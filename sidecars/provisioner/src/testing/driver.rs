//! The answers that a script gives to `CreateVolume`.

use outrigger_common::driver::{CallError, Code};

/// How one call of `CreateVolume` goes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Succeeds,
    IsTooSmall,
    LosesReply,
    NeverArrives,
    MakesItAndFails,
    Fails,
    IsInvalid,
}

impl Fate {
    pub fn error(self) -> Option<CallError> {
        match self {
            Self::Succeeds | Self::IsTooSmall => None,
            Self::LosesReply => Some(CallError::unanswered(Code::DEADLINE_EXCEEDED, "")),
            Self::NeverArrives => Some(CallError::answer(Code::UNAVAILABLE, "")),
            Self::MakesItAndFails | Self::Fails => Some(CallError::answer(Code::INTERNAL, "")),
            Self::IsInvalid => Some(CallError::answer(Code::INVALID_ARGUMENT, "")),
        }
    }
}
