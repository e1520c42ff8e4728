//! The snapshot controller's process: its real steps and wake-ups, on a model of its queues and locks.

use std::collections::BTreeMap;

use jiff::Timestamp;
use outrigger_common::cluster::{
    Key, ObjectMeta,
    queue::{Outcome, Trigger},
    store::{Change, Synced},
};
use serde::Deserialize;
use serde_json::Value;
use snapshot_controller::{
    plan::{self, Access, Attempt, GroupApi, Reply, Settings, Step},
    records::{Cache, Record, index},
    resource::{Resource, Target},
};

use crate::{
    api::GROUPS,
    mirror::{Changed, Mirror},
    rules,
    world::{Failure, Reached, World},
};

const SETTINGS: Settings = Settings {
    records_volume_mode: true,
    is_distributed: false,
    groups: GroupApi::Served("groupsnapshot.storage.k8s.io/v1"),
};
const WORKERS: usize = 4;

/// A record with its index keys.
type Row = (Record, Vec<Key>);

struct Stores(Mirror<Row>);

impl Cache for Stores {
    fn get(&self, resource: Resource, key: &Key) -> Option<Record> {
        self.0.records.get(&resource.object(key)).map(|(record, _)| record.clone())
    }

    fn lookup(&self, resource: Resource, index_key: &Key) -> Vec<Key> {
        let matching =
            self.0.records.iter().filter(|(it, (_, keys))| it.resource == resource && keys.contains(index_key));
        matching.map(|(target, _)| target.key.clone()).collect()
    }
}

/// Only a failed request is retried by a timer. All else must be woken by its cause, or a history fails.
#[derive(Clone, Copy, PartialEq)]
enum Queued {
    Ready,
    Until(Trigger),
}

struct Reconcile {
    subject: Target,
    attempt: Attempt,
    /// It was decided at this reconcile's last turn, and the world has moved on since.
    step: Step,
    locks: Vec<(Key, Access)>,
    trigger: Option<Trigger>,
}

pub struct Controller {
    stores: Stores,
    queue: BTreeMap<Target, Queued>,
    running: Vec<Reconcile>,
}

impl Controller {
    pub fn start(world: &World) -> Self {
        let reduce = |resource, object: &Value| {
            let record = Record::decode(resource, object).unwrap().for_cache(true)?;
            let keys = index::keys_of(&record);
            Some((record, keys))
        };
        let stores = Stores(Mirror::list(&world.api, &SETTINGS.watched(), reduce));
        let due = stores.0.records.keys().filter(|target| plan::is_due(&SETTINGS, &stores, target));
        Self { queue: due.map(|target| (target.clone(), Queued::Ready)).collect(), stores, running: Vec::new() }
    }

    /// Lets the watch on one kind catch up.
    pub fn watch_some(&mut self, world: &mut World) {
        let resource = world.random.choice(SETTINGS.watched()).unwrap();
        self.catch_up(world, resource);
    }

    /// Works until every watch has caught up and nothing is ready.
    pub fn drain(&mut self, world: &mut World) {
        for _ in 0..10_000 {
            SETTINGS.watched().into_iter().for_each(|resource| self.catch_up(world, resource));
            if !self.work(world) {
                return;
            }
        }
        world.violate("the controller never comes to rest".into());
    }

    /// Begins a reconcile, or takes one step of one. False if there is nothing to do.
    pub fn work(&mut self, world: &mut World) -> bool {
        let ready: Vec<_> = self.queue.iter().filter(|(_, state)| **state == Queued::Ready).collect();
        let may_begin = self.running.is_empty() || self.running.len() < WORKERS && world.random.bool();
        if let Some((subject, _)) = world.random.choice(ready).filter(|_| may_begin) {
            let (subject, attempt) = (subject.clone(), Attempt::new(subject.clone()));
            let step = plan::next(&SETTINGS, &self.stores, &attempt, Timestamp::UNIX_EPOCH);
            self.queue.remove(&subject);
            self.running.push(Reconcile { subject, attempt, step, locks: Vec::new(), trigger: None });
        } else if self.running.is_empty() {
            return false;
        } else {
            let worker = world.random.usize(..self.running.len());
            self.take_step(world, worker);
        }
        true
    }

    fn take_step(&mut self, world: &mut World, worker: usize) {
        let (subject, step) = (self.running[worker].subject.clone(), self.running[worker].step.clone());
        let reply = match &step {
            Step::Get(target) => {
                let answer = world.get(target);
                self.reply(target, answer)
            }
            Step::Write(write) => {
                rules::check_write(world, write);
                let answer = world.write(&write.target, &write.request);
                self.reply(&write.target, answer)
            }
            Step::ListClaims { .. } => {
                let claims = world.api.all(Resource::Claim).map(|(_, it)| ObjectMeta::deserialize(&it["metadata"]));
                Reply::Claims(claims.map(Result::unwrap).collect())
            }
            Step::Sync(resource, _) => {
                self.catch_up(world, *resource);
                Reply::Synced(Synced::assume(()))
            }
            Step::Lock(claim, access) => {
                let mut held = self.running.iter().flat_map(|other| &other.locks).filter(|(it, _)| it == claim);
                if held.any(|(_, theirs)| [theirs, access].contains(&&Access::Exclusive)) {
                    return;
                }
                self.running[worker].locks.push((claim.clone(), *access));
                Reply::Locked
            }
            Step::End(outcome, event) => {
                if event.as_ref().is_some_and(|event| event.message.contains("filled from")) {
                    let is_group = subject.resource == GROUPS;
                    world.reached.insert(if is_group {
                        Reached::GroupWaitedForRestore
                    } else {
                        Reached::DeletionWaitedForRestore
                    });
                }
                world.add_to_trace(|| format!("controller, for {}: {step:?}", subject.key));
                return self.finish(worker, *outcome);
            }
        };
        world.add_to_trace(|| format!("controller, for {}: {step:?}\n    {reply:?}", subject.key));
        let reconcile = &mut self.running[worker];
        reconcile.attempt.record(step, reply);
        reconcile.step = plan::next(&SETTINGS, &self.stores, &reconcile.attempt, Timestamp::UNIX_EPOCH);
    }

    fn finish(&mut self, worker: usize, outcome: Outcome) {
        let Reconcile { subject, trigger, .. } = self.running.swap_remove(worker);
        match outcome {
            Outcome::RetryRateLimited => self.queue.insert(subject.clone(), Queued::Ready),
            Outcome::Retry => self.queue.insert(subject.clone(), Queued::Until(Trigger::ResetBackoff)),
            Outcome::Idle | Outcome::Done(_) | Outcome::Wait(_) | Outcome::InProgress(_) | Outcome::Later(_) => None,
        };
        if let Some(trigger) = trigger {
            self.enqueue(subject, trigger);
        }
    }

    fn reply(&mut self, target: &Target, answer: Result<Option<Value>, Failure>) -> Reply {
        match answer {
            Ok(object) => {
                let changed = self.stores.0.observe(target, object.as_ref());
                self.wake(changed);
                Reply::Object(object.map(|object| Record::decode(target.resource, &object).unwrap()))
            }
            Err(Failure::Conflict) => Reply::Conflict,
            Err(Failure::Unreachable) => Reply::Failed,
        }
    }

    fn catch_up(&mut self, world: &World, resource: Resource) {
        while let Some(changed) = self.stores.0.advance(&world.api, resource) {
            self.wake(changed);
        }
    }

    fn wake(&mut self, (Target { resource, key }, old, new): Changed<Row>) {
        let [old, new] = [old, new].map(|row| row.map(|(record, _)| record));
        if old != new {
            for (target, trigger) in plan::wake(&self.stores, resource, &Change { key, old, new }) {
                self.enqueue(target, trigger);
            }
        }
    }

    fn enqueue(&mut self, target: Target, trigger: Trigger) {
        if let Some(reconcile) = self.running.iter_mut().find(|reconcile| reconcile.subject == target) {
            reconcile.trigger = reconcile.trigger.max(Some(trigger));
        } else if !matches!(self.queue.get(&target), Some(Queued::Until(needed)) if trigger < *needed) {
            self.queue.insert(target, Queued::Ready);
        }
    }
}
