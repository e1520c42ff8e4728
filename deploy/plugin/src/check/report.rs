//! The result of `check`, as JSON and as text.

use std::io::Write;

use serde::Serialize;
use serde_json::Value;

use crate::{
    cluster::Unread,
    terminal::{BAD, BOLD, DOUBTFUL, GOOD, PLAIN, Terminal, Verdict, counted},
};

#[derive(Serialize)]
pub struct Report {
    pub verdict: Verdict,
    pub containers: Vec<Sidecar>,
    pub findings: Vec<Finding>,
    /// The objects to apply.
    pub rbac: Vec<Value>,
    pub unread: Vec<Unread>,
}

/// A container that runs a sidecar.
#[derive(Serialize)]
pub struct Sidecar {
    pub workload: String,
    pub container: String,
    pub program: &'static str,
    pub image: String,
    pub swap: Swap,
    /// Only a provisioner has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub journal: Option<Journal>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Swap {
    Changes,
    /// It runs from the vendor's own image.
    Bundled,
    /// Outrigger has no such program.
    Remains,
    /// It is Outrigger's already.
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Journal {
    On,
    Off,
    Unknown,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    Blocker,
    Unknown,
    Warning,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub subject: String,
    pub problem: String,
    pub remedy: String,
}

impl Report {
    pub fn print(&self, only_rbac: bool, out: &mut Terminal) -> anyhow::Result<Verdict> {
        let rbac = serde_saphyr::to_string_multiple(&self.rbac)?;
        match (only_rbac, out.wants_json) {
            (true, true) => out.json(&serde_json::json!({"apiVersion": "v1", "kind": "List", "items": self.rbac})),
            (true, false) => rbac.lines().for_each(|line| out.line(line)),
            (false, true) => out.json(self),
            (false, false) => self.print_text(&rbac, out),
        }
        if only_rbac && self.verdict != Verdict::Ok {
            let _ = writeln!(std::io::stderr(), "{} Run it without --rbac for the findings.", self.conclusion());
        }
        Ok(self.verdict)
    }

    fn print_text(&self, rbac: &str, out: &mut Terminal) {
        for sidecars in self.containers.chunk_by(|one, next| one.workload == next.workload) {
            out.styled(BOLD, &sidecars[0].workload);
            out.table("  ", || sidecars.iter().map(|it| [it.container.clone(), it.image.clone(), it.outcome()]));
        }
        for findings in self.findings.chunk_by(|one, next| (one.severity, &one.remedy) == (next.severity, &next.remedy))
        {
            out.line("");
            for Finding { severity, subject, problem, .. } in findings {
                let style = if *severity == Severity::Blocker { BAD } else { PLAIN };
                out.styled(style, format_args!("{severity:?}: {subject}: {problem}."));
            }
            out.line(format_args!("  What to do: {}", findings[0].remedy));
        }
        if !rbac.is_empty() {
            out.line("");
            out.styled(BOLD, "# The RBAC to add. With --rbac only this is printed, for kubectl apply.");
            rbac.lines().for_each(|line| out.line(line));
        }
        out.line("");
        self.unread.iter().for_each(|unread| out.styled(DOUBTFUL, unread));
        let style = match self.verdict {
            Verdict::Ok => GOOD,
            Verdict::Problem => BAD,
            Verdict::Unknown => DOUBTFUL,
        };
        out.styled(style, self.conclusion());
    }

    fn conclusion(&self) -> String {
        let count = |severity| self.findings.iter().filter(|finding| finding.severity == severity).count();
        match (self.verdict, count(Severity::Warning)) {
            (Verdict::Ok, 0) => "The swap is safe.".into(),
            (Verdict::Ok, warnings) => format!("The swap is safe, with {}.", counted(warnings, "warning")),
            (Verdict::Problem, _) => format!("The swap is not safe: {}.", counted(count(Severity::Blocker), "blocker")),
            (Verdict::Unknown, _) => "Cannot tell whether the swap is safe.".into(),
        }
    }
}

impl Sidecar {
    fn outcome(&self) -> String {
        let program = self.program;
        let swap = match self.swap {
            Swap::Changes => format!("becomes Outrigger's {program}"),
            Swap::Bundled => format!("bundles {program}"),
            Swap::Remains => "remains: Outrigger has no such program".into(),
            Swap::Done => format!("is Outrigger's {program}"),
        };
        match self.journal {
            Some(Journal::On) => swap + ", journal on",
            Some(Journal::Off) => swap + ", journal off",
            Some(Journal::Unknown) => swap + ", journal unknown",
            None => swap,
        }
    }
}
