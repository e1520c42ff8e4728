//! The metrics that only the registrar has.

use outrigger_common::process::metrics::Family;

pub const METRICS: &[Family] =
    &[Family::gauge("csi_sidecar_registered", "1 once the kubelet has accepted the registration.")];
