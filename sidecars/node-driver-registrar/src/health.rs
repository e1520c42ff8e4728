//! The registrar's `/healthz` and `/readyz`.

use std::{
    future::ready,
    io,
    path::Path,
    sync::{Arc, OnceLock},
};

use anyhow::{Context, ensure};
use http::StatusCode;
use outrigger_common::{
    driver::{Address, Dialer},
    process::http::{Health, Routes},
    text,
};
use outrigger_proto::registration::InfoRequest;
use tokio::sync::watch;

use crate::{service::Status, socket};

pub struct Checks {
    /// The driver's dialer, for its address and its timeout.
    dialer: Dialer,
    /// Unset for as long as the registrar waits for the driver.
    served: OnceLock<Served>,
}

/// The registration socket that the checks look at.
pub struct Served {
    pub path: String,
    pub driver: String,
    pub status: watch::Receiver<Status>,
}

impl Checks {
    pub fn new(dialer: &Dialer) -> Arc<Self> {
        Arc::new(Self { dialer: dialer.clone(), served: OnceLock::new() })
    }

    pub fn set_served(&self, served: Served) {
        self.served.get_or_init(|| served);
    }

    pub fn routes(self: &Arc<Self>) -> Routes {
        let (for_health, for_readiness) = (self.clone(), self.clone());
        Routes::default()
            .metrics("/metrics")
            .check("/healthz", move || for_health.clone().health())
            .check("/readyz", move || ready(for_readiness.readiness()))
    }

    async fn health(self: Arc<Self>) -> Health {
        // Restarting the registrar would not bring the driver any sooner.
        let Some(served) = self.served.get() else { return Ok(()) };
        let path = &served.path;
        match socket::identify(Path::new(path)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err((StatusCode::NOT_FOUND, format!("{path} does not exist")))
            }
            Err(error) => Err((StatusCode::INTERNAL_SERVER_ERROR, format!("{path}: {error}"))),
            Ok(_) => self
                .get_info(served)
                .await
                .map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, text::with_causes(&*error))),
        }
    }

    /// Calls the registration socket as the kubelet would.
    async fn get_info(&self, Served { path, driver, .. }: &Served) -> anyhow::Result<()> {
        let dialer = Dialer::unmetered(Address::Unix(path.clone()), self.dialer.timeout);
        let connection = dialer.connect().await.with_context(|| format!("cannot connect to {path}"))?;
        let info = connection.call(InfoRequest {}).await.context("GetInfo failed")?;
        ensure!(info.name == *driver, "{path} answers for {:?}", info.name);
        Ok(())
    }

    fn readiness(&self) -> Health {
        let reason = match self.served.get() {
            Some(served) if *served.status.borrow() == Status::Registered => return Ok(()),
            Some(_) => "not registered".into(),
            None => format!("still waiting for the CSI driver at {}", self.dialer.address),
        };
        Err((StatusCode::SERVICE_UNAVAILABLE, reason))
    }
}
