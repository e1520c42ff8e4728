//! One request to the API server: what kube built, with the RBAC permission that it needs.

use bytes::Bytes;
use http::{HeaderValue, header};
use kube::core::params::{self, DeleteParams, GetParams, ListParams, PatchParams, PostParams, WatchParams};
use serde::Serialize;
use serde_json::Value;

use super::{
    access::{Access, Permission},
    error::ApiError,
};
use crate::cluster::{Accept, Key, Kind, ResourceVersion};

/// A patch. Its body is JSON, so that it can hold nulls and strategic merge directives beside typed parts.
pub type Patch = params::Patch<Value>;

/// What a write is addressed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subresource {
    /// The object itself.
    None,
    /// Its `/status`.
    Status,
}

/// Which objects of a kind a list or watch covers. The default is all of them.
#[derive(Clone, Default)]
pub struct Selector {
    /// Empty for all namespaces.
    pub namespace: String,
    /// A label selector.
    pub labels: Option<String>,
    /// A field selector.
    pub fields: Option<String>,
}

pub struct Request {
    pub permission: Permission,
    /// The object that is addressed, or empty for a collection.
    pub name: String,
    pub http: http::Request<Bytes>,
}

impl Request {
    pub fn new(permission: Permission, name: &str, request: http::Request<Vec<u8>>) -> Self {
        Self { permission, name: name.into(), http: request.map(Bytes::from) }
    }

    /// The request with its `Accept` header. The API server takes the first form that the kind has.
    pub fn accepting(&self, accept: Accept) -> http::Request<Bytes> {
        let forms = match accept {
            Accept::Json => "application/json",
            Accept::Protobuf => "application/vnd.kubernetes.protobuf,application/json",
            Accept::Metadata if self.permission.verb == "list" => {
                "application/vnd.kubernetes.protobuf;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json"
            }
            Accept::Metadata => {
                "application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"
            }
        };
        let mut http = self.http.clone();
        http.headers_mut().insert(header::ACCEPT, HeaderValue::from_static(forms));
        http
    }

    /// What the authorizer is asked for this request.
    pub fn access(&self) -> Access {
        let mut segments = self.http.uri().path().split('/').skip_while(|segment| *segment != "namespaces");
        Access {
            permission: self.permission.clone(),
            namespace: segments.nth(1).unwrap_or_default().into(),
            name: self.name.clone(),
        }
    }

    pub fn get(kind: Kind, key: &Key) -> Result<Self, ApiError> {
        let request = collection_of(kind, key)?.get(key.name(), &GetParams::default())?;
        Ok(Self::new(Permission::new("get", kind), key.name(), request))
    }

    pub fn create(kind: Kind, namespace: &str, object: &impl Serialize) -> Result<Self, ApiError> {
        let request = collection(kind, namespace)?.create(&PostParams::default(), serde_json::to_vec(object)?)?;
        Ok(Self::new(Permission::new("create", kind), "", request))
    }

    pub fn update(kind: Kind, key: &Key, subresource: Subresource, object: &impl Serialize) -> Result<Self, ApiError> {
        let (collection, params, body) =
            (collection_of(kind, key)?, PostParams::default(), serde_json::to_vec(object)?);
        let request = match subresource {
            Subresource::None => collection.replace(key.name(), &params, body)?,
            Subresource::Status => collection.replace_subresource("status", key.name(), &params, body)?,
        };
        Ok(Self::new(permission_for("update", kind, subresource), key.name(), request))
    }

    pub fn patch(kind: Kind, key: &Key, subresource: Subresource, patch: &Patch) -> Result<Self, ApiError> {
        let (collection, params) = (collection_of(kind, key)?, PatchParams::default());
        let request = match subresource {
            Subresource::None => collection.patch(key.name(), &params, patch)?,
            Subresource::Status => collection.patch_subresource("status", key.name(), &params, patch)?,
        };
        Ok(Self::new(permission_for("patch", kind, subresource), key.name(), request))
    }

    pub fn delete(kind: Kind, key: &Key, params: &DeleteParams) -> Result<Self, ApiError> {
        let request = collection_of(kind, key)?.delete(key.name(), params)?;
        Ok(Self::new(Permission::new("delete", kind), key.name(), request))
    }

    pub fn list(kind: Kind, selector: &Selector, params: ListParams) -> Result<Self, ApiError> {
        let params =
            ListParams { label_selector: selector.labels.clone(), field_selector: selector.fields.clone(), ..params };
        Ok(Self::new(Permission::new("list", kind), "", collection(kind, &selector.namespace)?.list(&params)?))
    }

    pub fn watch(kind: Kind, selector: &Selector, since: ResourceVersion, seconds: u32) -> Result<Self, ApiError> {
        let params = WatchParams {
            label_selector: selector.labels.clone(),
            field_selector: selector.fields.clone(),
            timeout: Some(seconds),
            ..WatchParams::default()
        };
        let request = collection(kind, &selector.namespace)?.watch(&params, &since.to_string())?;
        Ok(Self::new(Permission::new("watch", kind), "", request))
    }

    /// A GET of a path that is no resource's, such as `/readyz`. `label` stands for it in the metrics.
    pub fn non_resource(label: &str, path: &str) -> Result<Self, ApiError> {
        let request = http::Request::get(path).body(Vec::new()).map_err(kube::core::request::Error::BuildRequest)?;
        Ok(Self::new(Permission { verb: "get", group: String::new(), resource: label.into() }, "", request))
    }
}

fn permission_for(verb: &'static str, kind: Kind, subresource: Subresource) -> Permission {
    let permission = Permission::new(verb, kind);
    if subresource == Subresource::Status { permission.on_status() } else { permission }
}

fn collection_of(kind: Kind, key: &Key) -> Result<kube::core::Request, ApiError> {
    // The API server answers a name that has a `%` with 400, which would be retried for ever.
    if kind.namespaced == key.namespace().is_empty() || key.as_str().starts_with('/') || key.name().contains('%') {
        return Err(ApiError::BadRequest(format!("{:?} is not a valid name of a {}", key.as_str(), kind.name)));
    }
    collection(kind, key.namespace())
}

fn collection(kind: Kind, namespace: &str) -> Result<kube::core::Request, ApiError> {
    collection_at(kind.api_version, kind.plural, namespace)
}

/// kube checks an object's name, but not its namespace, which also comes from users' objects.
pub fn collection_at(api_version: &str, plural: &str, namespace: &str) -> Result<kube::core::Request, ApiError> {
    if !namespace.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Err(ApiError::BadRequest(format!("{namespace:?} is not a valid namespace")));
    }
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let scope = if namespace.is_empty() { String::new() } else { format!("/namespaces/{namespace}") };
    Ok(kube::core::Request::new(format!("/{root}/{api_version}{scope}/{plural}")))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{core::v1::Secret, storage::v1::StorageClass};

    use super::*;

    #[test]
    fn a_name_stays_one_path_segment() {
        let (secret, class) = (Kind::of::<Secret>(), Kind::of::<StorageClass>());
        let path = |kind, key: &str| Request::get(kind, &key.into()).ok().map(|request| request.http.uri().to_string());
        assert_eq!(path(secret, "ns/a?b").unwrap(), "/api/v1/namespaces/ns/secrets/a%3Fb");
        assert_eq!(path(class, "a.b").unwrap(), "/apis/storage.k8s.io/v1/storageclasses/a.b");
        for key in ["name", "ns/", "ns/a/b", "ns/a%b", "../a", "n?s/a"] {
            assert_eq!(path(secret, key), None, "{key}");
        }
        assert_eq!([path(class, "a/b"), path(class, "/a")], [None, None]);
    }
}
