//! Finds the objects in a protobuf list: a prefix, then an envelope whose `raw` field holds `metadata` and `items`.

use bytes::{Buf, BytesMut};
use prost::encoding::{WireType, decode_key, decode_varint};

use super::{
    encoded::{ENVELOPE_RAW, PREFIX, check_size},
    list_meta::ListMeta,
};
use crate::cluster::{
    ResourceVersion,
    api::error::ApiError,
    protobuf::{Decode, Value},
};

const ENVELOPE_TYPE: u32 = 1;
const TYPE_KIND: u32 = 2;
const LIST_METADATA: u32 = 1;
const LIST_ITEMS: u32 = 2;
/// A key and a length are two varints, of up to ten bytes each.
const MAX_HEADER_BYTES: usize = 20;

#[derive(Default)]
pub struct ProtobufList {
    /// The start of a field that the last chunk did not finish.
    buffer: BytesMut,
    has_prefix: bool,
    /// How much of the envelope's `raw` field is still to come. Zero outside it.
    left_in_raw: usize,
    has_list_kind: bool,
    meta: ListMeta,
}

/// The header of a field, which tells how much content follows.
struct FieldHeader {
    tag: u32,
    header_size: usize,
    content_size: usize,
}

impl ProtobufList {
    pub fn feed(&mut self, chunk: &[u8], each: &mut dyn FnMut(&[u8])) -> Result<(), ApiError> {
        self.buffer.extend_from_slice(chunk);
        if !self.has_prefix {
            if self.buffer.len() < PREFIX.len() {
                return Ok(());
            }
            if self.buffer.split_to(PREFIX.len()) != PREFIX {
                return Err(malformed("lacks its prefix"));
            }
            self.has_prefix = true;
        }
        while let Some(FieldHeader { tag, header_size, content_size }) = read_field_header(&self.buffer)? {
            let is_in_raw = self.left_in_raw > 0;
            if !is_in_raw && tag == ENVELOPE_RAW {
                self.left_in_raw = content_size;
                self.buffer.advance(header_size);
                continue;
            }
            check_size(content_size)?;
            let end = header_size + content_size;
            if is_in_raw && end > self.left_in_raw {
                return Err(malformed("has a field that overruns it"));
            }
            let Some(content) = self.buffer.get(header_size..end) else { break };
            match (is_in_raw, tag) {
                (false, ENVELOPE_TYPE) => {
                    self.has_list_kind = Value::Bytes(content).field(TYPE_KIND)?.bytes()?.ends_with(b"List");
                }
                (true, LIST_METADATA) => self.meta = ListMeta::decode(Value::Bytes(content))?,
                (true, LIST_ITEMS) => each(content),
                _ => {}
            }
            self.left_in_raw = self.left_in_raw.saturating_sub(end);
            self.buffer.advance(end);
        }
        Ok(())
    }

    pub fn finish(self) -> Result<ListMeta, ApiError> {
        if self.left_in_raw > 0 || !self.buffer.is_empty() {
            return Err(malformed("was cut short"));
        }
        if !self.has_list_kind || self.meta.resource_version == ResourceVersion::default() {
            return Err(malformed("lacks its kind or its resourceVersion"));
        }
        Ok(self.meta)
    }
}

/// `None` until the whole header has arrived. A field that holds a number counts as a header with no content.
fn read_field_header(buffer: &[u8]) -> Result<Option<FieldHeader>, ApiError> {
    let mut rest = buffer;
    let (tag, content_size) = match decode_key(&mut rest).and_then(|key| Ok((key, decode_varint(&mut rest)?))) {
        Ok(((tag, WireType::LengthDelimited), length)) => (tag, length.try_into().unwrap_or(usize::MAX)),
        // The known fields are all messages, so only a newer one may be a number.
        Ok(((tag, WireType::Varint), _)) if tag > LIST_ITEMS => (tag, 0),
        Err(_) if buffer.len() < MAX_HEADER_BYTES => return Ok(None),
        Ok(_) | Err(_) => return Err(malformed("has a malformed field")),
    };
    Ok(Some(FieldHeader { tag, header_size: buffer.len() - rest.len(), content_size }))
}

fn malformed(problem: &str) -> ApiError {
    ApiError::Undecodable(format!("the protobuf list {problem}"))
}
