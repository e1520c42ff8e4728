//! Starts and ends terms as the Lease comes and goes, and as the gate opens and closes.

use std::{future::pending, time::Duration};

use anyhow::anyhow;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{gate::ReadinessGate, shutdown::Stopped, term::Term};
use crate::{
    cluster::{
        api::Api,
        election::{Elector, LeaseValidity},
        events::Recorder,
    },
    process::{Fatal, Shutdown},
};

pub struct Leadership<P, S> {
    pub api: Api,
    pub events: Recorder,
    pub gate: ReadinessGate<P>,
    pub validity: Option<LeaseValidity>,
    pub shutdown: Shutdown,
    /// Starts the informers and queues of one term.
    pub start: S,
}

impl<P: Clone + PartialEq, S: AsyncFn(&Term, &P) -> Result<(), Fatal>> Leadership<P, S> {
    /// A leader whose gate stays closed for `gate_timeout` gives up the Lease, so that another replica can work.
    ///
    /// Returns after a shutdown, with the deadline for what remains to be done.
    pub async fn run(&self, elector: Option<Elector>, gate_timeout: Duration) -> Result<Instant, Fatal> {
        let Some(mut elector) = elector else { return Ok(self.serve().await?.deadline) };
        while self.shutdown.run_until_cancelled(self.campaign(&mut elector)).await.is_some() {
            let stopped = tokio::select! {
                biased;
                () = elector.hold() => Stopped::now(false),
                stopped = self.serve() => stopped?,
                () = self.gate_closed_for(gate_timeout) => {
                    tracing::warn!("The CSI driver has not reconnected; giving up the Lease");
                    Stopped::now(true)
                }
            };
            if stopped.is_drained {
                elector.release(stopped.deadline).await;
            } else {
                elector.step_down();
            }
            if self.shutdown.is_cancelled() {
                return Ok(stopped.deadline);
            }
        }
        Ok(Stopped::now(true).deadline)
    }

    /// Tries for the Lease only while the gate is open, so that a replica without a driver never becomes the leader.
    async fn campaign(&self, elector: &mut Elector) {
        let mut gate = self.gate.clone();
        loop {
            gate.until_open().await;
            tokio::select! {
                () = elector.campaign() => return,
                () = gate.until_closed() => {}
            }
        }
    }

    async fn gate_closed_for(&self, gate_timeout: Duration) {
        let mut gate = self.gate.clone();
        loop {
            gate.until_closed().await;
            if timeout(gate_timeout, gate.until_open()).await.is_err() {
                return;
            }
        }
    }

    /// Runs term after term until a shutdown. Dropping this ends the current one at once.
    async fn serve(&self) -> Result<Stopped, Fatal> {
        let mut gate = self.gate.clone();
        while let Some(profile) = self.shutdown.run_until_cancelled(gate.until_open()).await {
            let (set_open, is_open) = watch::channel(true);
            let (term, _ends_the_term) = Term::begin(&self.api, &self.events, self.validity.clone(), is_open);
            let start = async {
                (self.start)(&term, &profile).await?;
                tracing::info!("Started");
                pending().await
            };
            let profile_changes = async {
                loop {
                    match gate.next().await {
                        Some(next) if next != profile => return,
                        next => set_open.send_replace(next.is_some()),
                    };
                }
            };
            tokio::select! {
                () = self.shutdown.cancelled() => {}
                () = profile_changes => {}
                failure = start => return failure,
                () = term.until_panicked() => return Err(anyhow!("a bug stopped an informer or another background task").into()),
            }
            let stopped = term.drain().await;
            if self.shutdown.is_cancelled() {
                return Ok(stopped);
            }
        }
        Ok(Stopped::now(true))
    }
}
