//! Real Kubernetes, a scriptable driver, and the sidecars as black boxes between them.

pub mod api;
pub mod binaries;
pub mod cluster;
pub mod compare;
pub mod driver;
pub mod driver_pod;
pub mod helm;
pub mod life_cycle;
mod markers;
mod objects;
pub mod process;
pub mod prometheus;
pub mod proxy;
pub mod roles;
pub mod sidecar;
pub mod snapshot_life;
pub mod snapshots;
pub mod soak;
pub mod wait;
pub mod world;
