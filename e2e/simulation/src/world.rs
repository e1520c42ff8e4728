//! All that there is in one history, and what its rules are told.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    api::{Kind, Object, Request, Store},
    attacher,
    driver::{Call, Fate},
    endings::Ending,
    network::{Faults, Network},
    process::{Process, Program},
    provisioner, resizer, snapshots,
    storage::Storage,
};

pub type Shared = Arc<Mutex<World>>;

/// What a controller has done, or what has befallen it.
#[derive(Clone, Copy)]
pub enum Observation<'a> {
    Started,
    Crashed,
    /// It has sent a call, which is still on its way.
    Sent(&'a Call),
    /// The driver is about to serve the call.
    Serving(&'a Call, Fate),
    /// The driver's answer has reached the controller.
    Answered(&'a Call, Fate),
    /// The API server has served a request, and this code is on its way back. None is no answer.
    Requested(&'a Request, Option<u16>),
    /// It has written this version of an object.
    Wrote(&'a Object),
    /// It has recorded an Event with this message.
    Reported(&'a str),
}

/// How a history has ended.
#[derive(Default)]
pub struct Verdict {
    pub violation: Option<String>,
    pub endings: BTreeSet<Ending>,
    /// What has happened, if it is to be told.
    pub story: Option<Vec<String>>,
}

pub struct World {
    pub random: fastrand::Rng,
    pub store: Store,
    pub storage: Storage,
    pub network: Network,
    pub faults: Faults,
    /// The programs that are to run, with their flags.
    pub deployed: BTreeMap<Program, Vec<String>>,
    pub processes: BTreeMap<Program, Process>,
    pub provisioner: provisioner::Books,
    pub attacher: attacher::Books,
    pub resizer: resizer::Books,
    pub snapshots: snapshots::Books,
    pub verdict: Verdict,
    began: Instant,
}

impl World {
    /// An empty world without faults.
    pub fn new(seed: u64, is_told: bool) -> Self {
        Self {
            random: fastrand::Rng::with_seed(seed),
            store: Store::new(),
            storage: Storage::default(),
            network: Network::default(),
            faults: Faults::default(),
            deployed: BTreeMap::new(),
            processes: BTreeMap::new(),
            provisioner: provisioner::Books::default(),
            attacher: attacher::Books::default(),
            resizer: resizer::Books::default(),
            snapshots: snapshots::Books::default(),
            verdict: Verdict { story: is_told.then(Vec::new), ..Verdict::default() },
            began: Instant::now(),
        }
    }

    pub fn observe(&mut self, program: Program, observation: Observation) {
        match program {
            Program::Provisioner => provisioner::observe(self, observation),
            Program::Attacher => attacher::observe(self, observation),
            Program::Resizer => resizer::observe(self, observation),
            Program::Snapshotter | Program::SnapshotController => {}
        }
        // The provisioner takes part in a restore.
        snapshots::observe(self, program, observation);
    }

    /// Lets a person or Kubernetes act, and tells what that has written.
    pub fn act(&mut self, deed: impl FnOnce(&mut Self)) {
        let before = self.store.position();
        deed(self);
        for position in before + 1..=self.store.position() {
            let change = &self.store.log[position];
            let Some(object) = change.object.clone().filter(|_| self.verdict.story.is_some()) else { continue };
            let news = match &object.previous {
                _ if change.is_removal => "goes".into(),
                Some(old) => format!("gets {}", difference(&old.value, &object.value)),
                None => format!("is made as {}", object.value),
            };
            self.tell(|| format!("* {:?} {} {news}", object.kind, object.name));
        }
    }

    pub fn tell(&mut self, line: impl FnOnce() -> String) {
        if let Some(story) = self.verdict.story.as_mut().filter(|_| self.verdict.violation.is_none()) {
            let line = line().replace("-0000-0000-0000-000000000000", "").replace("00000", "");
            story.push(format!("{:7.3} {line}", self.began.elapsed().as_secs_f64()));
        }
    }

    pub fn reach(&mut self, ending: Ending) {
        self.verdict.endings.insert(ending);
    }

    pub fn violate(&mut self, violation: String) {
        self.verdict.violation.get_or_insert(violation);
    }

    /// True in `percent` of a hundred cases.
    pub fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *self.random.choice(choices).unwrap()
    }

    /// Any one object of these kinds.
    pub fn some(&mut self, kinds: &[Kind]) -> Option<Arc<Object>> {
        let objects: Vec<_> = kinds.iter().flat_map(|kind| self.store.now().all(*kind)).collect();
        self.random.choice(objects).cloned()
    }
}

/// The merge patch from `old` to `new`.
fn difference(old: &serde_json::Value, new: &serde_json::Value) -> serde_json::Value {
    let (Some(old_fields), Some(new_fields)) = (old.as_object(), new.as_object()) else { return new.clone() };
    let changed = old_fields.keys().chain(new_fields.keys()).filter(|field| old[field] != new[field]);
    changed.map(|field| (field.clone(), difference(&old[field], &new[field]))).collect()
}
