//! Patches that add or remove one finalizer, and leave other controllers' finalizers alone.
//!
//! A strategic merge changes one name in the list as it stands on the server, so a stale cache can neither drop nor
//! revive another's. A custom resource takes no such patch, so there a JSON patch tests the whole list first. The UID
//! keeps either off a new object of the same name.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::{
    Kind,
    api::{Patch, json_patch},
    non_empty,
};

/// Adds `finalizer` after the `known` ones, which are the object's as last seen.
pub fn add(kind: Kind, uid: &str, known: &[String], finalizer: &str) -> Patch {
    if kind.is_custom {
        return replace(uid, known, &with_last(known, finalizer));
    }
    Patch::Strategic(add_strategic(uid, known, finalizer))
}

/// Removes `finalizer`. `known` are the object's finalizers as last seen.
pub fn remove(kind: Kind, uid: &str, known: &[String], finalizer: &str) -> Patch {
    if kind.is_custom {
        return replace(uid, known, &without(known, finalizer));
    }
    Patch::Strategic(remove_strategic(uid, finalizer))
}

/// The body of [`add`] for a built-in kind, for a caller that has more to put in the patch.
pub fn add_strategic(uid: &str, known: &[String], finalizer: &str) -> Value {
    let metadata = ObjectMeta { uid: Some(uid.into()), finalizers: Some(vec![finalizer.into()]), ..Default::default() };
    let mut patch = json!({"metadata": metadata});
    patch["metadata"]["$setElementOrder/finalizers"] = json!(with_last(known, finalizer));
    patch
}

/// The body of [`remove`] for a built-in kind.
pub fn remove_strategic(uid: &str, finalizer: &str) -> Value {
    let mut patch = json!({"metadata": ObjectMeta { uid: Some(uid.into()), ..Default::default() }});
    patch["metadata"]["$deleteFromPrimitiveList/finalizers"] = json!([finalizer]);
    patch
}

/// Edits the raw JSON of a kind that the stock roles let us update but not patch. Tells whether `object` changed.
pub fn set_in(object: &mut Value, finalizer: &str, present: bool) -> bool {
    let Some(meta) = object.get_mut("metadata").and_then(Value::as_object_mut) else { return false };
    let mut list = meta.get("finalizers").and_then(Value::as_array).cloned().unwrap_or_default();
    if list.iter().any(|name| name == finalizer) == present {
        return false;
    }
    list.retain(|name| name != finalizer);
    if present {
        list.push(finalizer.into());
    }
    meta.insert("finalizers".into(), list.into());
    true
}

fn replace(uid: &str, known: &[String], wanted: &[&str]) -> Patch {
    // The API server's test takes a missing field for null.
    let known = json!(non_empty(known));
    Patch::Json(json_patch::Patch(vec![
        json_patch::test(&["metadata", "uid"], uid),
        json_patch::test(&["metadata", "finalizers"], known),
        json_patch::set(&["metadata", "finalizers"], wanted),
    ]))
}

fn without<'a>(known: &'a [String], finalizer: &str) -> Vec<&'a str> {
    known.iter().map(String::as_str).filter(|name| *name != finalizer).collect()
}

fn with_last<'a>(known: &'a [String], finalizer: &'a str) -> Vec<&'a str> {
    let mut list = without(known, finalizer);
    list.push(finalizer);
    list
}

#[cfg(test)]
mod tests {
    use super::*;

    const WIDGET: Kind = Kind::cluster_scoped("example.test/v1", "Widget", "widgets");

    fn patched(finalizers: &[&str], uid: &str, patch: &Patch) -> Option<Value> {
        let Patch::Json(patch) = patch else { panic!("a custom resource takes no strategic merge patch") };
        let mut object = json!({"metadata": {"uid": uid, "finalizers": non_empty(finalizers)}});
        ::json_patch::patch(&mut object, patch).ok()?;
        Some(object["metadata"]["finalizers"].take())
    }

    #[test]
    fn a_custom_resource_gains_and_loses_a_finalizer_only_as_it_was_seen() {
        let known = ["theirs".to_owned(), "ours".to_owned()];
        assert_eq!(patched(&[], "u", &add(WIDGET, "u", &[], "ours")), Some(json!(["ours"])));
        assert_eq!(patched(&["theirs"], "u", &add(WIDGET, "u", &known[..1], "ours")), Some(json!(known)));
        assert_eq!(patched(&["theirs", "ours"], "u", &remove(WIDGET, "u", &known, "ours")), Some(json!(["theirs"])));
        assert_eq!(patched(&["ours"], "u", &remove(WIDGET, "u", &known, "ours")), None, "theirs must not return");
        assert_eq!(patched(&["theirs"], "u", &add(WIDGET, "u", &[], "ours")), None, "theirs must not go");
        assert_eq!(patched(&[], "new", &add(WIDGET, "u", &[], "ours")), None);
    }
}
