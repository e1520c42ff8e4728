//! Declares metrics, and renders them for Prometheus.

use std::sync::OnceLock;

use metrics::{describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use super::resources;

/// Histogram buckets, in seconds, for work that may be instant or may wait for a cloud.
pub const MILLISECOND_TO_TEN_MINUTES: &[f64] =
    &[0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1., 2.5, 5., 10., 15., 30., 60., 120., 300., 600.];

const BUILD_INFO: Family =
    Family::gauge("csi_sidecar_build_info", "Always 1; the labels name the program and its version.");

static RECORDER: OnceLock<PrometheusHandle> = OnceLock::new();

/// A metric's name, type and help text. The metric shows once it has a value.
///
/// A program declares its families up front, because the recorder must know all buckets when it is built.
pub struct Family {
    name: &'static str,
    help: &'static str,
    kind: Kind,
}

enum Kind {
    Counter,
    Gauge,
    Histogram(&'static [f64]),
}

impl Family {
    /// Declares a counter.
    pub const fn counter(name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind: Kind::Counter }
    }

    /// Declares a gauge.
    pub const fn gauge(name: &'static str, help: &'static str) -> Self {
        Self { name, help, kind: Kind::Gauge }
    }

    /// Declares a histogram whose buckets have these upper bounds.
    pub const fn histogram(name: &'static str, help: &'static str, buckets: &'static [f64]) -> Self {
        Self { name, help, kind: Kind::Histogram(buckets) }
    }
}

pub(super) fn install(program: &'static str, version: &'static str, declared: &[&[Family]]) -> anyhow::Result<()> {
    let families = || declared.iter().copied().flatten().chain([&BUILD_INFO]);
    let mut builder = PrometheusBuilder::new();
    for family in families() {
        if let Kind::Histogram(buckets) = family.kind {
            builder = builder.set_buckets_for_metric(Matcher::Full(family.name.into()), buckets)?;
        }
    }
    let handle = builder.install_recorder()?;
    for family in families() {
        match family.kind {
            Kind::Counter => describe_counter!(family.name, family.help),
            Kind::Gauge => describe_gauge!(family.name, family.help),
            Kind::Histogram(_) => describe_histogram!(family.name, family.help),
        }
    }
    gauge!(BUILD_INFO.name, "program" => program, "version" => version).set(1);
    resources::note_start();
    RECORDER.get_or_init(|| handle);
    Ok(())
}

/// Folds histogram samples into their buckets. Without this they pile up when nobody scrapes.
pub(super) fn fold_samples() {
    if let Some(recorder) = RECORDER.get() {
        recorder.run_upkeep();
    }
}

/// Returns every metric in Prometheus's text format.
pub fn render() -> String {
    RECORDER.get().map(PrometheusHandle::render).unwrap_or_default() + &resources::render()
}
