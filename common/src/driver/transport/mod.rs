//! Byte streams to and from local sockets, on every platform.

#[cfg(any(windows, test))]
mod bridge;
mod dial;
mod stream;
#[cfg(unix)]
mod unix;

#[cfg(windows)]
pub use bridge::{Listener, connect as connect_unix};
pub use dial::connect;
pub use stream::{ByteStream, Stream};
#[cfg(unix)]
pub use unix::{Listener, connect as connect_unix};
