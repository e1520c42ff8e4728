//! The API server.

mod object;
mod patch;
mod request;
mod server;
mod store;
mod watch;

pub use self::{
    object::{Kind, NAMESPACE, Object, State},
    request::{Request, Verb},
    server::{Response, failure, serve, serve_unstored},
    store::Store,
    watch::Watch,
};
