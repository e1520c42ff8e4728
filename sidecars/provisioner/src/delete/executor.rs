//! Carries out the steps that [`next`] decides on.

use std::{
    collections::HashSet,
    sync::{
        Arc, Once,
        atomic::{AtomicI32, Ordering},
    },
    time::Duration,
};

use anyhow::Context as _;
use jiff::Timestamp;
use metrics::gauge;
use outrigger_common::{
    cluster::{
        Interner, Key, Object,
        api::{ApiError, Encoded, Patch, Selector, Subresource},
        finalizers,
        queue::{Outcome, PerKey, Queue},
        secrets::Secret,
        store::{Change, Store},
    },
    driver::ControllerRpc,
    migration::{self, Resolved, VolumeIdentity},
    storage::{PersistentVolume, PersistentVolumeClaim},
    text,
};
use outrigger_proto::csi::DeleteVolumeRequest;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    attachments::Attachment,
    next::{Done, Observed, Report, State, Step, is_same_request, next},
    report::report,
    secret,
};
use crate::{
    context::Context,
    options::Options,
    orphan::{Orphan, no_expiry_patch},
    records::{Alias, FINALIZER, PvAction, VolumeRecord, index},
};

pub struct Deleter {
    pub queue: Arc<Queue>,
    context: Arc<Context>,
    delete_orphans_after: Option<Duration>,
    attachments: Arc<Store<Attachment>>,
    /// Only deletes need the VolumeAttachments, and their list would slow the first claims.
    watch_attachments: Once,
    states: PerKey<State>,
    /// The orphans that were seen in use, and whose expiry is not turned off yet. The other object may be gone by now.
    orphans_in_use: Mutex<HashSet<Key>>,
    /// How many orphans this term has added to the gauge, which outlives it.
    orphans: AtomicI32,
}

/// What a step has found out or done.
type Update = Box<dyn FnOnce(&mut Observed) + Send>;

impl Deleter {
    pub fn new(context: &Arc<Context>, options: &Options) -> Self {
        let (scope, nodes) = (context.scope.clone(), Interner::default());
        let attachments =
            Store::new(move |attachment| Attachment::of(attachment, &scope, &nodes)).indexed(Attachment::index_keys);
        gauge!("csi_sidecar_orphan_volumes").increment(0);
        Self {
            queue: Queue::new("volumes", "delete", options.workers, options.common.backoff),
            context: context.clone(),
            delete_orphans_after: options.delete_orphans_after,
            attachments: attachments.into(),
            watch_attachments: Once::new(),
            states: PerKey::default(),
            orphans_in_use: Mutex::default(),
            orphans: AtomicI32::new(0),
        }
    }

    pub fn start(self: &Arc<Self>) {
        let term = &self.context.term;
        term.work(&self.queue, self, Self::reconcile);
        term.retry_on_recovery(&self.attachments, &self.queue);
        term.retry_on_recovery(&self.context.volumes, &self.queue);
    }

    pub fn volume_changed(&self, Change { key, old, new }: &Change<VolumeRecord>) {
        let [old_action, new_action] = [old, new].map(|record| record.as_ref()?.action.as_deref());
        match (old_action, new_action) {
            (None, None) => {}
            (Some(PvAction::Delete(old)), Some(PvAction::Delete(new))) if is_same_request(old, new) => {
                self.queue.enqueue(key);
            }
            _ => self.queue.enqueue_now(key),
        }
        // A restore of etcd can bring the PV back, after a repeated call has made its volume again.
        if old_action.is_some() && !matches!(new_action, Some(PvAction::Delete(_))) {
            self.states.update(key, |state| state.deleted_uid = None);
        }
        for id in [old, new].into_iter().filter_map(|record| record.as_ref()?.id) {
            self.enqueue_dependents(&index::volume(id), key);
        }
        if let Some(new) = new {
            for index_key in new.id.map(index::volume).into_iter().chain([index::claim(new.claim_name)]) {
                self.spare_orphans(&index_key, Some((key, new)));
            }
        }
        if !matches!(new_action, Some(PvAction::Orphan(orphan)) if orphan.deletable_since.is_some()) {
            self.orphans_in_use.lock().remove(key);
        }
        let [was_orphan, is_orphan] = [old, new].map(|it| i32::from(it.as_ref().is_some_and(VolumeRecord::is_orphan)));
        if was_orphan != is_orphan {
            self.orphans.fetch_add(is_orphan - was_orphan, Ordering::Relaxed);
            gauge!("csi_sidecar_orphan_volumes").increment(is_orphan - was_orphan);
        }
    }

    /// Ends the expiry of the orphans under `index_key`, because a claim, or else the PV `user`, may use their data.
    pub fn spare_orphans(&self, index_key: &Key, user: Option<(&Key, &VolumeRecord)>) {
        let volumes = &self.context.volumes;
        for name in volumes.lookup(index_key) {
            let Some(orphan) = volumes.get(name.as_str()).filter(|it| it.is_orphan() && it.is_deletable) else {
                continue;
            };
            if user.is_none_or(|(key, user)| *key != name && user.may_share_data(&orphan)) {
                self.queue.enqueue(&name);
                self.orphans_in_use.lock().insert(name);
            }
        }
    }

    /// Whether a cached PV or claim may use the orphan's data, or one that has gone since did.
    fn is_orphan_in_use(&self, key: &Key, record: &VolumeRecord) -> bool {
        let Context { claims, volumes, .. } = &*self.context;
        let Some(PvAction::Orphan(orphan)) = record.action.as_deref().filter(|_| record.is_deletable) else {
            return false;
        };
        let sharers = volumes.collect(|name, other| (name != key && other.may_share_data(record)).then_some(()));
        let mut in_use = self.orphans_in_use.lock();
        if !sharers.is_empty() || claims.get(orphan.claim.as_str()).is_some() {
            in_use.insert(key.clone());
        }
        in_use.contains(key)
    }

    fn attachment_changed(&self, change: &Change<Attachment>) {
        let Some(Attachment { volume, .. }) = &change.old else { return };
        if self.attachments.has_any(volume) {
            return;
        }
        let record = self.context.volumes.get(volume.as_str());
        if record.as_ref().is_some_and(VolumeRecord::is_to_be_deleted) {
            self.queue.enqueue(volume);
        }
        let index_key = record.and_then(|record| record.id).map_or_else(|| volume.clone(), index::volume);
        self.enqueue_dependents(&index_key, volume);
    }

    /// Enqueues the released and orphan PVs of one volume, after a change to its PV `changed`.
    fn enqueue_dependents(&self, index_key: &Key, changed: &Key) {
        for name in self.context.volumes.lookup(index_key).iter().filter(|name| *name != changed) {
            self.queue.enqueue(name);
        }
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Outcome {
        let (context, mut state, started) = (&self.context, self.states.get(&key), Instant::now());
        let record = context.volumes.get(key.as_str());
        let id = record.as_ref().and_then(|record| record.id);
        let mut observed = Observed {
            now: Timestamp::now(),
            delete_orphans_after: self.delete_orphans_after,
            may_patch: context.may_patch_volumes(),
            driver_attaches: context.capabilities.can(ControllerRpc::PublishUnpublishVolume),
            is_gone: record.is_none(),
            action: record.as_ref().and_then(|record| record.action.clone()),
            ..Observed::default()
        };
        let mut secret = Secret::default();
        let outcome = loop {
            observed.is_in_use = record.as_ref().is_some_and(|record| self.is_orphan_in_use(&key, record));
            let update = match next(&observed, &mut state) {
                Step::Finish(outcome, ending) => {
                    self.set_held(
                        &key,
                        record.as_ref(),
                        matches!(ending, Some(Report::Held(_) | Report::Detaching(_))),
                    );
                    if let Some(ending) = ending {
                        report(&context.term.events, observed.action.as_deref(), &mut state, ending, started);
                    }
                    break outcome;
                }
                // A shutdown waits for a call to the driver and for what follows it, but not for the reads before one.
                step @ (Step::ReadSecret(_) | Step::FindHolders { .. } | Step::ReadPv | Step::ReadClaim(_)) => {
                    let read = context.term.unless_closing(Box::pin(self.carry_out(step, &key, id, &mut secret)));
                    let Some(update) = read.await else { break Outcome::Idle };
                    update
                }
                step => Box::pin(self.carry_out(step, &key, id, &mut secret)).await,
            };
            match update {
                Ok(update) => update(&mut observed),
                Err(error) => observed.failure = Some(text::with_causes(&*error)),
            }
        };
        self.states.set(&key, state);
        outcome
    }

    fn set_held(&self, key: &Key, record: Option<&VolumeRecord>, is_held: bool) {
        let held = &self.context.held_volumes;
        if let Some(record) = record.filter(|_| is_held) {
            held.lock().insert(key.clone());
            self.context.wake_claim(record.claim_name);
        } else {
            held.lock().remove(key);
        }
    }

    async fn carry_out(
        self: &Arc<Self>,
        step: Step<'_>,
        key: &Key,
        id: Option<VolumeIdentity>,
        secret: &mut Secret,
    ) -> anyhow::Result<Update> {
        let (context, api) = (&*self.context, &self.context.term.api);
        let done = match step {
            Step::ReadSecret(volume) => {
                *secret = self.read_secret(volume).await?;
                return Ok(Box::new(|observed| observed.has_read_secret = true));
            }
            Step::FindHolders { attachments } => return self.find_holders(key, id, attachments).await,
            Step::ReadPv => {
                let volume = context.volumes.fetch(api, key).await.context("cannot read the PV")?;
                let action = volume.and_then(|volume| context.scope.volume(volume)?.action);
                return Ok(Box::new(|observed| observed.live_action = Some(action)));
            }
            Step::ReadClaim(claim) => {
                let claim = api.get::<PersistentVolumeClaim>(&claim).await.context("cannot read the claim")?;
                return Ok(Box::new(|observed| observed.claim = Some(claim)));
            }
            Step::DeleteVolume(volume) => {
                let Resolved { csi, origin, .. } = migration::resolve(volume.clone())?;
                let secrets = std::mem::take(secret).into_request_field();
                let request = DeleteVolumeRequest { volume_id: csi.volume_handle, secrets };
                context.driver.call(origin, request).await.context("DeleteVolume failed")?;
                context.refresh_capacity("", volume.spec.affinity());
                Done::DeletedVolume
            }
            Step::DeletePv(PersistentVolume { metadata: meta, .. }) => {
                if meta.has_finalizer(FINALIZER) {
                    api.delete(PersistentVolume::KIND, key, &meta.uid, None).await?;
                } else {
                    context.volumes.delete(api, key, &meta.uid, None).await?;
                }
                Done::DeletedPv
            }
            Step::AddFinalizer { uid, finalizers } => {
                let is_released = context.volumes.get(key.as_str()).is_some_and(|record| record.is_to_be_deleted());
                let has_failed_before = self.states.get(key).undeleted.is_some();
                match self.patch(key, &finalizers::add(PersistentVolume::KIND, uid, finalizers, FINALIZER)).await {
                    // Upstream deletes a released PV's volume without the finalizer, so a webhook must not stop that.
                    Err(error) if is_released && (error.is_forbidden() || error.is_invalid() || has_failed_before) => {
                        Done::RefusedFinalizer
                    }
                    done => done?,
                }
            }
            Step::RemoveFinalizer { uid } => {
                self.patch(key, &Patch::Strategic(finalizers::remove_strategic(uid, FINALIZER))).await?
            }
            Step::RemoveFinalizerIfRetained => {
                let remove = |record: &VolumeRecord| match record.action.as_deref()? {
                    PvAction::RemoveFinalizer { uid } => Some(finalizers::remove_strategic(uid, FINALIZER)),
                    _ => None,
                };
                context.volumes.patch_with_retry(api, key, Subresource::None, remove).await?;
                Done::Patched
            }
            Step::RemoveFinalizerIfUnreleased => {
                let remove = |record: &VolumeRecord| match record.action.as_deref()? {
                    PvAction::Unreleased(volume) => Some(finalizers::remove_strategic(&volume.metadata.uid, FINALIZER)),
                    _ => None,
                };
                if !context.volumes.patch_with_retry(api, key, Subresource::None, remove).await? {
                    return Ok(Box::new(|observed| observed.action = None));
                }
                Done::Patched
            }
            Step::ExpireOrphan(orphan) => self.patch_orphan(key, orphan, &orphan.expiry_patch(FINALIZER)).await?,
            Step::DisableOrphanExpiry(orphan) => self.patch_orphan(key, orphan, &no_expiry_patch()).await?,
            Step::Finish(..) => return Ok(Box::new(|_| {})),
        };
        Ok(Box::new(move |observed| observed.done = Some(done)))
    }

    async fn read_secret(&self, volume: &PersistentVolume) -> anyhow::Result<Secret> {
        let context = &self.context;
        context.require(ControllerRpc::CreateDeleteVolume)?;
        let class = context.classes.get(secret::class_name(volume));
        let reference = secret::reference(volume, class.as_deref(), context.scope.plugin)?;
        match context.term.read_secret(reference.as_ref(), &self.queue, &volume.metadata.key()).await {
            // A namespace's Secrets go with its claims, and the driver may not need one to delete.
            Err(error) if error.is_out_of_reach() => {
                if self.states.get(&volume.metadata.key()).undeleted.is_none() {
                    tracing::warn!(err = %error, "Deleting the volume without its secret");
                }
                Ok(Secret::default())
            }
            // Without its Secret, a call could succeed in the wrong account.
            secret => Ok(secret?),
        }
    }

    async fn find_holders(
        self: &Arc<Self>,
        key: &Key,
        id: Option<VolumeIdentity>,
        attached: bool,
    ) -> anyhow::Result<Update> {
        let volumes = &self.context.volumes;
        let elsewhere = self.aliases_on_other_nodes(key, id).await?;
        let mut was_kept = false;
        let find_aliases = volumes.sync(|volumes| {
            was_kept = !volumes.get(key.as_str()).is_some_and(|volume| volume.is_to_be_deleted());
            [aliases(volumes, key, id), elsewhere].concat()
        });
        if !attached {
            let aliases = Some(find_aliases.await?);
            return Ok(Box::new(move |observed| (observed.aliases, observed.was_kept_at_sync) = (aliases, was_kept)));
        }
        self.watch_attachments.call_once(|| self.context.term.watch(&self.attachments, self, Self::attachment_changed));
        let (aliases, mut attachments) =
            tokio::try_join!(find_aliases, self.attachments.sync(|it| attached_as(it, key, id, &[])))?;
        if !aliases.is_empty() {
            attachments = self.attachments.sync(|it| attached_as(it, key, id, &aliases)).await?;
        }
        Ok(Box::new(move |observed| {
            (observed.aliases, observed.attachments) = (Some(aliases), Some(attachments));
            observed.was_kept_at_sync = was_kept;
        }))
    }

    /// With `--node-deployment` the store lacks other nodes' PVs. A PV without affinity may name one of their volumes.
    async fn aliases_on_other_nodes(&self, key: &Key, id: Option<VolumeIdentity>) -> anyhow::Result<Vec<Alias>> {
        let Context { scope, volumes, term, .. } = &*self.context;
        let action = volumes.get(key.as_str()).and_then(|record| record.action);
        let has_no_affinity = matches!(action.as_deref(), Some(PvAction::Delete(it)) if it.spec.affinity().is_empty());
        let mut found = Vec::new();
        if !has_no_affinity || id.is_none() || scope.local.as_ref().is_none_or(|local| local.segment.is_none()) {
            return Ok(found);
        }
        let mut outcome = Ok(());
        let check = |object: &Encoded| match object.object::<PersistentVolume>() {
            Ok(other) if scope.has_our_source(&other) && !scope.is_on_this_node(&other) => {
                let name = other.metadata.key();
                if VolumeIdentity::of(scope.plugin, other).zip(id).is_some_and(|(theirs, ours)| theirs.may_equal(ours))
                {
                    found.push(Alias { name, is_to_be_deleted: false });
                }
            }
            Ok(_) => {}
            Err(error) => outcome = Err(error),
        };
        term.api
            .accepting(PersistentVolume::ACCEPT)
            .list(PersistentVolume::KIND, &Selector::default(), check)
            .await
            .and(outcome)
            .context("cannot list PVs")?;
        Ok(found)
    }

    async fn patch(&self, key: &Key, patch: &Patch) -> Result<Done, ApiError> {
        self.context.volumes.patch(&self.context.term.api, key, Subresource::None, patch).await?;
        Ok(Done::Patched)
    }

    /// Sends `patch` only while the PV is still the orphan that was seen.
    async fn patch_orphan(&self, key: &Key, orphan: &Orphan, patch: &Value) -> anyhow::Result<Done> {
        let is_same =
            |record: &VolumeRecord| matches!(record.action.as_deref(), Some(PvAction::Orphan(it)) if it == orphan);
        let change = |record: &VolumeRecord| is_same(record).then(|| patch.clone());
        let is_patched = self.context.volumes.patch_with_retry(&self.context.term.api, key, Subresource::None, change);
        anyhow::ensure!(is_patched.await?, "the orphan has changed");
        Ok(Done::Patched)
    }
}

/// A replica that no longer leads reports no orphans.
impl Drop for Deleter {
    fn drop(&mut self) {
        gauge!("csi_sidecar_orphan_volumes").decrement(*self.orphans.get_mut());
    }
}

/// The PVs other than `key` that name the volume `id`.
fn aliases(volumes: &Store<VolumeRecord>, key: &Key, id: Option<VolumeIdentity>) -> Vec<Alias> {
    volumes.collect(|name, other| {
        let is_alias = id.is_some_and(|id| other.names(id)) && name != key;
        is_alias.then(|| Alias { name: name.clone(), is_to_be_deleted: other.is_to_be_deleted() })
    })
}

/// The attachments of a volume: through the PV `key`, through one of its `aliases`, or inline.
fn attached_as(
    attachments: &Store<Attachment>,
    key: &Key,
    id: Option<VolumeIdentity>,
    aliases: &[Alias],
) -> Vec<Attachment> {
    let index_keys = aliases.iter().map(|alias| alias.name.clone()).chain([key.clone()]).chain(id.map(index::volume));
    index_keys.flat_map(|it| attachments.lookup(&it)).filter_map(|name| attachments.get(name.as_str())).collect()
}
