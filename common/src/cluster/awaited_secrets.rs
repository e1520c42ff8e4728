//! Ends the back-off of the work that failed for want of a Secret, once that can be read.
//!
//! Stock roles may `get` Secrets and not watch them, so each is asked for again.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::sleep;

use super::{
    Key,
    api::Api,
    queue::Queue,
    secrets::{Secret, SecretError, SecretRef},
};

const ROUND_PAUSE: Duration = Duration::from_secs(10);
/// This bounds the API server's load when thousands of claims each name a Secret of their own.
const READ_PAUSE: Duration = Duration::from_millis(100);

/// By the queue's operation and the key, because two queues may have one key.
type Waiters = HashMap<(&'static str, Key), Arc<Queue>>;

#[derive(Default)]
pub struct AwaitedSecrets(Mutex<HashMap<SecretRef, Waiters>>);

impl AwaitedSecrets {
    /// Notes that `key` has failed with `error`. An outage of the API server is left to the back-off.
    pub fn note(&self, error: &SecretError, queue: &Arc<Queue>, key: &Key) {
        let reference = match error {
            SecretError::Unreadable(_, error) if !error.is_forbidden() => return,
            SecretError::Missing(reference)
            | SecretError::Unreadable(reference, _)
            | SecretError::Unusable(reference, _) => reference,
        };
        self.0.lock().entry(reference.clone()).or_default().insert((queue.operation, key.clone()), queue.clone());
    }

    pub async fn run(self: Arc<Self>, api: Api) {
        loop {
            sleep(ROUND_PAUSE).await;
            for reference in self.still_awaited() {
                if Secret::read(&api, Some(&reference)).await.is_ok() {
                    let waiters = self.0.lock().remove(&reference).unwrap_or_default();
                    for ((_, key), queue) in waiters {
                        queue.enqueue_now(&key);
                    }
                }
                sleep(READ_PAUSE).await;
            }
        }
    }

    fn still_awaited(&self) -> Vec<SecretRef> {
        let mut awaited = self.0.lock();
        awaited.retain(|_, waiters| {
            waiters.retain(|(_, key), queue| queue.contains(key));
            !waiters.is_empty()
        });
        awaited.keys().cloned().collect()
    }
}
