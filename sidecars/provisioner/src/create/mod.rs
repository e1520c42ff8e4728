//! Provisioning: from a waiting claim, or a journal entry, to a PV.

mod attempt;
mod conclude;
mod contest;
pub mod plan;
mod prepare;
mod recover;
#[cfg(test)]
mod simulation;
mod trust;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock},
    time::Duration,
};

use outrigger_common::{
    cluster::{
        Key,
        queue::{Backoff, Outcome, Queue},
    },
    storage::Claim,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use self::conclude::Made;
use crate::{
    intent::{Authorship, Intent, split_work_key},
    options::{self, ATTRIBUTES, CROSS_NAMESPACE, Contest, Options},
    provisioner::Shared,
};

/// How long a claim that waits for no known event is left alone.
const RESYNC: Duration = Duration::from_mins(15);
const SAVE_WORKERS: usize = 4;

pub struct Creator {
    pub queue: Arc<Queue>,
    unsaved_queue: Arc<Queue>,
    shared: Arc<Shared>,
    settings: options::Volumes,
    author: Authorship,
    contest: Option<Contest>,
    backoff: Backoff,
    crosses_namespaces: bool,
    honours_attributes: OnceLock<bool>,
    memories: Mutex<HashMap<Key, Memory>>,
    awaiting_nodes: Mutex<HashSet<Key>>,
    /// Volumes that the driver has made, and whose PV could not be written yet.
    unsaved: Mutex<HashMap<Key, Made>>,
}

#[derive(Default, PartialEq)]
struct Memory {
    /// After `InvalidArgument`: until when the driver is spared, unless the class with this UID is replaced.
    held: Option<(Instant, String)>,
    /// When the selected node was first found to have no CSINode.
    csi_node_missed: Option<Instant>,
    /// The claim may have had a volume, so a copy of it that still waits may be from a lagging watch.
    has_had_volume: bool,
    turn: Option<Instant>,
    turns_taken: u32,
}

/// One pass over one claim.
struct Pass<'a> {
    creator: &'a Creator,
    shared: &'a Shared,
    key: &'a Key,
    /// While it waits for this provisioner.
    claim: Option<Arc<Claim>>,
    /// Of the entry that the pass took up.
    intent: Option<Arc<Intent>>,
    memory: Memory,
    started: Instant,
}

/// Why a pass made no volume.
enum Setback {
    Failed(anyhow::Error),
    /// A change of a node or a class will end it.
    Awaits(anyhow::Error),
    /// `exists` tells whether the Node does.
    NoCsiNode {
        node: String,
        exists: bool,
    },
    /// The selected node has no room.
    Full(anyhow::Error),
    Infeasible {
        error: anyhow::Error,
        class_uid: String,
    },
    /// A populator is to fill the claim from a source of this kind.
    Populator(String),
}

impl<E: Into<anyhow::Error>> From<E> for Setback {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl Creator {
    pub fn new(shared: &Arc<Shared>, options: &Options, author: Authorship) -> Arc<Self> {
        let (gates, backoff) = (&options.common.gates, options.common.backoff);
        Arc::new(Self {
            queue: Queue::new("claims", "provision", options.workers, backoff),
            unsaved_queue: Queue::new(
                "unsavedpvs",
                "save-volume",
                SAVE_WORKERS,
                Backoff { start: Duration::from_millis(5), ..backoff },
            ),
            shared: shared.clone(),
            settings: options.volumes.clone(),
            author,
            contest: options.contest,
            backoff,
            crosses_namespaces: gates.is_on(CROSS_NAMESPACE),
            honours_attributes: gates.given(ATTRIBUTES).map(OnceLock::from).unwrap_or_default(),
            memories: Mutex::default(),
            awaiting_nodes: Mutex::default(),
            unsaved: Mutex::default(),
        })
    }

    pub fn start(self: &Arc<Self>) {
        self.shared.term.work(&self.queue, self, Self::settle);
        self.shared.term.work(&self.unsaved_queue, self, Self::save_again);
    }

    pub fn node_changed(&self, key: &Key) {
        if self.awaiting_nodes.lock().contains(key) {
            self.queue.nudge(key);
        }
    }

    async fn settle(self: Arc<Self>, key: Key) -> Outcome {
        if self.unsaved.lock().contains_key(&key) {
            self.unsaved_queue.wake(&key);
            return Outcome::Idle;
        }
        // The class may have been replaced by one that keeps its volumes.
        let classes = &self.shared.classes;
        let current = classes.explaining(classes.close_gaps_if_allowed(), |cause| self.pass(&key).warn(&cause));
        let Some(()) = self.shared.term.unless_closing(current).await else { return Outcome::Idle };
        let mut pass = self.pass(&key);
        pass.memory = self.memories.lock().remove(&key).unwrap_or_default();
        self.awaiting_nodes.lock().remove(&key);
        let is_cached = pass.claim.is_some();
        let progress = match self.shared.journal.find(&key) {
            Some(found) => Box::pin(pass.recover(found)).await,
            None => Box::pin(pass.afresh(None)).await,
        };
        let outcome = match progress {
            Ok(outcome) => outcome,
            Err(setback) => Box::pin(pass.report(setback)).await,
        };
        if is_cached && pass.memory != Memory::default() {
            self.memories.lock().insert(key.clone(), pass.memory);
        }
        outcome
    }

    fn pass<'a>(&'a self, key: &'a Key) -> Pass<'a> {
        let (claim, uid) = split_work_key(key);
        let claim = self
            .shared
            .claims
            .get(claim.as_str())
            .and_then(|record| record.waiting)
            .filter(|claim| claim.metadata.uid == uid);
        Pass {
            creator: self,
            shared: &self.shared,
            key,
            claim,
            intent: None,
            memory: Memory::default(),
            started: Instant::now(),
        }
    }
}
