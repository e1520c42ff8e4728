//! Finds the objects in a JSON list.

use serde::{Deserialize, de::IgnoredAny};

use super::{encoded::check_size, list_meta::ListMeta};
use crate::cluster::api::error::ApiError;

/// The nesting inside a list's `items`.
const IN_ITEMS: usize = 2;

#[derive(Default)]
pub struct JsonList {
    /// The list with an empty `items`.
    envelope: Vec<u8>,
    /// The start of an object that the last chunk did not finish.
    partial_item: Vec<u8>,
    depth: usize,
    /// Whether the top-level field that is being read is an array, which only `items` is.
    in_array: bool,
    in_string: bool,
    is_escaped: bool,
}

impl JsonList {
    pub fn feed(&mut self, chunk: &[u8], each: &mut dyn FnMut(&[u8])) -> Result<(), ApiError> {
        let in_item = |this: &Self| this.in_array && this.depth > IN_ITEMS;
        let (mut start, mut at) = (0, 0);
        while at < chunk.len() {
            if in_item(self) {
                at += self.skip_item(&chunk[at..]);
                if !in_item(self) && self.partial_item.is_empty() {
                    each(&chunk[start..at]);
                } else if !in_item(self) {
                    self.partial_item.extend_from_slice(&chunk[start..at]);
                    each(&std::mem::take(&mut self.partial_item));
                }
                continue;
            }
            let (byte, was_between_items) = (chunk[at], self.in_array && self.depth == IN_ITEMS);
            self.step(byte);
            if self.depth < IN_ITEMS {
                self.in_array = false;
            } else if self.depth == IN_ITEMS && byte == b'[' && !self.in_string {
                self.in_array = true;
            }
            if !was_between_items || !self.in_array {
                self.envelope.push(byte);
            }
            (start, at) = (at, at + 1);
        }
        if in_item(self) {
            self.partial_item.extend_from_slice(&chunk[start..]);
        }
        check_size(self.partial_item.len().max(self.envelope.len()))
    }

    pub fn finish(self) -> Result<ListMeta, ApiError> {
        #[derive(Deserialize)]
        struct Envelope {
            metadata: ListMeta,
            #[serde(rename = "items")]
            _items: IgnoredAny,
        }
        Ok(serde_json::from_slice::<Envelope>(&self.envelope)?.metadata)
    }

    /// Gives how many of `bytes` belong to the open object.
    fn skip_item(&mut self, bytes: &[u8]) -> usize {
        let mut taken = 0;
        while taken < bytes.len() && self.depth > IN_ITEMS {
            self.step(bytes[taken]);
            taken += 1;
        }
        taken
    }

    #[expect(clippy::inline_always, reason = "it runs for each byte, and a build for size would make it a call")]
    #[inline(always)]
    fn step(&mut self, byte: u8) {
        if self.in_string {
            self.in_string = byte != b'"' || self.is_escaped;
            self.is_escaped = byte == b'\\' && !self.is_escaped;
            return;
        }
        match byte {
            b'"' => self.in_string = true,
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::ResourceVersion;

    fn split(text: &[u8], chunk: usize) -> (Vec<Value>, Result<ListMeta, ApiError>) {
        let (mut items, mut found) = (JsonList::default(), Vec::new());
        for chunk in text.chunks(chunk) {
            items.feed(chunk, &mut |item| found.push(serde_json::from_slice(item).unwrap_or_default())).unwrap();
        }
        (found, items.finish())
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn any_list_in_any_chunks_gives_its_items_and_a_cut_one_fails(
            texts in prop::collection::vec(r#"[\[\]{}"\\,é ]{0,6}"#, 0..5),
            chunk in 1..200_usize,
            is_pretty: bool,
            cut: prop::sample::Index,
        ) {
            let items: Vec<_> = texts.iter().map(|text| json!({text: [{"a": text}, []]})).collect();
            let token = texts.concat();
            let metadata = json!({"resourceVersion": "7", "continue": token, "more": [{}]});
            let list = json!({"a": {"b": [{}]}, "items": items, "kind": token, "metadata": metadata});
            let text = if is_pretty { format!("{list:#}") } else { list.to_string() };
            let (found, meta) = split(text.as_bytes(), chunk);
            prop_assert_eq!((found, meta.unwrap()), (items, ListMeta { resource_version: ResourceVersion(7), r#continue: token, remaining_item_count: None }));
            prop_assert!(split(&text.as_bytes()[..cut.index(text.len())], chunk).1.is_err());
        }

        #[test]
        fn nonsense_is_no_list(text in r#"[\[\]{}"\\,:a]{0,30}"#, chunk in 1..9_usize) {
            prop_assert!(split(text.as_bytes(), chunk).1.is_err());
        }
    }
}
