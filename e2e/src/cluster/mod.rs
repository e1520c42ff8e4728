//! Throw-away Kubernetes: a control plane on loopback, or a whole node in private namespaces.

pub mod image;
pub mod node;
mod plane;
mod service;
pub mod tools;

pub use image::IMAGE;
pub use plane::{Backup, Plane, PlaneOptions, client_config, connect};
