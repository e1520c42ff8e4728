//! One unary gRPC call over an HTTP/2 connection.
//!
//! tonic's client does not fit: it panics on a malformed `grpc-status-details-bin`, folds unnamed codes into
//! `Unknown`, and reports a broken connection with codes that would read as the driver's final answer.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, Request, StatusCode};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::client::conn::http2::SendRequest;

use super::{CallError, Code};
use crate::text::with_causes;

pub type Sender = SendRequest<Full<Bytes>>;

const MAX_REPLY: usize = 4 << 20;
/// A compression flag and a length.
const PREFIX: usize = 5;

pub async fn unary(mut sender: Sender, path: &str, message: Vec<u8>, timeout: Duration) -> Result<Bytes, CallError> {
    let length = u32::try_from(message.len()).map_err(|_| malformed("the request is over 4 GiB"))?;
    let mut frame = Vec::with_capacity(PREFIX + message.len());
    frame.put_u8(0);
    frame.put_u32(length);
    frame.extend(message);
    // Some servers refuse a socket path as the authority.
    let request = Request::post(format!("http://localhost{path}"))
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .header("user-agent", concat!("outrigger/", env!("CARGO_PKG_VERSION")))
        .header("grpc-timeout", timeout_header(timeout))
        .body(Full::from(frame))
        .map_err(|error| malformed(error.to_string()))?;

    let (head, body) = sender.send_request(request).await.map_err(|error| lost(&error))?.into_parts();
    let body = Limited::new(body, PREFIX + MAX_REPLY).collect().await.map_err(|error| {
        if error.is::<LengthLimitError>() {
            CallError::unanswered(Code::RESOURCE_EXHAUSTED, format!("the reply is over the limit of {MAX_REPLY} bytes"))
        } else {
            lost(&*error)
        }
    })?;
    status(head.status, body.trailers().unwrap_or(&head.headers))?;
    only_message(body.to_bytes())
}

/// At most eight digits, rounded up so that our own deadline comes first.
fn timeout_header(timeout: Duration) -> String {
    const LARGEST: u128 = 99_999_999;
    let units = [(1_000, 'u'), (1_000_000, 'm'), (1_000_000_000, 'S')];
    let mut spellings = units.into_iter().map(|(nanos, unit)| (timeout.as_nanos().div_ceil(nanos), unit));
    let (count, unit) = spellings.find(|(count, _)| *count <= LARGEST).unwrap_or((LARGEST, 'S'));
    format!("{count}{unit}")
}

fn status(http: StatusCode, headers: &HeaderMap) -> Result<(), CallError> {
    let code = headers.get("grpc-status").and_then(|code| code.to_str().ok()?.parse().ok()).map(Code);
    match code.ok_or_else(|| malformed(format!("the reply (HTTP {http}) has no valid grpc-status")))? {
        Code::OK => Ok(()),
        code => {
            let encoded = headers.get("grpc-message").map(http::HeaderValue::as_bytes).unwrap_or_default();
            Err(CallError::answer(code, percent_encoding::percent_decode(encoded).decode_utf8_lossy()))
        }
    }
}

fn only_message(mut body: Bytes) -> Result<Bytes, CallError> {
    match (body.try_get_u8(), body.try_get_u32()) {
        (Ok(0), Ok(length)) if usize::try_from(length) == Ok(body.len()) => Ok(body),
        (Ok(1), _) => Err(malformed("the reply is compressed, which was not offered")),
        _ => Err(malformed("the reply is not exactly one message")),
    }
}

pub fn malformed(reason: impl Into<String>) -> CallError {
    CallError::unanswered(Code::INTERNAL, reason)
}

fn lost(error: &dyn std::error::Error) -> CallError {
    CallError::unanswered(Code::UNAVAILABLE, format!("no answer from the driver: {}", with_causes(error)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn outcome(pairs: &[(&'static str, &str)]) -> Result<(), CallError> {
        let headers = pairs.iter().map(|(name, value)| (http::HeaderName::from_static(name), value.parse().unwrap()));
        status(StatusCode::OK, &headers.collect())
    }

    #[test]
    fn a_status_keeps_its_code_whatever_else_is_broken() {
        let pairs = [("grpc-status", "42"), ("grpc-message", "a%20%FF%"), ("grpc-status-details-bin", "!")];
        assert_eq!(outcome(&pairs).unwrap_err().to_string(), "rpc error: code = Code(42) desc = a \u{fffd}%");
        assert_eq!(outcome(&[("grpc-status", "0")]), Ok(()));
    }

    #[test]
    fn nonsense_is_never_taken_for_a_final_answer() {
        assert!(outcome(&[]).unwrap_err().may_be_running());
        assert!(outcome(&[("grpc-status", "fine")]).unwrap_err().may_be_running());
        for body in [&b""[..], b"\0\0\0", b"\0\0\0\0\x02x", b"\0\0\0\0\0\0\0\0\0\0", b"\x01\0\0\0\0"] {
            assert!(only_message(Bytes::from_static(body)).unwrap_err().may_be_running(), "{body:?}");
        }
        assert_eq!(only_message(Bytes::from_static(b"\0\0\0\0\x01x")).unwrap(), "x");
    }

    #[test]
    fn timeouts_fit_eight_digits() {
        let headers = [10, 100, 100_000, u64::MAX].map(|seconds| timeout_header(Duration::from_secs(seconds)));
        assert_eq!(headers, ["10000000u", "100000m", "100000S", "99999999S"]);
    }
}
