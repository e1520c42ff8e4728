//! `kubectl outrigger`. It reads only the API, so it also works where upstream's sidecars run.

mod check;
mod cli;
mod cluster;
mod diagnosis;
mod name;
mod orphans;
mod retry;
mod sidecar;
mod stuck;
mod terminal;
mod tree;
mod why;

use std::{io::Write, process::ExitCode};

use anyhow::{Context, ensure};
use clap::{CommandFactory, Parser};
use outrigger_common::{
    cluster::api::{Api, Credentials},
    text::with_causes,
};

use crate::{
    cli::{Cli, Command, Format, Subject},
    name::Name,
    terminal::{Terminal, Verdict, escaped},
};

const PROGRAM: &str = "kubectl-outrigger";

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect();
    let outcome = match words.split_first() {
        Some((first, rest)) if first == "__complete" => complete(rest),
        _ => run(&Cli::parse()),
    };
    let verdict = outcome.unwrap_or_else(|error| {
        let _ = writeln!(std::io::stderr(), "error: {}", escaped(&with_causes(&*error)));
        Verdict::Unknown
    });
    ExitCode::from(verdict as u8)
}

fn complete(words: &[String]) -> anyhow::Result<Verdict> {
    let mut out = Terminal::new(false);
    cli::completions(words).iter().for_each(|candidate| out.line(candidate));
    Ok(out.finish().map(|()| Verdict::Ok)?)
}

fn run(cli: &Cli) -> anyhow::Result<Verdict> {
    let mut out = Terminal::new(cli.output == Format::Json);
    out.cluster_flags = cli.cluster_flags();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let verdict = runtime.block_on(dispatch(cli, &mut out));
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    out.finish().context("cannot write the report")?;
    verdict
}

async fn dispatch(cli: &Cli, out: &mut Terminal) -> anyhow::Result<Verdict> {
    let given_namespace = cli.namespace.clone().filter(|namespace| !namespace.is_empty());
    let credentials = Credentials {
        kubeconfig: cli.kubeconfig.clone(),
        context: cli.context.clone(),
        master: None,
        search_as_kubectl: true,
    };
    // Gives the client and the namespace, which is empty for all.
    let connect = async || {
        let api = Api::connect(credentials.clone(), PROGRAM, None).await?;
        let namespace = given_namespace.clone().unwrap_or_else(|| api.default_namespace());
        anyhow::Ok((api, if cli.all_namespaces { String::new() } else { namespace }))
    };
    let connect_to = async |subject: &Subject| {
        let resource = Name::parse(&subject.words, "")?.resource;
        ensure!(!(cli.all_namespaces && resource.kind().namespaced), "-A does not go with one object; use -n");
        let (api, namespace) = connect().await?;
        Ok((api, Name::parse(&subject.words, &namespace)?))
    };
    match &cli.command {
        Command::Why { object, patience } => {
            let (api, name) = connect_to(object).await?;
            why::run(api, &name, patience.after, out).await
        }
        Command::Retry(object) => {
            let (api, name) = connect_to(object).await?;
            retry::run(&api, &name, out).await
        }
        Command::Stuck(patience) => {
            let (api, namespace) = connect().await?;
            Ok(stuck::run(api, &namespace, patience.after, out).await)
        }
        Command::Orphans => {
            let (api, namespace) = connect().await?;
            Ok(orphans::run(&api, &namespace, out).await)
        }
        Command::Check { files, rbac } => {
            let manifests = if files.is_empty() {
                ensure!(
                    !(*rbac && cli.all_namespaces),
                    "--rbac does not go with -A: any workload with an image of a sidecar's name would be granted \
                     rights over all volumes; give the driver's namespace with -n"
                );
                let (api, namespace) = connect().await?;
                check::Manifests::of_cluster(&api, &namespace).await
            } else {
                check::Manifests::of_files(files, given_namespace.as_deref())?
            };
            check::assess(&manifests).print(*rbac, out)
        }
        Command::Preflight => Ok(preflight(&connect().await?.0, out).await),
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(*shell, &mut Cli::command(), PROGRAM, &mut script);
            std::io::stdout().write_all(&script).context("cannot write the script")?;
            Ok(Verdict::Ok)
        }
    }
}

async fn preflight(api: &Api, out: &mut Terminal) -> Verdict {
    let report = csi_preflight::check(api).await;
    if out.wants_json {
        out.json(&report);
    } else {
        report.to_string().lines().for_each(|line| out.line(line));
    }
    match report.verdict {
        csi_preflight::Verdict::Ready => Verdict::Ok,
        csi_preflight::Verdict::NotReady => Verdict::Problem,
        csi_preflight::Verdict::Unknown => Verdict::Unknown,
    }
}
