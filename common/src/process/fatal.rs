//! The error that ends a program.

/// An error that ends the process, with the exit code that upstream gives it.
#[derive(Debug)]
pub struct Fatal {
    pub(super) code: u8,
    error: anyhow::Error,
}

impl Fatal {
    /// Ends the process with `code`. An error that is converted with `?` ends it with 1.
    pub fn with_code(code: u8, error: impl Into<anyhow::Error>) -> Self {
        Self { code, error: error.into() }
    }

    /// The error, or one of its causes, if that is an `E`.
    pub fn cause<E: std::error::Error + 'static>(&self) -> Option<&E> {
        self.error.chain().find_map(|cause| cause.downcast_ref())
    }
}

impl std::fmt::Display for Fatal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&crate::text::with_causes(&*self.error))
    }
}

impl<E: Into<anyhow::Error>> From<E> for Fatal {
    fn from(error: E) -> Self {
        Self::with_code(1, error)
    }
}
