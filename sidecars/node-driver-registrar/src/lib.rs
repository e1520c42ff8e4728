//! Tells the kubelet where a CSI driver's socket is, and again whenever its record is lost or outdated.
//!
//! This is a library only so that the fuzz targets can reach its parsers.

mod authority;
mod health;
mod metrics;
mod node;
mod options;
mod registrar;
mod service;
mod socket;

use std::process::ExitCode;

use anyhow::Context;
use outrigger_common::{
    driver,
    process::{self, Program, flags::StrayWord},
};

pub use self::authority::Repairer;
use crate::options::{Options, PROBE_MODE};

const PROGRAM: Program = Program {
    name: "csi-node-driver-registrar",
    about: "Registers a CSI driver with the kubelet of its node.",
    stray_word: StrayWord::EndsFlags,
    log_target: module_path!(),
    metrics: &[driver::METRICS, metrics::METRICS],
};

pub fn run() -> ExitCode {
    process::run(&PROGRAM, Options::read, async |options, shutdown| {
        let endpoint = options.endpoint.as_deref().context("--kubelet-registration-path is required")?;
        if options.mode != PROBE_MODE {
            registrar::run(&options, endpoint, shutdown).await?;
        }
        Ok(())
    })
}
