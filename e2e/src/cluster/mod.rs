//! Throw-away Kubernetes: a control plane on loopback, or a whole node in private namespaces.

pub mod image;
pub mod node;
mod plane;
pub mod tools;

pub use image::IMAGE;
pub use plane::{Plane, connect};
