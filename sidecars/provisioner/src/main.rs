//! Creates volumes for claims, and deletes them once they are released.

use std::process::ExitCode;

use csi_provisioner::{Options, PROGRAM, run};
use outrigger_common::process;

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, run)
}
