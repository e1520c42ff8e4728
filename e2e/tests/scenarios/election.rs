//! Leader election among attachers. Each has its host name as its `--default-fstype`, so a call shows who made it.

use std::time::Instant;

use outrigger_e2e::{driver::Driver, proxy::Proxy, sidecar::Launch};

use crate::prelude::*;

scenarios! {
    same: [
        leases_have_upstreams_names_and_fields @ Replicas,
        a_standby_waits_out_a_killed_leaders_lease_whatever_its_renew_time @ Replicas,
    ],
    differs: [
        a_terminated_leader_drains_and_hands_over_at_once @ Replicas,
        a_leader_that_is_cut_off_stops_first_and_stands_by @ Replicas,
        a_frozen_leader_starts_no_call_when_it_resumes @ Replicas,
        a_leader_keeps_its_lease_after_a_403_from_an_unready_api_server @ Replicas,
        a_standby_with_a_live_driver_takes_over @ Replicas,
        our_replicas_and_upstreams_hand_over_to_each_other @ WithUpstream,
    ],
}

const LEASE_SECONDS: u64 = 8;
pub const BRISK: &str =
    "--leader-election-lease-duration=8s --leader-election-renew-deadline=6s --leader-election-retry-period=1s";
const LEADS: &str = "leader_election_master_status";

async fn replica(w: &World, host: &str) -> Result<Launch> {
    Ok(w.launch(Attacher)
        .await?
        .on_host(host)
        .flags(&format!("--leader-election {BRISK} {QUICK_RETRIES} --default-fstype={host}")))
}

fn lease(w: &World) -> Object {
    w.api.object("Lease", &format!("external-attacher-leader-{}", w.driver_name().replace('.', "-")))
}

/// Starts the leader and then a standby.
async fn pair(leader: &Launch, standby: &Launch) -> Result<[Sidecar; 2]> {
    let leader = leader.start().await?;
    leader.until_metric(LEADS, &[], 1).await?;
    Ok([leader, standby.start().await?])
}

/// Returns a VolumeAttachment that the driver always fails, so that the leader keeps calling the driver.
async fn busy(w: &World) -> Result<Object> {
    w.csi_node("n", &[]).await?;
    w.driver.script::<Publish>(|_| Act::fail(Code::Internal));
    w.attachment("a", &w.volume("v", json!({})).await?, "n").await
}

/// The host of the replica that made `call`.
fn caller(call: &Publish) -> String {
    text(&shown(call)["volume_capability"]["mount"]["fs_type"]).to_owned()
}

/// The hosts that have called the driver, in order. Consecutive calls from one host count once.
fn callers(w: &World) -> Vec<String> {
    let mut hosts: Vec<_> = w.driver.calls::<Publish>().iter().map(caller).collect();
    hosts.dedup();
    hosts
}

async fn until_called_by(w: &World, hosts: &[&str]) -> Result<()> {
    wait::until("a call", || callers(w).len() >= hosts.len()).await?;
    assert_eq!(callers(w), hosts);
    Ok(())
}

/// Checks that `holder` keeps the Lease over enough renewals, one a second, to span its duration twice.
async fn check_keeps_lease(w: &World, holder: &str) -> Result<()> {
    let mut stored = lease(w).read().await?;
    for _ in 0..2 * LEASE_SECONDS {
        stored = lease(w).until("a renewal", |it| it["spec"]["renewTime"] != stored["spec"]["renewTime"]).await?;
        assert_eq!(stored["spec"]["holderIdentity"], holder);
    }
    Ok(())
}

async fn leases_have_upstreams_names_and_fields(w: &mut World) -> Result<()> {
    for (role, prefix) in [(Provisioner, ""), (Attacher, "external-attacher-leader-"), (Resizer, "external-resizer-")] {
        let launch = w.launch(role).await?.on_host("pod.one").env("POD_NAMESPACE", "elsewhere");
        let sidecar = launch
            .flags(&format!("--leader-election --leader-election-namespace={} --leader-election-labels=a:b", w.name))
            .start()
            .await?;
        let lease = w.api.object("Lease", &format!("{prefix}{}", w.driver_name().replace('.', "-")));
        let stored = lease.until_field("/spec/holderIdentity", "pod-one").await?;
        assert_eq!([&stored["spec"]["leaseDurationSeconds"], &stored["spec"]["leaseTransitions"]], [15, 0]);
        assert_eq!(
            (&stored["metadata"]["labels"], sidecar.get("/healthz/leader-election")?),
            (&json!({"a": "b"}), (200, "ok".into()))
        );
        sidecar.until_metric(LEADS, &["name=\"\""], 1).await?;
        if role != Attacher {
            lease.event("LeaderElection", "pod-one became leader").await?;
        }
    }
    Ok(())
}

async fn a_standby_waits_out_a_killed_leaders_lease_whatever_its_renew_time(w: &mut World) -> Result<()> {
    let [mut leader, mut standby] = pair(&replica(w, "a").await?, &replica(w, "b").await?).await?;
    for (time, successor, next) in [("2001", "b", "c"), ("2101", "c", "d")] {
        leader.kill();
        let changed = Instant::now();
        lease(w).patch(json!({"spec": {"renewTime": format!("{time}-01-01T00:00:00.000000Z")}})).await?;
        lease(w).until_field("/spec/holderIdentity", successor).await?;
        assert!(changed.elapsed() >= Duration::from_secs(LEASE_SECONDS));
        (leader, standby) = (standby, replica(w, next).await?.start().await?);
    }
    assert_eq!(lease(w).read().await?["spec"]["leaseTransitions"], 2);
    standby.ensure_running()
}

async fn a_terminated_leader_drains_and_hands_over_at_once(w: &mut World) -> Result<()> {
    let slow = "--leader-election-lease-duration=1h --leader-election-renew-deadline=30m \
        --leader-election-retry-period=10m --worker-threads=1 --timeout=10m";
    let [leader, standby] = pair(&replica(w, "a").await?.flags(slow), &replica(w, "b").await?.flags(slow)).await?;
    w.csi_node("n", &[]).await?;
    w.driver.script::<Publish>(|_| Act::Hold);
    let first = w.attachment("first", &w.volume("first", json!({})).await?, "n").await?;
    w.driver.call::<Publish>(1).await?;
    // The leader has queued the second attachment when the signal comes, and the third comes after the signal.
    let second = w.attachment("second", &w.volume("second", json!({})).await?, "n").await?;
    leader.until_metric("workqueue_depth", &["csi-attacher-va"], 1).await?;
    let earlier_requests = w.plane.audit(&w.name)?.len();
    leader.signal(Signal::TERM)?;
    leader.until_logged("Shutting down").await?;
    let third = w.attachment("third", &w.volume("third", json!({})).await?, "n").await?;
    assert_eq!((w.driver.count::<Publish>(), standby.metric(LEADS, &[])), (1, Some(0.)));

    w.driver.release();
    assert_eq!(leader.exit_code().await?, Some(0));
    assert_eq!(first.read().await?["status"]["attached"], true);
    for attachment in [second, third] {
        attachment.until_field("/status/attached", true).await?;
    }
    let hosts: Vec<_> = w.driver.calls::<Publish>().iter().map(caller).collect();
    assert_eq!(hosts, ["a", "b", "b"]);

    // The leader released the Lease only after it had recorded its last call.
    let audit = w.plane.audit(&w.name)?;
    let first_write = |name: &str| {
        let writes = audit[earlier_requests..].iter().filter(|it| ["update", "patch"].contains(&text(&it["verb"])));
        writes
            .filter(|it| it["objectRef"]["name"] == name)
            .map(|it| text(&it["requestReceivedTimestamp"]))
            .min()
            .unwrap()
    };
    assert!(first_write(&first.name) < first_write(&lease(w).name));
    assert_eq!(standby.terminate().await?, Some(0));
    Ok(())
}

async fn a_leader_that_is_cut_off_stops_first_and_stands_by(w: &mut World) -> Result<()> {
    let proxy = Proxy::start(&w.kubeconfig(Attacher).await?).await?;
    let [leader, standby] =
        pair(&replica(w, "a").await?.path("--kubeconfig", &proxy.kubeconfig), &replica(w, "b").await?).await?;
    busy(w).await?;
    until_called_by(w, &["a"]).await?;
    // The leader's other requests fail at once, so only the expiry of its Lease can stop its calls to the driver.
    proxy.judge(|line| if line.contains("/leases") { Verdict::Swallow } else { Verdict::Refuse(503) });
    proxy.cut_connections();
    // Upstream's health check fails when a leader has not renewed for 20 seconds beyond the Lease's duration.
    tokio::time::sleep(Duration::from_secs(LEASE_SECONDS + 22)).await;
    until_called_by(w, &["a", "b"]).await?;
    assert_eq!((leader.metric(LEADS, &[]), leader.get("/healthz/leader-election")?.0), (Some(0.), 200));
    proxy.judge(|_| Verdict::Pass);
    standby.terminate().await?;
    until_called_by(w, &["a", "b", "a"]).await
}

async fn a_leader_keeps_its_lease_after_a_403_from_an_unready_api_server(w: &mut World) -> Result<()> {
    let (leader, proxy) = w.start_behind_proxy(Attacher, &format!("--leader-election {BRISK}")).await?;
    leader.until_metric(LEADS, &[], 1).await?;
    let mut refusals = 0..1;
    proxy.judge(move |line| match line {
        "GET /readyz" => Verdict::Refuse(500),
        _ if line.starts_with("PUT") && refusals.next().is_some() => Verdict::Refuse(403),
        _ => Verdict::Pass,
    });
    let renewals = || proxy.seen(&["PUT", "/leases/"]).len();
    let before = renewals();
    wait::until("more renewals", || renewals() >= before + 3).await?;
    assert_eq!(leader.log().matches("Standing by").count(), 1, "{}", leader.log());
    Ok(())
}

async fn a_frozen_leader_starts_no_call_when_it_resumes(w: &mut World) -> Result<()> {
    let [leader, _standby] = pair(
        &replica(w, "a").await?.flags("--retry-interval-start=2s --retry-interval-max=2s"),
        &replica(w, "b").await?,
    )
    .await?;
    busy(w).await?.until("a failure", |it| it["status"]["attachError"].is_object()).await?;
    leader.signal(Signal::STOP)?;
    until_called_by(w, &["a", "b"]).await?;
    leader.signal(Signal::CONT)?;
    leader.until_metric(LEADS, &[], 0).await?;
    w.driver.call::<Publish>(w.driver.count::<Publish>() + 3).await?;
    until_called_by(w, &["a", "b"]).await
}

async fn a_standby_with_a_live_driver_takes_over(w: &mut World) -> Result<()> {
    let doomed = Driver::start(&w.driver_name(), &w.folder.join("doomed.sock"), &w.folder.join("doomed"))?;
    let [leader, _standby] =
        pair(&replica(w, "a").await?.path("--csi-address", &doomed.socket), &replica(w, "b").await?).await?;
    doomed.stop();
    busy(w).await?;
    until_called_by(w, &["b"]).await?;
    assert_eq!([leader.get("/healthz")?.0, leader.get("/readyz")?.0], [200, 503]);
    Ok(())
}

async fn our_replicas_and_upstreams_hand_over_to_each_other(w: &mut World) -> Result<()> {
    w.expects_refusals = true;
    let theirs = replica(w, "go").await?.instead(&w.binaries.upstreams().unwrap());
    let [first, ours] = pair(&theirs, &replica(w, "rust").await?).await?;
    let attachment = busy(w).await?;
    check_keeps_lease(w, "go").await?;
    first.terminate().await?;
    until_called_by(w, &["go", "rust"]).await?;
    w.driver.release();
    attachment.until_field("/status/attached", true).await?;

    let _second = theirs.start().await?;
    check_keeps_lease(w, "rust").await?;
    ours.terminate().await?;
    attachment.delete_and_wait().await
}
