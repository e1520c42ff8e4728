//! What most scenarios need.

pub use std::time::Duration;
use std::{collections::BTreeMap, fmt::Debug};

pub use anyhow::Result;
pub use outrigger_e2e::{
    api::{Object, has, merged, text},
    driver::{Act, ControllerRpc},
    process::Signal,
    proxy::Verdict,
    roles::Role::{Attacher, Provisioner, Resizer},
    sidecar::Sidecar,
    wait::{self, many},
    world::World,
};
pub use outrigger_proto::csi::{
    ControllerExpandVolumeRequest as Expand, ControllerModifyVolumeRequest as Modify,
    ControllerPublishVolumeRequest as Publish, ControllerUnpublishVolumeRequest as Unpublish,
    CreateVolumeRequest as Create, DeleteVolumeRequest as Delete,
};
pub use serde_json::{Value, json};
pub use tonic::Code;

/// With these flags a retry comes after a scenario's deadline, so only a watch event can bring progress.
pub const NO_RETRIES: &str = "--retry-interval-start=10m --retry-interval-max=10m";
pub const QUICK_RETRIES: &str = "--retry-interval-start=50ms --retry-interval-max=200ms";
/// To show that an object is not retried, a marker object fails afterwards with an ordinary error. When the driver has
/// had this many calls for the marker, an ordinary back-off of the first object would have ended several times.
pub const MARKER_CALLS: usize = 6;
pub const GIB: i64 = 1 << 30;
pub const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
pub const PROVISIONER_FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";

/// A CSI message as JSON, without unset fields, and with secrets and mount flags stripped.
pub fn shown(message: &impl Debug) -> Value {
    serde_json::from_str(&format!("{message:?}")).unwrap()
}

pub fn secret_data(value: &str) -> BTreeMap<String, String> {
    [("key".into(), value.into())].into()
}

pub fn secret_parameters(w: &World, stem: &str, name: &str) -> Value {
    json!({format!("csi.storage.k8s.io/{stem}-name"): name, format!("csi.storage.k8s.io/{stem}-namespace"): w.name})
}

pub fn sized(size: &str) -> Value {
    json!({"spec": {"resources": {"requests": {"storage": size}}}})
}

pub fn on_node(w: &World, node: &str) -> Value {
    json!({"metadata": {"annotations": {SELECTED_NODE: w.own(node)}}})
}

pub fn reclaim(policy: &str) -> Value {
    json!({"spec": {"persistentVolumeReclaimPolicy": policy}})
}

pub fn holds(object: &Value, finalizer: &str) -> bool {
    has(&object["metadata"]["finalizers"], finalizer)
}

pub fn attacher_finalizer(w: &World) -> String {
    format!("external-attacher/{}", w.driver_name().replace('.', "-"))
}

/// The name of the resizer's workqueue in its metrics.
pub fn resizer_queue(w: &World) -> String {
    format!("{}-pvc", w.driver_name())
}

pub fn conditions(claim: &Value) -> Vec<&str> {
    let mut kinds: Vec<_> =
        claim["status"]["conditions"].as_array().into_iter().flatten().map(|it| text(&it["type"])).collect();
    kinds.sort_unstable();
    kinds
}

pub fn enable(w: &World, capabilities: &[ControllerRpc]) {
    w.driver.storage().controller.extend(capabilities);
}

/// The sidecars' requests that the audit log shows for one verb on one resource.
pub fn requests(w: &World, verb: &str, resource: &str) -> usize {
    w.plane
        .audit(&w.name)
        .unwrap()
        .iter()
        .filter(|it| it["verb"] == verb && it["objectRef"]["resource"] == resource)
        .count()
}
