//! What can be wrong with a command line.

/// Why a command line was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it all")]
pub enum Error {
    #[error("unknown flag --{name}{}", did_you_mean("--", .suggestion.as_deref()))]
    Unknown { name: String, suggestion: Option<String> },
    #[error("flag --{0} needs a value")]
    MissingValue(String),
    #[error("invalid value {value:?} for --{name}: {reason}")]
    BadValue { name: &'static str, value: String, reason: String },
    #[error("{0:?} is not a well-formed flag")]
    Malformed(String),
    #[error("it would print its version or its help, and exit")]
    OnlyPrints,
}

/// Returns the known name nearest to a misspelt one, if any is near.
pub(super) fn nearest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let wrong = wrong.to_lowercase();
    known
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&wrong, &name.to_lowercase()), name))
        .filter(|(likeness, _)| *likeness > 0.85)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name.to_owned())
}

pub(super) fn did_you_mean(dashes: &str, suggestion: Option<&str>) -> String {
    suggestion.map(|name| format!("; did you mean {dashes}{name}?")).unwrap_or_default()
}
