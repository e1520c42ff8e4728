//! One unary gRPC call, made by tonic's client.

use std::time::Duration;

use http::{Uri, uri::PathAndQuery};
use outrigger_proto::{Rpc, csi::ListVolumesRequest};
use tonic::{Request, Status, client::Grpc, codec::CompressionEncoding};
use tonic_prost::ProstCodec;

use super::{
    CallError, Code,
    sanitize::{Sanitized, driver_code},
};

const MIB: usize = 1 << 20;

/// The largest reply to a call, before and after decompression.
fn reply_limit<R: Rpc>() -> usize {
    // A driver may list all its volumes in one page. This leaves over 1 KiB for each of 100,000.
    if R::PATH == ListVolumesRequest::PATH { 128 * MIB } else { 4 * MIB }
}

/// Tells the driver of `timeout`, but leaves it to the caller to enforce it.
pub async fn unary<R: Rpc>(connection: Sanitized, message: R, timeout: Duration) -> Result<R::Reply, CallError> {
    let limit = reply_limit::<R>();
    // Some servers refuse a socket path as the authority.
    let mut client = Grpc::with_origin(connection, Uri::from_static("http://localhost"))
        .accept_compressed(CompressionEncoding::Gzip)
        .max_decoding_message_size(limit);
    let mut request = Request::new(message);
    request.set_timeout(timeout);
    client.ready().await.map_err(|status| call_error(&status, limit))?;
    match client.unary(request, PathAndQuery::from_static(R::PATH), ProstCodec::default()).await {
        Ok(response) => Ok(response.into_inner()),
        Err(status) => Err(call_error(&status, limit)),
    }
}

fn call_error(status: &Status, limit: usize) -> CallError {
    let reason = status.message();
    if let Some(code) = driver_code(status) {
        return CallError::answer(code, reason);
    }
    match status.code() {
        tonic::Code::Unavailable => {
            CallError::unanswered(Code::UNAVAILABLE, format!("no answer from the driver: {reason}"))
        }
        // tonic uses the first for a plain reply, and the second for one that grows too large when it is unpacked.
        tonic::Code::OutOfRange | tonic::Code::ResourceExhausted => CallError::unanswered(
            Code::RESOURCE_EXHAUSTED,
            format!("the driver's reply is over the limit of {} MiB", limit / MIB),
        ),
        _ => CallError::unanswered(Code::INTERNAL, format!("the driver's reply is malformed: {reason}")),
    }
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, io::Write};

    use bytes::Bytes;
    use http::{HeaderMap, HeaderName, Response};
    use http_body_util::StreamBody;
    use hyper::{body::Frame, client, server, service::service_fn};
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use outrigger_proto::csi::{ProbeRequest, ProbeResponse};

    use super::*;

    type Fields = &'static [(&'static str, &'static str)];

    const OK: Fields = &[("grpc-status", "0")];
    const GZIP: Fields = &[("grpc-encoding", "gzip")];
    const EMPTY_MESSAGE: &[u8] = b"\0\0\0\0\0";

    fn header_map(fields: Fields) -> HeaderMap {
        fields.iter().map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap())).collect()
    }

    /// Calls a real HTTP/2 server that answers with exactly these parts.
    async fn probe(status: u16, headers: Fields, body: &[u8], trailers: Fields) -> Result<ProbeResponse, CallError> {
        let body = Bytes::copy_from_slice(body);
        let answer = service_fn(move |_| {
            let mut frames = vec![Ok::<_, Infallible>(Frame::data(body.clone()))];
            if !trailers.is_empty() {
                frames.push(Ok(Frame::trailers(header_map(trailers))));
            }
            let mut response = Response::new(StreamBody::new(futures_util::stream::iter(frames)));
            *response.status_mut() = status.try_into().unwrap();
            *response.headers_mut() = header_map(headers);
            std::future::ready(Ok::<_, Infallible>(response))
        });
        let (near, far) = tokio::io::duplex(4096);
        let server = server::conn::http2::Builder::new(TokioExecutor::new());
        tokio::spawn(server.serve_connection(TokioIo::new(far), answer));
        let (sender, traffic) = client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(near)).await.unwrap();
        tokio::spawn(traffic);
        unary(Sanitized(sender), ProbeRequest {}, Duration::from_mins(1)).await
    }

    fn gzipped(message: &[u8]) -> Vec<u8> {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(message).unwrap();
        let packed = encoder.finish().unwrap();
        [&[1][..], &u32::try_from(packed.len()).unwrap().to_be_bytes(), &packed].concat()
    }

    #[tokio::test]
    async fn a_status_keeps_its_code_whatever_else_is_broken() {
        const BROKEN: Fields = &[("grpc-status", "42"), ("grpc-message", "a%20%FF%"), ("grpc-status-details-bin", "!")];
        let expected = Err(CallError::answer(Code(42), "a \u{fffd}%"));
        assert_eq!(probe(200, BROKEN, b"", &[]).await, expected);
        assert_eq!(probe(200, &[], b"", BROKEN).await, expected);
        assert_eq!(probe(200, &[], EMPTY_MESSAGE, BROKEN).await, expected);
        assert_eq!(probe(200, OK, EMPTY_MESSAGE, BROKEN).await, expected);

        let success = &[("grpc-status", "0"), ("grpc-message", "%FF"), ("grpc-status-details-bin", "!")];
        assert_eq!(probe(200, &[], EMPTY_MESSAGE, success).await, Ok(ProbeResponse::default()));
    }

    #[tokio::test]
    async fn a_malformed_reply_is_never_taken_for_a_final_answer() {
        let cases: [(u16, Fields, &[u8], Fields); 12] = [
            (200, &[], EMPTY_MESSAGE, &[]),
            (200, &[], EMPTY_MESSAGE, &[("grpc-status", "fine")]),
            (200, &[("outrigger-driver-code", "3")], b"", &[]),
            (200, OK, b"", &[]),
            (200, &[], b"", OK),
            (200, &[], b"\0\0\0\0\x02x", OK),
            (200, &[], b"\0\0\0\0\x01\xff", OK),
            (200, &[], b"\x01\0\0\0\0", OK),
            (200, GZIP, b"\x01\0\0\0\x01x", OK),
            (200, &[("grpc-encoding", "snappy")], EMPTY_MESSAGE, OK),
            (403, &[], b"", &[]),
            (404, &[], b"", &[]),
        ];
        for case @ (status, headers, body, trailers) in cases {
            let error = probe(status, headers, body, trailers).await.unwrap_err();
            assert!(error.may_be_running() && error.code == Code::INTERNAL, "{case:?}: {error}");
        }
    }

    #[tokio::test]
    async fn the_size_limit_holds_before_and_after_decompression() {
        assert_eq!(probe(200, GZIP, &gzipped(b"\x0a\x02\x08\x01"), OK).await, Ok(ProbeResponse { ready: Some(true) }));
        let too_large =
            CallError::unanswered(Code::RESOURCE_EXHAUSTED, "the driver's reply is over the limit of 4 MiB");
        assert_eq!(probe(200, &[], b"\0\0\x40\0\x01", OK).await, Err(too_large.clone()));
        assert_eq!(probe(200, GZIP, &gzipped(&vec![0; 4 * MIB + 1]), OK).await, Err(too_large));
    }
}
