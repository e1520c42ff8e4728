//! Serves HTTP/2 over TLS, and carries out the verdict on each request.

use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};

use anyhow::Result;
use http::{HeaderValue, Request, Response, Version, header};
use http_body_util::BodyExt;
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use rustls::{ServerConfig, crypto::aws_lc_rs, pki_types::PrivatePkcs8KeyDer};
use serde_json::Value;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::{
    answers::{self, Body},
    line::{self, Attributes},
    verdict::{Rewrite, Verdict},
    watches::Watches,
};

/// What kube-apiserver allows on one connection by default.
const STREAM_LIMIT: u32 = 100;

type Judge = Box<dyn FnMut(&str) -> Verdict + Send>;

pub(super) struct Server {
    upstream: kube::Client,
    /// Where a connection goes whose first request is a watch.
    pub upstream_of_watches: Mutex<kube::Client>,
    /// The name under which the API server knows the sidecar.
    user: String,
    pub judge: Mutex<Judge>,
    pub watches: Arc<Watches>,
    /// Each held request or answer has a receiver of this.
    pub releases: watch::Sender<()>,
    /// The version at which the cache seems to be stuck.
    pub cached: Mutex<Option<String>>,
    pub stream_limit: Mutex<u32>,
    pub connections: Mutex<CancellationToken>,
    pub seen: Mutex<Vec<(Instant, String)>>,
    /// Each forwarded request, with the content type of its answer.
    pub answered: Mutex<Vec<(String, String)>>,
}

/// Gives an acceptor for loopback, and its certificate in PEM.
pub(super) fn tls() -> Result<(TlsAcceptor, String)> {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let mut config = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key.into())?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok((Arc::new(config).into(), identity.cert.pem()))
}

impl Server {
    pub fn new(upstream: kube::Client, user: String) -> Self {
        Self {
            upstream_of_watches: upstream.clone().into(),
            upstream,
            user,
            judge: Mutex::new(Box::new(|_| Verdict::Pass)),
            watches: Arc::default(),
            releases: watch::Sender::new(()),
            cached: Mutex::default(),
            stream_limit: STREAM_LIMIT.into(),
            connections: Mutex::default(),
            seen: Mutex::default(),
            answered: Mutex::default(),
        }
    }

    pub async fn accept(self: Arc<Self>, listener: TcpListener, tls: TlsAcceptor) {
        while let Ok((stream, _)) = listener.accept().await {
            let connection = self.clone().serve(stream, tls.clone());
            tokio::spawn(self.connections.lock().clone().run_until_cancelled_owned(connection));
        }
    }

    async fn serve(self: Arc<Self>, stream: TcpStream, tls: TlsAcceptor) -> Result<()> {
        stream.set_nodelay(true)?;
        let stream = TokioIo::new(tls.accept(stream).await?);
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.max_concurrent_streams(*self.stream_limit.lock());
        let upstream = OnceLock::new();
        let answer = move |request: Request<Incoming>| {
            let is_watch = Attributes::of(&line::of(request.method(), request.uri())).verb == "watch";
            let choose = || if is_watch { self.upstream_of_watches.lock().clone() } else { self.upstream.clone() };
            self.clone().answer(upstream.get_or_init(choose).clone(), request)
        };
        Ok(http.serve_connection(stream, service_fn(answer)).await?)
    }

    async fn answer(self: Arc<Self>, upstream: kube::Client, request: Request<Incoming>) -> Result<Response<Body>> {
        let line = line::of(request.method(), request.uri());
        let (head, body) = request.into_parts();
        let request = Request::from_parts(head, body.collect().await?.to_bytes().into());
        self.seen.lock().push((Instant::now(), line.clone()));
        let verdict = (self.judge.lock())(&line);
        match verdict {
            Verdict::Pass => self.forward(&upstream, request, line, None).await,
            Verdict::Refuse(code) => answers::refusal(code, &Attributes::of(&line), &self.user),
            Verdict::Throttle(retry_after) => answers::throttled(retry_after),
            Verdict::Json(code, body) => answers::json(code, &body),
            Verdict::PlainText(code) => answers::plain_text(code),
            Verdict::Swallow => std::future::pending().await,
            Verdict::HoldRequest => {
                self.releases.subscribe().changed().await?;
                self.forward(&upstream, request, line, None).await
            }
            Verdict::HoldAnswer => {
                let response = self.forward(&upstream, request, line, None).await;
                self.releases.subscribe().changed().await?;
                response
            }
            Verdict::Rewrite(rewrite) => self.forward(&upstream, request, line, Some(rewrite)).await,
            Verdict::CutWatch => answers::cut_watch(),
            Verdict::Endless(code) => answers::endless(code, &Attributes::of(&line)),
        }
    }

    async fn forward(
        &self,
        upstream: &kube::Client,
        mut request: Request<kube::client::Body>,
        line: String,
        rewrite: Option<Rewrite>,
    ) -> Result<Response<Body>> {
        let is_watch = Attributes::of(&line).verb == "watch";
        let mut target = request.uri().path_and_query().map(ToString::to_string).unwrap_or_default();
        if let Some(version) = self.cached.lock().as_ref().filter(|_| !is_watch) {
            let exact = format!("resourceVersion={version}&resourceVersionMatch=Exact");
            target = target.replace("&resourceVersionMatch=NotOlderThan", "").replace("resourceVersion=0", &exact);
        }
        *request.uri_mut() = target.parse()?;
        *request.version_mut() = Version::HTTP_11;
        if is_watch || rewrite.is_some() {
            request.headers_mut().remove(header::ACCEPT_ENCODING);
        }
        // Only JSON can be altered here, and a client must take the form that it is given.
        if rewrite.is_some() {
            request.headers_mut().insert(header::ACCEPT, HeaderValue::from_static("application/json"));
        }

        let (mut head, body) = upstream.send(request).await?.into_parts();
        let content_type = head.headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
        let is_json = content_type.starts_with("application/json");
        self.answered.lock().push((line.clone(), content_type.into()));
        let body = if is_watch && head.status.is_success() {
            answers::streamed(self.watches.clone().relay(line, body, is_json, rewrite))
        } else if let Some(mut rewrite) = rewrite {
            let mut value: Value = serde_json::from_slice(&body.collect_bytes().await?)?;
            // Rewriting a long list takes seconds, in which the connection must go on answering pings.
            let text = tokio::task::spawn_blocking(move || {
                rewrite(&mut value);
                value.to_string()
            });
            head.headers.remove(header::CONTENT_LENGTH);
            answers::whole(text.await?)
        } else {
            body.map_err(anyhow::Error::from).boxed_unsync()
        };
        Ok(Response::from_parts(head, body))
    }
}
