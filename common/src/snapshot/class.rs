//! VolumeSnapshotClasses and VolumeGroupSnapshotClasses, and the Secrets that their parameters name.

use anyhow::{Context, ensure};
use serde::Deserialize;

use super::{kind, parts::DeletionPolicy};
use crate::cluster::{Key, Kind, Object, ObjectMeta, StringMap, null_as_default, secrets::SecretRef};

/// A VolumeSnapshotClass. A VolumeGroupSnapshotClass has the same fields.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct SnapshotClass {
    pub metadata: ObjectMeta,
    #[serde(deserialize_with = "null_as_default")]
    pub driver: String,
    #[serde(deserialize_with = "null_as_default")]
    pub deletion_policy: DeletionPolicy,
    #[serde(deserialize_with = "null_as_default")]
    pub parameters: StringMap,
}

crate::object!(SnapshotClass, kind::CLASS);

/// A VolumeGroupSnapshotClass.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct VolumeGroupSnapshotClass(pub SnapshotClass);

impl Object for VolumeGroupSnapshotClass {
    const KIND: Kind = kind::GROUP_CLASS;

    fn meta(&self) -> &ObjectMeta {
        &self.0.metadata
    }
}

/// The calls for which a class can name a Secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SecretUse {
    /// `CreateSnapshot` and `DeleteSnapshot`.
    Snapshot,
    /// `ListSnapshots`.
    List,
    /// `CreateVolumeGroupSnapshot` and `DeleteVolumeGroupSnapshot`.
    Group,
    /// `GetVolumeGroupSnapshot`.
    GetGroup,
}

impl SecretUse {
    /// Whether a class's parameter names a Secret, and so is not for the driver.
    pub fn is_parameter(key: &str) -> bool {
        let uses = [Self::Snapshot, Self::List, Self::Group, Self::GetGroup];
        uses.into_iter().flat_map(Self::keys).any(|known| known == key)
    }

    /// Resolves the templates in a class's `parameters`, for the content of that name. `snapshot` is its VolumeSnapshot
    /// or VolumeGroupSnapshot; without one, the tokens that refer to it are errors.
    pub fn resolve(
        self,
        parameters: &StringMap,
        content: &str,
        snapshot: Option<&Key>,
    ) -> anyhow::Result<Option<SecretRef>> {
        let object = match self {
            Self::Snapshot | Self::List => "volumesnapshot",
            Self::Group | Self::GetGroup => "volumegroupsnapshot",
        };
        // A snapshot's author chooses its name, so that must not choose the Secret's namespace.
        let trusted = |token: &str| match token.strip_prefix(object)? {
            "content.name" => Some(content),
            ".namespace" => snapshot.map(Key::namespace),
            _ => None,
        };
        let any = |token: &str| match token.strip_prefix(object)? {
            ".name" => snapshot.map(Key::name),
            _ => trusted(token),
        };
        let resolve = || {
            let [name, namespace] = self.keys().map(|key| parameters.get(&key));
            ensure!(name.is_some() == namespace.is_some(), "its name and its namespace must be given together");
            let pair = name.zip(namespace);
            pair.map(|(name, namespace)| SecretRef::from_templates(name, any, namespace, trusted)).transpose()
        };
        resolve().with_context(|| format!("bad {}-secret in the class", self.stem()))
    }

    fn stem(self) -> &'static str {
        match self {
            Self::Snapshot => "snapshotter",
            Self::List => "snapshotter-list",
            Self::Group => "group-snapshotter",
            Self::GetGroup => "group-snapshotter-get",
        }
    }

    fn keys(self) -> [String; 2] {
        ["name", "namespace"].map(|half| format!("csi.storage.k8s.io/{}-secret-{half}", self.stem()))
    }
}
