//! Sends a request on the current login. Sends it again if the API server never processed it, or refused the login.

use std::{
    io::IsTerminal,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Context, anyhow};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper_util::client::legacy;
use jiff::Timestamp;
use kube::{Config, client::Body};
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{
    credentials::Credentials,
    errors::{self, cause},
    login::Login,
};

const MAX_RESENDS: u32 = 10;
/// The least time between two reloads, so that a login that is always refused does not run its plugin in a loop.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// The same after a failed connection, which is far more often an outage than a rotated certificate.
const OUTAGE_RELOAD_INTERVAL: Duration = Duration::from_secs(5);

/// Which connection a request takes. The API server limits the streams of each, and the Lease must not wait for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    /// Reads and writes.
    Requests,
    /// Watches, each of which holds a stream for minutes.
    Watches,
    /// The election's reads and writes.
    Lease,
}

/// The connections to the API server, and the login that they share.
pub struct Transport {
    /// `None` for a client that a test supplied, which is never reloaded.
    credentials: Option<Credentials>,
    user_agent: HeaderValue,
    current: watch::Sender<Arc<Session>>,
}

/// The outcome of loading the configuration once.
struct Session {
    config: Config,
    /// An error until a login has succeeded. After that, a reload that fails keeps the login before it.
    login: Result<Login, String>,
    /// `None` for the load at the start.
    reloaded: Option<Instant>,
    is_being_replaced: AtomicBool,
}

impl Transport {
    /// Loads the configuration, and fails if it cannot be used. An exec plugin's failure fails only requests.
    pub async fn connect(credentials: Credentials, user_agent: &str) -> anyhow::Result<Self> {
        let source = credentials.clone();
        let load = move || {
            let config = source.load()?;
            let mut without_plugin = config.clone();
            let plugin = without_plugin.auth_info.exec.take();
            let login = Login::new(without_plugin)?;
            let login = if plugin.is_none() { Ok(login) } else { Err("the exec plugin has not run".into()) };
            anyhow::Ok(Session::new(config, login, None))
        };
        let session = spawn_blocking(load).await??;
        let current = watch::Sender::new(session.clone());
        let this = Self { credentials: Some(credentials), user_agent: user_agent.try_into()?, current };
        if session.login.is_err() && std::io::stdin().is_terminal() {
            // A person may have to answer the plugin, which no request's deadline should cut short.
            this.reload(&session).await?;
        }
        Ok(this)
    }

    /// Sends everything through `client`.
    #[cfg(any(test, feature = "testing"))]
    pub fn from_client(client: kube::Client) -> Self {
        let login = Login { requests: client.clone(), watches: client.clone(), lease: client, expires: None };
        let session = Session::new(Config::new(http::Uri::default()), Ok(login), None);
        Self { credentials: None, user_agent: HeaderValue::from_static("test"), current: watch::Sender::new(session) }
    }

    /// Sends `request`, whose URI is a path and a query. The caller may give up at any time.
    pub async fn send(&self, channel: Channel, request: &Request<Bytes>) -> anyhow::Result<Response<Body>> {
        let mut session = self.current.borrow().clone();
        if session.needs_login() && session.is_older_than(RELOAD_INTERVAL) {
            session = self.reload(&session).await?;
        }
        let (mut resends, mut may_reload) = (0, self.credentials.is_some());
        loop {
            let mut attempt = request.clone().map(Body::from);
            attempt.headers_mut().insert(header::USER_AGENT, self.user_agent.clone());
            match session.client(channel)?.send(attempt).await {
                Ok(response) if response.status() == StatusCode::UNAUTHORIZED && may_reload => {}
                Ok(response) => return Ok(response),
                Err(error) if was_not_processed(&error) && resends < MAX_RESENDS => {
                    resends += 1;
                    continue;
                }
                Err(error) if may_reload && session.is_older_than(OUTAGE_RELOAD_INTERVAL) => {
                    self.start_reload(&session);
                    // The election tries again by itself, and must not wait for a plugin that it may not need.
                    if !was_not_sent(&error) || channel == Channel::Lease {
                        return Err(errors::of_client(&error));
                    }
                }
                Err(error) => return Err(errors::of_client(&error)),
            }
            session = self.reload(&session).await?;
            may_reload = false;
        }
    }

    /// Gives a session that is newer than `stale`.
    async fn reload(&self, stale: &Arc<Session>) -> anyhow::Result<Arc<Session>> {
        self.start_reload(stale);
        Ok(self.current.subscribe().wait_for(|current| !Arc::ptr_eq(current, stale)).await?.clone())
    }

    /// Replaces `stale` once, however many callers ask, and whether or not they wait for it.
    fn start_reload(&self, stale: &Arc<Session>) {
        let Some(credentials) = self.credentials.clone() else { return };
        if stale.is_being_replaced.swap(true, Ordering::Relaxed) {
            return;
        }
        let (stale, current) = (stale.clone(), self.current.clone());
        tokio::spawn(async move {
            if let Some(reloaded) = stale.reloaded {
                sleep(RELOAD_INTERVAL.saturating_sub(reloaded.elapsed())).await;
            }
            current.send_replace(stale.successor(credentials).await);
        });
    }
}

impl Session {
    fn new(config: Config, login: Result<Login, String>, reloaded: Option<Instant>) -> Arc<Self> {
        Arc::new(Self { config, login, reloaded, is_being_replaced: AtomicBool::new(false) })
    }

    fn client(&self, channel: Channel) -> anyhow::Result<&kube::Client> {
        let login = self.login.as_ref().map_err(|error| anyhow!("{error}"))?;
        Ok(match channel {
            Channel::Requests => &login.requests,
            Channel::Watches => &login.watches,
            Channel::Lease => &login.lease,
        })
    }

    fn needs_login(&self) -> bool {
        self.login.as_ref().map_or(true, |login| login.expires.is_some_and(|at| at <= Timestamp::now()))
    }

    fn is_older_than(&self, age: Duration) -> bool {
        self.reloaded.is_none_or(|at| at.elapsed() >= age)
    }

    async fn successor(&self, credentials: Credentials) -> Arc<Self> {
        let mut config = self.config.clone();
        match blocking(move || credentials.load()).await {
            Ok(loaded) if loaded.cluster_url == config.cluster_url => config = loaded,
            // What the stores hold of one cluster must never decide a write to another.
            Ok(_) => tracing::warn!("The kubeconfig now names another server, which takes a restart"),
            Err(error) => tracing::warn!(error, "Cannot load the configuration again, so the last one is kept"),
        }
        let copy = config.clone();
        let mut login = blocking(move || Login::new(copy)).await;
        if let (Err(error), Ok(last)) = (&login, &self.login) {
            tracing::warn!(error, "Cannot log in again, so the last credentials are kept");
            login = Ok(last.clone());
        }
        Self::new(config, login, Some(Instant::now()))
    }
}

/// Runs `work` off the runtime's only thread, which renews the Lease.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> Result<T, String> {
    spawn_blocking(work).await.context("the login failed").flatten().map_err(|error| format!("{error:#}"))
}

/// HTTP/2 promises this of a stream beyond a GOAWAY's last, and of a refused one. hyper cancels what it has not sent.
fn was_not_processed(error: &kube::Error) -> bool {
    if let Some(error) = cause::<h2::Error>(error).filter(|error| error.is_remote()) {
        let reason = if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
        return error.reason() == Some(reason);
    }
    cause::<hyper::Error>(error).is_some_and(hyper::Error::is_canceled)
}

/// Whether the request failed for want of a connection or of a token.
fn was_not_sent(error: &kube::Error) -> bool {
    cause::<legacy::Error>(error).is_some_and(legacy::Error::is_connect)
        || cause::<kube::client::AuthError>(error).is_some()
}
