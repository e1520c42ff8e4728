//! From a slim PV to k8s-openapi's, which is what the provisioner creates.

use k8s_openapi::{
    api::core::v1 as core,
    apimachinery::pkg::{api::resource, apis::meta::v1 as meta},
};
use serde::Serialize;

use super::{
    in_tree::CloudDisk,
    selector::SelectorTerm,
    volume::{ClaimRef, CsiSource, PersistentVolume, PersistentVolumeSpec},
};
use crate::cluster::non_empty;

impl From<PersistentVolume> for core::PersistentVolume {
    fn from(PersistentVolume { metadata, spec, status: _ }: PersistentVolume) -> Self {
        let metadata = meta::ObjectMeta {
            name: Some(metadata.name),
            labels: non_empty(metadata.labels),
            annotations: non_empty(metadata.annotations),
            finalizers: non_empty(metadata.finalizers),
            ..Default::default()
        };
        Self { metadata, spec: Some(spec.into()), status: None }
    }
}

impl From<PersistentVolumeSpec> for core::PersistentVolumeSpec {
    fn from(spec: PersistentVolumeSpec) -> Self {
        let terms = spec.affinity().iter().map(core::NodeSelectorTerm::from).collect();
        let required = non_empty(terms).map(|node_selector_terms| core::NodeSelector { node_selector_terms });
        Self {
            capacity: spec.capacity.storage.map(|size| [("storage".into(), resource::Quantity(size.0))].into()),
            access_modes: Some(spec.access_modes.iter().map(name_of).collect()),
            volume_mode: Some(name_of(spec.volume_mode)),
            mount_options: non_empty(spec.mount_options),
            claim_ref: spec.claim_ref.map(Into::into),
            persistent_volume_reclaim_policy: Some(name_of(spec.persistent_volume_reclaim_policy)),
            storage_class_name: non_empty(spec.storage_class_name),
            volume_attributes_class_name: spec.volume_attributes_class_name,
            node_affinity: required.map(|required| core::VolumeNodeAffinity { required: Some(required) }),
            csi: spec.csi.map(Into::into),
            aws_elastic_block_store: spec.aws_elastic_block_store.map(|disk| core::AWSElasticBlockStoreVolumeSource {
                volume_id: disk.volume_id,
                fs_type: non_empty(disk.fs_type),
                read_only: non_empty(disk.read_only),
                partition: non_empty(disk.partition),
            }),
            gce_persistent_disk: spec.gce_persistent_disk.map(|disk| core::GCEPersistentDiskVolumeSource {
                pd_name: disk.pd_name,
                fs_type: non_empty(disk.fs_type),
                read_only: non_empty(disk.read_only),
                partition: non_empty(disk.partition),
            }),
            cinder: spec.cinder.map(|disk| {
                let CloudDisk { volume_id, fs_type, read_only } = *disk;
                let (fs_type, read_only) = (non_empty(fs_type), non_empty(read_only));
                core::CinderPersistentVolumeSource { volume_id, fs_type, read_only, secret_ref: None }
            }),
            azure_disk: spec.azure_disk.map(|disk| core::AzureDiskVolumeSource {
                disk_name: disk.disk_name,
                disk_uri: disk.disk_uri,
                kind: disk.kind,
                caching_mode: disk.caching_mode,
                fs_type: disk.fs_type,
                read_only: Some(disk.read_only),
            }),
            azure_file: spec.azure_file.map(|share| core::AzureFilePersistentVolumeSource {
                share_name: share.share_name,
                secret_name: share.secret_name,
                secret_namespace: share.secret_namespace,
                read_only: non_empty(share.read_only),
            }),
            vsphere_volume: spec.vsphere_volume.map(|disk| core::VsphereVirtualDiskVolumeSource {
                volume_path: disk.volume_path,
                fs_type: non_empty(disk.fs_type),
                storage_policy_name: non_empty(disk.storage_policy_name),
                storage_policy_id: None,
            }),
            portworx_volume: spec.portworx_volume.map(|disk| core::PortworxVolumeSource {
                volume_id: disk.volume_id,
                fs_type: non_empty(disk.fs_type),
                read_only: non_empty(disk.read_only),
            }),
            ..Self::default()
        }
    }
}

impl From<ClaimRef> for core::ObjectReference {
    fn from(claim: ClaimRef) -> Self {
        Self {
            api_version: non_empty(claim.api_version),
            kind: non_empty(claim.kind),
            namespace: non_empty(claim.namespace),
            name: non_empty(claim.name),
            uid: non_empty(claim.uid),
            resource_version: non_empty(claim.resource_version),
            field_path: None,
        }
    }
}

impl From<CsiSource> for core::CSIPersistentVolumeSource {
    fn from(csi: CsiSource) -> Self {
        Self {
            driver: csi.driver,
            volume_handle: csi.volume_handle,
            read_only: non_empty(csi.read_only),
            fs_type: non_empty(csi.fs_type),
            volume_attributes: non_empty(csi.volume_attributes),
            controller_publish_secret_ref: csi.controller_publish_secret_ref.map(Into::into),
            controller_expand_secret_ref: csi.controller_expand_secret_ref.map(Into::into),
            node_stage_secret_ref: csi.node_stage_secret_ref.map(Into::into),
            node_publish_secret_ref: csi.node_publish_secret_ref.map(Into::into),
            node_expand_secret_ref: csi.node_expand_secret_ref.map(Into::into),
        }
    }
}

impl From<&SelectorTerm> for core::NodeSelectorTerm {
    fn from(term: &SelectorTerm) -> Self {
        let requirements = term.match_expressions.iter().map(|requirement| core::NodeSelectorRequirement {
            key: requirement.key.clone(),
            operator: name_of(requirement.operator),
            values: non_empty(requirement.values.clone()),
        });
        Self { match_expressions: non_empty(requirements.collect()), match_fields: None }
    }
}

/// k8s-openapi has strings where we have enums.
fn name_of(variant: impl Serialize) -> String {
    serde_json::json!(variant).as_str().unwrap_or_default().into()
}
