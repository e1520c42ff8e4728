//! A watch: a position in the store's log, and the stream on which it delivers what follows.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tokio::{sync::mpsc, time::Instant};

use super::{request::Request, server::Response, store::Store};

/// A watch gets a bookmark once its timeout is this near.
const BOOKMARK_LEAD: Duration = Duration::from_secs(3);

pub struct Watch {
    pub request: Request,
    /// It has delivered every change up to this one.
    pub position: usize,
    /// The version up to which it delivers nothing. After a restore, that may be ahead of the store.
    since: u64,
    timeout: Instant,
    stream: mpsc::UnboundedSender<Bytes>,
}

impl Watch {
    pub fn open(store: &Store, request: Request) -> (Self, Response) {
        let since = request.parameter("resourceVersion").unwrap();
        let timeout = Instant::now() + Duration::from_secs(request.parameter("timeoutSeconds").unwrap());
        let (stream, mut chunks) = mpsc::unbounded_channel();
        let frames = stream::poll_fn(move |context| chunks.poll_recv(context).map(|it| it.map(Frame::data).map(Ok)));
        let reached = store.log[store.restored_at..].iter().rposition(|change| change.version <= since);
        let mut watch = Self { request, position: store.restored_at + reached.unwrap_or(0), since, timeout, stream };
        if reached.is_none() {
            watch.send("ERROR", br#"{"kind":"Status","code":410,"reason":"Expired","message":"too old"}"#);
            watch.timeout = Instant::now();
        }
        (watch, http::Response::new(StreamBody::new(frames).boxed_unsync()))
    }

    pub fn has_ended(&self) -> bool {
        self.stream.is_closed() || Instant::now() >= self.timeout
    }

    /// Delivers the changes up to `position`, and tells how many events that took.
    pub fn advance(&mut self, store: &Store, position: usize) -> usize {
        let mut events = 0;
        for change in store.log[..=position].iter().skip(self.position + 1).filter(|it| it.version > self.since) {
            let Some(object) = change.object.as_ref().filter(|object| self.request.selects(object)) else { continue };
            let event = match &object.previous {
                _ if change.is_removal => "DELETED",
                Some(_) => "MODIFIED",
                None => "ADDED",
            };
            self.send(event, object.encoded());
            events += 1;
        }
        self.position = position;
        let version = store.log[position].version;
        if version > self.since && Instant::now() + BOOKMARK_LEAD >= self.timeout {
            self.send("BOOKMARK", format!(r#"{{"metadata":{{"resourceVersion":"{version}"}}}}"#).as_bytes());
            self.since = version;
        }
        events
    }

    /// The client may have hung up.
    fn send(&self, event: &str, object: &[u8]) {
        let _ =
            self.stream.send([br#"{"type":""#, event.as_bytes(), br#"","object":"#, object, b"}\n"].concat().into());
    }
}
