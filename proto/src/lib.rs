//! The CSI and kubelet registration wire formats.
//!
//! `Debug` prints every message as compact JSON with its secrets stripped.

#[macro_use]
mod redact;

pub use redact::{Fields, Redact, STRIPPED};

/// A request message, which knows the call that carries it.
pub trait Rpc: prost::Message + Redact + std::fmt::Debug + Default + Clone + 'static {
    /// The gRPC path, such as `/csi.v1.Identity/Probe`.
    const PATH: &str;
    /// The message that answers this request.
    type Reply: prost::Message + std::fmt::Debug + Default + 'static;
}

/// The Container Storage Interface's messages and servers.
#[allow(clippy::all, clippy::pedantic, clippy::restriction, unused_variables, reason = "generated")]
pub mod csi {
    include!(concat!(env!("OUT_DIR"), "/csi.v1.rs"));
    include!(concat!(env!("OUT_DIR"), "/csi.v1.impls.rs"));
}

/// The kubelet's plugin registration service.
#[allow(clippy::all, clippy::pedantic, clippy::restriction, unused_variables, reason = "generated")]
pub mod registration {
    include!(concat!(env!("OUT_DIR"), "/pluginregistration.rs"));
    include!(concat!(env!("OUT_DIR"), "/pluginregistration.impls.rs"));
}
