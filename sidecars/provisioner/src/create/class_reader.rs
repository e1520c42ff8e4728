//! Reads StorageClasses from the API server, so that the claims of a burst need not send a GET each.

use std::{collections::HashMap, sync::Arc};

use outrigger_common::cluster::Key;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

/// Lets the callers that wait together share one read of a StorageClass, which begins after the last of them has asked.
pub struct ClassReader<T> {
    /// For each StorageClass, the read that has not begun yet.
    next_reads: Mutex<HashMap<Key, Arc<OnceCell<T>>>>,
    /// Held during a read.
    turn: tokio::sync::Mutex<()>,
}

impl<T: Clone> ClassReader<T> {
    pub fn new() -> Self {
        Self { next_reads: Mutex::default(), turn: tokio::sync::Mutex::default() }
    }

    /// Gives the result of `get`, or of another caller's.
    pub async fn read(&self, class: &Key, get: impl Future<Output = T>) -> T {
        let next_read = self.next_reads.lock().entry(class.clone()).or_default().clone();
        let read = || async {
            let _turn = self.turn.lock().await;
            // This read may miss a later change of the StorageClass, so later callers must not share it.
            self.next_reads.lock().remove(class);
            get.await
        };
        next_read.get_or_init(read).await.clone()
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
        assert!(reader.next_reads.lock().is_empty());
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
