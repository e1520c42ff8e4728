//! How long this process may act as the leader.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::time::Instant;

/// Until when this process may act as the leader. It is checked by the clock at each driver call, because a process
/// that was frozen resumes its workers before it learns that the Lease is lost.
#[derive(Clone, Default)]
pub struct LeaseValidity(Arc<Mutex<Option<Instant>>>);

impl LeaseValidity {
    /// Whether this process may act now.
    pub fn is_valid(&self) -> bool {
        self.until().is_some_and(|until| Instant::now() < until)
    }

    /// When the validity ends or ended. A standby has none.
    pub fn until(&self) -> Option<Instant> {
        *self.0.lock()
    }

    pub(super) fn set(&self, until: Option<Instant>) {
        *self.0.lock() = until;
    }
}
