//! Reads and writes of a store's objects. Each reply goes into the store, so a lagging watch cannot make us repeat work.

use serde::Serialize;
use serde_json::{Value, json};

use super::{
    reading::Store,
    table::{Baseline, Content, Record},
};
use crate::cluster::{
    Key, Object, ResourceVersion,
    api::{Api, ApiError, Encoded, Patch, Subresource, retry_on_conflict},
};

impl<R: Record> Store<R> {
    /// Reads an object from the API server. `None` if it does not exist.
    pub async fn fetch<O: Object>(&self, api: &Api, key: &Key) -> Result<Option<O>, ApiError> {
        let api = api.accepting(self.accept());
        self.send(key, api.get_or_list(self.kind(), key)).await?.map(|reply| reply.object()).transpose()
    }

    /// Brings one record up to date, for when a failed precondition shows that the watch is behind.
    pub async fn refresh(&self, api: &Api, key: &Key) -> Result<(), ApiError> {
        self.send(key, api.accepting(self.accept()).get_or_list(self.kind(), key)).await.map(drop)
    }

    /// Creates an object. `namespace` is empty for a cluster-scoped one.
    pub async fn create(
        &self,
        api: &Api,
        namespace: &str,
        object: &impl Serialize,
    ) -> Result<Encoded<'static>, ApiError> {
        let reply = api.accepting(self.accept()).create_as(self.kind(), namespace, object).await?;
        let observation = self.cache.observe(&reply)?;
        self.cache.change(|table| table.apply_reply(observation));
        Ok(reply)
    }

    /// Deletes the object with this `uid`, and only at `version` if one is given. Its record goes at once, so this is
    /// not for an object whose finalizers still need work.
    pub async fn delete(
        &self,
        api: &Api,
        key: &Key,
        uid: &str,
        version: Option<ResourceVersion>,
    ) -> Result<(), ApiError> {
        self.send(key, async { api.delete(self.kind(), key, uid, version).await.map(|()| None) }).await.map(drop)
    }

    /// Sends a patch that carries its own guard. `None` if the object is gone.
    pub async fn patch(
        &self,
        api: &Api,
        key: &Key,
        subresource: Subresource,
        patch: &Patch,
    ) -> Result<Option<Encoded<'static>>, ApiError> {
        self.send(key, api.accepting(self.accept()).patch(self.kind(), key, subresource, patch)).await
    }

    /// Sends the patch that `change` makes of the record, guarded by the record's version: a strategic merge patch, or
    /// for a custom resource a JSON merge patch. After a conflict it reads the object and asks `change` again. False if
    /// there is no record, or `change` declines.
    pub async fn patch_with_retry(
        &self,
        api: &Api,
        key: &Key,
        subresource: Subresource,
        change: impl Fn(&R) -> Option<Value>,
    ) -> Result<bool, ApiError> {
        retry_on_conflict(|| async {
            let Some(known) = self.versioned(key.as_str()) else { return Ok(false) };
            let Some(mut body) = change(&known.record) else { return Ok(false) };
            body["metadata"]["resourceVersion"] = json!(known.version);
            let patch = if self.kind().is_custom { Patch::Merge(body) } else { Patch::Strategic(body) };
            let outcome = self.patch(api, key, subresource, &patch).await;
            if outcome.as_ref().is_err_and(ApiError::is_conflict) {
                self.refresh(api, key).await?;
            }
            Ok(outcome?.is_some())
        })
        .await
    }

    /// Awaits any request that is answered with the object `key`, or with `None` if that is gone, and applies the answer.
    pub async fn send(
        &self,
        key: &Key,
        request: impl Future<Output = Result<Option<Encoded<'static>>, ApiError>>,
    ) -> Result<Option<Encoded<'static>>, ApiError> {
        let baseline = self.cache.table.lock().baseline(key);
        let reply = request.await?;
        match (&reply, baseline.known) {
            (Some(object), _) => self.apply_reply(object, baseline)?,
            (None, Some(version)) => self.cache.change(|table| table.apply_not_found(key, version)),
            (None, None) => {}
        }
        Ok(reply)
    }

    fn apply_reply(&self, object: &Encoded, baseline: Baseline) -> Result<(), ApiError> {
        let mut observation = self.cache.observe(object)?;
        // The write that removes a last finalizer is answered with the object, although it is gone.
        if object.is_fully_deleted() {
            observation.content = Content::Nothing;
        }
        if baseline.is_contradicted_by(observation.version) {
            if !self.feed.demand.borrow().needs_list {
                tracing::warn!(kind = self.kind().name, object = %observation.key, "An object's resourceVersion shows that etcd was restored; listing again");
            }
            self.feed.demand.send_modify(|demand| demand.needs_list = true);
            self.cache.change(|table| table.overwrite(observation));
        } else {
            self.cache.change(|table| table.apply_reply(observation));
        }
        Ok(())
    }
}
