//! The objects that the table tests begin with.

use std::{sync::Arc, time::Duration};

use outrigger_common::{
    cluster::{ObjectMeta, StringMap, api::ApiError},
    retry::Backoff,
    storage::{
        AccessMode, Bytes, ClaimRef, CsiSource, PersistentVolume, PersistentVolumeClaim, ReclaimPolicy, StorageClass,
        Usage,
    },
};
use outrigger_proto::csi::{self, CreateVolumeResponse};
use serde_json::{Value, from_value, json};

use crate::{
    create::{Attempt, Created, Settings},
    intent::{Intent, Naming, PROVISIONED_BY, ProvisionerIdentity, class::ResolvedClass, secrets::Names},
    nodes::LocalNode,
    records::SELECTED_NODE,
    scope::Scope,
};

pub const DRIVER: &str = "driver";
pub const CLASS: &str = "class";
pub const SIZE: Bytes = Bytes(1024);
/// The StorageClass parameter that says where a volume is made.
pub const SERVER: &str = "server";
/// The node of the provisioner's `--node-deployment`.
pub const NODE: &str = "node";
/// The claim's annotation from which a StorageClass takes the Secret's name.
pub const SECRET_NAME: &str = "secret-name";

pub fn settings() -> Settings {
    let local = Some(LocalNode { name: NODE.into(), segment: None });
    Settings {
        scope: Scope { driver: DRIVER.into(), local, ..Scope::default() },
        naming: Naming { prefix: "pvc".into(), length: -1 },
        backoff: Backoff { start: Duration::from_secs(1), max: Duration::from_secs(8) },
        has_topology: false,
        node_election: None,
    }
}

/// The `number` gives the UID, and the time of creation in seconds.
pub fn meta(namespace: &str, name: &str, number: u32) -> ObjectMeta {
    ObjectMeta {
        namespace: namespace.into(),
        name: name.into(),
        uid: format!("{number:08}-0000-0000-0000-000000000000"),
        creation_timestamp: jiff::Timestamp::from_second(number.into()).ok(),
        ..ObjectMeta::default()
    }
}

pub fn claim(name: &str, number: u32) -> PersistentVolumeClaim {
    let mut claim = PersistentVolumeClaim { metadata: meta("ns", name, number), ..PersistentVolumeClaim::default() };
    claim.metadata.annotations.insert("volume.kubernetes.io/storage-provisioner".into(), DRIVER.into());
    claim.metadata.annotations.insert(SELECTED_NODE.into(), NODE.into());
    claim.metadata.annotations.insert(SECRET_NAME.into(), "secret".into());
    claim.spec.storage_class_name = Some(CLASS.into());
    claim.spec.access_modes = vec![AccessMode::ReadWriteOnce];
    claim.spec.resources.requests.storage = Some(SIZE.into());
    claim
}

pub fn class(number: u32, policy: ReclaimPolicy, server: &str, has_secret: bool) -> Arc<StorageClass> {
    let mut parameters = StringMap::from([(SERVER.into(), server.into())]);
    if has_secret {
        let name = format!("${{pvc.annotations['{SECRET_NAME}']}}");
        parameters.insert("csi.storage.k8s.io/provisioner-secret-name".into(), name);
        parameters.insert("csi.storage.k8s.io/provisioner-secret-namespace".into(), "ns".into());
    }
    let metadata = meta("", CLASS, number);
    StorageClass { metadata, provisioner: DRIVER.into(), parameters, reclaim_policy: policy, ..Default::default() }
        .into()
}

pub fn claim_ref(claim: &ObjectMeta) -> ClaimRef {
    let ObjectMeta { namespace, name, uid, .. } = claim;
    ClaimRef { namespace: namespace.clone(), name: name.clone(), uid: uid.clone(), ..ClaimRef::default() }
}

/// A PV as a person or upstream's provisioner writes it.
pub fn volume(name: &str, handle: &str, policy: ReclaimPolicy, claim: &ObjectMeta) -> PersistentVolume {
    let mut volume = PersistentVolume::default();
    volume.metadata.name = name.into();
    volume.metadata.annotations.insert(PROVISIONED_BY.into(), DRIVER.into());
    volume.spec.csi = Some(CsiSource { driver: DRIVER.into(), volume_handle: handle.into(), ..CsiSource::default() });
    volume.spec.persistent_volume_reclaim_policy = policy;
    volume.spec.claim_ref = Some(claim_ref(claim));
    volume
}

/// Stands in for the step `Prepare`, for a claim with no source and no topology.
pub fn intent(name: &str, claim: &PersistentVolumeClaim, class: &StorageClass) -> Arc<Intent> {
    let (resolved, meta) = (ResolvedClass::of(class, None).unwrap(), &claim.metadata);
    Arc::new(Intent {
        name: name.into(),
        claim: claim_ref(meta),
        class: CLASS.into(),
        class_uid: class.metadata.uid.clone(),
        policy: class.reclaim_policy,
        bytes: SIZE,
        usage: Usage { access_modes: claim.spec.access_modes.clone(), ..Usage::default() },
        parameters: resolved.parameters().unwrap(),
        secrets: resolved.secrets(&Names { volume: name, claim: &meta.key(), annotations: &meta.annotations }).unwrap(),
        ..Intent::default()
    })
}

/// What the provisioner makes of the driver's reply.
pub fn created(attempt: Attempt, handle: &str, is_too_small: bool) -> Created {
    let capacity_bytes = if is_too_small { 1 } else { SIZE.0 };
    let volume = Some(csi::Volume { volume_id: handle.into(), capacity_bytes, ..csi::Volume::default() });
    let identity = ProvisionerIdentity { driver: DRIVER.into(), ..ProvisionerIdentity::default() };
    attempt.read_reply(CreateVolumeResponse { volume }, &identity).unwrap()
}

/// Applies a strategic patch to the fields of a PV that the provisioner patches.
pub fn apply(patch: &Value, volume: &mut PersistentVolume) {
    let meta = &mut volume.metadata;
    meta.annotations.retain(|key, _| patch["metadata"]["annotations"].get(key) != Some(&Value::Null));
    if let Some(finalizers) = patch["metadata"].get("$setElementOrder/finalizers") {
        meta.finalizers = from_value(finalizers.clone()).unwrap();
    }
    if let Some(policy) = patch["spec"].get("persistentVolumeReclaimPolicy") {
        volume.spec.persistent_volume_reclaim_policy = from_value(policy.clone()).unwrap();
    }
}

pub fn api_error(code: u16) -> ApiError {
    ApiError::Status(from_value(json!({"code": code, "message": code.to_string()})).unwrap())
}
