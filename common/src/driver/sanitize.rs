//! The layer between tonic's client and the HTTP/2 connection.
//!
//! tonic panics on a malformed `grpc-status-details-bin`, loses the code if `grpc-message` is not UTF-8, folds unnamed
//! codes into `Unknown`, and reports its own errors just as it reports the driver's. This layer makes up for each.

use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, FutureExt};
use http::{HeaderMap, HeaderValue, Request, Response, header::USER_AGENT};
use http_body_util::BodyExt;
use hyper::{
    body::{Frame, Incoming},
    client::conn::http2::SendRequest,
};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};
use tonic::{Status, body::Body};
use tower::Service;

use super::Code;
use crate::text::with_causes;

const STATUS: &str = "grpc-status";
const MESSAGE: &str = "grpc-message";
const ENCODING: &str = "grpc-encoding";
/// A copy of the code that the driver sent. tonic passes unknown headers on as the metadata of a `Status`.
const DRIVER_CODE: &str = "outrigger-driver-code";

/// An HTTP/2 connection whose responses are safe to hand to tonic.
#[derive(Clone)]
pub struct Sanitized(pub SendRequest<Body>);

impl Service<Request<Body>> for Sanitized {
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.0.poll_ready(context).map_err(|error| broken(&error))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let agent = HeaderValue::from_static(concat!("outrigger/", env!("CARGO_PKG_VERSION")));
        request.headers_mut().insert(USER_AGENT, agent);
        self.0.send_request(request).map(|response| response.map(sanitize).map_err(|error| broken(&error))).boxed()
    }
}

/// Returns the code that the driver sent, or `None` if tonic or this layer made the status.
pub fn driver_code(status: &Status) -> Option<Code> {
    status.metadata().get(DRIVER_CODE)?.to_str().ok()?.parse().ok().map(Code)
}

fn sanitize(mut response: Response<Incoming>) -> Response<Body> {
    let mut headers = safe_headers(response.headers());
    // Only the trailers can report success. After an OK up here, tonic would overlook an error in them.
    if headers.get(STATUS).is_some_and(|code| code == "0") {
        headers.remove(STATUS);
        headers.remove(DRIVER_CODE);
    }
    *response.headers_mut() = headers;
    response.map(|body| {
        let body = body.map_frame(|frame| match frame.into_trailers() {
            Ok(trailers) => Frame::trailers(safe_headers(&trailers)),
            Err(data) => data,
        });
        Body::new(body.map_err(|error| broken(&error)))
    })
}

/// Keeps only what a unary call needs of the headers or the trailers.
fn safe_headers(received: &HeaderMap) -> HeaderMap {
    let mut safe = HeaderMap::new();
    if let Some(encoding) = received.get(ENCODING) {
        safe.insert(ENCODING, encoding.clone());
    }
    if let Some(code) = received.get(STATUS).and_then(|code| code.to_str().ok()?.parse::<u32>().ok()) {
        safe.insert(STATUS, code.into());
        safe.insert(DRIVER_CODE, code.into());
    }
    if let Some(message) = received.get(MESSAGE) {
        let text = percent_decode(message.as_bytes()).decode_utf8_lossy();
        if let Ok(repaired) = utf8_percent_encode(&text, NON_ALPHANUMERIC).to_string().parse() {
            safe.insert(MESSAGE, repaired);
        }
    }
    safe
}

fn broken(error: &hyper::Error) -> Status {
    Status::unavailable(with_causes(error))
}
