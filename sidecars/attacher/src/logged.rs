//! Keeps a lasting failure from filling the log.

use std::hash::Hash;

use outrigger_common::cluster::{Key, fingerprint, queue::PerKey};

/// One reconcile can have several things to say, and failures can take turns.
const REMEMBERED: usize = 16;

/// The fingerprints of the latest messages about each object that is in trouble, and how often each has come.
#[derive(Default)]
pub struct Logged(PerKey<Vec<(u64, u32)>>);

impl Logged {
    /// Remembers `message`, and tells whether it is new for `key`.
    pub fn is_new(&self, key: &Key, message: impl Hash) -> bool {
        self.count(key, message) == 1
    }

    /// Remembers `message`, and tells how often it has come for `key`, this time included.
    pub fn count(&self, key: &Key, message: impl Hash) -> u32 {
        let id = fingerprint(message);
        self.0.update(key, |messages| {
            if let Some((_, count)) = messages.iter_mut().find(|(known, _)| *known == id) {
                *count = count.saturating_add(1);
                return *count;
            }
            messages.truncate(REMEMBERED - 1);
            messages.insert(0, (id, 1));
            1
        })
    }

    /// Call it when the trouble is over, or the object has gone.
    pub fn forget(&self, key: &Key) {
        self.0.set(key, Vec::new());
    }
}
