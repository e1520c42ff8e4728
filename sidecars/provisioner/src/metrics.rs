//! The metrics that only the provisioner has.

use outrigger_common::process::metrics::Family;

/// The Go Prometheus client's default buckets, which upstream uses here.
const UP_TO_TEN_SECONDS: &[f64] = &[0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10.];

pub const METRICS: &[Family] = &[
    Family::gauge("csi_sidecar_journal_active", "1 while new volumes are protected by the journal."),
    Family::gauge("csi_sidecar_journal_unsettled_entries", "Volumes that may exist and that no PV records yet."),
    Family::gauge("csi_sidecar_journal_stuck_volume", "1 for a volume whose journal entry cannot be cleared."),
    Family::gauge("csi_sidecar_orphan_volumes", "Orphan PVs: volumes that are kept although no claim wants them."),
    Family::gauge("csi_sidecar_audit_volumes_without_pv", "Volumes that the driver lists and no PV names."),
    Family::gauge("csi_sidecar_audit_pvs_without_volume", "PVs whose volume the driver does not list."),
    Family::counter("controller_persistentvolumeclaim_provision_total", "Volumes provisioned."),
    Family::counter("controller_persistentvolumeclaim_provision_failed_total", "Provisioning attempts that failed."),
    Family::histogram(
        "controller_persistentvolumeclaim_provision_duration_seconds",
        "Time that successful provisioning attempts took.",
        UP_TO_TEN_SECONDS,
    ),
    Family::counter("controller_persistentvolume_delete_total", "Volumes deleted."),
    Family::counter("controller_persistentvolume_delete_failed_total", "Deletion attempts that failed."),
    Family::histogram(
        "controller_persistentvolume_delete_duration_seconds",
        "Time that successful deletions took.",
        UP_TO_TEN_SECONDS,
    ),
    Family::gauge("csistoragecapacities_desired_goal", "CSIStorageCapacity objects that should exist."),
    Family::gauge("csistoragecapacities_desired_current", "CSIStorageCapacity objects that should exist and do."),
    Family::gauge("csistoragecapacities_obsolete", "CSIStorageCapacity objects that exist and should not."),
];
