//! The part of a claim that the resizer writes, and the patch between two states of it.

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{self as core, ModifyVolumeStatus, PersistentVolumeClaimCondition},
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::Time},
};
use outrigger_common::{
    cluster::{ObjectMeta, non_empty},
    storage::{Bytes, PersistentVolumeClaimStatus, ResourceList},
};
use serde_json::{Value, json};

const NODE_EXPANSION_NOT_REQUIRED: &str = "volume.kubernetes.io/node-expansion-not-required";
const STORAGE: &str = "storage";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub capacity: Bytes,
    /// `allocatedResources.storage`.
    pub allocated: Option<Bytes>,
    /// `allocatedResourceStatuses.storage`, or empty.
    pub resize_stage: String,
    /// An annotation, which the stock role can write only through the status.
    pub node_expansion_not_required: bool,
    pub conditions: Vec<PersistentVolumeClaimCondition>,
    /// `currentVolumeAttributesClassName`, or empty.
    pub current_class: String,
    pub modification: Option<ModifyVolumeStatus>,
}

impl Status {
    pub fn from(mut status: PersistentVolumeClaimStatus, meta: &ObjectMeta) -> Self {
        Self {
            capacity: storage_size(&status.capacity).unwrap_or_default(),
            allocated: storage_size(&status.allocated_resources),
            resize_stage: status.allocated_resource_statuses.remove(STORAGE).unwrap_or_default(),
            node_expansion_not_required: meta.annotation(NODE_EXPANSION_NOT_REQUIRED).is_some(),
            conditions: status.conditions,
            current_class: status.current_volume_attributes_class_name.unwrap_or_default(),
            modification: status.modify_volume_status,
        }
    }

    /// `modifyVolumeStatus.targetVolumeAttributesClassName`, or empty.
    pub fn target_class(&self) -> &str {
        self.modification.as_ref().and_then(|it| it.target_volume_attributes_class_name.as_deref()).unwrap_or_default()
    }

    pub fn condition(&self, type_: &str) -> Option<&PersistentVolumeClaimCondition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }

    pub fn set_condition(&mut self, condition: PersistentVolumeClaimCondition) {
        match self.conditions.iter_mut().find(|found| found.type_ == condition.type_) {
            Some(found) => *found = condition,
            None => self.conditions.push(condition),
        }
    }

    pub fn remove_conditions(&mut self, types: &[&str]) {
        self.conditions.retain(|condition| !types.contains(&condition.type_.as_str()));
    }

    /// A strategic merge patch of only what differs, so that fields which we do not know survive.
    pub fn patch_to(&self, new: &Self) -> Value {
        let sized = |size: Bytes| [(STORAGE.to_owned(), Quantity(size.to_string()))].into();
        let mut changed = core::PersistentVolumeClaimStatus::default();
        if new.capacity != self.capacity {
            changed.capacity = Some(sized(new.capacity));
        }
        if new.allocated != self.allocated {
            changed.allocated_resources = new.allocated.map(sized);
        }
        if new.current_class != self.current_class {
            changed.current_volume_attributes_class_name = Some(new.current_class.clone());
        }
        let mut patch = json!({"status": changed});

        // The other fields can be removed, which takes a null or a directive that k8s-openapi's types cannot hold.
        let status = &mut patch["status"];
        if new.resize_stage != self.resize_stage {
            status["allocatedResourceStatuses"][STORAGE] = json!(non_empty(new.resize_stage.as_str()));
        }
        if new.modification != self.modification {
            status["modifyVolumeStatus"] = json!(new.modification);
        }
        if new.conditions != self.conditions {
            status["conditions"] = self.condition_patches(new).into();
            if !new.conditions.is_empty() {
                status["$setElementOrder/conditions"] =
                    new.conditions.iter().map(|kept| json!({"type": kept.type_})).collect();
            }
        }
        if new.node_expansion_not_required != self.node_expansion_not_required {
            patch["metadata"]["annotations"][NODE_EXPANSION_NOT_REQUIRED] =
                json!(new.node_expansion_not_required.then_some("true"));
        }
        patch
    }

    fn condition_patches(&self, new: &Self) -> Vec<Value> {
        let mut patches = Vec::new();
        for condition in new.conditions.iter().filter(|condition| !self.conditions.contains(condition)) {
            let mut patch = json!(condition);
            // The API server merges it into the old condition of its type, whose other fields would stay.
            if let (Value::Object(patch), Value::Object(old)) = (&mut patch, json!(self.condition(&condition.type_))) {
                for (field, _) in old {
                    patch.entry(field).or_insert(Value::Null);
                }
            }
            patches.push(patch);
        }
        for gone in self.conditions.iter().filter(|old| new.condition(&old.type_).is_none()) {
            patches.push(json!({"type": gone.type_, "$patch": "delete"}));
        }
        patches
    }
}

/// A condition that is true as of `now`.
pub fn condition(type_: &str, message: &str, now: Timestamp) -> PersistentVolumeClaimCondition {
    PersistentVolumeClaimCondition {
        type_: type_.into(),
        status: "True".into(),
        message: non_empty(message.into()),
        last_transition_time: Some(Time(now)),
        ..Default::default()
    }
}

/// A size that is too large for CSI counts as the largest, which the driver then refuses in its own words.
pub fn storage_size(resources: &ResourceList) -> Option<Bytes> {
    resources.storage.as_ref().map(|quantity| quantity.bytes().unwrap_or(Bytes(i64::MAX)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_has_only_the_differences_and_removes_what_has_gone() {
        let now = Timestamp::UNIX_EPOCH;
        let old = Status {
            allocated: Some(Bytes(2048)),
            resize_stage: "ControllerResizeInProgress".into(),
            conditions: vec![condition("Kept", "", now), condition("Changed", "why", now), condition("Gone", "", now)],
            modification: Some(ModifyVolumeStatus::default()),
            ..Status::default()
        };
        let new = Status {
            capacity: Bytes(2048),
            allocated: old.allocated,
            conditions: vec![condition("Kept", "", now), condition("Changed", "", now)],
            ..Status::default()
        };
        let changed =
            json!({"type": "Changed", "status": "True", "message": null, "lastTransitionTime": "1970-01-01T00:00:00Z"});
        let expected = json!({
            "capacity": {"storage": "2Ki"},
            "allocatedResourceStatuses": {"storage": null},
            "modifyVolumeStatus": null,
            "conditions": [changed, {"type": "Gone", "$patch": "delete"}],
            "$setElementOrder/conditions": [{"type": "Kept"}, {"type": "Changed"}],
        });
        assert_eq!(old.patch_to(&new), json!({"status": expected}));
        assert_eq!(old.patch_to(&old), json!({"status": {}}));
    }
}
