//! Waits for the driver, serves the registration socket, and makes it anew when the kubelet's record is outdated.

use std::{pin::pin, time::Duration};

use anyhow::{Context, anyhow, ensure};
use metrics::gauge;
use outrigger_common::{
    driver::{Connection, Dialer, Timeout},
    process::{Shutdown, clients::Clients},
    retry::LastError,
    text,
};
use outrigger_proto::csi::NodeGetInfoRequest;
use tokio::{
    sync::mpsc,
    time::{Instant, MissedTickBehavior, interval, sleep, sleep_until, timeout},
};

use crate::{
    health::{Checks, Served},
    node::{Action, Conflict, NodeInfo, Registration},
    options::Options,
    service::{Service, Status},
    socket::Socket,
};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// The kubelet calls within a second or two of a socket's creation.
const KUBELET_PATIENCE: Duration = Duration::from_secs(30);
const MAX_CONNECTIONS: usize = 32;
/// The HTTP endpoint opens after the driver's first answer, or after this long.
const HTTP_DELAY: Duration = Duration::from_secs(1);
/// A cloud driver asks its metadata service in `NodeGetInfo`, which the 1 s meant for `GetPluginInfo` may not cover.
const NODE_INFO_TIMEOUT: Duration = Duration::from_secs(30);
/// Bounds the warnings and the metric's series that one answer of the driver can cause.
const MAX_REPORTED_CONFLICTS: usize = 32;
/// No label's key or value is longer.
const MAX_LABEL_TEXT: usize = 317;
const REMEDY: &str = "restore the driver's old value, or remove the Node's label and then restart the registrar";

pub async fn run(options: &Options, shutdown: Shutdown) -> anyhow::Result<()> {
    let dialer = Dialer::new(&options.driver)?;
    gauge!("csi_sidecar_driver_connected").set(0);
    gauge!("csi_sidecar_registered").set(0);
    let Some(started) = shutdown.run_until_cancelled(start(options, &dialer)).await else { return Ok(()) };
    let (connection, mut registrar) = started?;

    let driver = registrar.driver.clone();
    let (reports, reported) = mpsc::channel(1);
    tokio::select! {
        () = shutdown.cancelled() => {}
        error = registrar.serve(reported) => return Err(error),
        error = follow_driver(&dialer, connection, &driver, reports) => return Err(error),
    }
    registrar.socket.remove().context("cannot remove the registration socket")
}

/// Opens the HTTP endpoint, waits for the driver, and opens the registration socket.
async fn start(options: &Options, dialer: &Dialer) -> anyhow::Result<(Connection, Registrar)> {
    let checks = Checks::new(dialer);
    let mut opening = pin!(async {
        let (connection, driver) = dialer.wait_for_name().await?;
        dialer.meter.name(&driver, false);
        let registrar = Registrar::open(&options.folder, driver, &options.endpoint, &checks)?;
        anyhow::Ok((connection, registrar))
    });
    // If the driver is already there, the first 200 from /healthz means that the socket is too, as with upstream.
    let opened = timeout(HTTP_DELAY, &mut opening).await.ok().transpose()?;
    if let Some(address) = options.http_address() {
        checks.routes().serve(&address)?;
    }
    match opened {
        Some(opened) => Ok(opened),
        None => opening.await,
    }
}

struct Registrar {
    driver: String,
    folder: String,
    socket: Socket,
    service: Service,
    registration: Registration,
    /// The topology keys for which the conflict metric is 1.
    conflicting_keys: Vec<String>,
    /// The conflicts that the log has already.
    conflicts: Vec<Conflict>,
}

/// Whether the kubelet has answered the latest socket.
#[derive(Clone, Copy, PartialEq)]
enum Kubelet {
    AwaitedUntil(Instant),
    Overdue,
    Answered,
}

impl Kubelet {
    fn awaited() -> Self {
        Self::AwaitedUntil(Instant::now() + KUBELET_PATIENCE)
    }

    async fn until_overdue(self) {
        match self {
            Self::AwaitedUntil(deadline) => sleep_until(deadline).await,
            Self::Overdue | Self::Answered => std::future::pending().await,
        }
    }
}

impl Registrar {
    fn open(folder: &str, driver: String, endpoint: &str, checks: &Checks) -> anyhow::Result<Self> {
        ensure!(!driver.contains(['/', '\\', '\0']), "the CSI driver's name {driver:?} cannot be part of a file name");
        let path = format!("{folder}/{driver}-reg.sock");
        let socket = Socket::replace(path.as_ref()).with_context(|| format!("cannot listen on {path}"))?;
        tracing::info!(driver, socket = path, "Waiting for the kubelet");
        let service = Service::new(&driver, endpoint);
        checks.set_served(Served { path, driver: driver.clone(), status: service.status() });
        Ok(Self {
            driver,
            folder: folder.into(),
            socket,
            service,
            registration: Registration::default(),
            conflicting_keys: Vec::new(),
            conflicts: Vec::new(),
        })
    }

    /// Returns when the kubelet refuses the driver. The restart that follows the exit brings a new attempt.
    async fn serve(&mut self, mut reported: mpsc::Receiver<NodeInfo>) -> anyhow::Error {
        let mut status = self.service.status();
        let mut clients = Clients::new(MAX_CONNECTIONS);
        let mut socket_checks = interval(CHECK_INTERVAL);
        socket_checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut last_error = LastError::default();
        let mut kubelet = Kubelet::awaited();
        loop {
            let renewed = tokio::select! {
                // The kubelet's answer must be noted before a later report of the driver.
                biased;
                _ = status.changed() => {
                    match &*status.borrow() {
                        Status::Refused(reason) => return refusal(reason),
                        Status::Registered => {
                            kubelet = Kubelet::Answered;
                            self.registration.kubelet_accepted();
                            self.report_conflicts(&[]);
                        }
                        Status::Pending if kubelet == Kubelet::Answered => kubelet = Kubelet::awaited(),
                        Status::Pending => {}
                    }
                    continue;
                }
                Some(info) = reported.recv() => self.driver_reported(info),
                () = kubelet.until_overdue() => {
                    kubelet = Kubelet::Overdue;
                    self.report_silent_kubelet();
                    continue;
                }
                _ = socket_checks.tick() => self.socket.repair().await,
                accepted = self.socket.accept() => {
                    match accepted {
                        Ok(stream) => clients.admit(|activity| self.service.clone().serve(stream, activity)).await,
                        Err(_) => sleep(CHECK_INTERVAL).await,
                    }
                    continue;
                }
            };
            match renewed {
                Ok(false) => {}
                Ok(true) => {
                    last_error.clear();
                    tracing::info!("Made the registration socket again");
                    self.service.set_status(Status::Pending);
                }
                Err(error) => {
                    if last_error.is_new(&error) {
                        tracing::warn!(err = %error, "Cannot make the registration socket again; still trying");
                        self.service.set_status(Status::Pending);
                    }
                }
            }
        }
    }

    fn report_silent_kubelet(&self) {
        // The kubelet calls a newer registrar that has taken the path, and not this one.
        if self.socket.is_ours() {
            let remedy =
                "mount the plugins_registry folder of the kubelet's --root-dir there, and see the kubelet's log";
            tracing::warn!(folder = self.folder, remedy, "The kubelet has not called to register the driver");
        }
    }

    /// Tells whether the socket was made anew.
    fn driver_reported(&mut self, info: NodeInfo) -> std::io::Result<bool> {
        let node_id = info.id.clone();
        match self.registration.driver_reported(info) {
            Action::Nothing => self.report_conflicts(&[]),
            Action::KeepRegistration(conflicts) => self.report_conflicts(&conflicts),
            Action::RegisterAgain => {
                self.report_conflicts(&[]);
                tracing::info!(node_id, "The driver's node ID or topology keys changed; registering it again");
                return self.socket.renew();
            }
        }
        Ok(false)
    }

    /// Warns of the conflicts unless they are those of last time, and makes the metric show exactly these.
    fn report_conflicts(&mut self, conflicts: &[Conflict]) {
        const KEEPING: &str = "Keeping the old registration, because the kubelet would refuse a new one";
        if self.conflicts == conflicts {
            return;
        }
        self.conflicts = conflicts.to_vec();
        let short = |text: &str| text::prefix(text, MAX_LABEL_TEXT).to_owned();
        for key in self.conflicting_keys.drain(..) {
            gauge!("csi_sidecar_topology_conflict", "key" => key).set(0);
        }
        for conflict in conflicts.iter().take(MAX_REPORTED_CONFLICTS) {
            match conflict {
                Conflict::ChangedValue { key, label, reported } => {
                    let reason = "the driver's topology value differs from the Node's label";
                    tracing::warn!(reason, key, label, reported, remedy = REMEDY, "{KEEPING}");
                    self.conflicting_keys.push(key.clone());
                }
                Conflict::InvalidLabel { key, reported } => {
                    let reason = "the driver's topology is not a valid label";
                    let remedy = "correct the driver's topology";
                    tracing::warn!(reason, key = short(key), reported = short(reported), remedy, "{KEEPING}");
                    self.conflicting_keys.push(short(key));
                }
                Conflict::InvalidNodeId => {
                    let reason = "the driver's node ID is empty or too long";
                    tracing::warn!(reason, remedy = "correct the driver's node ID", "{KEEPING}");
                }
            }
        }
        for key in &self.conflicting_keys {
            gauge!("csi_sidecar_topology_conflict", "key" => key.clone()).set(1);
        }
    }
}

fn refusal(reason: &str) -> anyhow::Error {
    if reason.contains("topology value collision") {
        anyhow!("the kubelet refused the registration: {reason}; {REMEDY}")
    } else {
        anyhow!("the kubelet refused the registration: {reason}")
    }
}

/// Reports the driver's node info now and after each of its restarts. Returns if another driver takes the socket.
async fn follow_driver(
    dialer: &Dialer,
    first: Connection,
    name: &str,
    reports: mpsc::Sender<NodeInfo>,
) -> anyhow::Error {
    // Like the kubelet, this first call does not wait for the driver to be ready.
    let mut current = node_info(&first).await.ok().map(|info| (first, info));
    loop {
        if let Some((connection, info)) = current {
            // The receiver goes away only when the process ends.
            let _ = reports.send(info).await;
            connection.closed().await;
            gauge!("csi_sidecar_driver_connected").set(0);
        }
        match dialer.reconnect(name, node_info).await {
            Ok(reconnected) => current = Some(reconnected),
            Err(other_driver) => return other_driver.into(),
        }
    }
}

async fn node_info(driver: &Connection) -> anyhow::Result<NodeInfo> {
    gauge!("csi_sidecar_driver_connected").set(1);
    let reply =
        driver.with_timeout(Timeout { duration: NODE_INFO_TIMEOUT, flag: None }).call(NodeGetInfoRequest {}).await;
    Ok(reply.context("NodeGetInfo failed")?.into())
}
