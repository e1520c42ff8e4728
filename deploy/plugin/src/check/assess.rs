//! Judges the manifests. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use outrigger_common::cluster::api::{Access, Need, Rule, Scope, When};

use super::{
    command_line::CommandLine,
    manifests::{Container, Manifests, Workload, named_image},
    programs,
    rbac::{Account, Grants},
    report::{Finding, Journal, Report, Severity, Sidecar, Swap},
};
use crate::{sidecar, terminal::Verdict};

const FOR_OPERATORS: &str =
    "An operator starts these sidecars. Name Outrigger's images there, and check the live cluster.";
const APPLY_RBAC: &str = "Apply the RBAC that --rbac prints.";
const FOR_ALL_NAMESPACES: &str =
    "If you trust this workload, apply the RBAC that --rbac prints with -n for its namespace.";

pub fn assess(manifests: &Manifests) -> Report {
    let mut assessment =
        Assessment { manifests, containers: Vec::new(), findings: Vec::new(), missing: BTreeMap::new() };
    for workload in &manifests.workloads {
        workload.pod.containers().for_each(|container| assessment.container(workload, container));
    }
    for (place, image) in &manifests.configured_images {
        assessment.find(Severity::Warning, place, format!("it names the image {image}"), FOR_OPERATORS);
    }
    if assessment.containers.is_empty() {
        let remedy = "Give the driver's manifests with -f, or its namespace with -n, or use -A.";
        assessment.find(Severity::Unknown, "The input", "no container runs a CSI sidecar".into(), remedy);
    }
    for document in &manifests.skipped {
        assessment.find(
            Severity::Warning,
            document,
            "it has no kind, and is skipped".into(),
            "Remove it, or give it a kind.",
        );
    }
    let Assessment { containers, mut findings, missing, .. } = assessment;
    findings.sort_by(|one, other| (one.severity, &one.remedy).cmp(&(other.severity, &other.remedy)));
    let has = |severity| findings.iter().any(|finding| finding.severity == severity);
    Report {
        verdict: Verdict::of(has(Severity::Blocker), has(Severity::Unknown) || !manifests.unread.is_empty()),
        rbac: missing.iter().flat_map(|(account, missing)| account.objects_for(missing)).collect(),
        unread: manifests.unread.clone(),
        containers,
        findings,
    }
}

/// The sidecar that a container runs, and what a swap does to it.
fn identify(container: &Container) -> Option<(&'static str, Swap)> {
    let by_image = sidecar::of_image(&container.image);
    let words = container.command.iter().chain(&container.args).flat_map(|word| word.0.split_whitespace());
    let is_script = container.command.first().is_some_and(|it| it.0.ends_with("sh"));
    let by_command = match container.command.first() {
        Some(_) if is_script => words.filter(|word| !word.starts_with('-')).find_map(sidecar::of_binary),
        first => first.and_then(|first| sidecar::of_binary(&first.0)),
    };
    let program = by_image.or(by_command)?;
    let swap = match by_image {
        _ if container.image.split(['/', ':', '@']).any(|part| part == "outrigger") => Swap::Done,
        _ if programs::reader(program).is_none() => Swap::Remains,
        Some(_) => Swap::Changes,
        None => Swap::Bundled,
    };
    Some((program, swap))
}

/// Whether Outrigger's image of `program` has the binary at `path`. Only the Windows images have a `PATH`.
fn is_in_image(program: &str, path: &str) -> bool {
    let path = path.trim_start_matches('.');
    path.strip_prefix('/') == Some(program) || path.trim_start_matches(['/', '\\']) == format!("{program}.exe")
}

struct Assessment<'a> {
    manifests: &'a Manifests,
    containers: Vec<Sidecar>,
    findings: Vec<Finding>,
    missing: BTreeMap<Account, BTreeSet<Access>>,
}

impl Assessment<'_> {
    fn find(&mut self, severity: Severity, subject: &str, problem: String, remedy: &str) {
        if !self.findings.iter().any(|known| known.subject == subject && known.problem == problem) {
            self.findings.push(Finding { severity, subject: subject.into(), problem, remedy: remedy.into() });
        }
    }

    fn container(&mut self, workload: &Workload, container: &Container) {
        let namespace = self.manifests.namespace_of(&workload.metadata);
        let name = format!("{} {namespace}/{}", workload.kind, workload.metadata.name);
        let subject = format!("{name}, container {}", container.name);
        let Some((program, swap)) = identify(container) else {
            let variables = container.env.iter().map(|it| (format!("the variable {}", it.name), &it.value));
            let arguments = container.command.iter().chain(&container.args).map(|it| ("an argument".to_owned(), it));
            for (place, text) in variables.chain(arguments) {
                if let Some(image) = named_image(&text.0) {
                    self.find(Severity::Warning, &subject, format!("{place} names the image {image}"), FOR_OPERATORS);
                }
            }
            return;
        };
        let mut journal = None;
        if let Some(reader) = programs::reader(program) {
            self.commands(&subject, program, swap, container);
            // A script's own arguments say nothing of the sidecar's, and the script is a blocker already.
            if container.command.first().is_none_or(|it| sidecar::of_binary(&it.0).is_some()) {
                let line = CommandLine::of(reader, container, namespace, workload.pod.platform());
                self.arguments(&subject, &line);
                if swap == Swap::Changes {
                    self.defaults(&subject, program, container, &line);
                }
                let account = Account { namespace: namespace.into(), name: workload.pod.account().into() };
                journal = Some(self.permissions(&subject, &line, &account));
            }
        }
        let journal = (program == sidecar::PROVISIONER).then(|| journal.unwrap_or(Journal::Unknown));
        let (container, image) = (container.name.clone(), container.image.clone());
        self.containers.push(Sidecar { workload: name, container, program, image, swap, journal });
    }

    /// Outrigger's image holds one binary and no shell.
    fn commands(&mut self, subject: &str, program: &str, swap: Swap, container: &Container) {
        if swap == Swap::Bundled {
            let remedy = "Give this container Outrigger's image by hand; a swap by the image's name misses it.";
            self.find(Severity::Warning, subject, format!("{program} is bundled in the vendor's image"), remedy);
        }
        if let Some(path) = container.command.first().filter(|path| !is_in_image(program, &path.0)) {
            let problem = format!("its command runs {}, but the image has only /{program}", path.0);
            self.find(Severity::Blocker, subject, problem, "Remove the command, and give the flags in args.");
        }
        for (field, command) in container.execs().filter(|(_, command)| !is_in_image(program, &command[0].0)) {
            let problem = format!("its {field} runs {}, but the image has no shell and no other program", command[0].0);
            let (severity, remedy) = match field {
                "preStop" if program == sidecar::REGISTRAR => {
                    (Severity::Warning, "Remove the hook. The registrar removes its own socket.")
                }
                "preStop" => (
                    Severity::Warning,
                    "Remove the hook, or use a sleep action. It would fail, and the container stop at once.",
                ),
                "postStart" => (Severity::Blocker, "Remove the hook, or move its work to an init container."),
                _ => (Severity::Blocker, "Give the sidecar --http-endpoint, and probe its /healthz with httpGet."),
            };
            self.find(severity, subject, problem, remedy);
        }
    }

    fn arguments(&mut self, subject: &str, line: &CommandLine) {
        for error in &line.refused {
            self.find(Severity::Blocker, subject, format!("it would exit: {error}"), "Correct or remove that flag.");
        }
        for warning in &line.warnings {
            self.find(Severity::Warning, subject, warning.clone(), "Check that argument by hand.");
        }
    }

    /// The defaults that have changed since the image's release, and that bear on data.
    fn defaults(&mut self, subject: &str, program: &str, container: &Container, line: &CommandLine) {
        let Some(major) = sidecar::major_version(&container.image) else { return };
        if matches!((program, major), (sidecar::PROVISIONER, ..2) | (sidecar::ATTACHER, ..4))
            && !line.reading.has_default_fs_type
        {
            let problem = format!("release {major} takes ext4 where no filesystem is named, and Outrigger takes none");
            self.find(Severity::Warning, subject, problem, "Add --default-fstype=ext4 to keep that.");
        }
        if program == sidecar::PROVISIONER && major < 5 {
            let problem = format!(
                "unlike release {major} by default, Outrigger deletes the volume of a PV that is deleted before its claim"
            );
            self.find(
                Severity::Warning,
                subject,
                problem,
                "Give the policy Retain to each PV whose volume must outlive it.",
            );
        }
    }

    /// Gives what the account's rights mean for a journal.
    fn permissions(&mut self, subject: &str, line: &CommandLine, account: &Account) -> Journal {
        let grants = Grants::of(self.manifests, account);
        let attaches = self.has_attacher(&account.namespace);
        let is_for_journal = |rule: &Rule| rule.consequence == csi_provisioner::JOURNAL_OFF;
        let mut journal = if line.reading.rules.iter().any(is_for_journal) { Journal::On } else { Journal::Off };
        let mut reported = BTreeSet::new();
        for rule in &line.reading.rules {
            let Some(severity) = severity_of(rule, attaches) else { continue };
            let namespace = match rule.scope {
                Scope::Cluster => "",
                Scope::Pod => &account.namespace,
                Scope::Election | Scope::Leases => line.lease_namespace().unwrap_or(&account.namespace),
            };
            let accesses = rule.permissions.iter().map(|permission| Access::from(permission.clone()).within(namespace));
            let mut lacking: Vec<_> = accesses.filter(|access| !grants.allow(access, rule)).collect();
            if lacking.is_empty() {
                continue;
            }
            if is_for_journal(rule) {
                journal = if grants.doubt.is_some() { Journal::Unknown } else { Journal::Off };
            }
            if let Some(doubt) = &grants.doubt {
                let subject = format!("ServiceAccount {}/{}", account.namespace, account.name);
                let remedy = "Give its roles and bindings with -f too, or check a cluster whose RBAC you may list.";
                self.find(Severity::Unknown, &subject, format!("it {doubt}, so its rights are unknown"), remedy);
                continue;
            }
            lacking.retain(|access| !reported.contains(access));
            for of_resource in lacking.chunk_by(|one, next| one.permission.resource == next.permission.resource) {
                // Without `list`, a warning about other verbs is beside the point.
                let mut list = of_resource[0].clone();
                list.permission.verb = "list";
                if severity == Severity::Blocker || !reported.contains(&list) {
                    self.find_lack(severity, subject, of_resource, rule);
                }
            }
            reported.extend(lacking);
        }
        if !self.manifests.has_all_namespaces {
            self.missing.entry(account.clone()).or_default().extend(reported);
        }
        journal
    }

    /// An attacher is all that the manifests show of the driver's capabilities.
    fn has_attacher(&self, namespace: &str) -> bool {
        let neighbours =
            self.manifests.workloads.iter().filter(|it| self.manifests.namespace_of(&it.metadata) == namespace);
        neighbours.flat_map(|it| it.pod.containers()).filter_map(identify).any(|it| it.0 == sidecar::ATTACHER)
    }

    /// `lacking` are verbs on one resource.
    fn find_lack(&mut self, severity: Severity, subject: &str, lacking: &[Access], rule: &Rule) {
        let Some(Access { permission, namespace, .. }) = lacking.first() else { return };
        let verbs = lacking.iter().map(|access| access.permission.verb).collect::<Vec<_>>().join(", ");
        let place = if namespace.is_empty() { String::new() } else { format!(" in {namespace}") };
        let problem = format!("it may not {verbs} {}{place}: {}", permission.resource, rule.consequence);
        let remedy = if self.manifests.has_all_namespaces { FOR_ALL_NAMESPACES } else { APPLY_RBAC };
        self.find(severity, subject, problem, remedy);
    }
}

/// None for a rule that this deployment may well have no use for.
fn severity_of(rule: &Rule, attaches: bool) -> Option<Severity> {
    match rule.when {
        When::OnRequest => None,
        When::DriverAttaches if !attaches => None,
        When::Always | When::DriverAttaches if rule.need <= Need::ToWork => Some(Severity::Blocker),
        When::Always | When::DriverAttaches | When::Commonly => Some(Severity::Warning),
    }
}
