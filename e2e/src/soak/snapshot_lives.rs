//! What users do with snapshots during a soak.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::time::sleep;

use super::{
    lives::{create, delete, delete_unchanged, patch, persist, until, until_gone},
    state::Soak,
};
use crate::api::{Object, text};

/// Keeps these choices apart from those of the volume life that has the same slot.
const SEED_OFFSET: u64 = 1 << 15;

impl Soak<'_> {
    pub(super) async fn live_with_snapshots(&self, slot: u64) {
        let mut random = fastrand::Rng::with_seed(self.plan.seed << 16 | SEED_OFFSET | slot);
        for number in (0..).take_while(|_: &u32| !self.is_over()) {
            let outcome = self.one_snapshot_life(&format!("s{slot}-{number}"), &mut random).await;
            let mut tally = self.tally.lock();
            tally.snapshots += 1;
            tally.violations.extend(outcome.err().map(|error| format!("{error:#}")));
        }
    }

    /// Each object is deleted at the first moment at which the programs must cope with that.
    async fn one_snapshot_life(&self, name: &str, random: &mut fastrand::Rng) -> Result<()> {
        let (world, api) = (self.world, &self.world.api);
        let [is_brief, class_retains, changes_policy, is_used] = [0.25, 0.2, 0.2, 0.7].map(|odds| random.f64() < odds);
        let (source, snapshot) = (api.object("PersistentVolumeClaim", name), api.object("VolumeSnapshot", name));
        create(&source, async || world.claim(name, json!({})).await).await?;
        fs::write(self.file_of(&source).await?, name)?;
        let class = world.own(if class_retains && !is_brief { "kept" } else { "class" });
        let special = json!({"spec": {"volumeSnapshotClassName": class}});
        create(&snapshot, async || world.snapshot(name, name, special.clone()).await).await?;
        if is_brief {
            sleep(Duration::from_millis(random.u64(..800))).await;
            delete_unchanged(&snapshot).await?;
            delete(&source).await?;
            return until_gone(&snapshot).await;
        }

        let uid = persist(&snapshot.path, async || snapshot.uid().await.map(Some)).await?;
        let (id, content) =
            (format!("cut-snapshot-{uid}"), api.object("VolumeSnapshotContent", &format!("snapcontent-{uid}")));
        self.books.lock().snapshots.wanted.insert(id.clone());
        until(&snapshot, "/status/boundVolumeSnapshotContentName", content.name.as_str()).await?;
        delete(&source).await?;
        until(&snapshot, "/status/readyToUse", true).await?;
        let is_kept = class_retains != changes_policy;
        if changes_policy {
            patch(&content, json!({"spec": {"deletionPolicy": if is_kept { "Retain" } else { "Delete" }}})).await?;
        }
        let restored = if is_used { Some(self.begin_restore(name, &id).await?) } else { None };
        if !is_kept {
            self.books.lock().snapshots.wanted.remove(&id);
        }
        delete(&snapshot).await?;
        if let Some(restored) = restored {
            let file = fs::read_to_string(self.file_of(&restored).await?).ok();
            ensure!(file.as_deref() == Some(name), "{} was restored with {file:?}", restored.name);
            self.tally.lock().restores += 1;
            delete(&restored).await?;
        }
        until_gone(&snapshot).await?;
        if is_kept {
            delete(&content).await?;
        }
        until_gone(&content).await?;
        ensure!(world.driver.storage().snapshots.contains_key(&id) == is_kept, "{id} is not as its policy says");
        Ok(())
    }

    /// Creates a claim from the VolumeSnapshot `name`, and waits until the driver has been asked for its volume.
    async fn begin_restore(&self, name: &str, id: &str) -> Result<Object> {
        let claim = self.world.api.object("PersistentVolumeClaim", &format!("{name}-restored"));
        let source = json!({"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": name});
        self.books.lock().snapshots.restoring.insert(claim.name.clone(), id.into());
        create(&claim, async || self.world.claim(&claim.name, json!({"spec": {"dataSource": source}})).await).await?;
        let volume = format!("id-pvc-{}", persist(&claim.path, async || claim.uid().await.map(Some)).await?);
        let exists = async || Ok(self.world.driver.storage().volumes.contains_key(&volume).then_some(()));
        persist(&format!("a call for {volume}"), exists).await?;
        // Upstream frees the VolumeSnapshot before it writes the PV, so a kill between the two would strand the claim.
        if self.has_upstream() {
            until(&claim, "/status/phase", "Bound").await?;
        }
        Ok(claim)
    }

    /// Waits until the claim is bound, and gives the path of a file on its volume.
    async fn file_of(&self, claim: &Object) -> Result<PathBuf> {
        let bound = until(claim, "/status/phase", "Bound").await?;
        Ok(self.world.driver.storage().folder_of(&format!("id-{}", text(&bound["spec"]["volumeName"]))).join("file"))
    }
}
