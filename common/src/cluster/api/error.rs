//! How an API request fails.

use http::StatusCode;
use serde::Deserialize;

use crate::text;

#[derive(Clone, Debug, thiserror::Error)]
pub enum ApiError {
    #[error("{message}")]
    Refused { code: StatusCode, reason: String, message: String },
    #[error("no answer from the API server: {0}")]
    Unreachable(String),
    #[error("the API server's reply does not decode: {0}")]
    Undecodable(String),
    #[error("{0:?} is not a valid object name")]
    BadName(String),
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        Self::Undecodable(error.to_string())
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        Self::unreachable(&error)
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    code: u16,
    reason: String,
    message: String,
}

impl ApiError {
    /// From the body of a failed reply, or of an error inside a watch, which has no `code` outside.
    pub(crate) fn from_status(code: Option<StatusCode>, body: &[u8]) -> Self {
        let status: Status = serde_json::from_slice(body).unwrap_or_default();
        let code = code.or(StatusCode::from_u16(status.code).ok()).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let message = if status.message.is_empty() {
            format!("the API server answered {code}: {}", text::prefix(String::from_utf8_lossy(body).trim(), 200))
        } else {
            status.message
        };
        Self::Refused { code, reason: status.reason, message }
    }

    pub(crate) fn unreachable(error: &dyn std::error::Error) -> Self {
        Self::Unreachable(text::with_causes(error))
    }

    pub fn code(&self) -> Option<StatusCode> {
        match self {
            Self::Refused { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub fn is_not_found(&self) -> bool {
        self.code() == Some(StatusCode::NOT_FOUND)
    }

    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(StatusCode::FORBIDDEN)
    }

    /// Forbidden by RBAC, rather than by a quota or an admission rule.
    pub fn lacks_permission(&self) -> bool {
        self.is_forbidden() && matches!(self, Self::Refused { message, .. } if message.contains(" cannot "))
    }

    /// A failed precondition, or a name that is taken.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(StatusCode::CONFLICT)
    }

    /// An invalid object, or a JSON patch whose test failed.
    pub fn is_invalid(&self) -> bool {
        self.code() == Some(StatusCode::UNPROCESSABLE_ENTITY)
    }
}
