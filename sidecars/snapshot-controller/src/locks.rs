//! The locks that order the start of a snapshot and the removal of its claim's finalizer, within this process.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use outrigger_common::cluster::Key;
use parking_lot::Mutex;
use tokio::sync::RwLock;

use crate::plan::Access;

/// One lock for each claim that is in use. A reconcile takes only one, so none can deadlock.
#[derive(Default)]
pub struct ClaimLocks(Mutex<HashMap<Key, Weak<RwLock<()>>>>);

/// Holds a lock until it is dropped.
pub type Guard = Box<dyn Send + Sync>;

impl ClaimLocks {
    pub async fn take(&self, claim: &Key, access: Access) -> Guard {
        let lock = self.lock_of(claim);
        match access {
            Access::Shared => Box::new(lock.read_owned().await),
            Access::Exclusive => Box::new(lock.write_owned().await),
        }
    }

    fn lock_of(&self, claim: &Key) -> Arc<RwLock<()>> {
        let mut locks = self.0.lock();
        if let Some(lock) = locks.get(claim).and_then(Weak::upgrade) {
            return lock;
        }
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = Arc::default();
        locks.insert(claim.clone(), Arc::downgrade(&lock));
        lock
    }
}
