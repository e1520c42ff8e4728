//! One connection to the driver, and the calls that are made on it.

use std::io;

use anyhow::{Context, ensure};
use hyper_util::rt::{TokioExecutor, TokioIo};
use outrigger_proto::{Rpc, csi};
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{
    CallError, Meter, Origin, Timeout,
    layers::{self, Wire},
    sanitize::Sanitized,
    transport::Stream,
};
use crate::process::flags::Limit;

/// One connection. It does not reconnect, because what comes back may be another driver.
#[derive(Clone)]
pub struct Connection {
    stack: layers::Stack,
    timeout: Timeout,
    closed: CancellationToken,
}

impl Connection {
    pub(super) async fn open(
        stream: Stream,
        timeout: Timeout,
        meter: &Meter,
        reply_log_limit: Limit,
    ) -> io::Result<Self> {
        let mut builder = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
        // An error's text travels in a header, so the default of 16 KiB is too small.
        let handshake = builder.max_header_list_size(1 << 20).handshake(TokioIo::new(stream));
        let (sender, traffic) = handshake.await.map_err(io::Error::other)?;
        let closed = CancellationToken::new();
        let on_close = closed.clone().drop_guard();
        tokio::spawn(async move {
            let _ = traffic.await;
            drop(on_close);
        });
        Ok(Self { stack: layers::stack(Wire::Grpc(Sanitized(sender)), meter, reply_log_limit), timeout, closed })
    }

    /// A connection that never ends.
    #[cfg(feature = "testing")]
    pub(super) fn in_memory(driver: super::in_memory::Driver, timeout: Timeout, meter: &Meter) -> Self {
        let stack = layers::stack(Wire::InMemory(driver), meter, Limit::default());
        Self { stack, timeout, closed: CancellationToken::new() }
    }

    /// Makes one call, with this connection's deadline.
    pub async fn call<R: Rpc>(&self, request: R) -> Result<R::Reply, CallError> {
        self.call_for(Origin::Native, request).await
    }

    /// Makes one call, and labels it in the metrics with its `origin`.
    pub async fn call_for<R: Rpc>(&self, origin: Origin, request: R) -> Result<R::Reply, CallError> {
        self.stack.clone().oneshot(layers::Call { request, origin, timeout: self.timeout }).await
    }

    /// Returns the same connection with another deadline for each call.
    #[must_use]
    pub fn with_timeout(&self, timeout: Timeout) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Waits until the connection has ended.
    pub async fn closed(&self) {
        self.closed.cancelled().await;
    }

    /// Calls `Probe`. A driver that leaves out `ready` counts as ready, as the CSI specification says.
    pub async fn is_ready(&self) -> Result<bool, CallError> {
        Ok(self.call(csi::ProbeRequest {}).await?.ready.unwrap_or(true))
    }

    /// Calls `GetPluginInfo` for the driver's name, which must not be empty.
    pub async fn driver_name(&self) -> anyhow::Result<String> {
        let info = self.call(csi::GetPluginInfoRequest {}).await.context("GetPluginInfo failed")?;
        ensure!(!info.name.is_empty(), "the CSI driver's GetPluginInfo gave an empty name");
        Ok(info.name)
    }
}
