//! Checks each slim type against k8s-openapi's.
//!
//! A slim field has a default, so a wrong name would silently read as empty. Here the full object is a struct literal,
//! whose names the compiler checks. The slim one is taken apart and compared without `..`, so no field can be left
//! out, and no expected value is a default.

use jiff::Timestamp;
use k8s_openapi::{
    Resource,
    api::{
        coordination::v1 as coordination,
        core::v1 as core,
        storage::{v1 as storage, v1beta1},
    },
    apimachinery::pkg::{api::resource, apis::meta::v1 as meta},
};
use serde::Serialize;
use serde_json::json;

use crate::cluster::{Lease, Object, ObjectMeta, ResourceVersion, StringMap, secrets::SecretRef};
use crate::storage::{
    claim::Resources,
    node::{AttachmentSource, AttachmentSpec, AttachmentStatus, CsiNodeSpec},
    selector::NodeSelector,
    volume::VolumeStatus,
    *,
};

fn slim<O: Object, K: Resource + Serialize>(full: &K) -> O {
    assert_eq!((O::KIND.name, O::KIND.plural, O::KIND.group()), (K::KIND, K::URL_PATH_SEGMENT, K::GROUP));
    serde_json::from_value(json!(full)).unwrap()
}

#[expect(clippy::unnecessary_wraps, reason = "it fills optional fields")]
pub fn some(text: &str) -> Option<String> {
    Some(text.into())
}

pub fn list(text: &str) -> Vec<String> {
    vec![text.into()]
}

pub fn map(key: &str) -> StringMap {
    [(key.into(), "value".into())].into()
}

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn named() -> meta::ObjectMeta {
    meta::ObjectMeta { name: some("name"), ..Default::default() }
}

fn full_size(size: &str) -> std::collections::BTreeMap<String, resource::Quantity> {
    [("storage".into(), resource::Quantity(size.into()))].into()
}

fn size(size: &str) -> ResourceList {
    ResourceList { storage: Some(Quantity(size.into())) }
}

/// Every field that the slim type has, and no other.
fn full_volume_spec() -> core::PersistentVolumeSpec {
    let secret = |name| Some(core::SecretReference { name: some(name), namespace: some("secrets") });
    let zone = core::NodeSelectorRequirement { key: "zone".into(), operator: "NotIn".into(), values: Some(list("a")) };
    let node_selector_terms = vec![core::NodeSelectorTerm { match_expressions: Some(vec![zone]), match_fields: None }];
    let (fs_type, read_only) = (|| some("xfs"), Some(true));
    core::PersistentVolumeSpec {
        capacity: Some(full_size("1Gi")),
        access_modes: Some(["ReadWriteOnce", "ReadOnlyMany", "ReadWriteMany", "ReadWriteOncePod"].map(list).concat()),
        volume_mode: some("Block"),
        mount_options: Some(list("noatime")),
        claim_ref: Some(core::ObjectReference {
            api_version: some("v1"),
            kind: some("PersistentVolumeClaim"),
            namespace: some("ns"),
            name: some("claim"),
            uid: some("uid"),
            resource_version: some("7"),
            field_path: None,
        }),
        persistent_volume_reclaim_policy: some("Delete"),
        storage_class_name: some("class"),
        volume_attributes_class_name: some("gold"),
        node_affinity: Some(core::VolumeNodeAffinity { required: Some(core::NodeSelector { node_selector_terms }) }),
        csi: Some(core::CSIPersistentVolumeSource {
            driver: "driver".into(),
            volume_handle: "handle".into(),
            read_only,
            fs_type: fs_type(),
            volume_attributes: Some(map("attribute")),
            controller_publish_secret_ref: secret("publish"),
            controller_expand_secret_ref: secret("expand"),
            node_stage_secret_ref: secret("node-stage"),
            node_publish_secret_ref: secret("node-publish"),
            node_expand_secret_ref: secret("node-expand"),
        }),
        aws_elastic_block_store: Some(core::AWSElasticBlockStoreVolumeSource {
            volume_id: "aws".into(),
            fs_type: fs_type(),
            read_only,
            partition: Some(1),
        }),
        gce_persistent_disk: Some(core::GCEPersistentDiskVolumeSource {
            pd_name: "gce".into(),
            fs_type: fs_type(),
            read_only,
            partition: Some(2),
        }),
        cinder: Some(core::CinderPersistentVolumeSource {
            volume_id: "cinder".into(),
            fs_type: fs_type(),
            read_only,
            secret_ref: None,
        }),
        azure_disk: Some(core::AzureDiskVolumeSource {
            disk_name: "disk".into(),
            disk_uri: "uri".into(),
            kind: some("Managed"),
            caching_mode: some("None"),
            fs_type: fs_type(),
            read_only,
        }),
        azure_file: Some(core::AzureFilePersistentVolumeSource {
            share_name: "share".into(),
            secret_name: "account".into(),
            secret_namespace: some("secrets"),
            read_only,
        }),
        vsphere_volume: Some(core::VsphereVirtualDiskVolumeSource {
            volume_path: "path".into(),
            fs_type: fs_type(),
            storage_policy_name: some("policy"),
            storage_policy_id: None,
        }),
        portworx_volume: Some(core::PortworxVolumeSource {
            volume_id: "portworx".into(),
            fs_type: fs_type(),
            read_only,
        }),
        ..Default::default()
    }
}

pub fn volume_spec() -> PersistentVolumeSpec {
    use AccessMode::{ReadOnlyMany, ReadWriteMany, ReadWriteOnce, ReadWriteOncePod};
    let secret = |name: &str| Some(SecretRef { name: name.into(), namespace: "secrets".into() });
    let zone = Requirement { key: "zone".into(), operator: Operator::NotIn, values: list("a") };
    let node_selector_terms = vec![SelectorTerm { match_expressions: vec![zone] }];
    let (fs_type, read_only) = (|| "xfs".to_owned(), true);
    let disk = |id: &str| CloudDisk { volume_id: id.into(), fs_type: fs_type(), read_only };
    PersistentVolumeSpec {
        capacity: size("1Gi"),
        access_modes: vec![ReadWriteOnce, ReadOnlyMany, ReadWriteMany, ReadWriteOncePod],
        volume_mode: VolumeMode::Block,
        mount_options: list("noatime"),
        claim_ref: Some(ClaimRef {
            api_version: "v1".into(),
            kind: "PersistentVolumeClaim".into(),
            namespace: "ns".into(),
            name: "claim".into(),
            uid: "uid".into(),
            resource_version: "7".into(),
        }),
        persistent_volume_reclaim_policy: ReclaimPolicy::Delete,
        storage_class_name: "class".into(),
        volume_attributes_class_name: some("gold"),
        node_affinity: Some(NodeAffinity { required: NodeSelector { node_selector_terms } }),
        csi: Some(CsiSource {
            driver: "driver".into(),
            volume_handle: "handle".into(),
            read_only,
            fs_type: fs_type(),
            volume_attributes: map("attribute"),
            controller_publish_secret_ref: secret("publish"),
            controller_expand_secret_ref: secret("expand"),
            node_stage_secret_ref: secret("node-stage"),
            node_publish_secret_ref: secret("node-publish"),
            node_expand_secret_ref: secret("node-expand"),
        }),
        aws_elastic_block_store: Some(
            AwsDisk { volume_id: "aws".into(), fs_type: fs_type(), read_only, partition: 1 }.into(),
        ),
        gce_persistent_disk: Some(
            GceDisk { pd_name: "gce".into(), fs_type: fs_type(), read_only, partition: 2 }.into(),
        ),
        cinder: Some(disk("cinder").into()),
        azure_disk: Some(Box::new(AzureDisk {
            disk_name: "disk".into(),
            disk_uri: "uri".into(),
            kind: some("Managed"),
            caching_mode: some("None"),
            fs_type: Some(fs_type()),
            read_only,
        })),
        azure_file: Some(Box::new(AzureFile {
            share_name: "share".into(),
            secret_name: "account".into(),
            secret_namespace: some("secrets"),
            read_only,
        })),
        vsphere_volume: Some(Box::new(VsphereDisk {
            volume_path: "path".into(),
            fs_type: fs_type(),
            storage_policy_name: "policy".into(),
        })),
        portworx_volume: Some(disk("portworx").into()),
    }
}

#[test]
fn a_node_and_its_metadata_match_the_full_type() {
    let owner = meta::OwnerReference { name: "owner".into(), ..Default::default() };
    let metadata = meta::ObjectMeta {
        name: some("name"),
        namespace: some("ns"),
        uid: some("uid"),
        resource_version: some("7"),
        creation_timestamp: Some(meta::Time(at(1))),
        deletion_timestamp: Some(meta::Time(at(2))),
        finalizers: Some(list("finalizer")),
        labels: Some(map("label")),
        annotations: Some(map("annotation")),
        owner_references: Some(vec![owner.clone()]),
        ..Default::default()
    };
    let Node { metadata } = slim(&core::Node { metadata, ..Default::default() });
    let expected = ObjectMeta {
        name: "name".into(),
        namespace: "ns".into(),
        uid: "uid".into(),
        resource_version: ResourceVersion(7),
        creation_timestamp: Some(at(1)),
        deletion_timestamp: Some(at(2)),
        finalizers: list("finalizer"),
        labels: map("label"),
        annotations: map("annotation"),
        owner_references: vec![owner],
    };
    assert_eq!(metadata, expected);
}

#[test]
fn a_pv_with_every_source_matches_the_full_type() {
    let status = Some(core::PersistentVolumeStatus {
        phase: some("Released"),
        last_phase_transition_time: Some(meta::Time(at(1))),
        ..Default::default()
    });
    let PersistentVolume { metadata, spec, status } =
        slim(&core::PersistentVolume { metadata: named(), spec: Some(full_volume_spec()), status });
    assert_eq!((&*metadata.name, spec), ("name", volume_spec()));
    assert_eq!(status, VolumeStatus { phase: Phase::Released, last_phase_transition_time: Some(at(1)) });
}

#[test]
fn a_pv_is_created_with_every_field_that_was_read() {
    let (labels, annotations, finalizers) = (Some(map("label")), Some(map("annotation")), Some(list("finalizer")));
    let metadata = meta::ObjectMeta { labels, annotations, finalizers, ..named() };
    let full = core::PersistentVolume { metadata, spec: Some(full_volume_spec()), status: None };
    assert_eq!(core::PersistentVolume::from(slim::<PersistentVolume, _>(&full)), full);
}

#[test]
fn a_pv_is_created_without_its_empty_fields() {
    let spec = PersistentVolumeSpec { csi: Some(CsiSource::default()), ..Default::default() };
    let expected = json!({
        "accessModes": [],
        "csi": {"driver": "", "volumeHandle": ""},
        "persistentVolumeReclaimPolicy": "Retain",
        "volumeMode": "Filesystem",
    });
    assert_eq!(json!(core::PersistentVolumeSpec::from(spec)), expected);
}

#[test]
fn a_claims_spec_matches_the_full_type() {
    let tier = meta::LabelSelectorRequirement { key: "tier".into(), operator: "In".into(), values: Some(list("a")) };
    let spec = Some(core::PersistentVolumeClaimSpec {
        access_modes: Some(list("ReadOnlyMany")),
        volume_mode: some("Block"),
        resources: Some(core::VolumeResourceRequirements { requests: Some(full_size("1Gi")), limits: None }),
        volume_name: some("pv"),
        storage_class_name: some("class"),
        volume_attributes_class_name: some("gold"),
        data_source: Some(core::TypedLocalObjectReference {
            api_group: some("group"),
            kind: "Kind".into(),
            name: "near".into(),
        }),
        data_source_ref: Some(core::TypedObjectReference {
            api_group: some("group"),
            kind: "Kind".into(),
            name: "far".into(),
            namespace: some("ns"),
        }),
        selector: Some(meta::LabelSelector { match_labels: Some(map("label")), match_expressions: Some(vec![tier]) }),
    });
    let PersistentVolumeClaim { metadata, spec, status: _ } =
        slim(&core::PersistentVolumeClaim { metadata: named(), spec, status: None });
    let source = |name: &str, namespace| {
        Some(DataSource { api_group: some("group"), kind: "Kind".into(), name: name.into(), namespace })
    };
    let expected = PersistentVolumeClaimSpec {
        access_modes: vec![AccessMode::ReadOnlyMany],
        volume_mode: VolumeMode::Block,
        resources: Resources { requests: size("1Gi") },
        volume_name: "pv".into(),
        storage_class_name: some("class"),
        volume_attributes_class_name: some("gold"),
        data_source: source("near", None),
        data_source_ref: source("far", some("ns")),
        selector: Some(LabelSelector {
            match_labels: map("label"),
            match_expressions: vec![Requirement::one_of("tier", list("a"))],
        }),
    };
    assert_eq!((&*metadata.name, spec), ("name", expected));
}

#[test]
fn a_claims_status_matches_the_full_type() {
    let condition = core::PersistentVolumeClaimCondition {
        type_: "Resizing".into(),
        status: "True".into(),
        reason: some("reason"),
        message: some("message"),
        last_probe_time: Some(meta::Time(at(1))),
        last_transition_time: Some(meta::Time(at(2))),
    };
    let modifying =
        core::ModifyVolumeStatus { status: "InProgress".into(), target_volume_attributes_class_name: some("gold") };
    let status = Some(core::PersistentVolumeClaimStatus {
        phase: some("Bound"),
        capacity: Some(full_size("1Gi")),
        allocated_resources: Some(full_size("2Gi")),
        allocated_resource_statuses: Some(map("storage")),
        conditions: Some(vec![condition.clone()]),
        current_volume_attributes_class_name: some("silver"),
        modify_volume_status: Some(modifying.clone()),
        access_modes: None,
    });
    let claim: PersistentVolumeClaim = slim(&core::PersistentVolumeClaim { status, ..Default::default() });
    let PersistentVolumeClaimStatus {
        phase,
        capacity,
        allocated_resources,
        allocated_resource_statuses,
        conditions,
        current_volume_attributes_class_name,
        modify_volume_status,
    } = claim.status;
    assert_eq!((phase, capacity, allocated_resources), (Phase::Bound, size("1Gi"), size("2Gi")));
    assert_eq!((allocated_resource_statuses, current_volume_attributes_class_name), (map("storage"), some("silver")));
    // The resizer writes these two back, so they must lose nothing.
    assert_eq!((json!(conditions), json!(modify_volume_status)), (json!([condition]), json!(modifying)));
}

#[test]
fn a_storage_class_matches_the_full_type() {
    let zone = core::TopologySelectorLabelRequirement { key: "zone".into(), values: list("a") };
    let StorageClass {
        metadata,
        provisioner,
        parameters,
        reclaim_policy,
        volume_binding_mode,
        mount_options,
        allowed_topologies,
    } = slim(&storage::StorageClass {
        metadata: named(),
        provisioner: "driver".into(),
        parameters: Some(map("parameter")),
        reclaim_policy: some("Delete"),
        volume_binding_mode: some("WaitForFirstConsumer"),
        mount_options: Some(list("noatime")),
        allowed_topologies: Some(vec![core::TopologySelectorTerm { match_label_expressions: Some(vec![zone]) }]),
        allow_volume_expansion: None,
    });
    assert_eq!((&*metadata.name, &*provisioner), ("name", "driver"));
    assert_eq!((parameters, mount_options), (map("parameter"), list("noatime")));
    assert_eq!((reclaim_policy, volume_binding_mode), (ReclaimPolicy::Delete, BindingMode::WaitForFirstConsumer));
    let match_label_expressions = vec![TopologyLabel { key: "zone".into(), values: list("a") }];
    assert_eq!(allowed_topologies, [TopologyTerm { match_label_expressions }]);
}

#[test]
fn a_volume_attributes_class_matches_the_full_type() {
    let VolumeAttributesClass { metadata, driver_name, parameters } = slim(&v1beta1::VolumeAttributesClass {
        metadata: named(),
        driver_name: "driver".into(),
        parameters: Some(map("parameter")),
    });
    assert_eq!((&*metadata.name, &*driver_name, parameters), ("name", "driver", map("parameter")));
}

#[test]
fn a_csi_node_matches_the_full_type() {
    let driver = storage::CSINodeDriver {
        name: "driver".into(),
        node_id: "id".into(),
        topology_keys: Some(list("zone")),
        allocatable: None,
    };
    let CsiNode { metadata, spec: CsiNodeSpec { drivers } } =
        slim(&storage::CSINode { metadata: named(), spec: storage::CSINodeSpec { drivers: vec![driver] } });
    assert_eq!(metadata.name, "name");
    assert_eq!(drivers, [NodeDriver { name: "driver".into(), node_id: "id".into(), topology_keys: list("zone") }]);
}

#[test]
fn a_volume_attachment_matches_the_full_type() {
    let source = storage::VolumeAttachmentSource {
        persistent_volume_name: some("pv"),
        inline_volume_spec: Some(full_volume_spec()),
    };
    let VolumeAttachment { metadata, spec, status } = slim(&storage::VolumeAttachment {
        metadata: named(),
        spec: storage::VolumeAttachmentSpec { attacher: "driver".into(), node_name: "node".into(), source },
        status: Some(storage::VolumeAttachmentStatus {
            attached: true,
            attachment_metadata: Some(map("device")),
            ..Default::default()
        }),
    });
    let source =
        AttachmentSource { persistent_volume_name: some("pv"), inline_volume_spec: Some(volume_spec().into()) };
    assert_eq!(metadata.name, "name");
    assert_eq!(spec, AttachmentSpec { attacher: "driver".into(), node_name: "node".into(), source });
    assert_eq!(status, AttachmentStatus { attached: true, attachment_metadata: map("device") });
}

#[test]
fn a_lease_matches_the_full_type() {
    let held = coordination::LeaseSpec {
        holder_identity: some("holder"),
        renew_time: Some(meta::MicroTime(at(1))),
        ..Default::default()
    };
    let Lease { metadata, spec } = slim(&coordination::Lease { metadata: named(), spec: Some(held.clone()) });
    assert_eq!((&*metadata.name, spec), ("name", held));
}
