//! Takes the events out of a JSON watch, which sends one on each line.

use bytes::{Bytes, BytesMut};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::encoded::{Encoded, check_size};
use crate::cluster::api::error::ApiError;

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
    object: Bytes,
}

impl Event {
    pub fn object(&self) -> Encoded<'_> {
        Encoded::json(&*self.object)
    }
}

#[derive(Default)]
pub struct WatchDecoder {
    buffer: BytesMut,
    /// How much of the buffer is known to hold no line end.
    searched: usize,
}

impl WatchDecoder {
    pub fn feed(&mut self, chunk: &[u8]) {
        self.buffer.extend_from_slice(chunk);
    }

    /// The next whole event, if one has arrived.
    pub fn next_event(&mut self) -> Result<Option<Event>, ApiError> {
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
        Ok(Some(Event { r#type, object: line.slice_ref(object.get().as_bytes()) }))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    #[test]
    fn events_come_out_the_same_in_any_chunks_and_any_spelling() {
        let text =
            "{\"type\":\"ADDED\",\"object\":{\"a\":1}}\n {\"object\":{\"a\":2},\"more\":{},\"type\":\"DELETED\"}\r\n";
        for size in 1..text.len() {
            let (mut decoder, mut events) = (WatchDecoder::default(), Vec::new());
            for chunk in text.as_bytes().chunks(size) {
                decoder.feed(chunk);
                while let Some(event) = decoder.next_event().unwrap() {
                    events.push((event.r#type, event.object().decode::<Value>().unwrap()["a"].as_u64().unwrap()));
                }
            }
            assert_eq!(events, [(EventType::Added, 1), (EventType::Deleted, 2)]);
        }
    }
}
