//! Logs on standard error, in klog's text and JSON forms.
//!
//! `debug!` shows from `-v=2` and `trace!` from `-v=5`.

mod line;
mod logger;
mod options;
mod verbosity;

pub use options::Options;
