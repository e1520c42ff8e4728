//! Opens a stream to any kind of address.

use std::io;

use tokio::net::TcpStream;

use super::{Stream, connect_unix};
use crate::driver::Address;

/// Makes one attempt to connect. An absent socket and a busy pipe are errors like any other; the caller tries again.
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
