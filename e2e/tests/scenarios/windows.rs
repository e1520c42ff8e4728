//! Windows builds under Wine, over a real named pipe.

use std::{path::PathBuf, process::Command};

use anyhow::Context;
use outrigger_e2e::{
    cluster::tools,
    process::{self, Process},
};
use tokio::net::{TcpListener, UnixStream};

use crate::prelude::*;

scenarios! {
    differs: [the_probe_and_the_provisioner_work_over_a_named_pipe @ Wine],
}

pub fn builds() -> Result<PathBuf> {
    tools::on_path("wine").context("this needs wine on PATH")?;
    let folder = std::env::var_os("OUTRIGGER_WINDOWS_BINARIES")
        .context("OUTRIGGER_WINDOWS_BINARIES names no folder of Windows builds")?;
    Ok(folder.into())
}

async fn the_probe_and_the_provisioner_work_over_a_named_pipe(w: &mut World) -> Result<()> {
    let (builds, prefix) = (builds()?, w.folder.join("wine"));
    let wine = |program: &str| {
        let mut command = Command::new("wine");
        command.arg(builds.join(program).with_extension("exe")).env("WINEPREFIX", &prefix).env("WINEDEBUG", "-all");
        command
    };
    for program in ["csi-provisioner", "csi-attacher", "csi-resizer", "csi-node-driver-registrar", "livenessprobe"] {
        assert!(process::output(wine(program).arg("--version"))?.contains(".exe v"));
    }

    let (listener, socket) = (TcpListener::bind(("127.0.0.1", process::free_port()?)).await?, w.driver.socket.clone());
    let port = listener.local_addr()?.port();
    tokio::spawn(async move {
        while let (Ok((mut near, _)), Ok(mut far)) = (listener.accept().await, UnixStream::connect(&socket).await) {
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    // Both start before the pipe exists, and then find it busy with each other.
    let probe = w.program("livenessprobe").flags(r"--csi-address=\\.\pipe\csi").under_wine(&builds, &prefix).spawn()?;
    let provisioner = w.launch(Provisioner).await?.flags("--csi-address=npipe:////./pipe/csi --leader-election");
    let provisioner = provisioner.under_wine(&builds, &prefix).spawn()?;
    for sidecar in [&probe, &provisioner] {
        sidecar.until_logged("Still connecting").await?;
    }
    let _relay =
        Process::spawn(wine("pipe-relay").args([r"\\.\pipe\csi", &port.to_string()]), &w.folder.join("relay.log"))?;

    probe.until_status("/healthz", 200).await?;
    w.driver.storage().is_ready = false;
    assert_eq!(probe.get("/healthz")?, (500, "driver responded but is not ready".into()));
    w.driver.storage().is_ready = true;

    w.class(json!({})).await?;
    let claim = w.claim("data", json!({})).await?;
    let volume = w.bound(&claim).await?;
    claim.delete().await?;
    volume.until_gone().await?;
    assert_eq!((w.driver.count::<Create>(), w.driver.storage().folders()), (1, 0));

    // Wine turns this into a console event.
    provisioner.signal(Signal::INT)?;
    assert_eq!(provisioner.exit_code().await?, Some(0));
    w.api.object("Lease", &w.driver_name().replace('.', "-")).until_field("/spec/holderIdentity", "").await.map(drop)
}
