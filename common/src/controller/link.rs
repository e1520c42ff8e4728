//! Meets the driver, and meets it again whenever the connection breaks.

use metrics::gauge;
use tokio::sync::watch;

use super::Controller;
use crate::{
    driver::{Connection, Dialer},
    migration,
    process::Fatal,
};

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
    let connection = dialer.wait_until_ready().await?;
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
        match dialer.reconnect(name, async |connection| controller.inspect(connection).await).await {
            Ok((connection, profile)) => {
                tracing::info!(?profile, "Connected to the CSI driver again");
                current.send_replace(Some(Session { connection, profile }));
            }
            Err(other_driver) => return other_driver.into(),
        }
    }
}
