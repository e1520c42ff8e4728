//! Which volumes an instance with `--node-deployment` serves.

use outrigger_common::{cluster::StringMap, storage::PersistentVolumeSpec};

use crate::records::{ClaimRecord, VolumeRecord};

const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";

/// The node that this instance runs on.
#[derive(Clone, Debug, PartialEq)]
pub struct LocalNode {
    name: String,
    labels: StringMap,
}

impl LocalNode {
    /// The stock role cannot read Nodes, so the labels are the driver's `topology` and the usual hostname label.
    pub fn new(name: &str, mut topology: StringMap) -> Self {
        topology.entry(HOSTNAME_LABEL.into()).or_insert_with(|| name.into());
        Self { name: name.into(), labels: topology }
    }

    /// Whether the PV's node affinity allows this node. Other PVs are not cached.
    pub fn can_access(&self, volume: &PersistentVolumeSpec) -> bool {
        volume.is_accessible_from(&self.labels)
    }

    /// Whether this instance works on a cached PV. One without node affinity is cached on every node, but only the node
    /// that provisioned it has the volume, and the claim names that node.
    pub fn serves(&self, claim: &ClaimRecord, volume: &VolumeRecord) -> bool {
        volume.has_node_affinity || claim.selected_node.as_ref() == Some(&self.name)
    }
}

#[cfg(test)]
mod tests {
    use outrigger_common::{cluster::Interner, storage::PersistentVolume};
    use serde_json::json;

    use super::*;
    use crate::records::fixtures;

    #[test]
    fn a_volume_is_served_by_its_affinity_or_else_by_the_claims_selected_node() {
        let node = LocalNode::new("here", [("rack".into(), "1".into())].into());
        for (affinity, selected_node, is_cached, is_served) in [
            (Some(("rack", "1")), None, true, true),
            (Some(("rack", "1")), Some("there"), true, true),
            (Some(("rack", "2")), Some("here"), false, false),
            (Some((HOSTNAME_LABEL, "here")), None, true, true),
            (Some((HOSTNAME_LABEL, "there")), None, false, false),
            (None, Some("here"), true, true),
            (None, Some("there"), true, false),
            (None, None, true, false),
        ] {
            let terms = affinity.map(|(key, value)| {
                let rule = json!({"key": key, "operator": "In", "values": [value]});
                json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [rule]}]}})
            });
            let volume: PersistentVolume = serde_json::from_value(json!({"spec": {"nodeAffinity": terms}})).unwrap();
            let claim = ClaimRecord { selected_node: selected_node.map(String::from), ..fixtures::claim(1, json!({})) };
            let cached = node.can_access(&volume.spec);
            let served = cached && node.serves(&claim, &VolumeRecord::from(volume, &Interner::default()));
            assert_eq!((cached, served), (is_cached, is_served), "{affinity:?} {selected_node:?}");
        }
    }
}
