//! What users do during a soak.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use http::Method;
use serde_json::{Value, json};

use super::Soak;
use crate::api::{Object, text};

pub const NODES: u8 = 4;
const POLL_INTERVAL: Duration = Duration::from_millis(400);
const PATIENCE: Duration = Duration::from_mins(3);

/// Repeats `step` until it gives something. The API server may be away meanwhile.
async fn persist<T>(what: &str, step: impl AsyncFn() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    loop {
        match step().await {
            Ok(Some(found)) => return Ok(found),
            last if started.elapsed() > PATIENCE => bail!("stuck waiting for {what}: {:?}", last.err()),
            _ => tokio::time::sleep(POLL_INTERVAL).await,
        }
    }
}

async fn create(object: &Object, make: impl AsyncFn() -> Result<Object>) -> Result<()> {
    persist(&object.path, async || Ok((make().await.is_ok() || object.get().await?.is_some()).then_some(()))).await
}

async fn until(object: &Object, pointer: &str, value: impl Into<Value>) -> Result<Value> {
    let (value, what) = (value.into(), format!("{pointer} of {}", object.path));
    tokio::time::sleep(POLL_INTERVAL).await;
    persist(&what, async || Ok(object.get().await?.filter(|found| found.pointer(pointer) == Some(&value)))).await
}

async fn until_gone(object: &Object) -> Result<()> {
    tokio::time::sleep(POLL_INTERVAL).await;
    persist(&format!("{} to go", object.path), async || Ok(object.get().await?.is_none().then_some(()))).await
}

async fn delete(object: &Object) -> Result<()> {
    persist(&object.path, async || Ok((object.delete().await.is_ok() || object.get().await?.is_none()).then_some(())))
        .await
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
        let [is_brief, is_kept, attaches, is_hasty, grows] = [0.3, 0.1, 0.8, 0.2, 0.5].map(|odds| random.f64() < odds);
        let (is_kept, moment) = (is_kept && !is_brief, Duration::from_millis(random.u64(..800)));
        let claim = api.object("PersistentVolumeClaim", name);
        let class = json!({"spec": {"storageClassName": world.own(if is_kept { "kept" } else { "class" })}});
        create(&claim, async || world.claim(name, class.clone()).await).await?;
        if is_brief {
            tokio::time::sleep(moment).await;
            return delete(&claim).await;
        }

        let volume =
            api.object("PersistentVolume", text(&until(&claim, "/status/phase", "Bound").await?["spec"]["volumeName"]));
        let id = format!("id-{}", volume.name);
        self.tally.lock().wanted.insert(id.clone());
        let (attachment, node) = (api.object("VolumeAttachment", &world.own(name)), format!("n{}", random.u8(..NODES)));
        let on_disk =
            || world.driver.storage().volumes.get(&id).map(|volume| (volume.bytes, !volume.published_on.is_empty()));
        ensure!(on_disk().is_some(), "the PV {} has no volume", volume.name);
        if attaches {
            create(&attachment, async || world.attachment(name, &volume, &node).await).await?;
            self.tally.lock().attached.insert(id.clone());
        }
        if attaches && !is_hasty {
            until(&attachment, "/status/attached", true).await?;
            ensure!(on_disk().is_some_and(|(_, is_published)| is_published), "{id} is attached and not published");
        }
        if grows {
            persist(name, async || {
                claim.patch(json!({"spec": {"resources": {"requests": {"storage": "2Gi"}}}})).await.map(Some)
            })
            .await?;
            until(&claim, "/status/capacity/storage", "2Gi").await?;
            ensure!(on_disk().is_some_and(|(bytes, _)| bytes == 2 << 30), "{id} has not grown");
        }

        ensure!(on_disk().is_some(), "{id} was deleted while bound");
        if !is_kept {
            self.tally.lock().wanted.remove(&id);
        }
        // The claim goes first, so that the delete must wait for the detach.
        delete(&claim).await?;
        if attaches {
            tokio::time::sleep(moment).await;
            self.tally.lock().attached.remove(&id);
            // Without the precondition, the API server may remove an object that has just got a finalizer.
            let detach = async || {
                let Some(found) = attachment.get().await? else { return Ok(Some(())) };
                let options = json!({"preconditions": {"resourceVersion": found["metadata"]["resourceVersion"]}});
                api.call(Method::DELETE, &attachment.path, Some(&options)).await.map(|_| Some(()))
            };
            persist(&attachment.path, detach).await?;
            until_gone(&attachment).await?;
            ensure!(on_disk().is_none_or(|(_, is_published)| !is_published), "{id} is published without an attachment");
        }
        if is_kept {
            delete(&volume).await?;
        }
        until_gone(&volume).await
    }
}
