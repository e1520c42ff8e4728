//! Keeps a lasting trouble from being logged at every retry.

use std::hash::Hash;

use crate::cluster::{
    Key, fingerprint,
    queue::{Outcome, PerKey},
};

/// A message may differ each time, and only this many of one object's are remembered.
const MAX_REMEMBERED: usize = 8;

/// The warnings that have been logged about each object, since its last reconcile that went well.
#[derive(Default)]
pub struct LoggedWarnings(PerKey<Vec<u64>>);

impl LoggedWarnings {
    /// Whether `warning` has yet to be logged for the object. From now on it counts as logged.
    pub fn is_new(&self, object: &Key, warning: impl Hash) -> bool {
        let warning = fingerprint(warning);
        self.0.update(object, |logged| {
            if logged.contains(&warning) {
                return false;
            }
            logged.insert(0, warning);
            logged.truncate(MAX_REMEMBERED);
            true
        })
    }

    /// Forgets the object's warnings if a reconcile that gave none has ended in an `outcome` that is no failure.
    pub fn forget_if_well(&self, object: &Key, outcome: Outcome) {
        if !matches!(outcome, Outcome::Retry | Outcome::RetryRateLimited | Outcome::Wait(_)) {
            self.0.set(object, Vec::new());
        }
    }
}
