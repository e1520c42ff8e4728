//! Reads a container's arguments with the sidecar's own parser and checks.

use std::collections::BTreeMap;

use outrigger_common::{driver::Platform, environment::Environment, process::flags::Error};

use super::{
    manifests::Container,
    programs::{Reader, Reading},
};

/// Each argument is tried together with all before it, so their number is bounded.
const MAX_ARGUMENTS: usize = 200;
/// Stands for the value of a variable that only the running pod knows. No real argument can hold it.
const UNKNOWN: char = '\0';

#[derive(Default)]
pub struct CommandLine {
    /// What the program makes of the arguments that it accepts.
    pub reading: Reading,
    /// Each reason why the program would exit.
    pub refused: Vec<String>,
    /// The arguments that both upstream and Outrigger pass over, and those that could not be checked.
    pub warnings: Vec<String>,
}

impl CommandLine {
    pub fn of(reader: Reader, container: &Container, namespace: &str, platform: Platform) -> Self {
        let variables = variables(container, namespace);
        let has_env_from = !container.env_from.is_empty();
        let words = container.command.iter().skip(1).chain(&container.args);
        let words: Vec<_> = words.map(|word| expand(&word.0, &variables, has_env_from)).collect();
        let mut line = Self::default();
        if words.len() > MAX_ARGUMENTS {
            line.refused.push(format!("only {MAX_ARGUMENTS} arguments can be checked"));
            return line;
        }
        let variable = |name: &str| variables.get(name).cloned().or_else(|| has_env_from.then(|| UNKNOWN.into()));
        let read = |words: &[String]| reader(words, Environment { platform, variables: &variable });

        let accepted = line.accept_flags(&words, read);
        let known: Vec<_> = accepted.iter().copied().filter(|flag| !is_unknown(flag)).collect();
        line.reading = read(&accepted.concat()).unwrap_or_default();
        line.warnings.append(&mut line.reading.ignored);
        // A check may fail for an unknown value, or for the lack of that flag. It is certain only if it fails both ways.
        match (line.reading.exit.take(), read(&known.concat()).unwrap_or_default().exit) {
            (Some(with), Some(without)) if with == without => line.refused.push(with),
            (Some(_), Some(without)) => {
                line.warnings.push(format!("Without the values from outside the manifests, it would exit: {without}"));
            }
            _ => {}
        }
        line
    }

    /// The parser stops at its first error, so each flag is tried on top of those that it has accepted.
    fn accept_flags<'a>(
        &mut self,
        mut words: &'a [String],
        read: impl Fn(&[String]) -> Result<Reading, Error>,
    ) -> Vec<&'a [String]> {
        let mut accepted: Vec<&[String]> = Vec::new();
        while let [word, after @ ..] = words {
            let may_take_value = word.starts_with('-') && !word.contains('=');
            let needs_value = matches!(read(std::slice::from_ref(word)), Err(Error::MissingValue(_)));
            let takes_value = may_take_value && after.first().is_some_and(|next| needs_value || !next.starts_with('-'));
            let flag;
            (flag, words) = words.split_at(if takes_value { 2 } else { 1 });
            match read(&[accepted.concat(), flag.to_vec()].concat()) {
                Ok(_) => accepted.push(flag),
                Err(Error::BadValue { name, .. }) if is_unknown(flag) => {
                    self.warnings
                        .push(format!("The value of --{name} comes from outside the manifests, and is not checked"));
                }
                Err(error) => self.refused.push(error.to_string()),
            }
        }
        accepted
    }

    /// Where its Leases go, unless that is the pod's namespace or cannot be known.
    pub fn lease_namespace(&self) -> Option<&str> {
        self.reading.lease_namespace.as_deref().filter(|name| !name.contains(UNKNOWN))
    }
}

fn is_unknown(flag: &[String]) -> bool {
    flag.iter().any(|word| word.contains(UNKNOWN))
}

fn variables(container: &Container, namespace: &str) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for variable in &container.env {
        let value = match &variable.value_from {
            Some(source) if source["fieldRef"]["fieldPath"] == "metadata.namespace" => namespace.into(),
            Some(_) => UNKNOWN.into(),
            None => expand(&variable.value.0, &variables, !container.env_from.is_empty()),
        };
        // Variables that repeat each other would otherwise double in length with each.
        variables.insert(variable.name.clone(), if value.len() > 4096 { UNKNOWN.into() } else { value });
    }
    variables
}

/// Replaces each `$(NAME)` as the kubelet does. With `envFrom`, a variable that is not listed may still exist.
fn expand(text: &str, variables: &BTreeMap<String, String>, has_env_from: bool) -> String {
    let (mut expanded, mut rest) = (String::new(), text);
    while let Some((before, after)) = rest.split_once('$') {
        expanded += before;
        rest = after.strip_prefix('$').unwrap_or(after);
        let reference = after.strip_prefix('(').and_then(|it| it.split_once(')'));
        match reference.map(|(name, tail)| (variables.get(name), tail)) {
            Some((Some(value), tail)) => (expanded, rest) = (expanded + value, tail),
            Some((None, tail)) if has_env_from => (expanded, rest) = (format!("{expanded}{UNKNOWN}"), tail),
            _ => expanded.push('$'),
        }
    }
    expanded + rest
}
