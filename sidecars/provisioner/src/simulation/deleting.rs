//! Carries out the steps of [`delete::next`] in the simulated world, one at a time.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use jiff::Timestamp;
use outrigger_common::{
    cluster::{Key, store::Synced},
    storage::PersistentVolumeClaim,
};

use super::{
    cluster::Pv,
    fixtures,
    process::Memory,
    rules,
    world::{Reached, World},
};
use crate::{
    delete::{self, Attachment, Done, Observed, Report, State, Step},
    orphan::no_expiry_patch,
    records::{Alias, FINALIZER, VolumeRecord},
};

#[derive(Default)]
pub struct Deleter {
    pub delete_orphans_after: Option<Duration>,
    states: BTreeMap<Key, State>,
    pub running: BTreeMap<Key, Reconciliation>,
}

pub struct Reconciliation {
    observed: Observed,
    /// The PV as the cache had it.
    cached: Rc<Pv>,
    /// The cluster's positions at its start, and at its last step.
    began: usize,
    last_step: usize,
}

/// What a step has found out or done.
enum Update {
    Secret,
    Holders(Vec<Alias>, Option<Vec<Attachment>>),
    Pv,
    Claim(Option<Box<PersistentVolumeClaim>>),
    Done(Done),
    Failure,
}

impl Deleter {
    pub fn new(delete_orphans_after: Option<Duration>) -> Self {
        Self { delete_orphans_after, ..Self::default() }
    }

    /// The PVs whose cached record asks for something.
    pub fn due(memory: &Memory, world: &World) -> Vec<Key> {
        let has_action = |volume: &Pv| volume.record.as_ref().is_some_and(|record| record.action.is_some());
        memory.all_volumes(&world.cluster).into_iter().filter(|(_, it)| has_action(it)).map(|(key, _)| key).collect()
    }

    /// Takes one step of the PV's reconcile, which begins if none is running. True if it goes on.
    pub fn step(&mut self, key: &Key, memory: &mut Memory, world: &mut World) -> bool {
        let Some(mut work) = self.running.remove(key).or_else(|| self.begin(key, memory, world)) else { return false };
        work.observed.is_in_use |= shares_data(key, &work.cached, memory, world);
        let step = delete::next(&work.observed, self.states.entry(key.clone()).or_default());
        world.tell(|| format!("{key}: {}", format!("{step:?}").split(['{']).next().unwrap_or_default()));
        if let Step::Finish(_, report) = &step {
            note_ending(&work.observed, report.as_ref(), world);
            return false;
        }
        let update = work.carry_out(&step, key, memory, world);
        let observed = &mut work.observed;
        match update {
            Update::Secret => observed.has_read_secret = true,
            Update::Holders(aliases, attachments) => {
                observed.was_kept_at_sync = !record(memory, world, key).is_some_and(VolumeRecord::is_to_be_deleted);
                (observed.aliases, observed.attachments) =
                    (Some(Synced::assume(aliases)), attachments.map(Synced::assume));
            }
            Update::Pv => observed.live_action = Some(record(memory, world, key).and_then(|it| it.action.clone())),
            Update::Claim(claim) => observed.claim = Some(claim.map(|claim| *claim)),
            Update::Done(done) => observed.done = Some(done),
            Update::Failure => observed.failure = Some("it failed".into()),
        }
        work.last_step = world.cluster.position();
        self.running.insert(key.clone(), work);
        true
    }

    fn begin(&self, key: &Key, memory: &Memory, world: &World) -> Option<Reconciliation> {
        let cached = memory.volume(&world.cluster, key)?.clone();
        let observed = Observed {
            now: Timestamp::from_second(world.cluster.clock.into()).unwrap(),
            delete_orphans_after: self.delete_orphans_after,
            may_patch: true,
            driver_attaches: true,
            action: cached.record.as_ref()?.action.clone(),
            ..Observed::default()
        };
        let began = world.cluster.position();
        Some(Reconciliation { observed, cached, began, last_step: began })
    }
}

impl Reconciliation {
    fn carry_out(&self, step: &Step, key: &Key, memory: &mut Memory, world: &mut World) -> Update {
        let fails = !matches!(step, Step::ReadSecret(_) | Step::DeleteVolume(_)) && world.api_fails();
        if fails {
            world.tell(|| "  which fails".into());
        }
        match step {
            Step::ReadSecret(_) => Update::Secret,
            Step::DeleteVolume(volume) => {
                self.delete_volume(key, &volume.spec.csi.as_ref().unwrap().volume_handle, world)
            }
            Step::FindHolders { .. } | Step::ReadPv | Step::ReadClaim(_) if fails => Update::Failure,
            Step::FindHolders { attachments } => {
                memory.volumes.position = world.cluster.position();
                let aliases = aliases(key, &self.cached, memory, world);
                let names = aliases.iter().map(|alias| &alias.name).chain([key]);
                let attached = names.filter(|name| world.cluster.now().attachments.contains(*name));
                let attached = attached.map(|name| Attachment {
                    volume: name.clone(),
                    node: Key::from("node").into(),
                    is_deleting: false,
                });
                let attached = attachments.then(|| attached.collect());
                Update::Holders(aliases, attached)
            }
            Step::ReadPv => {
                memory.volumes.fetch(&world.cluster, key);
                Update::Pv
            }
            Step::ReadClaim(claim) => {
                Update::Claim(world.cluster.now().claims.get(claim).map(|it| it.object.clone().into()))
            }
            // A write that fails may have taken effect all the same.
            _ if fails && world.random.bool() => Update::Failure,
            write => match self.write(write, key, world).filter(|_| !fails) {
                Some(done) => {
                    memory.volumes.fetch(&world.cluster, key);
                    Update::Done(done)
                }
                None => Update::Failure,
            },
        }
    }

    fn delete_volume(&self, key: &Key, handle: &str, world: &mut World) -> Update {
        if let Some(objection) = rules::objection_to_delete(&world.cluster, key, handle, self.began, self.last_step) {
            let lost = world.driver.sharing_with(handle).join(", ");
            world.violate(format!("the data of {lost} is deleted through {key}, although {objection}"));
        }
        world.reach(Reached::Deleted);
        if world.call_delete(handle) { Update::Done(Done::DeletedVolume) } else { Update::Failure }
    }

    /// Each write is guarded as the executor guards it: by the PV's UID, or by what the PV needs. None is a conflict.
    fn write(&self, step: &Step, key: &Key, world: &mut World) -> Option<Done> {
        let done = if matches!(step, Step::DeletePv(_)) { Done::DeletedPv } else { Done::Patched };
        let Some(live) = world.cluster.now().volumes.get(key).cloned() else { return Some(done) };
        let is_unchanged = live.record.as_ref().is_some_and(|record| record.action == self.observed.action);
        let needs_version = matches!(
            step,
            Step::RemoveFinalizerIfRetained
                | Step::RemoveFinalizerIfUnreleased
                | Step::ExpireOrphan(_)
                | Step::DisableOrphanExpiry(_)
        );
        if live.object.metadata.uid != self.cached.object.metadata.uid || (needs_version && !is_unchanged) {
            return None;
        }
        let protect = |volume: &mut Pv| volume.object.metadata.finalizers = vec![FINALIZER.into()];
        match step {
            Step::DeletePv(_) => world.cluster.delete_pv(key),
            // The API server takes no new finalizer on an object that is being deleted.
            Step::AddFinalizer { .. } if live.object.metadata.is_deleting() => return None,
            Step::AddFinalizer { .. } => world.cluster.edit_pv(key, protect),
            Step::ExpireOrphan(orphan) => {
                let has_consent = rules::allows_expiry(&world.cluster, key, self.began);
                world.cluster.edit_pv(key, |volume| {
                    fixtures::apply(&orphan.expiry_patch(FINALIZER), &mut volume.object);
                    (volume.has_consent, volume.may_expire) = (has_consent, false);
                });
                world.reach(Reached::OrphanExpired);
            }
            Step::DisableOrphanExpiry(_) => {
                world.cluster.edit_pv(key, |volume| {
                    fixtures::apply(&no_expiry_patch(), &mut volume.object);
                    volume.may_expire = false;
                });
                world.reach(Reached::OrphanSpared);
            }
            _ => world.cluster.edit_pv(key, |volume| volume.object.metadata.finalizers.clear()),
        }
        Some(done)
    }
}

fn note_ending(observed: &Observed, report: Option<&Report>, world: &mut World) {
    match report {
        Some(Report::Held(cause) | Report::Detaching(cause)) if cause.contains("same volume") => {
            world.reach(Reached::DeleteHeldByPv)
        }
        Some(Report::Held(cause) | Report::Detaching(cause)) if cause.contains("attached") => {
            world.reach(Reached::DeleteHeldByAttachment)
        }
        None if observed.live_action.is_some() => world.reach(Reached::DeleteCalledOff),
        _ => {}
    }
}

fn record<'a>(memory: &Memory, world: &'a World, key: &Key) -> Option<&'a VolumeRecord> {
    memory.volume(&world.cluster, key)?.record.as_ref()
}

fn shares_data(key: &Key, volume: &Pv, memory: &Memory, world: &World) -> bool {
    let shares =
        |other: &Pv| other.record.as_ref().zip(volume.record.as_ref()).is_some_and(|(a, b)| a.may_share_data(b));
    memory.all_volumes(&world.cluster).iter().any(|(name, other)| name != key && shares(other))
}

/// The other PVs in the store that name the same volume.
fn aliases(key: &Key, volume: &Pv, memory: &Memory, world: &World) -> Vec<Alias> {
    let id = volume.record.as_ref().and_then(|record| record.id);
    let alias = |(name, other): (Key, &Rc<Pv>)| {
        let other = other.record.as_ref().filter(|other| other.id == id && name != *key)?;
        Some(Alias { name, is_to_be_deleted: other.is_to_be_deleted() })
    };
    memory.all_volumes(&world.cluster).into_iter().filter_map(alias).collect()
}
