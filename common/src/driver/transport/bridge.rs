//! `AF_UNIX` for Windows, where tokio has none: blocking sockets on threads, joined to async pipes.
//!
//! Only portable socket calls are used, so the tests run this same code on Linux.

use std::{
    io::{self, Read, Write},
    net::Shutdown,
    path::Path,
    sync::Arc,
    thread,
    time::Duration,
};

use socket2::{Domain, SockAddr, Socket, Type};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    runtime::Handle,
    sync::mpsc,
};

use super::Stream;

const BUFFER: usize = 16 * 1024;
/// No portable call interrupts a blocked `accept`, so the listener polls.
const ACCEPT_POLL: Duration = Duration::from_millis(20);

/// Connects to the Unix socket at `path`.
pub async fn connect(path: &Path) -> io::Result<Stream> {
    let address = SockAddr::unix(path)?;
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    let socket = tokio::task::spawn_blocking(move || socket.connect(&address).map(|()| socket)).await??;
    bridge(socket)
}

/// A listening Unix socket. Its file stays when it is dropped.
pub struct Listener(mpsc::Receiver<io::Result<Socket>>);

impl Listener {
    /// Makes a socket at `path`, with the permissions that its folder gives.
    pub fn bind(path: &Path) -> io::Result<Self> {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.bind(&SockAddr::unix(path)?)?;
        socket.listen(128)?;
        socket.set_nonblocking(true)?;
        let (sender, receiver) = mpsc::channel(1);
        spawn(move || {
            while !sender.is_closed() {
                match socket.accept() {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => thread::sleep(ACCEPT_POLL),
                    accepted => drop(sender.blocking_send(accepted.map(|(socket, _)| socket))),
                }
            }
        })?;
        Ok(Self(receiver))
    }

    /// Waits for the next connection.
    pub async fn accept(&mut self) -> io::Result<Stream> {
        let socket = self.0.recv().await.ok_or(io::ErrorKind::BrokenPipe)??;
        // On Windows it inherits the listener's mode.
        socket.set_nonblocking(false)?;
        bridge(socket)
    }
}

fn bridge(socket: Socket) -> io::Result<Stream> {
    let (near, far) = tokio::io::duplex(BUFFER);
    let (mut outgoing, mut incoming) = tokio::io::split(far);
    let (socket, runtime) = (Arc::new(socket), Handle::current());

    let (writer, writer_runtime) = (socket.clone(), runtime.clone());
    spawn(move || {
        let mut buffer = vec![0; BUFFER];
        while let Ok(length @ 1..) = writer_runtime.block_on(outgoing.read(&mut buffer)) {
            if (&*writer).write_all(&buffer[..length]).is_err() {
                break;
            }
        }
        // HTTP/2 never half-closes, and this frees the reading thread.
        let _ = writer.shutdown(Shutdown::Both);
    })?;
    spawn(move || {
        let mut buffer = vec![0; BUFFER];
        while let Ok(length @ 1..) = (&*socket).read(&mut buffer) {
            if runtime.block_on(incoming.write_all(&buffer[..length])).is_err() {
                break;
            }
        }
        let _ = runtime.block_on(incoming.shutdown());
    })?;
    Ok(Box::new(near))
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().stack_size(128 * 1024).spawn(work).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn pair() -> (Stream, Stream) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("s");
        assert!(connect(&path).await.is_err(), "nothing listens yet");
        let mut listener = Listener::bind(&path).unwrap();
        (connect(&path).await.unwrap(), listener.accept().await.unwrap())
    }

    #[tokio::test]
    async fn more_than_any_buffer_holds_crosses_both_ways_at_once() {
        let (client, server) = pair().await;
        tokio::spawn(async {
            let (mut from, mut to) = tokio::io::split(server);
            tokio::io::copy(&mut from, &mut to).await
        });
        let sent: Vec<u8> = (0..=250).cycle().take(4 << 20).collect();
        let mut echoed = vec![0; sent.len()];
        let (mut from, mut to) = tokio::io::split(client);
        tokio::try_join!(to.write_all(&sent), from.read_exact(&mut echoed)).unwrap();
        assert!(sent == echoed);
    }

    #[tokio::test]
    async fn dropping_one_end_delivers_its_last_bytes_and_ends_the_other() {
        let (mut client, mut server) = pair().await;
        client.write_all(b"bye").await.unwrap();
        drop(client);
        let mut received = Vec::new();
        server.read_to_end(&mut received).await.unwrap();
        assert_eq!(received, b"bye");
    }
}
