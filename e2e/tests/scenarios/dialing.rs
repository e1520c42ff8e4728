//! What lies between a sidecar and its objects: a load balancer, a second API server, and etcd.

use std::{fs, sync::Arc};

use outrigger_e2e::process::free_port;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use crate::{fixtures::*, prelude::*};

scenarios! {
    differs: [
        a_dial_that_a_balancer_accepts_and_never_answers_is_given_up,
        behind_a_balancer_a_delete_needs_no_whole_list @ Heavy @ Since(31),
        attachments_that_etcd_deletes_together_are_all_gone @ Alone,
        a_watch_that_ends_inside_an_event_is_logged_and_resumed,
    ],
}

/// Passes connections on below TLS, or accepts them and stays silent for good.
#[derive(Default)]
struct Balancer {
    is_silent: bool,
    silenced: Vec<TcpStream>,
    connections: CancellationToken,
}

async fn provisioners_balancer(w: &World) -> Result<Arc<Mutex<Balancer>>> {
    let kubeconfig = w.kubeconfig(Provisioner).await?;
    let mut config: Value = serde_json::from_slice(&fs::read(&kubeconfig)?)?;
    let listener = TcpListener::bind(("127.0.0.1", free_port()?)).await?;
    let url = &mut config["clusters"][0]["cluster"]["server"];
    let server = text(url).replace("https://", "");
    *url = format!("https://{}", listener.local_addr()?).into();
    fs::write(&kubeconfig, config.to_string())?;

    let handle = Arc::<Mutex<Balancer>>::default();
    let balancer = handle.clone();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut balancer = balancer.lock();
            if balancer.is_silent {
                balancer.silenced.push(near);
                continue;
            }
            let server = server.clone();
            tokio::spawn(balancer.connections.clone().run_until_cancelled_owned(async move {
                tokio::io::copy_bidirectional(&mut near, &mut TcpStream::connect(server).await?).await
            }));
        }
    });
    Ok(handle)
}

async fn a_dial_that_a_balancer_accepts_and_never_answers_is_given_up(w: &mut World) -> Result<()> {
    let balancer = provisioners_balancer(w).await?;
    let provisioner = w.start(Provisioner, QUICK_RETRIES).await?;
    w.class(json!({})).await?;
    provisioned(w, "before").await?;
    balancer.lock().is_silent = true;
    std::mem::take(&mut balancer.lock().connections).cancel();
    // The request's own deadline would end these dials too, and much later.
    provisioner.until_logged("no connection within 10s").await?;
    assert!(!balancer.lock().silenced.is_empty());
    balancer.lock().is_silent = false;
    provisioned(w, "after").await.map(drop)
}

/// So many that a sync does not read them all, and must rely on its watches.
async fn many_attachments(w: &World) -> Result<()> {
    let elsewhere = w.api.object("PersistentVolume", "elsewhere");
    many(520, async |number| w.attachment(&format!("a{number}"), &elsewhere, NODE).await).await.map(drop)
}

async fn behind_a_balancer_a_delete_needs_no_whole_list(w: &mut World) -> Result<()> {
    const DELETES: usize = 5;
    many_attachments(w).await?;
    let (_second, url) = w.plane.second_api_server().await?;
    let proxy = w.proxy(Provisioner).await?;
    proxy.send_watches_to(&w.kubeconfig(Provisioner).await?, &url).await?;
    let _provisioner = w.start_through(&proxy, Provisioner, NO_RETRIES).await?;
    w.class(json!({})).await?;
    for number in 0..DELETES {
        let (claim, volume) = provisioned(w, &format!("c{number}")).await?;
        claim.delete().await?;
        volume.until_gone().await?;
    }
    // The first fills the cache. A busy API server may miss a bookmark, which costs one more.
    let lists = proxy.seen(&["/volumeattachments?", "limit=10000"]).len();
    assert!(lists <= 2, "{lists} lists for {DELETES} deletes");
    assert!(!proxy.seen(&["/volumeattachments?watch", "timeoutSeconds=3&"]).is_empty());
    Ok(())
}

async fn attachments_that_etcd_deletes_together_are_all_gone(w: &mut World) -> Result<()> {
    many_attachments(w).await?;
    let _provisioner = w.start(Provisioner, NO_RETRIES).await?;
    let release = async |number| {
        let name = format!("together{number}");
        let (claim, volume) = w.bound_claim(&name, deletable(w)).await?;
        w.attachment(&name, &volume, NODE).await?;
        claim.delete().await?;
        volume.event("VolumeFailedDelete", "still attached").await.map(|_| volume)
    };
    let volumes = many(3, release).await?;
    w.plane.delete_range(&format!("volumeattachments/{}", w.own("together"))).await?;
    many(volumes.len(), async |number| volumes[number].until_gone().await).await.map(drop)
}

async fn a_watch_that_ends_inside_an_event_is_logged_and_resumed(w: &mut World) -> Result<()> {
    const WATCH: &str = "/persistentvolumeclaims?watch";
    let proxy = w.proxy(Provisioner).await?;
    proxy.judge(|line| if line.contains(WATCH) { Verdict::CutWatch } else { Verdict::Pass });
    let provisioner = w.start_through(&proxy, Provisioner, NO_RETRIES).await?;
    proxy.until_seen(&[WATCH], 4).await?;
    proxy.judge(|_| Verdict::Pass);
    w.class(json!({})).await?;
    provisioned(w, "data").await?;
    assert_eq!(warnings(&provisioner).iter().filter(|line| line.contains("ended inside an event")).count(), 1);
    Ok(())
}
