//! Tells the kubelet where a CSI driver's socket is, and again whenever its record is lost or outdated.

mod authority;
mod health;
mod metrics;
mod node;
mod options;
mod registrar;
mod service;
mod socket;

use outrigger_common::{
    driver,
    environment::Environment,
    process::{Fatal, Program, Shutdown, flags::StrayWord},
};

pub use self::{authority::Repairer, options::Options};
use crate::options::PROBE_MODE;

pub const PROGRAM: Program = Program {
    name: "csi-node-driver-registrar",
    about: "Registers a CSI driver with the kubelet of its node.",
    stray_word: StrayWord::EndsFlags,
    log_target: module_path!(),
    metrics: &[driver::METRICS, metrics::METRICS],
};

/// Keeps the driver registered until a shutdown.
pub async fn run(options: Options, shutdown: Shutdown) -> Result<(), Fatal> {
    options.check(Environment::PROCESS)?;
    if options.mode != PROBE_MODE {
        registrar::run(&options, shutdown).await?;
    }
    Ok(())
}
