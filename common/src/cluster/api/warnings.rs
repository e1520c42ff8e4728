//! Logs the API server's `Warning` headers, which tell of deprecated APIs, unknown fields and admission policies.

use http::{HeaderMap, header};
use parking_lot::Mutex;

use super::access::Permission;
use crate::{retry::LastError, text};

/// A warning may name its object, so there may be as many as there are requests.
const MAX_WARNINGS: usize = 100;
const MAX_TEXT: usize = 1024;

pub struct Warnings(Mutex<LastError>);

impl Warnings {
    pub fn new() -> Self {
        Self(Mutex::new(LastError::remembering(MAX_WARNINGS)))
    }

    /// Logs each warning that has not come before.
    pub fn report(&self, permission: &Permission, headers: &HeaderMap) {
        for value in headers.get_all(header::WARNING) {
            let warning = text_of(&String::from_utf8_lossy(value.as_bytes()));
            if self.0.lock().is_new(&warning) {
                let warning = text::prefix(&warning, MAX_TEXT);
                tracing::warn!(
                    verb = permission.verb,
                    resource = permission.resource,
                    warning,
                    "The API server sent a warning"
                );
            }
        }
    }
}

/// The API server writes `299 - "text"`. Any other form is kept whole.
fn text_of(value: &str) -> String {
    let quoted = value.strip_prefix("299 - ").and_then(|quoted| serde_json::from_str(quoted).ok());
    quoted.unwrap_or_else(|| value.into())
}
