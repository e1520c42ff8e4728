//! Splits a command line into flags and their values.

use super::{
    error::{Error, nearest},
    set::Definition,
};

/// What follows a word that is not a flag. Upstream's binaries differ, and manifests may depend on it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StrayWord {
    /// Go's `flag` package: the rest of the line is ignored.
    EndsFlags,
    /// pflag: only that word is ignored.
    IsSkipped,
}

#[derive(Default)]
pub(super) struct Line {
    pub flags: Vec<(&'static str, String)>,
    pub warnings: Vec<String>,
}

/// Gives `None` when the line asks for help.
pub(super) fn split(words: &[String], known: &[Definition], stray_word: StrayWord) -> Result<Option<Line>, Error> {
    let mut line = Line::default();
    let mut words = words.iter();
    let mut bare_switch = None;
    while let Some(word) = words.next() {
        let after_switch = bare_switch.take();
        if word == "--" {
            if words.len() > 0 {
                line.warnings.push(format!("The arguments after -- are ignored: {}", listed(words.as_slice())));
            }
            break;
        }
        let Some(flag) = word.strip_prefix('-').filter(|flag| !flag.is_empty()) else {
            let ends = stray_word == StrayWord::EndsFlags;
            line.warnings.push(stray_warning(word, after_switch, if ends { words.as_slice() } else { &[] }));
            if ends {
                break;
            }
            continue;
        };
        let (name, attached) = name_and_value(flag).ok_or_else(|| Error::Malformed(word.clone()))?;
        let Some(definition) = known.iter().find(|definition| definition.name == name) else {
            if matches!(name, "h" | "help") {
                return Ok(None);
            }
            let suggestion = nearest(name, known.iter().map(|definition| definition.name));
            return Err(Error::Unknown { name: name.into(), suggestion });
        };
        let value = match attached {
            Some(value) => value,
            None if definition.placeholder.is_none() => {
                bare_switch = Some(definition.name);
                "true"
            }
            None => words.next().ok_or_else(|| Error::MissingValue(name.into()))?,
        };
        line.flags.push((definition.name, value.into()));
    }
    Ok(Some(line))
}

/// `flag` comes without its first dash.
fn name_and_value(flag: &str) -> Option<(&str, Option<&str>)> {
    if let Some(level) = flag.strip_prefix('v').filter(|level| level.starts_with(|c: char| c.is_ascii_digit())) {
        return Some(("v", Some(level)));
    }
    let flag = flag.strip_prefix('-').unwrap_or(flag);
    if flag.starts_with(['-', '=']) {
        return None;
    }
    Some(flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value))))
}

fn stray_warning(word: &str, after_switch: Option<&str>, dropped: &[String]) -> String {
    let switch = after_switch
        .map(|name| format!("; --{name} before it was read as true (a switch takes a value only as --{name}=false)"));
    let dropped = (!dropped.is_empty()).then(|| format!("; all that follows is ignored too: {}", listed(dropped)));
    format!(
        "The argument '{word}' is not a flag and is ignored{}{}",
        switch.unwrap_or_default(),
        dropped.unwrap_or_default()
    )
}

fn listed(words: &[String]) -> String {
    words.join(" ")
}
