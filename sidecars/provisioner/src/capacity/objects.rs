//! CSIStorageCapacity objects: their labels, what is kept of them, and the writes that they need. No I/O.

use outrigger_common::{
    cluster::{Key, Kind, ObjectMeta, StringMap},
    object,
    storage::{Bytes, Quantity},
    text,
};
use outrigger_proto::csi::GetCapacityResponse;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::intent::topology::Segment;

pub const CAPACITY: Kind = Kind::of::<k8s_openapi::api::storage::v1::CSIStorageCapacity>();
const MANAGER: &str = "external-provisioner";
const LABEL_LIMIT: usize = 63;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Object {
    metadata: OwnedMeta,
    storage_class_name: String,
    node_topology: Option<LabelSelector>,
    capacity: Option<Quantity>,
    maximum_volume_size: Option<Quantity>,
}
object!(Object, CAPACITY);

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct OwnedMeta {
    #[serde(flatten)]
    meta: ObjectMeta,
    #[serde(default)]
    owner_references: Vec<Value>,
}

impl std::ops::Deref for OwnedMeta {
    type Target = ObjectMeta;
    fn deref(&self) -> &ObjectMeta {
        &self.meta
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct LabelSelector {
    match_labels: StringMap,
    match_expressions: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Published {
    pub uid: String,
    /// Empty for one that we could not have made.
    pub item: Key,
    sizes: Sizes,
    owners: Vec<String>,
}

/// The capacity and the largest volume.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sizes(Option<Bytes>, Option<Bytes>);

impl From<GetCapacityResponse> for Sizes {
    fn from(reply: GetCapacityResponse) -> Self {
        Self(Some(Bytes(reply.available_capacity.max(0))), reply.maximum_volume_size.map(|size| Bytes(size.max(0))))
    }
}

impl Published {
    /// None for an object that is no longer labelled as ours.
    pub fn from(object: Object, labels: &StringMap) -> Option<Self> {
        let OwnedMeta { meta, owner_references } = object.metadata;
        let selector = object.node_topology.filter(|selector| selector.match_expressions.is_empty());
        let segment = selector.map(|selector| Segment::from(selector.match_labels).to_string());
        let size = |quantity: Option<Quantity>| quantity?.bytes().ok();
        labels.iter().all(|(key, value)| meta.labels.get(key) == Some(value)).then(|| Self {
            uid: meta.uid,
            item: segment.map_or_else(Key::default, |segment| item(&object.storage_class_name, &segment)),
            sizes: Sizes(size(object.capacity), size(object.maximum_volume_size)),
            owners: owner_references.iter().filter_map(|owner| Some(owner["uid"].as_str()?.into())).collect(),
        })
    }

    pub fn is_current(&self, sizes: Sizes, owner: Option<&Value>) -> bool {
        self.sizes == sizes && owner.is_none_or(|owner| self.owners.iter().any(|uid| owner["uid"] == *uid))
    }
}

/// One class in one segment.
pub fn item(class: &str, segment: &str) -> Key {
    format!("{class}/{segment}").as_str().into()
}

pub fn labels(driver: &str, node: Option<&str>) -> StringMap {
    let fnv1a = |text: &str| {
        text.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
    };
    let manager = match node.map(|node| (node, format!("{MANAGER}-{node}"))) {
        None => MANAGER.into(),
        Some((_, whole)) if whole.len() <= LABEL_LIMIT => whole,
        Some((node, _)) if node.len() <= 52 => {
            format!("{}-{:08x}-{node}", text::prefix(MANAGER, 53 - node.len()), fnv1a(MANAGER))
        }
        Some((_, whole)) => format!("{MANAGER}-{:08x}", fnv1a(&whole)),
    };
    [("csi.storage.k8s.io/drivername".into(), driver.into()), ("csi.storage.k8s.io/managed-by".into(), manager)].into()
}

pub fn blank(kind: Kind, labels: &StringMap, class: &str, segment: &Segment) -> Value {
    json!({
        "apiVersion": kind.api_version,
        "kind": kind.name,
        "metadata": {"generateName": "csisc-", "labels": labels},
        "storageClassName": class,
        "nodeTopology": {"matchLabels": segment.labels()},
    })
}

/// Sets the sizes and appends the owner, in a new object or in one that was read.
pub fn fill(object: &mut Value, Sizes(capacity, maximum): Sizes, owner: Option<&Value>) {
    object["capacity"] = json!(capacity.map(Quantity::from));
    object["maximumVolumeSize"] = json!(maximum.map(Quantity::from));
    let mut owners = object["metadata"]["ownerReferences"].as_array().cloned().unwrap_or_default();
    if let Some(owner) = owner.filter(|owner| !owners.iter().any(|known| known["uid"] == owner["uid"])) {
        let mut owner = owner.clone();
        // The API server allows one controller, and an earlier owner may still be it.
        if owners.iter().any(|known| known["controller"] == true) {
            owner["controller"] = false.into();
        }
        owners.push(owner);
        object["metadata"]["ownerReferences"] = owners.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manager_label_fits_for_any_node_name() {
        let manager = |length| labels("d", Some(&"n".repeat(length))).into_values().nth(1).unwrap();
        assert_eq!(manager(42), format!("external-provisioner-{}", "n".repeat(42)));
        let [shortest, longest] = [43, 52].map(manager);
        assert!(shortest.starts_with("external-p-") && longest.starts_with("e-") && longest.ends_with(&"n".repeat(52)));
        assert_eq!([shortest.len(), longest.len(), manager(53).len()], [63, 63, 29]);
        assert_ne!(manager(53), manager(54));
    }
}
