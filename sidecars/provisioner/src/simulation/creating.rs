//! Carries out the steps of [`create::next`] in the simulated world, one at a time.

use std::{collections::BTreeMap, rc::Rc, sync::Arc, time::Duration};

use outrigger_common::{
    cluster::{Key, api::ApiError, queue::Outcome, store::Synced},
    driver::{CallError, Code},
    storage::{ClaimRef, PersistentVolume, ReclaimPolicy},
};
use tokio::time::Instant;

use super::{
    cluster::Pv,
    fixtures::{self, SERVER, api_error},
    process::Memory,
    rules::{Seen, Shadow},
    world::{Reached, World},
};
use crate::{
    create::{
        self, Attempt, Cache, ClaimState, Created, Failure, Live, Observed, PvForm, ReconcileResult, Report, Settings,
        State, Step,
    },
    intent::split_work_key,
    journal::{Entry, Recorded},
    orphan,
    records::{Alias, ClaimName, FINALIZER, VolumeRecord},
};

/// No reconcile needs more.
const MAX_STEPS: u32 = 30;

pub struct Creator<'a> {
    settings: &'a Settings,
    started: Instant,
    remembered: BTreeMap<Key, (State, Shadow)>,
    pub running: BTreeMap<Key, Reconciliation<'a>>,
}

pub struct Reconciliation<'a> {
    key: Key,
    observed: Observed<'a>,
    state: State,
    shadow: Shadow,
    /// The cluster's position at its start.
    began: usize,
    seen: Seen,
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
        let outcome = reconciliation.step(memory, world);
        memory.enqueue_changes(&world.cluster);
        let Some(outcome) = outcome else {
            self.running.insert(key.clone(), reconciliation);
            return world.violation.is_none();
        };
        if !matches!(outcome, Outcome::Idle | Outcome::Done(_)) {
            memory.due.insert(key.clone());
        }
        self.remembered.insert(key.clone(), (reconciliation.state, reconciliation.shadow));
        false
    }

    fn begin(&mut self, key: &Key, memory: &mut Memory, world: &World) -> Reconciliation<'a> {
        memory.due.remove(key);
        let (state, mut shadow) = self.remembered.remove(key).unwrap_or_default();
        let entry = memory.journal.find(key);
        shadow.may_be_open |= entry.as_ref().is_some_and(|found| found.is_foreign);
        let (now, cache) = (time(self.started, world), cache(self.settings, key, memory, world));
        let claims_position = memory.claims.position_of(&split_work_key(key).0);
        let observed = Observed::new(self.settings, now, 0.5, entry, cache);
        let (key, began) = (key.clone(), world.cluster.position());
        Reconciliation {
            key,
            observed,
            state,
            shadow,
            began,
            seen: Seen { claims: claims_position, class: memory.class_position },
            started: self.started,
            steps: 0,
            answer: None,
        }
    }
}

fn time(started: Instant, world: &World) -> Instant {
    started + Duration::from_secs(world.cluster.clock.into())
}

fn cache(settings: &Settings, key: &Key, memory: &Memory, World { cluster, .. }: &World) -> Cache {
    let (claim, uid) = split_work_key(key);
    let name = settings.naming.name(uid).unwrap();
    let holds_up =
        |volume: &Pv| volume.record.as_ref().is_some_and(|it| create::holds_up(it, ClaimName::of(&claim), uid));
    let earlier = memory.all_volumes(cluster).into_iter().find(|(_, volume)| holds_up(volume));
    Cache {
        node_segment: None,
        namesake: memory.journal.deletable_namesake(key).or(earlier.map(|(name, _)| name.to_string())),
        claim: memory.waiting_claim(cluster, &claim).filter(|claim| claim.metadata.uid == uid),
        class: cluster.at(memory.class_position).class.clone(),
        volume: memory.volume(cluster, &name.as_str().into()).and_then(|volume| volume.record.clone()),
    }
}

impl Reconciliation<'_> {
    fn step(&mut self, memory: &mut Memory, world: &mut World) -> Option<Outcome> {
        if let Some(answer) = self.answer.take() {
            let cache = cache(self.observed.settings, &self.key, memory, world);
            self.observed.set_reply(answer, cache, time(self.started, world));
        }
        self.steps += 1;
        if self.steps > MAX_STEPS {
            world.violate(format!("the reconcile of {} does not end", self.key));
        }
        self.observed.is_name_reused = memory.journal.is_name_reused(&self.key);
        let step = create::next(&self.observed, &mut self.state);
        world.tell(|| format!("{}: {}", self.key, describe(&step)));
        let is_read =
            matches!(step, Step::ReadClassThenClaim(_) | Step::ReadPv(_) | Step::FindAliases { .. } | Step::Prepare(_));
        if is_read && world.api_fails() {
            world.tell(|| "  which fails".into());
            self.observed.failure = Some(Failure::Error("no answer".into()));
            return None;
        }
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
                    is_to_be_deleted: volume.record.as_ref().is_some_and(VolumeRecord::is_to_be_deleted),
                };
                self.observed.aliases = Some(Synced::assume(aliases.map(alias).collect()));
            }
            Step::Prepare(inputs) => {
                self.observed.prepared = Some(fixtures::intent(&inputs.name, &inputs.claim, &inputs.class));
            }
            Step::ReadSecret(_) => self.observed.secret = Some(cluster.secret.clone().ok_or("no Secret".into())),
            Step::Record { entry, is_trusted, warnings } => {
                for warning in warnings {
                    if let Report::VolumeMayBeLeaked(intent, _) = warning {
                        world.warned.insert(intent.name.clone());
                        world.reach(Reached::WarnedOfOldRequest);
                    }
                }
                self.observed.recorded = Some(self.record(entry, is_trusted, memory, world));
            }
            Step::CreateVolume(attempt) => self.answer = Some(self.call(*attempt, world)),
            Step::WritePv(form, volume) => {
                let outcome = self.write_pv(form, *volume, memory, world);
                world.tell(|| format!("  {:?}", outcome.as_ref().map_err(ToString::to_string)));
                self.observed.written.push((form, outcome));
            }
            Step::DeleteVolume(created) => self.observed.delete_results.push(self.discard(&created, world)),
            Step::Finish(ending) => return Some(self.finish(&ending, memory, world)),
            other => panic!("the simulation has no sources and no topology, and yet: {other:?}"),
        }
        None
    }

    fn seen_owner(&self) -> Option<&str> {
        self.observed.entry.as_ref().map(|found| &*found.entry.owner)
    }

    fn record(&self, entry: Entry, is_trusted: bool, memory: &mut Memory, world: &mut World) -> Recorded {
        memory.journal.put(entry, is_trusted, self.seen_owner(), true);
        if memory.journal.recorded(&self.key).is_none() && !(world.api_fails() && world.random.bool()) {
            memory.commit(&mut world.cluster, false);
        }
        let recorded = memory.journal.recorded(&self.key).unwrap_or(Recorded::InMemory);
        world.tell(|| format!("  {recorded:?}"));
        if recorded == Recorded::Superseded {
            world.reach(Reached::Superseded);
        }
        recorded
    }

    fn call(&mut self, attempt: Attempt, world: &mut World) -> Result<Created, CallError> {
        let (intent, fate) = (attempt.intent.clone(), world.fate());
        if !self.shadow.may_be_open && self.observed.cache.claim.is_none() {
            world.violate(format!("{} is asked for after its claim has gone, although no call is open", intent.name));
        }
        let handle = world.driver.create(&intent.parameters[SERVER], &intent.name, &intent.claim.name, fate);
        world.tell(|| format!("  {handle}: {fate:?}"));
        self.shadow.called(&world.cluster, self.began, self.seen, &intent.claim, fate);
        world.calls.push(intent.claim.clone());
        let is_removed = world.cluster.now().volumes_of(&handle).any(|(_, it)| it.is_removed_by_person);
        if fate.makes_volume() && !fate.is_final_error() && !is_removed && !is_squatted(&intent.name, &handle, world) {
            let is_undone = world.has_restored && !world.cluster.has_entry(&intent);
            let traces = world.accountable.entry(handle.clone()).or_default();
            traces.in_memory = true;
            traces.in_journal |= self.observed.recorded != Some(Recorded::InMemory) && !is_undone;
        }
        match fate.error() {
            Some(error) => Err(error),
            None => Ok(fixtures::created(attempt, &handle, world.driver.volumes[&handle].is_too_small)),
        }
    }

    fn write_pv(
        &mut self,
        form: PvForm,
        mut volume: PersistentVolume,
        memory: &mut Memory,
        world: &mut World,
    ) -> Result<(), ApiError> {
        let fault = world.api_fails().then(|| [403, 422, 500, 504, 504][world.random.usize(..5)]);
        if let Some(code @ ..504) = fault {
            return Err(api_error(code));
        }
        let (created, name) = (self.state.created.clone().unwrap(), volume.metadata.key());
        let (intent, cluster) = (&created.intent, &world.cluster);
        let is_retained = volume.spec.persistent_volume_reclaim_policy == ReclaimPolicy::Retain;
        let is_folder_used =
            |handle: &&str| **handle != created.handle && cluster.now().volumes_of(handle).next().is_some();
        let reached = match form {
            PvForm::Usual if is_retained && intent.policy == ReclaimPolicy::Delete => Reached::PvRetainedByNewClass,
            PvForm::Usual if self.observed.waiting_claim().is_some() => Reached::PvForWaitingClaim,
            PvForm::Usual => Reached::PvForDeletedClaim,
            PvForm::Orphan if name.as_str() != intent.name => Reached::OrphanOfAnotherName,
            PvForm::Orphan if world.driver.sharing_with(&created.handle).iter().any(is_folder_used) => {
                Reached::OrphanInUsedFolder
            }
            PvForm::Orphan => Reached::Orphan,
            PvForm::BareOrphan => Reached::BareOrphan,
        };
        if form == PvForm::Usual {
            volume.metadata.finalizers.push(FINALIZER.into());
        }
        let has_consent = form == PvForm::Usual && self.shadow.allows_policy_delete(world, intent);
        let may_expire = form != PvForm::Usual && intent.policy == ReclaimPolicy::Delete;
        if !world.cluster.create_pv(volume, has_consent, may_expire) {
            return Err(api_error(fault.unwrap_or(409)));
        }
        world.reach(reached);
        // Upstream too repeats a write that got no answer.
        if let Some(code) = fault {
            return Err(api_error(code));
        }
        self.shadow.wrote_pv(&world.cluster);
        memory.volumes.fetch(&world.cluster, &name);
        Ok(())
    }

    fn discard(&self, created: &Arc<Created>, world: &mut World) -> Result<(), CallError> {
        let is_unwanted = created.rejection.is_some() || self.shadow.allows_policy_delete(world, &created.intent);
        if !is_unwanted || !self.shadow.allows_discard(world, &created.intent, &created.handle) {
            world.violate(format!("{} is discarded, where upstream would keep it", created.handle));
        }
        world.reach(if created.rejection.is_some() { Reached::Discarded } else { Reached::DiscardedForLaterClaim });
        if world.call_delete(&created.handle) { Ok(()) } else { Err(CallError::answer(Code::INTERNAL, "")) }
    }

    fn finish(&mut self, ending: &ReconcileResult, memory: &mut Memory, world: &mut World) -> Outcome {
        for report in &ending.reports {
            let (intent, reached) = match report {
                Report::VolumeMayBeLeaked(intent, why) if why.contains("refuses") => (intent, Reached::GaveUp),
                Report::VolumeMayBeLeaked(intent, _) => (intent, Reached::WarnedDespitePv),
                Report::SecretUnavailable(intent, _) => (intent, Reached::StuckWithoutSecret),
                _ => continue,
            };
            world.warned.insert(intent.name.clone());
            world.reach(reached);
        }
        // Upstream would have the same cache, which may hide that the claim is bound or has moved.
        if self.observed.failure.is_none() && self.observed.waiting_claim().is_none() {
            let claim = ClaimRef { uid: split_work_key(&self.key).1.into(), ..ClaimRef::default() };
            self.shadow.reconciled(&world.cluster, self.began, &claim);
        }
        if ending.entry_to_clear.is_some() {
            if self.observed.aliases.as_ref().is_some_and(|aliases| !aliases.is_empty()) {
                world.reach(Reached::LeftToAnotherPv);
            } else if !self.shadow.may_be_open && self.shadow.has_called {
                world.reach(Reached::DroppedAfterFinalErrors);
            }
            memory.journal.clear(&self.key, self.seen_owner());
            if memory.journal.find(&self.key).is_some() {
                memory.due.insert(self.key.clone());
            }
        }
        memory.journal.set_standing(&self.key, self.state.history.standing(), true);
        ending.outcome
    }
}

/// Whether a PV has the volume's name, but records another volume. The provisioner takes that name on trust.
fn is_squatted(name: &str, handle: &str, world: &World) -> bool {
    world.cluster.now().volumes.get(name).is_some_and(|volume| volume.handle() != handle)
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
