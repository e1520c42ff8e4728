//! What a store's readers get as proof that it is current.

use std::ops::Deref;

use super::{reading::Store, table::Record};
use crate::cluster::{Key, api::ApiError};

/// What was read from a store that was proved current. Only [`Store::sync`] makes one, so a step that takes it as an
/// argument cannot rest on a stale cache.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synced<T>(T);

impl<T> Synced<T> {
    /// Stands in for a sync in a test of a pure function.
    #[cfg(any(test, feature = "testing"))]
    pub fn assume(value: T) -> Self {
        Self(value)
    }
}

impl<T> Deref for Synced<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Why a store cannot be proved current.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SyncError {
    /// The kind, named by its plural, cannot be listed.
    #[error("cannot list {0}: {1}")]
    List(&'static str, ApiError),
    /// An object of the kind does not decode, so it may be the very one that is looked for.
    #[error("the {0} {1} does not decode: {2}")]
    Undecodable(&'static str, Key, String),
}

impl<R: Record> Store<R> {
    /// Waits until the store shows every write that finished before this call, and then runs `read` on it. Concurrent
    /// callers share the requests that this takes. It fails at once while the kind cannot be listed.
    pub async fn sync<T>(&self, read: impl FnOnce(&Self) -> T) -> Result<Synced<T>, SyncError> {
        self.wait_until_current().await?;
        if let Some((key, problem)) = self.cache.table.lock().first_undecodable() {
            return Err(SyncError::Undecodable(self.kind().name, key.clone(), problem.into()));
        }
        Ok(Synced(read(self)))
    }

    /// Like [`Self::sync`], for a step that rests on one object alone. Others that do not decode are no obstacle.
    pub async fn sync_object<T>(&self, key: &str, read: impl FnOnce(Option<R>) -> T) -> Result<Synced<T>, SyncError> {
        self.wait_until_current().await?;
        self.check_decodes(key)?;
        Ok(Synced(read(self.get(key))))
    }

    /// Fails if the store has no record of an object only because it does not decode.
    pub fn check_decodes(&self, key: &str) -> Result<(), SyncError> {
        match self.cache.table.lock().decode_error(key) {
            Some(problem) => Err(SyncError::Undecodable(self.kind().name, key.into(), problem.into())),
            None => Ok(()),
        }
    }

    async fn wait_until_current(&self) -> Result<(), SyncError> {
        let mut ticket = 0;
        self.feed.demand.send_modify(|demand| {
            demand.tickets += 1;
            ticket = demand.tickets;
        });
        let mut updates = self.cache.progress.subscribe();
        let failure = tokio::select! {
            biased;
            outcome = updates.wait_for(|progress| progress.synced_ticket >= ticket || progress.failure.is_some()) => {
                outcome.ok().and_then(|progress| progress.failure.clone())
            }
            error = async { self.feed.lists.wait().await.until_displaced().await } => Some(error),
        };
        failure.map_or(Ok(()), |error| Err(SyncError::List(self.kind().plural, error)))
    }
}
