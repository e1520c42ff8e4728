//! The command line, and its completion.

use std::{path::PathBuf, time::Duration};

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use outrigger_common::process::{VERSION, flags::Value};

/// Tells why a volume is stuck, and whether a swap of CSI sidecars is safe.
#[derive(Parser)]
#[command(
    name = "kubectl-outrigger",
    bin_name = "kubectl outrigger",
    version = VERSION,
    after_help = "Exits 0 if all is well, 1 if something is stuck or unsafe, and 2 if it cannot tell."
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Path of a kubeconfig. Else $KUBECONFIG, ~/.kube/config or the pod's account
    #[arg(long, global = true, value_name = "PATH")]
    pub kubeconfig: Option<String>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace. Else the context's
    #[arg(short, long, global = true, value_parser = namespace)]
    pub namespace: Option<String>,
    /// Look in all namespaces, and at objects that belong to none
    #[arg(short = 'A', long, global = true)]
    pub all_namespaces: bool,
    /// The form of the output
    #[arg(short, long, global = true, value_enum, default_value = "text")]
    pub output: Format,
}

impl Cli {
    /// The flags that chose the cluster, each with a space before it.
    pub fn cluster_flags(&self) -> String {
        let given = [(" --kubeconfig=", &self.kubeconfig), (" --context=", &self.context)].into_iter();
        given.filter_map(|(flag, value)| Some(format!("{flag}{}", shlex::try_quote(value.as_ref()?).ok()?))).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[value(alias = "table")]
    Text,
    Json,
}

#[derive(Subcommand)]
pub enum Command {
    /// Tell what blocks a pod, a claim, a PV, an attachment or a snapshot
    Why {
        #[command(flatten)]
        object: Subject,
        #[command(flatten)]
        patience: Patience,
    },
    /// List all that is stuck, oldest first, grouped by cause
    Stuck(Patience),
    /// List orphan PVs and unfinished journal entries. It deletes nothing
    Orphans,
    /// End an object's back-off now. No other command writes
    Retry(Subject),
    /// Tell whether swapping upstream's sidecars for Outrigger's is safe
    Check {
        /// A file of manifests, or - for standard input. Else the cluster is read
        #[arg(short = 'f', long = "filename", value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Print only the RBAC to add, for kubectl apply
        #[arg(long)]
        rbac: bool,
    },
    /// Tell whether in-tree volumes will work once they are migrated to CSI
    Preflight,
    /// Print a shell's completion script for kubectl-outrigger
    Completion { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Subject {
    /// Such as pod/web-0, pvc/data, pv/NAME, va/NAME, vs/NAME or vsc/NAME
    #[arg(value_name = "KIND/NAME", required = true, num_args = 1..=2)]
    pub words: Vec<String>,
}

#[derive(Args)]
pub struct Patience {
    /// How long a wait without an error must last to count as stuck
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = duration)]
    pub after: Duration,
}

fn duration(text: &str) -> Result<Duration, String> {
    let mut duration = Duration::ZERO;
    duration.apply(text).map(|()| duration)
}

fn namespace(text: &str) -> Result<String, &'static str> {
    let is_valid = text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    is_valid.then(|| text.into()).ok_or("a namespace has only lower-case letters, digits and dashes")
}

/// What may stand in place of the last of `words`, which kubectl passes on when it completes a plugin's command line.
pub fn completions(words: &[String]) -> Vec<String> {
    let Some((partial, before)) = words.split_last() else { return Vec::new() };
    let mut root = Cli::command();
    root.build();
    let command = before.iter().find_map(|word| root.find_subcommand(word)).unwrap_or(&root);
    let spellings =
        |it: &clap::Arg| [it.get_long().map(|it| format!("--{it}")), it.get_short().map(|it| format!("-{it}"))];
    let flag = command
        .get_arguments()
        .find(|it| before.last().is_some_and(|last| spellings(it).contains(&Some(last.clone()))));
    let values = |it: &clap::Arg| it.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
    let mut candidates: Vec<String> = match (flag.filter(|it| it.get_action().takes_values()), command.get_name()) {
        (Some(flag), _) => values(flag),
        _ if partial.starts_with('-') => command.get_arguments().filter_map(|it| spellings(it)[0].clone()).collect(),
        (_, "why" | "retry") => ["pod", "pvc", "pv", "va", "vs", "vsc"].map(String::from).into(),
        (_, "completion") => command.get_positionals().flat_map(values).collect(),
        _ => command.get_subcommands().map(|it| it.get_name().into()).collect(),
    };
    candidates.retain(|candidate| candidate.starts_with(partial));
    candidates
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_flags_values_and_kinds_are_completed() {
        for (line, expected) in [
            ("st", "stuck"),
            ("-n shop or", "orphans"),
            ("why p", "pod pvc pv"),
            ("stuck --a", "--after --all-namespaces"),
            ("stuck -o ", "text json"),
            ("check -f ", ""),
            ("completion z", "zsh"),
        ] {
            let words: Vec<_> = line.split(' ').map(String::from).collect();
            assert_eq!(completions(&words).join(" "), expected, "{line}");
        }
    }
}
