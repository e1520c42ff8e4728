//! How a CSI call fails.

use std::fmt;

/// A gRPC status code. Drivers can send numbers that have no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Code(pub u32);

macro_rules! codes {
    ($($constant:ident = $number:literal $name:literal,)*) => {
        impl Code {
            $(
                #[doc = concat!("The code `", $name, "`.")]
                pub const $constant: Self = Self($number);
            )*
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

/// A failed call. It prints as Go's gRPC errors do, because events and statuses quote it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("rpc error: code = {code} desc = {message}")]
pub struct CallError {
    /// The driver's code, or the nearest one if it gave no usable answer.
    pub code: Code,
    /// The driver's text without the request's secrets, or our own reason.
    pub message: String,
    /// False when the code is ours, because no usable answer came.
    answered: bool,
}

/// What a failed call says about the operation that it asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finality {
    /// Nothing is known: the driver may still be doing it, may have done it, or never got the call.
    Open,
    /// The operation has ended in failure. The same call may succeed later.
    Final,
    /// The operation has ended in failure, and the same call is expected to fail again.
    Infeasible,
}

impl CallError {
    /// Makes the error for a status that the driver sent.
    pub fn answer(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), answered: true }
    }

    /// Makes the error for a call that got no usable answer. Such a call is always open.
    pub fn unanswered(code: Code, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), answered: false }
    }

    /// Tells whether the driver may still be doing, or may have done, what it was asked.
    pub fn may_be_running(&self) -> bool {
        !self.answered
            || matches!(self.code, Code::CANCELED | Code::DEADLINE_EXCEEDED | Code::UNAVAILABLE | Code::ABORTED)
    }

    /// Classifies the failure. Whatever [may be running](Self::may_be_running) is open.
    ///
    /// CSI gives some codes another meaning for each call, so the caller names the codes that leave its call open too,
    /// and those that make it infeasible.
    pub fn finality(&self, also_open: &[Code], infeasible: &[Code]) -> Finality {
        if self.may_be_running() || also_open.contains(&self.code) {
            Finality::Open
        } else if infeasible.contains(&self.code) {
            Finality::Infeasible
        } else {
            Finality::Final
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_of_the_driver_can_be_final() {
        let classify = |error: CallError| error.finality(&[Code::RESOURCE_EXHAUSTED], &[Code::OUT_OF_RANGE]);
        for (code, expected) in [
            (Code::ABORTED, Finality::Open),
            (Code::RESOURCE_EXHAUSTED, Finality::Open),
            (Code::OUT_OF_RANGE, Finality::Infeasible),
            (Code::INTERNAL, Finality::Final),
            (Code(42), Finality::Final),
        ] {
            assert_eq!(classify(CallError::answer(code, "")), expected, "{code}");
            assert_eq!(classify(CallError::unanswered(code, "")), Finality::Open, "{code}");
        }
    }
}
