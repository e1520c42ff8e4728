//! What every binary needs: flags, logs, metrics, the HTTP endpoint and signals.

pub mod clients;
mod fatal;
pub mod flags;
mod heap;
pub mod http;
mod log;
pub mod metrics;
mod program;
mod resources;
mod signals;

pub use fatal::Fatal;
pub use program::{Arguments, Program, VERSION, read_arguments, run};
pub use signals::Shutdown;
