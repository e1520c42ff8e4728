//! The life of a controller: start-up, leadership and shutdown, and for a sidecar the connection to its driver.

mod driver;
mod gate;
mod health;
mod leadership;
mod list_volumes;
mod options;
mod runtime;
mod shutdown;
mod sidecar;
mod spec;
mod term;
#[cfg(test)]
mod tests;

pub use self::{
    driver::Driver,
    gate::ReadinessGate,
    options::Options,
    runtime::{Identity, Runtime},
    sidecar::{Sidecar, check_driver, run_sidecar},
    spec::Spec,
    term::Term,
};
