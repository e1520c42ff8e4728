//! The one deadline of a shutdown.

use std::time::Duration;

use tokio::time::Instant;

/// What Kubernetes gives a pod by default, between SIGTERM and SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(30);
/// How long the reconciles that are running may go on.
pub const DRAIN_LIMIT: Duration = Duration::from_secs(25);
/// The shutdown hooks, the release of the Lease and the last Events share this time.
const WRAP_UP: Duration = Duration::from_secs(4);

const _: () = assert!(DRAIN_LIMIT.as_secs() + WRAP_UP.as_secs() < GRACE_PERIOD.as_secs());

/// How a term's work has stopped.
#[derive(Clone, Copy)]
pub struct Stopped {
    /// Whether it had all finished. If not, the driver may still be busy for us.
    pub is_drained: bool,
    /// When all that remains to be done is given up.
    pub deadline: Instant,
}

impl Stopped {
    /// The work has stopped just now.
    pub fn now(is_drained: bool) -> Self {
        Self { is_drained, deadline: Instant::now() + WRAP_UP }
    }

    /// The hooks leave half of the time, so that one which hangs does not keep the Lease from the next leader.
    pub fn deadline_of_hooks(self) -> Instant {
        self.deadline - WRAP_UP / 2
    }
}
