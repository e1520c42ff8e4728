//! Dials the API server. Requests share a connection in HTTP/2, and pings find out when it has gone silent.

use std::time::Duration;

use anyhow::Context;
use http::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::{
        legacy::{
            Client,
            connect::{Connect, HttpConnector, proxy::Tunnel},
        },
        proxy::matcher::Intercept,
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{Config, client::Body};
use rustls::ClientConfig;
use tokio::{net::TcpStream, time::timeout};
use tower::{BoxError, ServiceExt, service_fn};

use super::proxy;

/// A silent connection is dropped after twice this.
const PING_INTERVAL: Duration = Duration::from_secs(8);
/// For all of a dial: the name's lookup, the connection, a proxy's tunnel and the TLS handshake.
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);

/// A client with a connection of its own, which it makes on first use.
pub fn http_client(
    config: &Config,
    tls: ClientConfig,
) -> anyhow::Result<Client<impl Connect + Clone + Send + Sync + use<>, Body>> {
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = &config.tls_server_name {
        let name = name.clone().try_into().with_context(|| format!("bad tls-server-name {name:?}"))?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let proxy = proxy::choose(config, |name| std::env::var(name).ok())?;
    let tcp = service_fn(move |server| Box::pin(dial(server, proxy.clone())));
    let https = https.enable_all_versions().wrap_connector(tcp);
    let connector = service_fn(move |server| {
        let dialing = timeout(DIAL_TIMEOUT, https.clone().oneshot(server));
        Box::pin(async { dialing.await.map_err(|_| format!("no connection within {DIAL_TIMEOUT:?}"))? })
    });
    Ok(Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_INTERVAL)
        .http2_keep_alive_timeout(PING_INTERVAL)
        .http2_keep_alive_while_idle(true)
        // The windows bound what a list or a burst of events can buffer here.
        .http2_initial_stream_window_size(256 << 10)
        .http2_initial_connection_window_size(1 << 20)
        .build(connector))
}

async fn dial(server: Uri, proxy: Option<Intercept>) -> Result<TokioIo<TcpStream>, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // This time is divided among the addresses of a name, so that a dead one leaves some for the next.
    tcp.set_connect_timeout(Some(DIAL_TIMEOUT));
    tcp.set_keepalive(Some(Duration::from_secs(30)));
    let Some(proxy) = proxy else { return Ok(tcp.oneshot(server).await?) };
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(tunnel.oneshot(server).await?)
}
