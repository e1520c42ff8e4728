//! What a store's readers and its informer tell each other.

use http::StatusCode;

use crate::cluster::api::ApiError;

/// Whether a store has been filled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Status {
    /// No list has succeeded or been refused yet.
    #[default]
    Loading,
    /// A list has filled it.
    Ready,
    /// The role may not list the kind.
    Forbidden,
    /// The API server does not serve the kind.
    NotServed,
}

impl Status {
    /// The status that a failed list or watch implies. `None` for a transient error, which leaves the status as it is.
    pub(super) fn after(error: &ApiError) -> Option<Self> {
        match error.code()? {
            StatusCode::FORBIDDEN => Some(Self::Forbidden),
            StatusCode::NOT_FOUND => Some(Self::NotServed),
            _ => None,
        }
    }
}

/// What is asked of the informer.
#[derive(Clone, Copy, Default)]
pub struct Demand {
    /// How many times `sync` has been called. Each call's number is its ticket.
    pub tickets: u64,
    /// The last ticket that a list or a probe has answered.
    pub answered: u64,
    /// A store has joined, or a reply has shown that etcd was restored. Only a full list can fill or repair a store.
    pub needs_list: bool,
    /// A watch has broken, so the store's version must be checked against the API server's.
    pub needs_probe: bool,
    /// A watch has broken since the last list, so no watch can prove the store current. etcd may have been restored
    /// meanwhile and have reached our version again, and a watch from that version would miss the difference.
    pub was_interrupted: bool,
}

/// What the informer has achieved.
#[derive(Clone, Default)]
pub struct Progress {
    pub status: Status,
    /// The store shows every write that finished before this ticket was taken.
    pub synced_ticket: u64,
    /// Why the latest list failed.
    pub failure: Option<ApiError>,
}
