use std::{collections::HashSet, time::Duration};

use proptest::prelude::*;
use tokio::{task::JoinSet, time::Instant};

use super::{Direction::*, Trigger::*, schedule::Schedule, *};
use crate::{cluster::Key, retry::Backoff};

const SECOND: Duration = Duration::from_secs(1);
const BACKOFF: Backoff = Backoff { start: SECOND, max: Duration::from_mins(5) };

struct Bench {
    schedule: Schedule,
    now: Instant,
}

impl Bench {
    fn new(workers: usize) -> Self {
        Self { schedule: Schedule::new(workers, BACKOFF), now: Instant::now() }
    }

    fn trigger(&mut self, key: &str, trigger: Trigger) {
        self.schedule.trigger(&key.into(), trigger, None, self.now);
    }

    fn add_in_lane(&mut self, key: &str, direction: Direction, node: &str) {
        self.schedule.trigger(&key.into(), ResetBackoff, Some(Lane { direction, node: node.into() }), self.now);
    }

    fn start_all(&mut self) -> Vec<String> {
        std::iter::from_fn(|| self.schedule.start_next(self.now)).map(|(key, _)| key.to_string()).collect()
    }

    fn finish(&mut self, key: &str, outcome: Outcome) {
        self.schedule.finish(&key.into(), outcome, self.now).unwrap();
    }

    fn pause(&self) -> Option<Duration> {
        self.schedule.next_due().map(|due| due - self.now)
    }
}

#[test]
fn the_pause_doubles_to_its_cap_and_success_resets_it() {
    assert_eq!([1, 2, 9, 10, u32::MAX].map(|n| BACKOFF.after(n).as_secs()), [1, 2, 256, 300, 300]);
    let mut bench = Bench::new(1);
    for (outcome, pause) in
        [(Outcome::Retry, Some(1)), (Outcome::Retry, Some(2)), (Outcome::Idle, None), (Outcome::Retry, Some(1))]
    {
        bench.trigger("a", ResetBackoff);
        bench.start_all();
        bench.finish("a", outcome);
        assert_eq!(bench.pause(), pause.map(Duration::from_secs));
    }
}

#[test]
fn only_a_reset_ends_a_back_off_but_any_change_ends_a_wait() {
    for (outcome, trigger, runs_again) in
        [(Outcome::Retry, Enqueue, false), (Outcome::Retry, ResetBackoff, true), (Outcome::Wait(SECOND), Enqueue, true)]
    {
        for while_running in [true, false] {
            let mut bench = Bench::new(2);
            bench.trigger("a", Enqueue);
            bench.start_all();
            if while_running {
                bench.trigger("a", trigger);
                assert!(bench.start_all().is_empty(), "one key never has two workers");
            }
            bench.finish("a", outcome);
            if !while_running {
                bench.trigger("a", trigger);
            }
            assert_eq!(bench.start_all().len(), usize::from(runs_again), "{outcome:?} {trigger:?} {while_running}");
        }
    }
}

#[test]
fn rate_limited_retries_share_one_rate_after_a_burst() {
    let mut bench = Bench::new(1000);
    (0..1000).for_each(|n| bench.trigger(&n.to_string(), Enqueue));
    bench.start_all().iter().for_each(|key| bench.finish(key, Outcome::RetryRateLimited));
    let started_each_second = [(); 3].map(|()| {
        bench.now += SECOND;
        bench.start_all().len()
    });
    assert!(matches!(started_each_second, [109..=110, 10, 10]), "{started_each_second:?}");
}

#[test]
fn first_tries_go_before_retries() {
    let mut bench = Bench::new(1);
    bench.trigger("old", ResetBackoff);
    bench.start_all();
    bench.finish("old", Outcome::Retry);
    bench.trigger("busy", ResetBackoff);
    bench.start_all();
    bench.now += SECOND;
    assert!(bench.start_all().is_empty());
    bench.trigger("new", ResetBackoff);
    bench.finish("busy", Outcome::Idle);
    assert_eq!(bench.start_all(), ["new"]);
}

#[test]
fn a_stuck_node_leaves_a_worker_for_either_direction_elsewhere() {
    for (stuck, healthy) in [(Attach, Attach), (Attach, Detach), (Detach, Attach), (Detach, Detach)] {
        let mut bench = Bench::new(10);
        (0..40).for_each(|n| bench.add_in_lane(&n.to_string(), stuck, "sick"));
        assert_eq!(bench.start_all().len(), 8);
        bench.add_in_lane("new", healthy, "well");
        assert_eq!(bench.start_all(), ["new"]);
    }
}

#[test]
fn one_direction_never_holds_the_whole_pool() {
    for (workers, held) in [(1, 1), (2, 1), (10, 9)] {
        let mut bench = Bench::new(workers);
        (0..40).for_each(|n| bench.add_in_lane(&n.to_string(), Detach, &format!("node-{n}")));
        assert_eq!(bench.start_all().len(), held);
        bench.add_in_lane("new", Attach, "another");
        assert_eq!(bench.start_all().len(), workers - held);
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_fails_one_reconcile_and_no_more() {
    let queue = Queue::new("q", "test", 1, BACKOFF);
    let (sender, mut reconciles) = tokio::sync::mpsc::unbounded_channel();
    let start = Instant::now();
    ["bad", "good"].into_iter().for_each(|key| queue.enqueue_now(&key.into()));
    let work = move |key: Key| {
        sender.send(format!("{key}@{}", start.elapsed().as_secs())).unwrap();
        async move {
            assert_ne!(key.as_str(), "bad");
            Outcome::Idle
        }
    };
    tokio::spawn(async move { queue.dispatch(&mut JoinSet::new(), &work).await });
    for expected in ["bad@0", "good@0", "bad@1", "bad@3"] {
        assert_eq!(reconciles.recv().await.unwrap(), expected);
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded(256))]

    #[test]
    fn no_trigger_is_lost_and_no_limit_is_passed(
        workers in 1..6_usize,
        steps in prop::collection::vec((0..8_u8, 0..4_u8, any::<bool>()), 0..80),
    ) {
        let mut bench = Bench::new(workers);
        let (mut running, mut owed) = (Vec::<String>::new(), HashSet::new());
        let settle = (0..40).map(|_| (0, 3, false));
        for (number, action, flag) in steps.into_iter().chain(settle) {
            if action < 2 {
                bench.add_in_lane(&number.to_string(), if flag { Attach } else { Detach }, &action.to_string());
                owed.insert(number.to_string());
            } else if !running.is_empty() {
                let key = running.remove(usize::from(number) % running.len());
                bench.finish(&key, if flag { Outcome::Retry } else { Outcome::Idle });
                owed.extend(flag.then_some(key));
            }
            bench.now += if action == 3 { BACKOFF.max } else { Duration::ZERO };
            for key in bench.start_all() {
                prop_assert!(!running.contains(&key));
                owed.remove(&key);
                running.push(key);
            }
            prop_assert!(running.len() <= workers);
        }
        prop_assert!(owed.is_empty() && bench.schedule.is_empty());
    }
}
