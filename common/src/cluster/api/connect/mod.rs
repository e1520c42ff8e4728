//! Finds the API server and logs in to it. kube builds TLS and the headers; the connections are ours.

mod connector;
mod credentials;
mod errors;
mod exec;
mod files;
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
