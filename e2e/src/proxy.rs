//! Stands between a sidecar and the real API server, to hold back its watches or fail its requests.

use std::{
    convert::Infallible,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use http::{Request, Response, header};
use http_body_util::{BodyExt, BodyStream, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::json;
use tokio::{net::TcpListener, sync::watch};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    api::{Api, text},
    wait,
};

pub enum Verdict {
    Pass,
    /// Answers with this status, and for 429 with `Retry-After: 2`.
    Refuse(u16),
    /// Never answers.
    Swallow,
}

type Judge = Box<dyn FnMut(&str) -> Verdict + Send>;
type Body = UnsyncBoxBody<Bytes, kube::Error>;

struct State {
    upstream: kube::Client,
    judge: Mutex<Judge>,
    /// The resource whose watch events are held back.
    held: watch::Sender<Option<&'static str>>,
    /// Held events pass until one with this text has.
    passing_until: watch::Sender<Option<String>>,
    /// For the watches whose request has this text.
    delay: Mutex<(&'static str, Duration)>,
    /// The version at which the cache seems to be stuck.
    cached: Mutex<Option<String>>,
    connections: Mutex<CancellationToken>,
    seen: Mutex<Vec<(Instant, String)>>,
}

pub struct Proxy {
    pub kubeconfig: PathBuf,
    state: Arc<State>,
    _listener: AbortOnDropHandle<()>,
}

impl Proxy {
    /// `direct` is the sidecar's own kubeconfig, whose credentials the proxy uses.
    pub async fn start(direct: &std::path::Path) -> Result<Self> {
        let listener = TcpListener::bind(("127.0.0.1", crate::process::free_port()?)).await?;
        let mut config: serde_json::Value = serde_json::from_slice(&std::fs::read(direct)?)?;
        config["clusters"][0]["cluster"] = json!({"server": format!("http://{}", listener.local_addr()?)});
        let kubeconfig = direct.with_extension(listener.local_addr()?.port().to_string());
        std::fs::write(&kubeconfig, config.to_string())?;
        let state = Arc::new(State {
            upstream: crate::cluster::connect(direct).await?,
            judge: Mutex::new(Box::new(|_| Verdict::Pass)),
            held: watch::Sender::new(None),
            passing_until: watch::Sender::new(None),
            delay: Mutex::default(),
            cached: Mutex::default(),
            connections: Mutex::default(),
            seen: Mutex::default(),
        });
        Ok(Self { kubeconfig, _listener: AbortOnDropHandle::new(tokio::spawn(state.clone().accept(listener))), state })
    }

    /// `judge` gets each request as `METHOD /path?query`.
    pub fn judge(&self, judge: impl FnMut(&str) -> Verdict + Send + 'static) {
        *self.state.judge.lock() = Box::new(judge);
    }

    /// Holds back the events of the watches on `resource`, until this is called with none.
    pub fn hold_watches(&self, resource: Option<&'static str>) {
        self.state.held.send_replace(resource);
    }

    /// From now on, a list from the cache shows this moment, and the watches on `resource` show nothing.
    pub async fn freeze_cache(&self, api: &Api, resource: &'static str) -> Result<()> {
        let list = api.call(http::Method::GET, &api.collection("Pod"), None).await?;
        *self.state.cached.lock() = Some(text(&list["metadata"]["resourceVersion"]).into());
        self.hold_watches(Some(resource));
        Ok(())
    }

    /// Shows the held events that have `mark` one at a time, until the sidecar has `reacted`. Those between them pass
    /// at once: they are bookmarks, or other scenarios' objects.
    pub async fn step_watches(&self, mark: &str, what: &str, reacted: impl Fn() -> bool) -> Result<()> {
        let step = async || {
            self.state.passing_until.send_replace(Some(mark.into()));
            wait::a_while().await;
            Ok(reacted().then_some(()))
        };
        wait::find(what, step).await
    }

    /// Makes each event of every watch late.
    pub fn delay_watches(&self, delay: Duration) {
        self.delay_watches_on("", delay);
    }

    /// Events that come close together add up their delays.
    pub fn delay_watches_on(&self, resource: &'static str, delay: Duration) {
        *self.state.delay.lock() = (resource, delay);
    }

    /// Cuts every connection, and lets all watches come back but those on `resource`.
    pub fn break_watches(&self, resource: &str) {
        let watch = format!("/{resource}?watch");
        self.judge(move |line| if line.contains(&watch) { Verdict::Refuse(503) } else { Verdict::Pass });
        self.cut_connections();
    }

    pub fn cut_connections(&self) {
        std::mem::take(&mut *self.state.connections.lock()).cancel();
    }

    /// When each request that has all of `parts` arrived.
    pub fn seen(&self, parts: &[&str]) -> Vec<Instant> {
        self.state
            .seen
            .lock()
            .iter()
            .filter(|(_, line)| parts.iter().all(|part| line.contains(part)))
            .map(|(at, _)| *at)
            .collect()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut_connections();
    }
}

impl State {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        while let Ok((stream, _)) = listener.accept().await {
            let _ = stream.set_nodelay(true);
            let state = self.clone();
            let service = service_fn(move |request| state.clone().answer(request));
            let connection = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
            tokio::spawn(self.connections.lock().clone().run_until_cancelled_owned(connection));
        }
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>> {
        let line = format!("{} {}", request.method(), request.uri());
        self.seen.lock().push((Instant::now(), line.clone()));
        let verdict = (self.judge.lock())(&line);
        match verdict {
            Verdict::Pass => self.forward(request, line).await,
            Verdict::Swallow => std::future::pending().await,
            Verdict::Refuse(code) => {
                let status = json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "refused by the proxy, so you cannot do that"});
                let mut response = Response::builder().status(code).header(header::CONTENT_TYPE, "application/json");
                if code == 429 {
                    response = response.header(header::RETRY_AFTER, 2);
                }
                Ok(response
                    .body(Full::from(status.to_string()).map_err(|never: Infallible| match never {}).boxed_unsync())?)
            }
        }
    }

    async fn forward(self: Arc<Self>, request: Request<Incoming>, line: String) -> Result<Response<Body>> {
        let (mut head, body) = request.into_parts();
        head.headers.remove(header::HOST);
        if let Some(version) = &*self.cached.lock() {
            let exact = format!("resourceVersion={version}&resourceVersionMatch=Exact");
            head.uri = head.uri.to_string().replace("resourceVersion=0", &exact).parse()?;
        }
        let response = self.upstream.send(Request::from_parts(head, body.collect().await?.to_bytes().into())).await?;
        let line = Arc::new(line);
        let delay = move |frame: Result<Frame<Bytes>, _>| {
            let chunk = frame.as_ref().ok().and_then(Frame::data_ref).cloned().unwrap_or_default();
            self.clone().detain(line.clone(), chunk, Instant::now()).map(|()| frame)
        };
        Ok(response.map(|body| StreamBody::new(BodyStream::new(body).then(delay)).boxed_unsync()))
    }

    async fn detain(self: Arc<Self>, line: Arc<String>, chunk: Bytes, arrived: Instant) {
        if !line.contains("watch=true") {
            return;
        }
        let (resource, delay) = *self.delay.lock();
        if line.contains(resource) {
            tokio::time::sleep_until((arrived + delay).into()).await;
        }
        let (mut held, mut passing) = (self.held.subscribe(), self.passing_until.subscribe());
        tokio::select! {
            biased;
            () = held.wait_for(|held| held.is_none_or(|resource| !line.contains(&format!("/{resource}?")))).map(drop) => {}
            () = passing.wait_for(Option::is_some).map(drop) => {
                let is_last = |mark: &mut String| String::from_utf8_lossy(&chunk).contains(mark.as_str());
                self.passing_until.send_if_modified(|mark| mark.take_if(is_last).is_some());
            }
        }
    }
}
