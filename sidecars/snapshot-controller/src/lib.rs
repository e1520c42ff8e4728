//! Makes a content for each VolumeSnapshot and VolumeGroupSnapshot, binds the two, copies the status back, and orders
//! their deletion. It talks to no driver: each driver's csi-snapshotter acts on the contents.
//!
//! [`plan`] holds every decision, and does no I/O. [`run`] is the controller, which carries its steps out.

mod controller;
mod executor;
pub mod family;
mod locks;
mod operations;
mod options;
pub mod plan;
mod program;
pub mod records;
pub mod resource;
mod rules;
mod stores;

pub use self::{
    options::Options,
    program::{PROGRAM, run},
};
