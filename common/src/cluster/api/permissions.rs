//! Reports a missing RBAC rule once, and notices when it is granted.

use std::{collections::BTreeMap, time::Duration};

use metrics::gauge;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::cluster::Kind;

/// A role may allow a rule in some namespaces only, so one success does not wipe out a refusal.
const REFUSAL_MEMORY: Duration = Duration::from_mins(1);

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

#[derive(Debug, PartialEq, Eq)]
pub enum PermissionState {
    Untried,
    Allowed,
    Refused,
}

struct History {
    is_missing: bool,
    last_refused: Option<Instant>,
}

#[derive(Default)]
pub struct Permissions(Mutex<BTreeMap<Rule, History>>);

impl Permissions {
    pub fn refused(&self, rule: &Rule, consequence: &str) {
        if !self.note(rule, true) {
            let Rule { verb, group, resource } = rule;
            tracing::warn!(verb, resource, apiGroup = group, consequence, "The role lacks a permission");
        }
    }

    pub fn allowed(&self, rule: &Rule) {
        if self.note(rule, false) {
            tracing::info!(verb = rule.verb, resource = rule.resource, "The permission has been granted");
        }
    }

    pub fn state(&self, rule: &Rule) -> PermissionState {
        match self.0.lock().get(rule) {
            None => PermissionState::Untried,
            Some(History { is_missing: true, .. }) => PermissionState::Refused,
            Some(History { last_refused: Some(time), .. }) if time.elapsed() < REFUSAL_MEMORY => {
                PermissionState::Refused
            }
            Some(_) => PermissionState::Allowed,
        }
    }

    /// Records whether the rule is missing, and tells whether it was missing before.
    fn note(&self, rule: &Rule, is_missing: bool) -> bool {
        let mut known = self.0.lock();
        let before = known.get(rule).map(|history| (history.is_missing, history.last_refused));
        let was_missing = before.map(|(was_missing, _)| was_missing);
        if is_missing || was_missing != Some(false) {
            let last_refused = if is_missing { Some(Instant::now()) } else { before.and_then(|(_, time)| time) };
            known.insert(rule.clone(), History { is_missing, last_refused });
            gauge!("csi_sidecar_permission_missing", "resource" => rule.resource.clone(), "verb" => rule.verb)
                .set(u8::from(is_missing));
        }
        was_missing == Some(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_refusal_outlasts_a_success_for_a_while() {
        let permissions = Permissions::default();
        let rule = Rule { verb: "get", group: String::new(), resource: "secrets".into() };
        assert_eq!(permissions.state(&rule), PermissionState::Untried);
        permissions.refused(&rule, "");
        tokio::time::advance(REFUSAL_MEMORY).await;
        assert_eq!(permissions.state(&rule), PermissionState::Refused);
        permissions.refused(&rule, "");
        permissions.allowed(&rule);
        assert_eq!(permissions.state(&rule), PermissionState::Refused);
        tokio::time::advance(REFUSAL_MEMORY).await;
        assert_eq!(permissions.state(&rule), PermissionState::Allowed);
    }
}
