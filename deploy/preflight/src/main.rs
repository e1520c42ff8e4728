//! Tells whether a cluster is ready for CSI migration. It only reads.

use std::{io::Write, process::ExitCode};

use anyhow::{Context, anyhow, ensure};
use csi_preflight::{Report, Verdict};
use outrigger_common::{
    cluster::api::{Api, Credentials},
    process::{
        self, Fatal, Program,
        flags::{Flags, StrayWord},
    },
};

const PROGRAM: Program = Program {
    name: "csi-preflight",
    about: "Tells whether a cluster's in-tree volumes will work once they are migrated to CSI.\n\
        Exits 0 if they will, 1 if they will not, and 2 if it cannot tell.",
    stray_word: StrayWord::IsSkipped,
    log_target: module_path!(),
    metrics: &[],
};

struct Options {
    credentials: Credentials,
    output: String,
    driver: Option<String>,
}

impl Options {
    fn read(flags: &mut Flags) -> Self {
        flags.group("Checking");
        let credentials = Credentials {
            kubeconfig: flags
                .text("kubeconfig", "Path of a kubeconfig. Else $KUBECONFIG, ~/.kube/config or the pod's account."),
            context: flags.text("context", "The kubeconfig's context to use."),
            master: None,
            search_as_kubectl: true,
        };
        let (long, short) =
            (flags.get("output", "table".to_owned(), "table or json."), flags.text("o", "Short for --output."));
        let driver = flags.text("driver", "Report only what concerns the CSI driver of this name.");
        Self { credentials, output: short.unwrap_or(long), driver }
    }
}

async fn check(options: &Options) -> anyhow::Result<Report> {
    ensure!(
        ["table", "json"].contains(&options.output.as_str()),
        "the output must be table or json, not {:?}",
        options.output
    );
    let api = Api::connect(options.credentials.clone(), PROGRAM.name, None).await?;
    let mut report = csi_preflight::check(&api).await;
    if let Some(driver) = &options.driver {
        report = report.only_for(driver);
    }
    let text = if options.output == "json" { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    writeln!(std::io::stdout(), "{text}").context("cannot write the report")?;
    Ok(report)
}

fn main() -> ExitCode {
    process::run(&PROGRAM, Options::read, async |options, shutdown| {
        let checked =
            shutdown.run_until_cancelled(check(&options)).await.unwrap_or_else(|| Err(anyhow!("interrupted")));
        match checked.map_err(|error| Fatal::with_code(2, error))?.verdict {
            Verdict::Ready => Ok(()),
            Verdict::NotReady => Err(Fatal::with_code(1, anyhow!("the cluster is not ready"))),
            Verdict::Unknown => Err(Fatal::with_code(2, anyhow!("the check is incomplete"))),
        }
    })
}
