//! Checks each slim type's tags: what k8s-pb encodes must decode to the same record as the object's JSON.

use std::{collections::BTreeMap, fmt::Debug};

use k8s_pb::{
    api::{coordination::v1 as coordination, core::v1 as core, storage::v1 as storage},
    apimachinery::pkg::{api::resource, apis::meta::v1 as meta},
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::json::{list, map, some, volume_spec};
use crate::{
    cluster::{Lease, protobuf::Decode},
    storage::*,
    testing::from_protobuf,
};

const FIRST: &str = "1970-01-01T00:00:01Z";
const SECOND: &str = "1970-01-01T00:00:02Z";

#[track_caller]
fn assert_same<T: Decode + DeserializeOwned + Debug + PartialEq>(message: &impl prost::Message, json: Value) {
    assert_eq!(from_protobuf::<T>(message), serde_json::from_value(json).unwrap());
}

#[expect(clippy::unnecessary_wraps, reason = "it fills optional fields")]
fn at(seconds: i64) -> Option<meta::Time> {
    Some(meta::Time { seconds: Some(seconds), nanos: Some(0) })
}

#[expect(clippy::unnecessary_wraps, reason = "it fills optional fields")]
fn named() -> Option<meta::ObjectMeta> {
    Some(meta::ObjectMeta { name: some("name"), ..Default::default() })
}

/// Other resources come before and after the storage.
fn size(size: &str) -> BTreeMap<String, resource::Quantity> {
    let entry = |(name, size): (&str, _)| (name.into(), resource::Quantity { string: some(size) });
    [("iops", "9"), ("storage", size), ("throughput", "9")].map(entry).into()
}

fn full_volume_spec() -> core::PersistentVolumeSpec {
    let secret = |name| Some(core::SecretReference { name: some(name), namespace: some("secrets") });
    let zone = core::NodeSelectorRequirement { key: some("zone"), operator: some("NotIn"), values: list("a") };
    let term = core::NodeSelectorTerm { match_expressions: vec![zone.clone()], match_fields: vec![zone] };
    let (fs_type, read_only) = (|| some("xfs"), Some(true));
    let source = core::PersistentVolumeSource {
        csi: Some(core::CSIPersistentVolumeSource {
            driver: some("driver"),
            volume_handle: some("handle"),
            read_only,
            fs_type: fs_type(),
            volume_attributes: map("attribute"),
            controller_publish_secret_ref: secret("publish"),
            controller_expand_secret_ref: secret("expand"),
            node_stage_secret_ref: secret("node-stage"),
            node_publish_secret_ref: secret("node-publish"),
            node_expand_secret_ref: secret("node-expand"),
        }),
        aws_elastic_block_store: Some(core::AwsElasticBlockStoreVolumeSource {
            volume_id: some("aws"),
            fs_type: fs_type(),
            read_only,
            partition: Some(1),
        }),
        gce_persistent_disk: Some(core::GcePersistentDiskVolumeSource {
            pd_name: some("gce"),
            fs_type: fs_type(),
            read_only,
            partition: Some(2),
        }),
        cinder: Some(core::CinderPersistentVolumeSource {
            volume_id: some("cinder"),
            fs_type: fs_type(),
            read_only,
            secret_ref: secret("cinder"),
        }),
        azure_disk: Some(core::AzureDiskVolumeSource {
            disk_name: some("disk"),
            disk_uri: some("uri"),
            kind: some("Managed"),
            caching_mode: some("None"),
            fs_type: fs_type(),
            read_only,
        }),
        azure_file: Some(core::AzureFilePersistentVolumeSource {
            share_name: some("share"),
            secret_name: some("account"),
            secret_namespace: some("secrets"),
            read_only,
        }),
        vsphere_volume: Some(core::VsphereVirtualDiskVolumeSource {
            volume_path: some("path"),
            fs_type: fs_type(),
            storage_policy_name: some("policy"),
            storage_policy_id: some("id"),
        }),
        portworx_volume: Some(core::PortworxVolumeSource {
            volume_id: some("portworx"),
            fs_type: fs_type(),
            read_only,
        }),
        nfs: Some(core::NfsVolumeSource::default()),
        ..Default::default()
    };
    core::PersistentVolumeSpec {
        capacity: size("1Gi"),
        persistent_volume_source: Some(source),
        access_modes: ["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"].map(list).concat(),
        volume_mode: some("Block"),
        mount_options: list("noatime"),
        claim_ref: Some(core::ObjectReference {
            api_version: some("v1"),
            kind: some("PersistentVolumeClaim"),
            namespace: some("ns"),
            name: some("claim"),
            uid: some("uid"),
            resource_version: some("7"),
            field_path: some("path"),
        }),
        persistent_volume_reclaim_policy: some("Delete"),
        storage_class_name: some("class"),
        volume_attributes_class_name: some("gold"),
        node_affinity: Some(core::VolumeNodeAffinity {
            required: Some(core::NodeSelector { node_selector_terms: vec![term] }),
        }),
    }
}

#[test]
fn a_node_and_its_metadata() {
    let owner = meta::OwnerReference {
        api_version: some("v1"),
        kind: some("Kind"),
        name: some("owner"),
        uid: some("its-uid"),
        controller: Some(true),
        block_owner_deletion: Some(false),
    };
    let metadata = Some(meta::ObjectMeta {
        name: some("name"),
        generate_name: some("prefix"),
        namespace: some("ns"),
        uid: some("uid"),
        resource_version: some("7"),
        generation: Some(3),
        creation_timestamp: at(1),
        deletion_timestamp: at(2),
        finalizers: list("finalizer"),
        labels: map("label"),
        annotations: map("annotation"),
        owner_references: vec![owner],
        managed_fields: vec![meta::ManagedFieldsEntry::default()],
        ..Default::default()
    });
    let owner = json!({
        "apiVersion": "v1", "kind": "Kind", "name": "owner", "uid": "its-uid", "controller": true, "blockOwnerDeletion": false,
    });
    let json = json!({
        "name": "name", "namespace": "ns", "uid": "uid", "resourceVersion": "7",
        "creationTimestamp": FIRST, "deletionTimestamp": SECOND, "finalizers": ["finalizer"],
        "labels": map("label"), "annotations": map("annotation"), "ownerReferences": [owner],
    });
    assert_same::<Node>(&core::Node { metadata, ..Default::default() }, json!({"metadata": json}));
}

#[test]
fn a_pv_with_every_source() {
    let status = Some(core::PersistentVolumeStatus {
        phase: some("Released"),
        message: some("message"),
        reason: some("reason"),
        last_phase_transition_time: at(1),
    });
    let PersistentVolume { metadata, spec, status } =
        from_protobuf(&core::PersistentVolume { metadata: named(), spec: Some(full_volume_spec()), status });
    assert_eq!((&*metadata.name, spec), ("name", volume_spec()));
    assert_eq!(status, serde_json::from_value(json!({"phase": "Released", "lastPhaseTransitionTime": FIRST})).unwrap());
}

#[test]
fn a_partition_is_not_taken_for_read_only() {
    let aws =
        core::AwsElasticBlockStoreVolumeSource { partition: Some(3), read_only: Some(false), ..Default::default() };
    assert_same::<AwsDisk>(&aws, json!({"partition": 3}));
    let gce = core::GcePersistentDiskVolumeSource { partition: Some(0), read_only: Some(true), ..Default::default() };
    assert_same::<GceDisk>(&gce, json!({"readOnly": true}));
}

#[test]
fn a_claim() {
    let requirement = meta::LabelSelectorRequirement { key: some("tier"), operator: some("In"), values: list("a") };
    let spec = Some(core::PersistentVolumeClaimSpec {
        access_modes: list("ReadOnlyMany"),
        volume_mode: some("Block"),
        resources: Some(core::VolumeResourceRequirements { requests: size("3Gi"), limits: size("4Gi") }),
        volume_name: some("pv"),
        storage_class_name: some("class"),
        volume_attributes_class_name: some("gold"),
        data_source: Some(core::TypedLocalObjectReference {
            api_group: some("g"),
            kind: some("K"),
            name: some("near"),
        }),
        data_source_ref: Some(core::TypedObjectReference {
            api_group: some("g"),
            kind: some("K"),
            name: some("far"),
            namespace: some("ns"),
        }),
        selector: Some(meta::LabelSelector { match_labels: map("label"), match_expressions: vec![requirement] }),
    });
    let condition = core::PersistentVolumeClaimCondition {
        r#type: some("Resizing"),
        status: some("True"),
        reason: some("reason"),
        message: some("message"),
        last_probe_time: at(1),
        last_transition_time: at(2),
    };
    let modifying =
        core::ModifyVolumeStatus { status: some("InProgress"), target_volume_attributes_class_name: some("gold") };
    let status = Some(core::PersistentVolumeClaimStatus {
        phase: some("Bound"),
        access_modes: list("ReadWriteOnce"),
        capacity: size("1Gi"),
        allocated_resources: size("2Gi"),
        allocated_resource_statuses: map("storage"),
        conditions: vec![condition],
        current_volume_attributes_class_name: some("silver"),
        modify_volume_status: Some(modifying),
    });
    let json = json!({
        "metadata": {"name": "name"},
        "spec": {
            "accessModes": ["ReadOnlyMany"], "volumeMode": "Block", "resources": {"requests": {"storage": "3Gi"}},
            "volumeName": "pv", "storageClassName": "class", "volumeAttributesClassName": "gold",
            "dataSource": {"apiGroup": "g", "kind": "K", "name": "near"},
            "dataSourceRef": {"apiGroup": "g", "kind": "K", "name": "far", "namespace": "ns"},
            "selector": {"matchLabels": map("label"), "matchExpressions": [{"key": "tier", "operator": "In", "values": ["a"]}]},
        },
        "status": {
            "phase": "Bound", "capacity": {"storage": "1Gi"}, "allocatedResources": {"storage": "2Gi"},
            "allocatedResourceStatuses": map("storage"), "currentVolumeAttributesClassName": "silver",
            "modifyVolumeStatus": {"status": "InProgress", "targetVolumeAttributesClassName": "gold"},
            "conditions": [{
                "type": "Resizing", "status": "True", "reason": "reason", "message": "message",
                "lastProbeTime": FIRST, "lastTransitionTime": SECOND,
            }],
        },
    });
    assert_same::<PersistentVolumeClaim>(&core::PersistentVolumeClaim { metadata: named(), spec, status }, json);
}

#[test]
fn what_go_writes_for_an_unset_field_reads_as_unset_and_an_empty_pointer_does_not() {
    let unset = || Some(meta::Time::default());
    let condition = core::PersistentVolumeClaimCondition {
        r#type: some("Resizing"),
        status: some("True"),
        reason: some(""),
        message: some(""),
        last_probe_time: unset(),
        last_transition_time: unset(),
    };
    let modifying = core::ModifyVolumeStatus { status: some("Pending"), target_volume_attributes_class_name: some("") };
    let claim = core::PersistentVolumeClaim {
        metadata: Some(meta::ObjectMeta { namespace: some(""), creation_timestamp: unset(), ..Default::default() }),
        spec: Some(core::PersistentVolumeClaimSpec {
            volume_name: some(""),
            storage_class_name: some(""),
            selector: Some(meta::LabelSelector::default()),
            ..Default::default()
        }),
        status: Some(core::PersistentVolumeClaimStatus {
            phase: some(""),
            conditions: vec![condition],
            modify_volume_status: Some(modifying),
            ..Default::default()
        }),
    };
    let status =
        json!({"conditions": [{"type": "Resizing", "status": "True"}], "modifyVolumeStatus": {"status": "Pending"}});
    assert_same::<PersistentVolumeClaim>(
        &claim,
        json!({"spec": {"storageClassName": "", "selector": {}}, "status": status}),
    );

    // An inline volume has no reclaim policy, which Go writes as an empty string.
    let spec = core::PersistentVolumeSpec { persistent_volume_reclaim_policy: some(""), ..Default::default() };
    assert_same::<PersistentVolumeSpec>(&spec, json!({}));
}

#[test]
fn a_storage_class() {
    let zone = core::TopologySelectorLabelRequirement { key: some("zone"), values: list("a") };
    let class = storage::StorageClass {
        metadata: named(),
        provisioner: some("driver"),
        parameters: map("parameter"),
        reclaim_policy: some("Delete"),
        volume_binding_mode: some("WaitForFirstConsumer"),
        mount_options: list("noatime"),
        allowed_topologies: vec![core::TopologySelectorTerm { match_label_expressions: vec![zone] }],
        allow_volume_expansion: Some(true),
    };
    let json = json!({
        "metadata": {"name": "name"}, "provisioner": "driver", "parameters": map("parameter"), "reclaimPolicy": "Delete",
        "volumeBindingMode": "WaitForFirstConsumer", "mountOptions": ["noatime"],
        "allowedTopologies": [{"matchLabelExpressions": [{"key": "zone", "values": ["a"]}]}],
    });
    assert_same::<StorageClass>(&class, json);
}

#[test]
fn a_volume_attributes_class_of_either_version() {
    let json = json!({"metadata": {"name": "name"}, "driverName": "driver", "parameters": map("parameter")});
    let (metadata, driver_name, parameters) = (named(), some("driver"), map("parameter"));
    let class = storage::VolumeAttributesClass { metadata, driver_name, parameters };
    assert_same::<VolumeAttributesClass>(&class, json.clone());
    let storage::VolumeAttributesClass { metadata, driver_name, parameters } = class;
    let beta = k8s_pb::api::storage::v1beta1::VolumeAttributesClass { metadata, driver_name, parameters };
    assert_same::<VolumeAttributesClass>(&beta, json);
}

#[test]
fn a_csi_node() {
    let driver = storage::CSINodeDriver {
        name: some("driver"),
        node_id: some("id"),
        topology_keys: list("zone"),
        allocatable: Some(storage::VolumeNodeResources { count: Some(9) }),
    };
    let node = storage::CSINode { metadata: named(), spec: Some(storage::CSINodeSpec { drivers: vec![driver] }) };
    let driver = json!({"name": "driver", "nodeID": "id", "topologyKeys": ["zone"]});
    assert_same::<CsiNode>(&node, json!({"metadata": {"name": "name"}, "spec": {"drivers": [driver]}}));
}

#[test]
fn a_volume_attachment() {
    let source = Some(storage::VolumeAttachmentSource {
        persistent_volume_name: some("pv"),
        inline_volume_spec: Some(full_volume_spec()),
    });
    let mut attachment: VolumeAttachment = from_protobuf(&storage::VolumeAttachment {
        metadata: named(),
        spec: Some(storage::VolumeAttachmentSpec { attacher: some("driver"), node_name: some("node"), source }),
        status: Some(storage::VolumeAttachmentStatus {
            attached: Some(true),
            attachment_metadata: map("device"),
            attach_error: Some(storage::VolumeError::default()),
            detach_error: None,
        }),
    });
    assert_eq!(attachment.spec.source.inline_volume_spec.take(), Some(volume_spec().into()));
    let json = json!({
        "metadata": {"name": "name"},
        "spec": {"attacher": "driver", "nodeName": "node", "source": {"persistentVolumeName": "pv"}},
        "status": {"attached": true, "attachmentMetadata": map("device")},
    });
    assert_eq!(attachment, serde_json::from_value(json).unwrap());
}

#[test]
fn a_lease() {
    let micro = |seconds| Some(meta::MicroTime { seconds: Some(seconds), nanos: Some(1000) });
    let spec = Some(coordination::LeaseSpec {
        holder_identity: some("holder"),
        lease_duration_seconds: Some(15),
        acquire_time: micro(1),
        renew_time: micro(2),
        lease_transitions: Some(3),
        strategy: some("strategy"),
        preferred_holder: some("next"),
    });
    let Lease { metadata, spec } = from_protobuf(&coordination::Lease { metadata: named(), spec });
    let json = json!({
        "holderIdentity": "holder", "leaseDurationSeconds": 15, "leaseTransitions": 3, "strategy": "strategy",
        "acquireTime": "1970-01-01T00:00:01.000001Z", "renewTime": "1970-01-01T00:00:02.000001Z", "preferredHolder": "next",
    });
    assert_eq!((&*metadata.name, spec), ("name", serde_json::from_value(json).unwrap()));
}
