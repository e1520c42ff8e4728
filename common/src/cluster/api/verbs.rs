//! Reads and writes of single objects.

use k8s_openapi::Resource;
use kube::core::params::{DeleteParams, ListParams, Preconditions};
use serde::Serialize;
use serde_json::Value;

use super::{
    client::Api,
    error::ApiError,
    request::{Patch, Request, Selector, Subresource},
    wire::Encoded,
};
use crate::cluster::{Accept, Key, Kind, Object, ResourceVersion, object::Scope};

const MAX_CONFLICTS: u32 = 10;

impl Api {
    /// Reads the object as it is now. `None` if it does not exist.
    pub async fn get<O: Object>(&self, key: &Key) -> Result<Option<O>, ApiError> {
        self.accepting(O::ACCEPT).get_raw(O::KIND, key).await?.map(|object| object.object()).transpose()
    }

    /// Like [`Self::get`], but leaves the object encoded in this client's format, which is JSON by default.
    pub async fn get_raw(&self, kind: Kind, key: &Key) -> Result<Option<Encoded<'static>>, ApiError> {
        unless_not_found(self.fetch_object(&Request::get(kind, key)?).await)
    }

    /// Like [`Self::get_raw`], for a watched kind. A role may let it be listed but not read, and a consistent list of
    /// the one name says the same.
    pub(crate) async fn get_or_list(&self, kind: Kind, key: &Key) -> Result<Option<Encoded<'static>>, ApiError> {
        match self.get_raw(kind, key).await {
            Err(error) if error.lacks_permission() => {}
            outcome => return outcome,
        }
        let fields = Some(format!("metadata.name={}", key.name()));
        let mut found = None;
        let keep = |object: &Encoded| found = Some(object.to_static());
        self.list(kind, &Selector { namespace: key.namespace().into(), labels: None, fields }, keep).await?;
        Ok(found)
    }

    /// Creates an object of a built-in kind. `namespace` is empty for a cluster-scoped one.
    pub async fn create<K>(&self, namespace: &str, object: &K) -> Result<Encoded<'static>, ApiError>
    where
        K: Resource<Scope: Scope> + Serialize,
    {
        self.create_as(Kind::of::<K>(), namespace, object).await
    }

    /// Creates an object for whose kind or version k8s-openapi has no type.
    pub async fn create_as(
        &self,
        kind: Kind,
        namespace: &str,
        object: &impl Serialize,
    ) -> Result<Encoded<'static>, ApiError> {
        self.fetch_object(&Request::create(kind, namespace, object)?).await
    }

    /// Replaces an object, guarded by the `resourceVersion` in it. Fields that `object` lacks are lost.
    pub async fn update(
        &self,
        kind: Kind,
        key: &Key,
        subresource: Subresource,
        object: &impl Serialize,
    ) -> Result<Encoded<'static>, ApiError> {
        self.fetch_object(&Request::update(kind, key, subresource, object)?).await
    }

    /// Reads an object, lets `change` edit its raw JSON, and updates it if `change` says so. Fields that are newer than
    /// our types survive. Gives the object as it then stands, or `None` if it does not exist.
    pub async fn edit(
        &self,
        kind: Kind,
        key: &Key,
        subresource: Subresource,
        change: impl Fn(&mut Value) -> bool,
    ) -> Result<Option<Encoded<'static>>, ApiError> {
        retry_on_conflict(|| async {
            let Some(current) = self.accepting(Accept::Json).get_raw(kind, key).await? else { return Ok(None) };
            let mut object = Value::Object(current.decode()?);
            if !change(&mut object) {
                return Ok(Some(current));
            }
            unless_not_found(self.update(kind, key, subresource, &object).await)
        })
        .await
    }

    /// Patches an object. `None` if it does not exist.
    pub async fn patch(
        &self,
        kind: Kind,
        key: &Key,
        subresource: Subresource,
        patch: &Patch,
    ) -> Result<Option<Encoded<'static>>, ApiError> {
        let request = Request::patch(kind, key, subresource, patch)?;
        let (true, Subresource::Status, Patch::Merge(patch)) = (kind.is_custom, subresource, patch) else {
            return unless_not_found(self.fetch_object(&request).await);
        };
        // Roles that were written for older snapshot releases allow only `update` on a status.
        match self.fetch_object(&request).await {
            Err(error) if error.lacks_permission() => {}
            outcome => return unless_not_found(outcome),
        }
        let Some(current) = self.accepting(Accept::Json).get_raw(kind, key).await? else { return Ok(None) };
        let mut object = Value::Object(current.decode()?);
        // A `resourceVersion` or a UID in the patch replaces the object's, and so still guards the write.
        json_patch::merge(&mut object, patch);
        unless_not_found(self.update(kind, key, subresource, &object).await)
    }

    /// Deletes the object with this `uid`, and only at `version` if one is given. It may be gone already.
    pub async fn delete(
        &self,
        kind: Kind,
        key: &Key,
        uid: &str,
        version: Option<ResourceVersion>,
    ) -> Result<(), ApiError> {
        self.begin_deletion(kind, key, uid, version).await.map(drop)
    }

    /// Like [`Self::delete`], but gives the object if the API server shows it waiting for its finalizers.
    pub async fn begin_deletion(
        &self,
        kind: Kind,
        key: &Key,
        uid: &str,
        version: Option<ResourceVersion>,
    ) -> Result<Option<Encoded<'static>>, ApiError> {
        let preconditions =
            Preconditions { uid: Some(uid.into()), resource_version: version.map(|version| version.to_string()) };
        let request = Request::delete(kind, key, &DeleteParams::default().preconditions(preconditions))?;
        let reply = unless_not_found(self.fetch(&request).await)?;
        Ok(reply.filter(|reply| reply.meta().is_ok_and(|meta| meta.uid == uid && meta.is_deleting())))
    }

    /// Fails unless `kind` is served and the role may list it. It reads one object at most.
    pub async fn check_listable(&self, kind: Kind) -> Result<(), ApiError> {
        self.list_page(kind, &Selector::default(), ListParams::default().limit(1), &mut |_| {}).await.map(drop)
    }

    /// Whether the API server is serving: `/readyz` passes, or it lists `kind` although one of its checks fails.
    pub async fn is_serving(&self, kind: Kind) -> bool {
        let Ok(list) = Request::list(kind, &Selector::default(), ListParams::default().limit(1)) else { return false };
        self.is_ready().await || self.answers(&list).await
    }

    /// Sends `request`, and checks that the reply is a stored object, with the name that the request gave, if any. Slim
    /// types give every field a default, so a gateway's `{}` would otherwise pass for a successful read or write.
    pub(super) async fn fetch_object(&self, request: &Request) -> Result<Encoded<'static>, ApiError> {
        let object = self.fetch(request).await?;
        let name = object.identity().map(|(key, _)| key.name().to_owned()).unwrap_or_default();
        if !request.name.is_empty() && name != request.name {
            return Err(ApiError::Undecodable(format!("it is not the object {:?}", request.name)));
        }
        if name.is_empty() {
            return Err(ApiError::Undecodable("it is not the object that was created".into()));
        }
        Ok(object)
    }
}

/// Runs `attempt`, which reads an object and then writes it, again after each conflict, a bounded number of times.
pub async fn retry_on_conflict<T, F>(attempt: impl Fn() -> F) -> Result<T, ApiError>
where
    F: Future<Output = Result<T, ApiError>>,
{
    for _ in 0..MAX_CONFLICTS {
        match attempt().await {
            Err(error) if error.is_conflict() => {}
            outcome => return outcome,
        }
    }
    attempt().await
}

pub(super) fn unless_not_found<T>(outcome: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    match outcome {
        Err(error) if error.is_not_found() => Ok(None),
        outcome => outcome.map(Some),
    }
}
