//! The registrar's life: meet the driver, offer the socket, and offer it again when the kubelet's record is outdated.

use std::{future::ready, io, path::Path, time::Duration};

use anyhow::{Context, anyhow, ensure};
use http::StatusCode;
use metrics::gauge;
use outrigger_common::{
    driver::{Address, Connection, Dialer},
    process::{
        Shutdown,
        http::{Health, Routes},
    },
};
use outrigger_proto::{csi, registration::InfoRequest};
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep},
};

use crate::{
    Options,
    service::{Service, Verdict},
    socket::{self, Socket},
};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
const MAX_CONNECTIONS: usize = 32;

pub async fn run(options: &Options, endpoint: &str, shutdown: Shutdown) -> anyhow::Result<()> {
    let http_address = options.http_address()?;
    let dialer = Dialer::new(&options.driver)?;
    let greet = async {
        let connection = dialer.wait().await;
        anyhow::Ok((connection.driver_name().await?, connection))
    };
    let Some(met) = shutdown.run_until_cancelled(greet).await else { return Ok(()) };
    let (name, connection) = met?;
    dialer.meter.name(&name, false);
    ensure!(!name.contains(['/', '\\', '\0']), "the CSI driver's name {name:?} cannot be part of a file name");

    let path = format!("{}/{name}-reg.sock", options.folder);
    let mut socket = Socket::replace(path.as_ref()).with_context(|| format!("cannot listen on {path}"))?;
    tracing::info!(driver = name, socket = path, "Waiting for the kubelet");
    let service = Service::new(&name, endpoint);
    if let Some(address) = http_address {
        let (own, verdict) = (Dialer::unmetered(Address::Unix(path.clone()), dialer.timeout), service.verdict());
        let (path, name) = (path.clone(), name.clone());
        let routes = Routes::default()
            .metrics("/metrics")
            .check("/healthz", move || health(own.clone(), path.clone(), name.clone()))
            .check("/readyz", move || ready(readiness(&verdict.borrow())));
        routes.serve(&address)?;
    }

    let outdated = Notify::new();
    tokio::select! {
        () = shutdown.cancelled() => {}
        error = serve(&mut socket, &service, &outdated) => return Err(error),
        error = follow_driver(&dialer, connection, &name, &outdated) => return Err(error),
    }
    socket.remove().with_context(|| format!("cannot remove {path}"))
}

/// Returns when the kubelet refuses the driver. The exit is what brings a new attempt.
async fn serve(socket: &mut Socket, service: &Service, outdated: &Notify) -> anyhow::Error {
    let (mut verdict, mut connections) = (service.verdict(), JoinSet::new());
    let mut checks = interval(CHECK_INTERVAL);
    checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut last_error = None;
    loop {
        let renewed = tokio::select! {
            accepted = socket.accept(), if connections.len() < MAX_CONNECTIONS => {
                match accepted {
                    Ok(stream) => drop(connections.spawn(service.clone().serve(stream))),
                    Err(_) => sleep(CHECK_INTERVAL).await,
                }
                continue;
            }
            Some(_) = connections.join_next() => continue,
            _ = verdict.changed() => match &*verdict.borrow() {
                Verdict::Refused(reason) => return anyhow!("the kubelet refused the registration: {reason}"),
                Verdict::Awaited | Verdict::Registered => continue,
            },
            () = outdated.notified() => socket.renew(),
            _ = checks.tick() => socket.repair().await,
        };
        match renewed {
            Ok(true) => {
                last_error = None;
                tracing::info!("Made the registration socket again");
                service.decide(Verdict::Awaited);
            }
            Err(error) if last_error.replace(error.kind()) != Some(error.kind()) => {
                tracing::warn!(err = %error, "Cannot make the registration socket again; still trying");
                service.decide(Verdict::Awaited);
            }
            Ok(false) | Err(_) => {}
        }
    }
}

/// The kubelet asks for the node's ID and topology only at registration. Returns if another driver takes the socket.
async fn follow_driver(dialer: &Dialer, first: Connection, name: &str, outdated: &Notify) -> anyhow::Error {
    gauge!("csi_sidecar_driver_connected").set(1);
    // As the kubelet does, this first look does not wait for the driver to be ready.
    let mut known = describe_node(&first).await.ok();
    let mut connection = known.is_some().then_some(first);
    loop {
        if let Some(connection) = connection.take() {
            connection.closed().await;
            gauge!("csi_sidecar_driver_connected").set(0);
        }
        let inspect = async |connection: &Connection| {
            gauge!("csi_sidecar_driver_connected").set(1);
            describe_node(connection).await
        };
        let (current, node) = match dialer.reconnect(name, inspect).await {
            Ok(met) => met,
            Err(other_driver) => return other_driver.into(),
        };
        if known.replace(node.clone()).is_some_and(|before| before != node) {
            tracing::info!(node_id = node.0, "The driver's node ID or topology changed; registering it again");
            outdated.notify_one();
        }
        connection = Some(current);
    }
}

async fn describe_node(driver: &Connection) -> anyhow::Result<(String, csi::Topology)> {
    // A cloud driver asks its metadata service, which the 1 s meant for GetPluginInfo may not cover.
    const TIMEOUT: Duration = Duration::from_secs(30);
    let node = driver.with_timeout(TIMEOUT).call(csi::NodeGetInfoRequest {}).await?;
    Ok((node.node_id, node.accessible_topology.unwrap_or_default()))
}

async fn health(own: Dialer, path: String, name: String) -> Health {
    let failed = |reason: String| (StatusCode::INTERNAL_SERVER_ERROR, reason);
    match socket::identify(Path::new(&path)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Err((StatusCode::NOT_FOUND, format!("{path} does not exist")))
        }
        Err(error) => Err(failed(format!("{path}: {error}"))),
        Ok(_) => {
            let connection =
                own.connect().await.map_err(|error| failed(format!("cannot connect to {path}: {error}")))?;
            let info =
                connection.call(InfoRequest {}).await.map_err(|error| failed(format!("GetInfo failed: {error}")))?;
            if info.name == name { Ok(()) } else { Err(failed(format!("{path} answers for {:?}", info.name))) }
        }
    }
}

fn readiness(verdict: &Verdict) -> Health {
    if *verdict == Verdict::Registered {
        Ok(())
    } else {
        Err((StatusCode::SERVICE_UNAVAILABLE, "not registered".into()))
    }
}
