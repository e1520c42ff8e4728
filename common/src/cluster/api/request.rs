//! One request to the API server, as a value.

use bytes::Bytes;
use http::{Method, header};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{ApiError, permissions::Rule};
use crate::cluster::{Key, Kind};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');

#[derive(Clone, Debug, PartialEq)]
pub enum Patch {
    Merge(Value),
    Strategic(Value),
    Json(Value),
}

/// What a patch is addressed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Object,
    Status,
}

/// Which objects of a kind a list or watch covers. The default is all of them.
#[derive(Clone, Default)]
pub struct Selection {
    pub namespace: String,
    pub labels: String,
    pub fields: String,
}

pub struct Request {
    pub(super) rule: Rule,
    method: Method,
    pub(super) path: String,
    content_type: &'static str,
    body: Bytes,
}

impl Request {
    fn plain(verb: &'static str, method: Method, api_version: &str, resource: &str, path: String) -> Self {
        let group = api_version.rsplit_once('/').map_or("", |(group, _)| group).into();
        let rule = Rule { verb, group, resource: resource.into() };
        Self { rule, method, path, content_type: "application/json", body: Bytes::new() }
    }

    fn new(verb: &'static str, method: Method, kind: Kind, namespace: &str) -> Result<Self, ApiError> {
        let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{}", segment(namespace)?) };
        let path = format!("{}{scope}/{}", root(kind.api_version), kind.plural);
        Ok(Self::plain(verb, method, kind.api_version, kind.plural, path))
    }

    fn on_object(verb: &'static str, method: Method, kind: Kind, key: &Key) -> Result<Self, ApiError> {
        if kind.namespaced == key.namespace().is_empty() || key.as_str().starts_with('/') {
            return Err(ApiError::BadName(key.to_string()));
        }
        let request = Self::new(verb, method, kind, key.namespace())?;
        Ok(Self { path: format!("{}/{}", request.path, segment(key.name())?), ..request })
    }

    fn with_body(self, body: &Value) -> Self {
        Self { body: serde_json::to_vec(body).unwrap_or_default().into(), ..self }
    }

    pub fn get(kind: Kind, key: &Key) -> Result<Self, ApiError> {
        Self::on_object("get", Method::GET, kind, key)
    }

    pub fn discovery(api_version: &str) -> Self {
        Self::plain("get", Method::GET, api_version, "discovery", root(api_version))
    }

    pub fn readiness() -> Self {
        Self::plain("get", Method::GET, "", "readyz", "/readyz".into())
    }

    pub fn get_discovered(api_version: &str, plural: &str, key: &Key) -> Result<Self, ApiError> {
        let path =
            format!("{}/namespaces/{}/{plural}/{}", root(api_version), segment(key.namespace())?, segment(key.name())?);
        Ok(Self::plain("get", Method::GET, api_version, plural, path))
    }

    pub fn create(kind: Kind, namespace: &str, object: &Value) -> Result<Self, ApiError> {
        Ok(Self::new("create", Method::POST, kind, namespace)?.with_body(object))
    }

    pub fn update(kind: Kind, key: &Key, object: &Value) -> Result<Self, ApiError> {
        Ok(Self::on_object("update", Method::PUT, kind, key)?.with_body(object))
    }

    pub fn delete(kind: Kind, key: &Key, preconditions: &Value) -> Result<Self, ApiError> {
        let options = serde_json::json!({"apiVersion": "v1", "kind": "DeleteOptions", "preconditions": preconditions});
        Ok(Self::on_object("delete", Method::DELETE, kind, key)?.with_body(&options))
    }

    pub fn patch(kind: Kind, key: &Key, patch: &Patch) -> Result<Self, ApiError> {
        let (content_type, body) = match patch {
            Patch::Merge(body) => ("application/merge-patch+json", body),
            Patch::Strategic(body) => ("application/strategic-merge-patch+json", body),
            Patch::Json(body) => ("application/json-patch+json", body),
        };
        Ok(Self { content_type, ..Self::on_object("patch", Method::PATCH, kind, key)?.with_body(body) })
    }

    pub fn on(mut self, part: Part) -> Self {
        if part == Part::Status {
            self.path.push_str("/status");
            self.rule.resource.push_str("/status");
        }
        self
    }

    pub fn collection(
        verb: &'static str,
        kind: Kind,
        selection: &Selection,
        query: &[(&str, &str)],
    ) -> Result<Self, ApiError> {
        let selectors = [("labelSelector", selection.labels.as_str()), ("fieldSelector", &selection.fields)];
        let pairs = query.iter().chain(&selectors).filter(|(_, value)| !value.is_empty());
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let request = Self::new(verb, Method::GET, kind, &selection.namespace)?;
        Ok(Self { path: format!("{}?{query}", request.path), ..request })
    }

    pub(super) fn to_http(&self) -> Result<http::Request<Bytes>, ApiError> {
        http::Request::builder()
            .method(&self.method)
            .uri(&self.path)
            .header(header::ACCEPT, "application/json")
            .header(header::CONTENT_TYPE, self.content_type)
            .body(self.body.clone())
            .map_err(|_| ApiError::BadName(self.path.clone()))
    }
}

fn root(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

/// Names come from users' objects, and must not be able to lead to another path.
fn segment(name: &str) -> Result<String, ApiError> {
    if matches!(name, "" | "." | "..") || name.contains(['/', '%']) {
        return Err(ApiError::BadName(name.into()));
    }
    Ok(utf8_percent_encode(name, ESCAPED).to_string())
}

#[cfg(test)]
mod tests {

    use super::*;

    #[test]
    fn a_name_stays_one_path_segment() {
        let (secret, class) = (
            Kind::namespaced("v1", "Secret", "secrets"),
            Kind::cluster_wide("storage.k8s.io/v1", "StorageClass", "storageclasses"),
        );
        let path = |kind, key: &str| Request::get(kind, &key.into()).ok().map(|request| request.path);
        assert_eq!(path(secret, "ns/a?b").unwrap(), "/api/v1/namespaces/ns/secrets/a%3Fb");
        assert_eq!(path(class, "a.b").unwrap(), "/apis/storage.k8s.io/v1/storageclasses/a.b");
        for (kind, key) in
            [(secret, "name"), (secret, "ns/"), (secret, "ns/a/b"), (secret, "../a"), (class, "a/b"), (class, "/a")]
        {
            assert_eq!(path(kind, key), None, "{key}");
        }
    }
}
