//! Turns a CSI driver's `Probe` into an HTTP health check.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use http::StatusCode;
use outrigger_common::{
    driver::{self, Dialer, Timeout},
    environment::Environment,
    process::{
        Fatal, Program, Shutdown,
        flags::{Flags, StrayWord},
        http::{Health, Routes, check_address},
    },
    retry::LastError,
    text,
};
use tokio::{
    sync::{Mutex, watch},
    time::{Instant, timeout_at},
};

pub const PROGRAM: Program = Program {
    name: "livenessprobe",
    about: "Serves /healthz, which answers as a CSI driver's Probe does.",
    stray_word: StrayWord::EndsFlags,
    log_target: module_path!(),
    metrics: &[driver::METRICS],
};

const DEFAULT_PORT: &str = "9808";
/// The deadline of `GetPluginInfo`, for which upstream has none. `--probe-timeout` is not meant for a driver's start.
const NAME_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Options {
    driver: driver::Options,
    http_endpoint: Option<String>,
    health_port: String,
    metrics_address: Option<String>,
    metrics_path: String,
}

impl Options {
    pub fn read(flags: &mut Flags) -> Self {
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

    /// Fails for a command line on which the program exits.
    pub fn check(&self, environment: Environment) -> Result<(), Fatal> {
        let uses_deprecated_flags = self.metrics_address.is_some() || self.health_port != DEFAULT_PORT;
        if self.http_endpoint.is_some() && uses_deprecated_flags {
            return Err(anyhow!("--http-endpoint excludes --health-port and --metrics-address").into());
        }
        environment.driver_address(&self.driver)?;
        check_address(Some(&self.health_address()))?;
        Ok(check_address(self.metrics_address.as_deref())?)
    }

    fn health_address(&self) -> String {
        self.http_endpoint.clone().unwrap_or_else(|| format!(":{}", self.health_port))
    }
}

/// Serves the health check until a shutdown.
pub async fn run(options: Options, shutdown: Shutdown) -> Result<(), Fatal> {
    options.check(Environment::PROCESS)?;
    shutdown.run_until_cancelled(start(&options)).await.transpose()?;
    shutdown.cancelled().await;
    Ok(())
}

async fn start(options: &Options) -> anyhow::Result<()> {
    let Options { http_endpoint, metrics_address, metrics_path, .. } = options;
    let mut dialer = Dialer::new(&options.driver)?;
    let (report_name, has_name) = watch::channel(false);
    let checker = Checker { dialer: dialer.clone(), has_name, last_error: Arc::default() };
    let check = |failure| {
        let checker = checker.clone();
        move || checker.clone().check(failure)
    };
    let routes = Routes::default()
        .check("/healthz", check(StatusCode::INTERNAL_SERVER_ERROR))
        .check("/readyz", check(StatusCode::SERVICE_UNAVAILABLE));
    let routes = if http_endpoint.is_some() { routes.metrics(metrics_path) } else { routes };
    routes.serve(&options.health_address())?;
    if let Some(address) = metrics_address {
        Routes::default().metrics(metrics_path).serve(address)?;
    }

    dialer.timeout = dialer.timeout.max(NAME_TIMEOUT);
    let (_, name) = dialer.wait_for_name().await?;
    dialer.meter.name(&name, false);
    tracing::info!(driver = name, "Connected to the CSI driver");
    report_name.send_replace(true);
    Ok(())
}

#[derive(Clone)]
struct Checker {
    dialer: Dialer,
    /// Whether the driver has given its name. As with upstream, it is not healthy before that.
    has_name: watch::Receiver<bool>,
    last_error: Arc<Mutex<LastError>>,
}

impl Checker {
    async fn check(mut self, failure: StatusCode) -> Health {
        let Err(error) = self.probe().await else {
            self.last_error.lock().await.clear();
            return Ok(());
        };
        let reason = text::with_causes(&*error);
        // The first wait for the driver has its own lines in the log.
        if *self.has_name.borrow() && self.last_error.lock().await.is_new(&reason) {
            tracing::warn!(err = reason, "The health check failed");
        }
        Err((failure, reason))
    }

    /// Each check connects anew, so it also shows that the driver still accepts connections.
    async fn probe(&mut self) -> anyhow::Result<()> {
        let Self { dialer, has_name, .. } = self;
        let deadline = Instant::now() + dialer.timeout;
        let is_known = matches!(timeout_at(deadline, has_name.wait_for(|yes| *yes)).await, Ok(Ok(_)));
        ensure!(is_known, "still waiting for the CSI driver at {}", dialer.address);
        let connection = dialer
            .connect_before(deadline)
            .await
            .with_context(|| format!("cannot connect to the CSI driver at {}", dialer.address))?;
        let duration = deadline.saturating_duration_since(Instant::now());
        let connection = connection.with_timeout(Timeout { duration, ..dialer.call_timeout() });
        ensure!(connection.is_ready().await.context("Probe failed")?, "driver responded but is not ready");
        Ok(())
    }
}
