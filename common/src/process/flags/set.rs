//! The flags that a program defines, with the values that it was given.

use std::fmt::Write;

use super::{Value, error::Error};

pub(super) struct Definition {
    group: &'static str,
    pub(super) name: &'static str,
    /// What the value is called in the help; none for a switch.
    pub(super) placeholder: Option<&'static str>,
    default: String,
    help: String,
}

/// Defines flags and returns their values, one call for each flag.
#[derive(Default)]
pub struct Flags {
    group: &'static str,
    pub(super) definitions: Vec<Definition>,
    given: Vec<(&'static str, String)>,
    pub(super) warnings: Vec<String>,
    pub(super) error: Option<Error>,
}

impl Flags {
    pub(super) fn new(given: Vec<(&'static str, String)>, warnings: Vec<String>) -> Self {
        Self { given, warnings, ..Self::default() }
    }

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

    /// Defines a string flag that is empty by default. An empty value gives `None`.
    pub fn text(&mut self, name: &'static str, help: &str) -> Option<String> {
        Some(self.get(name, String::new(), help)).filter(|text| !text.is_empty())
    }

    /// Defines a flag that upstream has and that changes nothing here.
    ///
    /// Giving it logs a warning, which flags with the same reason share.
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

    /// Tells whether the command line names this flag.
    pub fn was_given(&self, name: &str) -> bool {
        self.given.iter().any(|(given, _)| *given == name)
    }

    /// Leaves a message for the log, which is not open yet.
    pub fn warn(&mut self, message: String) {
        self.warnings.push(message);
    }

    pub(super) fn help(&self, usage: &str) -> String {
        let mut text = usage.to_owned();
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
