//! Answers one request as the API server does: with its preconditions, its validation and its `/status`.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use serde_json::{Value, json};

use super::{
    object::{KINDS, Kind, Object},
    patch,
    request::{Request, Verb},
    store::Store,
};
use crate::kubernetes;

pub type Response = http::Response<UnsyncBoxBody<Bytes, Infallible>>;

/// Serves anything but a watch. A list shows the state at `position`, in pages of at most `page_size`.
pub fn serve(store: &mut Store, request: &Request, position: usize, page_size: usize) -> Response {
    let outcome = match (request.verb, store.get(request.kind, &request.name)) {
        (Verb::List | Verb::Watch, _) => return list(store, request, position, page_size),
        (Verb::Create, _) => create(store, request),
        (_, None) => Err(404),
        (Verb::Get, Some(object)) => Ok(object),
        (Verb::Delete, Some(old)) => delete(store, &old, &request.body["preconditions"]),
        (Verb::Update | Verb::Patch(_), Some(old)) => update(store, old, request),
    };
    match outcome {
        Ok(object) => respond(200, object.encoded().to_vec()),
        Err(code) => failure(code, request),
    }
}

/// Serves the paths behind which nothing is stored: readiness, discovery and reviews. The role allows everything.
pub fn serve_unstored(path: &str) -> Option<Response> {
    let body = if path == "/readyz" {
        Value::Null
    } else if path.ends_with("/selfsubjectaccessreviews") {
        json!({"spec": {}, "status": {"allowed": true}})
    } else if path.contains("/events") {
        json!({"metadata": {"name": path.rsplit('/').next(), "resourceVersion": "1"}})
    } else {
        let version = path.strip_prefix("/apis/")?;
        let mut resources = Vec::new();
        for names in KINDS.iter().filter(|names| names.api_version == version) {
            let namespaced = names.kind.is_namespaced();
            resources.push(json!({"name": names.plural, "kind": names.name, "namespaced": namespaced, "verbs": []}));
        }
        resources.first()?;
        json!({"groupVersion": version, "resources": resources})
    };
    Some(respond(200, body.to_string().into()))
}

/// A `Status` for the object that the request names.
pub fn failure(code: u16, request: &Request) -> Response {
    let reason = match code {
        403 => "Forbidden",
        404 => "NotFound",
        409 => "Conflict",
        410 => "Expired",
        422 => "Invalid",
        _ => "InternalError",
    };
    let names = request.kind.names();
    let group = names.api_version.split_once('/').map_or("", |(group, _)| group);
    let details = json!({"name": request.name, "group": group, "kind": names.plural});
    let status = json!({"kind": "Status", "code": code, "reason": reason, "message": reason, "details": details});
    respond(code, status.to_string().into())
}

fn respond(code: u16, body: Vec<u8>) -> Response {
    http::Response::builder().status(code).body(Full::new(body.into()).boxed_unsync()).unwrap()
}

/// A continue token holds the position of the first page, and how many objects have been given.
fn list(store: &Store, request: &Request, position: usize, page_size: usize) -> Response {
    let token = request.parameter::<String>("continue").unwrap_or_default();
    let token = token.split_once('-').map(|(position, given)| (position.parse().unwrap(), given.parse().unwrap()));
    let (position, given) = token.unwrap_or((position, 0));
    if position < store.restored_at {
        return failure(410, request);
    }
    let change = &store.log[position];
    let mut objects = change.state.all(request.kind).filter(|object| request.selects(object)).skip(given);
    let limit = request.parameter("limit").map_or(usize::MAX, |limit: usize| limit.min(page_size));
    let items: Vec<_> = objects.by_ref().take(limit).map(|object| object.encoded()).collect();
    let token = objects.next().map(|_| format!("{position}-{}", given + items.len())).unwrap_or_default();
    let head = format!(r#"{{"metadata":{{"resourceVersion":"{}","continue":"{token}"}},"items":["#, change.version);
    respond(200, [head.as_bytes(), &items.join(&b','), b"]}"].concat())
}

fn create(store: &mut Store, request: &Request) -> Result<Arc<Object>, u16> {
    let mut value = request.body.clone();
    value.as_object_mut().unwrap().remove("status");
    if request.kind == Kind::Volume {
        kubernetes::admit_volume(&mut value);
    }
    store.create(request.kind, &request.name, value).ok_or(409)
}

fn delete(store: &mut Store, old: &Object, preconditions: &Value) -> Result<Arc<Object>, u16> {
    if differs(preconditions, old, "uid") || differs(preconditions, old, "resourceVersion") {
        return Err(409);
    }
    store.delete(old.kind, &old.name).ok_or(404)
}

fn update(store: &mut Store, old: Arc<Object>, request: &Request) -> Result<Arc<Object>, u16> {
    let mut new = if request.verb == Verb::Update { request.body.clone() } else { old.value.clone() };
    if let Verb::Patch(patch_type) = request.verb
        && !patch::apply(patch_type, &request.body, &mut new)
    {
        return Err(422);
    }
    if differs(&new["metadata"], &old, "resourceVersion") {
        return Err(409);
    }
    if differs(&new["metadata"], &old, "uid") {
        return Err(if request.verb == Verb::Update { 409 } else { 422 });
    }
    let kept: &[&str] = match (request.is_for_status, old.kind.is_custom()) {
        (false, _) => &["status"],
        (true, false) => &["spec"],
        (true, true) => &["spec", "metadata"],
    };
    for field in kept {
        keep(&old.value, &mut new, field);
    }
    for field in ["namespace", "uid", "resourceVersion", "creationTimestamp", "deletionTimestamp"] {
        keep(&old.value["metadata"], &mut new["metadata"], field);
    }
    let mut finalizers = new["metadata"]["finalizers"].as_array().into_iter().flatten().filter_map(Value::as_str);
    if old.is_deleting() && finalizers.any(|name| !old.has_finalizer(name)) {
        return Err(422);
    }
    Ok(store.replace(old, new))
}

/// Whether the request names another UID or version than the object's.
fn differs(given: &Value, object: &Object, field: &str) -> bool {
    given.get(field).is_some_and(|value| *value != object.value["metadata"][field])
}

fn keep(old: &Value, new: &mut Value, field: &str) {
    match old.get(field) {
        Some(value) if new[field] != *value => new[field] = value.clone(),
        Some(_) => {}
        None => drop(new.as_object_mut().unwrap().remove(field)),
    }
}
