//! Writes to watched objects. Each reply goes into the store, so that a lagging watch cannot make us repeat work.

use serde_json::{Value, json};

use super::Store;
use crate::cluster::{
    Key,
    api::{Api, ApiError, Part, Patch, Reply},
};

const MAX_CONFLICTS: u32 = 10;

impl<R: Clone + PartialEq + Send + 'static> Store<R> {
    /// For a patch that carries its own guard. `None` if the object is gone.
    pub async fn patch(&self, api: &Api, key: &Key, part: Part, patch: &Patch) -> Result<Option<Reply>, ApiError> {
        let before = self.versioned(key.as_str());
        match api.patch(self.kind, key, part, patch).await {
            Ok(reply) => {
                self.absorb(&reply);
                Ok(Some(reply))
            }
            Err(error) if error.is_not_found() => {
                before.into_iter().for_each(|before| self.forget(key, before.version));
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Sends the strategic merge patch that `change` makes of the record, guarded by the record's version. After a
    /// conflict it reads the object and asks `change` again. False if there is no record, or `change` declines.
    pub async fn amend(
        &self,
        api: &Api,
        key: &Key,
        part: Part,
        change: impl Fn(&R) -> Option<Value>,
    ) -> Result<bool, ApiError> {
        let mut conflicts = 0..MAX_CONFLICTS;
        loop {
            let Some(known) = self.versioned(key.as_str()) else { return Ok(false) };
            let Some(mut body) = change(&known.record) else { return Ok(false) };
            body["metadata"]["resourceVersion"] = json!(known.version);
            match self.patch(api, key, part, &Patch::Strategic(body)).await {
                Err(error) if error.is_conflict() && conflicts.next().is_some() => self.refresh(api, key).await?,
                outcome => return outcome.map(|reply| reply.is_some()),
            }
        }
    }
}
