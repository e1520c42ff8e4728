//! The fields of workloads and roles that decide whether a swap is safe.

use std::collections::BTreeMap;

use k8s_openapi::api::rbac::v1::{AggregationRule, PolicyRule};
use outrigger_common::driver::Platform;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use crate::{cluster::Unread, sidecar};

#[derive(Default)]
pub struct Manifests {
    pub workloads: Vec<Workload>,
    pub roles: Vec<Role>,
    pub bindings: Vec<Binding>,
    /// The places in a `ConfigMap` that name a sidecar's image, each with that image.
    pub configured_images: Vec<(String, String)>,
    /// The documents that are not Kubernetes objects.
    pub skipped: Vec<String>,
    pub unread: Vec<Unread>,
    /// A cluster has all of its roles, so an account without a binding is known to have no rights.
    pub has_all_roles: bool,
    /// The workloads are a cluster's from all namespaces, where anyone may have given an image a sidecar's name.
    pub has_all_namespaces: bool,
    /// The namespace of the objects that name none.
    pub namespace: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub labels: BTreeMap<String, Word>,
}

pub struct Workload {
    pub kind: String,
    pub metadata: Metadata,
    pub pod: PodSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    service_account_name: String,
    service_account: String,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
    os: Value,
    node_selector: Value,
    affinity: Value,
}

impl PodSpec {
    pub fn account(&self) -> &str {
        [&self.service_account_name, &self.service_account]
            .into_iter()
            .find(|it| !it.is_empty())
            .map_or("default", |it| it)
    }

    pub fn platform(&self) -> Platform {
        let names_windows = |field: &Value| field.to_string().contains("\"windows\"");
        let is_for_windows = [&self.os, &self.node_selector, &self.affinity].into_iter().any(names_windows);
        if is_for_windows { Platform::Windows } else { Platform::Unix }
    }

    pub fn containers(&self) -> impl Iterator<Item = &Container> {
        self.init_containers.iter().chain(&self.containers)
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub image: String,
    pub command: Vec<Word>,
    pub args: Vec<Word>,
    pub env: Vec<Variable>,
    pub env_from: Vec<IgnoredAny>,
    liveness_probe: Handler,
    readiness_probe: Handler,
    startup_probe: Handler,
    lifecycle: Lifecycle,
}

impl Container {
    /// The commands that the kubelet runs in the container, each with the field that names it.
    pub fn execs(&self) -> impl Iterator<Item = (&'static str, &[Word])> {
        let handlers = [
            ("livenessProbe", &self.liveness_probe),
            ("readinessProbe", &self.readiness_probe),
            ("startupProbe", &self.startup_probe),
            ("postStart", &self.lifecycle.post_start),
            ("preStop", &self.lifecycle.pre_stop),
        ];
        handlers.into_iter().map(|(field, it)| (field, it.exec.command.as_slice())).filter(|(_, it)| !it.is_empty())
    }
}

/// Text that a template may have left unquoted, so that YAML reads it as a number or a boolean.
#[derive(Default, Deserialize)]
#[serde(from = "Value")]
pub struct Word(pub String);

impl From<Value> for Word {
    fn from(value: Value) -> Self {
        Self(value.as_str().map_or_else(|| value.to_string(), String::from))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Variable {
    pub name: String,
    pub value: Word,
    pub value_from: Option<Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Lifecycle {
    post_start: Handler,
    pre_stop: Handler,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Handler {
    exec: Exec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Exec {
    command: Vec<Word>,
}

/// A `Role` or a `ClusterRole`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Role {
    pub kind: String,
    pub metadata: Metadata,
    pub rules: Vec<PolicyRule>,
    pub aggregation_rule: Option<AggregationRule>,
}

/// A `RoleBinding` or a `ClusterRoleBinding`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Binding {
    pub kind: String,
    pub metadata: Metadata,
    pub role_ref: Reference,
    pub subjects: Vec<Reference>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Reference {
    pub kind: String,
    pub name: String,
    pub namespace: String,
}

impl Manifests {
    /// Keeps what matters of an object. The items of a typed list, as the API server sends it, have no `kind`.
    pub fn add(&mut self, kind: &str, mut object: Value) -> serde_json::Result<()> {
        drop_nulls(&mut object);
        let metadata = || Metadata::deserialize(&object["metadata"]);
        let pod = match kind {
            "Role" | "ClusterRole" => {
                self.roles.push(Role { kind: kind.into(), ..Role::deserialize(&object)? });
                None
            }
            "RoleBinding" | "ClusterRoleBinding" => {
                self.bindings.push(Binding { kind: kind.into(), ..Binding::deserialize(&object)? });
                None
            }
            "ConfigMap" => {
                for (key, value) in object["data"].as_object().into_iter().flatten() {
                    if let Some(image) = value.as_str().and_then(named_image) {
                        self.configured_images
                            .push((format!("ConfigMap {}, key {key}", metadata()?.name), image.into()));
                    }
                }
                None
            }
            "Pod" => object.pointer("/spec"),
            "CronJob" => object.pointer("/spec/jobTemplate/spec/template/spec"),
            _ => object.pointer("/spec/template/spec"),
        };
        if let Some(pod) = pod.filter(|pod| pod.get("containers").is_some()) {
            self.workloads.push(Workload { kind: kind.into(), metadata: metadata()?, pod: PodSpec::deserialize(pod)? });
        }
        Ok(())
    }

    /// `helm template` leaves out most namespaces, but a binding's subject has to name its own.
    pub fn namespace_of<'a>(&'a self, metadata: &'a Metadata) -> &'a str {
        let accounts = || self.bindings.iter().flat_map(|it| &it.subjects).filter(|it| it.kind == "ServiceAccount");
        let is_of_workload = |account: &&Reference| {
            let mut unplaced = self.workloads.iter().filter(|it| it.metadata.namespace.is_empty());
            !account.namespace.is_empty() && unplaced.any(|it| it.pod.account() == account.name)
        };
        match &self.namespace {
            _ if !metadata.namespace.is_empty() => &metadata.namespace,
            Some(given) => given,
            None => accounts().find(is_of_workload).map_or("default", |account| &account.namespace),
        }
    }
}

/// The sidecar's image that a variable's value or an argument such as `--image=IMAGE` names.
pub fn named_image(text: &str) -> Option<&str> {
    let image = text.rsplit('=').next()?.trim();
    let is_image = !image.contains(char::is_whitespace) && !image.starts_with('/') && !image.contains("://");
    (is_image && image.contains('/') && image.contains([':', '@']) && sidecar::of_image(image).is_some())
        .then_some(image)
}

/// Kubernetes reads a null field as an absent one, and templates leave many.
fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, field| {
            drop_nulls(field);
            !field.is_null()
        }),
        Value::Array(items) => items.retain_mut(|item| {
            drop_nulls(item);
            !item.is_null()
        }),
        _ => {}
    }
}
