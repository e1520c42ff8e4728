//! Core v1 Events, written in the background with the share of the API rate limit that other requests leave unused.

mod correlator;
mod occurrence;
mod recorder;
mod writer;

pub use self::{
    occurrence::{ObjectReference, Severity},
    recorder::Recorder,
};
