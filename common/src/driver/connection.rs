//! Reaching the driver, and calling it.

use std::{io, time::Duration};

use anyhow::{Context, bail, ensure};
use hyper_util::rt::{TokioExecutor, TokioIo};
use outrigger_proto::{Rpc, csi};
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{Address, CallError, Code, Meter, Origin, Platform, layers, transport};
use crate::process::flags::{Flags, Limit};

const DIAL_INTERVAL: Duration = Duration::from_millis(100);
const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const REMINDER_INTERVAL: Duration = Duration::from_secs(10);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub struct Options {
    pub address: String,
    pub timeout: Duration,
    pub reply_log_limit: Limit,
}

impl Options {
    /// Reads `--csi-address`, and the deadline from the flag `timeout_flag`.
    pub fn read(flags: &mut Flags, timeout_flag: &'static str, timeout: Duration) -> Self {
        flags.group("Driver");
        let help = "The driver's socket: a path, unix://PATH or, on Windows, a named pipe.";
        Self {
            address: flags.get("csi-address", "/run/csi/socket".to_owned(), help),
            timeout: flags.get(timeout_flag, timeout, "Deadline of one call to the driver."),
            reply_log_limit: Limit::default(),
        }
    }
}

#[derive(Clone)]
pub struct Dialer {
    pub address: Address,
    pub timeout: Duration,
    pub meter: Meter,
    reply_log_limit: Limit,
}

impl Dialer {
    /// How long a sidecar that starts waits for the driver's socket.
    pub const STARTUP_PATIENCE: Duration = Duration::from_secs(30);

    pub fn new(options: &Options) -> anyhow::Result<Self> {
        ensure!(!options.timeout.is_zero(), "the timeout of CSI calls must be positive");
        Ok(Self {
            address: Address::parse(&options.address, Platform::CURRENT)?,
            timeout: options.timeout,
            meter: Meter::default(),
            reply_log_limit: options.reply_log_limit,
        })
    }

    /// For a gRPC server that is not the driver, and so stays out of the metrics.
    pub fn unmetered(address: Address, timeout: Duration) -> Self {
        Self { address, timeout, meter: Meter::off(), reply_log_limit: Limit::default() }
    }

    /// One attempt.
    pub async fn connect(&self) -> io::Result<Connection> {
        let stream = tokio::time::timeout(DIAL_TIMEOUT, transport::connect(&self.address)).await??;
        let mut builder = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
        // An error's text travels in a header; Go takes up to 16 MiB.
        let handshake = builder.max_header_list_size(1 << 20).handshake(TokioIo::new(stream));
        let (sender, traffic) = handshake.await.map_err(io::Error::other)?;
        let closed = CancellationToken::new();
        let on_close = closed.clone().drop_guard();
        tokio::spawn(async move {
            let _ = traffic.await;
            drop(on_close);
        });
        Ok(Connection {
            stack: layers::stack(sender, &self.meter, self.reply_log_limit),
            timeout: self.timeout,
            closed,
        })
    }

    /// Tries until the socket answers, or `patience` runs out.
    pub async fn wait(&self, patience: Option<Duration>) -> anyhow::Result<Connection> {
        let started = Instant::now();
        let mut reminder = started;
        loop {
            let error = match self.connect().await {
                Ok(connection) => return Ok(connection),
                Err(error) => error,
            };
            if let Some(patience) = patience.filter(|patience| started.elapsed() >= *patience) {
                bail!("cannot connect to the CSI driver at {} after {patience:?}: {error}", self.address);
            }
            if Instant::now() >= reminder {
                tracing::warn!(address = %self.address, err = %error, "Still connecting");
                reminder = Instant::now() + REMINDER_INTERVAL;
            }
            sleep(DIAL_INTERVAL).await;
        }
    }
}

/// One connection. It does not reconnect: what comes back may be another driver.
#[derive(Clone)]
pub struct Connection {
    stack: layers::Stack,
    timeout: Duration,
    closed: CancellationToken,
}

impl Connection {
    pub async fn call<R: Rpc>(&self, request: R) -> Result<R::Reply, CallError> {
        self.call_for(Origin::Native, request).await
    }

    pub async fn call_for<R: Rpc>(&self, origin: Origin, request: R) -> Result<R::Reply, CallError> {
        self.stack.clone().oneshot(layers::Call { request, origin, timeout: self.timeout }).await
    }

    #[must_use]
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    pub async fn is_ready(&self) -> Result<bool, CallError> {
        Ok(self.call(csi::ProbeRequest {}).await?.ready.unwrap_or(true))
    }

    /// Probes for as long as the driver is merely slow or not ready.
    pub async fn wait_until_ready(&self) -> anyhow::Result<()> {
        loop {
            match self.is_ready().await {
                Ok(true) => return Ok(()),
                Ok(false) => tracing::info!("The CSI driver is not ready"),
                Err(CallError { code: Code::DEADLINE_EXCEEDED, .. }) => {
                    tracing::info!("The CSI driver's probe timed out");
                }
                Err(error) => return Err(error).context("the CSI driver failed its Probe"),
            }
            sleep(PROBE_INTERVAL).await;
        }
    }

    pub async fn driver_name(&self) -> anyhow::Result<String> {
        let info = self.call(csi::GetPluginInfoRequest {}).await.context("GetPluginInfo failed")?;
        ensure!(!info.name.is_empty(), "the CSI driver's GetPluginInfo gave an empty name");
        Ok(info.name)
    }
}
