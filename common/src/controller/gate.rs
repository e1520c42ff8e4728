//! What a controller needs before it can work, such as a driver.

use std::future::pending;

use tokio::sync::watch;

/// Open while the controller can work. It then holds a profile of what the work depends on, such as the driver's
/// capabilities; when that changes, a new [`Term`](super::Term) begins.
#[derive(Clone)]
pub struct ReadinessGate<P>(watch::Receiver<Option<P>>);

impl ReadinessGate<()> {
    /// For a controller that has no driver.
    pub fn always_open() -> Self {
        Self(watch::channel(Some(())).1)
    }
}

impl<P: Clone> ReadinessGate<P> {
    /// A closed gate, and the sender that opens it.
    pub fn closed() -> (watch::Sender<Option<P>>, Self) {
        let (sender, receiver) = watch::channel(None);
        (sender, Self(receiver))
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.borrow().is_some()
    }

    /// Waits until the gate is set again, even to the same value.
    pub(super) async fn next(&mut self) -> Option<P> {
        if self.0.changed().await.is_err() {
            return pending().await;
        }
        self.0.borrow_and_update().clone()
    }

    pub(super) async fn until_open(&mut self) -> P {
        let mut current = self.0.borrow_and_update().clone();
        loop {
            match current {
                Some(profile) => return profile,
                None => current = self.next().await,
            }
        }
    }

    pub(super) async fn until_closed(&mut self) {
        while self.is_open() {
            self.next().await;
        }
    }
}
