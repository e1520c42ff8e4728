//! Takes the events out of a watch. JSON has one on each line, and protobuf puts its length before each.

use bytes::{Bytes, BytesMut};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::encoded::{Encoded, Format, check_size};
use crate::cluster::{api::error::ApiError, protobuf::Value};

const EVENT_TYPE: u32 = 1;
const EVENT_OBJECT: u32 = 2;
/// In protobuf, an event's object is a message whose one field holds a whole body.
const OBJECT_RAW: u32 = 1;

/// What a watch event says of its object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventType {
    Added,
    Modified,
    Deleted,
    /// The object holds only the version that the watch has reached.
    Bookmark,
    /// The object is a `Status`, and the watch is over.
    Error,
}

pub struct Event {
    pub r#type: EventType,
    format: Format,
    object: Bytes,
}

impl Event {
    pub fn object(&self) -> Encoded<'_> {
        Encoded::bare(self.format, &*self.object)
    }
}

/// Reads one watch.
pub struct WatchDecoder {
    format: Format,
    buffer: BytesMut,
    /// How much of a JSON watch's buffer is known to hold no line end.
    searched: usize,
}

impl WatchDecoder {
    /// For a reply in `format`.
    pub fn new(format: Format) -> Self {
        Self { format, buffer: BytesMut::new(), searched: 0 }
    }

    /// Takes the next piece of the body.
    pub fn feed(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next whole event, if one has arrived.
    pub fn next_event(&mut self) -> Result<Option<Event>, ApiError> {
        match self.format {
            Format::Json => self.next_line(),
            Format::Protobuf => self.next_frame(),
        }
    }

    /// Whether bytes are left after the last whole event.
    pub fn is_inside_event(&self) -> bool {
        !self.buffer.is_empty()
    }

    fn next_line(&mut self) -> Result<Option<Event>, ApiError> {
        #[derive(Deserialize)]
        struct Line<'a> {
            r#type: EventType,
            #[serde(borrow)]
            object: &'a RawValue,
        }
        let Some(length) = memchr::memchr(b'\n', &self.buffer[self.searched..]) else {
            self.searched = self.buffer.len();
            check_size(self.searched)?;
            return Ok(None);
        };
        let line = self.buffer.split_to(self.searched + length + 1).freeze();
        self.searched = 0;
        let Line { r#type, object } = serde_json::from_slice(&line)?;
        Ok(Some(Event { r#type, format: self.format, object: line.slice_ref(object.get().as_bytes()) }))
    }

    fn next_frame(&mut self) -> Result<Option<Event>, ApiError> {
        let Some((length, rest)) = self.buffer.split_first_chunk() else { return Ok(None) };
        let length = u32::from_be_bytes(*length) as usize;
        check_size(length)?;
        if rest.len() < length {
            return Ok(None);
        }
        let frame = self.buffer.split_to(size_of::<u32>() + length).split_off(size_of::<u32>()).freeze();
        let event = Value::Bytes(&frame);
        let object = Encoded::from_body(self.format, event.field(EVENT_OBJECT)?.field(OBJECT_RAW)?.bytes()?)?;
        let r#type = event.field(EVENT_TYPE)?.variant()?;
        Ok(Some(Event { r#type, format: self.format, object: frame.slice_ref(object.bytes()) }))
    }
}
