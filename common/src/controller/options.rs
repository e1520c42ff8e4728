//! The flags that every controller has.

use std::time::Duration;

use anyhow::anyhow;

use crate::{
    cluster::{
        api::{Credentials, Rate},
        election,
    },
    process::{
        Fatal,
        flags::{Flags, Gate, Gates},
        http,
    },
    retry::Backoff,
};

const RELEASE_ON_EXIT: Gate = Gate::alpha("ReleaseLeaderElectionOnExit", "No effect: the Lease is always released.");

/// The flags that every controller has.
pub struct Options {
    /// How to log in to the API server.
    pub credentials: Credentials,
    /// The leader election.
    pub election: election::Options,
    /// The pause after a failed reconcile.
    pub backoff: Backoff,
    /// The feature gates.
    pub gates: Gates,
    pub(super) metrics_path: String,
    qps: Option<f64>,
    burst: i32,
    http_endpoint: Option<String>,
    metrics_address: Option<String>,
}

impl Options {
    /// Declares the flags, with the controller's own feature `gates`, and reads them.
    pub fn read(flags: &mut Flags, gates: &[Gate]) -> Self {
        let backoff = Backoff {
            start: flags.get(
                "retry-interval-start",
                Duration::from_secs(1),
                "Pause after a failure. It doubles with each.",
            ),
            max: flags.get("retry-interval-max", Duration::from_mins(5), "Longest pause after a failure."),
        };

        flags.group("Kubernetes");
        let credentials = Credentials {
            kubeconfig: flags
                .text("kubeconfig", "Path of a kubeconfig. Without one, the pod's service account is used."),
            master: flags.text("master", "URL of the API server, overriding the kubeconfig's."),
            ..Credentials::default()
        };
        let help =
            "API requests a second. Negative: no fixed rate, a bounded number in flight, and slower after a 429.";
        let qps = Some(flags.get("kube-api-qps", -1., help)).filter(|qps| *qps >= 0.);
        let burst = flags.get("kube-api-burst", 10, "API requests that may leave at once, when a rate is set.");
        let gates = Gates::read(flags, &[gates, &[RELEASE_ON_EXIT]].concat());
        let election = election::Options::read(flags);

        flags.group("HTTP");
        let http_endpoint = flags.text("http-endpoint", "Address for metrics and health checks, such as :8080.");
        let metrics_address = flags.text("metrics-address", "Deprecated form of --http-endpoint.");
        let metrics_path = flags.get("metrics-path", "/metrics".to_owned(), "Path of the metrics.");
        Self { credentials, election, backoff, gates, metrics_path, qps, burst, http_endpoint, metrics_address }
    }

    pub(super) fn rate(&self) -> anyhow::Result<Option<Rate>> {
        self.qps.map_or(Ok(None), |qps| Rate::from_flags(qps, self.burst))
    }

    pub(super) fn http_address(&self) -> Option<&str> {
        self.http_endpoint.as_deref().or(self.metrics_address.as_deref())
    }

    /// Fails for the values with which no controller starts. `exit_code` is for a bad rate or address.
    pub fn check(&self, exit_code: u8) -> Result<(), Fatal> {
        if self.http_endpoint.is_some() && self.metrics_address.is_some() {
            return Err(anyhow!("give only one of --http-endpoint and --metrics-address").into());
        }
        if self.election.enabled {
            self.election.timing.check().map_err(|error| Fatal::with_code(2, error))?;
        }
        let fatal = |error| Fatal::with_code(exit_code, error);
        self.rate().map_err(fatal)?;
        http::check_address(self.http_address()).map_err(fatal)
    }
}
