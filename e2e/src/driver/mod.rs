//! A CSI driver whose volumes and snapshots are folders. Tests script its faults and read what it received.

mod controller;
mod handle;
mod identity;
mod node;
mod script;
mod server;
mod snapshots;
mod state;
mod storage;

pub use handle::Driver;
pub use script::{Act, RawReply};
pub use storage::{Call, ControllerRpc, NodeRpc, PluginService, Storage};
