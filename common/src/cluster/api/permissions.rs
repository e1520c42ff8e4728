//! Reports a missing RBAC rule once, and notices when it is granted.

use std::{collections::BTreeMap, time::Duration};

use metrics::gauge;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::cluster::{Key, Kind};

/// A role may allow a rule in some namespaces only, so one success does not wipe out a refusal.
const REFUSAL_MEMORY: Duration = Duration::from_mins(1);
/// A rule that is refused again within this time has been missing all along, and is not logged again.
const WARNING_MEMORY: Duration = Duration::from_mins(10);

/// What a role must allow for one request.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub verb: &'static str,
    pub group: String,
    /// With its subresource, as in `persistentvolumeclaims/status`.
    pub resource: String,
}

impl Rule {
    pub fn new(verb: &'static str, kind: Kind) -> Self {
        Self { verb, group: kind.group().into(), resource: kind.plural.into() }
    }

    /// The resource without its subresource.
    pub fn plural(&self) -> &str {
        self.resource.split_once('/').map_or(&self.resource, |(plural, _)| plural)
    }
}

/// A rule, with where it is needed. A role may allow a rule in one namespace, or for one name.
#[derive(Clone)]
pub struct Access {
    pub(super) rule: Rule,
    /// Empty for all namespaces.
    pub(super) namespace: String,
    /// Empty for all objects.
    pub(super) name: String,
}

impl Access {
    /// `verb` on all objects of `kind`.
    pub fn new(verb: &'static str, kind: Kind) -> Self {
        Self { rule: Rule::new(verb, kind), namespace: String::new(), name: String::new() }
    }

    /// The same on their `/status`.
    #[must_use]
    pub fn on_status(mut self) -> Self {
        self.rule.resource.push_str("/status");
        self
    }

    /// The same in one namespace.
    #[must_use]
    pub fn within(self, namespace: &str) -> Self {
        Self { namespace: namespace.into(), ..self }
    }

    /// The same on one object.
    #[must_use]
    pub fn on_object(self, key: &Key) -> Self {
        Self { name: key.name().into(), ..self.within(key.namespace()) }
    }
}

/// What follows when the role lacks a rule.
#[derive(Clone, Copy)]
pub(crate) struct Consequence {
    pub text: &'static str,
    /// The work goes on without the rule.
    pub is_optional: bool,
}

impl Consequence {
    pub fn stops_work(text: &'static str) -> Self {
        Self { text, is_optional: false }
    }

    pub fn optional(text: &'static str) -> Self {
        Self { text, is_optional: true }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum PermissionState {
    Untried,
    Allowed,
    Refused,
}

struct Refusal {
    access: Access,
    is_optional: bool,
}

#[derive(Default)]
struct History {
    /// None once the rule has been allowed again.
    standing: Option<Refusal>,
    last_refused: Option<Instant>,
    /// The consequence that the latest warning gave.
    warned_of: &'static str,
}

#[derive(Default)]
pub struct Permissions(Mutex<BTreeMap<Rule, History>>);

impl Permissions {
    pub(crate) fn refused(&self, access: &Access, consequence: Consequence) {
        let (rule, mut known) = (&access.rule, self.0.lock());
        let history = known.entry(rule.clone()).or_default();
        if history.last_refused.replace(Instant::now()).is_some_and(|last| last.elapsed() > WARNING_MEMORY) {
            history.warned_of = "";
        }
        let was_optional = history.standing.as_ref().map(|refusal| refusal.is_optional);
        // A rule that one request can do without and another cannot is required.
        if was_optional == Some(false) && consequence.is_optional {
            return;
        }
        history.standing = Some(Refusal { access: access.clone(), is_optional: consequence.is_optional });
        if was_optional != Some(consequence.is_optional) {
            was_optional.into_iter().for_each(|was_optional| show(rule, was_optional, 0));
            show(rule, consequence.is_optional, 1);
            let (Rule { verb, group, resource }, consequence) = (rule, consequence.text);
            if std::mem::replace(&mut history.warned_of, consequence) != consequence {
                tracing::warn!(verb, resource, apiGroup = group, consequence, "The role lacks a permission");
            }
        }
    }

    pub fn allowed(&self, rule: &Rule) {
        let mut known = self.0.lock();
        let Some(history) = known.get_mut(rule) else {
            known.insert(rule.clone(), History::default());
            return show(rule, false, 0);
        };
        if let Some(refusal) = history.standing.take() {
            show(rule, refusal.is_optional, 0);
            tracing::info!(verb = rule.verb, resource = rule.resource, "The permission has been granted");
        }
    }

    pub fn state(&self, rule: &Rule) -> PermissionState {
        match self.0.lock().get(rule) {
            None => PermissionState::Untried,
            Some(History { standing: Some(_), .. }) => PermissionState::Refused,
            Some(History { last_refused: Some(time), .. }) if time.elapsed() < REFUSAL_MEMORY => {
                PermissionState::Refused
            }
            Some(_) => PermissionState::Allowed,
        }
    }

    /// The latest refusal of each rule that is missing.
    pub fn missing(&self) -> Vec<Access> {
        self.0.lock().values().filter_map(|history| Some(history.standing.as_ref()?.access.clone())).collect()
    }
}

fn show(rule: &Rule, is_optional: bool, value: u8) {
    let mut labels = vec![("resource", rule.resource.clone()), ("verb", rule.verb.into())];
    labels.extend(is_optional.then(|| ("optional", "true".into())));
    gauge!("csi_sidecar_permission_missing", &labels).set(value);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_refusal_outlasts_a_success_for_a_while() {
        let permissions = Permissions::default();
        let rule = Rule { verb: "get", group: String::new(), resource: "secrets".into() };
        let access = Access { rule: rule.clone(), namespace: "ns".into(), name: "login".into() };
        assert_eq!(permissions.state(&rule), PermissionState::Untried);
        permissions.refused(&access, Consequence::stops_work(""));
        tokio::time::advance(REFUSAL_MEMORY).await;
        assert_eq!(permissions.state(&rule), PermissionState::Refused);
        permissions.refused(&access, Consequence::stops_work(""));
        permissions.allowed(&rule);
        assert_eq!(permissions.state(&rule), PermissionState::Refused);
        tokio::time::advance(REFUSAL_MEMORY).await;
        assert_eq!(permissions.state(&rule), PermissionState::Allowed);
    }
}
