//! A driver that names its handles after the PV and, if it shares folders, its folders after the claim.

use std::collections::BTreeMap;

use outrigger_common::driver::{CallError, Code};

pub struct Volume {
    /// The name in its request.
    pub name: String,
    folder: String,
    pub is_too_small: bool,
}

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
    pub const FAULTS: [Self; 6] =
        [Self::IsTooSmall, Self::LosesReply, Self::NeverArrives, Self::MakesItAndFails, Self::Fails, Self::IsInvalid];

    pub fn is_final_error(self) -> bool {
        matches!(self, Self::MakesItAndFails | Self::Fails | Self::IsInvalid)
    }

    pub fn makes_volume(self) -> bool {
        matches!(self, Self::Succeeds | Self::IsTooSmall | Self::LosesReply | Self::MakesItAndFails)
    }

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

pub fn handle(server: &str, name: &str) -> String {
    format!("{server}:{name}")
}

#[derive(Default)]
pub struct Driver {
    pub shares_folders: bool,
    /// By handle.
    pub volumes: BTreeMap<String, Volume>,
}

impl Driver {
    /// Gives the handle that the volume has, or would have had.
    pub fn create(&mut self, server: &str, name: &str, claim: &str, fate: Fate) -> String {
        let handle = handle(server, name);
        let folder = format!("{server}:{}", if self.shares_folders { claim } else { name });
        if fate.makes_volume() {
            let is_too_small = fate == Fate::IsTooSmall;
            self.volumes.entry(handle.clone()).or_insert(Volume { name: name.into(), folder, is_too_small });
        }
        handle
    }

    /// The handles whose data goes if this one is deleted.
    pub fn sharing_with(&self, handle: &str) -> Vec<&str> {
        let folder = self.volumes.get(handle).map(|volume| &volume.folder);
        self.volumes.iter().filter(|(_, it)| Some(&it.folder) == folder).map(|(handle, _)| &**handle).collect()
    }
}
