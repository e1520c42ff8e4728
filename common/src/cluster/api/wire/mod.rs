//! The encodings of replies. Only these files know that they are JSON, so another encoding joins here alone.

mod encoded;
mod list;
mod watch;

pub use self::{
    encoded::{Encoded, MAX_OBJECT_BYTES, check_size},
    list::ListDecoder,
    watch::{Event, EventType, WatchDecoder},
};
