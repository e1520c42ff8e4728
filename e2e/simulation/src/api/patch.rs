//! The three types of patch.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PatchType {
    Json,
    Merge,
    Strategic,
}

/// False if a test in the patch fails.
pub fn apply(patch_type: PatchType, patch: &Value, object: &mut Value) -> bool {
    match patch_type {
        PatchType::Merge => json_patch::merge(object, patch),
        PatchType::Strategic => merge_strategically(object, patch),
        PatchType::Json => {
            // The API server's test takes a missing field for null.
            object["metadata"]["finalizers"] = object["metadata"]["finalizers"].take();
            let operations: json_patch::Patch = serde_json::from_value(patch.clone()).unwrap();
            return json_patch::patch(object, &operations).is_ok();
        }
    }
    true
}

/// Of the lists that the controllers patch, finalizers and conditions are merged. Their order does not matter here.
fn merge_strategically(target: &mut Value, patch: &Value) {
    let Value::Object(fields) = patch else { return target.clone_from(patch) };
    if !target.is_object() {
        *target = Value::Object(serde_json::Map::new());
    }
    for (field, value) in fields {
        match (field.as_str(), value) {
            (_, Value::Null) => drop(target.as_object_mut().unwrap().remove(field)),
            ("$setElementOrder/finalizers" | "$setElementOrder/conditions", _) => {}
            ("$deleteFromPrimitiveList/finalizers", Value::Array(gone)) => {
                list(target, "finalizers").retain(|name| !gone.contains(name));
            }
            ("finalizers", Value::Array(added)) => {
                let finalizers = list(target, field);
                for name in added {
                    if !finalizers.contains(name) {
                        finalizers.push(name.clone());
                    }
                }
            }
            ("conditions", Value::Array(patches)) => merge_conditions(list(target, field), patches),
            _ if field.starts_with('$') => panic!("the directive {field} is not simulated"),
            _ => merge_strategically(&mut target[field], value),
        }
    }
}

fn merge_conditions(conditions: &mut Vec<Value>, patches: &[Value]) {
    for patch in patches {
        if patch["$patch"] == "delete" {
            conditions.retain(|condition| condition["type"] != patch["type"]);
        } else if let Some(condition) = conditions.iter_mut().find(|condition| condition["type"] == patch["type"]) {
            merge_strategically(condition, patch);
        } else {
            conditions.push(patch.clone());
        }
    }
}

fn list<'a>(object: &'a mut Value, field: &str) -> &'a mut Vec<Value> {
    if !object[field].is_array() {
        object[field] = Value::Array(Vec::new());
    }
    object[field].as_array_mut().unwrap()
}
