//! Binds VolumeSnapshots and VolumeGroupSnapshots to their contents, for every CSI driver of a cluster.

use std::process::ExitCode;

use outrigger_common::process;
use snapshot_controller::{Options, PROGRAM, run};

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, run)
}
