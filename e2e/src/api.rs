//! The API server as an administrator sees it, in plain JSON.

use anyhow::{Context, Result, ensure};
use http::{Method, Request, StatusCode};
use kube::client::Body;
use serde_json::{Value, json};

use crate::wait;

/// Each kind's API version, and whether it is namespaced.
const KINDS: [(&str, bool, &str); 16] = [
    ("v1", false, "Namespace Node PersistentVolume"),
    ("v1", true, "ConfigMap Event PersistentVolumeClaim Pod Secret ServiceAccount"),
    ("admissionregistration.k8s.io/v1", false, "ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding"),
    ("apiextensions.k8s.io/v1", false, "CustomResourceDefinition"),
    ("apps/v1", true, "Deployment ReplicaSet"),
    ("authorization.k8s.io/v1", false, "SubjectAccessReview"),
    ("coordination.k8s.io/v1", true, "Lease"),
    ("gateway.networking.k8s.io/v1beta1", true, "ReferenceGrant"),
    ("groupsnapshot.storage.k8s.io/v1", false, "VolumeGroupSnapshotClass VolumeGroupSnapshotContent"),
    ("groupsnapshot.storage.k8s.io/v1", true, "VolumeGroupSnapshot"),
    ("monitoring.coreos.com/v1", true, "PodMonitor PrometheusRule"),
    ("rbac.authorization.k8s.io/v1", false, "ClusterRole ClusterRoleBinding"),
    ("rbac.authorization.k8s.io/v1", true, "Role RoleBinding"),
    ("snapshot.storage.k8s.io/v1", false, "VolumeSnapshotClass VolumeSnapshotContent"),
    ("snapshot.storage.k8s.io/v1", true, "VolumeSnapshot"),
    ("storage.k8s.io/v1", false, "CSIDriver CSINode StorageClass VolumeAttachment VolumeAttributesClass"),
];

pub fn describe(kind: &str) -> (&'static str, bool, String) {
    let known = KINDS.into_iter().find(|(.., kinds)| kinds.split(' ').any(|known| known == kind));
    // The one kind left is CSIStorageCapacity.
    let (version, namespaced, _) = known.unwrap_or(("storage.k8s.io/v1", true, ""));
    let kind = kind.to_lowercase();
    let plural = kind
        .strip_suffix('y')
        .map_or_else(|| format!("{kind}{}", if kind.ends_with('s') { "es" } else { "s" }), |stem| format!("{stem}ies"));
    (version, namespaced, plural)
}

/// Works in one namespace, wherever a kind has them.
#[derive(Clone)]
pub struct Api {
    pub client: kube::Client,
    pub namespace: String,
}

impl Api {
    #[must_use]
    pub fn within(&self, namespace: &str) -> Self {
        Self { client: self.client.clone(), namespace: namespace.into() }
    }

    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<(StatusCode, Value)> {
        let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let body = body.map_or_else(Body::empty, |body| body.to_string().into_bytes().into());
        let request = Request::builder().method(method).uri(path).header("content-type", content_type).body(body)?;
        // The API server sets no deadline on what it passes on to a pod.
        let response = tokio::time::timeout(wait::DEADLINE, self.client.send(request)).await??;
        let (status, bytes) = (response.status(), response.into_body().collect_bytes().await?);
        Ok((status, serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into())))
    }

    pub async fn call(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value> {
        let (status, reply) = self.send(method.clone(), path, body).await?;
        ensure!(status.is_success(), "{method} {path}: {status}: {}", reply["message"]);
        Ok(reply)
    }

    pub fn collection(&self, kind: &str) -> String {
        let (version, namespaced, plural) = describe(kind);
        let scope = if namespaced { format!("/namespaces/{}", self.namespace) } else { String::new() };
        format!("/{}/{version}{scope}/{plural}", if version == "v1" { "api" } else { "apis" })
    }

    pub fn object(&self, kind: &str, name: &str) -> Object {
        Object { api: self.clone(), path: format!("{}/{name}", self.collection(kind)), name: name.into() }
    }

    pub async fn create(&self, kind: &str, name: &str, body: Value) -> Result<Object> {
        let body = merged(json!({"apiVersion": describe(kind).0, "kind": kind, "metadata": {"name": name}}), body);
        self.call(Method::POST, &self.collection(kind), Some(&body)).await?;
        Ok(self.object(kind, name))
    }

    pub async fn list(&self, kind: &str) -> Result<Vec<Value>> {
        Ok(self.call(Method::GET, &self.collection(kind), None).await?["items"].as_array().cloned().unwrap_or_default())
    }

    pub async fn until_listed(&self, kind: &str, what: &str, holds: impl Fn(&[Value]) -> bool) -> Result<Vec<Value>> {
        wait::find(what, async || Ok(Some(self.list(kind).await?).filter(|all| holds(all)))).await
    }

    /// Defines a kind that accepts any fields.
    pub async fn define(&self, kind: &str) -> Result<()> {
        self.install(kind, definition(kind)?).await
    }

    /// Creates the CRD of `kind`, and waits until it is served.
    pub(crate) async fn install(&self, kind: &str, definition: Value) -> Result<()> {
        let (group, plural) = (text(&definition["spec"]["group"]), describe(kind).2);
        let version = text(&definition["spec"]["versions"][0]["name"]);
        let (name, path) = (format!("{plural}.{group}"), format!("/apis/{group}/{version}/{plural}?limit=1"));
        // Another scenario may have defined it first.
        let created = self.create("CustomResourceDefinition", &name, definition).await;
        wait::find(kind, async || Ok(self.call(Method::GET, &path, None).await.ok()))
            .await
            .map(drop)
            .or_else(|error| created.and(Err(error)))
    }
}

/// The CRD of a kind that accepts any fields.
pub(crate) fn definition(kind: &str) -> Result<Value> {
    let (api_version, namespaced, plural) = describe(kind);
    let (group, version) = api_version.split_once('/').context("no group")?;
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    Ok(json!({
        "metadata": {"annotations": {"api-approved.kubernetes.io": "unapproved, for tests"}},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": if namespaced { "Namespaced" } else { "Cluster" },
            "versions": [{"name": version, "served": true, "storage": true, "schema": schema}],
        },
    }))
}

/// An object's address. The object need not exist.
#[derive(Clone)]
pub struct Object {
    api: Api,
    pub path: String,
    pub name: String,
}

impl Object {
    /// The same object, read and written at another version than `v1`.
    #[must_use]
    pub fn at_version(&self, version: &str) -> Self {
        Self { path: self.path.replacen("/v1/", &format!("/{version}/"), 1), ..self.clone() }
    }

    pub async fn get(&self) -> Result<Option<Value>> {
        let (status, reply) = self.api.send(Method::GET, &self.path, None).await?;
        ensure!(status.is_success() || status == StatusCode::NOT_FOUND, "GET {}: {status}", self.path);
        Ok(status.is_success().then_some(reply))
    }

    pub async fn read(&self) -> Result<Value> {
        self.api.call(Method::GET, &self.path, None).await
    }

    pub async fn uid(&self) -> Result<String> {
        Ok(text(&self.read().await?["metadata"]["uid"]).into())
    }

    pub async fn patch(&self, patch: Value) -> Result<Value> {
        self.api.call(Method::PATCH, &self.path, Some(&patch)).await
    }

    pub async fn patch_status(&self, status: Value) -> Result<Value> {
        self.api.call(Method::PATCH, &format!("{}/status", self.path), Some(&json!({"status": status}))).await
    }

    pub async fn delete(&self) -> Result<()> {
        self.api.call(Method::DELETE, &self.path, None).await.map(drop)
    }

    /// Fails if the object no longer has that `resourceVersion`.
    pub async fn delete_at(&self, version: &Value) -> Result<()> {
        let options = json!({"preconditions": {"resourceVersion": version}});
        self.api.call(Method::DELETE, &self.path, Some(&options)).await.map(drop)
    }

    pub async fn delete_and_wait(&self) -> Result<()> {
        self.delete().await?;
        self.until_gone().await
    }

    /// Deletes it, finalizers or not.
    pub async fn purge(&self) -> Result<()> {
        self.api.send(Method::DELETE, &self.path, Some(&json!({"gracePeriodSeconds": 0}))).await?;
        self.api.send(Method::PATCH, &self.path, Some(&json!({"metadata": {"finalizers": null}}))).await?;
        self.until_gone().await
    }

    pub async fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Result<Value> {
        let mut last = None;
        let found = wait::find(what, async || {
            last = self.get().await?;
            Ok(last.clone().filter(&holds))
        });
        let found = found.await;
        if let Some(last) = &mut last {
            last["metadata"]["managedFields"].take();
        }
        found.with_context(|| format!("{} is {}", self.path, json!(last)))
    }

    /// Waits for the value at a JSON pointer. Null stands for an absent one.
    pub async fn until_field(&self, pointer: &str, value: impl Into<Value>) -> Result<Value> {
        let value = value.into();
        self.until(&format!("{pointer} to be {value}"), |object| {
            *object.pointer(pointer).unwrap_or(&Value::Null) == value
        })
        .await
    }

    pub async fn until_gone(&self) -> Result<()> {
        wait::find(&format!("{} to go", self.path), async || Ok(self.get().await?.is_none().then_some(()))).await
    }

    pub async fn events(&self, reason: &str) -> Result<Vec<Value>> {
        let namespace = if self.path.contains("/namespaces/") { &self.api.namespace } else { "default" };
        let path = format!(
            "{}?fieldSelector=involvedObject.name={},reason={reason}",
            self.api.within(namespace).collection("Event"),
            self.name
        );
        Ok(self.api.call(Method::GET, &path, None).await?["items"].as_array().cloned().unwrap_or_default())
    }

    /// Waits for an event whose message has `part`.
    pub async fn event(&self, reason: &str, part: &str) -> Result<Value> {
        let find =
            async || Ok(self.events(reason).await?.into_iter().find(|event| text(&event["message"]).contains(part)));
        wait::find(&format!("the event {reason} {part:?} on {}", self.name), find).await
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn has(list: &Value, item: &str) -> bool {
    list.as_array().is_some_and(|list| list.iter().any(|found| found == item))
}

/// `base` with a JSON merge patch applied.
pub fn merged(base: Value, patch: Value) -> Value {
    let Value::Object(changes) = patch else { return patch };
    let mut fields = if let Value::Object(fields) = base { fields } else { serde_json::Map::new() };
    for (key, change) in changes {
        let old = fields.remove(&key).unwrap_or_default();
        if !change.is_null() {
            fields.insert(key, merged(old, change));
        }
    }
    fields.into()
}
