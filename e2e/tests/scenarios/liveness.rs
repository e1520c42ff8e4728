//! `livenessprobe`.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use outrigger_e2e::{process::free_port, sidecar::http_get};
use outrigger_proto::csi::{GetPluginInfoRequest, ProbeRequest};

use crate::prelude::*;

scenarios! {
    same: [health_is_the_drivers_probe, the_deprecated_flags_give_two_listeners],
    differs: [
        a_port_in_use_is_an_error,
        the_probe_answers_unhealthy_while_it_waits_for_the_driver,
        idle_http_clients_give_way_to_working_ones,
    ],
}

async fn health_is_the_drivers_probe(w: &mut World) -> Result<()> {
    let probe = w.program("livenessprobe").flags("--probe-timeout=2s").spawn()?;
    probe.until_status("/healthz", 200).await?;

    w.driver.play::<ProbeRequest>(vec![
        Act::<ProbeRequest>::Alter(|reply| reply.ready = Some(false)),
        Act::fail(Code::Internal),
        Act::LoseReply,
    ]);
    for cause in ["driver responded but is not ready", "scripted failure", "DeadlineExceeded"] {
        let (status, body) = probe.get("/healthz")?;
        assert!(status == 500 && body.contains(cause), "{body}");
    }
    w.driver.stop();
    assert_eq!(probe.get("/healthz")?.0, 500);
    w.driver.listen()?;
    probe.until_status("/healthz", 200).await?;
    probe.until_metric("csi_sidecar_operations_seconds_count", &["Probe", "Internal", &w.driver_name()], 1).await
}

async fn the_deprecated_flags_give_two_listeners(w: &mut World) -> Result<()> {
    let [health, metrics] = [free_port()?, free_port()?];
    let flags = format!("--health-port={health} --metrics-address=127.0.0.1:{metrics}");
    assert_eq!(w.program("livenessprobe").flags(&flags).spawn()?.exit_code().await?, Some(1));
    let _probe = w.program("livenessprobe").flags(&flags).flags("--http-endpoint=").spawn()?;
    let status = |port, path| http_get(port, path).ok().map(|(status, _)| status);
    wait::until("both listeners", || [status(health, "/healthz"), status(metrics, "/metrics")] == [Some(200); 2])
        .await?;
    assert_eq!(status(health, "/metrics"), Some(404));
    Ok(())
}

async fn a_port_in_use_is_an_error(w: &mut World) -> Result<()> {
    let first = w.program("livenessprobe").start().await?;
    let second = w.program("livenessprobe").flags(&format!("--http-endpoint=127.0.0.1:{}", first.port)).spawn()?;
    assert_eq!((second.exit_code().await?, second.log().contains("in use")), (Some(1), true));
    Ok(())
}

async fn the_probe_answers_unhealthy_while_it_waits_for_the_driver(w: &mut World) -> Result<()> {
    w.driver.stop();
    let probe = w.program("livenessprobe").flags("--probe-timeout=1s").spawn()?;
    probe.until_logged("Still connecting").await?;
    let reason = format!("still waiting for the CSI driver at {}", w.driver.socket.display());
    assert_eq!([probe.get("/healthz")?, probe.get("/readyz")?], [(500, reason.clone()), (503, reason)]);

    // The driver dies in the middle of the first call, and is unavailable at the second.
    w.driver.play::<GetPluginInfoRequest>(vec![Act::LoseReply, Act::fail(Code::Unavailable)]);
    w.driver.listen()?;
    w.driver.call::<GetPluginInfoRequest>(1).await?;
    w.driver.listen()?;
    probe.until_status("/healthz", 200).await?;
    probe.until_status("/readyz", 200).await
}

async fn idle_http_clients_give_way_to_working_ones(w: &mut World) -> Result<()> {
    let probe = w.program("livenessprobe").flags("--probe-timeout=10m").spawn()?;
    probe.until_status("/healthz", 200).await?;
    let client = |sends: &str| -> Result<TcpStream> {
        let mut stream = TcpStream::connect(("127.0.0.1", probe.port))?;
        stream.set_read_timeout(Some(Duration::from_mins(1)))?;
        stream.write_all(sends.as_bytes())?;
        Ok(stream)
    };
    let probes = w.driver.count::<ProbeRequest>();
    w.driver.play::<ProbeRequest>(vec![Act::Hold]);
    let mut working = client("GET /healthz HTTP/1.0\r\n\r\n")?;
    w.driver.call::<ProbeRequest>(probes + 1).await?;

    for sends in [
        "",
        "GET /healthz HTTP/1.1\r\nHost:",
        "POST /other HTTP/1.1\r\nContent-Length: 9\r\n\r\nhalf",
        "GET /other HTTP/1.1\r\n\r\n",
    ] {
        let _idle = (0..200).map(|_| client(sends)).collect::<Result<Vec<_>>>()?;
        assert_eq!(probe.get("/healthz")?.0, 200, "{sends:?}");
        let descriptors = probe.metric("process_open_fds", &[]);
        assert!(descriptors.is_some_and(|open| open < 100.), "{sends:?}: {descriptors:?}");
    }

    w.driver.release();
    let mut reply = String::new();
    working.read_to_string(&mut reply)?;
    assert!(reply.ends_with("ok"), "{reply:?}");
    Ok(())
}
