//! The elector against a mock server, on a paused clock.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::{select, time::Instant};

use super::{Elector, LeaseValidity, Options, Timing};
use crate::cluster::api::mock::{self, Exchange, Server};

const SECOND: Duration = Duration::from_secs(1);

fn elector() -> (Elector, LeaseValidity, Server) {
    let (api, server) = mock::pair();
    let options = Options::for_test(Timing { lease: 15 * SECOND, renew_deadline: 10 * SECOND, retry: 5 * SECOND });
    let validity = LeaseValidity::default();
    (Elector::new(&api, None, &options, "lease", "me", validity.clone()), validity, server)
}

fn held_by(holder: &str) -> Value {
    let metadata = json!({"name": "lease", "resourceVersion": "1", "annotations": {"theirs": "kept"}});
    json!({"metadata": metadata, "spec": {"holderIdentity": holder, "leaseDurationSeconds": 15}})
}

/// Plays an API server that holds `lease` and allows no watch, until `run` ends. `refuse` may answer a write instead.
async fn serve(server: &mut Server, lease: &mut Value, refuse: Option<fn(Exchange)>, run: impl Future<Output = ()>) {
    let answer = async {
        loop {
            let request = server.expect("leases").await;
            match (request.line.split_once(' ').unwrap(), refuse) {
                (("GET", path), _) if path.ends_with("/lease") => request.reply(lease),
                (("PUT", _), Some(refuse)) => refuse(request),
                (("PUT", _), None) => {
                    *lease = request.body.clone();
                    request.reply(lease);
                }
                _ => request.fail(403, "denied"),
            }
        }
    };
    select! {
        () = run => {}
        () = answer => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_standby_takes_over_after_the_lease_duration_and_releases_at_its_end() {
    let ((mut elector, validity, mut server), mut lease, start) = (elector(), held_by("other"), Instant::now());
    serve(&mut server, &mut lease, None, Box::pin(elector.campaign())).await;
    assert_eq!((start.elapsed().as_secs(), validity.is_valid()), (15, true));
    assert_eq!((&lease["spec"]["holderIdentity"], &lease["spec"]["leaseTransitions"]), (&json!("me"), &json!(1)));

    let hold = async { assert!(tokio::time::timeout(600 * SECOND, elector.hold()).await.is_err()) };
    serve(&mut server, &mut lease, None, hold).await;
    Box::pin(serve(&mut server, &mut lease, None, elector.release(Instant::now() + SECOND))).await;
    assert_eq!((&lease["spec"]["holderIdentity"], validity.is_valid()), (&json!(""), false));
    assert_eq!(lease["metadata"]["annotations"]["theirs"], "kept");
}

#[tokio::test(start_paused = true)]
async fn a_leader_whose_renewals_fail_or_hang_stops_before_the_lease_ends() {
    let faults: [fn(Exchange); 3] = [|request| request.fail(500, "down"), drop, std::mem::forget];
    for fault in faults {
        let ((mut elector, validity, mut server), mut lease, start) = (elector(), held_by(""), Instant::now());
        serve(&mut server, &mut lease, None, Box::pin(elector.campaign())).await;
        serve(&mut server, &mut lease, Some(fault), elector.hold()).await;
        assert_eq!((start.elapsed().as_secs(), validity.is_valid()), (12, false));
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_finds_another_holder_stops_and_leaves_the_lease_alone() {
    let ((mut elector, _, mut server), start) = (elector(), Instant::now());
    serve(&mut server, &mut held_by(""), None, Box::pin(elector.campaign())).await;
    let mut taken = held_by("other");
    serve(&mut server, &mut taken, Some(|request| request.fail(409, "conflict")), elector.hold()).await;
    assert_eq!(start.elapsed().as_secs(), 5);
    Box::pin(serve(&mut server, &mut taken, None, elector.release(Instant::now() + SECOND))).await;
    assert_eq!(taken, held_by("other"));
}
