//! Deletes released volumes, and keeps the finalizer on the PVs that need it.

mod plan;

use std::{collections::HashMap, sync::Arc, time::Duration};

use anyhow::{Context, anyhow};
use jiff::Timestamp;
use metrics::{counter, histogram};
use outrigger_common::{
    cluster::{
        Key, Object,
        api::{ApiError, Part, Patch},
        events::Subject,
        finalizers,
        queue::{Outcome, Queue},
        secrets::Secret,
        store::{Access, Change, Store},
    },
    driver::ControllerRpc,
    migration::{self, Resolved},
    storage::{Attachment, Volume},
    text,
};
use outrigger_proto::csi::DeleteVolumeRequest;
use parking_lot::{Mutex, Once};
use serde_json::{Value, json};
use tokio::time::Instant;

pub use self::plan::{Chore, FINALIZER};
use crate::{journal::STALE_AFTER, options::Options, provisioner::Shared, records::VolumeRecord};

/// For a wait that an event ends.
const RECHECK: Duration = Duration::from_mins(5);

/// The PV and the node of an attachment, whatever its attacher.
type Attached = (Key, Key);

pub struct Deleter {
    pub queue: Arc<Queue>,
    shared: Arc<Shared>,
    claim_queue: Arc<Queue>,
    /// None for a driver that attaches nothing.
    attachments: Option<Arc<Store<Attached>>>,
    watching: Once,
    /// The UIDs of PVs whose volume is gone, until the PV is too.
    emptied: Mutex<HashMap<Key, String>>,
}

impl Deleter {
    pub fn new(shared: &Arc<Shared>, options: &Options, claim_queue: &Arc<Queue>) -> Arc<Self> {
        let (local, volumes) = (shared.scope.local.clone(), shared.volumes.clone());
        let reduce = move |Attachment { spec, .. }| {
            let volume = spec.source.persistent_volume_name?;
            // One node's provisioner has no use for the rest of the cluster's.
            let matters =
                local.as_ref().is_none_or(|local| local.name == spec.node_name || volumes.get(&volume).is_some());
            matters.then(|| (volume.as_str().into(), spec.node_name.as_str().into()))
        };
        let attachments = Store::new(reduce).indexed(|(volume, _): &Attached| vec![volume.clone()]);
        Arc::new(Self {
            queue: Queue::new("volumes", "delete", options.workers, options.common.backoff),
            shared: shared.clone(),
            claim_queue: claim_queue.clone(),
            attachments: shared
                .capabilities
                .can(ControllerRpc::PublishUnpublishVolume)
                .then(|| attachments.if_forbidden("no volume is deleted, because it may be attached").into()),
            watching: Once::new(),
            emptied: Mutex::default(),
        })
    }

    pub fn start(self: &Arc<Self>) {
        self.shared.term.work(&self.queue, self, Self::settle);
    }

    /// Returns once those from before the release of `volume` are known, or refused. Only deletes need them, and
    /// their list would slow the first claims.
    async fn learn_attachments(self: &Arc<Self>, volume: &Key) {
        let Some(attachments) = &self.attachments else { return };
        self.watching.call_once(|| {
            self.shared.term.watch(attachments, self, Self::attachment_changed);
            let (attachments, queue) = (attachments.clone(), self.queue.clone());
            self.shared.term.spawn(async move {
                if attachments.settled().await != Access::Ready {
                    attachments.ready().await;
                    queue.wake_all();
                }
            });
        });
        let learn = async {
            attachments.settled().await;
            attachments.keep_up_with(&self.shared.volumes, volume.as_str()).await;
        };
        attachments.explaining(learn, |cause| self.explain_wait(volume, &cause)).await;
    }

    pub fn volume_changed(&self, Change { key, old, new }: &Change<VolumeRecord>) {
        let [old_chore, new_chore] = [old, new].map(|record| record.as_ref()?.chore.as_deref());
        match (old_chore, new_chore) {
            (None, None) => {}
            (Some(Chore::Delete(old)), Some(Chore::Delete(new)))
                if (&old.spec, &old.metadata.annotations) == (&new.spec, &new.metadata.annotations) =>
            {
                self.queue.nudge(key);
            }
            _ => self.queue.wake(key),
        }
        match (old, new_chore) {
            // An earlier process may have recovered a PV that was released before this one knew it.
            (_, Some(Chore::Delete(_))) if old.is_none() || self.shared.volumes.lags() => {
                self.shared.recovered.lock().insert(key.clone());
            }
            _ if new.is_none() => {
                self.shared.recovered.lock().remove(key);
            }
            _ => {}
        }
    }

    fn attachment_changed(&self, change: &Change<Attached>) {
        if let Some((volume, _)) = &change.old
            && self.attached_to(volume).is_none()
        {
            self.nudge(volume);
        }
    }

    /// Has another look at a PV that may have been waiting.
    pub fn nudge(&self, volume: &Key) {
        if self.chore(volume).is_some() {
            self.queue.nudge(volume);
        }
    }

    fn chore(&self, volume: &Key) -> Option<Arc<Chore>> {
        self.shared.volumes.get(volume.as_str())?.chore
    }

    fn attached_to(&self, volume: &Key) -> Option<Key> {
        let attachments = self.attachments.as_ref()?;
        attachments.get(attachments.lookup(volume).first()?.as_str()).map(|(_, node)| node)
    }

    /// Returns once the stores know all that could stand in the way of a delete.
    async fn learn_obstacles(self: &Arc<Self>, key: &Key) {
        let volumes = &self.shared.volumes;
        // Another PV may name the same volume.
        volumes.explaining(volumes.catch_up(), |cause| self.explain_wait(key, &cause)).await;
        if self.chore(key).is_some_and(|chore| matches!(*chore, Chore::Delete(_))) {
            if self.shared.recovered.lock().contains(key) {
                volumes.explaining(volumes.close_gaps(), |cause| self.explain_wait(key, &cause)).await;
            }
            self.learn_attachments(key).await;
        }
    }

    fn explain_wait(&self, key: &Key, cause: &anyhow::Error) {
        if let Some(Chore::Delete(volume)) = self.chore(key).as_deref() {
            self.warn(volume, cause);
        }
    }

    fn warn(&self, volume: &Volume, error: &anyhow::Error) {
        let cause = text::with_causes(&**error);
        tracing::warn!(err = cause, "Cannot delete the volume");
        self.shared.term.events.warning(&Subject::of(volume), "VolumeFailedDelete", &cause);
    }

    async fn settle(self: Arc<Self>, key: Key) -> Outcome {
        let Some(()) = self.shared.term.unless_closing(self.learn_obstacles(&key)).await else { return Outcome::Idle };
        let Some(chore) = self.chore(&key) else {
            self.emptied.lock().remove(&key);
            return Outcome::Idle;
        };
        // While its entry stands, a PV that went would look like one that was never written.
        if let Some(entry) =
            self.shared.journal.holder(key.as_str()).filter(|_| !matches!(*chore, Chore::Protect { .. }))
        {
            self.claim_queue.wake(&entry);
            return Outcome::Wait(RECHECK);
        }
        let outcome = match &*chore {
            Chore::Protect { .. } if !self.shared.can_patch_volumes() => Ok(Outcome::Idle),
            Chore::Protect { uid, finalizers } => self.patch(&key, finalizers::add(uid, finalizers, FINALIZER)).await,
            Chore::Unprotect { uid, foreign_since } => {
                // That node's journal may still rely on the finalizer, until its entry has gone stale.
                let left = foreign_since.map(|made| STALE_AFTER - Timestamp::now().duration_since(made));
                match left.and_then(|left| Duration::try_from(left).ok()) {
                    Some(left) => Ok(Outcome::Wait(left + Duration::from_secs(1))),
                    None => self.unprotect(&key, uid).await,
                }
            }
            Chore::Delete(volume) => Box::pin(self.delete(&key, volume)).await,
        };
        outcome.unwrap_or_else(|error| {
            tracing::warn!(err = %error, "Cannot update the PV");
            Outcome::Retry
        })
    }

    async fn patch(&self, key: &Key, patch: Value) -> Result<Outcome, ApiError> {
        self.shared
            .volumes
            .patch(&self.shared.term.api, key, Part::Object, &Patch::Strategic(patch))
            .await
            .map(|_| Outcome::Idle)
    }

    /// Guarded by the version: the policy may be `Delete` again, and a PV that is being deleted takes no new finalizer.
    async fn unprotect(&self, key: &Key, uid: &str) -> Result<Outcome, ApiError> {
        let remove = |volume: &VolumeRecord| {
            matches!(volume.chore.as_deref(), Some(Chore::Unprotect { .. })).then(|| finalizers::remove(uid, FINALIZER))
        };
        self.shared.volumes.amend(&self.shared.term.api, key, Part::Object, remove).await.map(|_| Outcome::Idle)
    }

    async fn delete(&self, key: &Key, volume: &Volume) -> Result<Outcome, ApiError> {
        let (shared, meta, started) = (&self.shared, &volume.metadata, Instant::now());
        let class = [("class", volume.spec.storage_class_name.clone())];
        if self.emptied.lock().get(key) != Some(&meta.uid) {
            let obstacle = self.obstacle(key);
            if obstacle.is_none() && !plan::is_fresh(volume, Timestamp::now()) {
                shared.volumes.refresh(&shared.term.api, key).await?;
                if !self.chore(key).is_some_and(|chore| matches!(&*chore, Chore::Delete(now) if **now == *volume)) {
                    return Ok(Outcome::Idle);
                }
            }
            let failure = match obstacle {
                Some(obstacle) => Some((obstacle, Outcome::Wait(RECHECK))),
                None => self.empty(volume).await.err().map(|error| (error, Outcome::Retry)),
            };
            if let Some((error, outcome)) = failure {
                self.warn(volume, &error);
                counter!("controller_persistentvolume_delete_failed_total", &class).increment(1);
                return Ok(outcome);
            }
            self.emptied.lock().insert(key.clone(), meta.uid.clone());
            shared.refresh_capacity("", volume.spec.affinity());
        }

        if !meta.is_deleting() {
            shared.term.api.delete(Volume::KIND, key, &json!({"uid": meta.uid})).await?;
        }
        if meta.has_finalizer(FINALIZER) {
            self.patch(key, finalizers::remove(&meta.uid, FINALIZER)).await?;
        } else {
            shared.volumes.forget(key, meta.resource_version);
        }
        tracing::debug!("Deleted the volume");
        counter!("controller_persistentvolume_delete_total", &class).increment(1);
        histogram!("controller_persistentvolume_delete_duration_seconds", &class).record(started.elapsed());
        Ok(Outcome::Done("delete"))
    }

    /// Why the volume must stay for now.
    fn obstacle(&self, key: &Key) -> Option<anyhow::Error> {
        if self.attachments.as_ref().is_some_and(|attachments| attachments.access() != Access::Ready) {
            return Some(anyhow!(
                "cannot tell whether {key} is attached: the provisioner cannot list VolumeAttachments"
            ));
        }
        if let Some(node) = self.attached_to(key) {
            return Some(anyhow!("persistentvolume {key} is still attached to node {node}"));
        }
        let volumes = &self.shared.volumes;
        let identity = volumes.get(key.as_str())?.identity.filter(|_| self.shared.recovered.lock().contains(key))?;
        let holds = |other: &VolumeRecord| {
            other.identity == Some(identity) && !matches!(other.chore.as_deref(), Some(Chore::Delete(_)))
        };
        let alias = volumes.collect(|name, other| holds(other).then(|| name.clone())).pop()?;
        Some(anyhow!("the PV {alias} names the same volume"))
    }

    async fn empty(&self, volume: &Volume) -> anyhow::Result<()> {
        let shared = &self.shared;
        let Resolved { csi, origin, .. } = migration::resolve(volume.clone())?;
        shared.require(ControllerRpc::CreateDeleteVolume)?;
        let reference =
            plan::secret(volume, shared.classes.get(plan::class_name(volume)).as_deref(), shared.scope.plugin)?;
        // A namespace's Secrets go with its claims, and the driver may not need one to delete.
        let secret = Secret::read(&shared.term.api, reference.as_ref()).await.unwrap_or_else(|error| {
            tracing::warn!(err = %error, "Deleting the volume without its secret");
            Secret::default()
        });
        let request = DeleteVolumeRequest { volume_id: csi.volume_handle, secrets: secret.into_request_field() };
        shared.term.driver.call(origin, request).await.map(drop).context("DeleteVolume failed")
    }
}
