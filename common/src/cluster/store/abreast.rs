//! Lets one store catch up with another. Each kind has its own watch, and their events arrive in no common order.

use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::Store;
use crate::cluster::Version;

/// An open watch that is silent for this long, twice, has nothing more to say. Once is not enough: after a stall of the
/// process, the timer fires before the socket is read.
const SILENCE: Duration = Duration::from_millis(250);
/// A watch that is still behind after this long gives way to a list.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    /// No change up to this version is missing.
    pub known: Version,
    pub is_watching: bool,
}

impl<R: Clone + PartialEq + Send + 'static> Store<R> {
    /// Returns once it has the changes that came before `other`'s record of `key`, or a list is refused.
    ///
    /// A later version proves that. A quiet kind shows none, and only a whole list could; there, silence must do.
    pub async fn keep_up_with<T: Clone + PartialEq + Send + 'static>(&self, other: &Store<T>, key: &str) {
        let Some(needed) = other.versioned(key).map(|found| found.version) else { return };
        let newest = other.progress.borrow().known.max(needed);
        self.unless_refused(self.learn(needed, newest)).await;
    }

    async fn learn(&self, needed: Version, newest: Version) {
        let (mut progress, started, mut silences) = (self.progress.subscribe(), Instant::now(), 0);
        loop {
            self.close_gaps().await;
            let Progress { known, is_watching } = *progress.borrow_and_update();
            if known >= needed {
                return;
            }
            if silences >= 2 && is_watching {
                break;
            }
            if started.elapsed() >= PATIENCE {
                self.has_gap.send_replace(true);
                self.close_gaps().await;
                break;
            }
            let is_silent = timeout(SILENCE, progress.changed()).await.is_err();
            silences = if is_silent { silences + 1 } else { 0 };
        }
        // So that a backlog waits once. Those that are waiting are not told, because this is no sign of the watch.
        self.progress.send_if_modified(|progress| {
            progress.known = progress.known.max(newest);
            false
        });
    }

    pub(super) fn note_progress(&self, change: impl FnOnce(&mut Progress)) {
        self.progress.send_if_modified(|progress| {
            change(progress);
            self.progress.receiver_count() > 0
        });
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;
    use crate::storage::Attachment;

    const NEEDED: Version = Version(100);

    fn store(is_watching: bool) -> Store<()> {
        let store = Store::new(|_: Attachment| Some(()));
        store.note_progress(|progress| progress.is_watching = is_watching);
        store
    }

    async fn still_waits(learning: impl Future<Output = ()>, time: Duration) -> bool {
        timeout(time, learning).await.is_err()
    }

    #[tokio::test(start_paused = true)]
    async fn a_watch_that_is_behind_is_awaited_while_it_speaks() {
        let store = store(true);
        let mut learning = pin!(store.learn(NEEDED, NEEDED));
        for version in 90..=100 {
            assert!(still_waits(&mut learning, SILENCE * 3 / 2).await, "at {version}");
            store.note_progress(|progress| progress.known = Version(version));
        }
        assert_eq!(learning.now_or_never(), Some(()));
    }

    #[tokio::test(start_paused = true)]
    async fn silence_counts_from_the_opening_and_serves_a_whole_backlog() {
        let store = store(false);
        let mut learning = pin!(store.learn(NEEDED, Version(200)));
        assert!(still_waits(&mut learning, SILENCE * 10).await);
        store.note_progress(|progress| progress.is_watching = true);
        assert!(still_waits(&mut learning, SILENCE * 3 / 2).await);
        assert!(!still_waits(learning, SILENCE).await);
        let at_once = |version| store.learn(Version(version), Version(version)).now_or_never();
        assert_eq!([at_once(200), at_once(201)], [Some(()), None]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stall_of_the_process_is_no_silence() {
        let store = store(true);
        let mut learning = pin!(store.learn(NEEDED, NEEDED));
        assert_eq!(learning.as_mut().now_or_never(), None);
        tokio::time::advance(SILENCE * 10).await;
        assert_eq!(learning.now_or_never(), None);
    }

    /// Two kinds in different etcds have unrelated versions.
    #[tokio::test(start_paused = true)]
    async fn a_list_ends_the_wait_whatever_its_version() {
        let store = store(false);
        let mut learning = pin!(store.learn(NEEDED, NEEDED));
        assert!(still_waits(&mut learning, PATIENCE * 2).await);
        assert!(store.wants_list.notified().now_or_never().is_some() && store.has_gap.send_replace(false));
        assert_eq!(learning.now_or_never(), Some(()));
    }
}
