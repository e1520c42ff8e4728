//! The metrics of the API client, the work queues and the leader election.

use crate::process::metrics::{Family, MILLISECOND_TO_TEN_MINUTES};

/// The buckets of client-go's work queue histograms.
const POWERS_OF_TEN: &[f64] = &[1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1., 10.];
/// The buckets of client-go's request histograms.
const REQUEST_SECONDS: &[f64] = &[0.005, 0.025, 0.1, 0.25, 0.5, 1., 2., 4., 8., 15., 30., 60.];
const BODY_BYTES: &[f64] =
    &[64., 256., 512., 1024., 4096., 16_384., 65_536., 262_144., 1_048_576., 4_194_304., 16_777_216.];

/// The metrics of every program that runs a controller.
pub const METRICS: &[Family] = &[
    Family::histogram(
        "csi_sidecar_request_duration_seconds",
        "Time from a request to its completion, with queueing and retries.",
        MILLISECOND_TO_TEN_MINUTES,
    ),
    Family::gauge("csi_sidecar_oldest_waiting_seconds", "Age of the oldest unfinished item of a queue."),
    Family::gauge("csi_sidecar_failing_items", "Items of a queue whose last attempt failed or was blocked."),
    Family::counter("csi_sidecar_api_requests_total", "Requests sent to the API server."),
    Family::histogram(
        "csi_sidecar_api_throttled_seconds",
        "Time that requests waited for the client's own limits or a Retry-After.",
        MILLISECOND_TO_TEN_MINUTES,
    ),
    Family::gauge("csi_sidecar_permission_missing", "1 while the API server refuses a verb on a resource."),
    Family::counter("rest_client_requests_total", "Requests sent to the API server, retries included."),
    Family::counter("rest_client_request_retries_total", "Requests that repeated an earlier one."),
    Family::histogram(
        "rest_client_request_duration_seconds",
        "Time that a request took, with its waits and retries.",
        REQUEST_SECONDS,
    ),
    Family::histogram(
        "rest_client_rate_limiter_duration_seconds",
        "Time that a request waited for the client's rate limit.",
        REQUEST_SECONDS,
    ),
    Family::histogram("rest_client_request_size_bytes", "Size of a request's body.", BODY_BYTES),
    Family::histogram("rest_client_response_size_bytes", "Size of a reply's body.", BODY_BYTES),
    Family::gauge("workqueue_depth", "Items ready and waiting for a worker."),
    Family::counter("workqueue_adds_total", "Items that became ready."),
    Family::counter("workqueue_retries_total", "Items put back after a failure."),
    Family::histogram("workqueue_queue_duration_seconds", "Time that ready items waited for a worker.", POWERS_OF_TEN),
    Family::histogram("workqueue_work_duration_seconds", "Time that workers spent on an item.", POWERS_OF_TEN),
    Family::gauge("workqueue_unfinished_work_seconds", "Summed age of the work now running."),
    Family::gauge("workqueue_longest_running_processor_seconds", "Age of the oldest work now running."),
    Family::gauge("leader_election_master_status", "1 on the leader, 0 on a standby."),
    Family::counter("leader_election_slowpath_total", "Renewals that had to read the Lease first."),
];
