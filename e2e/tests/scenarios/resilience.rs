//! The API server and the driver come and go, and the sidecars stay.

use std::sync::Arc;

use outrigger_proto::csi::ControllerGetCapabilitiesRequest;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Notify,
};

use crate::prelude::*;

scenarios! {
    same: [no_change_is_missed_when_a_watch_expires, a_silent_connection_is_replaced],
    differs: [
        no_change_is_missed_when_the_api_server_restarts @ Alone,
        work_resumes_when_the_driver_returns_with_other_capabilities,
        another_driver_on_the_socket_ends_the_sidecar,
        a_429_delays_the_work_but_not_the_lease_renewals,
        requests_keep_to_kube_api_qps,
    ],
}

async fn no_change_is_missed_when_a_watch_expires(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    let old = w.claim("old", json!({})).await?;
    let volume = w.bound(&old).await?;
    let resumes_a_watch = |line: &str| line.contains("watch=true") && !line.contains("sendInitialEvents");
    proxy.judge(move |line| if resumes_a_watch(line) { Verdict::Refuse(410) } else { Verdict::Pass });
    proxy.cut_connections();
    old.delete().await?;
    w.bound(&w.claim("new", json!({})).await?).await?;
    volume.until_gone().await
}

/// The relay works below TLS, so the sidecar speaks HTTP/2 to the real server.
async fn a_silent_connection_is_replaced(w: &mut World) -> Result<()> {
    let kubeconfig = w.kubeconfig(Provisioner).await?;
    let mut config: Value = serde_json::from_slice(&std::fs::read(&kubeconfig)?)?;
    let listener = TcpListener::bind(("127.0.0.1", outrigger_e2e::process::free_port()?)).await?;
    let server = std::mem::replace(
        &mut config["clusters"][0]["cluster"]["server"],
        format!("https://{}", listener.local_addr()?).into(),
    );
    std::fs::write(&kubeconfig, config.to_string())?;
    let silence = Arc::new(Notify::new());
    let signal = silence.clone();
    tokio::spawn(async move {
        let server = text(&server).trim_start_matches("https://");
        while let (Ok((mut near, _)), Ok(mut far)) = (listener.accept().await, TcpStream::connect(server).await) {
            let signal = signal.clone();
            tokio::spawn(async move {
                tokio::select! {
                    _ = tokio::io::copy_bidirectional(&mut near, &mut far) => {}
                    () = signal.notified() => std::future::pending().await,
                }
            });
        }
    });

    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    w.bound(&w.claim("before", json!({})).await?).await?;
    silence.notify_waiters();
    w.bound(&w.claim("after", json!({})).await?).await.map(drop)
}

async fn no_change_is_missed_when_the_api_server_restarts(w: &mut World) -> Result<()> {
    // A starting API server refuses everything for a moment.
    w.expects_refusals = true;
    let brisk = "--leader-election --leader-election-lease-duration=3s --leader-election-renew-deadline=2s --leader-election-retry-period=1s";
    let sidecars = [w.start(Provisioner, brisk).await?, w.start(Attacher, "").await?];
    w.class(json!({})).await?;
    w.csi_node("n", &[]).await?;
    w.driver.play::<Create>(vec![Act::Hold]);
    let before = w.claim("before", json!({})).await?;
    w.driver.call::<Create>(1).await?;
    let reply_during_the_outage = async {
        wait::find("the API server to stop", async || Ok(before.read().await.err())).await?;
        w.driver.release();
        Ok(())
    };
    tokio::try_join!(w.plane.restart_api_server(), reply_during_the_outage)?;
    let after = w.claim("after", json!({})).await?;
    for claim in [before, after] {
        w.attachment(&claim.name, &w.bound(&claim).await?, "n").await?.until_field("/status/attached", true).await?;
    }
    assert_eq!(w.driver.storage().folders(), 2);
    sidecars.iter().try_for_each(|sidecar| sidecar.ensure_running())
}

async fn work_resumes_when_the_driver_returns_with_other_capabilities(w: &mut World) -> Result<()> {
    let provisioner = w.start(Provisioner, &format!("{NO_RETRIES} --timeout=10m")).await?;
    w.class(json!({})).await?;
    for (name, gains, mode) in [
        ("same", None, "SINGLE_NODE_WRITER"),
        ("changed", Some(ControllerRpc::SingleNodeMultiWriter), "SINGLE_NODE_MULTI_WRITER"),
    ] {
        w.driver.play::<Create>(vec![Act::LoseReply]);
        let (calls, asked) = (w.driver.count::<Create>(), w.driver.count::<ControllerGetCapabilitiesRequest>());
        let claim = w.claim(name, json!({})).await?;
        w.driver.call::<Create>(calls + 1).await?;
        w.driver.stop();
        provisioner.until_metric("csi_sidecar_driver_connected", &[], 0).await?;
        enable(w, gains.as_slice());
        w.driver.listen()?;
        w.bound(&claim).await?;
        w.bound(&w.claim(&format!("{name}-later"), json!({})).await?).await?;
        assert_eq!(
            shown(&w.driver.calls::<Create>().pop().unwrap())["volume_capabilities"][0]["access_mode"]["mode"],
            mode
        );
        assert_eq!(w.driver.count::<ControllerGetCapabilitiesRequest>(), asked + 1);
    }
    provisioner.until_metric("csi_sidecar_driver_connected", &[], 1).await
}

async fn another_driver_on_the_socket_ends_the_sidecar(w: &mut World) -> Result<()> {
    let resizer = w.start(Resizer, "").await?;
    w.driver.storage().name = "other.outrigger.test".into();
    w.driver.listen()?;
    assert_eq!(resizer.exit_code().await?, Some(1));
    resizer.until_logged("other.outrigger.test").await
}

async fn a_429_delays_the_work_but_not_the_lease_renewals(w: &mut World) -> Result<()> {
    let (provisioner, proxy) = w
        .start_behind_proxy(
            Provisioner,
            &format!("{NO_RETRIES} --leader-election --leader-election-retry-period=200ms"),
        )
        .await?;
    w.class(json!({})).await?;
    proxy.judge(
        |line| if line.starts_with("POST /api/v1/persistentvolumes") { Verdict::Refuse(429) } else { Verdict::Pass },
    );
    let claim = w.claim("data", json!({})).await?;
    let tries = || proxy.seen(&["POST /api/v1/persistentvolumes"]);
    wait::until("three tries", || tries().len() >= 3).await?;
    // If `Retry-After` held up the Lease too, its renewals would take turns with the tries.
    let renews_between_two_tries = || {
        let renewals = proxy.seen(&["PUT", "/leases/"]);
        tries().windows(2).any(|pair| renewals.iter().filter(|at| (pair[0]..pair[1]).contains(*at)).count() > 2)
    };
    wait::until("renewals of the Lease while the PV waits", renews_between_two_tries).await?;
    proxy.judge(|_| Verdict::Pass);
    w.bound(&claim).await?;
    assert!(tries().windows(2).all(|pair| pair[1] - pair[0] >= Duration::from_secs(2)));
    assert!(provisioner.metric("csi_sidecar_api_throttled_seconds_sum", &[]) > Some(3.));
    provisioner.until_metric("leader_election_master_status", &[], 1).await
}

async fn requests_keep_to_kube_api_qps(w: &mut World) -> Result<()> {
    let (_provisioner, proxy) = w.start_behind_proxy(Provisioner, "--kube-api-qps=4 --kube-api-burst=1").await?;
    w.class(json!({})).await?;
    let started = std::time::Instant::now();
    many(9, async |number| w.bound(&w.claim(&format!("c{number}"), json!({})).await?).await).await?;
    assert!(*proxy.seen(&["POST /api/v1/persistentvolumes"]).last().unwrap() - started >= Duration::from_secs(2));
    Ok(())
}
