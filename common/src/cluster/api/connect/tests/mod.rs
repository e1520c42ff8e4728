//! The transport against servers on loopback.

mod logging_in;
mod resending;
