//! What is kept of a PersistentVolumeClaim and a PersistentVolume.

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use outrigger_common::{
    cluster::{Key, Kind, Object, ObjectMeta, ResourceVersion, decode_json, fingerprint},
    snapshot::{kind, names::finalizer},
    storage::{DataSource, PersistentVolume, PersistentVolumeSpec, VolumeMode},
};
use serde::{Deserialize, Deserializer, de::Error};
use serde_json::value::RawValue;

use super::meta::{Meta, share};

/// A claim with its JSON. The stock role allows no patch, and an update must keep the fields that we do not know.
pub struct RawClaim {
    fields: ClaimFields,
    json: Box<RawValue>,
    is_decoded: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimFields {
    metadata: ObjectMeta,
    spec: ClaimSpec,
    status: ClaimStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSpec {
    volume_name: String,
    data_source: Option<DataSource>,
}

/// A `Lost` claim must be told from a `Pending` one.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimStatus {
    phase: String,
}

/// What is left of a claim that does not decode.
#[derive(Deserialize)]
struct Remains {
    metadata: Identity,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Identity {
    name: String,
    namespace: String,
    resource_version: ResourceVersion,
}

/// The fields that tell whether a claim is a restore.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Body {
    spec: ClaimSpec,
    status: ClaimStatus,
}

/// A claim that does not decode keeps its name, so that it holds up only the deletions that it may concern.
impl<'de> Deserialize<'de> for RawClaim {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let json = Box::<RawValue>::deserialize(from)?;
        let error = match decode_json(json.get().as_bytes()) {
            Ok(fields) => return Ok(Self { fields, json, is_decoded: true }),
            Err(error) => error,
        };
        let Remains { metadata: Identity { name, namespace, resource_version } } =
            serde_json::from_str(json.get()).map_err(|_| D::Error::custom(&error))?;
        let metadata = ObjectMeta { name, namespace, resource_version, ..ObjectMeta::default() };
        Ok(Self { fields: ClaimFields { metadata, ..ClaimFields::default() }, json, is_decoded: false })
    }
}

impl Object for RawClaim {
    const KIND: Kind = Kind::of::<core::PersistentVolumeClaim>();

    fn meta(&self) -> &ObjectMeta {
        &self.fields.metadata
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub meta: Meta,
    /// The PV, if the claim is `Bound`.
    pub volume: Option<Key>,
    pub restores: Restores,
    /// In whole seconds since 1970.
    pub created_at: Option<i64>,
    pub is_decoded: bool,
    /// A hash of its labels, if it has any. A change may bring it into a group.
    pub labels: Option<u64>,
    /// The whole object. A cache keeps it only while the claim has our finalizer.
    pub json: Box<str>,
}

/// What a claim is to be filled from, while it is `Pending`.
#[derive(Clone, Debug, PartialEq)]
pub enum Restores {
    Nothing,
    Snapshot(Key),
    /// The fields that would tell do not decode.
    Unknown,
}

impl Restores {
    fn new(namespace: &str, spec: &ClaimSpec, status: &ClaimStatus) -> Self {
        let source = spec.data_source.as_ref().filter(|source| {
            source.kind == kind::SNAPSHOT.name && source.api_group.as_deref() == Some(kind::SNAPSHOT.group())
        });
        let source = source.filter(|_| status.phase == "Pending");
        source.map_or(Self::Nothing, |source| Self::Snapshot(Key::new(namespace, &source.name)))
    }
}

impl From<RawClaim> for Claim {
    fn from(RawClaim { fields: ClaimFields { metadata, spec, status }, json, is_decoded }: RawClaim) -> Self {
        let restores = if is_decoded {
            Restores::new(&metadata.namespace, &spec, &status)
        } else {
            let body = serde_json::from_str::<Body>(json.get());
            body.map_or(Restores::Unknown, |body| Restores::new(&metadata.namespace, &body.spec, &body.status))
        };
        Self {
            volume: (status.phase == "Bound").then(|| spec.volume_name.as_str().into()),
            restores,
            created_at: metadata.creation_timestamp.map(Timestamp::as_second),
            is_decoded,
            labels: (!metadata.labels.is_empty()).then(|| fingerprint(&metadata.labels)),
            meta: metadata.into(),
            json: json.into(),
        }
    }
}

impl Claim {
    /// Whether it has the finalizer that keeps it until its snapshots are ready.
    pub fn is_held(&self) -> bool {
        self.meta.has(finalizer::CLAIM)
    }

    /// An ordinary bound claim is not kept at all.
    pub(super) fn for_cache(mut self, keeps_labels: bool) -> Option<Self> {
        self.labels = self.labels.filter(|_| keeps_labels);
        if !self.is_held() {
            self.json = Box::default();
        }
        (self.is_held() || self.volume.is_none() || self.labels.is_some()).then_some(self)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Volume {
    /// The driver and the volume's handle. None for an in-tree PV.
    pub csi: Option<(Arc<String>, Box<str>)>,
    /// The claim that `claimRef` names.
    pub claim: Option<Key>,
    pub mode: VolumeMode,
    /// A cache does not keep this.
    pub spec: Option<Box<PersistentVolumeSpec>>,
}

impl From<PersistentVolume> for Volume {
    fn from(PersistentVolume { spec, .. }: PersistentVolume) -> Self {
        Self {
            csi: spec.csi.as_ref().map(|csi| (share(csi.driver.clone()), csi.volume_handle.as_str().into())),
            claim: spec.claim_ref.as_ref().map(outrigger_common::storage::ClaimRef::key),
            mode: spec.volume_mode,
            spec: Some(Box::new(spec)),
        }
    }
}

impl Volume {
    pub(super) fn for_cache(self) -> Option<Self> {
        self.csi.is_some().then_some(Self { spec: None, ..self })
    }
}
