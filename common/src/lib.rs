//! The engine that the sidecars share: process set-up, the connection to the driver, and Kubernetes controllers.

#[cfg(feature = "cluster")]
pub mod cluster;
#[cfg(feature = "cluster")]
pub mod controller;
#[warn(missing_docs)]
pub mod driver;
#[cfg(feature = "cluster")]
pub mod migration;
#[warn(missing_docs)]
pub mod process;
#[warn(missing_docs)]
pub mod retry;
#[cfg(feature = "cluster")]
pub mod storage;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[warn(missing_docs)]
pub mod text;
