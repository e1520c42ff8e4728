//! Everything that talks to the Kubernetes API server.

pub mod api;
pub(crate) mod awaited_secrets;
pub mod election;
pub mod events;
pub mod finalizers;
mod intern;
mod lease;
mod metrics;
mod object;
pub mod protobuf;
pub mod queue;
pub mod secrets;
pub mod store;
mod time;
mod token_bucket;

pub use self::{
    intern::Interner,
    lease::Lease,
    metrics::METRICS,
    object::{
        Accept, FromProtobuf, Key, Kind, Object, ObjectMeta, ResourceVersion, StringMap, fingerprint, non_empty,
        null_as_default,
    },
    time::decode_json,
};
