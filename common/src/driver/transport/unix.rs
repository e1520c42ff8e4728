//! Unix sockets, on the platforms where tokio has them.

use std::{io, path::Path};

use tokio::net::{UnixListener, UnixStream};

use super::Stream;

/// Connects to the Unix socket at `path`.
pub async fn connect(path: &Path) -> io::Result<Stream> {
    Ok(Box::new(UnixStream::connect(path).await?))
}

/// A listening Unix socket. Its file stays when it is dropped.
pub struct Listener(UnixListener);

impl Listener {
    /// Makes a socket that only its owner can ever have opened.
    pub fn bind(path: &Path) -> io::Result<Self> {
        // The mask is the whole process's, but no other thread makes files.
        let usual = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
        let listener = UnixListener::bind(path);
        rustix::process::umask(usual);
        listener.map(Self)
    }

    /// Waits for the next connection.
    pub async fn accept(&mut self) -> io::Result<Stream> {
        Ok(Box::new(self.0.accept().await?.0))
    }
}
