//! The connection to the CSI driver.

mod address;
mod capabilities;
mod connection;
mod dialer;
mod error;
mod grpc;
#[cfg(feature = "testing")]
pub mod in_memory;
mod layers;
mod meter;
mod sanitize;
mod timeout;
pub mod transport;

pub use address::{Address, AddressError, Platform};
pub use capabilities::{Capabilities, ControllerRpc, NodeRpc, PluginService};
pub use connection::Connection;
pub use dialer::{Dialer, Options, OtherDriver};
pub use error::{CallError, Code, Finality};
pub use meter::{METRICS, Meter, Origin};
pub use timeout::Timeout;
