//! What users do during a soak.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::{
    books::Fate,
    state::{Soak, is_orphan},
};
use crate::api::{Object, text};

pub const NODES: u8 = 4;
const POLL_INTERVAL: Duration = Duration::from_millis(400);
const PATIENCE: Duration = Duration::from_mins(3);

/// Repeats `step` until it gives something. The API server may be away meanwhile.
pub async fn persist<T>(what: &str, step: impl AsyncFn() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    loop {
        match step().await {
            Ok(Some(found)) => return Ok(found),
            last if started.elapsed() > PATIENCE => bail!("stuck waiting for {what}: {:?}", last.err()),
            _ => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

pub async fn create(object: &Object, make: impl AsyncFn() -> Result<Object>) -> Result<()> {
    persist(&object.path, async || Ok((make().await.is_ok() || object.get().await?.is_some()).then_some(()))).await
}

pub async fn until(object: &Object, pointer: &str, value: impl Into<Value>) -> Result<Value> {
    let (value, what) = (value.into(), format!("{pointer} of {}", object.path));
    tokio::time::sleep(POLL_INTERVAL).await;
    persist(&what, async || Ok(object.get().await?.filter(|found| found.pointer(pointer) == Some(&value)))).await
}

/// A restored journal entry can bring a PV back as an orphan at once, which counts as gone.
pub async fn until_gone(object: &Object) -> Result<()> {
    tokio::time::sleep(POLL_INTERVAL).await;
    let is_gone = async || Ok(object.get().await?.is_none_or(|found| is_orphan(&found)).then_some(()));
    persist(&format!("{} to go", object.path), is_gone).await
}

pub async fn patch(object: &Object, patch: Value) -> Result<()> {
    persist(&object.path, async || object.patch(patch.clone()).await.map(|_| Some(()))).await
}

pub async fn delete(object: &Object) -> Result<()> {
    persist(&object.path, async || Ok((object.delete().await.is_ok() || object.get().await?.is_none()).then_some(())))
        .await
}

/// Without the precondition, the API server may remove an object that gets its first finalizer during the delete.
pub async fn delete_unchanged(object: &Object) -> Result<()> {
    let delete = async || {
        let Some(found) = object.get().await? else { return Ok(Some(())) };
        object.delete_at(&found["metadata"]["resourceVersion"]).await.map(Some)
    };
    persist(&object.path, delete).await
}

impl Soak<'_> {
    pub(super) async fn live(&self, slot: u64) {
        let mut random = fastrand::Rng::with_seed(self.plan.seed << 16 | slot);
        for number in (0..).take_while(|_: &u32| !self.is_over()) {
            let outcome = self.one_life(&format!("c{slot}-{number}"), &mut random).await;
            let mut tally = self.tally.lock();
            tally.lives += 1;
            tally.violations.extend(outcome.err().map(|error| format!("{error:#}")));
        }
    }

    /// Some lives are cut short, at the moments when the driver may be in mid-call.
    async fn one_life(&self, name: &str, random: &mut fastrand::Rng) -> Result<()> {
        let (world, api) = (self.world, &self.world.api);
        let [is_brief, is_reused, class_retains, changes_policy, strips, imports] =
            [0.3, 0.15, 0.1, 0.15, 0.2, 0.3].map(|odds| random.f64() < odds);
        let moment = Duration::from_millis(random.u64(..800));
        // The volume of a reused name's first claim may be deleted in the end, so its folder is not retained.
        let may_keep = !is_brief && !is_reused;
        let (class_retains, changes_policy) = (class_retains && may_keep, changes_policy && may_keep);
        let is_kept = class_retains != changes_policy;
        let claim = api.object("PersistentVolumeClaim", name);
        let class = json!({"spec": {"storageClassName": world.own(if class_retains { "kept" } else { "class" })}});
        if is_reused && !is_brief {
            self.fail_a_claim(&claim).await?;
        }
        create(&claim, async || world.claim(name, class.clone()).await).await?;
        if is_brief {
            tokio::time::sleep(moment).await;
            return delete(&claim).await;
        }

        let volume =
            api.object("PersistentVolume", text(&until(&claim, "/status/phase", "Bound").await?["spec"]["volumeName"]));
        let id = format!("id-{}", volume.name);
        self.books.lock().wanted.insert(id.clone());
        self.books.lock().fates.remove(name);
        ensure!(self.on_disk(&id).is_some(), "the PV {} has no volume", volume.name);
        if changes_policy {
            let policy = if is_kept { "Retain" } else { "Delete" };
            patch(&volume, json!({"spec": {"persistentVolumeReclaimPolicy": policy}})).await?;
        }
        if strips {
            patch(&volume, json!({"metadata": {"finalizers": null}})).await?;
        }
        // Upstream would delete the volume as soon as this second PV is released.
        let has_alias = imports && !is_kept && !self.has_upstream();
        let alias = if has_alias { Some(self.import(name, &id, "Delete").await?) } else { None };
        self.use_and_release(&claim, &volume, is_kept, moment, random).await?;

        if is_kept {
            delete(&volume).await?;
        }
        until_gone(&volume).await?;
        if let Some(alias) = alias {
            until_gone(&alias).await?;
        }
        if is_kept && imports {
            let imported = self.import(name, &id, "Retain").await?;
            tokio::time::sleep(moment).await;
            delete(&imported).await?;
        }
        Ok(())
    }

    /// Makes a claim whose volume is made and answered with `Internal`, and deletes it so that its name can be reused.
    async fn fail_a_claim(&self, claim: &Object) -> Result<()> {
        self.books.lock().fates.insert(claim.name.clone(), Fate::FailsFinally);
        create(claim, async || self.world.claim(&claim.name, json!({})).await).await?;
        let id = format!("id-pvc-{}", persist(&claim.path, async || claim.uid().await.map(Some)).await?);
        persist(&format!("a call for {id}"), async || Ok(self.books.lock().failed.contains(&id).then_some(()))).await?;
        delete(claim).await?;
        until_gone(claim).await?;
        self.books.lock().fates.insert(claim.name.clone(), Fate::IsReused);
        self.tally.lock().reused_names += 1;
        Ok(())
    }

    /// Makes another PV for the volume. Kubernetes releases it at once, because its claim does not exist.
    async fn import(&self, name: &str, id: &str, policy: &str) -> Result<Object> {
        let (api, name) = (&self.world.api, format!("imported-{name}"));
        let spec = json!({
            "capacity": {"storage": "1Gi"},
            "accessModes": ["ReadWriteOnce"],
            "persistentVolumeReclaimPolicy": policy,
            "claimRef": {"namespace": self.world.name, "name": name, "uid": "gone"},
            "csi": {"driver": self.world.driver_name(), "volumeHandle": id},
        });
        // Without the annotation, Kubernetes fails a released PV whose policy is `Delete`.
        let metadata = json!({"annotations": {"pv.kubernetes.io/provisioned-by": self.world.driver_name()}});
        let (volume, body) = (api.object("PersistentVolume", &name), json!({"metadata": metadata, "spec": spec}));
        create(&volume, async || api.create("PersistentVolume", &name, body.clone()).await).await?;
        self.tally.lock().imports += 1;
        Ok(volume)
    }

    /// Attaches and grows a bound volume, at random, and then deletes its claim and its attachment.
    async fn use_and_release(
        &self,
        claim: &Object,
        volume: &Object,
        is_kept: bool,
        moment: Duration,
        random: &mut fastrand::Rng,
    ) -> Result<()> {
        let (world, api, name, id) = (self.world, &self.world.api, &claim.name, format!("id-{}", volume.name));
        let [attaches, is_hasty, grows] = [0.8, 0.2, 0.5].map(|odds| random.f64() < odds);
        let (attachment, node) = (api.object("VolumeAttachment", &world.own(name)), format!("n{}", random.u8(..NODES)));
        let is_published = || self.on_disk(&id).is_some_and(|(_, is_published)| is_published);
        if attaches {
            create(&attachment, async || world.attachment(name, volume, &node).await).await?;
            self.books.lock().attached.insert(id.clone());
        }
        if attaches && !is_hasty {
            until(&attachment, "/status/attached", true).await?;
            ensure!(is_published(), "{id} is attached and not published");
        }
        if grows {
            patch(claim, json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}})).await?;
            until(claim, "/status/capacity/storage", "2Gi").await?;
            ensure!(self.on_disk(&id).is_some_and(|(bytes, _)| bytes == 2 << 30), "{id} has not grown");
        }

        ensure!(self.on_disk(&id).is_some(), "{id} was deleted while bound");
        if !is_kept {
            self.books.lock().wanted.remove(&id);
        }
        // The claim goes first, so that the delete must wait for the detach.
        delete(claim).await?;
        if attaches {
            tokio::time::sleep(moment).await;
            self.books.lock().attached.remove(&id);
            delete_unchanged(&attachment).await?;
            until_gone(&attachment).await?;
            ensure!(!is_published(), "{id} is published without an attachment");
        }
        Ok(())
    }

    /// The volume's size, and whether it is published.
    fn on_disk(&self, id: &str) -> Option<(i64, bool)> {
        self.world.driver.storage().volumes.get(id).map(|volume| (volume.bytes, !volume.published_on.is_empty()))
    }
}
