//! Text from users and drivers, made fit for logs and API objects.

use std::{error::Error, fmt::Write};

/// Returns the longest start of `text` that has at most `limit` bytes and ends between two characters.
pub fn prefix(text: &str, limit: usize) -> &str {
    text.get(..text.floor_char_boundary(limit)).unwrap_or_default()
}

/// Spells `bytes` in lower-case hex.
pub fn hex(bytes: &[u8]) -> String {
    let mut text = String::new();
    for byte in bytes {
        let _ = write!(text, "{byte:02x}");
    }
    text
}

/// Spells an error with its causes, as `outer: inner: root`.
pub fn with_causes(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let cause = cause.to_string();
        // Some libraries print their cause and also return it.
        if !text.contains(&cause) {
            let _ = write!(text, ": {cause}");
        }
    }
    text
}

/// Spells `name` as upstream does in the names of Leases and finalizers.
pub fn sanitize(name: &str) -> String {
    let mut safe: String = name.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    if safe.ends_with('-') {
        safe.push('X');
    }
    safe
}

/// Reads a boolean as Go's `strconv.ParseBool` does.
pub fn parse_bool(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Some(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Some(false),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_never_splits_a_character() {
        assert_eq!([0, 1, 2, 3, 9].map(|limit| prefix("aé!", limit)), ["", "a", "a", "aé", "aé!"]);
    }

    #[test]
    fn sanitizing_keeps_case_and_never_ends_in_a_dash() {
        assert_eq!(["disk.Example.com", "a_b.", "é"].map(sanitize), ["disk-Example-com", "a-b-X", "-X"]);
    }
}
