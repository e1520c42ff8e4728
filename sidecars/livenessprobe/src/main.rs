//! Turns a CSI driver's `Probe` into an HTTP health check.

use std::{process::ExitCode, time::Duration};

use anyhow::{Context, ensure};
use http::StatusCode;
use outrigger_common::{
    driver::{self, Dialer},
    process::{
        self, Program,
        flags::{Flags, StrayWord},
        http::{Health, Routes},
    },
    text,
};

const PROGRAM: Program = Program {
    name: "livenessprobe",
    about: "Serves /healthz, which answers as a CSI driver's Probe does.",
    stray_word: StrayWord::EndsFlags,
    log_target: module_path!(),
    metrics: &[driver::METRICS],
};

const DEFAULT_PORT: &str = "9808";

struct Options {
    driver: driver::Options,
    http_endpoint: Option<String>,
    health_port: String,
    metrics_address: Option<String>,
    metrics_path: String,
}

impl Options {
    fn read(flags: &mut Flags) -> Self {
        let driver = driver::Options::read(flags, "probe-timeout", Duration::from_secs(3));
        flags.group("HTTP");
        Self {
            driver,
            http_endpoint: flags.text("http-endpoint", "Address for the health check and the metrics, such as :8080."),
            health_port: flags.get(
                "health-port",
                DEFAULT_PORT.to_owned(),
                "Deprecated. Port of the health check alone.",
            ),
            metrics_address: flags.text("metrics-address", "Deprecated. Address of the metrics alone."),
            metrics_path: flags.get("metrics-path", "/metrics".to_owned(), "Path of the metrics."),
        }
    }
}

async fn start(options: &Options) -> anyhow::Result<()> {
    let Options { http_endpoint, health_port, metrics_address, metrics_path, .. } = options;
    let is_split = metrics_address.is_some() || health_port != DEFAULT_PORT;
    ensure!(http_endpoint.is_none() || !is_split, "--http-endpoint excludes --health-port and --metrics-address");

    let dialer = Dialer::new(&options.driver)?;
    // A driver may open its socket long before it serves, and that is no reason to exit.
    let name = dialer.wait().await.with_timeout(Duration::from_hours(24)).driver_name().await?;
    dialer.meter.name(&name, false);
    tracing::info!(driver = name, "Connected to the CSI driver");

    let routes = Routes::default().check("/healthz", move || health(dialer.clone()));
    match http_endpoint {
        Some(address) => routes.metrics(metrics_path).serve(address)?,
        None => routes.serve(&format!(":{health_port}"))?,
    };
    if let Some(address) = metrics_address {
        Routes::default().metrics(metrics_path).serve(address)?;
    }
    Ok(())
}

/// Each check connects anew, so it also shows that the driver still accepts connections.
async fn health(dialer: Dialer) -> Health {
    let probe = async {
        let started = tokio::time::Instant::now();
        let connection = dialer
            .connect_before(started + dialer.timeout)
            .await
            .with_context(|| format!("cannot connect to the CSI driver at {}", dialer.address))?;
        let connection = connection.with_timeout(dialer.timeout.saturating_sub(started.elapsed()));
        ensure!(connection.is_ready().await.context("Probe failed")?, "driver responded but is not ready");
        Ok(())
    };
    probe.await.map_err(|error| {
        let reason = text::with_causes(&*error);
        tracing::warn!(err = reason, "The health check failed");
        (StatusCode::INTERNAL_SERVER_ERROR, reason)
    })
}

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, async |options, shutdown| {
        shutdown.run_until_cancelled(start(&options)).await.transpose()?;
        shutdown.cancelled().await;
        Ok(())
    })
}
