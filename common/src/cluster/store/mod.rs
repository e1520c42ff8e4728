//! A cache of one kind, reduced to slim records.
//!
//! A cache only chooses what to look at. A step that cannot be undone rests on [`Store::fetch`] or a guarded write for
//! a named object, and on [`Store::sync`] for an absence.

mod cache;
mod informer;
mod progress;
mod requests;
mod sync;
mod table;
#[cfg(test)]
mod tests;

pub use self::{
    cache::Store,
    progress::Status,
    sync::{SyncError, Synced},
    table::{Change, Indexer, Record, Versioned},
};
