//! What a reconcile of a claim can do next.

use std::sync::Arc;

use outrigger_common::{
    cluster::{queue::Outcome, secrets::SecretRef},
    migration::VolumeIdentity,
    storage::{PersistentVolume, PersistentVolumeClaim, StorageClass},
};

use super::{
    observed::PvForm,
    state::{Attempt, Created},
};
use crate::{intent::Intent, journal::Entry};

/// Each step but `Finish` fills one field of [`Observed`](super::observed::Observed), or else its `failure`.
#[derive(Debug)]
pub enum Step {
    /// Reads the named StorageClass, and then the claim.
    ReadClassThenClaim(String),
    /// Reads the PV of this name.
    ReadPv(String),
    /// Syncs the PVs, and finds those, other than `name`, that have one of these handles.
    FindAliases {
        ids: Vec<VolumeIdentity>,
        name: String,
    },
    SyncNodes,
    /// Checks that the claim is entitled to the source in another process's intent.
    CheckSource(Arc<PersistentVolumeClaim>, Arc<Intent>),
    /// Asks the driver whether this node has room.
    AskCapacity(IntentInputs),
    /// Builds the intent from the claim and the objects that it names, and protects its source.
    Prepare(IntentInputs),
    ReadSecret(SecretRef),
    /// Stores the journal entry, after the warnings that go with it.
    Record {
        entry: Entry,
        is_trusted: bool,
        warnings: Vec<Report>,
    },
    CreateVolume(Box<Attempt>),
    WritePv(PvForm, Box<PersistentVolume>),
    /// Deletes a volume that upstream would delete too, and that is to get no PV.
    DeleteVolume(Arc<Created>),
    /// Makes this node the claim's selected node, unless another has won.
    SelectNode(String),
    /// Removes this selected node, so that the scheduler chooses again.
    DeselectNode(String),
    Finish(ReconcileResult),
}

/// What an intent is built from.
#[derive(Clone, Debug)]
pub struct IntentInputs {
    pub claim: Arc<PersistentVolumeClaim>,
    pub class: Arc<StorageClass>,
    pub name: String,
    /// The node whose topology counts.
    pub node: Option<String>,
    /// Whether the driver may have been asked for this volume before.
    pub has_begun: bool,
}

/// How a reconcile ends.
#[derive(Debug)]
pub struct ReconcileResult {
    pub outcome: Outcome,
    /// The intent whose journal entry is to be cleared.
    pub entry_to_clear: Option<Arc<Intent>>,
    pub reports: Vec<Report>,
}

impl ReconcileResult {
    pub fn new(outcome: Outcome) -> Self {
        Self { outcome, entry_to_clear: None, reports: Vec::new() }
    }

    pub fn clearing(self, intent: &Arc<Intent>) -> Self {
        Self { entry_to_clear: Some(intent.clone()), ..self }
    }

    pub fn reporting(mut self, report: Report) -> Self {
        self.reports.push(report);
        self
    }
}

impl From<ReconcileResult> for Step {
    fn from(result: ReconcileResult) -> Self {
        Self::Finish(result)
    }
}

/// What people are told, in the log, in Events and in metrics.
#[derive(Clone, Debug)]
pub enum Report {
    Provisioned(Arc<Created>),
    Failed(String),
    /// The volume exists, but its PV cannot be written yet.
    NotSaved(String),
    /// The claim cannot be served yet, and upstream records no Event for that.
    Skipped(String),
    LeftToPopulator(String),
    /// A volume needs a person.
    VolumeMayBeLeaked(Arc<Intent>, String),
    /// The same, and its entry stays, because its Secret is out of reach.
    SecretUnavailable(Arc<Intent>, String),
    /// The driver gave only final answers, but not all of them show that it made nothing.
    UnclearAnswers(Arc<Intent>),
    /// The first call waits until this volume of an earlier claim of the same name is deleted.
    AwaitingNamesake(String),
    /// That volume is still there, and the call is made all the same.
    NamesakeRemains(String),
    /// The volume of a deleted claim was deleted, so that a new claim of its name can go ahead.
    Discarded(Arc<Created>),
    /// An orphan PV of this name has been written.
    Orphaned(Arc<Created>, String),
}
