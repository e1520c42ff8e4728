//! Tells the kubelet where a CSI driver's socket is, and keeps it told.

mod authority;
mod metrics;
mod registrar;
mod service;
mod socket;

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, ensure};
use outrigger_common::{
    driver,
    process::{
        self, Program,
        flags::{Flags, StrayWord},
    },
};

const PROGRAM: Program = Program {
    name: "csi-node-driver-registrar",
    about: "Registers a CSI driver with the kubelet of its node.",
    stray_word: StrayWord::EndsFlags,
    log_target: module_path!(),
    metrics: &[driver::METRICS, metrics::METRICS],
};

const PROBE_MODE: &str = "kubelet-registration-probe";

pub struct Options {
    driver: driver::Options,
    endpoint: Option<String>,
    folder: String,
    mode: String,
    http_endpoint: Option<String>,
    health_port: i32,
}

impl Options {
    fn read(flags: &mut Flags) -> Self {
        let driver = driver::Options::read(flags, "timeout", Duration::from_secs(1));
        flags.without_effect("connection-timeout", Duration::ZERO, "the driver's socket is awaited for 30s");
        flags.group("Registration");
        let endpoint = flags.text("kubelet-registration-path", "The driver's socket as the kubelet sees it. Required.");
        let folder =
            flags.get("plugin-registration-path", "/registration".to_owned(), "The kubelet's plugin registry folder.");
        let mode = flags.get("mode", String::new(), &format!("Deprecated. With {PROBE_MODE}, exit 0 at once."));
        flags.group("HTTP");
        let http_endpoint = flags.text("http-endpoint", "Address for metrics and health checks, such as :8080.");
        let health_port = flags.get("health-port", 0, "Deprecated form of --http-endpoint=:PORT.");
        flags.without_effect("enable-pprof", false, "this is not a Go program");
        Self { driver, endpoint, folder, mode, http_endpoint, health_port }
    }

    fn http_address(&self) -> anyhow::Result<Option<String>> {
        let by_port = (self.health_port > 0).then(|| format!(":{}", self.health_port));
        ensure!(
            by_port.is_none() || self.http_endpoint.is_none(),
            "give only one of --http-endpoint and --health-port"
        );
        Ok(by_port.or_else(|| self.http_endpoint.clone()))
    }
}

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, async |options, shutdown| {
        let endpoint = options.endpoint.as_deref().context("--kubelet-registration-path is required")?;
        if options.mode != PROBE_MODE {
            registrar::run(&options, endpoint, shutdown).await?;
        }
        Ok(())
    })
}
