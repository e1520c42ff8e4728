//! What a scenario can make the driver do with a call.

use std::time::Duration;

use futures_util::future::BoxFuture;
use outrigger_proto::Rpc;
use tonic::{Code, Status};

/// What to do with one call.
pub enum Act<R: Rpc> {
    Serve,
    Fail(Code, String),
    /// Does the work, and still answers with an error.
    ServeThenFail(Code),
    /// Does the work, and never answers.
    LoseReply,
    /// Waits for `Driver::release`, and then serves.
    Hold,
    Delay(Duration),
    Alter(fn(&mut R::Reply)),
    /// Leaves the storage alone, and answers with what the future gives.
    Answer(BoxFuture<'static, Result<R::Reply, Status>>),
}

impl<R: Rpc> Act<R> {
    pub fn fail(code: Code) -> Self {
        Self::Fail(code, "scripted failure".into())
    }
}

pub(super) type Script<R> = Box<dyn FnMut(&R) -> Act<R> + Send>;

/// An HTTP/2 response that is sent as it stands, for replies that no gRPC library would write.
#[derive(Clone, Default)]
pub struct RawReply {
    pub headers: Vec<(&'static str, &'static str)>,
    pub body: Vec<u8>,
    pub trailers: Vec<(&'static str, &'static str)>,
}
