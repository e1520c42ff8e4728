//! The permissions that the snapshotter uses.

use outrigger_common::{
    cluster::api::{Need, Rule},
    snapshot::kind,
};

use crate::options::Options;

const STOPS: &str = "no snapshot is taken or deleted";
const STOPS_GROUPS: &str = "no group snapshot is taken or deleted";

pub fn rules(options: &Options) -> Vec<Rule> {
    let mut rules = vec![
        Rule::new(Need::ToStart, STOPS).on(kind::CONTENT, "list watch patch"),
        Rule::new(Need::ToWork, STOPS).on(kind::CONTENT, "get").on(kind::CLASS, "list watch"),
        Rule::status(Need::ToWork, kind::CONTENT, STOPS),
        Rule::secrets(),
        Rule::reads_through_stores(&[kind::CLASS]),
        Rule::events(Need::Optional),
    ];
    if let Some(when) = options.groups.use_of_rules() {
        let for_groups = [
            Rule::new(Need::Extra, "group snapshots are off")
                .on(kind::GROUP_CONTENT, "list watch")
                .on(kind::GROUP_CLASS, "list watch"),
            Rule::new(Need::ToWork, STOPS_GROUPS).on(kind::GROUP_CONTENT, "get patch"),
            Rule::status(Need::ToWork, kind::GROUP_CONTENT, STOPS_GROUPS),
            Rule::reads_through_stores(&[kind::GROUP_CLASS]),
        ];
        rules.extend(for_groups.map(|rule| rule.when(when)));
    }
    rules
}
