//! The part of a claim that the resizer writes, and the patch between two states of it.

use outrigger_common::{
    cluster::ObjectMeta,
    storage::{Bytes, Condition, ModifyVolumeStatus, PersistentVolumeClaimStatus},
};
use serde_json::{Value, json};

use crate::records::size;

const NODE_EXPANSION_NOT_REQUIRED: &str = "volume.kubernetes.io/node-expansion-not-required";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub capacity: Bytes,
    pub allocated: Option<Bytes>,
    /// `allocatedResourceStatuses.storage`, or empty.
    pub resize_status: String,
    pub node_expansion_not_required: bool,
    pub conditions: Vec<Condition>,
    /// Empty for none.
    pub current_class: String,
    pub modification: Option<ModifyVolumeStatus>,
}

impl Status {
    pub fn from(mut status: PersistentVolumeClaimStatus, meta: &ObjectMeta) -> Self {
        Self {
            capacity: size(&status.capacity).unwrap_or_default(),
            allocated: size(&status.allocated_resources),
            resize_status: status.allocated_resource_statuses.remove("storage").unwrap_or_default(),
            node_expansion_not_required: meta.annotation(NODE_EXPANSION_NOT_REQUIRED).is_some(),
            conditions: status.conditions,
            current_class: status.current_volume_attributes_class_name.unwrap_or_default(),
            modification: status.modify_volume_status,
        }
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.r#type == kind)
    }

    pub fn set(&mut self, condition: Condition) {
        match self.conditions.iter_mut().find(|found| found.r#type == condition.r#type) {
            Some(found) => *found = condition,
            None => self.conditions.push(condition),
        }
    }

    pub fn clear(&mut self, kinds: &[&str]) {
        self.conditions.retain(|condition| !kinds.contains(&condition.r#type.as_str()));
    }

    /// A strategic merge patch of only what differs, so that fields which we do not know survive.
    pub fn patch_to(&self, new: &Self) -> Value {
        let text = |value: &str| if value.is_empty() { Value::Null } else { value.into() };
        let mut patch = json!({"status": {}});
        let status = &mut patch["status"];
        if new.capacity != self.capacity {
            status["capacity"]["storage"] = json!(new.capacity.to_string());
        }
        if new.allocated != self.allocated {
            status["allocatedResources"]["storage"] = json!(new.allocated.map(|size| size.to_string()));
        }
        if new.resize_status != self.resize_status {
            status["allocatedResourceStatuses"]["storage"] = text(&new.resize_status);
        }
        if new.current_class != self.current_class {
            status["currentVolumeAttributesClassName"] = text(&new.current_class);
        }
        if new.modification != self.modification {
            status["modifyVolumeStatus"] = json!(new.modification);
        }
        if new.conditions != self.conditions {
            let changed =
                new.conditions.iter().filter(|condition| !self.conditions.contains(condition)).map(|condition| {
                    let Condition { r#type, status, reason, message, last_probe_time, last_transition_time } =
                        condition;
                    json!({
                        "type": r#type, "status": status, "reason": text(reason), "message": text(message),
                        "lastProbeTime": last_probe_time, "lastTransitionTime": last_transition_time,
                    })
                });
            let gone = self.conditions.iter().filter(|condition| new.condition(&condition.r#type).is_none());
            status["conditions"] =
                changed.chain(gone.map(|gone| json!({"type": gone.r#type, "$patch": "delete"}))).collect();
            if !new.conditions.is_empty() {
                status["$setElementOrder/conditions"] =
                    new.conditions.iter().map(|kept| json!({"type": kept.r#type})).collect();
            }
        }
        if new.node_expansion_not_required != self.node_expansion_not_required {
            patch["metadata"]["annotations"][NODE_EXPANSION_NOT_REQUIRED] =
                json!(new.node_expansion_not_required.then_some("true"));
        }
        patch
    }
}

/// A condition that holds as of `now`.
pub fn condition(kind: &str, message: &str, now: &str) -> Condition {
    Condition {
        r#type: kind.into(),
        status: "True".into(),
        message: message.into(),
        last_transition_time: Some(now.into()),
        ..Condition::default()
    }
}

pub fn now() -> String {
    format!("{:.0}", jiff::Timestamp::now())
}
