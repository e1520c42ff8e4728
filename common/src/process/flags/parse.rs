//! Reads a whole command line.

use std::ffi::OsString;

use super::{Flags, StrayWord, error::Error, grammar};

/// What a valid command line asks for.
pub(in crate::process) enum Parsed<O> {
    Run {
        options: O,
        /// One for each argument that is passed over.
        ignored: Vec<String>,
        /// Those, and all others.
        warnings: Vec<String>,
    },
    Help(String),
}

/// Builds the options with `read`. The help begins with `usage`.
pub(in crate::process) fn parse<O>(
    usage: &str,
    stray_word: StrayWord,
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
    read: impl Fn(&mut Flags) -> O,
) -> Result<Parsed<O>, Error> {
    let words = arguments
        .into_iter()
        .map(|word| word.into().into_string().map_err(|word| Error::Malformed(word.display().to_string())))
        .collect::<Result<Vec<_>, _>>()?;
    let mut survey = Flags::default();
    read(&mut survey);
    let Some(line) = grammar::split(&words, &survey.definitions, stray_word)? else {
        return Ok(Parsed::Help(survey.help(usage)));
    };
    let mut flags = Flags::new(line.flags, line.warnings.clone());
    let options = read(&mut flags);
    flags.error.map_or(Ok(Parsed::Run { options, ignored: line.warnings, warnings: flags.warnings }), Err)
}

/// Gives the options and the warnings of a command line in a test. None if the line is refused or asks for help.
#[cfg(feature = "testing")]
pub fn parse_line<O>(line: &str, read: impl Fn(&mut Flags) -> O) -> Option<(O, Vec<String>)> {
    match parse("", StrayWord::EndsFlags, line.split_whitespace(), read) {
        Ok(Parsed::Run { options, warnings, .. }) => Some((options, warnings)),
        Ok(Parsed::Help(_)) | Err(_) => None,
    }
}
