//! Plays random histories through the real step functions of snapshot-controller and csi-snapshotter together.
//!
//! Only the I/O is modelled: the API server, the watches, the queues and the driver. It is a crate of its own, because
//! neither program depends on the other.

#![cfg(test)]

mod api;
mod controller;
mod driver;
mod history;
mod mirror;
mod people;
mod rules;
mod sidecar;
mod world;
