//! Finds the API server and logs in to it. kube reads the configuration and does the login; the connections are ours.

mod connector;
mod credentials;
mod errors;
mod keys;
mod kubeconfig;
mod login;
mod proxy;
mod session;
#[cfg(test)]
mod tests;
mod transport;

pub use self::{
    credentials::Credentials,
    transport::{Channel, Transport},
};
