//! The leader election flags.

use std::{fs, time::Duration};

use super::rules::Timing;
use crate::{
    cluster::{
        Key, Lease, Object, StringMap,
        api::{Need, Rule, Scope},
    },
    environment::Environment,
    process::flags::{Flags, Value},
    text::sanitize,
};

const SERVICE_ACCOUNT_NAMESPACE: &str = "/var/run/secrets/kubernetes.io/serviceaccount/namespace";

/// The leader election flags.
pub struct Options {
    /// `--leader-election`.
    pub enabled: bool,
    /// The three periods.
    pub timing: Timing,
    pub(super) labels: StringMap,
    namespace: Option<String>,
}

impl Options {
    /// Declares the flags, and reads them.
    pub fn read(flags: &mut Flags) -> Self {
        flags.group("Leader election");
        let seconds = Duration::from_secs;
        Self {
            enabled: flags.get("leader-election", false, "Work only while holding the driver's Lease."),
            namespace: flags
                .text("leader-election-namespace", "Namespace of the Lease. Else $POD_NAMESPACE, else the pod's."),
            timing: Timing {
                lease: flags.get(
                    "leader-election-lease-duration",
                    seconds(15),
                    "How long others wait for a silent leader.",
                ),
                renew_deadline: flags.get(
                    "leader-election-renew-deadline",
                    seconds(10),
                    "How long the leader tries to renew.",
                ),
                retry: flags.get(
                    "leader-election-retry-period",
                    seconds(5),
                    "Pause between renewals, and between campaigns.",
                ),
            },
            labels: flags.get("leader-election-labels", LeaseLabels::default(), "Labels to put on the Lease.").0,
        }
    }

    #[cfg(test)]
    pub(super) fn for_test(timing: Timing) -> Self {
        Self { enabled: true, timing, labels: StringMap::new(), namespace: Some("ns".into()) }
    }

    /// Where Leases go, with or without an election.
    pub fn namespace(&self) -> String {
        let from_pod = fs::read_to_string(SERVICE_ACCOUNT_NAMESPACE).ok().map(|text| text.trim().to_owned());
        let from_pod = from_pod.filter(|name| !name.is_empty());
        self.named_namespace(Environment::PROCESS).or(from_pod).unwrap_or_else(|| "default".into())
    }

    /// Where Leases go, if the flag or the variable says so.
    pub fn named_namespace(&self, environment: Environment) -> Option<String> {
        self.namespace.clone().or_else(|| environment.variable("POD_NAMESPACE"))
    }

    /// The key of the election's Lease, whose `name` is not sanitised yet.
    pub(crate) fn lease_key(&self, name: &str) -> Key {
        Key::new(&self.namespace(), &sanitize(name))
    }

    /// The RBAC rules of the election, if there is one.
    pub fn rules(&self) -> Vec<Rule> {
        if !self.enabled {
            return Vec::new();
        }
        let rule =
            |need, verbs, consequence| Rule::new(need, consequence).on(Lease::KIND, verbs).within(Scope::Election);
        vec![
            rule(Need::ToStart, "get update", "no replica can lead"),
            rule(Need::ToWork, "create", "no replica can lead until someone creates the Lease"),
            rule(Need::Optional, "list watch", "a standby notices a released Lease later"),
        ]
    }
}

#[derive(Default)]
struct LeaseLabels(StringMap);

impl Value for LeaseLabels {
    const PLACEHOLDER: Option<&'static str> = Some("key:value,...");

    fn apply(&mut self, text: &str) -> Result<(), String> {
        for item in text.split(',') {
            let pair = item.split_once(':').filter(|(_, value)| !value.contains(':'));
            let (key, value) = pair.ok_or_else(|| format!("{item:?} is not key:value"))?;
            self.0.insert(key.into(), value.into());
        }
        Ok(())
    }

    fn show(&self) -> String {
        String::new()
    }
}
