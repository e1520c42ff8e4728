//! The part of a claim that the resizer writes, and the patch between two states of it.

use outrigger_common::{
    cluster::Meta,
    storage::{Bytes, ClaimStatus, Condition, ModifyStatus},
};
use serde_json::{Value, json};

use crate::records::size;

const NO_NODE_STEP_ANNOTATION: &str = "volume.kubernetes.io/node-expansion-not-required";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Status {
    pub capacity: Bytes,
    pub allocated: Option<Bytes>,
    /// `allocatedResourceStatuses.storage`, or empty.
    pub stage: String,
    pub no_node_step: bool,
    pub conditions: Vec<Condition>,
    /// Empty for none.
    pub current_class: String,
    pub modification: Option<ModifyStatus>,
}

impl Status {
    pub fn from(mut status: ClaimStatus, meta: &Meta) -> Self {
        Self {
            capacity: size(&status.capacity).unwrap_or_default(),
            allocated: size(&status.allocated_resources),
            stage: status.allocated_resource_statuses.remove("storage").unwrap_or_default(),
            no_node_step: meta.annotation(NO_NODE_STEP_ANNOTATION).is_some(),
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
        if new.stage != self.stage {
            status["allocatedResourceStatuses"]["storage"] = text(&new.stage);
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
        if new.no_node_step != self.no_node_step {
            patch["metadata"]["annotations"][NO_NODE_STEP_ANNOTATION] = json!(new.no_node_step.then_some("true"));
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
