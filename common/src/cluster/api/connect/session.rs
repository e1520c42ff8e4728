//! One load of the configuration with its login, and how the next load replaces it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context;
use jiff::Timestamp;
use kube::Config;
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{credentials::Credentials, login::Login};
use crate::retry::LastError;

/// The least time between two reloads, so that a login that is always refused does not run its plugin in a loop.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

pub struct Session {
    config: Config,
    /// An error until a login has succeeded. After that, a reload that fails keeps the login before it.
    pub login: Result<Login, String>,
    /// `None` for the load at the start.
    reloaded: Option<Instant>,
    is_being_replaced: AtomicBool,
    /// What has gone wrong in the reloads up to this one.
    last_error: Mutex<LastError>,
}

impl Session {
    pub fn new(config: Config, login: Result<Login, String>, reloaded: Option<Instant>) -> Arc<Self> {
        Arc::new(Self {
            config,
            login,
            reloaded,
            is_being_replaced: AtomicBool::new(false),
            last_error: Mutex::default(),
        })
    }

    /// Checks all of the configuration but an exec plugin, which is left for the first reload to run.
    pub async fn first(credentials: Credentials) -> anyhow::Result<Arc<Self>> {
        let load = move || {
            let config = credentials.load()?;
            let mut without_plugin = config.clone();
            let plugin = without_plugin.auth_info.exec.take();
            let login = Login::new(without_plugin)?;
            let login = if plugin.is_none() { Ok(login) } else { Err("the exec plugin has not run".into()) };
            Ok(Self::new(config, login, None))
        };
        spawn_blocking(load).await?
    }

    /// Whether the login is missing or has expired, and it is not too soon to try again.
    pub fn is_due(&self) -> bool {
        let is_valid = self.login.as_ref().is_ok_and(|login| login.expires.is_none_or(|at| Timestamp::now() < at));
        !is_valid && self.is_older_than(RELOAD_INTERVAL)
    }

    pub fn server(&self) -> &http::Uri {
        &self.config.cluster_url
    }

    pub fn default_namespace(&self) -> &str {
        &self.config.default_namespace
    }

    pub fn is_older_than(&self, age: Duration) -> bool {
        self.reloaded.is_none_or(|at| at.elapsed() >= age)
    }

    /// Puts a new session in `current`: once, however many callers ask, and whether or not they wait for it.
    pub fn replace(self: &Arc<Self>, credentials: &Credentials, current: &watch::Sender<Arc<Self>>) {
        if !self.is_being_replaced.swap(true, Ordering::Relaxed) {
            let (this, credentials, current) = (self.clone(), credentials.clone(), current.clone());
            tokio::spawn(async move { current.send_replace(this.reload(credentials).await) });
        }
    }

    async fn reload(&self, credentials: Credentials) -> Arc<Self> {
        if let Some(reloaded) = self.reloaded {
            sleep(RELOAD_INTERVAL.saturating_sub(reloaded.elapsed())).await;
        }
        let mut config = self.config.clone();
        let mut problems = Vec::new();
        match blocking(move || credentials.load()).await {
            Ok(loaded) if loaded.cluster_url == config.cluster_url => config = loaded,
            // What the stores hold of one cluster must never decide a write to another.
            Ok(_) => problems.push(("configuration", "it now names another server, which takes a restart".into())),
            Err(error) => problems.push(("configuration", error)),
        }
        let copy = config.clone();
        let mut login = blocking(move || Login::new(copy)).await;
        if let (Err(error), Ok(last)) = (&login, &self.login) {
            problems.push(("login", error.clone()));
            login = Ok(last.clone());
        }
        let next = Self::new(config, login, Some(Instant::now()));
        if !problems.is_empty() {
            let mut last_error = std::mem::take(&mut *self.last_error.lock());
            for (what, error) in problems.iter().filter(|(_, error)| last_error.is_new(error)) {
                tracing::warn!(error, "Cannot renew the {what}, so the last one is kept");
            }
            *next.last_error.lock() = last_error;
        }
        next
    }
}

/// Runs `work` off the runtime's only thread, which renews the Lease.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> Result<T, String> {
    spawn_blocking(work).await.context("the login failed").flatten().map_err(|error| format!("{error:#}"))
}
