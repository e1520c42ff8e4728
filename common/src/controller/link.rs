//! Meets the driver, and meets it again whenever the connection breaks.

use std::time::Duration;

use anyhow::anyhow;
use metrics::gauge;
use tokio::sync::watch;

use super::Controller;
use crate::{
    driver::{Connection, Dialer},
    migration,
    process::Fatal,
};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Session<P> {
    pub connection: Connection,
    pub profile: P,
}

/// Gives the driver's name too.
pub async fn first_session<C: Controller>(
    controller: &C,
    dialer: &Dialer,
) -> Result<(String, Session<C::Profile>), Fatal> {
    let connection = dialer.wait(Some(Dialer::STARTUP_PATIENCE)).await?;
    connection.wait_until_ready().await?;
    let name = connection.driver_name().await.map_err(C::startup_failure)?;
    let migrates = migration::for_driver(&name).is_some();
    if !C::NAMES_METRICS_LATE {
        dialer.meter.name(&name, migrates);
    }
    let profile = controller.inspect(&connection).await?;
    dialer.meter.name(&name, migrates);
    tracing::info!(driver = name, ?profile, "Connected to the CSI driver");
    Ok((name, Session { connection, profile }))
}

/// Keeps `current` up to date. Returns only if another driver answers on the socket.
pub async fn maintain<C: Controller>(
    controller: &C,
    dialer: &Dialer,
    name: &str,
    current: &watch::Sender<Option<Session<C::Profile>>>,
) -> Fatal {
    loop {
        let session = current.borrow().clone();
        if let Some(session) = session {
            gauge!("csi_sidecar_driver_connected").set(1);
            session.connection.closed().await;
        }
        gauge!("csi_sidecar_driver_connected").set(0);
        current.send_replace(None);
        tracing::warn!("Lost the connection to the CSI driver; waiting for it to return");
        match reconnect(controller, dialer, name).await {
            Ok(session) => drop(current.send_replace(Some(session))),
            Err(other_driver) => return other_driver,
        }
    }
}

async fn reconnect<C: Controller>(controller: &C, dialer: &Dialer, name: &str) -> Result<Session<C::Profile>, Fatal> {
    let mut last_failure = String::new();
    loop {
        let attempt = async {
            let connection = dialer.wait(None).await?;
            connection.wait_until_ready().await?;
            let found = connection.driver_name().await?;
            if found != name {
                return Ok(Err(found));
            }
            Ok::<_, Fatal>(Ok(Session { profile: controller.inspect(&connection).await?, connection }))
        };
        match attempt.await {
            Ok(Ok(session)) => {
                tracing::info!(profile = ?session.profile, "Connected to the CSI driver again");
                return Ok(session);
            }
            Ok(Err(found)) => {
                return Err(anyhow!("the socket now belongs to the driver {found:?}, not {name:?}").into());
            }
            Err(failure) => {
                if std::mem::replace(&mut last_failure, failure.to_string()) != last_failure {
                    tracing::warn!(err = last_failure, "The CSI driver is not usable yet");
                }
                tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
            }
        }
    }
}
