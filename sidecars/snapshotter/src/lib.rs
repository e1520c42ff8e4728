//! Turns VolumeSnapshotContents and VolumeGroupSnapshotContents into calls to a CSI driver, and records the answers.
//!
//! [`plan`] holds every decision, and does no I/O. [`run`] is the sidecar, which carries its steps out.

pub mod content;
mod controller;
mod executor;
pub mod family;
mod groups;
pub mod objects;
mod options;
pub mod plan;
mod rules;
mod sidecar;
pub mod status;
mod stores;

pub use self::{
    options::Options,
    sidecar::{PROGRAM, run},
};
