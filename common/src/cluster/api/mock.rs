//! An API server that a test plays, request by request. It needs no socket, so the clock can be paused.

#![expect(clippy::expect_used, clippy::missing_panics_doc, reason = "only tests use this")]

use std::{convert::Infallible, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{Request, Response};
use http_body_util::StreamBody;
use hyper::body::Frame;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::{client::Api, connect::Transport};

tokio::task_local! {
    /// [`Api::connect`] within this scope sends everything through this client, whatever the credentials say.
    pub static API_SERVER: kube::Client;
}

/// The server's side of a mock client.
pub struct Server(mpsc::UnboundedReceiver<Exchange>);

/// A request that waits for its answer. Dropping it breaks the connection.
pub struct Exchange {
    /// `METHOD /path?query`.
    pub line: String,
    /// The request's body, or null.
    pub body: Value,
    answer: oneshot::Sender<Response<mpsc::UnboundedReceiver<Bytes>>>,
}

/// The body of an answer, which ends when this is dropped.
pub struct Stream(mpsc::UnboundedSender<Bytes>);

/// A client, and the server that it talks to.
pub fn pair() -> (Api, Server) {
    let (requests, server) = mpsc::unbounded_channel();
    let serve = move |request: Request<Body>| {
        let requests = requests.clone();
        async move {
            let line = format!("{} {}", request.method(), request.uri()).replace("?&", "?");
            let body = serde_json::from_slice(&request.into_body().collect_bytes().await?).unwrap_or_default();
            let (answer, answered) = oneshot::channel();
            requests.send(Exchange { line: line.trim_end_matches('?').into(), body, answer }).map_err(|_| "closed")?;
            Ok::<_, tower::BoxError>(answered.await?.map(|mut chunks| {
                let frame = |chunk| Ok::<_, Infallible>(Frame::data(chunk));
                StreamBody::new(stream::poll_fn(move |context| chunks.poll_recv(context).map(|chunk| chunk.map(frame))))
            }))
        }
    };
    let client = kube::Client::new(tower::service_fn(serve), "default");
    (Api::new(Transport::from_client(client), None), Server(server))
}

impl Server {
    /// The next request, whose line must have `part`.
    pub async fn expect(&mut self, part: &str) -> Exchange {
        let exchange = self.next_within(Duration::from_hours(1)).await.expect("no request came");
        assert!(exchange.line.contains(part), "expected {part:?}, not {:?}", exchange.line);
        exchange
    }

    /// The next request, if one comes within `time` on the paused clock.
    pub async fn next_within(&mut self, time: Duration) -> Option<Exchange> {
        tokio::time::timeout(time, self.0.recv()).await.ok().flatten()
    }
}

impl Exchange {
    /// Answers 200 with `body`.
    pub fn reply(self, body: &Value) {
        self.reply_with(200, &[], &body.to_string());
    }

    /// Answers with a `Status`.
    pub fn fail(self, code: u16, message: &str) {
        self.reply_with(code, &[], &json!({"kind": "Status", "code": code, "message": message}).to_string());
    }

    /// Answers with any status, headers and text.
    pub fn reply_with(self, code: u16, headers: &[(&str, &str)], body: &str) {
        self.open(code, headers).send_bytes(body);
    }

    /// Answers 200, and leaves the body open.
    pub fn stream(self) -> Stream {
        self.open(200, &[])
    }

    fn open(self, code: u16, headers: &[(&str, &str)]) -> Stream {
        let (chunks, body) = mpsc::unbounded_channel();
        let mut response = Response::builder().status(code);
        for (name, value) in headers {
            response = response.header(*name, *value);
        }
        // The client may have given up already.
        let _ = self.answer.send(response.body(body).expect("a bad status or header"));
        Stream(chunks)
    }
}

impl Stream {
    /// Sends one watch event.
    pub fn send(&self, r#type: &str, object: &Value) {
        self.send_bytes(&format!("{}\n", json!({"type": r#type, "object": object})));
    }

    /// Sends a piece of the body.
    pub fn send_bytes(&self, text: &str) {
        let _ = self.0.send(Bytes::copy_from_slice(text.as_bytes()));
    }
}
