//! A hash that stays the same between releases, for names and keys that are stored.

use outrigger_common::text;

/// The first half of a SHA-256, in hex.
pub fn digest(bytes: &[u8]) -> String {
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    text::hex(&hash.as_ref()[..16])
}
