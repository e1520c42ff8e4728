//! The connection to the API server: kube's credentials over HTTP/2.
//!
//! kube's own client speaks HTTP/1.1, which costs a TLS connection for each watch and each request in flight, and
//! cannot tell a quiet watch from a dead one. Here they all share one connection, which is pinged.

use std::{net::IpAddr, time::Duration};

use anyhow::Context;
use http::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder};
use hyper_util::{
    client::{
        legacy::{
            Client,
            connect::{Connection, HttpConnector, proxy::Tunnel},
        },
        proxy::matcher::{Intercept, Matcher},
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{Config, client::ConfigExt};
use tower::{BoxError, Service, ServiceBuilder};

use super::token_file::TokenFile;

/// A silent connection is dropped after twice this.
const PING_INTERVAL: Duration = Duration::from_secs(8);

pub fn connect(config: &Config) -> anyhow::Result<kube::Client> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(Duration::from_secs(10)));
    tcp.set_keepalive(Some(Duration::from_secs(30)));
    let Some(proxy) = proxy(config) else { return over(config, tcp) };
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    over(config, tunnel)
}

/// The kubeconfig's proxy, or else the environment's, which Go never applies to loopback.
fn proxy(config: &Config) -> Option<Intercept> {
    let server = &config.cluster_url;
    let host = server.host()?.trim_matches(['[', ']']);
    if host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()) {
        return None;
    }
    let matcher =
        config.proxy_url.as_ref().map_or_else(Matcher::from_env, |url| Matcher::builder().all(url.to_string()).build());
    matcher.intercept(server)
}

fn over<C>(config: &Config, connector: C) -> anyhow::Result<kube::Client>
where
    C: Service<Uri, Error: Into<BoxError>, Future: Send> + Clone + Send + Sync + 'static,
    C::Response: Connection + hyper::rt::Read + hyper::rt::Write + Send + Unpin,
{
    let tls = config.rustls_client_config().context("cannot load the certificates for the API server")?;
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = &config.tls_server_name {
        let name = name.clone().try_into().with_context(|| format!("bad tls-server-name {name:?}"))?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let http = Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_keep_alive_interval(PING_INTERVAL)
        .http2_keep_alive_timeout(PING_INTERVAL)
        .http2_keep_alive_while_idle(true)
        // The windows bound what a list or a burst of events can buffer here.
        .http2_initial_stream_window_size(256 << 10)
        .http2_initial_connection_window_size(1 << 20)
        .build::<_, kube::client::Body>(https.enable_all_versions().wrap_connector(connector));
    let token_file = config.auth_info.token_file.as_deref().map(TokenFile::open).transpose()?;
    let auth = if token_file.is_some() {
        None
    } else {
        config.auth_layer().context("cannot load the credentials for the API server")?
    };
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .map_request(move |mut request: http::Request<_>| {
            request.headers_mut().extend(token_file.iter().map(|file| (http::header::AUTHORIZATION, file.header())));
            request
        })
        .option_layer(auth)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(kube::Client::new(service, &config.default_namespace))
}
