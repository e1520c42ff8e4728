//! A driver that a test plays inside the process. It needs no socket, so the clock can be paused.

use std::sync::Arc;

use futures_util::future::{BoxFuture, FutureExt};
use outrigger_proto::Rpc;
use prost::Message;

use super::{CallError, Code};

/// The encoded reply to one call, or its error.
pub type Answer = BoxFuture<'static, Result<Vec<u8>, CallError>>;

/// Takes a call's gRPC path and its encoded request.
pub type Driver = Arc<dyn Fn(&'static str, &[u8]) -> Answer + Send + Sync>;

tokio::task_local! {
    /// A [`Dialer`](super::Dialer) that is made within this scope reaches this driver, whatever its address.
    pub static DRIVER: Driver;
}

pub(super) fn call<R: Rpc>(driver: &Driver, request: &R) -> BoxFuture<'static, Result<R::Reply, CallError>> {
    let decode = |reply: Vec<u8>| {
        R::Reply::decode(reply.as_slice()).map_err(|error| CallError::unanswered(Code::INTERNAL, error.to_string()))
    };
    driver(R::PATH, &request.encode_to_vec()).map(move |answer| answer.and_then(decode)).boxed()
}
