//! What the table tests need: objects to begin with, and a way to carry out the steps for a claim with no I/O.

mod cluster;
mod creating;
mod driver;
pub mod fixtures;
mod process;
pub mod script;
