//! Carries out the steps of [`create::next`] with no I/O, one at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    time::Duration,
};

use outrigger_common::{
    cluster::{Key, store::Synced},
    driver::CallError,
};
use tokio::time::Instant;

use super::{
    cluster::{Cluster, Pv},
    driver::Fate,
    fixtures::{self, SERVER, api_error},
    process::Memory,
};
use crate::{
    create::{
        self, Attempt, Cache, ClaimState, Created, Live, Observed, PvForm, ReconcileResult, Report, Settings, State,
        Step,
    },
    intent::split_work_key,
    journal::Recorded,
    orphan,
    records::{Alias, ClaimName, FINALIZER},
};

/// No reconcile needs more.
const MAX_STEPS: u32 = 30;

/// All that outlives a process.
pub struct World {
    pub cluster: Cluster,
    /// How each call of `CreateVolume` goes.
    pub fate: Fate,
    /// The handles of the volumes that are too small.
    pub too_small: BTreeSet<String>,
    /// The steps that have been taken, in words.
    pub steps: Vec<String>,
}

pub struct Creator<'a> {
    settings: &'a Settings,
    started: Instant,
    remembered: BTreeMap<Key, State>,
    pub running: BTreeMap<Key, Reconciliation<'a>>,
}

pub struct Reconciliation<'a> {
    key: Key,
    observed: Observed<'a>,
    state: State,
    started: Instant,
    steps: u32,
    /// The driver's answer, which is still on its way.
    answer: Option<Result<Created, CallError>>,
}

impl<'a> Creator<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self { settings, started: Instant::now(), remembered: BTreeMap::new(), running: BTreeMap::new() }
    }

    /// Takes one step of the key's reconcile, which begins if none is running. True if it goes on.
    pub fn step(&mut self, key: &Key, memory: &mut Memory, world: &mut World) -> bool {
        let mut reconciliation = self.running.remove(key).unwrap_or_else(|| self.begin(key, memory, world));
        let goes_on = reconciliation.step(memory, world);
        memory.note_changes(&world.cluster);
        if goes_on {
            self.running.insert(key.clone(), reconciliation);
        } else {
            self.remembered.insert(key.clone(), reconciliation.state);
        }
        goes_on
    }

    fn begin(&mut self, key: &Key, memory: &Memory, world: &World) -> Reconciliation<'a> {
        let state = self.remembered.remove(key).unwrap_or_default();
        let cache = cache(self.settings, key, memory, world);
        let observed = Observed::new(self.settings, time(self.started, world), 0.5, memory.journal.find(key), cache);
        Reconciliation { key: key.clone(), observed, state, started: self.started, steps: 0, answer: None }
    }
}

fn time(started: Instant, world: &World) -> Instant {
    started + Duration::from_secs(world.cluster.clock.into())
}

fn cache(settings: &Settings, key: &Key, memory: &Memory, World { cluster, .. }: &World) -> Cache {
    let (claim, uid) = split_work_key(key);
    let name = settings.naming.name(uid).unwrap();
    let delays_first_call = |volume: &Pv| {
        volume.record.as_ref().is_some_and(|it| create::delays_first_call(it, ClaimName::of(&claim), uid))
    };
    let earlier = memory.all_volumes(cluster).into_iter().find(|(_, volume)| delays_first_call(volume));
    Cache {
        node_segment: None,
        namesake: memory.journal.deletable_namesake(key).or(earlier.map(|(name, _)| name.to_string())),
        claim: memory.waiting_claim(cluster, &claim).filter(|claim| claim.metadata.uid == uid),
        class: cluster.at(memory.class_position).class.clone(),
        volume: memory.volume(cluster, &name.as_str().into()).and_then(|volume| volume.record.clone()),
    }
}

impl Reconciliation<'_> {
    fn step(&mut self, memory: &mut Memory, world: &mut World) -> bool {
        if let Some(answer) = self.answer.take() {
            let cache = cache(self.observed.settings, &self.key, memory, world);
            self.observed.set_reply(answer, cache, time(self.started, world));
        }
        self.steps += 1;
        assert!(self.steps <= MAX_STEPS, "the reconcile of {} does not end", self.key);
        self.observed.is_name_reused = memory.journal.is_name_reused(&self.key);
        let step = create::next(&self.observed, &mut self.state);
        world.steps.push(describe(&step));
        let (cluster, (claim_key, uid)) = (&world.cluster, split_work_key(&self.key));
        match step {
            Step::ReadClassThenClaim(_) => {
                memory.class_position = cluster.position();
                memory.claims.fetch(cluster, &claim_key);
                let claim = ClaimState::of(cluster.now().claims.get(&claim_key).map(|it| it.object.clone()), uid);
                self.observed.live = Some(Live { claim, class: cluster.now().class.clone() });
            }
            Step::ReadPv(name) => {
                memory.volumes.fetch(cluster, &name.as_str().into());
                self.observed.existing_pv = Some(cluster.now().volumes.get(name.as_str()).map(|it| it.object.clone()));
            }
            Step::FindAliases { ids, name } => {
                memory.volumes.position = cluster.position();
                let aliases = cluster.now().volumes.iter().filter(|(key, volume)| {
                    key.as_str() != name && volume.record.as_ref().is_some_and(|it| ids.iter().any(|id| it.names(*id)))
                });
                let alias = |(key, volume): (&Key, &Rc<Pv>)| Alias {
                    name: key.clone(),
                    is_to_be_deleted: volume.record.as_ref().is_some_and(|record| record.is_released_for_deletion),
                };
                self.observed.aliases = Some(Synced::assume(aliases.map(alias).collect()));
            }
            Step::Prepare(inputs) => {
                self.observed.prepared = Some(fixtures::intent(&inputs.name, &inputs.claim, &inputs.class));
            }
            Step::ReadSecret(_) => self.observed.secret = Some(Ok("the Secret's UID".into())),
            Step::Record { entry, is_trusted, .. } => {
                memory.journal.put(entry, is_trusted, self.seen_owner(), true);
                if memory.journal.recorded(&self.key).is_none() {
                    memory.commit(&mut world.cluster);
                }
                self.observed.recorded = Some(memory.journal.recorded(&self.key).unwrap_or(Recorded::InMemory));
            }
            Step::CreateVolume(attempt) => self.answer = Some(call(*attempt, world)),
            Step::WritePv(form, mut volume) => {
                let name = volume.metadata.key();
                volume.metadata.finalizers.extend((form == PvForm::Usual).then(|| FINALIZER.into()));
                let is_created = world.cluster.create_pv(*volume);
                if is_created {
                    memory.volumes.fetch(&world.cluster, &name);
                }
                self.observed.written.push((form, if is_created { Ok(()) } else { Err(api_error(409)) }));
            }
            Step::DeleteVolume(created) => {
                world.too_small.remove(&created.handle);
                self.observed.delete_results.push(Ok(()));
            }
            Step::Finish(ending) => {
                if ending.entry_to_clear.is_some() {
                    memory.journal.clear(&self.key, self.seen_owner());
                }
                memory.journal.set_standing(&self.key, self.state.history.standing(), true);
                return false;
            }
            other => panic!("a script has no sources and no topology, and yet: {other:?}"),
        }
        true
    }

    fn seen_owner(&self) -> Option<&str> {
        self.observed.entry.as_ref().map(|found| &*found.entry.owner)
    }
}

fn call(attempt: Attempt, world: &mut World) -> Result<Created, CallError> {
    let handle = format!("{}:{}", attempt.intent.parameters[SERVER], attempt.intent.name);
    if world.fate == Fate::IsTooSmall {
        world.too_small.insert(handle.clone());
    }
    match world.fate.error() {
        Some(error) => Err(error),
        None => Ok(fixtures::created(attempt, &handle, world.too_small.contains(&handle))),
    }
}

fn describe(step: &Step) -> String {
    let variant = |debug: String| debug.split(['(', ' ']).next().unwrap_or_default().to_owned();
    match step {
        Step::WritePv(form, volume) => {
            let (meta, policy) = (&volume.metadata, volume.spec.persistent_volume_reclaim_policy);
            let never_expires = *form != PvForm::Usual && meta.annotation(orphan::DELETABLE).is_none();
            format!("WritePv {form:?} {} {policy:?}{}", meta.name, if never_expires { " for good" } else { "" })
        }
        Step::Record { warnings, .. } if warnings.iter().any(|it| matches!(it, Report::VolumeMayBeLeaked(..))) => {
            "Record, with a warning".into()
        }
        Step::Finish(ReconcileResult { outcome, entry_to_clear, reports }) => {
            let reports: Vec<_> = reports.iter().map(|report| variant(format!("{report:?}"))).collect();
            format!(
                "Finish {outcome:?} {reports:?}{}",
                if entry_to_clear.is_some() { ", clearing the entry" } else { "" }
            )
        }
        other => variant(format!("{other:?}")),
    }
}
