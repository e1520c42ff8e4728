//! Holds the tables of permissions in `docs/compatibility.md` to the controllers' rules.

use std::{fmt::Write, path::Path};

use outrigger_common::{
    cluster::api::{Need, Rule, Scope},
    controller::Spec,
    process::{Program, flags::Flags, read_arguments},
};

const REWRITE: &str = "OUTRIGGER_WRITE_DOCS";
const BEGIN: &str = "<!-- To rewrite these tables, run the tests with OUTRIGGER_WRITE_DOCS=1. -->\n";
const END: &str = "\n## Differences\n";

fn options<O>(program: &Program, read: fn(&mut Flags) -> O, line: &str) -> O {
    let words: Vec<_> = line.split_whitespace().map(String::from).collect();
    read_arguments(program, &words, read).unwrap().options
}

fn permissions(rule: &Rule) -> String {
    let mut parts = Vec::new();
    for of_resource in rule.permissions.chunk_by(|one, next| one.resource == next.resource) {
        let verbs: Vec<_> = of_resource.iter().map(|permission| permission.verb).collect();
        parts.push(format!("{} `{}`", verbs.join(", "), of_resource[0].resource));
    }
    parts.join("; ")
}

fn table(title: &str, mut rules: Vec<Rule>) -> String {
    rules.sort_by_key(|rule| rule.need);
    let mut text = format!("\n### {title}\n\n| Permissions | Where | Needed | Without them |\n|---|---|---|---|\n");
    for rule in &rules {
        let place = if rule.scope == Scope::Cluster { "Cluster" } else { "Namespace" };
        let need = match rule.need {
            Need::ToStart => "To start",
            Need::ToWork => "To work",
            Need::Optional => "Optional",
            Need::Extra => "Extra",
        };
        let (initial, rest) = rule.consequence.split_at(1);
        writeln!(text, "| {} | {place} | {need} | {}{rest} |", permissions(rule), initial.to_uppercase()).unwrap();
    }
    text
}

/// `line` must turn on everything that calls for a rule.
fn table_of<O: Spec>(program: &Program, read: fn(&mut Flags) -> O, line: &str) -> String {
    table(program.name, options(program, read, line).own_rules())
}

#[test]
fn the_manual_of_permissions_is_current() {
    let provisioning = "--enable-capacity --capacity-ownerref-level=2 --feature-gates=AllAlpha=true";
    let elected = options(&csi_attacher::PROGRAM, csi_attacher::Options::read, "--leader-election");
    let tables = [
        table_of(&csi_provisioner::PROGRAM, csi_provisioner::Options::read, provisioning),
        table_of(&csi_attacher::PROGRAM, csi_attacher::Options::read, ""),
        table_of(&csi_resizer::PROGRAM, csi_resizer::Options::read, ""),
        table_of(&csi_snapshotter::PROGRAM, csi_snapshotter::Options::read, ""),
        table_of(
            &snapshot_controller::PROGRAM,
            snapshot_controller::Options::read,
            "--enable-distributed-snapshotting",
        ),
        table("With --leader-election", elected.common.election.rules()),
    ];
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/compatibility.md");
    let page = std::fs::read_to_string(&path).unwrap();
    let (introduction, _) = page.split_once(BEGIN).unwrap();
    let (_, rest) = page.split_once(END).unwrap();
    let expected = format!("{introduction}{BEGIN}{}{END}{rest}", tables.concat());
    if std::env::var_os(REWRITE).is_some() {
        return std::fs::write(path, expected).unwrap();
    }
    assert!(page == expected, "docs/compatibility.md is out of date; run the tests with {REWRITE}=1");
}
