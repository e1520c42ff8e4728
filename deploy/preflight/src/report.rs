//! The report, as JSON and as text.

use std::fmt;

use outrigger_common::migration::{self, Plugin};
use serde::Serialize;

/// Of the findings that differ only in their subject, the text shows this many.
const SHOWN: usize = 10;

#[derive(Serialize)]
pub struct Report {
    pub verdict: Verdict,
    /// Those in use.
    pub plugins: Vec<PluginReport>,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Ready,
    NotReady,
    Unknown,
}

#[derive(Serialize)]
pub struct PluginReport {
    pub plugin: &'static str,
    /// None for a plugin that has no migration.
    pub driver: Option<&'static str>,
    #[serde(flatten)]
    pub uses: Uses,
    #[serde(flatten)]
    pub installation: Option<Installation>,
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Uses {
    pub storage_classes: usize,
    pub persistent_volumes: usize,
    pub inline_volumes: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Installation {
    /// None if that could not be read.
    pub has_csi_driver: Option<bool>,
    pub leases: Vec<LeaseState>,
    pub nodes_without_driver: Vec<String>,
    pub skewed_nodes: Vec<SkewedNode>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LeaseState {
    pub name: String,
    pub holder: String,
    pub is_held: bool,
}

#[derive(Serialize)]
pub struct SkewedNode {
    pub node: String,
    pub attachments: Vec<String>,
}

/// The worst comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    Unknown,
    Blocker,
    Warning,
}

#[derive(Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub plugin: Option<&'static str>,
    subject: String,
    problem: String,
    remedy: String,
}

impl Report {
    /// The verdict is that of the worst finding.
    pub(crate) fn new(plugins: Vec<PluginReport>, mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| (finding.severity, finding.plugin));
        let verdict = match findings.first().map(|worst| worst.severity) {
            Some(Severity::Unknown) => Verdict::Unknown,
            Some(Severity::Blocker) => Verdict::NotReady,
            Some(Severity::Warning) | None => Verdict::Ready,
        };
        Self { verdict, plugins, findings }
    }

    /// Leaves out all that does not concern the in-tree plugin which `driver` replaces, if any.
    #[must_use]
    pub fn only_for(mut self, driver: &str) -> Self {
        let own = migration::for_driver(driver).map(Plugin::in_tree_name);
        self.plugins.retain(|report| Some(report.plugin) == own);
        // What could not be read names no plugin, and may hide a finding about this one.
        self.findings.retain(|finding| own.is_some() && (finding.plugin.is_none() || finding.plugin == own));
        Self::new(self.plugins, self.findings)
    }
}

impl Finding {
    pub fn new(
        severity: Severity,
        plugin: Option<&'static str>,
        subject: String,
        problem: String,
        remedy: &str,
    ) -> Self {
        Self { severity, plugin, subject, problem, remedy: remedy.into() }
    }
}

impl PluginReport {
    fn cells(&self) -> [String; 9] {
        let Uses { storage_classes, persistent_volumes, inline_volumes } = self.uses;
        let [installed, leases, missing, skewed] = self.installation.as_ref().map_or_else(
            || ["-"; 4].map(String::from),
            |it| {
                let held = it.leases.iter().filter(|lease| lease.is_held).count();
                let installed = it.has_csi_driver.map_or("?", |exists| if exists { "yes" } else { "no" });
                [
                    installed.into(),
                    format!("{held}/{}", it.leases.len()),
                    it.nodes_without_driver.len().to_string(),
                    it.skewed_nodes.len().to_string(),
                ]
            },
        );
        let [classes, volumes, inline] =
            [storage_classes, persistent_volumes, inline_volumes].map(|count| count.to_string());
        [
            self.plugin.into(),
            classes,
            volumes,
            inline,
            self.driver.unwrap_or("none").into(),
            installed,
            leases,
            missing,
            skewed,
        ]
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let heads = [
            "PLUGIN",
            "CLASSES",
            "PVS",
            "INLINE",
            "DRIVER",
            "CSIDRIVER",
            "LEASES HELD",
            "NODES WITHOUT",
            "NODES SKEWED",
        ];
        let rows: Vec<_> =
            [heads.map(String::from)].into_iter().chain(self.plugins.iter().map(PluginReport::cells)).collect();
        for row in rows.iter().filter(|_| !self.plugins.is_empty()) {
            let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or_default();
            let cells: Vec<_> =
                row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", width(column))).collect();
            writeln!(f, "{}", cells.join("  ").trim_end())?;
        }
        for group in self
            .findings
            .chunk_by(|one, next| (one.severity, one.plugin, &one.remedy) == (next.severity, next.plugin, &next.remedy))
        {
            writeln!(f)?;
            for Finding { severity, subject, problem, .. } in group.iter().take(SHOWN) {
                writeln!(f, "{severity:?}: {subject}. {}.", problem.replace(char::is_control, " "))?;
            }
            if group.len() > SHOWN {
                writeln!(f, "... and {} more, which -o json lists.", group.len() - SHOWN)?;
            }
            writeln!(f, "  What to do: {}", group.first().map_or("", |first| &first.remedy))?;
        }
        f.write_str(match self.verdict {
            Verdict::Ready if self.plugins.is_empty() => {
                "Ready: nothing uses an in-tree plugin that migrates or has been removed."
            }
            Verdict::Ready => "\nReady.",
            Verdict::NotReady => "\nNot ready.",
            Verdict::Unknown => "\nCannot tell.",
        })
    }
}
