//! The API client: kube's requests on our connections, with a rate limit, retries and bounded replies.

mod access;
mod client;
mod connect;
mod discovery;
mod error;
pub mod json_patch;
mod meter;
#[cfg(any(test, feature = "testing"))]
pub mod mock;
mod permissions;
mod rate_limiter;
mod request;
mod reviews;
mod rule;
mod served;
mod share;
mod streaming;
#[cfg(test)]
mod tests;
mod verbs;
mod warnings;
mod wire;

#[cfg(feature = "testing")]
pub use self::wire::{Format, ListDecoder, WatchDecoder};
pub use self::{
    access::{Access, Permission},
    client::Api,
    connect::Credentials,
    error::ApiError,
    rate_limiter::Rate,
    request::{Patch, Selector, Subresource},
    rule::{Need, Rule, Scope, When},
    served::ServedVersion,
    verbs::retry_on_conflict,
    wire::{Encoded, MAX_OBJECT_BYTES},
};
pub(crate) use self::{
    reviews::PermissionOwner,
    share::Share,
    streaming::{Consistency, Page, Watch},
    wire::{Event, EventType},
};
