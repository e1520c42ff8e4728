//! What an informer needs of each store, whatever the type of its records.

use super::progress::Progress;
use crate::cluster::{
    ResourceVersion,
    api::{ApiError, Encoded, Event},
};

/// Each method is that of the store's table, with the store's reducer before it and its listener after it. One that takes
/// an object fails only if not even the name and the version decode.
pub trait Subscriber: Send + Sync {
    fn begin_list(&self);

    fn apply_list_item(&self, object: &Encoded) -> Result<(), ApiError>;

    fn end_list(&self, version: ResourceVersion);

    fn apply_event(&self, event: &Event) -> Result<(), ApiError>;

    fn begin_replacement(&self) -> Box<dyn Replacement + '_>;

    fn position(&self) -> ResourceVersion;

    fn complete(&self) -> ResourceVersion;

    fn newest_seen(&self) -> ResourceVersion;

    /// Changes what the store's readers wait for.
    fn report(&self, update: &dyn Fn(&mut Progress));

    fn drop_listener(&self);
}

/// The objects of a probe. They are reduced as they arrive, and applied only if they prove to be the whole kind.
pub trait Replacement: Send {
    fn add(&mut self, object: &Encoded);

    fn apply(self: Box<Self>, version: ResourceVersion) -> Result<(), ApiError>;
}
