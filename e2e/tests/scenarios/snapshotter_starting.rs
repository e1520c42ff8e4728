//! csi-snapshotter's command lines, its Lease, and what stops it.

use std::process::Command;

use outrigger_e2e::process::{self, Process};
use outrigger_proto::csi::GetPluginInfoRequest;

use crate::{contents::*, fixtures::warnings, prelude::*};

scenarios! {
    same: [
        the_lease_has_upstreams_name @ Replicas,
    ],
    differs: [
        bad_input_ends_the_snapshotter_with_its_cause,
        the_command_lines_of_drivers_charts_take_a_snapshot,
        the_retired_group_flag_sets_the_gate_with_one_warning,
        an_impossible_name_length_is_refused_at_the_start,
        an_interrupted_leader_releases_its_lease_and_exits,
    ],
}

/// Each line has a public repository, and then the flags that its chart gives the snapshotter. A word in capitals stands
/// for a value that is particular to the pod.
const COMMAND_LINES: &str = include_str!("samples/snapshotter-command-lines.txt");

fn lease(w: &World) -> Object {
    w.api.object("Lease", &format!("external-snapshotter-leader-{}", w.driver_name().replace('.', "-")))
}

async fn ends(w: &World, flags: &str, code: i32, cause: &str) -> Result<()> {
    let sidecar = w.launch(SNAPSHOTTER).await?.flags(flags).spawn()?;
    assert_eq!((sidecar.exit_code().await?, sidecar.log().contains(cause)), (Some(code), true), "{}", sidecar.log());
    Ok(())
}

async fn bad_input_ends_the_snapshotter_with_its_cause(w: &mut World) -> Result<()> {
    ends(w, "", 1, "CREATE_DELETE_SNAPSHOT").await?;
    prepare_driver(w)?;
    ends(w, "--timeout=5", 2, "timeout").await?;
    ends(w, "--snapshot-name-prefix=", 1, "prefix").await?;
    ends(w, "--node-deployment", 255, "NODE_NAME").await?;
    ends(w, "--node-deployment --leader-election", 1, "election").await?;
    w.driver.play::<GetPluginInfoRequest>(vec![Act::<GetPluginInfoRequest>::Alter(|reply| reply.name.clear())]);
    ends(w, "", 1, "empty").await
}

async fn the_lease_has_upstreams_name(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let _snapshotter = w.launch(SNAPSHOTTER).await?.on_host("pod.one").flags("--leader-election").start().await?;
    lease(w).until_field("/spec/holderIdentity", "pod-one").await?;
    lease(w).event("LeaderElection", "pod-one became leader").await.map(drop)
}

async fn the_command_lines_of_drivers_charts_take_a_snapshot(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let kubeconfig = w.kubeconfig(SNAPSHOTTER).await?;
    for (number, line) in COMMAND_LINES.lines().enumerate() {
        let line = line
            .replace("NAMESPACE", &w.name)
            .replace("ENDPOINT", &format!("127.0.0.1:{}", process::free_port()?))
            .replace("SOCKET", &w.driver.socket.to_string_lossy());
        let mut command = Command::new(w.binaries.sidecar(SNAPSHOTTER.program()));
        command.args(line.split(' ').skip(1)).arg("--kubeconfig").arg(&kubeconfig).env("POD_NAMESPACE", &w.name);
        let snapshotter = Process::spawn(&mut command, &w.folder.join(format!("line-{number}.log")))?;
        release_and_wait(&ready_content(w, &format!("snap-{number}"), json!({})).await?).await?;
        assert_eq!(snapshotter.terminate().await?, Some(0), "{line}");
    }
    assert_eq!((w.driver.count::<DeleteSnapshot>(), stored_snapshots(w).len()), (COMMAND_LINES.lines().count(), 0));
    Ok(())
}

async fn the_retired_group_flag_sets_the_gate_with_one_warning(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    w.api.define_group_snapshots().await?;
    let (snapshotter, proxy) = w.start_behind_proxy(SNAPSHOTTER, "--enable-volume-group-snapshots").await?;
    proxy.until_seen(&["volumegroupsnapshotcontents?watch"], 1).await?;
    // Another scenario's content may not decode, and that is a warning too.
    let mut warnings = warnings(&snapshotter);
    warnings.retain(|line| !line.contains("does not decode"));
    assert!(warnings.len() == 1 && warnings[0].contains("CSIVolumeGroupSnapshot=true"), "{warnings:?}");
    Ok(())
}

async fn an_impossible_name_length_is_refused_at_the_start(w: &mut World) -> Result<()> {
    prepare_driver(w)?;
    ends(w, "--snapshot-name-uuid-length=33", 1, "from -1 to 32").await
}

async fn an_interrupted_leader_releases_its_lease_and_exits(w: &mut World) -> Result<()> {
    prepare(w, json!({})).await?;
    let snapshotter = w.start(SNAPSHOTTER, "--leader-election").await?;
    ready_content(w, "snap", json!({})).await?;
    snapshotter.signal(Signal::INT)?;
    assert_eq!(snapshotter.exit_code().await?, Some(0));
    lease(w).until_field("/spec/holderIdentity", "").await.map(drop)
}
