//! The encodings of replies: JSON, and protobuf for the built-in kinds.

mod encoded;
mod json_list;
mod list;
mod list_meta;
mod protobuf_list;
mod status;
#[cfg(test)]
mod tests;
mod watch;

pub use self::{
    encoded::{Encoded, Format, MAX_OBJECT_BYTES, check_size},
    list::ListDecoder,
    watch::{Event, EventType, WatchDecoder},
};
