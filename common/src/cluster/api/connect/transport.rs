//! Sends a request on the current login. Sends it again if the API server never processed it, or refused the login.

use std::{io::IsTerminal, sync::Arc, time::Duration};

use anyhow::anyhow;
use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use hyper_util::client::legacy;
use kube::client::Body;
use tokio::sync::watch;

use super::{
    credentials::Credentials,
    errors::{self, cause},
    session::Session,
};

const MAX_RESENDS: u32 = 10;
/// A failed connection is far more often an outage than a rotated certificate, so it seldom causes a reload.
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

impl Channel {
    fn client(self, session: &Session) -> anyhow::Result<&kube::Client> {
        let login = session.login.as_ref().map_err(|error| anyhow!("{error}"))?;
        Ok(match self {
            Self::Requests => &login.requests,
            Self::Watches => &login.watches,
            Self::Lease => &login.lease,
        })
    }
}

/// The connections to the API server, and the login that they share.
pub struct Transport {
    /// `None` for a client that a test supplied, which is never reloaded.
    credentials: Option<Credentials>,
    user_agent: HeaderValue,
    current: watch::Sender<Arc<Session>>,
}

impl Transport {
    /// Loads the configuration, and fails if it cannot be used. An exec plugin's failure fails only requests.
    pub async fn connect(credentials: Credentials, user_agent: &str) -> anyhow::Result<Self> {
        #[cfg(feature = "testing")]
        if let Ok(client) = crate::cluster::api::mock::API_SERVER.try_get() {
            return Ok(Self::from_client(client));
        }
        let session = Session::first(credentials.clone()).await?;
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
        let login =
            super::login::Login { requests: client.clone(), watches: client.clone(), lease: client, expires: None };
        let session = Session::new(kube::Config::new(http::Uri::default()), Ok(login), None);
        Self { credentials: None, user_agent: HeaderValue::from_static("test"), current: watch::Sender::new(session) }
    }

    /// The API server's host and port, without any user name or password that its URL has. A reload never changes it.
    pub fn host(&self) -> String {
        let url = self.current.borrow().server().clone();
        let host = url.host().unwrap_or_default();
        url.port().map_or_else(|| host.into(), |port| format!("{host}:{port}"))
    }

    pub fn default_namespace(&self) -> String {
        self.current.borrow().default_namespace().into()
    }

    /// Sends `request`, whose URI is a path and a query. The caller may give up at any time.
    pub async fn send(&self, channel: Channel, request: &Request<Bytes>) -> anyhow::Result<Response<Body>> {
        let mut session = self.current.borrow().clone();
        if session.is_due() {
            session = self.reload(&session).await?;
        }
        let (mut resends, mut may_reload) = (0, self.credentials.is_some());
        loop {
            let mut attempt = request.clone().map(Body::from);
            attempt.headers_mut().insert(header::USER_AGENT, self.user_agent.clone());
            match channel.client(&session)?.send(attempt).await {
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

    fn start_reload(&self, stale: &Arc<Session>) {
        if let Some(credentials) = &self.credentials {
            stale.replace(credentials, &self.current);
        }
    }
}

/// HTTP/2 promises this of a stream beyond a GOAWAY's last, and of a refused one. hyper cancels what it has not sent.
fn was_not_processed(error: &kube::Error) -> bool {
    if let Some(error) = cause::<h2::Error>(error).filter(|error| error.is_remote()) {
        let reason = if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
        return error.reason() == Some(reason);
    }
    cause::<hyper::Error>(error).is_some_and(hyper::Error::is_canceled)
}

/// Whether the request failed for want of a connection.
fn was_not_sent(error: &kube::Error) -> bool {
    cause::<legacy::Error>(error).is_some_and(legacy::Error::is_connect)
}
