//! The registrar's flags.

use std::time::Duration;

use anyhow::anyhow;
use outrigger_common::{
    driver,
    environment::Environment,
    process::{Fatal, flags::Flags, http},
};

/// The `--mode` in which old manifests run a second registrar as a liveness check.
pub const PROBE_MODE: &str = "kubelet-registration-probe";

pub struct Options {
    pub driver: driver::Options,
    pub endpoint: String,
    pub folder: String,
    pub mode: String,
    http_endpoint: Option<String>,
    health_port: i32,
}

impl Options {
    pub fn read(flags: &mut Flags) -> Self {
        let driver = driver::Options::read(flags, "timeout", Duration::from_secs(1));
        flags.without_effect("connection-timeout", Duration::ZERO, "the driver's socket is awaited without a limit");
        flags.group("Registration");
        let endpoint = flags.get(
            "kubelet-registration-path",
            String::new(),
            "The driver's socket as the kubelet sees it. Required.",
        );
        let folder =
            flags.get("plugin-registration-path", "/registration".to_owned(), "The kubelet's plugin registry folder.");
        let mode = flags.get("mode", String::new(), &format!("Deprecated. With {PROBE_MODE}, exit 0 at once."));
        flags.group("HTTP");
        let http_endpoint = flags.text("http-endpoint", "Address for metrics and health checks, such as :8080.");
        let health_port = flags.get("health-port", 0, "Deprecated form of --http-endpoint=:PORT.");
        flags.without_effect("enable-pprof", false, "this is not a Go program");
        Self { driver, endpoint, folder, mode, http_endpoint, health_port }
    }

    /// Fails for a command line on which the program exits.
    pub fn check(&self, environment: Environment) -> Result<(), Fatal> {
        if self.endpoint.is_empty() {
            return Err(anyhow!("--kubelet-registration-path is required").into());
        }
        if self.mode == PROBE_MODE {
            return Ok(());
        }
        environment.driver_address(&self.driver)?;
        if self.health_port > 0 && self.http_endpoint.is_some() {
            return Err(anyhow!("give only one of --http-endpoint and --health-port").into());
        }
        Ok(http::check_address(self.http_address().as_deref())?)
    }

    pub fn http_address(&self) -> Option<String> {
        let by_port = (self.health_port > 0).then(|| format!(":{}", self.health_port));
        by_port.or_else(|| self.http_endpoint.clone())
    }
}
