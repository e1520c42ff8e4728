//! A controller's HTTP endpoints.

use std::{future::ready, time::Duration};

use http::StatusCode;
use tokio::time::Instant;

use super::gate::ReadinessGate;
use crate::{cluster::election::LeaseValidity, process::http::Routes};

/// A leader that has neither renewed its Lease nor stepped down for this long is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(20);

/// `validity` is given if there is an election.
pub fn routes<P>(metrics_path: &str, gate: ReadinessGate<P>, validity: Option<LeaseValidity>) -> Routes
where
    P: Clone + Send + Sync + 'static,
{
    let is_ready = move || {
        let not_ready = (StatusCode::SERVICE_UNAVAILABLE, "the CSI driver is not connected".to_owned());
        ready(if gate.is_open() { Ok(()) } else { Err(not_ready) })
    };
    let routes = Routes::default().metrics(metrics_path).check("/healthz", || ready(Ok(()))).check("/readyz", is_ready);
    let Some(validity) = validity else { return routes };
    routes.check("/healthz/leader-election", move || {
        let is_stuck = validity.until().is_some_and(|until| Instant::now() > until + STUCK_AFTER);
        let reason = "internal server error: the leader has not renewed its Lease".to_owned();
        ready(if is_stuck { Err((StatusCode::INTERNAL_SERVER_ERROR, reason)) } else { Ok(()) })
    })
}
