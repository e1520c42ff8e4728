//! Core v1 Events, written in the background with the requests that other work leaves.

mod correlator;
mod occurrence;
mod recorder;
mod writer;

pub use self::{
    occurrence::{ObjectReference, Severity},
    recorder::Recorder,
};
