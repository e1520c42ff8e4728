//! What may remain once the faults are over: orphans, and what is retained or named by a warning.

use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

use super::state::{Soak, is_orphan};
use crate::api::text;

const SETTLING: Duration = Duration::from_secs(45);

impl Soak<'_> {
    /// Waits for the cluster to settle. Then a person deletes the orphans, and it must settle again.
    pub(super) async fn check_the_end(&self) -> Result<()> {
        if !self.settles().await? {
            return Ok(());
        }
        for orphan in self.world.api.list("PersistentVolume").await? {
            self.tally.lock().orphans += 1;
            if !self.books.lock().wanted.contains(handle(&orphan)) {
                let orphan = self.world.api.object("PersistentVolume", text(&orphan["metadata"]["name"]));
                orphan.patch(json!({"spec": {"persistentVolumeReclaimPolicy": "Delete"}})).await?;
            }
        }
        self.settles().await.map(drop)
    }

    async fn settles(&self) -> Result<bool> {
        let calm_since = Instant::now();
        loop {
            let remains = self.remains().await?;
            if remains.is_empty() {
                return Ok(true);
            }
            if calm_since.elapsed() > SETTLING {
                self.tally.lock().violations.extend(remains);
                return Ok(false);
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn remains(&self) -> Result<Vec<String>> {
        let (api, mut remains, mut orphans) = (&self.world.api, Vec::new(), Vec::new());
        let describe = |kind: &str, object: &Value| {
            let meta = &object["metadata"];
            format!("the {kind} {} remains, with the finalizers {}", meta["name"], meta["finalizers"])
        };
        remains.extend(self.journal().await?.iter().map(|lease| describe("Lease", lease)));
        for kind in
            ["PersistentVolume", "PersistentVolumeClaim", "VolumeAttachment", "VolumeSnapshot", "VolumeSnapshotContent"]
        {
            for object in api.list(kind).await? {
                if is_orphan(&object) {
                    orphans.push(handle(&object).to_owned());
                } else {
                    remains.push(describe(kind, &object));
                }
            }
        }
        let (warnings, mut warned) = (self.warnings()?, 0);
        let (storage, books) = (self.world.driver.storage(), self.books.lock());
        for (id, volume) in &storage.volumes {
            // A driver that makes a volume and answers with a final error has lost it by itself, as has upstream.
            if books.accountable.contains(id) && !books.wanted.contains(id) && !orphans.contains(id) {
                if warnings.contains(id.trim_start_matches("id-")) {
                    warned += 1;
                } else {
                    remains.push(format!("{id} is leaked"));
                }
            }
            if !volume.published_on.is_empty() {
                remains.push(format!("{id} is published without an attachment"));
            }
        }
        let gone = books.wanted.iter().filter(|id| !storage.volumes.contains_key(*id));
        remains.extend(gone.map(|id| format!("{id} was retained, and is gone")));
        for id in storage.snapshots.keys().filter(|id| books.snapshots.accountable.contains(*id)) {
            if !books.snapshots.wanted.contains(id) && !warnings.contains(id.trim_start_matches("cut-")) {
                remains.push(format!("{id} is leaked"));
            }
        }
        drop((storage, books));
        self.tally.lock().warned = warned;
        Ok(remains)
    }

    /// The warnings of volumes that have no PV, and of snapshots that have no content. They are read from the logs, because a kill can lose an Event.
    fn warnings(&self) -> Result<String> {
        let mut warnings = String::new();
        for log in self.world.logs() {
            let log = std::fs::read(log)?;
            let is_warning = |line: &&str| {
                line.contains("unfinished volume") && !line.contains("orphan PV") || line.contains("content is let go")
            };
            warnings.extend(String::from_utf8_lossy(&log).lines().filter(is_warning));
        }
        Ok(warnings)
    }
}

fn handle(volume: &Value) -> &str {
    text(&volume["spec"]["csi"]["volumeHandle"])
}
