//! Reads StorageClasses from the API server, so that the claims of a burst need not send a GET each.

use std::{collections::HashMap, sync::Arc};

use outrigger_common::cluster::Key;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

/// Lets the callers that wait together share one read of a StorageClass, which begins after the last of them has asked.
pub struct ClassReader<T> {
    classes: Mutex<HashMap<Key, Arc<Reads<T>>>>,
}

/// The reads of one StorageClass, which run one at a time.
struct Reads<T> {
    running: tokio::sync::Mutex<()>,
    /// The result of the read that has not begun yet.
    next: Mutex<Arc<OnceCell<T>>>,
}

impl<T: Clone> ClassReader<T> {
    pub fn new() -> Self {
        Self { classes: Mutex::default() }
    }

    /// Runs `get`, or drops it unstarted and gives the result of another waiting caller's.
    pub async fn read(&self, class: &Key, get: impl Future<Output = T>) -> T {
        let reads = self.reads_of(class);
        let next = reads.next.lock().clone();
        let read = || async {
            let _running = reads.running.lock().await;
            // This read may miss a later change of the StorageClass, so later callers must not share it.
            *reads.next.lock() = Arc::default();
            get.await
        };
        next.get_or_init(read).await.clone()
    }

    /// Also forgets each StorageClass that nobody is reading.
    fn reads_of(&self, class: &Key) -> Arc<Reads<T>> {
        let mut classes = self.classes.lock();
        classes.retain(|_, reads| Arc::strong_count(reads) > 1);
        let new = || Arc::new(Reads { running: tokio::sync::Mutex::default(), next: Mutex::default() });
        classes.entry(class.clone()).or_insert_with(new).clone()
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use tokio::{sync::oneshot, task::yield_now};

    use super::*;

    #[tokio::test]
    async fn callers_share_a_read_of_their_own_class_that_begins_after_they_asked() {
        let (reader, gold, silver) = (ClassReader::new(), Key::from("gold"), Key::from("silver"));
        let (answer, first) = oneshot::channel();
        let (first, second, third, other, ()) = tokio::join!(
            biased;
            reader.read(&gold, async { first.await.unwrap() }),
            reader.read(&gold, ready("second")),
            reader.read(&gold, ready("third")),
            reader.read(&silver, ready("other")),
            async { answer.send("first").unwrap() },
        );
        assert_eq!([first, second, third, other], ["first", "second", "second", "other"]);

        reader.read(&silver, ready("last")).await;
        assert!(!reader.classes.lock().contains_key(&gold));
    }

    #[tokio::test]
    async fn a_stalled_read_holds_up_no_other_class() {
        let (reader, gold, silver) = (ClassReader::new(), Key::from("gold"), Key::from("silver"));
        let first = tokio::select! {
            biased;
            result = reader.read(&gold, pending()) => result,
            result = reader.read(&silver, ready("silver")) => result,
            () = yield_now() => "neither",
        };
        assert_eq!(first, "silver");
    }

    #[tokio::test]
    async fn a_cancelled_read_holds_up_nobody() {
        let (reader, gold) = (ClassReader::new(), Key::from("gold"));
        let cancelled = async {
            tokio::select! {
                biased;
                _ = reader.read(&gold, pending()) => {}
                () = yield_now() => {}
            }
        };
        let ((), second) = tokio::join!(biased; cancelled, reader.read(&gold, ready("second")));
        assert_eq!(second, "second");
    }
}
