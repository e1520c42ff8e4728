//! What is kept of each object. A cluster may have 50,000 volumes, so equal values are shared.

use std::sync::Arc;

use csi_provisioner::names::{DELETION_SECRET, ORPHAN_LABEL};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::{core::v1 as core, storage::v1 as storage},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use outrigger_common::{
    cluster::{self, Interner, Key, ObjectMeta, StringMap, fingerprint, secrets::SecretRef},
    migration::{self, VolumeIdentity},
    snapshot::{self, SnapshotError, VolumeSnapshot, VolumeSnapshotContent},
    storage::{
        AccessMode, Bytes, PersistentVolume, PersistentVolumeClaim, Phase, Quantity, ReclaimPolicy, ResourceList,
        annotation,
    },
    text,
};
use serde::Deserialize;

use crate::name::{Name, Resource};

/// The API allows no more for a VolumeAttachment's error or a new Event's note.
const MAX_MESSAGE_BYTES: usize = 1024;

pub type Text = Arc<String>;

#[derive(Default)]
pub struct Shared {
    texts: Interner<String>,
    secrets: Interner<Secrets>,
}

impl Shared {
    pub fn text(&self, text: &str) -> Text {
        self.texts.share(text::prefix(text, MAX_MESSAGE_BYTES).into())
    }

    fn snapshot_failure(&self, error: Option<SnapshotError>) -> Option<Failure> {
        error.and_then(|error| Some(Failure { message: self.text(&error.message?), time: error.time }))
    }
}

pub struct Meta {
    /// The fingerprint of the UID.
    pub uid: u64,
    pub created: Timestamp,
    pub deletion: Option<Box<Deletion>>,
}

pub struct Deletion {
    pub since: Timestamp,
    pub uid: String,
    pub finalizers: Vec<String>,
}

impl Meta {
    pub fn of(meta: &ObjectMeta) -> Self {
        let deletion = |since| Deletion { since, uid: meta.uid.clone(), finalizers: meta.finalizers.clone() }.into();
        Self {
            uid: fingerprint(&meta.uid),
            created: meta.creation_timestamp.unwrap_or_default(),
            deletion: meta.deletion_timestamp.map(deletion),
        }
    }
}

/// An error from an Event or a status.
#[derive(Clone)]
pub struct Failure {
    pub message: Text,
    pub time: Option<Timestamp>,
}

pub fn size(list: &ResourceList) -> Bytes {
    list.storage.as_ref().and_then(|size| size.bytes().ok()).unwrap_or_default()
}

fn key_in(namespace: &str, name: Option<&str>) -> Option<Key> {
    name.filter(|name| !name.is_empty()).map(|name| Key::new(namespace, name))
}

pub struct Claim {
    pub meta: Meta,
    pub volume: Option<Key>,
    pub requested: Bytes,
    pub state: ClaimState,
}

pub enum ClaimState {
    Unbound(Box<Request>),
    Bound,
    /// It is bound, and asks for another size or VolumeAttributesClass.
    Changing(Box<Change>),
}

pub struct Request {
    pub class: Option<Text>,
    pub attributes_class: Option<Text>,
    pub selected_node: Option<Text>,
    pub source: Option<Source>,
}

pub enum Source {
    Object(Name),
    /// The kind that a populator is to fill the volume from.
    Populator(String),
}

pub struct Change {
    pub capacity: Bytes,
    /// Set if it is not the current one.
    pub wanted_class: Option<Key>,
    pub is_infeasible: bool,
    /// Each with its type.
    pub conditions: Vec<(String, Failure)>,
}

impl Claim {
    pub fn of(PersistentVolumeClaim { metadata, spec, status }: PersistentVolumeClaim, shared: &Shared) -> Self {
        let text = |text: Option<&str>| text.filter(|text| !text.is_empty()).map(|text| shared.text(text));
        let (requested, capacity) = (size(&spec.resources.requests), size(&status.capacity));
        let attributes_class = spec.volume_attributes_class_name.as_deref();
        let wanted_class = key_in("", attributes_class)
            .filter(|_| attributes_class != status.current_volume_attributes_class_name.as_deref());
        let state = if status.phase != Phase::Bound {
            let source = spec.data_source_ref.or(spec.data_source).map(|source| {
                let key = Key::new(source.namespace.as_ref().unwrap_or(&metadata.namespace), &source.name);
                match source.kind.as_str() {
                    "PersistentVolumeClaim" => Source::Object(Resource::Claim.named(&key)),
                    "VolumeSnapshot" => Source::Object(Resource::Snapshot.named(&key)),
                    _ => Source::Populator(source.kind),
                }
            });
            ClaimState::Unbound(Box::new(Request {
                class: text(metadata.annotation(annotation::BETA_STORAGE_CLASS).or(spec.storage_class_name.as_deref())),
                attributes_class: text(attributes_class),
                selected_node: text(metadata.annotation(annotation::SELECTED_NODE)),
                source,
            }))
        } else if requested > capacity || wanted_class.is_some() {
            let condition = |it: core::PersistentVolumeClaimCondition| {
                // A ModifyVolumeError has the gRPC code in its reason, where other errors have it in their message.
                let message = match (it.reason.filter(|_| it.type_ == "ModifyVolumeError"), it.message) {
                    (Some(code), message) => format!("code = {code} desc = {}", message.unwrap_or_default()),
                    (None, message) => message.unwrap_or_default(),
                };
                (it.type_, Failure { message: shared.text(&message), time: it.last_transition_time.map(|it| it.0) })
            };
            let modification = status.modify_volume_status.as_ref().map(|it| &it.status);
            let mut stages = status.allocated_resource_statuses.values().chain(modification);
            ClaimState::Changing(Box::new(Change {
                capacity,
                wanted_class,
                is_infeasible: stages.any(|stage| stage.ends_with("Infeasible")),
                conditions: status.conditions.into_iter().map(condition).collect(),
            }))
        } else {
            ClaimState::Bound
        };
        Self { meta: Meta::of(&metadata), volume: key_in("", Some(&spec.volume_name)), requested, state }
    }

    pub fn request(&self) -> Option<&Request> {
        if let ClaimState::Unbound(request) = &self.state { Some(request) } else { None }
    }

    pub fn source(&self) -> Option<&Name> {
        if let Some(Source::Object(name)) = &self.request()?.source { Some(name) } else { None }
    }
}

pub struct Volume {
    pub meta: Meta,
    /// None for a PV that no CSI driver serves.
    pub driver: Option<Text>,
    pub handle: Box<str>,
    /// It is equal for any two handles that may name one volume.
    pub identity: Option<VolumeIdentity>,
    pub claim: Option<Key>,
    pub phase: Phase,
    pub phase_since: Timestamp,
    /// The message of the phase `Failed`.
    pub failure: Option<Text>,
    pub policy: ReclaimPolicy,
    pub is_single_node: bool,
    /// Only an orphan has it.
    pub orphan: Option<Box<OrphanUids>>,
    pub secrets: Arc<Secrets>,
}

/// The UID of an orphan PV, and the one in its `claimRef`.
pub struct OrphanUids {
    pub volume: String,
    pub claim: String,
}

#[derive(Default, PartialEq, Eq, Hash)]
pub struct Secrets {
    pub delete: Option<SecretRef>,
    pub publish: Option<SecretRef>,
    pub expand: Option<SecretRef>,
    pub modify: Option<SecretRef>,
    pub mount: [Option<SecretRef>; 2],
}

/// The fields of a PV's status that the sidecars have no use for.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct VolumeStatus {
    message: String,
}

impl Volume {
    pub fn of(volume: PersistentVolume, status: &VolumeStatus, shared: &Shared) -> Self {
        let PersistentVolume { metadata, spec, .. } = &volume;
        let (meta, phase, policy) = (Meta::of(metadata), volume.status.phase, spec.persistent_volume_reclaim_policy);
        let annotated = |name, namespace| SecretRef::from_pair(&metadata.annotations, name, namespace);
        let modify = annotated(annotation::MODIFY_SECRET_NAME, annotation::MODIFY_SECRET_NAMESPACE);
        let delete = annotated(DELETION_SECRET[0], DELETION_SECRET[1]);
        let is_shared = |mode: &AccessMode| matches!(mode, AccessMode::ReadOnlyMany | AccessMode::ReadWriteMany);
        let is_single_node = !spec.access_modes.iter().any(is_shared);
        let is_labelled = metadata.labels.get(ORPHAN_LABEL).is_some_and(|value| value == "true");
        let orphan = (is_labelled && policy == ReclaimPolicy::Retain && phase != Phase::Bound).then(|| {
            let claim = spec.claim_ref.as_ref().map(|claim| claim.uid.clone()).unwrap_or_default();
            Box::new(OrphanUids { volume: metadata.uid.clone(), claim })
        });
        let claim = spec.claim_ref.as_ref().map(|claim| Key::new(&claim.namespace, &claim.name));
        let phase_since = volume.status.last_phase_transition_time.unwrap_or(meta.created);
        let csi_plugin = spec.csi.as_ref().and_then(|csi| migration::for_driver(&csi.driver));
        let identity = VolumeIdentity::of(csi_plugin.or_else(|| migration::for_volume(spec)), volume.clone());
        let csi = migration::resolve(volume).map(|resolved| resolved.csi).unwrap_or_default();
        let secrets = Secrets {
            delete,
            publish: csi.controller_publish_secret_ref,
            modify: modify.or_else(|| csi.controller_expand_secret_ref.clone()),
            expand: csi.controller_expand_secret_ref,
            mount: [csi.node_stage_secret_ref, csi.node_publish_secret_ref],
        };
        Self {
            meta,
            driver: (!csi.driver.is_empty()).then(|| shared.text(&csi.driver)),
            identity,
            handle: csi.volume_handle.into(),
            claim,
            phase,
            phase_since,
            failure: (phase == Phase::Failed).then(|| shared.text(&status.message)),
            policy,
            is_single_node,
            orphan,
            secrets: shared.secrets.share(secrets),
        }
    }
}

pub struct Attachment {
    pub meta: Meta,
    pub driver: Text,
    pub node: Text,
    pub node_id: Option<Text>,
    /// None for a pod's inline volume.
    pub volume: Option<Key>,
    pub is_attached: bool,
    /// The `detachError` once it is deleted, and the `attachError` before.
    pub failure: Option<Box<Failure>>,
}

impl Attachment {
    pub fn of(metadata: &ObjectMeta, attachment: storage::VolumeAttachment, shared: &Shared) -> Self {
        let (spec, status) = (attachment.spec, attachment.status.unwrap_or_default());
        let error = if metadata.is_deleting() { status.detach_error } else { status.attach_error };
        let failure = |error: storage::VolumeError| Failure {
            message: shared.text(&error.message.unwrap_or_default()),
            time: error.time.map(|time| time.0),
        };
        Self {
            meta: Meta::of(metadata),
            driver: shared.text(&spec.attacher),
            node: shared.text(&spec.node_name),
            node_id: metadata.annotation(csi_attacher::NODE_ID).map(|id| shared.text(id)),
            volume: key_in("", spec.source.persistent_volume_name.as_deref()),
            is_attached: status.attached,
            failure: error.map(failure).map(Box::new),
        }
    }
}

pub struct Snapshot {
    pub meta: Meta,
    pub claim: Option<Key>,
    pub class: Option<Key>,
    pub content: Option<Key>,
    pub is_ready: bool,
    pub failure: Option<Failure>,
}

impl Snapshot {
    pub fn of(VolumeSnapshot { metadata, spec, status }: VolumeSnapshot, shared: &Shared) -> Self {
        let content = status.bound_volume_snapshot_content_name.or(spec.source.volume_snapshot_content_name);
        Self {
            meta: Meta::of(&metadata),
            claim: key_in(&metadata.namespace, spec.source.persistent_volume_claim_name.as_deref()),
            class: key_in("", spec.volume_snapshot_class_name.as_deref()),
            content: key_in("", content.as_deref()),
            is_ready: status.ready_to_use == Some(true),
            failure: shared.snapshot_failure(status.error),
        }
    }
}

pub struct Content {
    pub meta: Meta,
    pub driver: Text,
    pub snapshot: Key,
    pub secret: Option<SecretRef>,
    /// The snapshotter does not know yet what its `CreateSnapshot` has made.
    pub has_open_call: bool,
    pub is_ready: bool,
    pub failure: Option<Failure>,
}

impl Content {
    pub fn of(VolumeSnapshotContent { metadata, spec, status }: VolumeSnapshotContent, shared: &Shared) -> Self {
        Self {
            meta: Meta::of(&metadata),
            driver: shared.text(&spec.driver),
            snapshot: spec.volume_snapshot_ref.key(),
            secret: snapshot::names::CONTENT.secret(&metadata).filter(|secret| !secret.name.is_empty()),
            has_open_call: metadata.annotation(snapshot::names::CONTENT.being_created).is_some(),
            is_ready: status.as_ref().is_some_and(|status| status.ready_to_use == Some(true)),
            failure: shared.snapshot_failure(status.and_then(|status| status.error)),
        }
    }
}

pub struct Node {
    pub labels: Vec<(Text, Text)>,
    pub not_ready_since: Option<Timestamp>,
    /// Its kubelet has stopped reporting, which makes its `Ready` condition `Unknown`.
    pub is_unreachable: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    conditions: Vec<core::NodeCondition>,
}

impl Node {
    pub fn of(metadata: &ObjectMeta, status: NodeStatus, shared: &Shared) -> Self {
        let not_ready = status.conditions.into_iter().find(|it| it.type_ == "Ready" && it.status != "True");
        Self {
            labels: metadata.labels.iter().map(|(key, value)| (shared.text(key), shared.text(value))).collect(),
            is_unreachable: not_ready.as_ref().is_some_and(|it| it.status == "Unknown"),
            not_ready_since: not_ready.map(|it| it.last_transition_time.map(|time| time.0).unwrap_or_default()),
        }
    }

    pub fn labels(&self) -> StringMap {
        self.labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
    }
}

pub struct Lease {
    /// Empty once it has been released.
    pub holder: String,
    pub expires: Timestamp,
}

impl Lease {
    pub fn of(cluster::Lease { metadata, spec }: cluster::Lease) -> Self {
        let renewed = spec.renew_time.map(|time| time.0).or(metadata.creation_timestamp).unwrap_or_default();
        let duration = SignedDuration::from_secs(spec.lease_duration_seconds.unwrap_or_default().into());
        Self {
            holder: spec.holder_identity.unwrap_or_default(),
            expires: renewed.checked_add(duration).unwrap_or(renewed),
        }
    }
}

/// A CSIStorageCapacity.
pub struct Capacity {
    /// None matches no node.
    pub nodes: Option<LabelSelector>,
    pub largest_volume: Bytes,
}

impl Capacity {
    pub fn of(capacity: storage::CSIStorageCapacity) -> Self {
        let size = capacity.maximum_volume_size.or(capacity.capacity);
        let largest_volume = size.and_then(|size| Quantity(size.0).bytes().ok()).unwrap_or_default();
        Self { nodes: capacity.node_topology, largest_volume }
    }
}
