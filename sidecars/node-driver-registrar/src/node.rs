//! Decides whether to register a driver again after it has restarted.
//!
//! The kubelet asks for the node's ID and topology only at registration, so a change needs a new one. But it first
//! forgets the old registration, and if it then refuses the new one, the node is left without a driver.

use std::collections::BTreeMap;

use outrigger_proto::csi::NodeGetInfoResponse;

/// The longest node ID that a CSINode can hold.
const MAX_NODE_ID: usize = 256;

/// What the kubelet takes from the driver's `NodeGetInfo`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeInfo {
    pub id: String,
    pub topology: BTreeMap<String, String>,
}

impl From<NodeGetInfoResponse> for NodeInfo {
    fn from(reply: NodeGetInfoResponse) -> Self {
        Self { id: reply.node_id, topology: reply.accessible_topology.unwrap_or_default().segments }
    }
}

/// A reason for which the kubelet would refuse a registration.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Conflict {
    /// The Node has a label of this key with another value, and the kubelet never changes one.
    ChangedValue {
        key: String,
        label: String,
        reported: String,
    },
    /// The topology segment cannot be a label.
    InvalidLabel {
        key: String,
        reported: String,
    },
    InvalidNodeId,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Nothing,
    RegisterAgain,
    KeepRegistration(Vec<Conflict>),
}

/// What the kubelet knows of the driver, as far as the registrar can tell without reading the Node.
#[derive(Default)]
pub struct Registration {
    /// What the kubelet has, or is about to ask for.
    registered: Option<NodeInfo>,
    /// What the driver said last.
    reported: Option<NodeInfo>,
    /// The labels that the kubelet has put on the Node. They stay there when the driver drops a key.
    labels: BTreeMap<String, String>,
}

impl Registration {
    /// Takes in what a newly connected driver says.
    pub fn driver_reported(&mut self, info: NodeInfo) -> Action {
        let action = match &self.registered {
            Some(registered) if *registered != info => {
                let conflicts = self.conflicts(&info);
                if conflicts.is_empty() { Action::RegisterAgain } else { Action::KeepRegistration(conflicts) }
            }
            _ => Action::Nothing,
        };
        self.reported = Some(info);
        if !matches!(action, Action::KeepRegistration(_)) {
            self.kubelet_accepted();
        }
        action
    }

    /// Notes that the kubelet has what the driver said last. Any conflict with the Node's labels has been resolved.
    pub fn kubelet_accepted(&mut self) {
        if let Some(info) = &self.reported {
            self.labels.extend(info.topology.clone());
            self.registered = Some(info.clone());
        }
    }

    fn conflicts(&self, info: &NodeInfo) -> Vec<Conflict> {
        let mut conflicts = Vec::new();
        if info.id.is_empty() || info.id.len() > MAX_NODE_ID {
            conflicts.push(Conflict::InvalidNodeId);
        }
        for (key, reported) in info.topology.clone() {
            if !is_label(&key, &reported) {
                conflicts.push(Conflict::InvalidLabel { key, reported });
            } else if let Some(label) = self.labels.get(&key).filter(|label| **label != reported) {
                conflicts.push(Conflict::ChangedValue { label: label.clone(), key, reported });
            }
        }
        conflicts
    }
}

/// Applies Kubernetes' syntax of labels.
fn is_label(key: &str, value: &str) -> bool {
    let is_word = |text: &str, inner: &str| {
        let is_alphanumeric = |c: char| c.is_ascii_alphanumeric();
        text.starts_with(is_alphanumeric)
            && text.ends_with(is_alphanumeric)
            && text.chars().all(|c| is_alphanumeric(c) || inner.contains(c))
    };
    let is_name = |text: &str| text.len() <= 63 && is_word(text, "-_.");
    let is_domain = |text: &str| {
        text.len() <= 253 && text == text.to_ascii_lowercase() && text.split('.').all(|part| is_word(part, "-"))
    };
    let is_key = match key.split_once('/') {
        Some((prefix, name)) => is_domain(prefix) && is_name(name),
        None => is_name(key),
    };
    is_key && (value.is_empty() || is_name(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn info(id: &str, topology: &[(&str, &str)]) -> NodeInfo {
        NodeInfo { id: id.into(), topology: topology.iter().map(|&(key, value)| (key.into(), value.into())).collect() }
    }

    fn registered_in_zone_a() -> Registration {
        let mut registration = Registration::default();
        assert_eq!(registration.driver_reported(info("n", &[("zone", "a")])), Action::Nothing);
        registration
    }

    fn zone_conflict(label: &str, reported: &str) -> Action {
        let conflict = Conflict::ChangedValue { key: "zone".into(), label: label.into(), reported: reported.into() };
        Action::KeepRegistration(vec![conflict])
    }

    #[test]
    fn only_a_change_that_the_kubelet_can_accept_is_registered() {
        let invalid = Conflict::InvalidLabel { key: "rack".into(), reported: "a b".into() };
        for (reported, expected) in [
            (info("n", &[("zone", "a")]), Action::Nothing),
            (info("m", &[("zone", "a")]), Action::RegisterAgain),
            (info("n", &[("zone", "a"), ("rack", "1")]), Action::RegisterAgain),
            (info("n", &[]), Action::RegisterAgain),
            (info("n", &[("zone", "b")]), zone_conflict("a", "b")),
            (info("m", &[("zone", ""), ("rack", "1")]), zone_conflict("a", "")),
            (info("n", &[("zone", "a"), ("rack", "a b")]), Action::KeepRegistration(vec![invalid])),
            (info("", &[("zone", "a")]), Action::KeepRegistration(vec![Conflict::InvalidNodeId])),
        ] {
            assert_eq!(registered_in_zone_a().driver_reported(reported.clone()), expected, "{reported:?}");
        }
    }

    #[test]
    fn a_dropped_key_still_conflicts_when_it_returns_with_another_value() {
        let mut registration = registered_in_zone_a();
        assert_eq!(registration.driver_reported(info("n", &[])), Action::RegisterAgain);
        assert_eq!(registration.driver_reported(info("n", &[("zone", "b")])), zone_conflict("a", "b"));
    }

    #[test]
    fn a_conflict_lasts_until_the_driver_goes_back_or_the_kubelet_accepts_the_new_value() {
        let mut registration = registered_in_zone_a();
        for _ in 0..2 {
            assert_eq!(registration.driver_reported(info("n", &[("zone", "b")])), zone_conflict("a", "b"));
        }
        assert_eq!(registration.driver_reported(info("n", &[("zone", "a")])), Action::Nothing);

        registration.driver_reported(info("n", &[("zone", "b")]));
        registration.kubelet_accepted();
        assert_eq!(registration.driver_reported(info("n", &[("zone", "b")])), Action::Nothing);
        assert_eq!(registration.driver_reported(info("n", &[("zone", "a")])), zone_conflict("b", "a"));
    }

    #[test]
    fn labels_follow_the_syntax_of_kubernetes() {
        assert!(is_label("topology.example.com/Zone_1", "eu-West.1") && is_label("zone", ""));
        let long = "x".repeat(64);
        for (key, value) in [("", "a"), ("/a", "a"), ("A.com/a", "a"), ("a/b/c", "a"), ("a", "-a"), ("a", &long)] {
            assert!(!is_label(key, value), "{key}={value}");
        }
    }
}
