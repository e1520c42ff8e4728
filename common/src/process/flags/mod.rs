//! Command lines in Go's grammar.
//!
//! A binary describes its flags once, in a function that builds its options from [`Flags`]. That function runs twice:
//! first to learn which flags exist and which take a value, then to read them.

mod gates;
mod grammar;
mod values;

use std::{ffi::OsString, fmt::Write};

pub use gates::{Gate, Gates};
pub use grammar::StrayWord;
pub use values::{Limit, Value};

use super::Program;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("unknown flag --{name}{}", did_you_mean("--", .suggestion.as_deref()))]
    Unknown { name: String, suggestion: Option<String> },
    #[error("flag --{0} needs a value")]
    MissingValue(String),
    #[error("invalid value {value:?} for --{name}: {reason}")]
    BadValue { name: &'static str, value: String, reason: String },
    #[error("{0:?} is not a well-formed flag")]
    Malformed(String),
}

pub enum Parsed<O> {
    Run { options: O, warnings: Vec<String> },
    Help(String),
}

struct Definition {
    group: &'static str,
    name: &'static str,
    /// What the value is called in the help; none for a switch.
    placeholder: Option<&'static str>,
    default: String,
    help: String,
}

#[derive(Default)]
pub struct Flags {
    group: &'static str,
    definitions: Vec<Definition>,
    given: Vec<(&'static str, String)>,
    warnings: Vec<String>,
    error: Option<Error>,
}

impl Flags {
    /// Sets the help heading of the flags that follow.
    pub fn group(&mut self, heading: &'static str) {
        self.group = heading;
    }

    /// Defines a flag and gives its value.
    pub fn get<T: Value>(&mut self, name: &'static str, default: T, help: &str) -> T {
        let (group, placeholder) = (self.group, T::PLACEHOLDER);
        self.definitions.push(Definition { group, name, placeholder, default: default.show(), help: help.into() });
        let mut value = default;
        for (_, text) in self.given.iter().filter(|(given, _)| *given == name) {
            if let Err(reason) = value.apply(text) {
                self.error.get_or_insert(Error::BadValue { name, value: text.clone(), reason });
            }
        }
        value
    }

    /// A string flag that is empty by default.
    pub fn text(&mut self, name: &'static str, help: &str) -> Option<String> {
        Some(self.get(name, String::new(), help)).filter(|text| !text.is_empty())
    }

    /// Defines a flag that upstream has and that changes nothing here. Those given for one reason share a warning.
    pub fn without_effect<T: Value>(&mut self, name: &'static str, default: T, because: &str) -> T {
        if self.was_given(name) {
            let ending = format!(" has no effect: {because}");
            match self.warnings.iter_mut().find(|warning| warning.ends_with(&ending)) {
                Some(same_reason) => *same_reason = format!("--{name}, like {same_reason}"),
                None => self.warn(format!("--{name}{ending}")),
            }
        }
        self.get(name, default, &format!("No effect: {because}."))
    }

    pub fn was_given(&self, name: &str) -> bool {
        self.given.iter().any(|(given, _)| *given == name)
    }

    /// Leaves a message for the log, which is not open yet.
    pub fn warn(&mut self, message: String) {
        self.warnings.push(message);
    }

    fn help(&self, program: &Program) -> String {
        let mut text = format!("{}\n\nUsage: {} [flags]\n", program.about, program.name);
        let mut groups: Vec<&str> = Vec::new();
        for Definition { group, .. } in &self.definitions {
            if !groups.contains(group) {
                groups.push(group);
            }
        }
        for group in groups {
            let _ = writeln!(text, "\n{group}:");
            for flag in self.definitions.iter().filter(|flag| flag.group == group) {
                let value = flag.placeholder.map(|placeholder| format!(" {placeholder}")).unwrap_or_default();
                let default = match flag.default.as_str() {
                    "" | "false" => String::new(),
                    default => format!(" (default {default})"),
                };
                let help = flag.help.replace('\n', "\n      ");
                let _ = writeln!(text, "  --{}{value}{default}\n      {help}", flag.name);
            }
        }
        text + "\nFlags take one dash or two. Turn a switch off with --name=false."
    }
}

pub fn parse<O>(
    program: &Program,
    arguments: impl IntoIterator<Item = impl Into<OsString>>,
    read: impl Fn(&mut Flags) -> O,
) -> Result<Parsed<O>, Error> {
    let words = arguments
        .into_iter()
        .map(|word| word.into().into_string().map_err(|word| Error::Malformed(word.display().to_string())))
        .collect::<Result<Vec<_>, _>>()?;
    let mut survey = Flags::default();
    read(&mut survey);
    let Some(line) = grammar::split(&words, &survey.definitions, program.stray_word)? else {
        return Ok(Parsed::Help(survey.help(program)));
    };
    let mut flags = Flags { given: line.flags, warnings: line.warnings, ..Flags::default() };
    let options = read(&mut flags);
    flags.error.map_or(Ok(Parsed::Run { options, warnings: flags.warnings }), Err)
}

/// The known name nearest to a misspelt one, if any is near.
fn nearest<'a>(wrong: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let wrong = wrong.to_lowercase();
    known
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&wrong, &name.to_lowercase()), name))
        .filter(|(likeness, _)| *likeness > 0.85)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name.to_owned())
}

fn did_you_mean(dashes: &str, suggestion: Option<&str>) -> String {
    suggestion.map(|name| format!("; did you mean {dashes}{name}?")).unwrap_or_default()
}

#[cfg(test)]
mod tests;
