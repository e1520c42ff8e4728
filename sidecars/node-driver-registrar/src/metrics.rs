//! The metrics that only the registrar has.

use outrigger_common::process::metrics::Family;

pub const METRICS: &[Family] = &[
    Family::gauge("csi_sidecar_registered", "1 once the kubelet has accepted the registration."),
    Family::gauge(
        "csi_sidecar_topology_conflict",
        "1 for a topology key whose new value the kubelet would refuse. \
         Restore the driver's value, or remove the Node's label and restart the registrar.",
    ),
];
