//! The metric families, and their rendering for Prometheus.

use std::sync::OnceLock;

use metrics::{describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use self::Shape::{Counter, Gauge, Histogram};

enum Shape {
    Counter,
    Gauge,
    Histogram(&'static [f64]),
}

const UPSTREAM_CALLS: Shape = Histogram(&[0.1, 0.25, 0.5, 1., 2.5, 5., 10., 15., 25., 50., 120., 300., 600.]);
const MILLISECOND_TO_TEN_MINUTES: Shape = Histogram(&[
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 15., 30., 60., 120., 300., 600.,
]);
const POWERS_OF_TEN: Shape = Histogram(&[1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1., 10.]);
const UP_TO_TEN_SECONDS: Shape = Histogram(&[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10.]);

/// Buckets must be known before the recorder is built, so all families stand here. One shows once it has a value.
#[rustfmt::skip]
const FAMILIES: &[(&str, Shape, &str)] = &[
    ("csi_sidecar_operations_seconds", UPSTREAM_CALLS, "[ALPHA] Time that CSI calls took, labelled as upstream labels them."),
    ("csi_sidecar_duration_seconds", MILLISECOND_TO_TEN_MINUTES, "Time that CSI calls took, always with the migrated label."),
    ("csi_sidecar_build_info", Gauge, "Always 1; the labels name the program and its version."),
    ("csi_sidecar_driver_connected", Gauge, "1 while the driver is connected and ready."),
    ("csi_sidecar_registered", Gauge, "1 once the kubelet has accepted the registration."),
    ("csi_sidecar_request_duration_seconds", MILLISECOND_TO_TEN_MINUTES, "Time from a request to its completion, with queueing and retries."),
    ("csi_sidecar_oldest_waiting_seconds", Gauge, "Age of the oldest unfinished item of a queue."),
    ("csi_sidecar_api_requests_total", Counter, "Requests sent to the API server."),
    ("csi_sidecar_api_throttled_seconds", MILLISECOND_TO_TEN_MINUTES, "Time that requests waited for the client's own limits or a Retry-After."),
    ("csi_sidecar_permission_missing", Gauge, "1 while the API server refuses a verb on a resource."),
    ("csi_sidecar_journal_active", Gauge, "1 while new volumes are protected by the journal."),
    ("csi_sidecar_journal_unsettled_entries", Gauge, "Volumes that may exist and that no PV records yet."),
    ("csi_sidecar_journal_stuck_volume", Gauge, "1 for a volume whose journal entry cannot be settled."),
    ("workqueue_depth", Gauge, "Items ready and waiting for a worker."),
    ("workqueue_adds_total", Counter, "Items that became ready."),
    ("workqueue_retries_total", Counter, "Items put back after a failure."),
    ("workqueue_queue_duration_seconds", POWERS_OF_TEN, "Time that ready items waited for a worker."),
    ("workqueue_work_duration_seconds", POWERS_OF_TEN, "Time that workers spent on an item."),
    ("workqueue_unfinished_work_seconds", Gauge, "Summed age of the work now running."),
    ("workqueue_longest_running_processor_seconds", Gauge, "Age of the oldest work now running."),
    ("leader_election_master_status", Gauge, "1 on the leader, 0 on a standby."),
    ("leader_election_slowpath_total", Counter, "Renewals that had to read the Lease first."),
    ("controller_persistentvolumeclaim_provision_total", Counter, "Volumes provisioned."),
    ("controller_persistentvolumeclaim_provision_failed_total", Counter, "Provisioning attempts that failed."),
    ("controller_persistentvolumeclaim_provision_duration_seconds", UP_TO_TEN_SECONDS, "Time that successful provisioning attempts took."),
    ("controller_persistentvolume_delete_total", Counter, "Volumes deleted."),
    ("controller_persistentvolume_delete_failed_total", Counter, "Deletion attempts that failed."),
    ("controller_persistentvolume_delete_duration_seconds", UP_TO_TEN_SECONDS, "Time that successful deletions took."),
    ("csistoragecapacities_desired_goal", Gauge, "CSIStorageCapacity objects that should exist."),
    ("csistoragecapacities_desired_current", Gauge, "CSIStorageCapacity objects that should exist and do."),
    ("csistoragecapacities_obsolete", Gauge, "CSIStorageCapacity objects that exist and should not."),
];

static RECORDER: OnceLock<PrometheusHandle> = OnceLock::new();

pub(super) fn install(program: &'static str) -> anyhow::Result<()> {
    let mut builder = PrometheusBuilder::new();
    for (name, shape, _) in FAMILIES {
        if let Histogram(buckets) = shape {
            builder = builder.set_buckets_for_metric(Matcher::Full((*name).into()), buckets)?;
        }
    }
    let handle = builder.install_recorder()?;
    for (name, shape, help) in FAMILIES {
        match shape {
            Counter => describe_counter!(*name, *help),
            Gauge => describe_gauge!(*name, *help),
            Histogram(_) => describe_histogram!(*name, *help),
        }
    }
    gauge!("csi_sidecar_build_info", "program" => program, "version" => super::VERSION).set(1);
    super::resources::note_start();
    RECORDER.get_or_init(|| handle);
    Ok(())
}

/// Samples pile up until they are folded into buckets, and nobody may be scraping.
pub(super) fn fold_samples() {
    RECORDER.get().into_iter().for_each(PrometheusHandle::run_upkeep);
}

/// The text exposition of every metric.
pub fn render() -> String {
    RECORDER.get().map(PrometheusHandle::render).unwrap_or_default() + &super::resources::render()
}
