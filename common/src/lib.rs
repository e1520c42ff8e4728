//! The engine that the sidecars share: process set-up, the connection to the driver, and Kubernetes controllers.

#![warn(missing_docs)]

#[cfg(feature = "cluster")]
pub mod cluster;
#[cfg(feature = "cluster")]
pub mod controller;
pub mod driver;
pub mod environment;
#[cfg(feature = "cluster")]
pub mod migration;
pub mod process;
pub mod retry;
#[cfg(feature = "cluster")]
pub mod snapshot;
#[cfg(feature = "cluster")]
pub mod storage;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
pub mod text;
