//! Which failures of HTTP/2 make a request go again.

use std::sync::Arc;

use bytes::Bytes;
use h2::Reason;
use http::{Request, Response};
use hyper_util::{client::legacy, rt::TokioExecutor};
use kube::client::ConfigExt;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tower::Layer;

use crate::cluster::api::connect::{Channel, Transport};

const BODY: &[u8] = b"the request's body";

/// What the server does with a connection.
#[derive(Clone, Copy, Debug)]
enum Act {
    Answer,
    /// Sends a GOAWAY whose last stream is before the request.
    GoAwayBefore(Reason),
    /// Takes the request, sends a GOAWAY that covers it, and closes.
    GoAwayAfter,
    /// Resets this many requests, and answers the rest.
    Reset(Reason, usize),
}

/// Plays one act on each connection. Gives whether the request succeeded, and how often the server took it.
async fn play(acts: &[Act]) -> (bool, usize) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
    let (acts, taken) = (acts.to_vec(), Arc::new(Mutex::new(0)));
    let counter = taken.clone();
    tokio::spawn(async move {
        for act in acts {
            tokio::spawn(serve(listener.accept().await.unwrap().0, act, counter.clone()));
        }
    });
    let http = legacy::Client::builder(TokioExecutor::new()).http2_only(true).build_http();
    let transport = Transport::from_client(kube::Client::new(config.base_uri_layer().layer(http), "default"));
    let outcome = transport.send(Channel::Requests, &Request::post("/").body(BODY.into()).unwrap()).await;
    (outcome.is_ok(), *taken.lock())
}

async fn serve(mut socket: TcpStream, act: Act, taken: Arc<Mutex<usize>>) {
    // The whole request is on the wire before the server acts, so that hyper cannot just cancel it.
    let mut start = [0; 1024];
    while socket.peek(&mut start).await.is_ok() && !start.windows(BODY.len()).any(|part| part == BODY) {
        tokio::task::yield_now().await;
    }
    let mut connection = h2::server::handshake(&mut socket).await.unwrap();
    if let Act::GoAwayBefore(reason) = act {
        connection.abrupt_shutdown(reason);
    }
    while let Some(Ok((request, mut reply))) = connection.accept().await {
        *taken.lock() += 1;
        match act {
            Act::Reset(reason, count) if *taken.lock() <= count => reply.send_reset(reason),
            Act::GoAwayAfter => connection.abrupt_shutdown(Reason::NO_ERROR),
            _ => drop(reply.send_response(Response::new(()), true).map(|_: h2::SendStream<Bytes>| request)),
        }
    }
    drop(connection);
    // Closing a socket with unread bytes would reset it, and lose the GOAWAY.
    let _ = tokio::io::copy(&mut socket, &mut tokio::io::sink()).await;
}

#[tokio::test]
async fn a_request_beyond_a_graceful_goaway_is_sent_again() {
    let away = Act::GoAwayBefore(Reason::NO_ERROR);
    assert_eq!(play(&[away, away, Act::Answer]).await, (true, 1));
}

#[tokio::test]
async fn a_refused_stream_is_sent_again_ten_times_at_most() {
    assert_eq!(play(&[Act::Reset(Reason::REFUSED_STREAM, 10)]).await, (true, 11));
    assert_eq!(play(&[Act::Reset(Reason::REFUSED_STREAM, 11)]).await, (false, 11));
}

#[tokio::test]
async fn a_request_that_the_server_may_have_processed_is_not_sent_again() {
    for act in [Act::GoAwayAfter, Act::Reset(Reason::INTERNAL_ERROR, 1), Act::Reset(Reason::NO_ERROR, 1)] {
        assert_eq!(play(&[act, Act::Answer]).await, (false, 1), "{act:?}");
    }
    assert_eq!(play(&[Act::GoAwayBefore(Reason::INTERNAL_ERROR), Act::Answer]).await, (false, 0));
}
