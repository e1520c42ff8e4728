//! What a driver says that it can do.

use std::collections::BTreeSet;

use anyhow::Context;
use outrigger_proto::csi::{self, controller_service_capability, node_service_capability, plugin_capability};
pub use outrigger_proto::csi::{
    controller_service_capability::rpc::Type as ControllerRpc, node_service_capability::rpc::Type as NodeRpc,
    plugin_capability::service::Type as PluginService,
};

use super::{CallError, Code, Connection};

/// The capabilities that a driver reports. Those that are newer than our types all read as `UNKNOWN`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    /// From `GetPluginCapabilities`.
    pub services: BTreeSet<PluginService>,
    /// From `ControllerGetCapabilities`. It is empty if the driver has no controller service.
    pub controller: BTreeSet<ControllerRpc>,
}

impl Capabilities {
    /// Asks the driver for its plugin and controller capabilities.
    pub async fn ask(driver: &Connection) -> anyhow::Result<Self> {
        let plugin = driver.call(csi::GetPluginCapabilitiesRequest {}).await.context("GetPluginCapabilities failed")?;
        let mut found = Self::default();
        for capability in plugin.capabilities {
            if let Some(plugin_capability::Type::Service(service)) = capability.r#type {
                found.services.insert(service.r#type());
            }
        }
        if found.serves(PluginService::ControllerService) {
            found.controller = Self::ask_controller(driver).await?;
        }
        Ok(found)
    }

    /// Asks the driver for its controller capabilities alone.
    pub async fn ask_controller(driver: &Connection) -> anyhow::Result<BTreeSet<ControllerRpc>> {
        let reply = driver.call(csi::ControllerGetCapabilitiesRequest {}).await;
        let kinds =
            reply.context("ControllerGetCapabilities failed")?.capabilities.into_iter().filter_map(|c| c.r#type);
        Ok(kinds.map(|controller_service_capability::Type::Rpc(rpc)| rpc.r#type()).collect())
    }

    /// Asks the driver for its node capabilities. A socket that serves no node service has none.
    pub async fn ask_node(driver: &Connection) -> anyhow::Result<BTreeSet<NodeRpc>> {
        let reply = match driver.call(csi::NodeGetCapabilitiesRequest {}).await {
            Err(CallError { code: Code::UNIMPLEMENTED, .. }) => return Ok(BTreeSet::new()),
            reply => reply.context("NodeGetCapabilities failed")?,
        };
        let kinds = reply.capabilities.into_iter().filter_map(|capability| capability.r#type);
        Ok(kinds.map(|node_service_capability::Type::Rpc(rpc)| rpc.r#type()).collect())
    }

    /// Tells whether the driver has this plugin capability.
    pub fn serves(&self, service: PluginService) -> bool {
        self.services.contains(&service)
    }

    /// Tells whether the driver has this controller capability.
    pub fn can(&self, rpc: ControllerRpc) -> bool {
        self.controller.contains(&rpc)
    }
}
