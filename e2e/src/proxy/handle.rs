//! How a scenario steers the proxy.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use base64::{Engine, engine::general_purpose::STANDARD};
use http::Method;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use super::{
    server::{self, Server},
    verdict::Verdict,
};
use crate::{
    api::{Api, text},
    cluster, process, wait,
};

pub struct Proxy {
    pub kubeconfig: PathBuf,
    server: Arc<Server>,
    _listener: AbortOnDropHandle<()>,
}

impl Proxy {
    /// `direct` is the sidecar's own kubeconfig, whose credentials the proxy uses.
    pub async fn start(direct: &Path) -> Result<Self> {
        let listener = TcpListener::bind(("127.0.0.1", process::free_port()?)).await?;
        let (address, (tls, certificate)) = (listener.local_addr()?, server::tls()?);
        let mut config: Value = serde_json::from_slice(&fs::read(direct)?)?;
        config["clusters"][0]["cluster"] =
            json!({"server": format!("https://{address}"), "certificate-authority-data": STANDARD.encode(certificate)});
        let kubeconfig = direct.with_extension(address.port().to_string());
        fs::write(&kubeconfig, config.to_string())?;

        let mut config = cluster::client_config(direct).await?;
        // The sidecar must see each of the API server's answers.
        config.default_retry = false;
        let api = Api { client: config.try_into()?, namespace: String::new() };
        let review =
            api.call(Method::POST, "/apis/authentication.k8s.io/v1/selfsubjectreviews", Some(&json!({}))).await?;
        let user = text(&review["status"]["userInfo"]["username"]).to_owned();

        let server = Arc::new(Server::new(api.client, user));
        let listener = AbortOnDropHandle::new(tokio::spawn(server.clone().accept(listener, tls)));
        Ok(Self { kubeconfig, server, _listener: listener })
    }

    /// Acts as a balancer that sends the connection of the watches to the API server at `url`.
    pub async fn send_watches_to(&self, direct: &Path, url: &str) -> Result<()> {
        let mut config = cluster::client_config(direct).await?;
        config.default_retry = false;
        config.cluster_url = url.parse()?;
        *self.server.upstream_of_watches.lock() = config.try_into()?;
        Ok(())
    }

    /// `judge` gets each request as `METHOD /path?query`. A watch's query starts with `watch=true`.
    pub fn judge(&self, judge: impl FnMut(&str) -> Verdict + Send + 'static) {
        *self.server.judge.lock() = Box::new(judge);
    }

    /// Gives `verdict` to the next request that has all of `parts`, and passes every other.
    pub fn judge_once(&self, parts: &[&str], verdict: Verdict) {
        let (parts, mut verdict): (Vec<String>, _) = (parts.iter().map(|&part| part.into()).collect(), Some(verdict));
        self.judge(move |line| {
            verdict.take_if(|_| parts.iter().all(|part| line.contains(part))).unwrap_or(Verdict::Pass)
        });
    }

    /// Waits until at least `count` requests or answers are held.
    pub async fn until_holding(&self, count: usize) -> Result<()> {
        wait::until("the proxy to hold a request", || self.server.releases.receiver_count() >= count).await
    }

    /// Lets the requests and answers that are held now go on.
    pub fn release(&self) {
        self.server.releases.send_replace(());
    }

    /// Holds back the events of the watches on `resource`, later watches included, until this is called with none.
    pub fn hold_watches(&self, resource: Option<&'static str>) {
        self.server.watches.held.send_replace(resource);
    }

    /// Waits for a watch on `resource`. From then on those that are open stay open and show nothing. Later ones work.
    pub async fn stall_watches(&self, resource: &str) -> Result<()> {
        wait::until(&format!("a watch on {resource}"), || self.open_watches(resource) > 0).await?;
        for watch in self.server.watches.open_on(resource) {
            watch.is_stalled.send_replace(true);
        }
        Ok(())
    }

    /// Lets the stalled watches on `resource` show what they have missed.
    pub fn resume_watches(&self, resource: &str) {
        for watch in self.server.watches.open_on(resource) {
            watch.is_stalled.send_replace(false);
        }
    }

    pub fn open_watches(&self, resource: &str) -> usize {
        self.server.watches.open_on(resource).len()
    }

    pub fn drop_bookmarks(&self) {
        *self.server.watches.drops_bookmarks.lock() = true;
    }

    /// Allows this many streams at a time on each later connection.
    pub fn limit_streams(&self, limit: u32) {
        *self.server.stream_limit.lock() = limit;
    }

    /// From now on, a list from the cache shows this moment, and the watches on `resource` show nothing.
    pub async fn freeze_cache(&self, api: &Api, resource: &'static str) -> Result<()> {
        let list = api.call(Method::GET, &api.collection("Pod"), None).await?;
        *self.server.cached.lock() = Some(text(&list["metadata"]["resourceVersion"]).into());
        self.hold_watches(Some(resource));
        Ok(())
    }

    /// Shows the held events that have `mark` one at a time, until the sidecar has `reacted`. Those between them pass
    /// at once: they are bookmarks, or other scenarios' objects.
    pub async fn step_watches(&self, mark: &str, what: &str, reacted: impl Fn() -> bool) -> Result<()> {
        let step = async || {
            self.server.watches.passing_until.send_replace(Some(mark.into()));
            tokio::time::sleep(Duration::from_millis(1500)).await;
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
        *self.server.watches.delay.lock() = (resource, delay);
    }

    /// Cuts every connection, and lets all watches come back but those on `resource`.
    pub fn break_watches(&self, resource: &str) {
        let watch = format!("/{resource}?watch");
        self.judge(move |line| if line.contains(&watch) { Verdict::Refuse(503) } else { Verdict::Pass });
        self.cut_connections();
    }

    pub fn cut_connections(&self) {
        std::mem::take(&mut *self.server.connections.lock()).cancel();
    }

    /// When each request that has all of `parts` arrived.
    pub fn seen(&self, parts: &[&str]) -> Vec<Instant> {
        let seen = self.server.seen.lock();
        seen.iter().filter(|(_, line)| parts.iter().all(|part| line.contains(part))).map(|(at, _)| *at).collect()
    }

    /// The content types in which the API server has answered the requests that have `part`.
    pub fn content_types(&self, part: &str) -> Vec<String> {
        let answered = self.server.answered.lock();
        answered.iter().filter(|(line, _)| line.contains(part)).map(|(_, content_type)| content_type.clone()).collect()
    }

    /// Waits until at least `count` requests that have all of `parts` have arrived.
    pub async fn until_seen(&self, parts: &[&str], count: usize) -> Result<()> {
        wait::until(&format!("request {count} with {parts:?}"), || self.seen(parts).len() >= count).await
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.cut_connections();
    }
}
