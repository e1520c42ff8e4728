//! Takes a list apart as it arrives, so that no more than one of its objects is held at a time.

use super::{
    encoded::{Encoded, Format},
    json_list::JsonList,
    list_meta::ListMeta,
    protobuf_list::ProtobufList,
};
use crate::cluster::api::error::ApiError;

/// Reads one page of a list.
pub struct ListDecoder(Reader);

enum Reader {
    Json(JsonList),
    Protobuf(ProtobufList),
}

impl ListDecoder {
    /// For a reply in `format`.
    pub fn new(format: Format) -> Self {
        Self(match format {
            Format::Json => Reader::Json(JsonList::default()),
            Format::Protobuf => Reader::Protobuf(ProtobufList::default()),
        })
    }

    /// Gives `each` the objects that end in `chunk`. This only finds their ends, and does not check that they decode.
    pub fn feed(&mut self, chunk: &[u8], each: &mut dyn FnMut(&Encoded)) -> Result<(), ApiError> {
        match &mut self.0 {
            Reader::Json(list) => list.feed(chunk, &mut |item| each(&Encoded::json(item))),
            Reader::Protobuf(list) => list.feed(chunk, &mut |item| each(&Encoded::bare(Format::Protobuf, item))),
        }
    }

    /// Fails for a list that was cut short, and for a reply that is no list, which must not pass for an empty one.
    pub fn finish(self) -> Result<ListMeta, ApiError> {
        match self.0 {
            Reader::Json(list) => list.finish(),
            Reader::Protobuf(list) => list.finish(),
        }
    }
}
