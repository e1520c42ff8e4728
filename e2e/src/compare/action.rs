//! What people, schedulers, drivers and backup tools do.

use std::fmt::{self, Display, Formatter};

use tonic::Code;

/// One use of an object's name: `a2` is the second claim that is called `a`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub letter: char,
    pub number: u8,
}

impl Name {
    pub(super) fn in_cluster(self) -> String {
        self.letter.to_string()
    }
}

impl Display for Name {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{}{}", self.letter, self.number)
    }
}

/// Each node is alone in the zone of its own name.
pub type Node = &'static str;
pub const NODES: [Node; 2] = ["east", "west"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Policy {
    Delete,
    Retain,
}

impl Display for Policy {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        write!(f, "{self:?}")
    }
}

/// A snapshot in the storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// One that was there before the history began.
    Backup,
    /// One that does not exist.
    Missing,
    Snapshot(Name),
    /// The first member of a group.
    Member(Name),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Empty,
    Claim(Name),
    Snapshot(Name),
    Member(Name),
}

/// The class that an import names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImportClass {
    None,
    Usual,
    Absent,
}

/// The calls that a fault affects. Those for groups count as those for snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    CreateVolume,
    CreateVolumeIn(Node),
    DeleteVolume,
    Publish,
    Unpublish,
    Expand,
    CreateSnapshot,
    DeleteSnapshot,
    ListSnapshots,
}

/// It lasts until the driver heals.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// The work is not done.
    Refused(Code),
    /// The work is done, and the answer is an error.
    Spoilt(Code),
    /// The work is done, and the answer comes when the driver heals or the sidecars stop.
    Slow,
    /// New snapshots are not ready to use.
    Uploading,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Claim(Name, Source),
    DeleteClaim(Name),
    Select(Name, Node),
    Expand(Name),
    Class(Policy),
    DeleteClass,
    VolumePolicy(Name, Policy),
    DeleteVolume(Name),
    ForceVolume(Name),
    GrowVolume(Name),
    Rebind { claim: Name, of: Name },
    ImportVolume { claim: Name, of: Name },
    StartPod(Name, Node),
    StopPod(Name),
    RemoveNode(Node),
    ReplaceNode(Node),
    Snapshot { snapshot: Name, of: Name },
    DeleteSnapshot(Name),
    SnapshotClass(Policy),
    DeleteSnapshotClass,
    ContentPolicy(Name, Policy),
    DeleteContent(Name),
    Import { snapshot: Name, of: Origin, policy: Policy, class: ImportClass },
    Expire { content: Name, of: Origin },
    Repoint { snapshot: Name, of: Name },
    Group(Name),
    DeleteGroup(Name),
    DeleteMember(Name),
    DeleteSecret,
    DeleteEverything,
    DeleteNamespace,
    Fault(Call, Fault),
    Heal,
}

impl Display for Origin {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Backup => write!(f, "the backup"),
            Self::Missing => write!(f, "a handle that does not exist"),
            Self::Snapshot(name) => write!(f, "the handle of {name}"),
            Self::Member(group) => write!(f, "the handle of a member of {group}"),
        }
    }
}

impl Display for Action {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        match self {
            Self::Claim(claim, Source::Empty) => write!(f, "create claim {claim}"),
            Self::Claim(claim, Source::Claim(source)) => write!(f, "clone {source} as claim {claim}"),
            Self::Claim(claim, Source::Snapshot(source)) => write!(f, "restore {source} as claim {claim}"),
            Self::Claim(claim, Source::Member(group)) => write!(f, "restore a member of {group} as claim {claim}"),
            Self::DeleteClaim(claim) => write!(f, "delete claim {claim}"),
            Self::Select(claim, node) => write!(f, "the scheduler picks {node} for {claim}, if it has no node"),
            Self::Expand(claim) => write!(f, "expand {claim}"),
            Self::Class(policy) => write!(f, "replace the StorageClass, with {policy}"),
            Self::DeleteClass => write!(f, "delete the StorageClass"),
            Self::VolumePolicy(claim, policy) => write!(f, "set the PV of {claim} to {policy}"),
            Self::DeleteVolume(claim) => write!(f, "delete the PV of {claim}"),
            Self::ForceVolume(claim) => write!(f, "remove the PV of {claim} by force"),
            Self::GrowVolume(claim) => write!(f, "grow the volume and the PV of {claim} by hand"),
            Self::Rebind { claim, of } => write!(f, "bind the retained PV of {of} to a new claim {claim}"),
            Self::ImportVolume { claim, of } => write!(f, "import the volume of {of} with a second PV, as {claim}"),
            Self::StartPod(claim, node) => write!(f, "start a pod with {claim} on {node}"),
            Self::StopPod(claim) => write!(f, "stop the pod with {claim}"),
            Self::RemoveNode(node) => write!(f, "remove the node {node}"),
            Self::ReplaceNode(node) => write!(f, "a new machine takes the name {node}"),
            Self::Snapshot { snapshot, of } => write!(f, "take snapshot {snapshot} of {of}"),
            Self::DeleteSnapshot(snapshot) => write!(f, "delete snapshot {snapshot}"),
            Self::SnapshotClass(policy) => write!(f, "replace the snapshot classes, with {policy}"),
            Self::DeleteSnapshotClass => write!(f, "delete the snapshot classes"),
            Self::ContentPolicy(snapshot, policy) => write!(f, "set the content of {snapshot} to {policy}"),
            Self::DeleteContent(snapshot) => write!(f, "delete the content of {snapshot}"),
            Self::Import { snapshot, of, policy, class } => {
                let class = match class {
                    ImportClass::None => "no class",
                    ImportClass::Usual => "the class",
                    ImportClass::Absent => "a class that does not exist",
                };
                write!(f, "import {of} as {snapshot}, with {policy} and {class}")
            }
            Self::Expire { content, of } => write!(f, "expire {of} through the unbound content {content}"),
            Self::Repoint { snapshot, of } => write!(f, "point the retained content of {of} at a new {snapshot}"),
            Self::Group(group) => write!(f, "take group {group} of the claims a and b"),
            Self::DeleteGroup(group) => write!(f, "delete group {group}"),
            Self::DeleteMember(group) => write!(f, "delete a member of {group}"),
            Self::DeleteSecret => write!(f, "delete the Secret"),
            Self::DeleteEverything => write!(f, "delete every pod, group, snapshot and claim"),
            Self::DeleteNamespace => write!(f, "delete the namespace"),
            Self::Fault(call, Fault::Refused(code)) => write!(f, "{call:?} is refused with {code:?}"),
            Self::Fault(call, Fault::Spoilt(code)) => write!(f, "{call:?} works but answers {code:?}"),
            Self::Fault(call, Fault::Slow) => write!(f, "{call:?} is slow"),
            Self::Fault(_, Fault::Uploading) => write!(f, "new snapshots keep uploading"),
            Self::Heal => write!(f, "the driver heals"),
        }
    }
}
