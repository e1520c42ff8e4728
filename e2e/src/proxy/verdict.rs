//! What the proxy can do with a request.

use serde_json::Value;

pub(super) type Rewrite = Box<dyn FnMut(&mut Value) + Send>;

pub enum Verdict {
    Pass,
    /// Answers with a `Status` of this code. A 403 is RBAC's, a 404 names the object, and a 429 has `Retry-After: 2`.
    Refuse(u16),
    /// Answers 429, with these seconds in `Retry-After` or without that header.
    Throttle(Option<u32>),
    /// Answers with this code and this JSON.
    Json(u16, Value),
    /// Answers with this code in plain text, as a gateway in front of the API server would.
    PlainText(u16),
    /// Never answers.
    Swallow,
    /// Forwards the request after [`Proxy::release`](super::Proxy::release).
    HoldRequest,
    /// Forwards the request at once, and its answer after [`Proxy::release`](super::Proxy::release).
    HoldAnswer,
    /// Alters the API server's answer, or each event of a watch. See [`Verdict::rewrite`].
    Rewrite(Rewrite),
    /// Answers with this code and an object that never ends: a watch's event, a list's item, or the whole answer.
    Endless(u16),
    /// Answers with a protobuf watch that ends inside its first frame.
    CutWatch,
}

impl Verdict {
    pub fn rewrite(change: impl FnMut(&mut Value) + Send + 'static) -> Self {
        Self::Rewrite(Box::new(change))
    }
}
