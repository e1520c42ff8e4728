//! What is kept of a Pod.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ContainerStatus, PodCondition};
use outrigger_common::cluster::{Key, ObjectMeta};
use serde::{Deserialize, de::IgnoredAny};

use super::records::{Failure, Meta, Shared, Text};
use crate::sidecar;

pub struct Pod {
    pub meta: Meta,
    pub node: Option<Text>,
    pub claims: Box<[Key]>,
    pub has_inline_volume: bool,
    pub phase: Text,
    /// Whether the kubelet has got past mounting the volumes.
    pub is_mounted: bool,
    /// What the scheduler says, while it finds no node.
    pub unschedulable: Option<Box<Failure>>,
    pub failing_sidecar: Option<Box<FailingSidecar>>,
}

/// A container of a driver's own pod that runs a CSI sidecar and is not ready.
pub struct FailingSidecar {
    pub container: String,
    pub program: &'static str,
    /// Set unless it is running.
    pub exit_code: Option<i32>,
    pub since: Timestamp,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PodObject {
    metadata: ObjectMeta,
    spec: Spec,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: Option<String>,
    volumes: Vec<PodVolume>,
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodVolume {
    name: String,
    persistent_volume_claim: Option<ClaimSource>,
    ephemeral: Option<IgnoredAny>,
    csi: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimSource {
    claim_name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    image: String,
    command: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    conditions: Vec<PodCondition>,
    container_statuses: Vec<ContainerStatus>,
}

impl Pod {
    pub fn of(PodObject { metadata, spec, status }: PodObject, shared: &Shared) -> Self {
        let claim_of = |volume: &PodVolume| match &volume.persistent_volume_claim {
            Some(source) => Some(source.claim_name.clone()),
            None => volume.ephemeral.map(|_| format!("{}-{}", metadata.name, volume.name)),
        };
        let condition =
            |name: &str, value: &str| status.conditions.iter().find(|it| it.type_ == name && it.status == value);
        let unschedulable = condition("PodScheduled", "False").map(|it| Failure {
            message: shared.text(it.message.as_deref().unwrap_or_default()),
            time: it.last_transition_time.as_ref().map(|time| time.0),
        });
        Self {
            meta: Meta::of(&metadata),
            claims: spec.volumes.iter().filter_map(claim_of).map(|name| Key::new(&metadata.namespace, &name)).collect(),
            has_inline_volume: spec.volumes.iter().any(|volume| volume.csi.is_some()),
            phase: shared.text(&status.phase),
            is_mounted: status.phase == "Running" || condition("PodReadyToStartContainers", "True").is_some(),
            unschedulable: unschedulable.map(Box::new),
            failing_sidecar: failing_sidecar(&spec.containers, &status.container_statuses).map(Box::new),
            node: spec.node_name.map(|node| shared.text(&node)),
        }
    }

    pub fn may_be_stuck(&self) -> bool {
        *self.phase == "Pending" || self.meta.deletion.is_some() || self.failing_sidecar.is_some()
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase.as_str(), "Succeeded" | "Failed")
    }
}

fn failing_sidecar(containers: &[Container], statuses: &[ContainerStatus]) -> Option<FailingSidecar> {
    containers.iter().find_map(|container| {
        let program = sidecar::of_image(&container.image).or_else(|| sidecar::of_binary(container.command.first()?))?;
        let status = statuses.iter().find(|status| status.name == container.name && !status.ready)?;
        let state = status.state.as_ref()?;
        let (exit_code, since) = if let Some(running) = &state.running {
            (None, &running.started_at)
        } else {
            let ended =
                state.terminated.as_ref().or(status.last_state.as_ref().and_then(|it| it.terminated.as_ref()))?;
            (Some(ended.exit_code), &ended.finished_at)
        };
        let since = since.as_ref().map(|time| time.0).unwrap_or_default();
        Some(FailingSidecar { container: container.name.clone(), program, exit_code, since })
    })
}
