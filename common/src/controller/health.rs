//! A controller's HTTP endpoints.

use std::{future::ready, time::Duration};

use http::StatusCode;
use tokio::{sync::watch, time::Instant};

use super::gate::ReadinessGate;
use crate::{cluster::election::LeaseValidity, process::http::Routes};

/// A leader that has neither renewed its Lease nor stepped down for this long is stuck.
const STUCK_AFTER: Duration = Duration::from_secs(20);

/// `validity` is given if there is an election.
pub fn routes<P>(
    metrics_path: &str,
    gate: ReadinessGate<P>,
    is_permitted: watch::Receiver<bool>,
    validity: Option<LeaseValidity>,
) -> Routes
where
    P: Clone + Send + Sync + 'static,
{
    let is_ready = move || {
        let not_ready = |reason: &str| Err((StatusCode::SERVICE_UNAVAILABLE, reason.to_owned()));
        ready(match (gate.is_open(), *is_permitted.borrow()) {
            (false, _) => not_ready("the CSI driver is not connected"),
            (true, false) => not_ready("the API server has not confirmed the permissions that are needed; see the log"),
            (true, true) => Ok(()),
        })
    };
    let routes = Routes::default().metrics(metrics_path).check("/healthz", || ready(Ok(()))).check("/readyz", is_ready);
    let Some(validity) = validity else { return routes };
    routes.check("/healthz/leader-election", move || {
        let is_stuck = validity.until().is_some_and(|until| Instant::now() > until + STUCK_AFTER);
        let reason = "internal server error: the leader has not renewed its Lease".to_owned();
        ready(if is_stuck { Err((StatusCode::INTERNAL_SERVER_ERROR, reason)) } else { Ok(()) })
    })
}
