//! A hash that stays the same between releases, for names and keys that are stored.

use std::fmt::Write;

/// The first half of a SHA-256, in hex.
pub fn digest(bytes: &[u8]) -> String {
    let hash = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes);
    let mut hex = String::new();
    for byte in hash.as_ref().iter().take(16) {
        let _ = write!(hex, "{byte:02x}");
    }
    hex
}
