//! Terms, on a paused clock and with no driver.

use std::{future::pending, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{
    join,
    time::{Instant, sleep},
};

use super::{ReadinessGate, Term, leadership::Leadership};
use crate::{
    cluster::{
        Key,
        api::mock,
        events::Recorder,
        queue::{Outcome, Queue},
    },
    process::Shutdown,
    retry::Backoff,
};

const SECOND: Duration = Duration::from_secs(1);

type Log = Mutex<Vec<String>>;

/// Takes two seconds and then fails, so that only the gate or a new term brings another reconcile.
async fn reconcile(log: Arc<Log>, key: Key) -> Outcome {
    sleep(2 * SECOND).await;
    log.lock().push(key.to_string());
    Outcome::Retry
}

/// Runs a controller whose every term reconciles one key, named after the profile, until `script` ends.
async fn reconciled<P: Clone + PartialEq + std::fmt::Debug>(
    gate: ReadinessGate<P>,
    script: impl Future<Output = ()>,
) -> Vec<String> {
    let ((api, _server), log, shutdown) = (mock::pair(), Arc::new(Log::default()), Shutdown::new());
    let start = async |term: &Term, profile: &P| {
        let queue = Queue::new("q", "test", 1, Backoff { start: 3600 * SECOND, max: 3600 * SECOND });
        queue.enqueue(&format!("{profile:?}").as_str().into());
        term.work(&queue, &log, reconcile);
        Ok(())
    };
    let events = Recorder::start(&api, "test");
    let leadership = Leadership { api, events, gate, validity: None, shutdown: shutdown.clone(), start };
    let end = async {
        script.await;
        shutdown.cancel();
    };
    join!(Box::pin(leadership.run(None, SECOND)), end).0.unwrap();
    log.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn a_controller_without_a_driver_works_and_finishes_its_reconcile_at_a_shutdown() {
    assert_eq!(reconciled(ReadinessGate::always_open(), sleep(SECOND)).await, ["()"]);
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_opens_again_ends_back_offs_and_another_profile_begins_a_new_term() {
    let (set_gate, gate) = ReadinessGate::closed();
    let script = async {
        for profile in [None, Some(1), None, Some(1), Some(2)] {
            set_gate.send_replace(profile);
            sleep(10 * SECOND).await;
        }
    };
    assert_eq!(reconciled(gate, script).await, ["1", "1", "2"]);
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_background_task_ends_the_controller() {
    let (api, _server) = mock::pair();
    let start = async |term: &Term, (): &()| {
        term.every(SECOND, || panic!("a bug"));
        Ok(())
    };
    let (events, gate) = (Recorder::start(&api, "test"), ReadinessGate::always_open());
    let leadership = Leadership { api, events, gate, validity: None, shutdown: Shutdown::new(), start };
    let outcome = tokio::time::timeout(3600 * SECOND, Box::pin(leadership.run(None, SECOND))).await;
    assert!(outcome.unwrap().unwrap_err().to_string().contains("a bug stopped"));
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_leaves_time_for_the_lease_within_the_grace_period_although_everything_hangs() {
    let (api, _server) = mock::pair();
    let start = async |term: &Term, (): &()| {
        let queue = Queue::new("q", "test", 1, Backoff { start: SECOND, max: SECOND });
        queue.enqueue(&"a".into());
        term.work(&queue, &Arc::new(()), |_, _| pending());
        term.on_shutdown(pending());
        Ok(())
    };
    let events = Recorder::start(&api, "test");
    let leadership = Leadership {
        api,
        events,
        gate: ReadinessGate::always_open(),
        validity: None,
        shutdown: Shutdown::new(),
        start,
    };
    let signal = async {
        sleep(SECOND).await;
        leadership.shutdown.cancel();
        Instant::now()
    };
    let (deadline, signalled) = join!(Box::pin(leadership.run(None, SECOND)), signal);
    assert_eq!((signalled.elapsed().as_secs(), (deadline.unwrap() - signalled).as_secs()), (27, 29));
}
