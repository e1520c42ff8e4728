//! The permissions that the snapshot controller uses.

use outrigger_common::{
    cluster::{
        Object,
        api::{Need, Rule},
    },
    snapshot::kind,
    storage::{Node, PersistentVolume, PersistentVolumeClaim},
};

use crate::options::Options;

const STOPS: &str = "no snapshot is taken or deleted";
const STOPS_GROUPS: &str = "no group snapshot is taken or deleted";

pub fn rules(options: &Options) -> Vec<Rule> {
    let mut rules = vec![
        Rule::new(Need::ToStart, STOPS).on(kind::SNAPSHOT, "list watch").on(kind::CONTENT, "list watch create"),
        Rule::new(Need::ToWork, STOPS)
            .on(kind::SNAPSHOT, "get patch")
            .on(kind::CONTENT, "get patch delete")
            .on(kind::CLASS, "get list watch")
            .on(PersistentVolumeClaim::KIND, "get list watch update")
            .on(PersistentVolume::KIND, "get"),
        Rule::status(Need::ToWork, kind::SNAPSHOT, STOPS),
        Rule::events(Need::Optional),
    ];
    if options.is_distributed {
        let consequence = "with --enable-distributed-snapshotting, no snapshot is taken or deleted";
        rules.push(Rule::new(Need::ToWork, consequence).on(Node::KIND, "list watch"));
    }
    if let Some(when) = options.groups.use_of_rules() {
        rules.extend(for_groups().map(|rule| rule.when(when)));
    }
    rules
}

fn for_groups() -> [Rule; 5] {
    [
        Rule::new(Need::Extra, "group snapshots are off")
            .on(kind::GROUP, "list watch")
            .on(kind::GROUP_CONTENT, "list watch")
            .on(kind::GROUP_CLASS, "list watch"),
        Rule::new(Need::ToWork, STOPS_GROUPS)
            .on(kind::GROUP, "get patch")
            .on(kind::GROUP_CONTENT, "get create patch delete")
            .on(kind::GROUP_CLASS, "get")
            .on(kind::SNAPSHOT, "create delete"),
        Rule::status(Need::ToWork, kind::GROUP, STOPS_GROUPS),
        Rule::status(Need::ToWork, kind::CONTENT, STOPS_GROUPS),
        Rule::new(Need::ToWork, "a new group snapshot gets no members").on(PersistentVolume::KIND, "list watch"),
    ]
}
