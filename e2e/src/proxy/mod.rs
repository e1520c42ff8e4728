//! Stands between a sidecar and the real API server, to hold back, fail or alter what passes between them.

mod answers;
mod handle;
mod line;
mod server;
mod verdict;
mod watches;

pub use handle::Proxy;
pub use verdict::Verdict;
