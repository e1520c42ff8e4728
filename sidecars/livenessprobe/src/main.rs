//! Turns a CSI driver's `Probe` into an HTTP health check.

use std::process::ExitCode;

use livenessprobe::{Options, PROGRAM, run};
use outrigger_common::process;

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, run)
}
