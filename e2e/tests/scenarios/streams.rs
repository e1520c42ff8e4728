//! The API server limits the streams of an HTTP/2 connection, and may ask a client to leave it.

use outrigger_e2e::proxy::Proxy;

use crate::{fixtures::*, prelude::*};

scenarios! {
    differs: [
        a_resizer_with_volumes_in_use_in_more_namespaces_than_streams_keeps_its_lease @ Heavy,
        a_leader_whose_requests_take_every_stream_keeps_its_lease,
        requests_that_a_goaway_cut_off_are_sent_again_unnoticed @ Heavy @ Flags("--goaway-chance=0.02"),
    ],
}

const ELECTION: &str = "--leader-election --leader-election-lease-duration=12s --leader-election-renew-deadline=10s \
    --leader-election-retry-period=1s";

/// Waits for renewals that span more than the renew deadline, which the leader must not miss meanwhile.
async fn keeps_its_lease(leader: &Sidecar, proxy: &Proxy) -> Result<()> {
    let renewals = || proxy.seen(&["PUT", "/leases/"]).len();
    let (before, leads) = (renewals(), || leader.metric("leader_election_master_status", &[]) == Some(1.));
    wait::until("twelve renewals", || renewals() >= before + 12 || !leads()).await?;
    assert!(leads(), "the Lease was lost");
    Ok(())
}

async fn a_resizer_with_volumes_in_use_in_more_namespaces_than_streams_keeps_its_lease(w: &mut World) -> Result<()> {
    const NAMESPACES: usize = 110;
    w.class(json!({})).await?;
    let users = many(NAMESPACES, async |number| claim_in_use(w, &format!("n{number}")).await).await?;
    w.driver.script::<Expand>(|_| Act::fail(Code::FailedPrecondition));
    let (resizer, proxy) = w.start_behind_proxy(Resizer, &format!("{NO_RETRIES} {ELECTION}")).await?;
    w.driver.call::<Expand>(NAMESPACES * 9 / 10).await?;
    keeps_its_lease(&resizer, &proxy).await?;
    w.driver.call::<Expand>(NAMESPACES).await?;
    resizer.until_idle(&resizer_queue(w)).await?;
    assert!((1..=17).contains(&proxy.open_watches("pods")), "{} watches on pods", proxy.open_watches("pods"));
    assert_eq!(w.driver.count::<Expand>(), NAMESPACES);

    w.driver.release();
    let resumes = async |number: usize| {
        let (claim, pod) = &users[number];
        pod.delete().await?;
        claim.until_field(CAPACITY, "2Gi").await
    };
    many(NAMESPACES, resumes).await.map(drop)
}

/// A claim that asks for more room, and a pod that uses it, in a namespace of their own.
async fn claim_in_use(w: &World, name: &str) -> Result<(Object, Object)> {
    let api = w.api.within(&w.api.create("Namespace", &w.own(name), json!({})).await?.name);
    let class = json!({"spec": {"storageClassName": w.own("class")}});
    let reference = json!({"spec": {"claimRef": {"namespace": api.namespace, "name": "data"}}});
    let volume = w.volume(name, merged(class.clone(), reference)).await?;
    let spec = json!({"spec": {"volumeName": volume.name, "accessModes": ["ReadWriteOnce"]}});
    let claim = api.create("PersistentVolumeClaim", "data", merged(merged(class, spec), sized("1Gi"))).await?;
    w.bound(&claim).await?;
    claim.patch(sized("2Gi")).await?;

    api.object("ServiceAccount", "default").until("the default account", |_| true).await?;
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]);
    let spec = json!({"containers": [{"name": "main", "image": "none"}], "volumes": volumes});
    Ok((claim, api.create("Pod", "user", json!({"spec": spec})).await?))
}

async fn a_leader_whose_requests_take_every_stream_keeps_its_lease(w: &mut World) -> Result<()> {
    // The attacher's three watches leave one, if they share a connection with its requests.
    const STREAMS: u32 = 4;
    w.csi_node(NODE, &[]).await?;
    let attach = async |number| {
        let name = format!("v{number}");
        w.attachment(&name, &w.volume(&name, json!({})).await?, NODE).await
    };
    let attachments = many(20, attach).await?;
    let proxy = w.proxy(Attacher).await?;
    proxy.limit_streams(STREAMS);
    proxy.judge(|line| if line.starts_with("PATCH") { Verdict::HoldRequest } else { Verdict::Pass });
    let attacher =
        w.start_through(&proxy, Attacher, &format!("{QUICK_RETRIES} {ELECTION} --worker-threads=40")).await?;
    proxy.until_holding(1).await?;
    keeps_its_lease(&attacher, &proxy).await?;

    proxy.judge(|_| Verdict::Pass);
    proxy.release();
    for attachment in attachments {
        attachment.until_field("/status/attached", true).await?;
    }
    Ok(())
}

async fn requests_that_a_goaway_cut_off_are_sent_again_unnoticed(w: &mut World) -> Result<()> {
    const VOLUMES: usize = 300;
    w.class(json!({})).await?;
    w.csi_node(NODE, &[]).await?;
    // Each controller starts on a backlog, so that it has many requests in flight when a GOAWAY comes.
    let claims = many(VOLUMES, async |number| w.claim(&format!("c{number}"), json!({})).await).await?;
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    let volumes = many(VOLUMES, async |number| w.bound(&claims[number]).await).await?;

    let attach = async |number: usize| w.attachment(&claims[number].name, &volumes[number], NODE).await;
    let attachments = many(VOLUMES, attach).await?;
    let attacher = w.start(Attacher, QUICK_RETRIES).await?;
    many(VOLUMES, async |number| attachments[number].until_field("/status/attached", true).await).await?;

    many(VOLUMES, async |number| claims[number].patch(sized("2Gi")).await).await?;
    let resizer = w.start(Resizer, QUICK_RETRIES).await?;
    many(VOLUMES, async |number| claims[number].until_field(CAPACITY, "2Gi").await).await?;

    assert_eq!([provisioner, attacher, resizer].iter().flat_map(warnings).collect::<Vec<_>>(), [""; 0]);
    assert_eq!([w.driver.count::<Create>(), w.driver.count::<Publish>(), w.driver.count::<Expand>()], [VOLUMES; 3]);
    Ok(())
}
