//! What outlives a crash: the cluster, the storage, and the records against which the rules check a history.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;
use snapshot_controller::{plan::Request, resource::Target};

use crate::api::{Api, Conflict};

pub const DRIVER: &str = "driver.test";
pub const NAMESPACE: &str = "ns";
/// The storage has this snapshot from the start, with no content.
pub const OLD_SNAPSHOT: &str = "Single-old";

/// What some history must reach, so that no rule passes only because its case never comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reached {
    SnapshotDeleted,
    GroupDeleted,
    ImportDeleted,
    ImportNeverWorked,
    MemberBoundAgain,
    SnapshotRetained,
    DeletionWaitedForRestore,
    GroupWaitedForRestore,
    SourceOutlivedItsDeletion,
    CutSnapshotLostItsContent,
    SidecarGaveUp,
    Conflict,
}

impl Reached {
    pub const ALL: [Self; 12] = [
        Self::SnapshotDeleted,
        Self::GroupDeleted,
        Self::ImportDeleted,
        Self::ImportNeverWorked,
        Self::MemberBoundAgain,
        Self::SnapshotRetained,
        Self::DeletionWaitedForRestore,
        Self::GroupWaitedForRestore,
        Self::SourceOutlivedItsDeletion,
        Self::CutSnapshotLostItsContent,
        Self::SidecarGaveUp,
        Self::Conflict,
    ];
}

/// A snapshot or a group snapshot in the storage. A member's ID is the group's, a slash, and its volume.
pub struct Taken {
    pub volumes: Vec<String>,
    /// It is ready after this many more calls.
    pub upload_left: u8,
}

/// A volume that the driver is filling.
pub struct Restore {
    pub snapshot: Target,
    /// The ID of the snapshot, or of its group.
    pub id: String,
}

pub struct World {
    pub random: fastrand::Rng,
    pub api: Api,
    /// By ID. That is the name in the create call, which ends in the UID of the snapshot.
    pub storage: BTreeMap<String, Taken>,
    /// By the claim that is being filled.
    pub restores: BTreeMap<Target, Restore>,
    /// Whether the provisioner puts its finalizer on the source of a restore, as old releases do not.
    pub provisioner_protects: bool,
    pub lists_snapshots: bool,
    /// The odds in a hundred that the driver refuses a call.
    pub refusal_odds: u8,
    /// The UIDs of the objects that a person has deleted.
    pub deleted: BTreeSet<String>,
    /// The UIDs of the contents whose policy a person has changed.
    pub policy_changed: BTreeSet<String>,
    /// The UIDs of the snapshots whose content a person has removed by force.
    pub forced: BTreeSet<String>,
    pub warnings: Vec<String>,
    /// No request and no call fails any more.
    pub faults_are_off: bool,
    pub reached: BTreeSet<Reached>,
    pub violation: Option<String>,
    /// Only when a history is played again to be shown.
    pub trace: Option<Vec<String>>,
}

/// Why a request has no answer.
pub enum Failure {
    Conflict,
    Unreachable,
}

impl World {
    pub fn new(seed: u64, keeps_trace: bool) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            provisioner_protects: random.bool(),
            lists_snapshots: random.bool(),
            refusal_odds: random.choice([5, 25, 80]).unwrap(),
            random,
            api: Api::default(),
            storage: [(OLD_SNAPSHOT.into(), Taken { volumes: vec!["old".into()], upload_left: 0 })].into(),
            restores: BTreeMap::new(),
            deleted: BTreeSet::new(),
            policy_changed: BTreeSet::new(),
            forced: BTreeSet::new(),
            warnings: Vec::new(),
            faults_are_off: false,
            reached: BTreeSet::new(),
            violation: None,
            trace: keeps_trace.then(Vec::new),
        }
    }

    pub fn add_to_trace(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = self.trace.as_mut().filter(|_| self.violation.is_none()) {
            trace.push(line());
        }
    }

    pub fn violate(&mut self, violation: String) {
        self.violation.get_or_insert(violation);
    }

    /// Whether a fault is injected, with these odds in a hundred.
    pub fn injects_fault(&mut self, percent: u8) -> bool {
        !self.faults_are_off && self.random.u8(..100) < percent
    }

    pub fn get(&mut self, target: &Target) -> Result<Option<Value>, Failure> {
        if self.injects_fault(3) { Err(Failure::Unreachable) } else { Ok(self.api.objects.get(target).cloned()) }
    }

    /// The request may be lost, or its reply.
    pub fn write(&mut self, target: &Target, request: &Request) -> Result<Option<Value>, Failure> {
        if self.injects_fault(3) {
            return Err(Failure::Unreachable);
        }
        match self.api.serve(target, request) {
            _ if self.injects_fault(5) => Err(Failure::Unreachable),
            Ok(object) => Ok(object),
            Err(Conflict) => {
                self.reached.insert(Reached::Conflict);
                Err(Failure::Conflict)
            }
        }
    }
}
