//! How an API request fails.

use http::StatusCode;
use kube::core::{Status, response::reason};

use super::access::Permission;
use crate::{cluster::protobuf, text};

/// Why an API request gave no usable answer.
#[derive(Clone, Debug, thiserror::Error)]
pub enum ApiError {
    /// The API server, or a gateway in front of it, answered with an error.
    #[error("{}", .0.message)]
    Status(Box<Status>),
    /// The API server says that the very object which the request named does not exist.
    #[error("{}", .0.message)]
    NotFound(Box<Status>),
    /// RBAC refused the request, as opposed to a quota or an admission policy.
    #[error("{}", .0.message)]
    MissingPermission(Box<Status>),
    /// No whole answer came, so a write may or may not have happened.
    #[error("no answer from the API server: {0}")]
    Unreachable(String),
    /// The answer is not what was asked for, or is past a limit.
    #[error("the API server's reply does not decode: {0}")]
    Undecodable(String),
    /// The request could not be built, usually for a name that no object can have.
    #[error("cannot build the request: {0}")]
    BadRequest(String),
}

impl From<serde_json::Error> for ApiError {
    fn from(error: serde_json::Error) -> Self {
        Self::Undecodable(error.to_string())
    }
}

impl From<protobuf::Error> for ApiError {
    fn from(error: protobuf::Error) -> Self {
        Self::Undecodable(error.to_string())
    }
}

impl From<kube::core::request::Error> for ApiError {
    fn from(error: kube::core::request::Error) -> Self {
        Self::BadRequest(error.to_string())
    }
}

impl From<kube::Error> for ApiError {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Status(status),
            kube::Error::SerdeError(error) => error.into(),
            kube::Error::Service(error) => match error.downcast::<Self>() {
                Ok(ours) => *ours,
                Err(other) => Self::unreachable(&*other),
            },
            other => Self::unreachable(&other),
        }
    }
}

impl ApiError {
    /// Reads a failed reply to a request that needed `rule`, and that named the object `name`, if any. `status` is
    /// what its `body` decodes to.
    pub(super) fn from_reply(
        code: StatusCode,
        status: Option<Status>,
        body: &[u8],
        permission: &Permission,
        name: &str,
    ) -> Self {
        let mut status = Box::new(status.unwrap_or_default());
        status.code = code.as_u16();
        if status.message.is_empty() {
            let body = String::from_utf8_lossy(body);
            status.message = format!("the API server answered {code}: {}", text::prefix(body.trim(), 200));
        }
        match code {
            StatusCode::NOT_FOUND if names_missing_object(&status, permission, name) => Self::NotFound(status),
            StatusCode::FORBIDDEN if is_from_authorizer(&status.message, permission) => Self::MissingPermission(status),
            _ => Self::Status(status),
        }
    }

    pub(crate) fn unreachable(error: &dyn std::error::Error) -> Self {
        Self::Unreachable(text::with_causes(error))
    }

    /// The HTTP status, if an error was answered.
    pub fn code(&self) -> Option<StatusCode> {
        match self {
            Self::Status(status) | Self::NotFound(status) | Self::MissingPermission(status) => {
                StatusCode::from_u16(status.code).ok()
            }
            Self::Unreachable(_) | Self::Undecodable(_) | Self::BadRequest(_) => None,
        }
    }

    /// Whether the object that the request named is gone. A gateway's 404, or one for a whole kind, does not show that.
    pub fn is_not_found(&self) -> bool {
        matches!(self, Self::NotFound(_))
    }

    /// Whether the request was refused, by whatever rule.
    pub fn is_forbidden(&self) -> bool {
        self.code() == Some(StatusCode::FORBIDDEN)
    }

    /// Whether the role lacks a permission for the request.
    pub fn lacks_permission(&self) -> bool {
        matches!(self, Self::MissingPermission(_))
    }

    /// Whether a precondition failed, or the name is taken.
    pub fn is_conflict(&self) -> bool {
        self.code() == Some(StatusCode::CONFLICT)
    }

    /// Whether the object is invalid, or a JSON patch's test failed.
    pub fn is_invalid(&self) -> bool {
        self.code() == Some(StatusCode::UNPROCESSABLE_ENTITY)
    }
}

/// An admission policy whose parameter object is missing also answers `NotFound`, but with that object's name.
fn names_missing_object(status: &Status, permission: &Permission, name: &str) -> bool {
    let Some(details) = &status.details else { return false };
    status.reason == reason::NOT_FOUND
        && !name.is_empty()
        && (details.name.as_str(), details.group.as_str(), details.kind.as_str())
            == (name, &permission.group, permission.plural())
}

/// Authorization and admission both answer `Forbidden`, and only the fixed start of the message tells them apart:
/// `leases.coordination.k8s.io "a" is forbidden: User "b" cannot get resource "leases" in API group ...`.
fn is_from_authorizer(message: &str, permission: &Permission) -> bool {
    let Some((subject, reason)) = message.split_once(" is forbidden: ") else { return false };
    subject.starts_with(permission.plural())
        && reason.starts_with("User \"")
        && reason.contains(&format!("\" cannot {} resource \"{}\"", permission.verb, permission.resource))
}
