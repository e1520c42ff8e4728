//! Tells the kubelet where a CSI driver's socket is, and again whenever its record is lost or outdated.

use std::process::ExitCode;

use csi_node_driver_registrar::{Options, PROGRAM, run};
use outrigger_common::process;

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, run)
}
