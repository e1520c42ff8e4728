//! Command lines in Go's grammar.
//!
//! A binary describes its flags once, in a function that builds its options from [`Flags`]. That function runs twice:
//! first to learn which flags exist and which take a value, then to read them.

mod error;
mod gates;
mod grammar;
mod parse;
mod set;
#[cfg(test)]
mod tests;
mod values;

pub use error::Error;
pub use gates::{Gate, Gates};
pub use grammar::StrayWord;
#[cfg(feature = "testing")]
pub use parse::parse_line;
pub(super) use parse::{Parsed, parse};
pub use set::Flags;
pub use values::{Limit, Value};
