//! The connection to the API server. All watches and requests share one, in HTTP/2, and it is pinged.

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::{Request, Response, StatusCode, Uri, header};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{
    client::{
        legacy::{
            Client,
            connect::{HttpConnector, proxy::Tunnel},
        },
        proxy::matcher::Intercept,
    },
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use rustls::pki_types::ServerName;
use tower::{BoxError, Service, ServiceExt, service_fn};

use super::{
    buffered::Buffered,
    credentials::{Config, Login},
    proxy,
};

/// A silent connection is dropped after twice this.
const PING_INTERVAL: Duration = Duration::from_secs(8);

pub struct Transport {
    client: Client<Dialer, Full<Bytes>>,
    config: Arc<Config>,
    /// What comes before each path. Behind a gateway, that has a path of its own.
    pub base: String,
}

impl Transport {
    pub fn new(config: Config) -> anyhow::Result<Self> {
        // A certificate that cannot be used must end the start, and not fail each request.
        config.tls.client(None)?;
        let name = config.tls.server_name.as_ref();
        let name = name.map(|name| name.clone().try_into().with_context(|| format!("bad tls-server-name {name:?}")));
        let (server_name, config) = (name.transpose()?, Arc::new(config));
        let dialer = Dialer {
            proxy: proxy::choose(&config, |name| std::env::var(name).ok())?,
            server_name,
            config: config.clone(),
        };
        let client = Client::builder(TokioExecutor::new())
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .http2_keep_alive_interval(PING_INTERVAL)
            .http2_keep_alive_timeout(PING_INTERVAL)
            .http2_keep_alive_while_idle(true)
            // The windows bound what a list or a burst of events can buffer here.
            .http2_initial_stream_window_size(256 << 10)
            .http2_initial_connection_window_size(1 << 20)
            .build(dialer);
        Ok(Self { client, base: config.server.to_string().trim_end_matches('/').into(), config })
    }

    pub async fn log_in(&self) -> anyhow::Result<()> {
        if let Login::Plugin(plugin) = &self.config.login {
            Box::pin(plugin.credential()).await?;
        }
        Ok(())
    }

    pub async fn send(&self, mut request: Request<Full<Bytes>>) -> anyhow::Result<Response<Incoming>> {
        let Config { login, headers, .. } = &*self.config;
        let authorization = match login {
            Login::None => None,
            Login::Header(header) => Some(header.clone()),
            Login::File(file) => Some(file.header()),
            Login::Plugin(plugin) => Box::pin(plugin.credential()).await?.header.clone(),
        };
        let own = authorization.iter().map(|value| (&header::AUTHORIZATION, value));
        for (name, value) in headers.iter().chain(own) {
            request.headers_mut().try_append(name, value.clone())?;
        }
        let response = self.client.request(request).await?;
        if let (StatusCode::UNAUTHORIZED, Login::Plugin(plugin)) = (response.status(), login) {
            plugin.forget().await;
        }
        Ok(response)
    }
}

#[derive(Clone)]
struct Dialer {
    config: Arc<Config>,
    proxy: Option<Intercept>,
    server_name: Option<ServerName<'static>>,
}

type Stream = MaybeHttpsStream<TokioIo<Buffered>>;

impl Dialer {
    async fn dial(self, server: Uri) -> Result<Stream, BoxError> {
        let issued = match &self.config.login {
            Login::Plugin(plugin) => Some(plugin.credential().await?),
            _ => None,
        };
        let tls = self.config.tls.client(issued.as_ref().and_then(|issued| issued.identity.as_ref()))?;
        let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        if let Some(name) = self.server_name {
            https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        let tcp = service_fn(move |server| reach(server, self.proxy.clone()));
        https.enable_all_versions().wrap_connector(tcp).oneshot(server).await
    }
}

async fn reach(server: Uri, proxy: Option<Intercept>) -> Result<TokioIo<Buffered>, BoxError> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(Duration::from_secs(10)));
    tcp.set_keepalive(Some(Duration::from_secs(30)));
    let buffered = |socket: TokioIo<_>| TokioIo::new(Buffered::new(socket.into_inner()));
    let Some(proxy) = proxy else { return Ok(buffered(tcp.oneshot(server).await?)) };
    let mut tunnel = Tunnel::new(proxy.uri().clone(), tcp);
    if let Some(credentials) = proxy.basic_auth() {
        tunnel = tunnel.with_auth(credentials.clone());
    }
    Ok(buffered(tunnel.oneshot(server).await?))
}

impl Service<Uri> for Dialer {
    type Response = Stream;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Stream, BoxError>>;

    fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), BoxError>> {
        Ok(()).into()
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        self.clone().dial(server).boxed()
    }
}
