//! PersistentVolumes.

use k8s_openapi::api::core::v1 as core;
use serde::{Deserialize, Serialize};

use super::{
    access::{AccessMode, Usage, VolumeMode},
    enums::{Phase, ReclaimPolicy},
    in_tree::{AwsDisk, AzureDisk, AzureFile, CloudDisk, GceDisk, VsphereDisk},
    quantity::ResourceList,
    selector::{NodeAffinity, NodeSelector, SelectorTerm},
};
use crate::cluster::{Key, Kind, ObjectMeta, StringMap, secrets::SecretRef};

/// A PersistentVolume.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct PersistentVolume {
    pub metadata: ObjectMeta,
    pub spec: PersistentVolumeSpec,
    pub status: VolumeStatus,
}

crate::tags!(PersistentVolume { metadata: 1, spec: 2, status: 3 });

crate::object!(PersistentVolume, Kind::of::<core::PersistentVolume>(), Accept::Protobuf);

/// A PV's `status`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeStatus {
    pub phase: Phase,
    pub last_phase_transition_time: Option<jiff::Timestamp>,
}

crate::tags!(VolumeStatus { phase: 1, last_phase_transition_time: 4 });

/// A PV's `spec`. Of the in-tree sources it has only those that migrate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct PersistentVolumeSpec {
    pub capacity: ResourceList,
    pub access_modes: Vec<AccessMode>,
    pub volume_mode: VolumeMode,
    pub mount_options: Vec<String>,
    pub claim_ref: Option<ClaimRef>,
    pub persistent_volume_reclaim_policy: ReclaimPolicy,
    pub storage_class_name: String,
    pub volume_attributes_class_name: Option<String>,
    pub node_affinity: Option<NodeAffinity>,
    pub csi: Option<CsiSource>,
    pub aws_elastic_block_store: Option<Box<AwsDisk>>,
    pub gce_persistent_disk: Option<Box<GceDisk>>,
    pub cinder: Option<Box<CloudDisk>>,
    pub azure_disk: Option<Box<AzureDisk>>,
    pub azure_file: Option<Box<AzureFile>>,
    pub vsphere_volume: Option<Box<VsphereDisk>>,
    pub portworx_volume: Option<Box<CloudDisk>>,
}

crate::tags!(
    PersistentVolumeSpec {
        capacity: 1,
        access_modes: 3,
        claim_ref: 4,
        persistent_volume_reclaim_policy: 5,
        storage_class_name: 6,
        mount_options: 7,
        volume_mode: 8,
        node_affinity: 9,
        volume_attributes_class_name: 10,
    },
    inlined(2) {
        gce_persistent_disk: 1,
        aws_elastic_block_store: 2,
        cinder: 8,
        azure_file: 13,
        vsphere_volume: 14,
        azure_disk: 16,
        portworx_volume: 18,
        csi: 22,
    }
);

impl PersistentVolumeSpec {
    /// How the PV says that its volume is to be used.
    pub fn usage(&self) -> Usage {
        Usage {
            access_modes: self.access_modes.clone(),
            volume_mode: self.volume_mode,
            fs_type: self.csi.as_ref().map(|csi| csi.fs_type.clone()).unwrap_or_default(),
            mount_options: self.mount_options.clone(),
        }
    }

    /// Whether the PV has a CSI source that names `driver`.
    pub fn is_served_by(&self, driver: &str) -> bool {
        self.csi.as_ref().is_some_and(|csi| csi.driver == driver)
    }

    /// The required node selector terms, of which one must match.
    pub fn affinity(&self) -> &[SelectorTerm] {
        self.node_affinity.as_ref().map_or(&[], |affinity| &affinity.required.node_selector_terms)
    }

    /// Whether the node affinity allows a node with these labels. A PV without one allows every node.
    pub fn is_accessible_from(&self, labels: &StringMap) -> bool {
        let matches = |term: &SelectorTerm| {
            !term.match_expressions.is_empty() && term.match_expressions.iter().all(|rule| rule.matches(labels))
        };
        self.affinity().is_empty() || self.affinity().iter().any(matches)
    }

    /// Replaces the required terms. No terms means no node affinity.
    pub fn set_affinity(&mut self, terms: Vec<SelectorTerm>) {
        let required = NodeSelector { node_selector_terms: terms };
        self.node_affinity = (!required.node_selector_terms.is_empty()).then_some(NodeAffinity { required });
    }
}

/// The claim that a PV is bound to. The provisioner's journal stores this as JSON.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct ClaimRef {
    pub api_version: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub uid: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub resource_version: String,
}

crate::tags!(ClaimRef { kind: 1, namespace: 2, name: 3, uid: 4, api_version: 5, resource_version: 6 });

impl ClaimRef {
    /// The claim's key in a store.
    pub fn key(&self) -> Key {
        Key::new(&self.namespace, &self.name)
    }
}

/// A PV's `spec.csi`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
#[expect(missing_docs, reason = "the fields are those of the Kubernetes API")]
pub struct CsiSource {
    pub driver: String,
    pub volume_handle: String,
    pub read_only: bool,
    pub fs_type: String,
    pub volume_attributes: StringMap,
    pub controller_publish_secret_ref: Option<SecretRef>,
    pub controller_expand_secret_ref: Option<SecretRef>,
    pub node_stage_secret_ref: Option<SecretRef>,
    pub node_publish_secret_ref: Option<SecretRef>,
    pub node_expand_secret_ref: Option<SecretRef>,
}

crate::tags!(CsiSource {
    driver: 1,
    volume_handle: 2,
    read_only: 3,
    fs_type: 4,
    volume_attributes: 5,
    controller_publish_secret_ref: 6,
    node_stage_secret_ref: 7,
    node_publish_secret_ref: 8,
    controller_expand_secret_ref: 9,
    node_expand_secret_ref: 10
});

impl From<CsiSource> for CloudDisk {
    fn from(csi: CsiSource) -> Self {
        Self { volume_id: csi.volume_handle, fs_type: csi.fs_type, read_only: csi.read_only }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_may_access_a_volume_if_it_meets_every_requirement_of_one_term() {
        let labels = [("zone".into(), "a".into()), ("rack".into(), "5".into())].into();
        let rule = |key, operator, value| json!({"key": key, "operator": operator, "values": [value]});
        for (terms, expected) in [
            (vec![], true),
            (vec![vec![]], false),
            (vec![vec![rule("zone", "In", "a")]], true),
            (vec![vec![rule("row", "In", "a")], vec![rule("zone", "DoesNotExist", "")]], false),
            (vec![vec![rule("zone", "In", "a"), rule("rack", "In", "6")]], false),
            (vec![vec![rule("zone", "In", "b")], vec![rule("rack", "In", "5")]], true),
            (vec![vec![rule("zone", "NotIn", "a")]], false),
            (vec![vec![rule("row", "NotIn", "a"), rule("row", "DoesNotExist", ""), rule("zone", "Exists", "")]], true),
            (vec![vec![rule("rack", "Gt", "4"), rule("rack", "Lt", "10")]], true),
            (
                vec![vec![rule("rack", "Gt", "5")], vec![rule("zone", "Lt", "5")], vec![rule("zone", "Newer", "a")]],
                false,
            ),
        ] {
            let terms: Vec<_> = terms.into_iter().map(|rules| json!({"matchExpressions": rules})).collect();
            let spec = json!({"nodeAffinity": {"required": {"nodeSelectorTerms": terms}}});
            let spec: PersistentVolumeSpec = serde_json::from_value(spec).unwrap();
            assert_eq!(spec.is_accessible_from(&labels), expected, "{terms:?}");
        }
    }
}
