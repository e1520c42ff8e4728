//! Strategic merge patches for finalizers, which leave other controllers' finalizers alone.
//!
//! A strategic merge adds or removes one name in the list as it stands on the server, so a stale cache can neither
//! drop nor revive another's. The UID keeps a patch off a new object of the same name.

use serde_json::{Value, json};

/// `known` is the list as last seen. It only sets the order, so that the new name goes last.
pub fn add(uid: &str, known: &[String], finalizer: &str) -> Value {
    let order: Vec<&str> =
        known.iter().map(String::as_str).filter(|name| *name != finalizer).chain([finalizer]).collect();
    json!({"metadata": {"uid": uid, "finalizers": [finalizer], "$setElementOrder/finalizers": order}})
}

pub fn remove(uid: &str, finalizer: &str) -> Value {
    json!({"metadata": {"uid": uid, "$deleteFromPrimitiveList/finalizers": [finalizer]}})
}

/// For kinds that the stock roles let us update but not patch. Tells whether `object` changed.
pub fn set_in(object: &mut Value, finalizer: &str, present: bool) -> bool {
    let Some(meta) = object.get_mut("metadata").and_then(Value::as_object_mut) else { return false };
    let mut list = meta.get("finalizers").and_then(Value::as_array).cloned().unwrap_or_default();
    if list.iter().any(|name| name == finalizer) == present {
        return false;
    }
    list.retain(|name| name != finalizer);
    list.extend(present.then(|| finalizer.into()));
    meta.insert("finalizers".into(), list.into());
    true
}
