//! Byte streams to and from local sockets, on every platform.

#[cfg(any(windows, test))]
mod bridge;

use std::io;

#[cfg(windows)]
pub use bridge::{Listener, connect as connect_unix};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
#[cfg(unix)]
pub use unix::{Listener, connect as connect_unix};

use super::Address;

pub trait ByteStream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> ByteStream for T {}

pub type Stream = Box<dyn ByteStream>;

/// One attempt. An absent socket and a busy pipe are errors like any other; the caller tries again.
pub async fn connect(address: &Address) -> io::Result<Stream> {
    match address {
        Address::Unix(path) => connect_unix(path.as_ref()).await,
        Address::Abstract(name) => connect_unix(format!("\0{name}").as_ref()).await,
        Address::Tcp(target) => {
            let target = if target.starts_with(':') { &format!("localhost{target}") } else { target };
            let stream = TcpStream::connect(target).await?;
            stream.set_nodelay(true)?;
            Ok(Box::new(stream))
        }
        #[cfg(windows)]
        Address::Pipe(name) => Ok(Box::new(tokio::net::windows::named_pipe::ClientOptions::new().open(name)?)),
        #[cfg(unix)]
        Address::Pipe(_) => Err(io::ErrorKind::Unsupported.into()),
    }
}

#[cfg(unix)]
mod unix {
    use std::{io, path::Path};

    use tokio::net::{UnixListener, UnixStream};

    use super::Stream;

    pub async fn connect(path: &Path) -> io::Result<Stream> {
        Ok(Box::new(UnixStream::connect(path).await?))
    }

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

        pub async fn accept(&mut self) -> io::Result<Stream> {
            Ok(Box::new(self.0.accept().await?.0))
        }
    }
}
