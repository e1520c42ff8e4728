//! The answers that the proxy makes up. A `Status` has the API server's own wording, because clients read it.

use anyhow::Result;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::{Response, StatusCode, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::Frame;
use serde_json::{Value, json};

use super::line::Attributes;
use crate::api::merged;

pub(super) type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

const JSON: &str = "application/json";

pub(super) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub(super) fn streamed(chunks: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Body {
    StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync()
}

fn answer(code: u16, content_type: &str, body: Body) -> Result<Response<Body>> {
    Ok(Response::builder().status(code).header(header::CONTENT_TYPE, content_type).body(body)?)
}

pub(super) fn json(code: u16, body: &Value) -> Result<Response<Body>> {
    answer(code, JSON, whole(body.to_string()))
}

pub(super) fn plain_text(code: u16) -> Result<Response<Body>> {
    answer(code, "text/plain; charset=utf-8", whole(format!("{} (from a gateway)\n", StatusCode::from_u16(code)?)))
}

pub(super) fn throttled(retry_after: Option<u32>) -> Result<Response<Body>> {
    let special = json!({"details": {"retryAfterSeconds": retry_after}});
    let mut response = json(429, &status(429, special))?;
    if let Some(seconds) = retry_after {
        response.headers_mut().insert(header::RETRY_AFTER, seconds.into());
    }
    Ok(response)
}

pub(super) fn refusal(code: u16, request: &Attributes, user: &str) -> Result<Response<Body>> {
    let special = match code {
        401 => json!({"message": "Unauthorized"}),
        403 => json!({"message": forbidden(request, user), "details": details(request)}),
        404 if request.name.is_empty() => {
            json!({"message": "the server could not find the requested resource", "details": {}})
        }
        404 => json!({"message": format!("{} not found", subject(request)), "details": details(request)}),
        429 => return throttled(Some(2)),
        _ => json!({}),
    };
    json(code, &status(code, special))
}

fn status(code: u16, special: Value) -> Value {
    let reason = match code {
        400 => "BadRequest",
        401 => "Unauthorized",
        403 => "Forbidden",
        404 => "NotFound",
        409 => "Conflict",
        410 => "Expired",
        422 => "Invalid",
        429 => "TooManyRequests",
        503 => "ServiceUnavailable",
        504 => "Timeout",
        _ => "InternalError",
    };
    let status = json!({
        "kind": "Status",
        "apiVersion": "v1",
        "metadata": {},
        "status": "Failure",
        "message": "refused by the proxy",
        "reason": reason,
        "code": code,
    });
    merged(status, special)
}

fn details(request: &Attributes) -> Value {
    let fields = [("name", request.name), ("group", request.group), ("kind", request.resource)];
    fields.into_iter().filter(|(_, value)| !value.is_empty()).collect()
}

/// Such as `leases.coordination.k8s.io "leader"`.
fn subject(request: &Attributes) -> String {
    let Attributes { resource, group, name, .. } = request;
    let resource = if group.is_empty() { (*resource).to_owned() } else { format!("{resource}.{group}") };
    if name.is_empty() { resource } else { format!("{resource} {name:?}") }
}

fn forbidden(request: &Attributes, user: &str) -> String {
    let Attributes { verb, group, namespace, resource, subresource, path, .. } = request;
    if resource.is_empty() {
        return format!("forbidden: User {user:?} cannot {verb} path {path:?}");
    }
    let resource = if subresource.is_empty() { (*resource).to_owned() } else { format!("{resource}/{subresource}") };
    let scope = if namespace.is_empty() {
        "at the cluster scope".to_owned()
    } else {
        format!("in the namespace {namespace:?}")
    };
    let subject = subject(request);
    format!("{subject} is forbidden: User {user:?} cannot {verb} resource {resource:?} in API group {group:?} {scope}")
}

pub(super) fn cut_watch() -> Result<Response<Body>> {
    answer(200, "application/vnd.kubernetes.protobuf;stream=watch", whole(&b"\0\0\x01\0\x0a\x05ADDED"[..]))
}

/// Falls silent after 1 GiB, so that a client with no limit does not take the machine's memory.
pub(super) fn endless(code: u16, request: &Attributes) -> Result<Response<Body>> {
    let wrapper = match request.verb {
        "watch" if code == 200 => r#"{"type":"ADDED","object":"#,
        "list" if code == 200 => r#"{"metadata":{"resourceVersion":"1"},"items":["#,
        _ => "",
    };
    let start = Bytes::from(format!(r#"{wrapper}{{"metadata":{{"name":"endless","annotations":{{"filler":""#));
    let filler = stream::repeat(Bytes::from(vec![b'x'; 1 << 20])).take(1 << 10);
    answer(code, JSON, streamed(stream::iter([start]).chain(filler).chain(stream::pending()).map(Ok)))
}
