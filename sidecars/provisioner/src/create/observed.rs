//! What one reconcile of a claim has learnt so far. A field that is `None` has not been asked for.

use std::sync::Arc;

use outrigger_common::{
    cluster::{api::ApiError, store::Synced},
    driver::CallError,
    retry::Backoff,
    storage::{PersistentVolume, PersistentVolumeClaim, StorageClass},
};
use tokio::time::Instant;

use super::state::Created;
use crate::{
    intent::{Intent, Naming, topology::Segment},
    journal::{EntryView, Recorded},
    nodes::SyncedNodes,
    options::NodeElection,
    records::{Alias, VolumeRecord, scheduled_node},
    scope::Scope,
};

/// The settings that decisions depend on.
#[derive(Clone)]
pub struct Settings {
    pub scope: Scope,
    pub naming: Naming,
    pub backoff: Backoff,
    pub has_topology: bool,
    pub node_election: Option<NodeElection>,
}

#[expect(clippy::option_option, reason = "an object can be unread, absent or present")]
pub struct Observed<'a> {
    pub settings: &'a Settings,
    pub now: Instant,
    /// A random number from 0 to 1.
    pub jitter: f64,
    /// The journal entry, as it stood when the reconcile began.
    pub entry: Option<EntryView>,
    pub cache: Cache,
    /// Whether another claim or a PV has used the claim's name since the entry was made. It is current at each step.
    pub is_name_reused: bool,

    pub live: Option<Live>,
    /// The PV of the volume's name, from the API server.
    pub existing_pv: Option<Option<PersistentVolume>>,
    /// The PVs of other names that name the same volume.
    pub aliases: Option<Synced<Vec<Alias>>>,
    pub synced_nodes: Option<SyncedNodes>,
    /// Whether the source in another process's entry is the one that the claim names.
    pub source_matches: Option<bool>,
    pub has_room: Option<bool>,
    pub prepared: Option<Arc<Intent>>,
    /// The UID of the provisioner Secret, or why it cannot be read.
    pub secret: Option<Result<String, String>>,
    pub recorded: Option<Recorded>,
    pub reply: Option<Result<Arc<Created>, CallError>>,
    pub written: Vec<(PvForm, Result<(), ApiError>)>,
    /// The answers to `DeleteVolume`.
    pub delete_results: Vec<Result<(), CallError>>,
    /// The claim's selected node has been set or removed.
    pub node_update: Option<Result<(), String>>,
    /// Why a step could not be carried out.
    pub failure: Option<Failure>,
}

/// What the stores hold.
#[derive(Clone, Default)]
pub struct Cache {
    /// The claim, if it waits for this provisioner.
    pub claim: Option<Arc<PersistentVolumeClaim>>,
    pub class: Option<Arc<StorageClass>>,
    /// The PV of the volume's name.
    pub volume: Option<VolumeRecord>,
    /// The topology of the claim's selected node, if the entry has a placement to compare it with.
    pub node_segment: Option<Segment>,
    /// The volume of an earlier claim of the same name that is about to be deleted.
    pub namesake: Option<String>,
}

/// The claim and its StorageClass, as the API server has them.
pub struct Live {
    /// The claim of that name. It may be another than the one that is reconciled.
    pub claim: ClaimState,
    pub class: Option<Arc<StorageClass>>,
}

pub enum ClaimState {
    /// It is unbound, though perhaps now another node's or another provisioner's to serve.
    Unbound(Arc<PersistentVolumeClaim>),
    Bound,
    /// It has been deleted, and no claim has its name.
    Deleted,
    /// It has been deleted, and a new claim has its name.
    Replaced(Arc<PersistentVolumeClaim>),
}

impl ClaimState {
    /// `found` is what the API server has under the name of the claim with this `uid`.
    pub fn of(found: Option<PersistentVolumeClaim>, uid: &str) -> Self {
        match found {
            None => Self::Deleted,
            Some(claim) if claim.metadata.uid != uid => Self::Replaced(claim.into()),
            Some(claim) if claim.spec.volume_name.is_empty() => Self::Unbound(claim.into()),
            Some(_) => Self::Bound,
        }
    }
}

/// The PVs that can be written for a volume, in the order in which they are tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PvForm {
    /// The one that upstream would write.
    Usual,
    Orphan,
    /// An orphan without the node affinity and the attributes, where the API server finds those invalid.
    BareOrphan,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    Error(String),
    /// No topology can be chosen until a Node or a CSINode changes.
    NoTopology(String),
    /// The selected node has no CSINode.
    NoCsiNode {
        node_exists: bool,
    },
    /// A populator is to fill the claim from a source of this kind.
    Populator(String),
}

impl<E: Into<anyhow::Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Error(outrigger_common::text::with_causes(&*error.into()))
    }
}

impl<'a> Observed<'a> {
    pub fn new(settings: &'a Settings, now: Instant, jitter: f64, entry: Option<EntryView>, cache: Cache) -> Self {
        Self {
            settings,
            now,
            jitter,
            entry,
            cache,
            is_name_reused: false,
            live: None,
            existing_pv: None,
            aliases: None,
            synced_nodes: None,
            source_matches: None,
            has_room: None,
            prepared: None,
            secret: None,
            recorded: None,
            reply: None,
            written: Vec::new(),
            delete_results: Vec::new(),
            node_update: None,
            failure: None,
        }
    }

    /// A call can take long, so what was read before it no longer counts.
    pub fn set_reply(&mut self, reply: Result<Created, CallError>, cache: Cache, now: Instant) {
        (self.reply, self.cache, self.now) = (Some(reply.map(Arc::new)), cache, now);
        (self.live, self.existing_pv) = (None, None);
    }

    /// The stores of Nodes and CSINodes are now current, so the request is worth building again.
    pub fn set_synced_nodes(&mut self, proof: SyncedNodes) {
        (self.synced_nodes, self.failure) = (Some(proof), None);
    }

    /// The claim, if it is unbound. The API server's answer beats the cache.
    pub fn unbound_claim(&self) -> Option<&Arc<PersistentVolumeClaim>> {
        match &self.live {
            Some(Live { claim: ClaimState::Unbound(claim), .. }) => Some(claim),
            Some(_) => None,
            None => self.cache.claim.as_ref(),
        }
    }

    /// The claim, if it waits for this provisioner.
    pub fn waiting_claim(&self) -> Option<&Arc<PersistentVolumeClaim>> {
        self.unbound_claim().filter(|claim| self.settings.scope.is_waiting(claim))
    }

    /// Whether the claim waits for this provisioner, but first for the scheduler to select a node.
    pub fn awaits_node(&self) -> bool {
        let is_chosen_later = self.class().is_some_and(|class| class.waits_for_consumer());
        is_chosen_later && self.waiting_claim().is_some_and(|claim| scheduled_node(claim).is_none())
    }

    pub fn class(&self) -> Option<&Arc<StorageClass>> {
        self.live.as_ref().map_or(&self.cache.class, |live| &live.class).as_ref()
    }

    /// The StorageClass, unless it is for another provisioner.
    pub fn own_class(&self) -> Option<&StorageClass> {
        self.class().map(|class| &**class).filter(|class| self.settings.scope.is_our_name(&class.provisioner))
    }
}
