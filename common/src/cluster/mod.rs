//! Everything that talks to the Kubernetes API server.

pub mod api;
pub mod election;
pub mod events;
pub mod finalizers;
mod intern;
mod metrics;
mod object;
pub mod queue;
pub mod secrets;
pub mod store;

pub use intern::Interner;
pub use metrics::METRICS;
pub use object::{Key, Kind, Labels, Meta, Object, Version, fingerprint, now, null_as_default};
