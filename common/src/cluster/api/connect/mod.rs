//! Finding the API server, and proving who we are to it.

mod buffered;
mod credentials;
mod kubeconfig;
mod plugin;
mod proxy;
mod tls;
mod token_file;
mod transport;
mod yaml;

pub use self::credentials::{Config, Credentials};
pub(super) use self::transport::Transport;
