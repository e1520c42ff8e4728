//! The CSI driver as a sidecar's workers see it.

use std::sync::Arc;

use outrigger_proto::Rpc;

use crate::{
    cluster::election::LeaseValidity,
    driver::{CallError, Code, Connection, Origin, Timeout},
    migration::Plugin,
    storage::PersistentVolumeSpec,
};

/// Calls the driver on whichever connection is current, for as long as this process leads.
#[derive(Clone)]
pub struct Driver {
    /// The name that `GetPluginInfo` gave.
    pub name: Arc<str>,
    /// The in-tree plugin that this driver replaces.
    pub replaces: Option<&'static dyn Plugin>,
    pub(super) connection: Arc<dyn Fn() -> Option<Connection> + Send + Sync>,
    pub(super) timeout: Timeout,
    pub(super) validity: Option<LeaseValidity>,
}

impl Driver {
    /// Whether the PV's source is this driver's, in CSI form or in-tree.
    pub fn serves(&self, spec: &PersistentVolumeSpec) -> bool {
        spec.is_served_by(&self.name) || self.replaces.is_some_and(|plugin| plugin.owns(spec))
    }

    /// The same driver, with another deadline for each call.
    #[must_use]
    pub fn with_timeout(&self, timeout: Timeout) -> Self {
        Self { timeout, ..self.clone() }
    }

    /// Makes one call. `origin` decides its `migrated` label.
    pub async fn call<R: Rpc>(&self, origin: Origin, request: R) -> Result<R::Reply, CallError> {
        if self.validity.as_ref().is_some_and(|validity| !validity.is_valid()) {
            // The Lease has lapsed and the term is about to end. An error would only lead to further writes.
            return std::future::pending().await;
        }
        let Some(connection) = (self.connection)() else {
            return Err(CallError::unanswered(Code::UNAVAILABLE, "the CSI driver is not connected"));
        };
        connection.with_timeout(self.timeout).call_for(origin, request).await
    }
}
