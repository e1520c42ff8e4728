//! The finalizers that keep a snapshot or a claim in place while a new volume is filled from it.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use outrigger_common::{
    cluster::{
        Key, Meta, Object,
        api::{Api, Selection},
        finalizers,
        queue::{Outcome, Queue},
    },
    driver::ControllerRpc,
    text,
};
use serde_json::Value;

use crate::{
    intent::{
        Naming,
        source::{Snapshot, SourceKind},
    },
    options::Options,
    provisioner::Shared,
    records::term,
};

const UNPROTECTED: &str = "snapshots are not protected from deletion while they are restored";

pub async fn hold(api: &Api, kind: SourceKind, source: &Meta) -> anyhow::Result<()> {
    if source.has_finalizer(kind.finalizer()) {
        return Ok(());
    }
    let api = if kind == SourceKind::Snapshot { &api.if_forbidden(UNPROTECTED) } else { api };
    let add = |raw: &mut Value| raw["metadata"]["uid"] == source.uid && finalizers::set_in(raw, kind.finalizer(), true);
    match api.edit(kind.object(), &source.key(), add).await {
        // Roles written before this finalizer existed cannot update snapshots.
        Err(error) if kind == SourceKind::Snapshot && error.is_forbidden() => {}
        outcome => {
            let held = outcome.context("cannot add its finalizer")?.context("it has just been deleted")?;
            ensure!(held.decode::<Value>()?["metadata"]["uid"] == source.uid, "it has just been replaced");
        }
    }
    Ok(())
}

/// Removes one kind of finalizer from the sources that nothing is filled from any longer.
pub struct Releaser {
    kind: SourceKind,
    queue: Arc<Queue>,
    shared: Arc<Shared>,
    naming: Naming,
}

impl Releaser {
    /// One for each kind of source that the driver can use.
    pub fn all(shared: &Arc<Shared>, options: &Options) -> Vec<Arc<Self>> {
        let kinds = [
            (SourceKind::Clone, ControllerRpc::CloneVolume, "cloning", "release-claim"),
            (SourceKind::Snapshot, ControllerRpc::CreateDeleteSnapshot, "snapshots", "release-snapshot"),
        ];
        let releaser = |(kind, _, name, operation)| {
            let queue = Queue::new(name, operation, options.cloning_workers, options.common.backoff);
            Arc::new(Self { kind, queue, shared: shared.clone(), naming: options.volumes.naming.clone() })
        };
        kinds.into_iter().filter(|(_, rpc, ..)| shared.capabilities.can(*rpc)).map(releaser).collect()
    }

    pub fn start(self: &Arc<Self>, sweep_interval: Duration) {
        self.shared.term.work(&self.queue, self, Self::release);
        if self.kind == SourceKind::Snapshot && !sweep_interval.is_zero() {
            self.shared.term.spawn(self.clone().sweep(sweep_interval));
        }
    }

    pub fn consider(&self, kind: SourceKind, source: &Key) {
        if kind == self.kind {
            self.queue.nudge(source);
        }
    }

    async fn release(self: Arc<Self>, key: Key) -> Outcome {
        if self.shared.term.unless_closing(self.is_due(&key)).await != Some(true) {
            return Outcome::Idle;
        }
        let remove = |raw: &mut Value| !self.is_needed(&key) && finalizers::set_in(raw, self.kind.finalizer(), false);
        match self.shared.term.api.edit(self.kind.object(), &key, remove).await {
            Err(error) if self.kind == SourceKind::Clone || !error.is_forbidden() => {
                tracing::warn!(err = %error, "Cannot remove the finalizer");
                Outcome::Retry
            }
            _ => Outcome::Idle,
        }
    }

    /// If so, it also waits until no claim can be missing from the store.
    async fn is_due(&self, source: &Key) -> bool {
        let claims = &self.shared.claims;
        let tell =
            |cause: anyhow::Error| tracing::warn!(err = text::with_causes(&*cause), "Cannot remove the finalizer");
        claims.explaining(claims.catch_up(), tell).await;
        // A claim keeps its finalizer until it is deleted, which spares each clone two updates.
        let may_go =
            self.kind == SourceKind::Snapshot || claims.get(source.as_str()).is_some_and(|claim| claim.is_held);
        let is_due = may_go && !self.is_needed(source);
        if is_due {
            claims.explaining(claims.close_gaps(), tell).await;
        }
        is_due
    }

    /// A journal entry counts too: the driver may need the source to answer a repeated request.
    fn is_needed(&self, source: &Key) -> bool {
        let shared = &self.shared;
        let is_unfilled = |claim: Key| {
            let uid = shared
                .claims
                .get(claim.as_str())
                .and_then(|record| record.waiting)
                .map(|claim| claim.metadata.uid.clone());
            uid.and_then(|uid| shared.volumes.get(&self.naming.name(&uid).ok()?)).is_none()
        };
        shared.claims.lookup(&term::source(self.kind, source)).into_iter().any(is_unfilled)
            || shared.journal.has_any(|intent| {
                intent.source.as_ref().is_some_and(|it| it.kind == self.kind && it.object == source.as_str())
            })
    }

    /// Finds the finalizers that a crash, or a claim that went unseen, has left. Snapshots are not watched.
    async fn sweep(self: Arc<Self>, interval: Duration) {
        let api = self.shared.term.api.if_forbidden("finalizers that are left on snapshots are not swept up");
        loop {
            let check = |json: &[u8]| {
                let snapshot = serde_json::from_slice::<Snapshot>(json).ok();
                if let Some(snapshot) =
                    snapshot.filter(|snapshot| snapshot.metadata.has_finalizer(self.kind.finalizer()))
                {
                    self.queue.nudge(&snapshot.metadata.key());
                }
            };
            if let Err(error) = api.list(Snapshot::KIND, &Selection::default(), check).await {
                tracing::debug!(err = %error, "Skipping the sweep of snapshots");
            }
            tokio::time::sleep(interval).await;
        }
    }
}
