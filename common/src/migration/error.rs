//! Why a volume or a StorageClass does not translate.

/// A field whose value has no translation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{field} {value:?} {problem}")]
pub struct TranslationError {
    /// The field's name, as the Kubernetes API spells it.
    pub field: &'static str,
    pub(super) value: String,
    problem: &'static str,
}

pub type Result<T> = std::result::Result<T, TranslationError>;

pub fn invalid(field: &'static str, value: &str, problem: &'static str) -> TranslationError {
    TranslationError { field, value: value.into(), problem }
}
