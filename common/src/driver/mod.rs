//! The connection to the CSI driver.

mod address;
mod capabilities;
mod connection;
mod error;
mod grpc;
mod layers;
mod meter;
pub mod transport;

pub use address::{Address, Platform};
pub use capabilities::{Capabilities, ControllerRpc, NodeRpc, PluginService};
pub use connection::{Connection, Dialer, Options};
pub use error::{CallError, Code};
pub use meter::{Meter, Origin};
