//! Whether a claim may be filled from the snapshot or the claim that it names.

use anyhow::{Context, ensure};
use outrigger_common::{
    cluster::{Key, Kind, Object, ObjectMeta},
    object,
    snapshot::{kind, names::finalizer},
    storage::{Bytes, ClaimRef, PersistentVolume, PersistentVolumeClaim, Phase, Quantity, VolumeMode},
};
use outrigger_proto::csi::{
    VolumeContentSource,
    volume_content_source::{SnapshotSource, Type, VolumeSource},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// On a claim that is or was the source of a clone.
pub const CLONING_FINALIZER: &str = "provisioner.storage.kubernetes.io/cloning-protection";
const MODE_CHANGE_ANNOTATION: &str = "snapshot.storage.kubernetes.io/allow-volume-mode-change";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SourceKind {
    Snapshot,
    Clone,
}

impl SourceKind {
    pub fn object(self) -> Kind {
        match self {
            Self::Snapshot => Snapshot::KIND,
            Self::Clone => PersistentVolumeClaim::KIND,
        }
    }

    pub fn finalizer(self) -> &'static str {
        match self {
            Self::Snapshot => finalizer::RESTORE,
            Self::Clone => CLONING_FINALIZER,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub kind: SourceKind,
    /// `namespace/name`.
    pub object: String,
    /// The driver's ID of the snapshot or the volume.
    pub id: String,
}

impl Source {
    pub fn to_csi(&self) -> VolumeContentSource {
        let source = match self.kind {
            SourceKind::Snapshot => Type::Snapshot(SnapshotSource { snapshot_id: self.id.clone() }),
            SourceKind::Clone => Type::Volume(VolumeSource { volume_id: self.id.clone() }),
        };
        VolumeContentSource { r#type: Some(source) }
    }
}

/// A source as a claim names it.
#[derive(Clone, Debug, PartialEq)]
pub struct Named {
    pub group: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    /// Whether the claim spells out the namespace, which needs a feature gate even if it is the claim's own.
    pub gives_namespace: bool,
}

impl Named {
    pub fn by(claim: &PersistentVolumeClaim) -> Option<Self> {
        let source = claim.spec.data_source.as_ref().or(claim.spec.data_source_ref.as_ref())?;
        let namespace = source.namespace.as_ref().filter(|namespace| !namespace.is_empty());
        Some(Self {
            group: source.api_group.clone().unwrap_or_default(),
            kind: source.kind.clone(),
            namespace: namespace.unwrap_or(&claim.metadata.namespace).clone(),
            name: source.name.clone(),
            gives_namespace: namespace.is_some(),
        })
    }

    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }

    /// None for any other kind of source, which is left to a volume populator.
    pub fn kind(&self) -> Option<SourceKind> {
        [SourceKind::Snapshot, SourceKind::Clone].into_iter().find(|kind| kind.object().name == self.kind)
    }

    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(!self.name.is_empty(), "the data source has no name");
        let group = Snapshot::KIND.group();
        ensure!(
            self.kind() != Some(SourceKind::Snapshot) || self.group == group,
            "a VolumeSnapshot's apiGroup must be {group}"
        );
        Ok(())
    }
}

/// A ReferenceGrant.
#[derive(Deserialize)]
pub struct Grant {
    spec: GrantSpec,
}

pub const GRANT: Kind = Kind::namespaced("gateway.networking.k8s.io/v1beta1", "ReferenceGrant", "referencegrants");

#[derive(Deserialize)]
struct GrantSpec {
    from: Vec<GrantReference>,
    to: Vec<GrantReference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GrantReference {
    group: String,
    kind: String,
    namespace: String,
    name: String,
}

impl Grant {
    /// Whether claims in `namespace` may use `source`.
    pub fn admits(&self, namespace: &str, source: &Named) -> bool {
        let from = |it: &GrantReference| {
            it.group.is_empty() && it.kind == PersistentVolumeClaim::KIND.name && it.namespace == namespace
        };
        let to = |it: &GrantReference| {
            it.group == source.group && it.kind == source.kind && (it.name.is_empty() || it.name == source.name)
        };
        self.spec.from.iter().any(from) && self.spec.to.iter().any(to)
    }
}

/// A VolumeSnapshot.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Snapshot {
    pub metadata: ObjectMeta,
    status: SnapshotStatus,
}
object!(Snapshot, kind::SNAPSHOT);

impl Snapshot {
    /// The name of its `VolumeSnapshotContent`, once it is bound.
    pub fn content(&self) -> Option<Key> {
        self.status.bound_volume_snapshot_content_name.as_deref().map(Key::from)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SnapshotStatus {
    bound_volume_snapshot_content_name: Option<String>,
    ready_to_use: Option<bool>,
    /// A number or a string.
    restore_size: Option<Value>,
}

/// A `VolumeSnapshotContent`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Content {
    pub metadata: ObjectMeta,
    spec: ContentSpec,
    status: ContentStatus,
}
object!(Content, kind::CONTENT);

impl Content {
    pub fn driver(&self) -> &str {
        &self.spec.driver
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContentSpec {
    driver: String,
    volume_snapshot_ref: ClaimRef,
    source_volume_mode: Option<VolumeMode>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContentStatus {
    snapshot_handle: Option<String>,
}

/// The claim that is to be filled.
pub struct Target<'a> {
    pub claim: &'a PersistentVolumeClaim,
    pub bytes: Bytes,
    pub provisioner: &'a str,
    pub guards_volume_mode: bool,
    /// Whether the driver may have begun to copy. If so, a source claim that has our finalizer can still be used
    /// after its deletion.
    pub has_begun: bool,
}

impl Target<'_> {
    /// Checks the VolumeSnapshot, and gives the name of its `VolumeSnapshotContent`.
    pub fn content_of(snapshot: &Snapshot) -> anyhow::Result<Key> {
        let has_our_finalizer = snapshot.metadata.has_finalizer(SourceKind::Snapshot.finalizer());
        ensure!(!snapshot.metadata.is_deleting() || has_our_finalizer, "it is being deleted");
        snapshot.content().context("it is not bound to a content yet")
    }

    /// Gives the driver's ID of the snapshot.
    pub fn restore(&self, snapshot: &Snapshot, content: &Content) -> anyhow::Result<String> {
        let ContentSpec { driver, volume_snapshot_ref, source_volume_mode } = &content.spec;
        ensure!(refers_to(volume_snapshot_ref, &snapshot.metadata), "its content is bound to another snapshot");
        ensure!(driver == self.provisioner, "it belongs to the driver {driver}, not {}", self.provisioner);
        ensure!(snapshot.status.ready_to_use == Some(true), "it is not ready to use");
        let handle = content.status.snapshot_handle.clone().context("its content has no snapshot handle")?;
        if let Some(size) = &snapshot.status.restore_size {
            self.covers(&Quantity(size.as_str().map_or_else(|| size.to_string(), String::from)))?;
        }
        let changes_mode = source_volume_mode.is_some_and(|mode| mode != self.claim.spec.volume_mode);
        let may_change =
            content.metadata.annotation(MODE_CHANGE_ANNOTATION).and_then(outrigger_common::text::parse_bool)
                == Some(true);
        ensure!(
            !self.guards_volume_mode || !changes_mode || may_change,
            "it has another volume mode, and its content lacks the annotation {MODE_CHANGE_ANNOTATION}=true"
        );
        Ok(handle)
    }

    /// Checks the claim that is to be cloned, and gives the name of its PV.
    pub fn volume_of(&self, source: &PersistentVolumeClaim) -> anyhow::Result<Key> {
        ensure!(source.status.phase == Phase::Bound && !source.spec.volume_name.is_empty(), "it is not bound");
        let has_our_finalizer = self.has_begun && source.metadata.has_finalizer(SourceKind::Clone.finalizer());
        ensure!(!source.metadata.is_deleting() || has_our_finalizer, "it is being deleted");
        let both_have_classes = [source, self.claim].iter().all(|claim| claim.spec.storage_class_name.is_some());
        ensure!(both_have_classes, "both claims must have spec.storageClassName");
        if let Some(size) = &source.spec.resources.requests.storage {
            self.covers(size)?;
        }
        Ok(source.spec.volume_name.as_str().into())
    }

    /// Gives the driver's ID of the source's volume.
    pub fn clone_of(&self, source: &PersistentVolumeClaim, volume: &PersistentVolume) -> anyhow::Result<String> {
        let csi = volume.spec.csi.as_ref().context("its volume is not a CSI volume")?;
        ensure!(csi.driver == self.provisioner, "it belongs to the driver {}, not {}", csi.driver, self.provisioner);
        let points_back = volume.spec.claim_ref.as_ref().is_some_and(|claim| refers_to(claim, &source.metadata));
        ensure!(points_back && volume.status.phase == Phase::Bound, "its volume is not bound to it");
        ensure!(volume.spec.volume_mode == self.claim.spec.volume_mode, "it has another volume mode");
        Ok(csi.volume_handle.clone())
    }

    fn covers(&self, size: &Quantity) -> anyhow::Result<()> {
        ensure!(self.bytes >= size.bytes()?, "its size of {} is more than the {} requested", size.0, self.bytes);
        Ok(())
    }
}

fn refers_to(reference: &ClaimRef, object: &ObjectMeta) -> bool {
    reference.uid == object.uid && reference.key() == object.key()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    const DELETED: &str = "2026-01-01T00:00:00Z";
    type Case = (fn(&mut Value, &mut Value), &'static str);

    fn check(
        objects: &(Value, Value),
        cases: &[Case],
        resolve: impl Fn(&Target, Value, Value) -> anyhow::Result<String>,
    ) {
        let claim = from_value(json!({"spec": {"storageClassName": "c"}})).unwrap();
        let target =
            Target { claim: &claim, bytes: Bytes(1024), provisioner: "d", guards_volume_mode: true, has_begun: false };
        for (change, expected) in cases {
            let (mut first, mut second) = objects.clone();
            change(&mut first, &mut second);
            let outcome = resolve(&target, first, second).unwrap_or_else(|error| error.to_string());
            assert!(outcome.contains(expected), "{outcome:?} lacks {expected:?}");
        }
    }

    #[test]
    fn a_snapshot_must_be_ready_ours_and_no_larger() {
        let meta = json!({"namespace": "ns", "name": "s", "uid": "u"});
        let snapshot = json!({"metadata": meta, "status": {"boundVolumeSnapshotContentName": "c", "readyToUse": true, "restoreSize": "1Ki"}});
        let content = json!({"spec": {"driver": "d", "volumeSnapshotRef": meta}, "status": {"snapshotHandle": "ID"}});
        let cases: &[Case] = &[
            (|_, _| {}, "ID"),
            (|s, _| s["metadata"]["deletionTimestamp"] = json!(DELETED), "being deleted"),
            (
                |s, _| {
                    (s["metadata"]["deletionTimestamp"], s["metadata"]["finalizers"]) =
                        (json!(DELETED), json!([SourceKind::Snapshot.finalizer()]));
                },
                "ID",
            ),
            (|s, _| s["status"] = json!({}), "not bound"),
            (|_, c| c["spec"]["volumeSnapshotRef"]["uid"] = json!("x"), "another snapshot"),
            (|_, c| c["spec"]["driver"] = json!("x"), "the driver x"),
            (|s, _| s["status"]["readyToUse"] = json!(false), "not ready"),
            (|_, c| c["status"] = json!({}), "no snapshot handle"),
            (|s, _| s["status"]["restoreSize"] = json!(1025), "1025 is more than the 1Ki"),
            (|_, c| c["spec"]["sourceVolumeMode"] = json!("Block"), "another volume mode"),
            (
                |_, c| {
                    (c["spec"]["sourceVolumeMode"], c["metadata"]["annotations"][MODE_CHANGE_ANNOTATION]) =
                        (json!("Block"), json!("T"));
                },
                "ID",
            ),
        ];
        check(&(snapshot, content), cases, |target, snapshot, content| {
            let snapshot = from_value(snapshot)?;
            Target::content_of(&snapshot)?;
            target.restore(&snapshot, &from_value(content)?)
        });
    }

    #[test]
    fn a_clone_source_must_be_bound_ours_and_no_larger() {
        let (meta, bound) = (json!({"namespace": "ns", "name": "s", "uid": "u"}), json!({"phase": "Bound"}));
        let spec =
            json!({"volumeName": "pv", "storageClassName": "other", "resources": {"requests": {"storage": "1k"}}});
        let claim = json!({"metadata": meta, "spec": spec, "status": bound});
        let volume = json!({"spec": {"claimRef": meta, "csi": {"driver": "d", "volumeHandle": "ID"}}, "status": bound});
        let cases: &[Case] = &[
            (|_, _| {}, "ID"),
            (|c, _| c["status"] = json!({}), "it is not bound"),
            (|c, _| c["metadata"]["deletionTimestamp"] = json!(DELETED), "being deleted"),
            (|c, _| c["spec"]["storageClassName"] = Value::Null, "storageClassName"),
            (|c, _| c["spec"]["resources"]["requests"]["storage"] = json!("2k"), "2k is more"),
            (|_, v| v["spec"]["csi"] = Value::Null, "not a CSI volume"),
            (|_, v| v["spec"]["csi"]["driver"] = json!("x"), "the driver x"),
            (|_, v| v["spec"]["claimRef"]["name"] = json!("x"), "not bound to it"),
            (|_, v| v["status"] = json!({}), "not bound to it"),
            (|_, v| v["spec"]["volumeMode"] = json!("Block"), "another volume mode"),
        ];
        check(&(claim, volume), cases, |target, claim, volume| {
            let claim = from_value(claim)?;
            target.volume_of(&claim)?;
            target.clone_of(&claim, &from_value(volume)?)
        });
    }

    #[test]
    fn a_grant_needs_both_a_from_and_a_to() {
        let source = Named {
            group: String::new(),
            kind: "K".into(),
            namespace: "there".into(),
            name: "n".into(),
            gives_namespace: true,
        };
        let admits = |namespace, to| {
            let from = json!([{"kind": "PersistentVolumeClaim", "namespace": "here"}]);
            from_value::<Grant>(json!({"spec": {"from": from, "to": [to]}})).unwrap().admits(namespace, &source)
        };
        assert!(admits("here", json!({"kind": "K"})) && admits("here", json!({"kind": "K", "name": "n"})));
        assert!(!admits("elsewhere", json!({"kind": "K"})) && !admits("here", json!({"kind": "K", "name": "m"})));
        assert!(!admits("here", json!({"kind": "K", "group": "g"})));
    }
}
