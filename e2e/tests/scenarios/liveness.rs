//! `livenessprobe`.

use outrigger_e2e::{process::free_port, sidecar::http_get};
use outrigger_proto::csi::ProbeRequest;

use crate::prelude::*;

scenarios! {
    same: [health_is_the_drivers_probe, the_deprecated_flags_give_two_listeners],
    differs: [a_port_in_use_is_an_error],
}

async fn health_is_the_drivers_probe(w: &mut World) -> Result<()> {
    w.driver.stop();
    let probe = w.program("livenessprobe").flags("--probe-timeout=2s").spawn()?;
    a_while().await;
    assert!(probe.get("/healthz").is_err());
    w.driver.listen()?;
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
