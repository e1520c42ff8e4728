//! Drives the real [`Attempt`] through crashes, stale caches, failed requests and a kubelet.

use outrigger_common::{
    cluster::store::Synced,
    driver::{CallError, Code},
    storage::Bytes,
    testing::seeded,
};
use outrigger_proto::csi::ControllerExpandVolumeResponse;
use proptest::prelude::*;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    attempt::{Attempt, PodUse, Step},
    plan::{FILESYSTEM_PENDING, RetryState, Settings},
};
use crate::{
    records::{PRE_RESIZE_CAPACITY, VolumeRecord, fixtures},
    simulation::{Cluster, Fate},
    status::Status,
};

#[derive(Clone, Debug)]
enum Event {
    RequestMore(i64),
    Step(Fate),
    WatchesCatchUp,
    /// The new process begins with lists that are this many versions old.
    Crash(usize),
    Kubelet,
    /// The claim begins again with no status but its size, as its successor on the same PV would.
    ClaimIsReplaced,
}

struct Simulation<'a> {
    settings: &'a Settings,
    cluster: Cluster,
    attempt: Attempt<'a>,
    node_expansion_required: bool,
    disk: Bytes,
    file_system: Bytes,
}

fn attempt(settings: &Settings, state: RetryState) -> Attempt<'_> {
    Attempt::new(settings, "u", &"pv".into(), state)
}

fn apply(patch: &Value, volume: &mut VolumeRecord) {
    if let Some(size) = patch["spec"]["capacity"]["storage"].as_str() {
        let size = Bytes(size.parse().unwrap());
        assert!(size > volume.capacity, "the PV must only grow");
        volume.capacity = size;
    }
    if patch["metadata"]["annotations"][PRE_RESIZE_CAPACITY].is_string() {
        volume.has_pre_resize_capacity = true;
        volume.pre_resize_claim = Some(Box::new("ns/claim".into()));
    }
}

impl Simulation<'_> {
    fn step(&mut self, fate: Fate) {
        let Self { cluster, attempt: current, .. } = self;
        match current.next(cluster.observe()) {
            Step::GetVolume(target) => current.got_volume(target, cluster.volume.get(fate)),
            Step::SyncPods => {
                current.synced_pods(fate.result().map_or(PodUse::Unknown, |()| PodUse::Known(Synced::assume(false))));
            }
            Step::ReadSecret(reference) => current.read_secret(fate.of_secret(reference)),
            Step::MarkResizing(status) => current.marked_resizing(cluster.patch_claim(fate, &status)),
            Step::Call { call, .. } => {
                let target = call.target;
                if self.settings.recovers {
                    assert_eq!(cluster.claim.live().status.allocated, Some(target), "the claim must record the target");
                }
                if fate != Fate::Fails {
                    self.disk = self.disk.max(target);
                }
                // Some drivers ask for the node step only once. That is safe if the PV notes it.
                let volume = cluster.volume.live();
                let is_noted = volume.has_pre_resize_capacity && volume.capacity == self.disk;
                let node_expansion_required = self.node_expansion_required && !is_noted;
                let reply = match fate {
                    Fate::Succeeds => {
                        Ok(ControllerExpandVolumeResponse { capacity_bytes: self.disk.0, node_expansion_required })
                    }
                    Fate::Fails => Err(CallError::answer(Code::FAILED_PRECONDITION, "in use")),
                    Fate::LosesReply => Err(CallError::unanswered(Code::DEADLINE_EXCEEDED, "")),
                };
                current.called(call, reply, Instant::now());
            }
            Step::SkipCall(_) => panic!("this driver has a controller"),
            Step::MarkFailed(status) => current.marked_failed(cluster.patch_claim(fate, &status)),
            Step::PatchVolume(patch) => current.patched_volume(cluster.volume.patch(fate, |it| apply(&patch, it))),
            Step::MarkExpanded(status, expanded) => {
                current.marked_expanded(expanded, cluster.patch_claim(fate, &status));
            }
            Step::Finish(end) => *current = attempt(self.settings, current.state_after(&end)),
        }
    }

    /// It acts on a PV that is larger than the claim, whether or not the resizer has marked the claim yet.
    fn kubelet(&mut self) {
        let (size, status) = (self.cluster.volume.live().capacity, &self.cluster.claim.live().status);
        if self.node_expansion_required && (status.capacity < size || status.condition(FILESYSTEM_PENDING).is_some()) {
            self.file_system = size;
            self.cluster.claim.edit(|claim| {
                claim.status.capacity = size;
                claim.status.resize_stage.clear();
                claim.status.conditions.clear();
            });
        }
    }

    fn play(&mut self, event: &Event) {
        match *event {
            Event::RequestMore(bytes) => self.cluster.claim.edit(|claim| claim.requested.0 += bytes),
            Event::Step(fate) => self.step(fate),
            Event::WatchesCatchUp => self.cluster.catch_up(),
            Event::Crash(staleness) => {
                self.attempt = attempt(self.settings, RetryState::default());
                self.cluster.list_stale(staleness);
            }
            Event::Kubelet => self.kubelet(),
            Event::ClaimIsReplaced => {
                self.cluster.claim.edit(|claim| {
                    claim.status = Status { capacity: claim.status.capacity, ..Status::default() };
                });
                self.attempt = attempt(self.settings, RetryState::default());
            }
        }
        let usable = if self.node_expansion_required { self.file_system } else { self.disk };
        assert!(self.cluster.claim.live().status.capacity <= usable, "the claim shows a size too early");
        assert!(self.cluster.volume.live().capacity <= self.disk, "the PV shows a size too early");
    }
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        1 => (1..9_i64).prop_map(Event::RequestMore),
        16 => Fate::any().prop_map(Event::Step),
        2 => Just(Event::WatchesCatchUp),
        1 => (0..6_usize).prop_map(Event::Crash),
        2 => Just(Event::Kubelet),
        1 => Just(Event::ClaimIsReplaced),
    ]
}

proptest! {
    #![proptest_config(seeded(1024))]

    #[test]
    fn after_any_faults_the_claim_gets_its_size_and_never_shows_it_early(
        events in prop::collection::vec(event(), 0..80), recovers: bool, annotates: bool, node_expansion_required: bool,
    ) {
        let settings = Settings { recovers, annotates, handles_in_use: true, ..Settings::default() };
        let mut simulation = Simulation {
            settings: &settings,
            cluster: Cluster::new(fixtures::claim(30, json!({"capacity": {"storage": "10"}})), fixtures::volume(10)),
            attempt: attempt(&settings, RetryState::default()),
            node_expansion_required,
            disk: Bytes(10),
            file_system: Bytes(10),
        };
        let calm_round = [vec![Event::WatchesCatchUp], vec![Event::Step(Fate::Succeeds); 24], vec![Event::Kubelet]].concat();
        for event in events.iter().chain(calm_round.iter().cycle().take(4 * calm_round.len())) {
            simulation.play(event);
        }
        let (claim, volume) = (simulation.cluster.claim.live(), simulation.cluster.volume.live());
        prop_assert_eq!((claim.status.capacity, volume.capacity), (claim.requested, claim.requested));
        prop_assert_eq!((claim.status.resize_stage.as_str(), claim.status.conditions.len()), ("", 0));
    }
}
