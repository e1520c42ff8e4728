//! The test driver as a program, for a pod.

use std::{fs::Permissions, os::unix::fs::PermissionsExt};

use anyhow::{Result, bail};
use outrigger_e2e::driver::{ControllerRpc, Driver};
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [name, socket, volumes] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        bail!("usage: test-driver NAME SOCKET FOLDER")
    };
    let driver = Driver::start(name, socket.as_ref(), volumes.as_ref())?;
    driver.storage().expands_on_node = true;
    driver.storage().is_shared = true;
    driver.storage().controller.extend([
        ControllerRpc::GetCapacity,
        ControllerRpc::ModifyVolume,
        ControllerRpc::CreateDeleteSnapshot,
    ]);
    // The sidecars may run as any user.
    std::fs::set_permissions(socket, Permissions::from_mode(0o666))?;
    signal(SignalKind::terminate())?.recv().await;
    Ok(())
}
