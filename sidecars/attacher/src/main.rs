//! Attaches volumes to nodes and detaches them, as VolumeAttachments ask.

use std::process::ExitCode;

use csi_attacher::{Options, PROGRAM, run};
use outrigger_common::process;

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, run)
}
