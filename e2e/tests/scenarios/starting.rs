//! Command lines, and what stops a sidecar from starting.

use std::{fmt::Write, path::Path, process::Command};

use outrigger_e2e::sidecar::Launch;
use outrigger_proto::csi::{GetPluginInfoRequest, ProbeRequest};

use outrigger_e2e::binaries::SIDECARS;

use crate::prelude::*;

scenarios! {
    same: [
        bad_input_ends_a_controller_with_its_cause,
        a_controller_waits_for_a_driver_that_is_not_ready,
        a_later_flag_wins_and_the_environment_beats_the_kubeconfig_flag,
    ],
    differs: [
        every_spelling_of_a_flag_is_accepted_and_an_ignored_flag_is_logged,
        a_misspelt_flag_is_refused_with_a_suggestion,
        a_signal_ends_every_sidecar_that_still_waits_for_its_driver,
        the_manual_of_flags_is_current,
    ],
}

async fn ends(launch: Launch, code: i32, cause: &str) -> Result<()> {
    let sidecar = launch.spawn()?;
    assert_eq!((sidecar.exit_code().await?, sidecar.log().contains(cause)), (Some(code), true), "{}", sidecar.log());
    Ok(())
}

async fn bad_input_ends_a_controller_with_its_cause(w: &mut World) -> Result<()> {
    let garbage = w.folder.join("garbage");
    std::fs::write(&garbage, "{]")?;
    for (role, startup) in [(Provisioner, 255), (Attacher, 1), (Resizer, 1)] {
        ends(w.launch(role).await?.flags("--timeout=5"), 2, "timeout").await?;
        ends(w.launch(role).await?.flags("--metrics-address=:0"), 1, "metrics-address").await?;
        ends(w.launch(role).await?.flags("--csi-address=relative/socket"), 1, "unix://").await?;
        ends(w.launch(role).await?.path("--kubeconfig", &garbage), startup, "garbage").await?;
        w.driver.play::<GetPluginInfoRequest>(vec![Act::<GetPluginInfoRequest>::Alter(|reply| reply.name.clear())]);
        ends(w.launch(role).await?, startup, "empty").await?;
        w.driver.play::<ProbeRequest>(vec![Act::fail(Code::FailedPrecondition)]);
        ends(w.launch(role).await?, 1, "scripted failure").await?;
    }
    ends(w.launch(Provisioner).await?.flags("--node-deployment"), 255, "NODE_NAME").await?;
    ends(w.launch(Attacher).await?.flags("--worker-threads=0"), 1, "worker-threads").await?;
    w.driver.storage().controller.clear();
    w.driver.storage().node.clear();
    ends(w.launch(Resizer).await?, 255, "nor modify").await
}

async fn a_controller_waits_for_a_driver_that_is_not_ready(w: &mut World) -> Result<()> {
    w.driver.stop();
    let provisioner = w.launch(Provisioner).await?.flags("--timeout=2s").spawn()?;
    provisioner.until_logged("Still connecting").await?;
    w.driver.play::<ProbeRequest>(vec![
        Act::LoseReply,
        Act::<ProbeRequest>::Alter(|reply| reply.ready = Some(false)),
        Act::<ProbeRequest>::Alter(|reply| reply.ready = None),
    ]);
    w.driver.listen()?;
    let is_connected = || provisioner.get("/metrics").is_ok_and(|(_, text)| !text.contains("driver_connected 0"));
    wait::until("the provisioner to connect", is_connected).await?;
    assert_eq!(w.driver.count::<ProbeRequest>(), 3);
    Ok(())
}

async fn a_later_flag_wins_and_the_environment_beats_the_kubeconfig_flag(w: &mut World) -> Result<()> {
    let launch = w.launch(Provisioner).await?.flags("--kubeconfig=/absent --leader-election --leader-election=false");
    let provisioner = launch.env("KUBECONFIG", w.kubeconfig(Provisioner).await?.to_str().unwrap()).start().await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("data", json!({})).await?).await?;
    assert_eq!(provisioner.get("/healthz/leader-election")?.0, 404);
    Ok(())
}

async fn every_spelling_of_a_flag_is_accepted_and_an_ignored_flag_is_logged(w: &mut World) -> Result<()> {
    let socket = w.driver.socket.display();
    let lines = [
        (
            Attacher,
            format!("-csi-address unix://{socket} -v 3 -timeout=1m30s --max-grpc-log-length -1 --kube-api-qps=-1"),
            "",
        ),
        (
            Resizer,
            format!(
                "--csi-address=unix:{socket} --workers=0x10 --feature-gates=AnnotateFsResize=true --feature-gates=AllAlpha=false"
            ),
            "",
        ),
        (
            Provisioner,
            "-v5 --capacity-ownerref-level -1 --feature-gates=HonorPVReclaimPolicy=true".into(),
            "HonorPVReclaimPolicy is retired",
        ),
        (Provisioner, "--logtostderr --stderrthreshold=INFO".into(), "logtostderr"),
        (Provisioner, "--enable-pprof".into(), "--enable-pprof has no effect"),
        (Attacher, "--automaxprocs".into(), "--automaxprocs has no effect"),
        (Provisioner, "--strict-topology false --timeout=9s".into(), "false"),
        (Resizer, "--handle-volume-inuse-error false --absurd".into(), "--absurd"),
    ];
    for (role, flags, warning) in lines {
        let log = w.start(role, &flags).await?.log();
        let warnings: Vec<_> = log.lines().filter(|line| line.starts_with('W')).collect();
        assert!(
            warnings.len() == usize::from(!warning.is_empty()) && warnings.iter().all(|line| line.contains(warning)),
            "{flags}: {warnings:?}"
        );
    }
    Ok(())
}

async fn a_misspelt_flag_is_refused_with_a_suggestion(w: &mut World) -> Result<()> {
    ends(w.program("csi-attacher").flags("--leader-elections"), 2, "did you mean --leader-election?").await?;
    ends(w.program("csi-provisioner").flags("--feature-gates=Topolgy=true"), 2, "did you mean Topology?").await?;
    ends(w.program("csi-provisioner").flags("--volume-name-uuid-length=33"), 255, "from -1 to 32").await
}

async fn a_signal_ends_every_sidecar_that_still_waits_for_its_driver(w: &mut World) -> Result<()> {
    w.driver.stop();
    let registrar = w.program(SIDECARS[3]).flags("--kubelet-registration-path=/x");
    for launch in [
        w.launch(Provisioner).await?,
        w.launch(Attacher).await?,
        w.launch(Resizer).await?,
        registrar,
        w.program(SIDECARS[4]),
    ] {
        let sidecar = launch.spawn()?;
        sidecar.until_logged("Still connecting").await?;
        assert_eq!(sidecar.terminate().await?, Some(0));
    }
    Ok(())
}

async fn the_manual_of_flags_is_current(w: &mut World) -> Result<()> {
    const REWRITE: &str = "OUTRIGGER_WRITE_DOCS";
    let mut manual =
        format!("# Flags\n\nThis is each program's `--help`. To rewrite it, run the tests with `{REWRITE}=1`.\n");
    for program in SIDECARS.into_iter().chain(["csi-preflight"]) {
        let help = Command::new(w.binaries.own(program)).arg("--help").output()?;
        assert!(help.status.success());
        write!(manual, "\n## {program}\n\n```text\n{}```\n", String::from_utf8(help.stderr)?)?;
    }
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs/flags.md");
    if std::env::var_os(REWRITE).is_some() {
        std::fs::write(&path, &manual)?;
    }
    anyhow::ensure!(
        std::fs::read_to_string(path)? == manual,
        "docs/flags.md is out of date; run the tests with {REWRITE}=1"
    );
    Ok(())
}
