//! Expands volumes and changes their attributes, as claims ask.

use std::process::ExitCode;

use csi_resizer::{Options, PROGRAM, run};
use outrigger_common::process;

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, run)
}
