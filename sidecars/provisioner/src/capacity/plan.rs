//! Decides which CSIStorageCapacity objects to create, update and delete. It does no I/O.

use std::collections::HashMap;

use k8s_openapi::{
    api::storage::v1::CSIStorageCapacity,
    apimachinery::pkg::{
        api::resource,
        apis::meta::v1::{LabelSelector, ObjectMeta, OwnerReference},
    },
};
use outrigger_common::{
    cluster::{Key, StringMap, store::Synced},
    storage::{Bytes, Quantity},
};
use serde_json::{Value, json};

use super::record::{CapacityRecord, Sizes, Target};
use crate::{intent::topology::Segment, nodes::SyncedSegments};

/// What a target's object should hold, now that the driver has answered.
pub struct Desired<'a> {
    pub class: &'a str,
    pub segment: &'a Segment,
    pub sizes: Sizes,
    pub labels: &'a StringMap,
    pub owner: Option<&'a OwnerReference>,
}

#[derive(Debug, PartialEq)]
pub enum Write {
    Nothing,
    Create(Box<CSIStorageCapacity>),
    /// Reads this object, and updates it with [`Desired::apply_to`].
    Update(Key),
}

impl Desired<'_> {
    pub fn write(&self, existing: Option<(Key, CapacityRecord)>) -> Write {
        let Some((key, record)) = existing else { return Write::Create(self.new_object().into()) };
        let has_owner = self.owner.is_none_or(|owner| record.owner_uids.contains(&owner.uid));
        if record.sizes == self.sizes && has_owner { Write::Nothing } else { Write::Update(key) }
    }

    /// Sets the sizes and appends the owner. It edits raw JSON, so that fields newer than our types survive.
    pub fn apply_to(&self, object: &mut Value) {
        object["capacity"] = json!(quantity(self.sizes.capacity));
        object["maximumVolumeSize"] = json!(quantity(self.sizes.maximum_volume_size));
        let Some(owner) = self.owner else { return };
        let mut owners = object["metadata"]["ownerReferences"].as_array().cloned().unwrap_or_default();
        if owners.iter().any(|known| known["uid"] == owner.uid) {
            return;
        }
        // The API server allows one controller, and an earlier owner may still be it.
        let has_controller = owners.iter().any(|known| known["controller"] == true);
        owners.push(json!(OwnerReference { controller: Some(!has_controller), ..owner.clone() }));
        object["metadata"]["ownerReferences"] = owners.into();
    }

    fn new_object(&self) -> CSIStorageCapacity {
        CSIStorageCapacity {
            metadata: ObjectMeta {
                generate_name: Some("csisc-".into()),
                labels: Some(self.labels.clone()),
                owner_references: self.owner.map(|owner| vec![owner.clone()]),
                ..ObjectMeta::default()
            },
            storage_class_name: self.class.into(),
            node_topology: Some(LabelSelector { match_labels: Some(self.segment.labels()), match_expressions: None }),
            capacity: quantity(self.sizes.capacity),
            maximum_volume_size: quantity(self.sizes.maximum_volume_size),
        }
    }
}

fn quantity(bytes: Option<Bytes>) -> Option<resource::Quantity> {
    bytes.map(|bytes| resource::Quantity(Quantity::from(bytes).0))
}

/// What the caches say of one existing object.
#[derive(Clone, Copy)]
pub struct Cached<'a> {
    pub target: Option<&'a Target>,
    /// Whether another object, the one that gets refreshed, has the same target.
    pub is_duplicate: bool,
    pub has_class: bool,
    pub has_segment: bool,
}

impl Cached<'_> {
    pub fn is_wanted(&self) -> bool {
        self.target.is_some() && !self.is_duplicate && self.has_class && self.has_segment
    }
}

/// The syncs of one cleanup. An inner `None` is a sync that failed.
#[derive(Default)]
#[expect(clippy::option_option, reason = "a sync can be untried, failed or done")]
pub struct Proofs {
    /// For each StorageClass by name, whether it exists and has its capacity published.
    pub classes: HashMap<String, Option<Synced<bool>>>,
    pub segments: Option<Option<SyncedSegments>>,
    /// For the CSIStorageCapacity objects themselves.
    pub objects: Option<Option<Synced<()>>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CleanupStep<'a> {
    SyncClass(&'a str),
    SyncNodes,
    SyncObjects,
    Delete,
    Keep,
    /// Keeps the object for now, because nothing proves that it is obsolete.
    Retry,
}

/// The next step for an existing object. Without a CSIStorageCapacity the scheduler places no pod that needs a new
/// volume in the segment, so a cache alone never decides that a StorageClass or a segment is gone, or that
/// another object stands for the same target.
pub fn cleanup<'a>(cached: Cached<'a>, proofs: &Proofs) -> CleanupStep<'a> {
    let Some(target) = cached.target else { return CleanupStep::Delete };
    if cached.is_duplicate {
        match proofs.objects {
            None => return CleanupStep::SyncObjects,
            Some(Some(_)) => return CleanupStep::Delete,
            Some(None) => {}
        }
    }
    if !cached.has_class {
        match proofs.classes.get(target.class()) {
            None => return CleanupStep::SyncClass(target.class()),
            Some(Some(is_published)) if !**is_published => return CleanupStep::Delete,
            Some(_) => {}
        }
    }
    if !cached.has_segment {
        match &proofs.segments {
            None => return CleanupStep::SyncNodes,
            Some(Some(segments)) if !segments.contains(target.segment()) => return CleanupStep::Delete,
            Some(_) => {}
        }
    }
    if cached.is_wanted() { CleanupStep::Keep } else { CleanupStep::Retry }
}

#[cfg(test)]
mod tests {
    use super::{
        CleanupStep::{Delete, Keep, Retry, SyncClass, SyncNodes, SyncObjects},
        *,
    };

    const SIZES: Sizes = Sizes { capacity: Some(Bytes(1024)), maximum_volume_size: None };

    fn with_desired<T>(owner: Option<&str>, test: impl FnOnce(&Desired) -> T) -> T {
        let owner = owner.map(|uid| OwnerReference { uid: uid.into(), controller: Some(true), ..Default::default() });
        let segment = Segment::from(StringMap::from([("zone".into(), "a".into())]));
        let labels = [("managed-by".into(), "us".into())].into();
        test(&Desired { class: "class", segment: &segment, sizes: SIZES, labels: &labels, owner: owner.as_ref() })
    }

    #[test]
    fn a_missing_object_is_created_with_labels_topology_and_owner() {
        let Write::Create(object) = with_desired(Some("o"), |desired| desired.write(None)) else { unreachable!() };
        let owner = json!({"apiVersion": "", "kind": "", "name": "", "uid": "o", "controller": true});
        let expected = json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "CSIStorageCapacity",
            "metadata": {"generateName": "csisc-", "labels": {"managed-by": "us"}, "ownerReferences": [owner]},
            "storageClassName": "class",
            "nodeTopology": {"matchLabels": {"zone": "a"}},
            "capacity": "1Ki",
        });
        assert_eq!(json!(object), expected);
    }

    #[test]
    fn an_object_is_updated_only_for_another_size_or_a_missing_owner() {
        let update = || Write::Update("key".into());
        for (sizes, owner, expected) in [
            (SIZES, None, Write::Nothing),
            (SIZES, Some("known"), Write::Nothing),
            (SIZES, Some("new"), update()),
            (Sizes { capacity: Some(Bytes(0)), ..SIZES }, None, update()),
            (Sizes { maximum_volume_size: Some(Bytes(1)), ..SIZES }, None, update()),
        ] {
            let record = CapacityRecord { uid: String::new(), target: None, sizes, owner_uids: vec!["known".into()] };
            let write = with_desired(owner, |desired| desired.write(Some(("key".into(), record))));
            assert_eq!(write, expected, "{sizes:?} {owner:?}");
        }
    }

    #[test]
    fn an_update_keeps_other_owners_and_unknown_fields() {
        let ours = |controller| json!({"apiVersion": "", "kind": "", "name": "", "uid": "o", "controller": controller});
        let theirs = |controller| json!({"uid": "x", "controller": controller});
        for (before, after) in [
            (Value::Null, json!([ours(true)])),
            (json!([ours(false)]), json!([ours(false)])),
            (json!([theirs(false)]), json!([theirs(false), ours(true)])),
            (json!([theirs(true)]), json!([theirs(true), ours(false)])),
        ] {
            let mut object = json!({"metadata": {"ownerReferences": before}, "maximumVolumeSize": "1", "newer": 1});
            with_desired(Some("o"), |desired| desired.apply_to(&mut object));
            let metadata = json!({"ownerReferences": after});
            assert_eq!(object, json!({"metadata": metadata, "capacity": "1Ki", "maximumVolumeSize": null, "newer": 1}));
        }
    }

    #[derive(Clone, Copy, Debug)]
    enum Proof {
        Untried,
        Failed,
        Present,
        Absent,
    }

    fn proofs(class: Proof, segment: Proof) -> Proofs {
        let is_present = |proof| match proof {
            Proof::Untried => None,
            Proof::Failed => Some(None),
            Proof::Present => Some(Some(true)),
            Proof::Absent => Some(Some(false)),
        };
        let segments = |is_present| SyncedSegments::assume(if is_present { "zone=a" } else { "zone=b" });
        Proofs {
            classes: is_present(class).map(|found| ("class".into(), found.map(Synced::assume))).into_iter().collect(),
            segments: is_present(segment).map(|found| found.map(segments)),
            objects: None,
        }
    }

    #[test]
    fn a_duplicate_is_deleted_only_after_a_sync() {
        let target = Target::new("class", "zone=a");
        let duplicate = Cached { target: Some(&target), is_duplicate: true, has_class: true, has_segment: true };
        for (objects, expected) in [(None, SyncObjects), (Some(None), Retry), (Some(Some(Synced::assume(()))), Delete)]
        {
            assert_eq!(cleanup(duplicate, &Proofs { objects, ..Proofs::default() }), expected);
        }
    }

    #[test]
    fn an_object_is_deleted_for_a_missing_class_or_segment_only_after_a_sync() {
        use Proof::{Absent, Failed, Present, Untried};
        let target = Target::new("class", "zone=a");
        let wanted = Cached { target: Some(&target), is_duplicate: false, has_class: true, has_segment: true };
        let no_class = Cached { has_class: false, ..wanted };
        let no_segment = Cached { has_segment: false, ..wanted };
        let neither = Cached { has_segment: false, ..no_class };
        let cases = [
            (wanted, Untried, Untried, Keep),
            // The StorageClass and the segment have come back since the syncs.
            (wanted, Absent, Absent, Keep),
            (Cached { target: None, ..wanted }, Untried, Untried, Delete),
            (no_class, Untried, Untried, SyncClass("class")),
            (no_class, Absent, Untried, Delete),
            (no_class, Present, Untried, Retry),
            (no_class, Failed, Absent, Retry),
            (no_segment, Untried, Untried, SyncNodes),
            (no_segment, Untried, Absent, Delete),
            (no_segment, Untried, Present, Retry),
            (no_segment, Absent, Failed, Retry),
            (neither, Absent, Failed, Delete),
            (neither, Failed, Untried, SyncNodes),
            (neither, Failed, Absent, Delete),
            (neither, Failed, Failed, Retry),
        ];
        for (row, (cached, class, segment, expected)) in cases.into_iter().enumerate() {
            assert_eq!(cleanup(cached, &proofs(class, segment)), expected, "row {row}");
        }
    }
}
