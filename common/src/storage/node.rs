//! Nodes, the drivers on them, and what is attached to them.

use serde::Deserialize;

use super::VolumeSpec;
use crate::cluster::{Kind, Labels, Meta, null_as_default};

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Node {
    pub metadata: Meta,
}

crate::object!(Node, Kind::cluster_wide("v1", "Node", "nodes"));

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiNode {
    pub metadata: Meta,
    pub spec: CsiNodeSpec,
}

crate::object!(CsiNode, Kind::cluster_wide("storage.k8s.io/v1", "CSINode", "csinodes"));

impl CsiNode {
    pub fn into_driver(self, name: &str) -> Option<NodeDriver> {
        self.spec.drivers.into_iter().find(|driver| driver.name == name)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiNodeSpec {
    #[serde(deserialize_with = "null_as_default")]
    pub drivers: Vec<NodeDriver>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeDriver {
    pub name: String,
    #[serde(rename = "nodeID")]
    pub node_id: String,
    #[serde(deserialize_with = "null_as_default")]
    pub topology_keys: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Attachment {
    pub metadata: Meta,
    pub spec: AttachmentSpec,
    pub status: AttachmentStatus,
}

crate::object!(Attachment, Kind::cluster_wide("storage.k8s.io/v1", "VolumeAttachment", "volumeattachments"));

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSpec {
    pub attacher: String,
    pub node_name: String,
    pub source: AttachmentSource,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSource {
    pub persistent_volume_name: Option<String>,
    pub inline_volume_spec: Option<Box<VolumeSpec>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentStatus {
    pub attached: bool,
    pub attachment_metadata: Labels,
}
