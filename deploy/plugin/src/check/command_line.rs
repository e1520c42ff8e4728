//! Reads a container's arguments with the sidecars' own parser.

use std::{collections::BTreeMap, time::Duration};

use outrigger_common::process::{
    check_arguments,
    flags::{Flags, Gate, Gates, StrayWord},
};

use super::manifests::Container;
use crate::sidecar;

/// Each program's `--help`. A test keeps it current, so the flags are not listed a second time here.
const MANUAL: &str = include_str!("../../../../docs/flags.md");
/// Each argument is tried together with all before it, so their number is bounded.
const MAX_ARGUMENTS: usize = 200;
/// Stands for the value of a variable that only the running pod knows. No real argument can hold it.
const UNKNOWN: char = '\0';

/// None for a program that Outrigger does not have.
pub fn help(program: &str) -> Option<&'static str> {
    MANUAL.split("\n## ").find_map(|section| section.strip_prefix(program)?.strip_prefix('\n'))
}

#[derive(Default)]
pub struct CommandLine {
    /// The values of the switches and the string flags, with their defaults.
    values: BTreeMap<&'static str, String>,
    variables: BTreeMap<String, String>,
    /// Why each argument that is refused would end the program.
    pub refused: Vec<String>,
    /// The arguments that both upstream and Outrigger pass over, and those that could not be checked.
    pub warnings: Vec<String>,
}

impl CommandLine {
    pub fn of(program: &str, container: &Container, namespace: &str) -> Self {
        let variables = variables(container, namespace);
        let has_env_from = !container.env_from.is_empty();
        let words = container.command.iter().skip(1).chain(&container.args);
        let words: Vec<_> = words.map(|word| expand(&word.0, &variables, has_env_from)).collect();
        let mut line = Self { variables, ..Self::default() };
        if words.len() > MAX_ARGUMENTS {
            line.refused.push(format!("only {MAX_ARGUMENTS} arguments can be checked"));
            return line;
        }
        let stray_word = if program == sidecar::PROVISIONER { StrayWord::IsSkipped } else { StrayWord::EndsFlags };
        let parse = |words: &[String]| {
            check_arguments(stray_word, words, |flags| define(help(program).unwrap_or_default(), flags))
        };

        // The parser stops at its first error, so each flag is tried on top of those that it has accepted.
        let (mut accepted, mut rest) = (Vec::new(), words.as_slice());
        while let [word, after @ ..] = rest {
            let may_take_value = word.starts_with('-') && !word.contains('=');
            let needs_value =
                parse(std::slice::from_ref(word)).is_err_and(|it| it.to_string().contains("needs a value"));
            let takes_value = may_take_value && after.first().is_some_and(|next| needs_value || !next.starts_with('-'));
            let flag;
            (flag, rest) = rest.split_at(if takes_value { 2 } else { 1 });
            let longer = [&accepted, flag].concat();
            match parse(&longer).map_err(|error| error.to_string()) {
                Ok(_) => accepted = longer,
                Err(error) if error.starts_with("invalid value") && flag.concat().contains(UNKNOWN) => {
                    let name = word.split('=').next().unwrap_or_default();
                    line.warnings
                        .push(format!("The value of {name} comes from outside the manifests, and is not checked"));
                }
                Err(error) => line.refused.push(error),
            }
        }
        if let Ok((values, warnings)) = parse(&accepted) {
            line.values = values;
            line.warnings.extend(warnings.into_iter().filter(|warning| warning.starts_with("The argument")));
        }
        line
    }

    pub fn is_on(&self, switch: &str) -> bool {
        self.values.get(switch).is_some_and(|value| value == "true")
    }

    /// Whether a feature gate is turned off by name.
    pub fn is_off(&self, gate: &str) -> bool {
        self.values.get(gate).is_some_and(|value| value == "false")
    }

    pub fn has(&self, flag: &str) -> bool {
        self.values.get(flag).is_some_and(|value| !value.is_empty())
    }

    /// Where its Leases go, unless that is the pod's namespace or cannot be known.
    pub fn lease_namespace(&self) -> Option<&str> {
        let named = [self.values.get("leader-election-namespace"), self.variables.get("POD_NAMESPACE")];
        named.into_iter().flatten().map(String::as_str).find(|name| !name.is_empty()).filter(|it| !it.contains(UNKNOWN))
    }
}

/// Defines the flags that a help text lists, apart from those that every program has.
fn define(help: &'static str, flags: &mut Flags) -> BTreeMap<&'static str, String> {
    let own = help
        .split("\n\n")
        .filter(|it| !["Logging:", "Accepted for", "Process:"].iter().any(|head| it.starts_with(head)));
    let mut values = BTreeMap::new();
    for definition in own.flat_map(|group| group.split("\n  --").skip(1)) {
        let (head, text) = definition.split_once('\n').unwrap_or((definition, ""));
        let (name, rest) = head.split_once(' ').unwrap_or((head, ""));
        match rest.split(' ').next().unwrap_or_default() {
            "" | "(default" => {
                values.insert(name, flags.get(name, rest == "(default true)", "").to_string());
            }
            "duration" => _ = flags.get(name, Duration::ZERO, ""),
            "int" => _ = flags.get(name, 0_i64, ""),
            "uint" => _ = flags.get(name, 0_usize, ""),
            "float" => _ = flags.get(name, 0_f64, ""),
            _ if name == "feature-gates" => {
                let names = text.lines().filter_map(|line| Some(line.split_once(" (default ")?.0.trim()));
                let gates: Vec<_> = names.map(|name| (name, Gate::stable(name, ""))).collect();
                let given = Gates::read(flags, &gates.iter().map(|(_, gate)| *gate).collect::<Vec<_>>());
                values.extend(gates.iter().filter_map(|(name, gate)| Some((*name, given.given(*gate)?.to_string()))));
            }
            _ => {
                values.insert(name, flags.get(name, String::new(), ""));
            }
        }
    }
    values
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
