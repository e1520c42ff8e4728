//! Drives the real [`Attempt`] through crashes, stale caches and failed requests.

use std::sync::Arc;

use outrigger_common::{
    cluster::store::Synced,
    driver::{CallError, Code},
    testing::seeded,
};
use proptest::prelude::*;
use serde_json::json;
use tokio::time::Instant;

use super::{
    attempt::{Attempt, Settings, Step},
    plan::RetryState,
};
use crate::{
    records::{ClaimRecord, fixtures},
    simulation::{Cluster, Fate},
};

#[derive(Clone, Debug)]
enum Event {
    NameClass(&'static str),
    Step(Fate),
    WatchesCatchUp,
    /// The new process begins with lists that are this many versions old.
    Crash(usize),
}

struct Simulation<'a> {
    settings: &'a Settings,
    cluster: Cluster,
    attempt: Attempt<'a>,
    class_of_disk: String,
    class_of_volume: String,
    /// The target of a call that got no answer, and so may take effect at any later time.
    open_call: Option<String>,
}

fn attempt(settings: &Settings, state: RetryState) -> Attempt<'_> {
    Attempt::new(settings, &"ns/claim".into(), &"pv".into(), state)
}

impl Simulation<'_> {
    fn step(&mut self, fate: Fate) {
        let Self { cluster, attempt: current, .. } = self;
        match current.next(cluster.observe()) {
            Step::SyncClass(target) => {
                current.synced_class(target, fate.result().map(|()| Synced::assume(Some(Arc::default()))));
            }
            Step::GetVolume => current.got_volume(cluster.volume.get(fate)),
            Step::ReadSecret(reference) => current.read_secret(fate.of_secret(reference)),
            Step::GetClaim => current.got_claim(cluster.claim.get(fate)),
            Step::MarkModifying(status) => current.marked_modifying(cluster.patch_claim(fate, &status)),
            Step::Call { target, request, .. } => {
                assert_eq!(cluster.claim.live().status.target_class(), target, "the call rests on a stale claim");
                assert!(self.open_call.take().is_none_or(|open| open == target), "two targets race in the driver");
                let reply = match fate {
                    Fate::Succeeds => {
                        self.class_of_disk.clone_from(&target);
                        Ok(())
                    }
                    Fate::Fails => Err(CallError::answer(Code::INTERNAL, "")),
                    Fate::LosesReply => {
                        self.open_call = Some(target.clone());
                        Err(CallError::unanswered(Code::DEADLINE_EXCEEDED, ""))
                    }
                };
                current.called(target, request.volume_id, reply, Instant::now());
            }
            Step::PatchVolume(patch) => {
                let class = patch["spec"]["volumeAttributesClassName"].as_str().unwrap();
                current.patched_volume(cluster.volume.patch(fate, |_| self.class_of_volume = class.into()));
            }
            Step::MarkAndFinish(status, end) => current.marked_and_finished(end, cluster.patch_claim(fate, &status)),
            Step::Finish(end) => *current = attempt(self.settings, current.state_after(&end)),
        }
    }

    fn play(&mut self, event: &Event) {
        match *event {
            Event::NameClass(name) => self.cluster.claim.edit(|claim| claim.wanted_class = name.into()),
            Event::Step(fate) => self.step(fate),
            Event::WatchesCatchUp => self.cluster.catch_up(),
            Event::Crash(staleness) => {
                self.attempt = attempt(self.settings, RetryState::default());
                self.cluster.list_stale(staleness);
            }
        }
    }
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        2 => prop::sample::select(&["old", "a", "b"][..]).prop_map(Event::NameClass),
        20 => Fate::any().prop_map(Event::Step),
        3 => Just(Event::WatchesCatchUp),
        1 => (0..8_usize).prop_map(Event::Crash),
    ]
}

proptest! {
    #![proptest_config(seeded(1024))]

    #[test]
    fn after_any_faults_the_disk_the_pv_and_the_claim_have_the_last_class(events in prop::collection::vec(event(), 0..100)) {
        let settings = Settings::default();
        let claim = fixtures::claim(0, json!({"currentVolumeAttributesClassName": "old"}));
        let mut simulation = Simulation {
            settings: &settings,
            cluster: Cluster::new(ClaimRecord { wanted_class: "a".into(), ..claim }, fixtures::volume(0)),
            attempt: attempt(&settings, RetryState::default()),
            class_of_disk: "old".into(),
            class_of_volume: "old".into(),
            open_call: None,
        };
        for event in events.iter().chain([&Event::WatchesCatchUp]).chain(&vec![Event::Step(Fate::Succeeds); 40]) {
            simulation.play(event);
        }
        let Simulation { cluster, class_of_disk, class_of_volume, open_call, .. } = simulation;
        let ClaimRecord { wanted_class, status, .. } = cluster.claim.live().clone();
        prop_assert_eq!([&class_of_disk, &class_of_volume, &status.current_class], [&wanted_class; 3]);
        prop_assert_eq!((open_call, status.modification, status.conditions), (None, None, Vec::new()));
    }
}
