//! What has been read of a cluster, and the reading of more on demand.

mod load;
mod pod;
mod records;
mod store;
mod view;

pub use self::{
    load::{Loader, Unread},
    pod::Pod,
    records::*,
    store::{Cluster, Read},
    view::{Lookup, View},
};
