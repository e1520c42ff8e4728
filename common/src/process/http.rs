//! The HTTP endpoint for metrics and health.

use std::{
    convert::Infallible,
    io::{self, Write},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt};
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpListener, TcpStream};

use super::clients::{Activity, Clients};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEADER_BYTES: usize = 16 * 1024;
/// How long a connection may take to send its next request's headers.
const IDLE_LIMIT: Duration = Duration::from_secs(30);

/// The answer of a health check: `ok`, or a status and the reason.
pub type Health = Result<(), (StatusCode, String)>;

type Check = Box<dyn Fn() -> BoxFuture<'static, Health> + Send + Sync>;

/// The paths that an HTTP endpoint serves. Any other path gives 404.
#[derive(Default)]
pub struct Routes {
    metrics_path: Option<String>,
    checks: Vec<(&'static str, Check)>,
}

impl Routes {
    /// Serves the metrics at `path`.
    #[must_use]
    pub fn metrics(self, path: &str) -> Self {
        Self { metrics_path: Some(path.into()), ..self }
    }

    /// Runs `check` for each request to `path`.
    #[must_use]
    pub fn check<F>(mut self, path: &'static str, check: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Health> + Send + 'static,
    {
        self.checks.push((path, Box::new(move || check().boxed())));
        self
    }

    /// Listens on a Go-style `address`, and serves in the background until the process ends.
    pub fn serve(self, address: &str) -> anyhow::Result<SocketAddr> {
        let listener = bind(address).with_context(|| format!("cannot serve HTTP on {address:?}"))?;
        let address = listener.local_addr()?;
        tracing::info!(%address, "Serving HTTP");
        tokio::spawn(Arc::new(self).accept(listener));
        Ok(address)
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let mut clients = Clients::new(MAX_CONNECTIONS);
        loop {
            match listener.accept().await {
                Ok((stream, _)) => clients.admit(|activity| self.clone().serve_client(stream, activity)).await,
                // The process is most likely out of file descriptors, and others need time to close theirs.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            }
        }
    }

    async fn serve_client(self: Arc<Self>, stream: TcpStream, activity: Activity) {
        let service = service_fn(move |request| {
            let (routes, working) = (self.clone(), activity.begin_request());
            async move {
                let response = routes.answer(request).await;
                drop(working);
                Ok::<_, Infallible>(response)
            }
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_LIMIT)
            .max_buf_size(MAX_HEADER_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        // A client that hangs up or sends nonsense is not worth a line in the log.
        let _ = connection.await;
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let path = request.uri().path();
        if self.metrics_path.as_deref() == Some(path) {
            return metrics(&request);
        }
        let health = match self.checks.iter().find(|(served, _)| *served == path) {
            Some((_, check)) => check().await,
            None => Err((StatusCode::NOT_FOUND, "404 page not found".into())),
        };
        let (status, text) = health.err().unwrap_or((StatusCode::OK, "ok".into()));
        response(status, "text/plain; charset=utf-8", text.into())
    }
}

fn metrics(request: &Request<Incoming>) -> Response<Full<Bytes>> {
    const EXPOSITION: &str = "text/plain; version=0.0.4; charset=utf-8";
    let text = super::metrics::render();
    let accepted = request.headers().get(header::ACCEPT_ENCODING).and_then(|value| value.to_str().ok());
    if accepted.is_some_and(|encodings| encodings.split(',').any(|encoding| encoding.trim() == "gzip")) {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        if let Ok(packed) = encoder.write_all(text.as_bytes()).and_then(|()| encoder.finish()) {
            let mut response = response(StatusCode::OK, EXPOSITION, packed.into());
            response.headers_mut().insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
            return response;
        }
    }
    response(StatusCode::OK, EXPOSITION, text.into())
}

fn response(status: StatusCode, content_type: &'static str, body: Bytes) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// Fails for an address that [`Routes::serve`] refuses on every machine.
pub fn check_address(address: Option<&str>) -> anyhow::Result<()> {
    let Some(address) = address else { return Ok(()) };
    host_and_port(address).map(drop).with_context(|| format!("cannot serve HTTP on {address:?}"))
}

fn host_and_port(address: &str) -> io::Result<(&str, u16)> {
    let invalid = |reason| io::Error::new(io::ErrorKind::InvalidInput, reason);
    let (host, port) = address.rsplit_once(':').ok_or_else(|| invalid("expected host:port or :port"))?;
    Ok((host, port.parse().map_err(|_| invalid("the port must be a number up to 65535"))?))
}

/// As in Go, no host or an unspecified one means every IPv4 and IPv6 interface.
fn candidates(address: &str) -> io::Result<Vec<SocketAddr>> {
    let (host, port) = host_and_port(address)?;
    match host.trim_start_matches('[').trim_end_matches(']') {
        "" | "0.0.0.0" | "::" => Ok(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]),
        host => {
            let mut found: Vec<_> = (host, port).to_socket_addrs()?.collect();
            found.sort_by_key(SocketAddr::is_ipv6);
            Ok(found)
        }
    }
}

fn bind(address: &str) -> io::Result<TcpListener> {
    let mut failure = io::Error::other("the host has no address");
    for candidate in candidates(address)? {
        match listen(candidate) {
            Ok(listener) => return Ok(listener),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => return Err(error),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // On Windows this option would let two processes share the port.
    #[cfg(unix)]
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    TcpListener::from_std(socket.into())
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;

    fn server() -> SocketAddr {
        let sick = || async { Err((StatusCode::INTERNAL_SERVER_ERROR, "sick".to_owned())) };
        Routes::default()
            .metrics("/m")
            .check("/up", || async { Ok(()) })
            .check("/down", sick)
            .serve("127.0.0.1:0")
            .unwrap()
    }

    async fn get(address: SocketAddr, path: &str, header: &str) -> String {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(format!("GET {path} HTTP/1.1\r\nconnection: close\r\n{header}\r\n").as_bytes()).await.unwrap();
        let mut reply = Vec::new();
        let _ = stream.read_to_end(&mut reply).await;
        String::from_utf8_lossy(&reply).into()
    }

    #[tokio::test]
    async fn routes_answer_and_other_paths_are_not_found() {
        let address = server();
        for (path, status, body) in [
            ("/up?x", "200", "ok"),
            ("/down", "500", "sick"),
            ("/", "404", "not found"),
            ("/m", "200", "process_start"),
        ] {
            let reply = get(address, path, "").await;
            assert!(reply.starts_with(&format!("HTTP/1.1 {status}")) && reply.contains(body), "{reply}");
        }
        assert!(get(address, "/m", "accept-encoding: br, gzip\r\n").await.contains("content-encoding: gzip"));
    }

    #[tokio::test]
    async fn huge_headers_are_refused_and_idle_clients_cannot_lock_others_out() {
        let address = server();
        assert!(!get(address, "/up", &format!("x: {}\r\n", "y".repeat(2 * MAX_HEADER_BYTES))).await.contains("200 OK"));
        let mut idle = Vec::new();
        for _ in 0..MAX_CONNECTIONS {
            idle.push(TcpStream::connect(address).await.unwrap());
        }
        assert!(get(address, "/up", "").await.ends_with("ok"));
        assert_eq!(idle[0].read(&mut [0]).await.unwrap(), 0, "the oldest connection is closed");
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_connection_is_closed() {
        let mut silent = TcpStream::connect(server()).await.unwrap();
        assert_eq!(silent.read(&mut [0]).await.unwrap(), 0);
    }

    #[test]
    fn addresses_follow_go() {
        let shown = |address| candidates(address).map(|all| format!("{all:?}")).map_err(|error| error.to_string());
        assert_eq!(shown(":80").unwrap(), "[[::]:80, 0.0.0.0:80]");
        assert_eq!(shown("0.0.0.0:80"), shown(":80"));
        assert_eq!(shown("[::1]:80").unwrap(), "[[::1]:80]");
        assert_eq!(shown("8080").unwrap_err(), "expected host:port or :port");
        assert_eq!(shown(":99999").unwrap_err(), "the port must be a number up to 65535");
    }
}
