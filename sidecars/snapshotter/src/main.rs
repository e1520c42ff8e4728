//! Takes and deletes snapshots, as VolumeSnapshotContents and VolumeGroupSnapshotContents ask.

use std::process::ExitCode;

use csi_snapshotter::{Options, PROGRAM, run};
use outrigger_common::process;

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, run)
}
