//! Nodes, the drivers on them, and what is attached to them.

use k8s_openapi::api::{core::v1 as core, storage::v1 as storage};
use serde::Deserialize;

use super::volume::PersistentVolumeSpec;
use crate::cluster::{Kind, ObjectMeta, StringMap, null_as_default};

/// A Node, of which only the metadata is in use.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct Node {
    pub metadata: ObjectMeta,
}

crate::tags!(Node { metadata: 1 });

crate::object!(Node, Kind::of::<core::Node>(), Accept::Metadata);

/// A CSINode: the drivers that have registered on the Node of its name.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct CsiNode {
    pub metadata: ObjectMeta,
    pub spec: CsiNodeSpec,
}

crate::tags!(CsiNode { metadata: 1, spec: 2 });

crate::object!(CsiNode, Kind::of::<storage::CSINode>(), Accept::Protobuf);

impl CsiNode {
    /// The entry of the driver `name`, if it has registered.
    pub fn into_driver(self, name: &str) -> Option<NodeDriver> {
        self.spec.drivers.into_iter().find(|driver| driver.name == name)
    }
}

/// A CSINode's `spec`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiNodeSpec {
    #[serde(deserialize_with = "null_as_default")]
    pub drivers: Vec<NodeDriver>,
}

crate::tags!(CsiNodeSpec { drivers: 1 });

/// What one driver has registered on a node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct NodeDriver {
    pub name: String,
    #[serde(rename = "nodeID")]
    pub node_id: String,
    #[serde(deserialize_with = "null_as_default")]
    pub topology_keys: Vec<String>,
}

crate::tags!(NodeDriver { name: 1, node_id: 2, topology_keys: 3 });

/// A VolumeAttachment.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct VolumeAttachment {
    pub metadata: ObjectMeta,
    pub spec: AttachmentSpec,
    pub status: AttachmentStatus,
}

crate::tags!(VolumeAttachment { metadata: 1, spec: 2, status: 3 });

crate::object!(VolumeAttachment, Kind::of::<storage::VolumeAttachment>(), Accept::Protobuf);

/// A VolumeAttachment's `spec`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSpec {
    pub attacher: String,
    pub node_name: String,
    pub source: AttachmentSource,
}

crate::tags!(AttachmentSpec { attacher: 1, source: 2, node_name: 3 });

/// The volume to attach: a PV, or a pod's inline volume that the control plane has translated.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSource {
    pub persistent_volume_name: Option<String>,
    pub inline_volume_spec: Option<Box<PersistentVolumeSpec>>,
}

crate::tags!(AttachmentSource { persistent_volume_name: 1, inline_volume_spec: 2 });

/// A VolumeAttachment's `status`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentStatus {
    pub attached: bool,
    pub attachment_metadata: StringMap,
}

crate::tags!(AttachmentStatus { attached: 1, attachment_metadata: 2 });
