//! What is read and kept of a CSIStorageCapacity.

use k8s_openapi::api::storage::v1 as storage;
use outrigger_common::{
    cluster::{Key, Kind, Object, ObjectMeta, StringMap},
    object,
    storage::{Bytes, LabelSelector, Quantity},
    tags,
};
use outrigger_proto::csi::GetCapacityResponse;
use serde::Deserialize;

use crate::intent::topology::Segment;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CsiStorageCapacity {
    metadata: ObjectMeta,
    storage_class_name: String,
    node_topology: Option<LabelSelector>,
    capacity: Option<Quantity>,
    maximum_volume_size: Option<Quantity>,
}

tags!(CsiStorageCapacity { metadata: 1, node_topology: 2, storage_class_name: 3, capacity: 4, maximum_volume_size: 5 });
object!(CsiStorageCapacity, Kind::of::<storage::CSIStorageCapacity>(), Accept::Protobuf);

impl CsiStorageCapacity {
    /// The versions to ask discovery for, best first. Kubernetes before 1.24 serves only the beta.
    pub const VERSIONS: [Kind; 2] = [Self::KIND, Kind { api_version: "storage.k8s.io/v1beta1", ..Self::KIND }];
}

/// One StorageClass in one segment, as `class/segment`. It is the key of the workqueue and of the store's index.
#[derive(Clone, Debug, PartialEq)]
pub struct Target(pub Key);

impl Target {
    /// `segment` is a [`Segment::id`].
    pub fn new(class: &str, segment: &str) -> Self {
        Self(Key::new(class, segment))
    }

    pub fn class(&self) -> &str {
        self.0.namespace()
    }

    pub fn segment(&self) -> &str {
        self.0.name()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sizes {
    pub capacity: Option<Bytes>,
    pub maximum_volume_size: Option<Bytes>,
}

/// The API server refuses a negative size, so that becomes zero.
impl From<GetCapacityResponse> for Sizes {
    fn from(reply: GetCapacityResponse) -> Self {
        Self {
            capacity: Some(Bytes(reply.available_capacity.max(0))),
            maximum_volume_size: reply.maximum_volume_size.map(|size| Bytes(size.max(0))),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct CapacityRecord {
    pub uid: String,
    /// None if `nodeTopology` is absent or has expressions, and so is not a segment.
    pub target: Option<Target>,
    pub sizes: Sizes,
    pub owner_uids: Vec<String>,
}

impl CapacityRecord {
    /// None for an object that lacks one of our `labels`, as the reply to an update can after someone changed them.
    pub fn reduce(object: CsiStorageCapacity, labels: &StringMap) -> Option<Self> {
        let CsiStorageCapacity { metadata, storage_class_name, node_topology, capacity, maximum_volume_size } = object;
        if labels.iter().any(|(key, value)| metadata.labels.get(key) != Some(value)) {
            return None;
        }
        let target = node_topology
            .filter(|selector| selector.match_expressions.is_empty())
            .map(|selector| Target::new(&storage_class_name, Segment::from(selector.match_labels).id().as_str()));
        let bytes = |quantity: Option<Quantity>| quantity?.bytes().ok();
        Some(Self {
            uid: metadata.uid,
            target,
            sizes: Sizes { capacity: bytes(capacity), maximum_volume_size: bytes(maximum_volume_size) },
            owner_uids: metadata.owner_references.into_iter().map(|owner| owner.uid).collect(),
        })
    }

    pub fn index_keys(&self) -> Vec<Key> {
        self.target.iter().map(|target| target.0.clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::{api::resource, apis::meta::v1 as meta};

    use super::*;

    fn labels() -> StringMap {
        [("managed-by".into(), "us".into())].into()
    }

    fn full() -> storage::CSIStorageCapacity {
        storage::CSIStorageCapacity {
            metadata: meta::ObjectMeta {
                uid: Some("uid".into()),
                labels: Some(labels()),
                owner_references: Some(vec![meta::OwnerReference { uid: "owner".into(), ..Default::default() }]),
                ..Default::default()
            },
            storage_class_name: "class".into(),
            node_topology: Some(meta::LabelSelector {
                match_labels: Some([("a.test/zone".into(), "z".into())].into()),
                match_expressions: None,
            }),
            capacity: Some(resource::Quantity("2Ki".into())),
            maximum_volume_size: Some(resource::Quantity("1k".into())),
        }
    }

    fn reduce(full: &storage::CSIStorageCapacity) -> Option<CapacityRecord> {
        CapacityRecord::reduce(serde_json::from_value(serde_json::to_value(full).unwrap()).unwrap(), &labels())
    }

    #[test]
    fn the_record_reads_each_field_of_the_full_type() {
        let CapacityRecord { uid, target, sizes, owner_uids } = reduce(&full()).unwrap();
        let target = target.unwrap();
        assert_eq!((uid.as_str(), target.class(), target.segment()), ("uid", "class", "a.test/zone=z"));
        assert_eq!(sizes, Sizes { capacity: Some(Bytes(2048)), maximum_volume_size: Some(Bytes(1000)) });
        assert_eq!(owner_uids, ["owner"]);
    }

    #[test]
    fn protobuf_gives_the_same_record() {
        use k8s_pb::apimachinery::pkg::{api::resource, apis::meta::v1 as meta};
        let size = |size: &str| Some(resource::Quantity { string: Some(size.into()) });
        let object = k8s_pb::api::storage::v1::CSIStorageCapacity {
            metadata: Some(meta::ObjectMeta {
                uid: Some("uid".into()),
                labels: labels(),
                owner_references: vec![meta::OwnerReference { uid: Some("owner".into()), ..Default::default() }],
                ..Default::default()
            }),
            storage_class_name: Some("class".into()),
            node_topology: Some(meta::LabelSelector {
                match_labels: [("a.test/zone".into(), "z".into())].into(),
                match_expressions: Vec::new(),
            }),
            capacity: size("2Ki"),
            maximum_volume_size: size("1k"),
        };
        let object = outrigger_common::testing::from_protobuf(&object);
        assert_eq!(CapacityRecord::reduce(object, &labels()), Some(reduce(&full()).unwrap()));
    }

    #[test]
    fn only_a_selector_of_plain_labels_is_a_segment() {
        let target = |node_topology| reduce(&storage::CSIStorageCapacity { node_topology, ..full() }).unwrap().target;
        let match_expressions = Some(vec![meta::LabelSelectorRequirement::default()]);
        assert_eq!(target(Some(meta::LabelSelector::default())), Some(Target::new("class", "")));
        assert_eq!(target(Some(meta::LabelSelector { match_expressions, match_labels: None })), None);
        assert_eq!(target(None), None);
    }

    #[test]
    fn an_object_without_our_labels_is_not_kept() {
        let mut object = full();
        object.metadata.labels = Some([("managed-by".into(), "them".into())].into());
        assert_eq!(reduce(&object), None);
    }
}
