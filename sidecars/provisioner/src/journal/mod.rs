//! The journal: each intent is written to a Lease before the driver hears of it, and cleared once a PV records it.

mod format;
mod own;
mod state;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod writer;

pub use self::{
    format::{Draft, ENTRY_PREFIX, Entry, ID_LABEL, Shard, VERSION, VERSION_KEY, proof},
    own::Standing,
    state::{EntryView, Recorded},
    writer::{JOURNAL_OFF, Journal},
};
