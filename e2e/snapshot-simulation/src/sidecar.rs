//! csi-snapshotter's process: its real steps, for any cached content at any time.

use std::{collections::BTreeMap, time::Duration};

use csi_snapshotter::{
    content::Content,
    objects::Scope,
    plan::{self, Attempt, GroupState, Memory, Naming, Reply, Settings, Step, Warning, Written},
};
use jiff::Timestamp;
use outrigger_common::{cluster::api::Subresource, retry::Backoff, snapshot::SnapshotClass};
use serde::Deserialize;
use serde_json::Value;
use snapshot_controller::{
    plan::Request,
    resource::{Resource, Target},
};

use crate::{
    api::{CONTENTS, GROUP_CONTENTS, text},
    driver,
    mirror::Mirror,
    world::{DRIVER, Failure, Reached, World},
};

const KINDS: [Resource; 2] = [CONTENTS, GROUP_CONTENTS];
const WORKERS: usize = 2;

pub struct Sidecar {
    contents: Mirror<Content>,
    memories: BTreeMap<Target, Memory>,
    running: Vec<(Target, Attempt)>,
}

fn scope() -> Scope {
    Scope { driver: DRIVER.into(), node: None }
}

fn decode(resource: Resource, object: &Value) -> Option<Content> {
    if resource == CONTENTS {
        scope().content(Deserialize::deserialize(object).unwrap())
    } else {
        scope().group_content(Deserialize::deserialize(object).unwrap())
    }
}

impl Sidecar {
    pub fn start(world: &World) -> Self {
        let unsettled = |resource, object: &Value| decode(resource, object).filter(|content| !content.is_settled());
        Self { contents: Mirror::list(&world.api, &KINDS, unsettled), memories: BTreeMap::new(), running: Vec::new() }
    }

    pub fn catch_up(&mut self, world: &World) {
        for resource in KINDS {
            while self.contents.advance(&world.api, resource).is_some() {}
        }
    }

    /// Reconciles every cached content once.
    pub fn sweep(&mut self, world: &mut World) {
        self.catch_up(world);
        for target in self.contents.records.keys().cloned().collect::<Vec<_>>() {
            self.begin(world, target);
        }
        while !self.running.is_empty() {
            self.take_step(world, 0);
        }
    }

    /// Begins a reconcile, or takes one step of one.
    pub fn work(&mut self, world: &mut World) {
        if self.running.is_empty() || self.running.len() < WORKERS && world.random.bool() {
            if let Some(target) = world.random.choice(self.contents.records.keys()).cloned() {
                self.begin(world, target);
            }
        } else {
            let worker = world.random.usize(..self.running.len());
            self.take_step(world, worker);
        }
    }

    fn begin(&mut self, world: &World, target: Target) {
        if self.running.iter().all(|(other, _)| *other != target) {
            let (content, memory) = (self.contents.records[&target].clone(), self.memories.remove(&target));
            let group = content.group_handle().map(|handle| group_state(world, handle));
            let mut attempt = Attempt::new(content, false, memory.unwrap_or_default());
            attempt.set_group(group.unwrap_or(GroupState::Unknown));
            self.running.push((target, attempt));
        }
    }

    fn take_step(&mut self, world: &mut World, worker: usize) {
        let (target, attempt) = &mut self.running[worker];
        let Resource::Content(family) = target.resource else { panic!("{target:?} is no content") };
        let settings = Settings {
            naming: Naming { prefix: format!("{family:?}"), length: -1 },
            extra_create_metadata: false,
            lists_snapshots: world.lists_snapshots,
            backoff: Backoff { start: Duration::from_secs(1), max: Duration::from_mins(5) },
        };
        let step = plan::next(&settings, attempt, Timestamp::UNIX_EPOCH);
        let mut see = |object: Option<Value>| {
            self.contents.observe(target, object.as_ref());
            object.and_then(|object| decode(target.resource, &object))
        };
        let reply = match &step {
            Step::GetContent => world.get(target).map(|object| Reply::Content(see(object))),
            Step::GetClass(name) => world.get(&Resource::Class(family).object(&name.as_str().into())).map(|class| {
                Reply::Class(class.map(|class| scope().class(SnapshotClass::deserialize(class).unwrap())))
            }),
            Step::ListMembers(group) => {
                let contents = world.api.all(CONTENTS).map(|(_, object)| Deserialize::deserialize(object).unwrap());
                Ok(Reply::Members(contents.filter_map(|content| scope().member_handle(content, group)).collect()))
            }
            Step::ReadSecret(_) => Ok(Reply::Secret(Ok(()))),
            Step::Write(write, warning) => {
                let request = match write.patch(attempt.content()) {
                    (Subresource::None, patch) => Request::Patch(patch),
                    (Subresource::Status, patch) => Request::PatchStatus(patch),
                };
                // The executor warns before it lets a content go, and after it has written a status.
                let answer = world.write(target, &request);
                if answer.is_ok() || matches!(request, Request::Patch(_)) {
                    warn(world, warning.as_ref());
                }
                answer.map(|object| Reply::Write(Written::Applied(see(object))))
            }
            Step::Call(call, _) => Ok(Reply::Call(driver::call(world, target, call))),
            Step::End(_, warning) => {
                warn(world, warning.as_ref());
                let (target, attempt) = self.running.swap_remove(worker);
                self.memories.insert(target, attempt.into_memory());
                return;
            }
        };
        let reply = reply.unwrap_or_else(|failure| match failure {
            Failure::Conflict => Reply::Write(Written::Conflict),
            Failure::Unreachable => Reply::ApiFailure,
        });
        world.add_to_trace(|| format!("sidecar, for {}: {step:?}\n    {reply:?}", target.key));
        attempt.record(step, reply);
    }
}

fn group_state(world: &World, handle: &str) -> GroupState {
    if !world.storage.contains_key(handle) {
        return GroupState::Deleted;
    }
    let mut contents = world.api.all(GROUP_CONTENTS);
    let is_named = contents.any(|(_, content)| text(&content["status"]["volumeGroupSnapshotHandle"]) == handle);
    if is_named { GroupState::Named } else { GroupState::Dropped }
}

fn warn(world: &mut World, warning: Option<&Warning>) {
    if let Some(Warning { message, .. }) = warning.filter(|warning| warning.message.contains("is let go")) {
        let is_import = message.contains("has never worked");
        world.reached.insert(if is_import { Reached::ImportNeverWorked } else { Reached::SidecarGaveUp });
        world.warnings.push(message.clone());
    }
}
