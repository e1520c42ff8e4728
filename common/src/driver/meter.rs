//! Records each CSI call in both histograms.

use std::{sync::Arc, time::Duration};

use metrics::{Label, histogram};
use parking_lot::Mutex;

use super::Code;
use crate::process::metrics::{Family, MILLISECOND_TO_TEN_MINUTES};

/// The buckets of upstream's histogram of CSI calls.
const UPSTREAM_CALLS: &[f64] = &[0.1, 0.25, 0.5, 1., 2.5, 5., 10., 15., 25., 50., 120., 300., 600.];

/// The metrics of every program that calls a CSI driver.
pub const METRICS: &[Family] = &[
    Family::histogram(
        "csi_sidecar_operations_seconds",
        "[ALPHA] Time that CSI calls took, labelled as upstream labels them.",
        UPSTREAM_CALLS,
    ),
    Family::histogram(
        "csi_sidecar_duration_seconds",
        "Time that CSI calls took, always with the migrated label.",
        MILLISECOND_TO_TEN_MINUTES,
    ),
    Family::gauge("csi_sidecar_driver_info", "Always 1, with the driver's name once that is known."),
    Family::gauge("csi_sidecar_driver_connected", "1 while the driver is connected and ready."),
];

const UNKNOWN_DRIVER: &str = "unknown-driver";
/// A driver can stay unready for ever, and the probes must not pile up.
const MAX_HELD: usize = 600;

/// Whether a call is made for an object that was translated from an in-tree plugin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Origin {
    /// The object names the CSI driver itself.
    #[default]
    Native,
    /// The object names an in-tree plugin.
    Migrated,
    /// The object names an in-tree plugin, but upstream's histogram does not say so: it is an inline volume, or a new
    /// volume that is deleted again because the driver's reply was rejected.
    MigratedIndirectly,
}

struct Observation {
    method: &'static str,
    code: Code,
    origin: Origin,
    elapsed: Duration,
}

enum State {
    /// For calls that are not to a driver.
    Off,
    /// The labels depend on the driver's name, which is not known yet.
    Holding(Vec<Observation>),
    Named {
        driver: Arc<str>,
        migrates: bool,
    },
}

/// Records CSI calls, and holds them back until the driver's name is known.
#[derive(Clone)]
pub struct Meter(Arc<Mutex<State>>);

impl Default for Meter {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(State::Holding(Vec::new()))))
    }
}

impl Meter {
    pub(super) fn off() -> Self {
        Self(Arc::new(Mutex::new(State::Off)))
    }

    /// Labels the calls from here on with `driver`, and records the earlier ones. Only the first name counts.
    ///
    /// For a driver that `migrates`, upstream puts `migrated` on every series and never shows `unknown-driver`.
    pub fn name(&self, driver: &str, migrates: bool) {
        let mut state = self.0.lock();
        if let State::Holding(earlier) = &*state {
            let label = if migrates { driver } else { UNKNOWN_DRIVER }.into();
            for call in earlier {
                call.record(&label, migrates);
            }
            metrics::gauge!("csi_sidecar_driver_info", "driver_name" => driver.to_owned()).set(1);
            *state = State::Named { driver: driver.into(), migrates };
        }
    }

    pub(super) fn observe(&self, method: &'static str, code: Code, origin: Origin, elapsed: Duration) {
        let call = Observation { method, code, origin, elapsed };
        match &mut *self.0.lock() {
            State::Off => {}
            State::Holding(earlier) if earlier.len() < MAX_HELD => earlier.push(call),
            State::Holding(_) => call.record(&UNKNOWN_DRIVER.into(), false),
            State::Named { driver, migrates } => call.record(driver, *migrates),
        }
    }
}

impl Observation {
    fn record(&self, driver: &Arc<str>, migrates: bool) {
        let labels = |migrated: Option<bool>| {
            let mut labels = vec![
                Label::new("driver_name", driver.clone()),
                Label::new("grpc_status_code", self.code.to_string()),
                Label::new("method_name", self.method),
            ];
            labels.extend(migrated.map(|migrated| Label::new("migrated", migrated.to_string())));
            labels
        };
        let as_upstream = labels(migrates.then_some(self.origin == Origin::Migrated));
        histogram!("csi_sidecar_operations_seconds", as_upstream).record(self.elapsed);
        histogram!("csi_sidecar_duration_seconds", labels(Some(self.origin != Origin::Native))).record(self.elapsed);
    }
}
