//! Caches of slim records, and the informers that fill them. Several stores of one kind can share an informer.
//!
//! A cache only chooses what to look at. A step that cannot be undone rests on [`Store::fetch`] or a guarded write for
//! a named object, and on [`Store::sync`] for an absence.

mod cache;
mod feed;
mod informer;
mod list_watch;
mod probe;
mod progress;
mod reading;
mod requests;
mod subscriber;
mod sync;
mod table;
#[cfg(test)]
mod tests;

pub use self::{
    informer::Informer,
    progress::Status,
    reading::Store,
    sync::{SyncError, Synced},
    table::{Change, Indexer, Record, Versioned},
};
