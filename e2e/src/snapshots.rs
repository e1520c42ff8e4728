//! The snapshot API's CRDs, and the objects that snapshot scenarios begin with. Each takes a JSON merge patch of what
//! is special about it.

use std::{env, fs};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{
    api::{Api, Object, describe, merged, text},
    helm,
    sidecar::Sidecar,
    world::World,
};

/// Names a folder of the Kubernetes project's CRDs, to install instead of the harness's own.
const CRDS_VARIABLE: &str = "OUTRIGGER_SNAPSHOT_CRDS";

pub const SNAPSHOT_KINDS: [&str; 3] = ["VolumeSnapshot", "VolumeSnapshotContent", "VolumeSnapshotClass"];
pub const GROUP_KINDS: [&str; 3] = ["VolumeGroupSnapshot", "VolumeGroupSnapshotContent", "VolumeGroupSnapshotClass"];

impl Api {
    /// Installs the CRDs of single snapshots.
    pub async fn define_snapshots(&self) -> Result<()> {
        self.define_snapshot_kinds(SNAPSHOT_KINDS).await
    }

    /// Installs the harness's own CRDs of single snapshots, for objects that the real ones would refuse.
    pub async fn define_lax_snapshots(&self) -> Result<()> {
        for kind in SNAPSHOT_KINDS {
            self.install(kind, minimal_definition(kind, "v1")?).await?;
        }
        Ok(())
    }

    /// Installs the CRDs of group snapshots.
    pub async fn define_group_snapshots(&self) -> Result<()> {
        self.define_snapshot_kinds(GROUP_KINDS).await
    }

    /// Installs the harness's own CRDs of group snapshots, at a version such as `v1beta2` alone. [`Api::object`] does
    /// not reach such objects, but [`Object::at_version`] does.
    pub async fn define_group_snapshots_at(&self, version: &str) -> Result<()> {
        for kind in GROUP_KINDS {
            self.install(kind, minimal_definition(kind, version)?).await?;
        }
        Ok(())
    }

    async fn define_snapshot_kinds(&self, kinds: [&str; 3]) -> Result<()> {
        for kind in kinds {
            let definition = real_definition(kind)?.map_or_else(|| minimal_definition(kind, "v1"), Ok)?;
            self.install(kind, definition).await?;
        }
        Ok(())
    }
}

/// A CRD that checks nothing, but has the `/status` of the real one.
fn minimal_definition(kind: &str, version: &str) -> Result<Value> {
    let mut definition = crate::api::definition(kind)?;
    let served = &mut definition["spec"]["versions"][0];
    served["name"] = version.into();
    if !kind.ends_with("Class") {
        served["subresources"] = json!({"status": {}});
    }
    Ok(definition)
}

fn real_definition(kind: &str) -> Result<Option<Value>> {
    let Some(folder) = env::var_os(CRDS_VARIABLE) else { return Ok(None) };
    let ending = format!("_{}.yaml", describe(kind).2);
    let mut files = fs::read_dir(folder).context(CRDS_VARIABLE)?.flatten().map(|entry| entry.path());
    let file = files.find(|file| file.to_string_lossy().ends_with(&ending));
    let file = file.with_context(|| format!("{CRDS_VARIABLE} has no file that ends in {ending}"))?;
    Ok(helm::documents(&fs::read_to_string(file)?)?.into_iter().find(Value::is_object))
}

impl World {
    /// The VolumeSnapshotClass that snapshots use unless they name another. Its policy is `Delete`.
    pub async fn snapshot_class(&self, special: Value) -> Result<Object> {
        self.named_snapshot_class("class", special).await
    }

    pub async fn named_snapshot_class(&self, name: &str, special: Value) -> Result<Object> {
        self.api.create("VolumeSnapshotClass", &self.own(name), merged(self.driver_and_policy(), special)).await
    }

    /// The VolumeGroupSnapshotClass that groups use unless they name another. Its policy is `Delete`.
    pub async fn group_class(&self, special: Value) -> Result<Object> {
        self.api.create("VolumeGroupSnapshotClass", &self.own("class"), merged(self.driver_and_policy(), special)).await
    }

    /// A dynamic VolumeSnapshot of the claim that is named `claim`.
    pub async fn snapshot(&self, name: &str, claim: &str, special: Value) -> Result<Object> {
        let source = json!({"persistentVolumeClaimName": claim});
        let spec = json!({"source": source, "volumeSnapshotClassName": self.own("class")});
        self.api.create("VolumeSnapshot", name, merged(json!({"spec": spec}), special)).await
    }

    /// A VolumeSnapshot that imports the [`Self::imported_content`] of the same name.
    pub async fn imported_snapshot(&self, name: &str, special: Value) -> Result<Object> {
        let spec = json!({"source": {"volumeSnapshotContentName": self.own(name)}});
        self.api.create("VolumeSnapshot", name, merged(json!({"spec": spec}), special)).await
    }

    /// An unbound VolumeSnapshotContent for the snapshot `id-NAME`, meant for the VolumeSnapshot `NAME`. The storage is
    /// not changed.
    pub async fn imported_content(&self, name: &str, special: Value) -> Result<Object> {
        let spec = json!({
            "source": {"snapshotHandle": format!("id-{name}")},
            "volumeSnapshotRef": {"namespace": self.name, "name": name},
        });
        let content = json!({"spec": merged(self.driver_and_policy(), spec)});
        self.api.create("VolumeSnapshotContent", &self.own(name), merged(content, special)).await
    }

    /// A dynamic VolumeGroupSnapshot of the claims that have the label `group=NAME`.
    pub async fn group_snapshot(&self, name: &str, special: Value) -> Result<Object> {
        let source = json!({"selector": {"matchLabels": {"group": name}}});
        let spec = json!({"source": source, "volumeGroupSnapshotClassName": self.own("class")});
        self.api.create("VolumeGroupSnapshot", name, merged(json!({"spec": spec}), special)).await
    }

    /// Waits until a VolumeSnapshot or a VolumeGroupSnapshot is bound, and gives its content.
    pub async fn content_of(&self, snapshot: &Object) -> Result<Object> {
        let kind = text(&snapshot.until("it to exist", |_| true).await?["kind"]).to_owned();
        let field = format!("bound{kind}ContentName");
        let bound = snapshot.until("it to be bound", |it| it["status"][&field].is_string()).await?;
        Ok(self.api.object(&format!("{kind}Content"), text(&bound["status"][&field])))
    }

    /// Waits until the snapshot controller has reconciled every earlier change to a VolumeSnapshot, in the way of
    /// [`crate::markers`].
    pub async fn until_snapshots_reconciled(&self, controller: &Sidecar) -> Result<()> {
        let marker = self.snapshot("marker", "marker", json!({"spec": {"volumeSnapshotClassName": "absent"}})).await?;
        marker.until("the error", |it| it["status"]["error"].is_object()).await?;
        marker.delete_and_wait().await?;
        controller.until_idle("snapshot-controller-snapshot").await
    }

    fn driver_and_policy(&self) -> Value {
        json!({"driver": self.driver_name(), "deletionPolicy": "Delete"})
    }
}
