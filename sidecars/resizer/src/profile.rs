//! What the resizer asks of the driver on each connection.

use anyhow::{Context, anyhow};
use outrigger_common::{
    driver::{Capabilities, Connection, ControllerRpc, NodeRpc, PluginService},
    process::Fatal,
};
use outrigger_proto::csi::NodeGetInfoRequest;

use crate::node::LocalNode;

#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    pub expansion: Option<Expansion>,
    pub modifies: bool,
    pub single_node_multi_writer: bool,
    /// Only with `--node-deployment`.
    pub node: Option<LocalNode>,
}

/// Which of the driver's services begins an expansion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expansion {
    Controller,
    NodeOnly,
}

impl Profile {
    pub async fn ask(driver: &Connection, node_name: Option<&str>) -> Result<Self, Fatal> {
        let capabilities = Capabilities::ask(driver).await?;
        if !capabilities.serves(PluginService::ControllerService) {
            return Err(anyhow!("the CSI driver has no CONTROLLER_SERVICE").into());
        }
        let expansion = if capabilities.can(ControllerRpc::ExpandVolume) {
            Some(Expansion::Controller)
        } else {
            Capabilities::ask_node(driver).await?.contains(&NodeRpc::ExpandVolume).then_some(Expansion::NodeOnly)
        };
        let modifies = capabilities.can(ControllerRpc::ModifyVolume);
        if expansion.is_none() && !modifies {
            return Err(Fatal::with_code(255, anyhow!("the CSI driver can neither expand nor modify volumes")));
        }
        let mut node = None;
        if let Some(name) = node_name {
            let info = driver.call(NodeGetInfoRequest {}).await.context("NodeGetInfo failed")?;
            node = Some(LocalNode::new(name, info.accessible_topology.unwrap_or_default().segments));
        }
        let single_node_multi_writer = capabilities.can(ControllerRpc::SingleNodeMultiWriter);
        Ok(Self { expansion, modifies, single_node_multi_writer, node })
    }
}
