//! Starts and ends terms as the Lease and the driver come and go.

use std::{future::pending, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{Controller, Driver, Term, link::Session};
use crate::{
    cluster::{
        api::Api,
        election::{Authority, Elector},
        events::Recorder,
    },
    migration,
    process::{Fatal, Shutdown},
};

/// Within the 30 s that Kubernetes gives a pod by default, with time left to release the Lease.
const DRAIN_LIMIT: Duration = Duration::from_secs(25);

type Sessions<P> = watch::Receiver<Option<Session<P>>>;

pub struct Leadership<'a, C: Controller> {
    pub controller: &'a C,
    pub api: Api,
    pub events: Recorder,
    pub driver_name: &'a str,
    pub sessions: Sessions<C::Profile>,
    pub shutdown: Shutdown,
}

/// Whether the work had all finished when it was stopped. If not, the driver may still be busy for us.
enum Stopped {
    Drained,
    Cut,
}

impl<C: Controller> Leadership<'_, C> {
    pub async fn run(&self, elector: Option<Elector>) -> Result<(), Fatal> {
        let Some(mut elector) = elector else { return self.serve(None).await.map(drop) };
        while self.shutdown.run_until_cancelled(self.campaign(&mut elector)).await.is_some() {
            let (authority, patience) = (elector.authority(), elector.timing().lease);
            let release = tokio::select! {
                biased;
                () = elector.hold() => false,
                stopped = self.serve(Some(authority)) => matches!(stopped?, Stopped::Drained),
                () = self.driver_away_for(patience) => {
                    tracing::warn!("The CSI driver stays away; giving up the Lease");
                    true
                }
            };
            if release {
                elector.release().await;
            } else {
                elector.step_down();
            }
        }
        Ok(())
    }

    /// Only a replica whose driver is there stands for election.
    async fn campaign(&self, elector: &mut Elector) {
        let mut sessions = self.sessions.clone();
        loop {
            drop(sessions.wait_for(Option::is_some).await);
            tokio::select! {
                () = elector.campaign() => return,
                () = async { drop(sessions.wait_for(Option::is_none).await) } => {}
            }
        }
    }

    async fn driver_away_for(&self, patience: Duration) {
        let mut sessions = self.sessions.clone();
        loop {
            drop(sessions.wait_for(Option::is_none).await);
            tokio::select! {
                () = sleep(patience) => return,
                () = async { drop(sessions.wait_for(Option::is_some).await) } => {}
            }
        }
    }

    /// Runs term after term until a shutdown. Dropping this ends the current one at once.
    async fn serve(&self, authority: Option<Authority>) -> Result<Stopped, Fatal> {
        let mut sessions = self.sessions.clone();
        loop {
            let present = async { sessions.wait_for(Option::is_some).await.ok().and_then(|session| session.clone()) };
            let Some(Some(session)) = self.shutdown.run_until_cancelled(present).await else {
                return Ok(Stopped::Drained);
            };
            let (current, connection) = watch::channel(Some(session.connection));
            let replaces = migration::for_driver(self.driver_name);
            let term = Term {
                api: self.api.clone(),
                driver: Driver { name: self.driver_name.into(), replaces, connection, authority: authority.clone() },
                events: self.events.clone(),
                closing: CancellationToken::new(),
                over: CancellationToken::new(),
                workers: TaskTracker::new(),
                last_words: Arc::default(),
            };
            let _ends_the_term = term.over.clone().drop_guard();

            let start = async {
                self.controller.start(&term, &session.profile).await?;
                tracing::info!("Started");
                pending().await
            };
            let until_the_driver_differs = async {
                while sessions.changed().await.is_ok() {
                    match sessions.borrow_and_update().clone() {
                        Some(next) if next.profile != session.profile => break,
                        next => drop(current.send_replace(next.map(|next| next.connection))),
                    }
                }
            };
            tokio::select! {
                () = self.shutdown.cancelled() => return Ok(drain(&term).await),
                () = until_the_driver_differs => { drain(&term).await; }
                failure = start => return failure,
            }
        }
    }
}

async fn drain(term: &Term) -> Stopped {
    term.closing.cancel();
    term.workers.close();
    if timeout(DRAIN_LIMIT, term.workers.wait()).await.is_ok() {
        let last_words = std::mem::take(&mut *term.last_words.lock());
        let _ = timeout(Duration::from_secs(1), join_all(last_words)).await;
        return Stopped::Drained;
    }
    tracing::warn!("Work is still running after {DRAIN_LIMIT:?}; stopping it, and leaving any Lease to expire");
    Stopped::Cut
}
