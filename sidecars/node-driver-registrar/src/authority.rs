//! Rewrites the `:authority` of every request in a client's HTTP/2 stream.
//!
//! The kubelet sends the socket's path there, which the HTTP/2 library refuses before any service can see it. Header
//! compression has state, so every header block of the connection is decoded and encoded again.

use loona_hpack::{Decoder, Encoder};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEAD: usize = 9;
/// HTTP/2's defaults, which the server does not raise.
const MAX_FRAME: usize = 16 * 1024;
const MAX_TABLE: usize = 4096;
/// The largest header block, both compressed and decoded.
const MAX_BLOCK: usize = 16 * 1024;
/// What HTTP/2 counts for each field beside its bytes, and more than a field can grow in our encoding.
const FIELD_OVERHEAD: usize = 32;

const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 0x01;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("the client does not speak HTTP/2")]
    Preface,
    #[error("a frame or header block is too large")]
    TooLarge,
    #[error("a header block is broken off, badly padded or does not decode")]
    Headers,
}

struct Block {
    stream: [u8; 4],
    flags: u8,
    packed: Vec<u8>,
}

pub struct Repairer {
    input: Vec<u8>,
    has_passed_preface: bool,
    unfinished: Option<Block>,
    decoder: Decoder<'static>,
    encoder: Encoder<'static>,
}

impl Default for Repairer {
    fn default() -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(MAX_TABLE);
        Self { input: Vec::new(), has_passed_preface: false, unfinished: None, decoder, encoder: Encoder::new() }
    }
}

impl Repairer {
    pub fn push(&mut self, bytes: &[u8]) {
        self.input.extend_from_slice(bytes);
    }

    /// Returns the next bytes for the server, or `None` once less than a whole frame is left of what was pushed.
    pub fn pop(&mut self) -> Result<Option<Vec<u8>>, Malformed> {
        if !self.has_passed_preface {
            if self.input.iter().zip(PREFACE).any(|(got, expected)| got != expected) {
                return Err(Malformed::Preface);
            }
            self.has_passed_preface = self.input.len() >= PREFACE.len();
            return Ok(self.has_passed_preface.then(|| self.input.drain(..PREFACE.len()).collect()));
        }
        while let Some(&[high, middle, low, kind, flags, ref stream @ ..]) = self.input.first_chunk::<FRAME_HEAD>() {
            let (length, stream) = (usize::from(u16::from_be_bytes([middle, low])), *stream);
            if high != 0 || length > MAX_FRAME {
                return Err(Malformed::TooLarge);
            }
            if self.input.len() < FRAME_HEAD + length {
                break;
            }
            let frame: Vec<u8> = self.input.drain(..FRAME_HEAD + length).collect();
            let payload = &frame[FRAME_HEAD..];
            let block = match (kind, self.unfinished.take()) {
                (HEADERS, None) => {
                    Block { stream, flags, packed: fragment(payload, flags).ok_or(Malformed::Headers)?.into() }
                }
                (CONTINUATION, Some(block)) if block.stream == stream => {
                    Block { packed: [&block.packed, payload].concat(), ..block }
                }
                (CONTINUATION, _) | (_, Some(_)) => return Err(Malformed::Headers),
                (_, None) => return Ok(Some(frame)),
            };
            if block.packed.len() > MAX_BLOCK {
                return Err(Malformed::TooLarge);
            }
            if flags & END_HEADERS != 0 {
                return self.rewrite(&block).map(Some);
            }
            self.unfinished = Some(block);
        }
        Ok(None)
    }

    fn rewrite(&mut self, block: &Block) -> Result<Vec<u8>, Malformed> {
        let (mut fields, mut size) = (Vec::new(), 0_usize);
        let decoded = self.decoder.decode_with_cb(&block.packed, |name, value| {
            let value = if *name == *b":authority" { b"localhost" } else { &*value };
            size = size.saturating_add(name.len() + value.len() + FIELD_OVERHEAD);
            if size <= MAX_BLOCK {
                fields.push((name.to_vec(), value.to_vec()));
            }
        });
        decoded.map_err(|_| Malformed::Headers)?;
        if size > MAX_BLOCK {
            return Err(Malformed::TooLarge);
        }
        let packed = self.encoder.encode(fields.iter().map(|(name, value)| (&name[..], &value[..])));
        let [middle, low] = u16::try_from(packed.len()).map_err(|_| Malformed::TooLarge)?.to_be_bytes();
        Ok([&[0, middle, low, HEADERS, block.flags & END_STREAM | END_HEADERS][..], &block.stream, &packed].concat())
    }
}

/// A HEADERS payload without its padding and priority.
fn fragment(mut payload: &[u8], flags: u8) -> Option<&[u8]> {
    if flags & PADDED != 0 {
        let (padding, rest) = payload.split_first()?;
        payload = rest.get(..rest.len().checked_sub(usize::from(*padding))?)?;
    }
    if flags & PRIORITY == 0 { Some(payload) } else { payload.get(5..) }
}

#[cfg(test)]
mod tests {
    use outrigger_common::testing::seeded;
    use proptest::prelude::*;

    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        [&u32::try_from(payload.len()).unwrap().to_be_bytes()[1..], &[kind, flags, 0, 0, 0, 1], payload].concat()
    }

    /// Everything after the preface, as the server gets it.
    fn repair(frames: &[u8], chunk: usize) -> Result<Vec<Vec<u8>>, Malformed> {
        let (mut repairer, mut pieces) = (Repairer::default(), Vec::new());
        for chunk in [PREFACE, frames].concat().chunks(chunk) {
            repairer.push(chunk);
            while let Some(piece) = repairer.pop()? {
                assert!(piece.len() <= FRAME_HEAD + MAX_FRAME);
                pieces.push(piece);
            }
            assert!(repairer.input.len() < FRAME_HEAD + MAX_FRAME);
        }
        Ok(pieces.split_off(1))
    }

    #[test]
    fn what_is_too_large_or_out_of_order_is_refused() {
        let mut repairer = Repairer::default();
        repairer.push(b"GET / HTTP/1.1");
        assert_eq!(repairer.pop(), Err(Malformed::Preface));

        let open = frame(HEADERS, 0, &[0x82]);
        // One large field in the table, then a hundred one-byte references to it.
        let bomb = [Encoder::new().encode([(&b"x"[..], &[b'y'; 3000][..])]), vec![0xbe; 100]].concat();
        for (frames, expected) in [
            (vec![1, 0, 0, 0, 0, 0, 0, 0, 1], Malformed::TooLarge),
            ([open.clone(), frame(CONTINUATION, 0, &[0x82; MAX_FRAME])].concat(), Malformed::TooLarge),
            (frame(HEADERS, END_HEADERS, &bomb), Malformed::TooLarge),
            ([open, frame(0, 0, b"data")].concat(), Malformed::Headers),
            (frame(CONTINUATION, END_HEADERS, &[]), Malformed::Headers),
            (frame(HEADERS, END_HEADERS | PADDED, &[9, 0x82]), Malformed::Headers),
            (frame(HEADERS, END_HEADERS, &[0x3f, 0xff, 0xff, 0x7f, 0x82]), Malformed::Headers),
        ] {
            assert_eq!(repair(&frames, 1000), Err(expected));
        }
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn every_request_gets_localhost_and_all_else_is_kept(
            requests in prop::collection::vec((any::<Vec<u8>>(), "[a-c]{0,2}", 0..9_u8, any::<prop::sample::Index>()), 1..6),
            chunk in 1..200_usize,
        ) {
            let (mut client, mut server, mut sent) = (Encoder::new(), Decoder::new(), Vec::new());
            for (authority, other, padding, cut) in &requests {
                let packed = client.encode([(&b":authority"[..], &authority[..]), (b"other", other.as_bytes())]);
                let (first, rest) = packed.split_at(cut.index(packed.len()));
                let dressed = [&[*padding][..], &[0; 5], first, &vec![0; usize::from(*padding)]].concat();
                sent.extend([frame(HEADERS, PADDED | PRIORITY | (padding & END_STREAM), &dressed), frame(CONTINUATION, END_HEADERS, rest)]);
                sent.push(frame(0, 0, authority));
            }
            let pieces = repair(&sent.concat(), chunk).unwrap();
            prop_assert_eq!(pieces.len(), 2 * requests.len());
            for ((authority, other, padding, _), received) in requests.iter().zip(pieces.chunks(2)) {
                let packed = &received[0][FRAME_HEAD..];
                prop_assert_eq!(received, [frame(HEADERS, END_HEADERS | (padding & END_STREAM), packed), frame(0, 0, authority)]);
                let expected = [(b":authority".to_vec(), b"localhost".to_vec()), (b"other".to_vec(), other.clone().into_bytes())];
                prop_assert_eq!(server.decode(packed).unwrap(), expected);
            }
        }

        #[test]
        fn any_frames_give_the_same_outcome_however_they_are_cut(
            frames in prop::collection::vec((prop::sample::select(&[0, HEADERS, HEADERS, CONTINUATION][..]), any::<u8>(), any::<Vec<u8>>()), 0..5),
            chunk in 1..50_usize,
        ) {
            let bytes: Vec<u8> = frames.iter().flat_map(|(kind, flags, payload)| frame(*kind, *flags, payload)).collect();
            prop_assert_eq!(repair(&bytes, chunk), repair(&bytes, usize::MAX));
        }
    }
}
