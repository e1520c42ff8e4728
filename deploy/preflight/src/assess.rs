//! Judges a survey. No I/O.

use jiff::{SignedDuration, Timestamp};
use outrigger_common::migration::{self, Plugin};

use crate::{
    report::{Finding, Installation, LeaseState, PluginReport, Report, Severity, SkewedNode},
    survey::{CSI_DRIVER, CSI_NODE, Survey},
};

/// This machine's clock is not the controllers'.
const CLOCK_SLACK: SignedDuration = SignedDuration::from_mins(1);

pub fn assess(mut survey: Survey, now: Timestamp) -> Report {
    let mut findings = std::mem::take(&mut survey.findings);
    let mut plugins = Vec::new();
    for (name, uses) in &survey.uses {
        let mut report = PluginReport { plugin: name, driver: None, uses: uses.clone(), installation: None };
        if let Some(plugin) = migration::for_in_tree_name(name) {
            let found = installation(&survey, plugin, now);
            findings.extend(problems(plugin, &found));
            (report.driver, report.installation) = (Some(plugin.driver()), Some(found));
        }
        plugins.push(report);
    }
    Report::new(plugins, findings)
}

fn installation(survey: &Survey, plugin: &dyn Plugin, now: Timestamp) -> Installation {
    let name = plugin.in_tree_name();
    // Without the CSINodes, every node would seem to lack the driver.
    let nodes = survey.nodes.iter().filter(|_| !survey.unread.contains(&CSI_NODE));
    let skewed = nodes
        .clone()
        .filter(|(_, state)| !state.migrated_plugins.iter().any(|migrated| migrated == name))
        .map(|(node, state)| {
            let attachments =
                state.attachments.iter().filter(|(owner, _)| *owner == name).map(|(_, attachment)| attachment.clone());
            SkewedNode { node: node.clone(), attachments: attachments.collect() }
        });
    let leases = survey.leases.iter().filter(|lease| lease.plugin == name).map(|lease| LeaseState {
        name: lease.name.clone(),
        holder: lease.holder.clone(),
        is_held: !lease.holder.is_empty()
            && lease.expires.is_some_and(|expires| now.duration_since(expires) < CLOCK_SLACK),
    });
    Installation {
        has_csi_driver: (!survey.unread.contains(&CSI_DRIVER)).then(|| survey.drivers.contains(plugin.driver())),
        leases: leases.collect(),
        nodes_without_driver: nodes
            .filter(|(_, state)| !state.drivers.iter().any(|it| it == plugin.driver()))
            .map(|(node, _)| node.clone())
            .collect(),
        skewed_nodes: skewed.collect(),
    }
}

fn problems(plugin: &dyn Plugin, found: &Installation) -> Vec<Finding> {
    let (name, driver, mut findings) = (plugin.in_tree_name(), plugin.driver(), Vec::new());
    let mut find = |severity, subject, problem, remedy: &str| {
        findings.push(Finding::new(severity, Some(name), subject, problem, remedy));
    };
    if found.has_csi_driver == Some(false) {
        find(
            Severity::Blocker,
            format!("CSIDriver {driver}"),
            "It does not exist".into(),
            &format!("Install the driver {driver}."),
        );
    }
    for lease in found.leases.iter().filter(|lease| !lease.is_held) {
        let remedy = "Check that the driver's controller pods run. If the Lease is left from an earlier installation, delete it.";
        find(Severity::Warning, format!("Lease {}", lease.name), "No controller holds it".into(), remedy);
    }
    for node in &found.nodes_without_driver {
        let remedy = "Run the driver's node DaemonSet there; check its tolerations and its registrar's log.";
        find(Severity::Blocker, format!("Node {node}"), format!("Its CSINode does not list {driver}"), remedy);
    }
    for SkewedNode { node, attachments } in &found.skewed_nodes {
        let attached = if attachments.is_empty() {
            String::new()
        } else {
            format!(", and it has attached {}", attachments.join(", "))
        };
        let remedy = "Drain the node, and then upgrade its kubelet or turn migration on in it.";
        find(
            Severity::Blocker,
            format!("Node {node}"),
            format!("Its kubelet has not migrated {name}{attached}"),
            remedy,
        );
    }
    findings
}
