//! How a CSI call fails.

use std::fmt;

/// A gRPC status code. Drivers can send numbers that have no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Code(pub u32);

macro_rules! codes {
    ($($constant:ident = $number:literal $name:literal,)*) => {
        impl Code {
            $(pub const $constant: Self = Self($number);)*
        }

        /// Go's spelling, which metric labels and events share with upstream.
        impl fmt::Display for Code {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($number => f.write_str($name),)*
                    other => write!(f, "Code({other})"),
                }
            }
        }
    };
}

codes! {
    OK = 0 "OK",
    CANCELED = 1 "Canceled",
    UNKNOWN = 2 "Unknown",
    INVALID_ARGUMENT = 3 "InvalidArgument",
    DEADLINE_EXCEEDED = 4 "DeadlineExceeded",
    NOT_FOUND = 5 "NotFound",
    ALREADY_EXISTS = 6 "AlreadyExists",
    PERMISSION_DENIED = 7 "PermissionDenied",
    RESOURCE_EXHAUSTED = 8 "ResourceExhausted",
    FAILED_PRECONDITION = 9 "FailedPrecondition",
    ABORTED = 10 "Aborted",
    OUT_OF_RANGE = 11 "OutOfRange",
    UNIMPLEMENTED = 12 "Unimplemented",
    INTERNAL = 13 "Internal",
    UNAVAILABLE = 14 "Unavailable",
    DATA_LOSS = 15 "DataLoss",
    UNAUTHENTICATED = 16 "Unauthenticated",
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("rpc error: code = {code} desc = {message}")]
pub struct CallError {
    pub code: Code,
    pub message: String,
    /// False when the code is ours, because no usable answer came.
    answered: bool,
}

impl CallError {
    pub fn answer(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), answered: true }
    }

    pub fn unanswered(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), answered: false }
    }

    /// Whether the driver may still be doing, or may have done, what it was asked.
    pub fn may_be_running(&self) -> bool {
        !self.answered
            || matches!(self.code, Code::CANCELED | Code::DEADLINE_EXCEEDED | Code::UNAVAILABLE | Code::ABORTED)
    }
}
