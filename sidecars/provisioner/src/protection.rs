//! The finalizers that keep a snapshot or a claim in place while a new volume is filled from it.

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, ensure};
use outrigger_common::{
    cluster::{
        Accept, Key, Object, ObjectMeta,
        api::{Api, ApiError, Encoded, Selector, Subresource},
        events::ObjectReference,
        finalizers,
        queue::{Outcome, Queue},
    },
    driver::ControllerRpc,
    snapshot::names::MANAGED_BY,
    storage::{PersistentVolume, PersistentVolumeClaim},
    text,
};
use serde_json::Value;

use crate::{
    context::Context,
    intent::{
        Intent, Naming,
        source::{Content, Snapshot, SourceKind},
    },
    options::Options,
    records::index,
    scope::provisioner_of,
};

/// Puts the finalizer on a source.
pub async fn protect(api: &Api, kind: SourceKind, source: &ObjectMeta) -> anyhow::Result<()> {
    if source.has_finalizer(kind.finalizer()) {
        return Ok(());
    }
    let add = |raw: &mut Value| raw["metadata"]["uid"] == source.uid && finalizers::set_in(raw, kind.finalizer(), true);
    match api.edit(kind.object(), &source.key(), Subresource::None, add).await {
        // Roles written before this finalizer existed cannot update snapshots.
        Err(error) if kind == SourceKind::Snapshot && error.is_forbidden() => {}
        outcome => {
            let protected = outcome.context("cannot add its finalizer")?.context("it has just been deleted")?;
            ensure!(protected.meta()?.uid == source.uid, "it has just been replaced");
        }
    }
    Ok(())
}

/// One [`Releaser`] for each kind of source that the driver can use.
#[derive(Clone)]
pub struct Releasers(Vec<Arc<Releaser>>);

impl Releasers {
    pub fn new(context: &Arc<Context>, options: &Options) -> Self {
        let kinds = [
            (SourceKind::Clone, ControllerRpc::CloneVolume, "cloning", "release-claim"),
            (SourceKind::Snapshot, ControllerRpc::CreateDeleteSnapshot, "snapshots", "release-snapshot"),
        ];
        let releaser = |(kind, _, name, operation)| {
            let queue = Queue::new(name, operation, options.cloning_workers, options.common.backoff);
            Arc::new(Releaser { kind, queue, context: context.clone(), naming: options.volumes.naming.clone() })
        };
        Self(kinds.into_iter().filter(|(_, rpc, ..)| context.capabilities.can(*rpc)).map(releaser).collect())
    }

    pub fn start(&self, sweep_interval: Duration) {
        for releaser in &self.0 {
            let Context { term, claims, .. } = &*releaser.context;
            term.work(&releaser.queue, releaser, Releaser::reconcile);
            term.retry_on_recovery(claims, &releaser.queue);
            if releaser.kind == SourceKind::Snapshot && !sweep_interval.is_zero() {
                term.spawn(releaser.clone().sweep(sweep_interval));
            }
        }
    }

    /// Has the source's finalizer removed, if nothing needs it any longer.
    pub fn enqueue(&self, kind: SourceKind, source: &Key) {
        for releaser in self.0.iter().filter(|releaser| releaser.kind == kind) {
            releaser.queue.enqueue(source);
        }
    }

    pub fn enqueue_source_of(&self, intent: &Intent) {
        if let Some(source) = &intent.source {
            self.enqueue(source.kind, &source.object.as_str().into());
        }
    }
}

/// Removes one kind of finalizer from the sources that nothing is filled from any longer.
struct Releaser {
    kind: SourceKind,
    queue: Arc<Queue>,
    context: Arc<Context>,
    naming: Naming,
}

impl Releaser {
    async fn reconcile(self: Arc<Self>, key: Key) -> Outcome {
        // A claim keeps its finalizer until it is deleted, which spares each clone two updates.
        if self.kind == SourceKind::Clone
            && !self.context.claims.get(key.as_str()).is_some_and(|claim| claim.is_deleting_clone_source)
        {
            return Outcome::Idle;
        }
        let Err(error) = self.release(&key).await else { return Outcome::Idle };
        if self.kind == SourceKind::Snapshot && error.downcast_ref().is_some_and(ApiError::is_forbidden) {
            return Outcome::Idle;
        }
        tracing::warn!(err = text::with_causes(&*error), "Cannot remove the finalizer");
        Outcome::Retry
    }

    async fn release(&self, key: &Key) -> anyhow::Result<()> {
        let (Context { term, claims, .. }, kind) = (&*self.context, self.kind);
        let Some(source) = term.api.get_raw(kind.object(), key).await? else { return Ok(()) };
        let meta = source.meta()?;
        if !meta.has_finalizer(kind.finalizer()) || !self.is_ours(&source).await? {
            return Ok(());
        }
        let mut reason = self.reason_in_use(&meta);
        if reason.is_none() {
            let Some(synced) = term.unless_closing(claims.sync(|_| self.reason_in_use(&meta))).await else {
                return Ok(());
            };
            reason.clone_from(&*synced?);
        }
        if let Some(reason) = reason {
            if meta.is_deleting() {
                let (uid, version) = (meta.uid, meta.resource_version);
                let object = ObjectReference { kind: kind.object(), key: key.clone(), uid, version };
                term.events.warning(&object, "SourceInUse", &format!("It is not deleted yet, because {reason}"));
            }
            return Ok(());
        }
        let remove =
            |raw: &mut Value| self.reason_in_use(&meta).is_none() && finalizers::set_in(raw, kind.finalizer(), false);
        term.api.edit(kind.object(), key, Subresource::None, remove).await?;
        Ok(())
    }

    /// Only the source's own driver, on its own node, has the journal that may still need it. A source whose PV or
    /// content is gone can fill nothing, so it goes by its annotation, or else to any provisioner.
    async fn is_ours(&self, source: &Encoded<'_>) -> Result<bool, ApiError> {
        let (api, scope) = (&self.context.term.api, &self.context.scope);
        if self.kind == SourceKind::Clone {
            let claim: PersistentVolumeClaim = source.decode()?;
            let name = claim.spec.volume_name.as_str();
            let volume = if name.is_empty() { None } else { api.get::<PersistentVolume>(&name.into()).await? };
            return Ok(match volume {
                Some(volume) => scope.has_our_source(&volume) && scope.is_on_this_node(&volume),
                None => provisioner_of(&claim).is_none_or(|name| scope.is_our_name(name)),
            });
        }
        let Some(name) = source.decode::<Snapshot>()?.content() else { return Ok(true) };
        let Some(content) = api.get::<Content>(&name).await? else { return Ok(true) };
        let nodes = scope.local.as_ref().zip(content.metadata.labels.get(MANAGED_BY));
        Ok(scope.is_our_name(content.driver()) && nodes.is_none_or(|(local, node)| local.name == *node))
    }

    /// Says what still needs the source. A journal entry counts, because the driver may need it for a repeated call.
    fn reason_in_use(&self, meta: &ObjectMeta) -> Option<String> {
        let Context { claims, volumes, journal, .. } = &*self.context;
        let source = &meta.key();
        // No copy begins from a source that is being deleted, so the two would wait for each other for ever.
        let came_too_late = |claim: &Key| {
            let created = claims.get(claim.as_str()).and_then(|record| record.created);
            meta.is_deleting() && created > meta.deletion_timestamp
        };
        let has_volume = |claim: &Key| {
            let waiting = claims.get(claim.as_str()).and_then(|record| record.waiting);
            let name = waiting.and_then(|claim| self.naming.name(&claim.metadata.uid).ok());
            name.is_some_and(|name| volumes.get(&name).is_some())
        };
        if let Some(claim) = claims
            .lookup(&index::source(self.kind, source))
            .iter()
            .find(|claim| !has_volume(claim) && !came_too_late(claim))
        {
            return Some(format!("the pending claim {claim} is to be filled from it"));
        }
        let volume = journal.find_volume(|intent| {
            intent.source.as_ref().is_some_and(|it| it.kind == self.kind && it.object == source.as_str())
        })?;
        Some(format!("the driver may still be filling the volume {volume} from it"))
    }

    /// Finds the finalizers that a crash, or a claim that went unseen, has left. Snapshots are not watched.
    async fn sweep(self: Arc<Self>, interval: Duration) {
        let api = self.context.term.api.accepting(Accept::Metadata);
        loop {
            let check = |snapshot: &Encoded| {
                if let Some(meta) = snapshot.meta().ok().filter(|meta| meta.has_finalizer(self.kind.finalizer())) {
                    self.queue.enqueue(&meta.key());
                }
            };
            if let Err(error) = api.list(Snapshot::KIND, &Selector::default(), check).await {
                tracing::debug!(err = %error, "Skipping the sweep of snapshots");
            }
            tokio::time::sleep(interval).await;
        }
    }
}
